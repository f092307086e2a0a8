"""A project's flags for the CPU, against the level that the target has."""

import pytest

from buildkit import BuildFailedError, build_wheel
from tests.support.backends import by_command
from tests.support.builds import OLD_GLIBC, build, call, contents
from tests.support.projects import C_PROJECT, write_tree
from tests.support.wheels import write_profile

pytestmark = pytest.mark.toolchain

HAS_AVX2 = """
    int {}(void) {{
    #ifdef __AVX2__
        return 1;
    #endif
        return 0;
    }}
"""


def project(folder, cmake, **files):
    changes = {
        "CMakeLists.txt": C_PROJECT["CMakeLists.txt"] + cmake,
        "tiny.c": HAS_AVX2.format("answer"),
    }
    return write_tree(folder / "project", C_PROJECT | changes | files)


def test_flags_above_the_level_are_dropped_wherever_they_hide(cli, tmp_path):
    cmake = """
        file(WRITE ${CMAKE_BINARY_DIR}/more "-march=native -O2")
        target_compile_options(tiny PRIVATE @${CMAKE_BINARY_DIR}/more -mavx2)
    """
    tree = project(tmp_path, f"{cmake}set_property(TARGET tiny PROPERTY SOURCES bmi.c)")
    (tree / "tiny.c").rename(tree / "bmi.c")  # which is no excuse when every file has the flag
    wheel = build(cli, tree, *OLD_GLIBC, "--no-test", "-o", tmp_path)
    assert call(wheel["path"], "answer()") == 0
    assert "Leaving out the project's -march=native" in wheel["stderr"]
    assert "compiles with -mavx2, which the target's CPU may lack" in wheel["stderr"]


RESPONSE_FILES = {
    "outer.rsp": "-msse2\r\n"
    + r""" "-DONE=\"a b\"" -DTWO=\"it\'s\" '-DTHREE="$x `y` *"' @inner\ file.rsp"""
    + "\r\n",
    "inner file.rsp": r"""-"march"=native --machine-arch=native "-DFOUR=\"\\\\\"" """,
}


def test_response_files_and_long_flags_are_read_as_gcc_reads_them(tmp_path):
    flags = "@outer.rsp --machine arch=native --machine=arch=native"
    source = HAS_AVX2.format("answer") + 'const char *text = "<" ONE TWO THREE FOUR ">";'
    project = write_tree(tmp_path / "p", by_command(f"cc {flags}", source))
    for name, text in RESPONSE_FILES.items():
        (project / name).write_bytes(text.encode())
    wheel = build_wheel(project, "manylinux_2_17", test=False, output=tmp_path)
    assert b"<a bit's$x `y` *\\>" in contents(wheel.path)["tiny/libtiny.so"]
    assert call(wheel.path, "answer()") == 0

    (project / "outer.rsp").write_text("@outer.rsp")
    with pytest.raises(BuildFailedError, match="one names itself"):
        build_wheel(project, "manylinux_2_17", test=False, output=tmp_path)


def test_cmakes_own_response_files_keep_their_quoting(tmp_path):
    cmake = 'target_compile_definitions(tiny PRIVATE "TEXT=\\"two words\\"")\n'
    cmake += "target_compile_options(tiny PRIVATE -msse2)"
    tree = project(tmp_path, cmake, **{"tiny.c": "int answer(void) { return sizeof TEXT; }"})
    forced = {"CMAKE_NINJA_FORCE_RESPONSE_FILE": "ON"}
    wheel = build_wheel(tree, "manylinux_2_17", defines=forced, test=False, output=tmp_path)
    assert call(wheel.path, "answer()") == len("two words") + 1


def test_a_profile_of_that_level_keeps_them(tmp_path):
    tree = project(tmp_path, "target_compile_options(tiny PRIVATE -mavx2)")
    profile = write_profile(tmp_path, 'cpu = "x86-64-v3"')
    wheel = build_wheel(tree, profile, test=False, output=tmp_path)
    assert call(wheel.path, "answer()") == 1


def test_a_file_that_is_chosen_at_run_time_keeps_its_flags(cli, tmp_path):
    cmake = """
        target_sources(tiny PRIVATE wide.c choice.c)
        set_source_files_properties(wide.c PROPERTIES COMPILE_OPTIONS -mavx2)
    """
    choice = 'int may_widen(void) { return __builtin_cpu_supports("avx2"); }'
    tree = project(tmp_path, cmake, **{"wide.c": HAS_AVX2.format("wide"), "choice.c": choice})
    wheel = build(cli, tree, *OLD_GLIBC, "--no-test", "-o", tmp_path)
    assert (call(wheel["path"], "answer()"), call(wheel["path"], "wide()")) == (0, 1)
    assert "Keeping -mavx2 on 1 of 3 files" in wheel["stderr"]

    write_tree(tree, {"choice.c": "int may_widen(void) { return 1; }", "bench.py": "cpuinfo"})
    assert call(build(cli, tree, *OLD_GLIBC, "--no-test", "-o", tmp_path)["path"], "wide()") == 0


def test_clangs_fast_math_leaves_infinity_alone(tmp_path):
    source = {"tiny.c": "int answer(void) { return __FINITE_MATH_ONLY__; }"}
    tree = project(tmp_path, "target_compile_options(tiny PRIVATE -ffast-math)", **source)
    profile = write_profile(tmp_path, 'compiler.family = "clang"', "manylinux_2_17")
    assert call(build_wheel(tree, profile, test=False, output=tmp_path).path, "answer()") == 0
