import pytest

from buildkit.wheelhouse import make_wheelhouse
from tests.packages.conftest import index, private
from tests.support.elf import outside, tree

__all__ = ["index", "outside", "private", "tree"]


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
def plan(make):
    """Each package as "NAME VERSION ACTION", with what there is to know of it."""

    def run(*requirements, **options):
        house = make(*requirements, dry_run=True, **options)
        return {f"{each} {each.action}": each for each in house.packages}

    return run
