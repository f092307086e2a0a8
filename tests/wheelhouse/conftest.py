import pytest

from buildkit import make_wheelhouse
from tests.index.conftest import index, private
from tests.support import wheels
from tests.support.applications import releases
from tests.support.elf import module, outside, tree

__all__ = ["index", "outside", "private", "tree"]

# What the headers of NumPy 1 compile into a module.
_IMPORT_ARRAY = """
void *PyImport_ImportModule(const char *);
const char *texts[] = {"_ARRAY_API", "compiled against 0x%x but this version of numpy is 0x%x"};
void *import_array(void) { return PyImport_ImportModule("numpy.core._multiarray_umath"); }
"""


def built_for_numpy_1(tree):
    """The wheel of old 1.0, whose metadata allows any NumPy."""
    tree.library("old.abi3.so", module("old", before=_IMPORT_ARRAY), "-nostdlib", "-fno-ident")
    platform = "manylinux_2_17_x86_64"
    return wheels.wheel(tree, platform, requires=["numpy"], project="old", abi="cp39-abi3")


@pytest.fixture
def make(index, private, tmp_path, monkeypatch):
    """A wheelhouse in ./wheels, from the index on loopback. `text` is a requirements file's."""
    monkeypatch.chdir(tmp_path)

    def run(*requirements, text=None, profile="manylinux_2_17", **options):
        if text is not None:
            (tmp_path / "requirements.txt").write_text(text)
            options["requirement_files"] = ["requirements.txt"]
        defaults = {"python": "3.11", "output": "wheels", "test": False, "context": private}
        return make_wheelhouse(requirements, profile, **defaults | options)

    return run


@pytest.fixture
def read(make):
    """The releases that a plan has for those files."""
    return lambda *files, **more: releases(make(requirement_files=files, dry_run=True, **more))


@pytest.fixture
def plan(make):
    """Each package as "NAME VERSION ACTION", with what there is to know of it."""

    def run(*requirements, **options):
        house = make(*requirements, dry_run=True, **options)
        return {f"{each} {each.action}": each for each in house.packages}

    return run
