import pytest
import trustme

from buildkit import Context
from tests.support.web import forget_settings, serving


@pytest.fixture(autouse=True)
def no_settings(monkeypatch, tmp_path):
    forget_settings(monkeypatch, tmp_path / "user")


@pytest.fixture
def private(tmp_path, events):
    return Context(home=tmp_path / "home", listener=events.append)


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture
def ca_file(authority, tmp_path):
    (tmp_path / "ca").mkdir()
    authority.cert_pem.write_to_path(path := tmp_path / "ca/company.pem")
    return path


@pytest.fixture
def site(tmp_path):
    with serving(tmp_path / "site") as served:
        yield served


@pytest.fixture
def tls_site(tmp_path, authority):
    with serving(tmp_path / "site", authority) as served:
        yield served
