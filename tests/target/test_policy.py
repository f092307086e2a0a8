"""The build, the audit and the test take one view of the target's CPU and libraries."""

import pytest

from buildkit import build_wheel
from tests.support.builds import call
from tests.support.elf import PLAIN, Tree
from tests.support.projects import C_PROJECT, write_tree
from tests.support.wheels import verdict, wheel, write_profile

HAS_SSE42 = """
    int answer(void) {
    #ifdef __SSE4_2__
        return 1;
    #endif
        return 0;
    }
"""


def marked_as_v2(folder):
    tree = Tree(folder / "marked")
    tree.library("p/a.so", PLAIN, "-march=x86-64-v2", "-mneeded")
    return wheel(tree, "manylinux_2_17_x86_64")


@pytest.mark.toolchain
@pytest.mark.parametrize(("setting", "has_v2"), [("", True), ('cpu = "x86-64"', False)])
def test_all_three_agree_on_the_cpu(tmp_path, monkeypatch, setting, has_v2):
    monkeypatch.delenv("BUILDKIT_QEMU")
    profile = write_profile(tmp_path, setting, "manylinux_2_17")
    cmake = C_PROJECT["CMakeLists.txt"] + "target_compile_options(tiny PRIVATE -msse4.2)"
    files = C_PROJECT | {"CMakeLists.txt": cmake, "tiny.c": HAS_SSE42}
    built = build_wheel(write_tree(tmp_path / "tiny", files), profile, output=tmp_path)

    build_allows = call(built.path, "answer()") == 1
    audit_allows = ("error", "cpu-level") not in verdict(marked_as_v2(tmp_path), profile=profile)
    test_allows = built.test.cpu == "x86-64-v2"
    assert (build_allows, audit_allows, test_allows) == (has_v2, has_v2, has_v2)


def test_the_default_level_is_no_promise_of_the_tag(tmp_path):
    marked = marked_as_v2(tmp_path)
    assert verdict(marked) == [("error", "cpu-level")]
    assert verdict(marked, profile="manylinux_2_17") == [("warning", "cpu-level")]
    assert verdict(marked, profile="occlum") == []


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("runtime", "has_it"),
    [
        ("", True),
        ('runtime = { baseline = "libc" }', False),
        ('runtime = { baseline = "libc", libraries = ["libstdc++.so.6"] }', True),
    ],
)
def test_the_audit_and_the_test_agree_on_the_libraries(cli, tmp_path, runtime, has_it):
    profile = write_profile(tmp_path, runtime, "manylinux_2_17")
    tree = Tree(tmp_path / "tree")
    tree.library("p/a.so", PLAIN, Tree(tmp_path / "outside").library("libstdc++.so.6"))
    found = verdict(wheel(tree, "manylinux_2_17_x86_64"), profile=profile)
    load = "import ctypes; ctypes.CDLL('libstdc++.so.6')"
    loaded = cli("run", "--profile", profile, "--", "python", "-c", load)
    assert (("error", "missing-library") not in found, loaded.returncode == 0) == (has_it, has_it)
