import pytest

from tests.support.environments import Environment


@pytest.fixture(autouse=True)
def nothing_from_the_callers_shell(monkeypatch):
    for name in ("CONDA_PREFIX", "LD_LIBRARY_PATH", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def env(tmp_path):
    return Environment(tmp_path / "mon café")
