"""The test of a set computes, hides no failure, and is of the set as pip installs it."""

import sys
import zipfile

import pytest

from buildkit import make_wheelhouse
from buildkit.core import process
from buildkit.core.errors import CheckFailedError
from tests.sandbox.conftest import make_wheel

__all__ = ["make_wheel"]
pytestmark = pytest.mark.toolchain

# A stand-in for orjson, with the two functions that its check calls.
ORJSON = """
from json import loads, dumps as _dumps
def dumps(value): return _dumps(value, separators=(",", ":")).encode()
"""


@pytest.fixture
def package(make_wheel):
    def make(name, text="", files=None, metadata=()):
        files = {f"{name}/__init__.py": text, **(files or {})}
        return make_wheel(files, name=name, metadata=metadata)

    return make


@pytest.fixture
def gather(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *wheels, **options: make_wheelhouse(
        wheels, "manylinux_2_17", python="3.11", output="wheels", **options
    )


def test_the_summary_tells_what_computed_and_what_is_unproved(gather, package):
    reader = """
import ctypes, ctypes.util, sys
NAME = "stripes"
def load():
    if sys.platform == "win32":
        return ctypes.CDLL(ctypes.util.find_library("windowsonly"))
    ctypes.CDLL("libm.so.6"), ctypes.CDLL("libgcc_s.so.1"), ctypes.CDLL("libdots.so.2")
    return ctypes.CDLL(ctypes.util.find_library(NAME))
"""
    barcodes = package("barcodes", files={"barcodes/reader.py": reader})
    summary = gather(package("orjson", ORJSON), package("msgpack"), barcodes).test
    assert "Computed and verified: orjson. Only imported: barcodes, msgpack." in summary
    assert "barcodes/reader.py opens the library libstripes" in summary
    assert "libdots" in summary
    assert summary.count("opens the library") == 2


def test_an_early_exit_hides_nothing(gather, package):
    wheels = package("first", "import os; os._exit(0)"), package("second", "import absent")
    with pytest.raises(CheckFailedError, match=r"(?s)first failed.*ended.*second failed.*absent"):
        gather(*wheels)


def test_one_wheels_extra_excuses_no_other_wheel(gather, package):
    frames = package("frames", metadata=['Requires-Dist: pandas; extra == "all"'])
    with pytest.raises(CheckFailedError, match=r"(?s)needy failed.*'pandas'"):
        gather(frames, package("needy", "import pandas"))


def test_a_wheel_that_pip_discards_fails(gather, package):
    wheel = package("leaf")
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content.replace(b"\nVersion: 1.0", b"\nVersion: 0.0.0"))
    with pytest.raises(CheckFailedError, match="pip on the target would not install"):
        gather(wheel, take=["leaf"])  # which overrules the audit


def test_a_shared_file_is_the_one_that_pip_leaves(gather, package, tmp_path):
    wheels = [
        package(name, files={"tests/common.py": f"OWNER = {name!r}"}) for name in ("mm", "zz", "aa")
    ]
    check = "python -c 'from tests import common; assert common.OWNER == \"aa\"'"
    gather(*wheels, take=["aa", "mm", "zz"], test_command=check)
    options = ["--no-index", "--no-deps", "-f", "wheels", "-r", "wheels/requirements.txt"]
    assert process.run([sys.executable, "-m", "pip", "install", "--target=site", *options]).ok
    assert (tmp_path / "site/tests/common.py").read_text() == "OWNER = 'aa'"


def test_a_command_finds_the_working_folder_without_naming_it(gather, package, tmp_path):
    (tmp_path / "service.py").write_text("import leaf")
    assert "python -m service" in gather(package("leaf"), test_command="python -m service").test
