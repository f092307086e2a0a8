"""Extension modules against their Python. Where this Python can tell, it is asked first."""

import sys
import sysconfig

import pytest

from buildkit.core.errors import InputError
from tests.support.elf import GXX, MUSL, PLAIN, calling, complaint_of_python, module
from tests.support.wheels import MUSLLINUX, audit, only_finding, verdict, wheel, write_profile

THIS = f"cp3{sys.version_info.minor}-cp3{sys.version_info.minor}"
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
HIDDEN = '__attribute__((visibility("hidden"))) void *PyInit_core(void);'
MANGLED = """
    extern "C" void *PyModuleDef_Init(void *);
    void *PyInit_core() { return PyModuleDef_Init(0); }
"""


@pytest.mark.parametrize("suffix", [SUFFIX, ".abi3.so", ".so"])
def test_an_init_function_of_another_name(tree, suffix):
    tree.library(f"p/core{suffix}", module("other"))
    assert "PyInit_core" in complaint_of_python("import p.core", tree)
    finding = only_finding(wheel(tree, abi=THIS), "error", "init-function")
    assert finding.message == "exports PyInit_other, but Python looks for PyInit_core"


@pytest.mark.parametrize(
    ("source", "cc", "why"),
    [
        (module(before=HIDDEN), "gcc", "does not export PyInit_core"),
        (MANGLED, GXX, "under a C++ name"),
    ],
    ids=["hidden", "mangled"],
)
def test_an_init_function_that_python_cannot_see(tree, source, cc, why):
    tree.library(f"p/core{SUFFIX}", source, cc=cc)
    assert "PyInit_core" in complaint_of_python("import p.core", tree)
    assert why in only_finding(wheel(tree, abi=THIS), "error", "init-function").message


def test_a_library_for_ctypes_may_be_named_like_a_module(tree):
    tree.library(f"p/helper{SUFFIX}", PLAIN)
    tree.library(f"p/sub/__init__{SUFFIX}", module("sub"))
    assert complaint_of_python("import p.sub", tree) == ""
    assert verdict(wheel(tree, abi=THIS)) == []


@pytest.mark.parametrize(
    ("abi", "suffix"),
    [
        ("cp39-abi3", ".cpython-39-x86_64-linux-gnu.so"),
        ("cp312-cp312", ".cpython-311-x86_64-linux-gnu.so"),
        ("cp312-cp312", ".cpython-312-aarch64-linux-gnu.so"),
        ("cp312-cp312", ".cpython-312-x86_64-linux-musl.so"),
        ("cp314-cp314t", ".cpython-314-x86_64-linux-gnu.so"),
        ("cp314-cp314t", ".abi3.so"),
        ("py3-none", ".cpython-312-x86_64-linux-gnu.so"),
    ],
)
def test_a_suffix_that_the_wheels_python_does_not_try(tree, abi, suffix):
    tree.library(f"p/core{suffix}", module())
    assert only_finding(wheel(tree, abi=abi), "error", "module-suffix").file == f"p/core{suffix}"
    tree.write("p/core.py", "")
    assert "in its place" in only_finding(wheel(tree, abi=abi), "warning", "module-suffix").message


@pytest.mark.parametrize(
    ("abi", "suffix"),
    [("cp310-cp310", ".cpython-310-x86_64-linux-gnu.so"), ("cp39-abi3", ".abi3.so")],
)
def test_suffixes_that_musls_python_tries(tree, abi, suffix):
    tree.library(f"p/core{suffix}", module(), cc=MUSL)
    assert audit(wheel(tree, MUSLLINUX, abi=abi)).ok


def test_a_function_that_this_python_no_longer_has(tree):
    tree.library(f"p/core{SUFFIX}", calling("_PyGen_Send"))
    assert "_PyGen_Send" in complaint_of_python("import p.core", tree)
    assert (
        "_PyGen_Send (in 3." in only_finding(wheel(tree, abi=THIS), "error", "python-abi").message
    )


def test_an_abi3_wheel_is_held_to_the_oldest_python_in_its_tag(tree):
    tree.library("p/core.abi3.so", calling("PyType_GetName"))
    finding = only_finding(wheel(tree, abi="cp39-abi3"), "error", "python-abi")
    assert "which Python 3.9 to 3.10 does not have" in finding.message
    assert verdict(wheel(tree, abi="cp311-abi3")) == []
    tree.library("p/core.abi3.so", calling("PyRun_SimpleStringFlags"))
    only_finding(wheel(tree, abi="cp311-abi3"), "warning", "unstable-abi")


def test_the_tags_are_held_against_the_profiles_python(tree, tmp_path):
    tree.library("p/core.so", module())
    built = wheel(tree, "manylinux_2_17_x86_64", abi="cp312-cp312")
    profile = write_profile(tmp_path, 'python.version = "3.11"')
    assert "Python 3.11" in only_finding(built, "error", "wrong-tag", profile=profile).message
    assert verdict(built, profile=profile, python="3.12") == []
    assert verdict(built, profile="manylinux_2_28") == []
    with pytest.raises(InputError, match="without a profile"):
        audit(built, python="3.12")
