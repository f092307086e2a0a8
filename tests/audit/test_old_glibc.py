"""Verdicts for manylinux_2_17, confirmed by the loader of glibc 2.17 itself."""

import subprocess

import pytest

from buildkit.core.context import Context
from buildkit.target.load import load_profile
from buildkit.toolchain.sysroot import choose_sysroot, get_sysroot
from tests.support.elf import NEEDS_GLIBC_2_34, PLAIN, PT_LOAD, edit_segment
from tests.support.wheels import only_finding, verdict

pytestmark = pytest.mark.toolchain

PROFILE = "manylinux_2_17"


@pytest.fixture(scope="module")
def old_loader_says():
    libdir = get_sysroot(Context(), choose_sysroot(load_profile(PROFILE))).libdir

    def run(library, *, relocating=False):
        trace = {"LD_TRACE_LOADED_OBJECTS": "1", "LD_WARN": "1"}
        options, env = ([], trace) if relocating else (["--list"], {})
        argv = [libdir / "ld-linux-x86-64.so.2", "--library-path", libdir, *options, library]
        return subprocess.run(argv, capture_output=True, text=True, env=env).stderr

    return run


def test_a_plain_library_loads(tree, old_loader_says):
    library = tree.library("a.so")
    assert (old_loader_says(library), verdict(library, profile=PROFILE)) == ("", [])


@pytest.mark.parametrize(
    ("source", "flag", "version"),
    [
        (NEEDS_GLIBC_2_34, "-O0", "GLIBC_2.34"),
        (
            f"static int x; int *p = &x;\n{PLAIN}",
            "-Wl,-z,pack-relative-relocs",
            "GLIBC_ABI_DT_RELR",
        ),
    ],
)
def test_a_version_that_it_lacks(tree, old_loader_says, source, flag, version):
    library = tree.library("a.so", source, flag)
    assert f"version `{version}' not found" in old_loader_says(library)
    assert version in only_finding(library, "error", "glibc-too-new", profile=PROFILE).message


def test_a_misaligned_segment(tree, old_loader_says):
    library = tree.library("a.so")
    edit_segment(library, PT_LOAD, align=0x200000)
    assert "address/offset not properly aligned" in old_loader_says(library)
    only_finding(library, "error", "misaligned-segment", profile=PROFILE)


def test_a_newer_function_with_no_version(tree, outside, old_loader_says):
    library = tree.library(
        "a.so",
        "void getrandom(void); void *f = getrandom;",
        "-nostdlib",
        outside.library("libc.so.6", "", "-nostdlib"),
    )
    assert "undefined symbol: getrandom" in old_loader_says(library, relocating=True)
    only_finding(library, "error", "glibc-too-new", profile=PROFILE)
