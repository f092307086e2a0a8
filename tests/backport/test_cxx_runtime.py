"""The wheel with the new libstdc++: one copy in a process, and what the audit lets it excuse."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from buildkit import Context, audit_paths, repair_wheel
from buildkit.audit.system_libraries import cxx_runtime_has
from buildkit.backport.cxx_runtime import get_cxx_runtime
from buildkit.binary.elf import read_elf_tables
from tests.support.builds import OLD_GLIBC, contents
from tests.support.elf import GXX, RPATH, Tree, tool
from tests.support.wheels import audit, verdict, wheel

pytestmark = pytest.mark.toolchain

OURS = "buildkit_cxx_runtime/libstdc++.so.6"
TO_OURS = f"{RPATH}$ORIGIN/../buildkit_cxx_runtime"
NEW_CXX = """
    #include <stdexcept>
    #include <string>
    extern "C" int answer() {
        try { throw std::runtime_error(std::string("4") + "2"); }
        catch (const std::exception &error) { return std::stoi(error.what()); }
    }
"""
# Each argument is a step. The last line of the output has each libstdc++ in the process.
STEPS = """
import ctypes, os, sys
for step in sys.argv[1:]:
    if step == "runtime":
        import buildkit_cxx_runtime
    elif step in ("local", "global"):
        ctypes.CDLL("libstdc++.so.6", os.RTLD_GLOBAL if step == "global" else os.RTLD_LOCAL)
    else:
        [file] = filter(os.path.exists, (f"{folder}/{step}" for folder in sys.path))
        try:
            print(ctypes.CDLL(file).answer(), end=" ")
        except OSError as error:
            print("too-old" if "' not found" in str(error) else "failed", end=" ")
maps = {line.split()[-1] for line in open("/proc/self/maps") if "libstdc++" in line}
print(*("ours" if "buildkit_cxx_runtime" in each else each for each in maps))
"""


@pytest.fixture(scope="module")
def runtime():
    return get_cxx_runtime(Context(), "x86_64")


@pytest.fixture(scope="module")
def new_library(tmp_path_factory):
    return Tree(tmp_path_factory.mktemp("new")).library("libnew.so", NEW_CXX, TO_OURS, cc=GXX)


@pytest.mark.parametrize("arch", ["x86_64", "aarch64"])
def test_it_is_small_licensed_and_known_to_the_audit(arch, tmp_path):
    made = get_cxx_runtime(context := Context(), arch).wheel
    assert "libstdcxx" in {each.name for each in context.ledger.used}
    assert (verdict(made), audit(made).tag) == ([], f"manylinux_2_17_{arch}")
    files = {Path(name).name: content for name, content in contents(made).items()}
    assert b"GNU GENERAL PUBLIC LICENSE" in files["COPYING"]
    assert b"GCC RUNTIME LIBRARY EXCEPTION" in files["RUNTIME.LIBRARY.EXCEPTION"]
    assert json.loads(files["buildkit.cdx.json"])["components"][0]["name"] == "libstdc++"
    (library := tmp_path / "libstdc++.so.6").write_bytes(files["libstdc++.so.6"])
    assert library.stat().st_size < 4 << 20
    assert subprocess.run(["readelf", "-SW", library], capture_output=True).stderr == b""
    defined = set(read_elf_tables(library).versions_defined) - {library.name}
    assert all(map(cxx_runtime_has, defined))
    assert not cxx_runtime_has(f"GLIBCXX_3.4.{sum('GLIBCXX' in each for each in defined)}")


def test_it_has_the_same_bytes_each_time(runtime, monkeypatch, tmp_path):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1700000000")

    class Afresh(Context):
        def cached(self, kind, name, fill):
            return (
                super().cached(kind, name, fill) if kind != "tools" else fill(tmp_path) or tmp_path
            )

    assert get_cxx_runtime(Afresh(), "x86_64").wheel.read_bytes() == runtime.wheel.read_bytes()


def test_the_audit_excuses_libstdcxx_and_nothing_else(runtime, new_library, tmp_path):
    def errors(name, *flags, source=None, requires=(runtime.requirement,)):
        tree = Tree(tmp_path / name / "tree")
        if source:
            tree.library("p/libnew.so", source, *flags)
        else:
            tree.write("p/libnew.so", new_library.read_bytes())
        if name == "unreachable":
            tool("patchelf", "--remove-rpath", tree.root / "p/libnew.so")
        made = wheel(tree, "manylinux_2_17_x86_64", requires=requires)
        alone, together = (audit_paths([made, *more]) for more in ([], [runtime.wheel]))
        return [{each.rule for each in it.artifacts[0].errors} for it in (alone, together)]

    assert errors("sound") == [set(), set()]
    assert errors("undeclared", requires=()) == [{"runtime-too-new"}] * 2
    assert errors("unreachable") == [{"runtime-too-new"}] * 2
    outside, calls = Tree(tmp_path / "outside"), "int f(void); int g(void) { return f(); }"
    other = outside.library("libother.so", "int f(void) { return 1; }")
    assert errors("other", other, TO_OURS, source=calls) == [{"missing-library"}] * 2
    script = outside.write("versions", "GLIBCXX_3.4.99 { f; };")
    future = outside.library("libstdc++.so.6", "void f(void) {}", f"-Wl,--version-script={script}")
    alone, together = errors("future", future, TO_OURS, source=calls)
    assert ("runtime-too-new" in alone, "bundled-too-old" in together) == (True, True)


def test_an_untouched_module_in_a_folder_gets_the_installed_runtime(runtime, new_library, tmp_path):
    site = Tree(tmp_path / "site-packages")
    new = site.write("p/libnew.so", new_library.read_bytes())
    site.library("q/old.so", "void f(void) {}", new, "-lstdc++", f"{RPATH}$ORIGIN/../p")
    assert ("error", "runtime-too-new") in verdict(tmp_path, profile="manylinux_2_17")
    shutil.unpack_archive(runtime.wheel, site.root, "zip")
    assert verdict(tmp_path, profile="manylinux_2_17") == []


def test_a_process_on_an_old_glibc_has_one_copy_in_any_order(cli, tmp_path):
    tree = Tree(tmp_path / "tree")
    tree.library("p/libnew.so", NEW_CXX, cc=GXX)
    repaired = repair_wheel(wheel(tree), tmp_path / "out", profile="manylinux_2_17")
    untouched = Tree(tmp_path / "work")
    untouched.library("old.so", "int answer(void) { return 1; }", "-lstdc++")
    untouched.library("broken.so", "extern int x; int answer(void) { return x; }", "-lstdc++")
    untouched.write("steps.py", STEPS)
    new, system = "p/libnew.so", "/lib64/libstdc++.so.6"
    expected = {
        f"steps.py old.so {new}": "1 42 ours",
        f"steps.py local {new}": "42 ours",
        f"steps.py global {new}": "42 ours",
        f"steps.py {new} global {new}": "42 42 ours",
        f"steps.py broken.so {new}": "failed 42 ours",
        # No .pth file runs in these.
        f"-S steps.py {new} old.so global {new}": "42 1 42 ours",
        f"-S steps.py runtime old.so {new}": "1 42 ours",
        f"-S steps.py old.so {new}": f"1 too-old {system}",
        f"-S steps.py global runtime {new}": f"too-old {system}",
    }
    driver = f"""
import os, site, subprocess, sys
for each in {list(expected)}:
    path = {{"PYTHONPATH": site.getsitepackages()[0]}} if each.startswith("-S") else {{}}
    subprocess.run([sys.executable, *each.split()], env=os.environ | path, check=True)
"""
    wheels = ["--with", repaired.wheel, "--with", repaired.runtime]
    result = cli("run", *OLD_GLIBC, *wheels, "--", "python", "-c", driver, cwd=untouched.root)
    assert result.stdout.splitlines() == list(expected.values()), result.stderr


@pytest.mark.parametrize(("release", "wins"), [(99, True), (19, False)])
def test_the_machines_own_copy_is_used_only_if_it_is_newer(runtime, tmp_path, release, wins):
    shutil.unpack_archive(runtime.wheel, tmp_path, "zip")
    (folder := tmp_path / "system").mkdir()
    own = shutil.copy(tmp_path / OURS, folder / f"libstdc++.so.6.0.{release}")
    (folder / "libstdc++.so.6").symlink_to(own)
    env = {"PYTHONPATH": str(tmp_path), "LD_LIBRARY_PATH": str(folder)}
    argv = [sys.executable, "-S", "-c", STEPS, "runtime", "local"]
    loaded = subprocess.run(argv, env=env, capture_output=True, text=True).stdout
    assert loaded == f"{own if wins else 'ours'}\n"
