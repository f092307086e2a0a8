"""What only shows when wheels are installed: NumPy's ABI, shared files and METADATA."""

import os

import pytest

from buildkit.audit import audit_paths
from buildkit.audit.report import format_text
from tests.support.elf import Tree, module
from tests.support.wheels import DIST_INFO, audit, only_finding, verdict, wheel

C_API = "module compiled against ABI version 0x%x but this version of numpy is 0x%x"
PYBIND11 = "pybind11 numpy support requires numpy >= 1.7.0"
# The strings that each binding compiles in. test_pypi_wheels.py has the real ones.
STRINGS = {
    "C API 1": [C_API, "numpy.core._multiarray_umath"],
    "C API 2": [
        C_API,
        "numpy._core._multiarray_umath",
        "numpy.core._multiarray_umath",
        "compiled against NumPy C-API version 0x%x (NumPy 1.23) but the running NumPy has",
    ],
    "Cython 1": ["numpy.core.umath failed to import"],
    "pybind11 2.11": [PYBIND11, "numpy.core.multiarray"],
    "pybind11 2.12": [PYBIND11, "numpy._core", "numpy.core"],
    "rust-numpy 0.21": ["numpy-0.21.0/src/npyffi/array.rs", "numpy.core.multiarray"],
    "nanobind": ["numpy", "numpy.ndarray"],
}
EXTEND_PATH = "__path__ = __import__('pkgutil').extend_path(__path__, __name__)"
DECLARE_NAMESPACE = '''# A licence.
"""A namespace."""
try:
    import pkg_resources
    pkg_resources.declare_namespace(__name__)
except ImportError:
    import pkgutil
    __path__ = pkgutil.extend_path(__path__, __name__)
'''


def add_module(tree, binding, name="core"):
    texts = ", ".join(f'"{each}"' for each in STRINGS[binding])
    before = f"const char *texts[] = {{{texts}}}; void *PyImport_ImportModule(const char *);"
    return tree.library(f"p/{name}.so", module(name, before, "PyImport_ImportModule(*texts)"))


def pure(folder, project, files=(), platform="any", **options):
    tree = Tree(folder / f"{project}{options.get('version', '')}")
    for name, content in dict(files).items():
        tree.write(name, content)
    return wheel(tree, platform, project=project, **options)


def errors(*paths):
    return [each for artifact in audit_paths(paths).artifacts for each in artifact.errors]


@pytest.mark.parametrize(
    ("binding", "allowed", "refused"),
    [
        ("C API 1", "<2", ["2.2.6"]),
        ("C API 2", ">=1.23", ["1.22.4"]),
        ("Cython 1", "<2", ["2.2.6"]),
        ("pybind11 2.11", "<2", ["2.2.6"]),
        ("pybind11 2.12", "", []),
        ("rust-numpy 0.21", "", []),
        ("nanobind", None, []),
    ],
)
def test_a_set_fails_if_its_numpy_cannot_work(tree, tmp_path, binding, allowed, refused):
    add_module(tree, binding)
    built = wheel(tree)
    assert audit(built).to_json()["numpy"] == allowed
    numpys = {each: pure(tmp_path, "numpy", version=each) for each in ("1.22.4", "1.26.4", "2.2.6")}
    found = {version: errors(built, numpy) for version, numpy in numpys.items()}
    assert [v for v in found if [each.rule for each in found[v]] == ["numpy-abi"]] == refused
    assert errors(built, *numpys.values()) == []  # a folder that offers a choice


def test_a_wheel_gets_a_note_if_it_lets_pip_choose_numpy_2(tree):
    add_module(tree, "C API 1")
    built = wheel(tree, requires=["numpy>=1.21"])
    assert "NumPy 2" in only_finding(built, "note", "numpy-abi").message
    assert "Built for NumPy: 1 (needs numpy<2)" in format_text(audit_paths([built]))
    assert verdict(wheel(tree, requires=["numpy (<1.27,>=1.21)"])) == []


def test_a_stale_module_counts_unless_it_has_a_twin_for_numpy_2(tree):
    add_module(tree, "C API 1", "core_np1")
    add_module(tree, "C API 2", "other")
    assert audit(wheel(tree)).numpy == ">=1.23,<2"
    add_module(tree, "C API 2", "core_np2")
    assert audit(wheel(tree)).numpy == ">=1.23"


def test_a_module_too_large_to_keep_in_memory_is_searched_too(tree):
    os.truncate(add_module(tree, "C API 1"), 30 << 20)
    assert audit(tree.root).numpy == "<2"


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("common.py", "OLD = 1", "NEW = 1"),
        ("cv/__init__.py", "", "from cv.core import *"),
        ("cv/__init__.py", f"{EXTEND_PATH}\nA = 1", f"{EXTEND_PATH}\nA = 2"),
        ("cv/tests/data.bin", "1", "2"),
        ("license.py", "A = 1", "A = 2"),
    ],
)
def test_two_wheels_may_not_own_one_file(tmp_path, name, first, second):
    a, b = pure(tmp_path, "a", {name: first}), pure(tmp_path, "b", {name: second})
    found = errors(a, b)
    assert [(each.rule, each.file) for each in found] == [("file-clash", name)] * 2
    assert b.name in found[0].message


def test_files_clash_where_they_are_installed(tmp_path):
    a = pure(tmp_path, "a", {"common.py": "1"})
    assert errors(a, pure(tmp_path, "b", {"b-1.0.data/purelib/common.py": "2"}))


def test_harmless_overlaps_pass(tmp_path):
    strays = ["tests/__init__.py", "docs/conf.py", "README.md", "LICENSE", "google/LICENSE.txt"]
    wheels = [
        pure(tmp_path, project, {"same.py": "1", "google/__init__.py": init} | own)
        for project, init in {"a": "", "b": EXTEND_PATH, "c": DECLARE_NAMESPACE}.items()
        for own in [dict.fromkeys(strays, project)]
    ]
    assert errors(*wheels) == []


@pytest.mark.parametrize("name", ["nvidia/include/cuda.h", "jupyter.py"])
def test_a_file_that_no_import_depends_on_gets_a_warning(tmp_path, name):
    wheels = [pure(tmp_path, p, {name: f"if __name__ == '__main__': {p}()"}) for p in "ab"]
    found = [each for artifact in audit_paths(wheels).artifacts for each in artifact.findings]
    assert [(each.severity, each.file) for each in found] == [("warning", name)] * 2


def test_wheels_that_are_never_installed_together_do_not_clash(tmp_path):
    a = pure(tmp_path, "a", {"common.py": "1"}, "manylinux2014_x86_64")
    assert errors(a, pure(tmp_path, "a", {"common.py": "2"}, version="2.0")) == []
    assert errors(a, pure(tmp_path, "b", {"common.py": "2"}, "manylinux_2_28_aarch64")) == []
    assert errors(a, pure(tmp_path, "c", {"common.py": "2"}, "manylinux_2_28_x86_64"))


@pytest.mark.parametrize(
    ("old", "new", "is_refused"),
    [
        (b"Version: 1.0", b"Version: 0.0.0", True),
        (b"Version: 1.0", b"Version: 1.0+cpu", True),
        (b"Version: 1.0", b"Version: unknown", True),
        (b"Name: p", b"Name: q", True),
        (b"Version: 1.0", b"Version: 1.0.0", False),
        (b"Name: p", b"Name: P", False),
    ],
)
def test_metadata_must_agree_with_the_file_name(tree, old, new, is_refused):
    def edit(members):
        members[f"{DIST_INFO}/METADATA"] = members[f"{DIST_INFO}/METADATA"].replace(old, new)

    found = verdict(wheel(tree, "any", edit=edit), ignore=["wrong-record"])
    assert found == [("error", "wrong-metadata")] * is_refused
