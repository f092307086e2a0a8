"""When the last wheel is handed out again, and several targets in one command."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from textwrap import dedent
from uuid import uuid4

import pytest

from buildkit import Context, build_wheel, load_profile, plan_wheel, run_plans
from buildkit.toolchain.sysroot import choose_sysroot, get_sysroot
from tests.support.backends import by_command
from tests.support.builds import OLD_GLIBC, build, evaluate
from tests.support.projects import C_PROJECT, THIS_PYTHON, write_tree

pytestmark = pytest.mark.toolchain

OTHER_PYTHON = "3.13" if THIS_PYTHON == "3.12" else "3.12"
PATCH = "--- a/patched.h\n+++ b/patched.h\n@@ -1 +1 @@\n-#define PATCHED 0\n+#define PATCHED {}\n"
RECIPE = 'name = "tiny"\ncmake.defines.ANSWER = {}\npatches = [{{ file = "a.patch" }}]'
PROFILE = 'extends = "manylinux_2_{}"\nflags.c = ["-DPROFILE={}"]'
SOURCE = """
    #include <features.h>
    #include "patched.h"
    int answer(int question) {{
        int answers[] = {{{}, PATCHED, ANSWER, PROFILE, __GLIBC_MINOR__, __GNUC__ > 4}};
        return answers[question];
    }}
"""


def answers(wheel):
    code = (
        "import ctypes, sys, zipfile; wheel = zipfile.ZipFile(sys.argv[1]);"
        "library = ctypes.CDLL(wheel.extract('tiny/libtiny.so', sys.argv[1] + '.x'));"
        "print([library.answer(question) for question in range(6)])"
    )
    return json.loads(subprocess.check_output([sys.executable, "-c", code, wheel.path]))


@pytest.fixture
def rebuild(tmp_path):
    write_tree(tmp_path / "source", C_PROJECT | {"patched.h": "#define PATCHED 0\n"})
    files = {"source/tiny.c": SOURCE.format(1), "p.toml": PROFILE.format(17, 1)}
    write_tree(tmp_path, files | {"recipe.toml": RECIPE.format(1), "a.patch": PATCH.format(1)})

    def run(changes=None, **options):
        write_tree(tmp_path, changes or {})
        places = {"tree": tmp_path / "source", "output": tmp_path / "out"}
        return build_wheel(tmp_path, tmp_path / "p.toml", test=False, **places, **options)

    return run


def test_a_change_to_any_input_reaches_the_wheel_and_none_reuses_it(rebuild, monkeypatch):
    first, again = rebuild(), rebuild()
    assert answers(first) == [1, 1, 1, 1, 17, 1]
    assert (first.reused, again.reused, again.sha256) == (False, True, first.sha256)
    assert again.inputs == first.inputs
    assert {"preparing", "compiling", "repairing"} <= first.timing.steps.keys()
    assert "compiling" not in again.timing.steps

    assert answers(rebuild({"source/tiny.c": SOURCE.format(2)})) == [2, 1, 1, 1, 17, 1]
    assert answers(rebuild({"a.patch": PATCH.format(2)})) == [2, 2, 1, 1, 17, 1]
    assert answers(rebuild({"recipe.toml": RECIPE.format(2)})) == [2, 2, 2, 1, 17, 1]
    assert answers(rebuild(defines={"ANSWER": "3"})) == [2, 2, 3, 1, 17, 1]
    for capability in ("80", "86"):
        assert not rebuild(defines={"CMAKE_CUDA_ARCHITECTURES": capability}).reused
    assert answers(rebuild({"p.toml": PROFILE.format(17, 2)})) == [2, 2, 2, 2, 17, 1]
    assert answers(rebuild({"p.toml": PROFILE.format(28, 2)})) == [2, 2, 2, 2, 28, 1]
    clang = PROFILE.format(28, 2) + '\ncompiler.family = "clang"'
    assert answers(last := rebuild({"p.toml": clang})) == [2, 2, 2, 2, 28, 0]
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1700000000")
    assert rebuild().sha256 != last.sha256


def test_a_users_compiler_or_sysroot_that_changes_in_place(rebuild, tmp_path):
    libc = get_sysroot(Context(), choose_sysroot(load_profile("manylinux_2_17")))
    shutil.copytree(libc.root / "usr/include", tmp_path / "glibc/include")
    (tmp_path / "glibc/lib").mkdir()
    for library in libc.libdir.glob("*"):
        if library.is_file() and not library.name.endswith(("libc.a", "libm.a")):
            shutil.copy(library, tmp_path / "glibc/lib")

    def wrap(flag):
        (tmp_path / "cc").write_text(f'#!/bin/sh\nexec gcc {flag} "$@"\n')
        (tmp_path / "cc").chmod(0o755)

    own = """
        extends = "manylinux_2_17"
        libc.sysroot = "glibc"
        compiler = { cc = "./cc", cxx = "g++" }
    """
    wrap("-DPROFILE=5")
    assert answers(rebuild({"p.toml": own}))[3] == 5
    wrap("-DPROFILE=6")
    assert answers(rebuild())[3] == 6
    with (tmp_path / "glibc/include/features.h").open("a") as header:
        header.write("#undef PROFILE\n#define PROFILE 7\n")
    assert answers(rebuild())[3] == 7


def test_files_that_no_dependency_list_names(rebuild):
    included = '\ncmake.defines.CMAKE_C_FLAGS = "-include {recipe}/v.h -I {recipe}/more"'
    files = {"recipe.toml": RECIPE.format(1) + included, "more/w.h": "#define W 10"}
    files["source/tiny.c"] = '#include "w.h"\n' + dedent(SOURCE.format("V + W"))
    assert answers(rebuild(files | {"v.h": "#define V 1"}))[0] == 11
    assert answers(rebuild({"v.h": "#define V 2"}))[0] == 12
    assert answers(rebuild({"source/w.h": "#define W 20"}))[0] == 22


def test_objects_are_cached_while_another_run_links_the_headers(tmp_path):
    """Installing a toolchain hard-links shared headers, which changes their ctime as chmod does."""
    command = (
        "(while :; do chmod u+w a.h; sleep 0.02; done) & cc -fPIC -c slow.c -o a.o; kill $!; cc"
    )
    slow = f'#include "a.h"\nchar *id = "{uuid4()}"; void f(int n) {{ {"n += 3; " * 50_000} }}'
    files = by_command(command, "int answer(void) { return 1; }") | {"a.h": "", "slow.c": slow}
    for notes in ("first", "second"):
        project = write_tree(tmp_path / "project", files | {"NOTES": notes})
        counts = build_wheel(project, "manylinux_2_17", test=False, output=tmp_path).timing.cache
    assert (counts.hits > 0, counts.misses) == (True, 0)


def test_a_damaged_last_wheel_is_built_again(rebuild):
    first = rebuild()
    for kept in Context().home.glob(f"builds/tiny-*/last-*/{first.path.name}"):
        if kept.read_bytes() == first.path.read_bytes():
            kept.write_bytes(b"damaged")
    again = rebuild()
    assert (again.reused, again.sha256) == (False, first.sha256)


def test_a_second_python_compiles_only_what_depends_on_it(cli, tmp_path):
    module = """
        find_package(Python REQUIRED COMPONENTS Development.Module)
        add_library(minor OBJECT minor.c)
        target_link_libraries(minor Python::Module)
        add_subdirectory(core)
        target_link_libraries(tiny core $<TARGET_OBJECTS:minor>)
    """
    changes = {
        "CMakeLists.txt": C_PROJECT["CMakeLists.txt"] + module,
        "core/CMakeLists.txt": "add_library(core STATIC core.c)",
        "core/core.c": "int core;",
        "minor.c": "#include <Python.h>\nint python(void) { return PY_MINOR_VERSION; }",
        "tiny.c": "int python(void); int answer(void) { return python(); }",
    }
    write_tree(tmp_path, C_PROJECT | changes)
    build(cli, ".", *OLD_GLIBC, "--no-test", cwd=tmp_path)
    second = build(cli, ".", *OLD_GLIBC, "--no-test", "--python", OTHER_PYTHON, cwd=tmp_path)
    assert second["timing"]["targets"].keys() & {"minor", "core"} == {"minor"}
    assert evaluate(cli, second, "tiny.answer()") == OTHER_PYTHON.removeprefix("3.")


def test_a_second_python_gets_nothing_that_cmake_has_cached_for_the_first(cli, tmp_path):
    """scikit-build-core drops that cache by itself, so here buildkit runs CMake."""
    cmake = """cmake_minimum_required(VERSION 3.18)
        project(tiny C)
        set(CACHED "${Python_INCLUDE_DIR}" CACHE STRING "")
        cmake_path(GET CACHED FILENAME name)
        add_library(tiny SHARED tiny.c)
        target_compile_definitions(tiny PRIVATE NAME="for-${name}")
        install(TARGETS tiny)
    """
    files = {"CMakeLists.txt": cmake, "tiny.c": "const char *name(void) { return NAME; }"}
    write_tree(tmp_path / "project", files)
    write_tree(tmp_path, {"recipe/recipe.toml": 'name = "tiny"\nwheel = "library"'})
    for python in ("{}.{}".format(*sys.version_info), OTHER_PYTHON):
        options = ("--source", "project", "--no-test", "--python", python, "-o", python)
        wheel = build(cli, "./recipe", *OLD_GLIBC, *options, cwd=tmp_path)
        with zipfile.ZipFile(wheel["path"]) as archive:
            assert f"for-python{python}".encode() in b"".join(map(archive.read, archive.namelist()))


def test_a_wheel_never_replaces_one_that_was_tested_on_another_python(tmp_path, context, events):
    project = write_tree(tmp_path / "project", C_PROJECT)
    options = {"test": False, "config_settings": {"wheel.py-api": "py3"}}
    plans = [
        plan_wheel(project, "manylinux_2_17", python=python, defines={"ANSWER": answer}, **options)
        for python, answer in ((None, "1"), (OTHER_PYTHON, "2"))
    ]
    first, second = (each.result for each in run_plans(plans, tmp_path / "dist", context=context))
    assert (second.path, second.sha256) == (first.path, first.sha256)
    assert any("is dropped" in each.message for each in events)


def test_one_failing_target_does_not_stop_the_rest(cli, tmp_path):
    picky = "#include <features.h>\n#if __GLIBC_MINOR__ == 17\n#error too old\n#endif\n"
    write_tree(tmp_path, C_PROJECT | {"tiny.c": picky + C_PROJECT["tiny.c"]})
    targets = (*OLD_GLIBC, "--profile", "manylinux_2_28", "--profile", "occlum", "--no-test")
    result = cli("wheel", ".", *targets, cwd=tmp_path)
    assert result.returncode == 4
    assert "too old" in result.stderr
    rows = [line.split()[:3] for line in result.stdout.splitlines()[-3:]]
    assert [(profile, outcome) for profile, _, outcome in rows] == [
        ("manylinux_2_17", "FAILED:"),
        ("manylinux_2_28", "built:"),
        ("occlum", "built:"),
    ]
    assert "time: " in result.stdout
    assert "compiler cache: " in result.stdout

    report = json.loads(cli("wheel", ".", *targets, "--format", "json", cwd=tmp_path).stdout)
    folders = [(Path(each["path"]).parent.name, each["reused"]) for each in report["wheels"]]
    assert folders == [("manylinux_2_28", True), ("occlum", True)]
    assert [each["exit_code"] for each in report["failures"]] == [4]
