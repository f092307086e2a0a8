"""Wheels for musl: with buildkit's own clang and runtimes, and with installed compilers."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import trustme
import yaml

from buildkit import Context, InputError, UnavailableError, load_profile, plan_wheel
from buildkit.audit.findings import rows
from buildkit.audit.system_libraries import musl_lacks
from buildkit.audit.target import standard_target
from buildkit.binary.elf import read_elf
from buildkit.binary.read import wheel_binaries
from buildkit.toolchain import musl
from buildkit.toolchain.compilers import choose_compilers, default_compilers
from buildkit.toolchain.sysroot import choose_sysroot, get_sysroot
from buildkit.toolchain.toolchain import get_toolchain
from tests.support import indexes
from tests.support.builds import build, evaluate
from tests.support.confinement import confined_cli
from tests.support.projects import (
    C_PROJECT,
    CONAN_DEPENDENCY,
    CXX_PROJECT,
    write_cxx_project,
    write_tree,
)
from tests.support.wheels import write_profile

pytestmark = pytest.mark.toolchain

PYTHON = ("--python", "3.11")
ALPINE = ("--profile", "musllinux_1_2", *PYTHON)
LIBC = "libc.musl-x86_64.so.1"

# The thread needs more than the 1 MiB that Python asks for, and far more than musl's 128 KiB.
DEEP_THREAD = """
    #include <linux/limits.h>
    #include <pthread.h>
    #include <tinydep.h>
    static void* deep(void* unused) {
        volatile char frame[4 << 20];
        for (int at = sizeof frame - 1; at >= 0; at -= 4096) frame[at] = 1;
        return unused;
    }
    int answer(void) {
        pthread_t thread;
        pthread_create(&thread, 0, deep, 0);
        pthread_join(thread, 0);
        return ANSWER + tinydep_glibc_minor();
    }
"""
STANDARD_LIBRARY = """
import bz2, hashlib, lzma, os, socket, sqlite3, ssl, threading
os.chdir(os.path.dirname(__file__))
assert bz2.decompress(bz2.compress(b"text")) == lzma.decompress(lzma.compress(b"text")) == b"text"
assert hashlib.scrypt(b"", salt=b"", n=16, r=1, p=1).hex().startswith("77d65762")  # RFC 7914
database = sqlite3.connect(":memory:")
database.executescript("create virtual table t using fts5(x); insert into t values ('a b')")
rows = database.execute("select x, sqrt(4) from t where t match 'b'").fetchall()
assert ssl.create_default_context().get_ca_certs()
server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
server.load_cert_chain("id")
near, far = socket.socketpair()
threading.Thread(target=lambda: server.wrap_socket(far, server_side=True).recv(1)).start()
client = ssl.create_default_context(cafile="authority.pem")
with client.wrap_socket(near, server_hostname="localhost") as secure:
    secure.send(b".")
    print(secure.version(), ssl.get_default_verify_paths().openssl_cafile, rows)
"""


def write_c_project(folder):
    """In C, and so is its Conan dependency."""
    in_c = {
        name.replace(".cpp", ".c"): text.replace("dep.cpp", "dep.c").replace(" CXX", " C")
        for name, text in CONAN_DEPENDENCY.items()
    }
    write_tree(folder / "conan/tinydep", in_c)
    linked = "find_package(tinydep REQUIRED)\ntarget_link_libraries(tiny tinydep::tinydep)\n"
    files = {"CMakeLists.txt": C_PROJECT["CMakeLists.txt"] + linked, "tiny.c": DEEP_THREAD}
    return write_tree(folder, C_PROJECT | files | {"conanfile.txt": CXX_PROJECT["conanfile.txt"]})


def needs(wheel):
    return {name: set(each.needed) for name, each in wheel_binaries(Path(wheel["path"])).items()}


@pytest.fixture(scope="module")
def cxx_wheel(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cxx")
    return build(cli, write_cxx_project(folder / "project"), *ALPINE, "-o", folder)


@pytest.fixture(scope="module")
def occlum(tmp_path_factory):
    """Occlum's layout and wrapper flags, around a gcc with a C++ library for musl."""
    context, profile = Context(), load_profile("musllinux_1_2")
    ours = get_toolchain(context, profile, choose_compilers(profile), choose_sysroot(profile))
    prefix = tmp_path_factory.mktemp("occlum") / "toolchains/gcc"
    shutil.copytree(ours.sysroot.root / "usr", target := prefix / "x86_64-linux-musl")
    (target / "usr").symlink_to(".")
    gcc, own = default_compilers(context), f"--sysroot={target} -mmusl -static-libgcc"
    cxx = f"-nostdinc++ -nostdlib++ -isystem {target}/include/c++/v1"
    wrapper = f'#!/bin/sh\nexec {{}} -fPIC -pie -Wl,-rpath,{target}/lib "$@" {{}}\n'
    scripts = {
        "bin/occlum-gcc": wrapper.format(f"{gcc.cc} {own}", ""),
        "bin/occlum-g++": wrapper.format(f"{gcc.cxx} {own} {cxx}", "-lc++ -lunwind"),
    }
    for script in write_tree(prefix, scripts).glob("bin/*"):
        script.chmod(0o755)
    return prefix


def on_path(prefix):
    return {"PATH": f"{prefix / 'bin'}:/usr/bin:/bin"}


def test_cxx_with_exceptions_threads_and_openmp(cli, cxx_wheel):
    assert "-cp311-cp311-musllinux_1_" in cxx_wheel["path"]
    assert (cxx_wheel["test"]["libc"], cxx_wheel["test"]["glibc"]) == ("musl 1.2.5", "")
    assert evaluate(cli, cxx_wheel, "tiny.report()", *ALPINE) == "('thrown', 3, 0)"
    (openmp,) = (name for name in needs(cxx_wheel) if "libomp" in name)
    assert needs(cxx_wheel) == {
        "tiny/_tiny.cpython-311-x86_64-linux-musl.so": {LIBC, Path(openmp).name},
        openmp: {LIBC},
    }
    assert "depends on BUILDKIT_HOME" not in cxx_wheel["stderr"]
    assert "includes lib" not in cxx_wheel["stderr"]  # each has its licence


def test_two_wheels_each_with_its_openmp_share_a_process(cli, tmp_path, cxx_wheel):
    code = """if True:
        import ctypes, glob, shutil, tiny
        (original,) = glob.glob(tiny.__path__[0] + ".libs/libomp*")
        print(tiny.report()[1], ctypes.CDLL(shutil.copy(original, "/tmp")).omp_get_num_procs() > 0)
    """
    result = cli("run", *ALPINE, "--with", cxx_wheel["path"], "--", "python", "-c", code)
    assert result.stdout == "3 True\n", result.stderr


def test_the_weaker_check_runs_on_musl_too(cxx_wheel):
    result = confined_cli("test", cxx_wheel["path"], *ALPINE, "--format", "json")
    report = json.loads(result.stdout)
    assert (report["passed"], report["isolation"]) == (True, "weak"), report["output"]


def test_a_bundle_has_the_whole_standard_library_with_its_licences(cli, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(tmp_path / "id")
    write_tree(tmp_path, {"app.py": STANDARD_LIBRARY})
    options = ("--script", "app.py", "--include", "authority.pem", "--include", "id")
    wheel = indexes.wheel(tmp_path, "demo")
    result = cli("bundle", wheel, *ALPINE, *options, "--format", "json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "TLSv1.3 /etc/ssl/cert.pem [('a b', 2.0)]" in json.loads(result.stdout)["test"]["output"]
    assert "sqlite3" not in result.stderr
    listed = json.loads((tmp_path / "dist/bundle/sbom.cdx.json").read_text())["components"]
    versions = {each["name"]: each.get("version") for each in listed}
    for name in ("python", "musl", "zlib", "libffi", "openssl", "sqlite", "bzip2", "xz"):
        assert versions[name]
        texts = (each.read_text() for each in (tmp_path / "dist/bundle/licenses" / name).iterdir())
        assert re.search("(?i)copyright|permission", "".join(texts))


def test_a_lock_from_before_the_python_had_ssl_still_works(cli, tmp_path):
    write_tree(tmp_path, C_PROJECT)
    assert cli("lock", ".", *ALPINE, cwd=tmp_path).returncode == 0
    lock, newer = tmp_path / "buildkit.lock", "perl|runtime: openssl|runtime: python-libraries"
    older, removed = re.subn(f'.*group = "({newer})".*\n', "", lock.read_text())
    assert removed >= 3
    lock.write_text(older)
    result = cli("fetch", ".", *ALPINE, "--locked", cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_a_symbol_that_only_glibc_has_stops_the_wheel_at_the_audit(cli, tmp_path):
    source = "int backtrace(void**, int);\nint answer(void) { return backtrace(0, 0); }\n"
    project = write_tree(tmp_path / "project", C_PROJECT | {"tiny.c": source})
    result = cli("wheel", project, *ALPINE, "--no-test", "-o", tmp_path / "dist")
    assert (result.returncode, "backtrace" in result.stderr) == (1, True)
    assert not list((tmp_path / "dist").iterdir())


def test_the_audit_knows_the_names_of_upstreams_musl():
    """Since 1.2.4 its loader answers for the names with 64, which it no longer exports."""
    target = standard_target("musl", "x86_64")
    sysroot = get_sysroot(Context(), choose_sysroot(load_profile("musllinux_1_2")))
    exports = read_elf(sysroot.root / "usr/lib/libc.so").exports
    assert {name for name in exports if musl_lacks(name, target)} == set()
    listed = {name for row in rows("musl-symbols.txt") for name in row}
    assert {name for name in listed - exports if "64" not in name} == set()


def test_c_with_a_conan_dependency_through_musl_gcc(cli, tmp_path):
    options = ("--profile", "musl-gcc", *PYTHON)
    wheel = build(cli, write_c_project(tmp_path / "project"), *options, "-o", tmp_path)
    assert "musl-gcc" in wheel["plan"]["compiler"]
    assert needs(wheel) == {"tiny/libtiny.so": {LIBC}}
    assert evaluate(cli, wheel, "tiny.answer()", *options) == "42"
    installed = choose_sysroot(load_profile("musl-gcc")).version
    assert wheel["test"]["libc"] == f"musl {installed}"

    code = "import numpy; print(numpy.ones(3) @ numpy.ones(3))"
    result = cli("run", *options, "--with", "numpy", "--", "python", "-c", code)
    if musl.loads_packed_relocations(installed):
        assert result.stdout == "3.0\n", result.stderr
    else:
        assert (result.returncode, "need a newer musl" in result.stderr) == (1, True)


def test_occlums_wrappers_leave_no_path_in_the_wheel(cli, tmp_path, occlum):
    source = """
        #include <stdexcept>
        extern "C" int answer() {
            try { throw std::length_error("x"); } catch (const std::exception&) { return ANSWER; }
        }
    """
    cmake = C_PROJECT["CMakeLists.txt"].replace(" C)", " CXX)").replace("tiny.c", "tiny.cpp")
    files = C_PROJECT | {"CMakeLists.txt": cmake, "tiny.cpp": source}
    options, env = ("--profile", "occlum-musl", *PYTHON), on_path(occlum)
    wheel = build(cli, write_tree(tmp_path / "project", files), *options, "-o", tmp_path, env=env)
    assert wheel["path"].endswith("musllinux_1_1_x86_64.whl")
    (library,) = wheel_binaries(Path(wheel["path"])).values()
    assert (library.needed, library.rpath, library.runpath) == ((LIBC,), (), ())
    assert wheel["test"]["isolation"] == "simulation"
    code = "import tiny; print(tiny.answer())"
    result = cli("run", *options, "--with", wheel["path"], "--", "python", "-c", code, env=env)
    assert result.stdout == "42\n", result.stderr


def test_a_bundle_for_occlums_musl_takes_its_libc_and_no_glibc(cli, tmp_path, occlum):
    script = "import ctypes, demo, zlib; print(open('/proc/self/maps').read())"
    write_tree(tmp_path, {"app.py": script})
    options = ("--profile", "occlum-musl", *PYTHON, "--script", "app.py", "--format", "json")
    wheel = indexes.wheel(tmp_path, "demo")
    result = cli("bundle", wheel, *options, env=on_path(occlum), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "/lib/ld-musl-x86_64.so.1" in json.loads(result.stdout)["test"]["output"]
    bom = (tmp_path / "dist/bundle/bom.yaml").read_text()
    loader = yaml.safe_load(bom)["targets"][1]
    ((file,),) = (each["files"] for each in loader["copy"])
    assert (loader["target"], file["rename"]) == ("/lib", "ld-musl-x86_64.so.1")
    assert Path(loader["copy"][0]["from"], file["name"]).samefile(
        occlum / "x86_64-linux-musl/lib/libc.so"
    )
    assert "libc.so.6" not in bom
    assert "libgcc_s" not in bom


def test_the_rendered_files_make_a_program_that_runs_here(cli, tmp_path):
    assert cli("render", "--profile", "musllinux_1_2", "-o", tmp_path).returncode == 0
    write_tree(tmp_path, {"a.cpp": '#include <iostream>\nint main() { std::cout << "ran"; }'})
    script = ". ./env.sh && $CXX $CXXFLAGS $LDFLAGS a.cpp -o a && ./run-on-target.sh ./a"
    assert subprocess.check_output(["sh", "-c", script], cwd=tmp_path) == b"ran"
    assert read_elf(tmp_path / "a").needed == (LIBC,)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("xgboost", "has no C\\+\\+ library"),
        ("catboost", "at least clang 19"),
        (None, "has no C\\+\\+ library"),
    ],
)
def test_musl_gcc_refuses_what_it_cannot_compile_and_names_clang(tmp_path, source, cause):
    source = source or write_cxx_project(tmp_path / "project")
    with pytest.raises(InputError, match=cause) as refusal:
        plan_wheel(source, "musl-gcc", python="3.11")
    assert 'family = "clang" under [compiler]' in refusal.value.cure
    cured = write_profile(tmp_path, '[compiler]\nfamily = "clang"', "musl-gcc")
    plan = plan_wheel(source, cured, python="3.11")
    assert (plan.compiler.family, plan.libc) == ("clang", choose_sysroot(load_profile("musl-gcc")))


def test_a_c_project_is_refused_only_for_what_it_uses(tmp_path):
    cmake = C_PROJECT["CMakeLists.txt"] + "if(TESTS)\nenable_language(CXX)\nendif()\n"
    project = write_tree(tmp_path, C_PROJECT | {"CMakeLists.txt": cmake, "tests/t.cpp": ""})
    assert plan_wheel(project, "musl-gcc", python="3.11").compiler.family == "gcc"
    write_tree(project, {"CMakeLists.txt": f"{cmake}find_package(OpenMP)"})
    with pytest.raises(InputError, match="no OpenMP"):
        plan_wheel(project, "musl-gcc", python="3.11")
    without = {"CMAKE_DISABLE_FIND_PACKAGE_OpenMP": "ON"}
    assert plan_wheel(project, "musl-gcc", python="3.11", defines=without).user_defines == without


def test_links_in_a_copied_root_lead_into_it_and_never_to_this_machine(tmp_path, context):
    ours = musl.get(context, musl.from_source()).root
    files = {
        "usr/include/bits/alltypes.h": "",
        "usr/include/png16/png.h": "png",
        "usr/lib/libfoo.so.1": "foo",
        "usr/lib/pkgconfig/foo.pc": "pc",
        "lib/.keep": "",
    }
    root = write_tree(tmp_path / "alpine", files)
    shutil.copyfile(ours / "usr/lib/libc.so", root / "usr/lib/libc.so")  # with no execute bit
    for link, target in {
        "lib/ld-musl-x86_64.so.1": "/usr/lib/libc.so",
        "usr/include/png.h": "png16/png.h",
        "usr/lib/libfoo.so": "/usr/lib/libfoo.so.1",
        "usr/lib/libhost.so": "/usr/bin/env",
    }.items():
        (root / link).symlink_to(target)
    profile = write_profile(tmp_path, f'[libc]\nsysroot = "{root}"', "musllinux_1_2")
    copy = get_sysroot(context, choose_sysroot(load_profile(profile)))
    names = ("include/png.h", "lib/libfoo.so", "lib/pkgconfig/foo.pc")
    assert [(copy.root / "usr" / name).read_text() for name in names] == ["png", "foo", "pc"]
    assert (copy.version, (copy.libdir / "libhost.so").exists()) == ("1.2.5", False)


def test_occlums_gcc_8_is_too_old_for_xgboost(cli, tmp_path, occlum):
    for script in occlum.glob("bin/*"):
        older = script.read_text().replace("-pie", "-pie -U__GNUC__ -D__GNUC__=8")
        write_tree(tmp_path / "bin", {script.name: older}).joinpath(script.name).chmod(0o755)
    result = cli("wheel", "xgboost", "--profile", "occlum-musl", *PYTHON, env=on_path(tmp_path))
    assert result.returncode == 2
    assert "gcc 8." in result.stderr and "at least gcc 9" in result.stderr
    assert 'family = "clang"' in result.stderr


def test_what_is_missing_or_of_the_wrong_kind_is_named(tmp_path):
    def plan(settings, extends="musllinux_1_2", python="3.11"):
        return plan_wheel("lightgbm", write_profile(tmp_path, settings, extends), python=python)

    with pytest.raises(UnavailableError, match="absent-gcc, which is not installed"):
        plan('[libc]\ntoolchain = ["absent-gcc"]')
    with pytest.raises(InputError, match="gcc does not compile for musl"):
        plan('[compiler]\ncc = "gcc"')
    with pytest.raises(InputError, match=r"g\+\+ does not compile for musl"):
        plan('[compiler]\ncc = "musl-gcc"\ncxx = "g++"')
    with pytest.raises(InputError, match="fetches only clang"):
        plan('[compiler]\nfamily = "gcc"')
    with pytest.raises(InputError, match=r"no source of Python 3\.10"):
        plan("", python="3.10")
    of_glibc = get_sysroot(Context(), choose_sysroot(load_profile("manylinux_2_17"))).root
    with pytest.raises(InputError, match="holds glibc for x86_64, and the profile is for musl"):
        plan(f'[libc]\nsysroot = "{of_glibc}"')
    of_musl = musl.get(Context(), musl.from_source()).root
    with pytest.raises(InputError, match="holds musl for x86_64, and the profile is for glibc"):
        plan(f'[libc]\nsysroot = "{of_musl}"', "manylinux_2_17")
    with pytest.raises(InputError, match="uses only its own musl"):
        plan(f'[libc]\nsysroot = "{of_musl}"', "musl-gcc")
