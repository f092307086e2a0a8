"""A set that fails its test names the packages at fault, without importing each one alone."""

import pytest

from buildkit import CheckFailedError, make_wheelhouse
from buildkit.sandbox.sandbox import Sandbox
from tests.support.indexes import wheel

pytestmark = pytest.mark.toolchain

NAMES = [f"user{number:02}" for number in range(15)]


@pytest.fixture
def fail(tmp_path, monkeypatch):
    """Test a set that must fail. Returns the error, and how many processes imported packages."""
    started, run = [], Sandbox.run

    def counting(self, argv, *arguments, **options):
        started.append(argv[-1])
        return run(self, argv, *arguments, **options)

    monkeypatch.setattr(Sandbox, "run", counting)

    def test(wheels):
        with pytest.raises(CheckFailedError) as raised:
            make_wheelhouse(wheels, "manylinux_2_17", output=tmp_path / "out")
        return raised.value, started.count("./imports.py")

    return test


def test_those_that_need_a_broken_package_are_not_imported_alone(fail, tmp_path):
    users = [wheel(tmp_path, each, "1.0", "zbase", text="import zbase") for each in NAMES]
    base = wheel(tmp_path, "zbase", text="raise OSError('no base')")
    other = wheel(tmp_path, "other", text="raise OSError('no other')")
    error, runs = fail([*users, base, other])
    assert "Importing zbase failed" in error.cause
    assert "Importing other failed" in error.cause
    assert "Importing user07, which needs zbase, failed in the same way." in error.cause
    assert runs == 3


def test_a_failure_that_names_no_package_is_found_by_halves(fail, tmp_path):
    crashes = wheel(tmp_path, "late", text="import atexit, os; atexit.register(os._exit, 3)")
    error, runs = fail([crashes, *(wheel(tmp_path, each) for each in NAMES)])
    assert "Importing late failed" in error.cause
    assert runs == 9
