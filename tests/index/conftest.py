import pytest

from buildkit import Context
from tests.support.web import forget_settings, serving


@pytest.fixture
def private(tmp_path, events):
    return Context(home=tmp_path / "a home", listener=events.append)


@pytest.fixture
def index(tmp_path, monkeypatch):
    """The only index, and the only network setting."""
    forget_settings(monkeypatch, tmp_path / "user")
    with serving(tmp_path / "index") as site:
        monkeypatch.setenv("PIP_INDEX_URL", site.url)
        yield site


@pytest.fixture
def extra(index, tmp_path, monkeypatch):
    with serving(tmp_path / "extra") as site:
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", site.url)
        yield site
