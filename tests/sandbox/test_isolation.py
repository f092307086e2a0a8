"""The full sandbox holds the target's libraries, and nothing of the host."""

import os
import platform
import shutil
import subprocess
import sys

import pytest

from buildkit import run_in_sandbox
from buildkit.network import conda
from buildkit.toolchain.sysroot import SysrootChoice, get_sysroot

pytestmark = pytest.mark.toolchain

LIBC_VERSION = "os.confstr('CS_GNU_LIBC_VERSION')"


@pytest.fixture(scope="module")
def libraries(gcc, needs_libgomp, tmp_path_factory):
    def needing(soname, symbol, version):
        versions = tmp_path_factory.mktemp("versions") / "map"
        versions.write_text(f"{version} {{ global: {symbol}; }};")
        options = (f"-Wl,-h,{soname}", f"-Wl,--version-script={versions}")
        stub = gcc(soname, f"void {symbol}(void) {{}}", *options)
        return gcc("user.so", f"void {symbol}(void); void use(void) {{ {symbol}(); }}", stub)

    bz2 = gcc("libbz2.so", "", "-Wl,-h,libbz2.so.1.0")
    built = {
        "parallel.so": needs_libgomp,
        "bz2.so": gcc("user.so", "", bz2),
        "glibc_2_25.so": needing("libc.so.6", "getrandom", "GLIBC_2.25"),
        "glibcxx_3_4.so": needing("libstdc++.so.6", "_Znwm", "GLIBCXX_3.4"),
        "glibcxx_3_4_20.so": needing("libstdc++.so.6", "_ZSt13get_terminatev", "GLIBCXX_3.4.20"),
    }
    return {name: path.read_bytes() for name, path in built.items()}


@pytest.fixture(scope="module")
def oldest(observe, libraries):
    expressions = {name: f"load({name!r})" for name in libraries} | {
        "glibc": LIBC_VERSION,
        "child": f"subprocess.check_output(['python', '-c', \"import os; print({LIBC_VERSION})\"],"
        " text=True)",
        "root": "sorted(os.listdir('/'))",
        "environment": "dict(os.environ)",
        "interfaces": "[name for _, name in socket.if_nameindex()]",
        "write": "Path(os.__file__).write_text('')",
        "gomp by name": "bool(ctypes.CDLL('libgomp.so.1'))",
        "stdlib": "all(map(importlib.import_module, ['ssl', 'sqlite3', 'lzma', 'bz2', 'zlib']))",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOST_SETTING", "leaked")
        return observe("manylinux_2_17", expressions, libraries)


def test_python_and_its_children_run_on_the_targets_glibc(oldest):
    assert oldest["glibc"] == oldest["child"].strip() == "glibc 2.17"
    assert (oldest["result"].isolation, oldest["result"].glibc) == ("sandbox", "2.17")
    assert oldest["stdlib"] is True


def test_nothing_of_the_host_is_there(oldest):
    assert oldest["root"] == ["dev", "etc", "lib64", "proc", "python", "sys", "test", "tmp"]
    assert "HOST_SETTING" not in oldest["environment"]
    assert "lo" in oldest["interfaces"]
    assert not any(name.startswith(("eth", "en", "wl")) for name in oldest["interfaces"])


def test_the_cached_files_cannot_be_changed(oldest):
    assert oldest["write"] == "EROFS"


def test_pythons_own_libraries_are_not_lent_to_a_wheel(oldest):
    assert "libgomp.so.1: cannot open" in oldest["parallel.so"]
    assert "libgomp.so.1: cannot open" in oldest["gomp by name"]
    assert "libbz2.so.1.0: cannot open" in oldest["bz2.so"]


def test_symbol_versions_end_where_the_targets_do(oldest):
    assert "`GLIBC_2.25' not found" in oldest["glibc_2_25.so"]
    assert "`GLIBCXX_3.4.20' not found" in oldest["glibcxx_3_4_20.so"]
    assert oldest["glibcxx_3_4.so"] is True


def test_a_richer_target_loads_the_same_libraries(observe, libraries, tmp_path):
    profile = tmp_path / "richer.toml"
    profile.write_text('extends = "manylinux_2_28"\n[runtime]\nlibraries = ["libgomp.so.1"]\n')
    names = ["parallel.so", "glibc_2_25.so", "glibcxx_3_4_20.so"]
    seen = observe(profile, {name: f"load({name!r})" for name in names}, libraries)
    assert [seen[name] for name in names] == [True] * 3


def test_a_native_profile_has_the_hosts_glibc_but_not_its_other_libraries(observe, libraries):
    expressions = {
        "glibc": LIBC_VERSION,
        "gomp": "load('parallel.so')",
        "usr": "os.listdir('/usr')",
    }
    seen = observe("host", expressions, libraries)
    assert seen["glibc"] == " ".join(platform.libc_ver())
    assert "libgomp.so.1: cannot open" in seen["gomp"]
    assert seen["usr"] == "ENOENT"


def test_a_bare_prefix_with_its_own_interpreter_and_rpath(context, gcc, tmp_path, monkeypatch):
    sysroot = get_sysroot(context, SysrootChoice("2.17", None))
    prefix = tmp_path / "préfixe glibc"
    shutil.copytree(sysroot.libdir, prefix / "lib", copy_function=shutil.copy)
    (prefix / "include").mkdir()
    shutil.copy(sysroot.root / "usr/include/features.h", prefix / "include")
    vendor = gcc("libvendor.so.1", "int answer(void) { return 42; }", "-Wl,-h,libvendor.so.1")
    shutil.copy(vendor, prefix / "lib")
    profile = tmp_path / "custom.toml"
    profile.write_text(
        f'[libc]\nversion = "2.17"\nsysroot = "{prefix}"\ninterpreter = "/opt/acme/ld.so"\n'
        'libdir = "/opt/acme/lib"\nrpath = ["/opt/acme/lib"]\n'
    )
    source = "int answer(void); void exit(int); void _start(void) { exit(answer()); }"
    links = (vendor, sysroot.libdir / "libc.so.6", "-mstackrealign", "-Wl,-rpath,/opt/acme/lib")
    links += ("-Wl,--allow-shlib-undefined,-z,nodefaultlib",)
    kind = ("-pie", "-nostdlib")
    shutil.copy(gcc("custom", source, *links, "-Wl,-I,/opt/acme/ld.so", kind=kind), tmp_path)
    shutil.copy(gcc("standard", source, *links, kind=kind), tmp_path)
    monkeypatch.chdir(tmp_path)

    assert run_in_sandbox(["./custom"], profile, context=context) == 42
    start_standard = "import os, sys; sys.exit(os.spawnv(os.P_WAIT, './standard', ['standard']))"
    assert run_in_sandbox(["python", "-c", start_standard], profile, context=context) == 127


def test_a_copied_root_is_used_as_it_is(context, observe, gcc, tmp_path):
    """It is laid out as Debian's, whose absolute links would lead to the host's own files."""
    glibc = get_sysroot(context, SysrootChoice("2.28", None))
    root = tmp_path / "root"
    shutil.copytree(glibc.libdir, root / "usr/lib/x86_64-linux-gnu", symlinks=True)
    for folder in ("usr/include", "lib64", "opt/vendor"):
        (root / folder).mkdir(parents=True)
    shutil.copy(glibc.root / "usr/include/features.h", root / "usr/include")
    (root / "usr/lib/libm-alias.so.6").symlink_to("/usr/lib/x86_64-linux-gnu/libm.so.6")
    vendor = shutil.copy(gcc("libvendor.so", "", "-Wl,-h,libvendor.so"), root / "opt/vendor")
    files = {
        "with-rpath.so": gcc("user.so", "", vendor, "-Wl,-rpath,/opt/vendor").read_bytes(),
        "without-rpath.so": gcc("user.so", "", vendor).read_bytes(),
    }
    profile = tmp_path / "copied.toml"
    profile.write_text('[libc]\nversion = "2.28"\nsysroot = "root"\nrpath = ["/opt/vendor"]\n')
    expressions = {name: f"load({name!r})" for name in ("without-rpath.so", "with-rpath.so")}
    expressions["alias"] = "os.path.getsize('/lib64/libm-alias.so.6')"

    seen = observe(profile, expressions, files)
    assert "libvendor.so: cannot open" in seen["without-rpath.so"]
    assert seen["with-rpath.so"] is True
    assert seen["alias"] == (glibc.libdir / "libm.so.6").stat().st_size


def test_a_user_without_privileges_and_with_awkward_paths(context, oldest, make_wheel, tmp_path):

    home, project = tmp_path / "mémoire cache", tmp_path / "mon projet é"
    home.mkdir()
    project.mkdir()
    (home / "toolchains").symlink_to(context.home / "toolchains")
    wheel = shutil.copy(make_wheel(), project)
    script = "import demo, os; open('résultat', 'w').write(str(os.getuid()))"
    bwrap = conda.program(context, "bwrap", "bubblewrap")
    as_user = [
        bwrap,
        "--unshare-user",
        "--uid",
        "1000",
        "--cap-drop",
        "ALL",
        "--dev-bind",
        "/",
        "/",
    ]
    command = ["run", "--profile", "manylinux_2_17", "--offline", "--with", wheel]
    result = subprocess.run(
        [*as_user, sys.executable, "-m", "buildkit", *command, "--", "python", "-c", script],
        env=os.environ | {"BUILDKIT_HOME": str(home)},
        cwd=project,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "in a sandbox" in result.stderr
    assert (project / "résultat").read_text() == "1000"
