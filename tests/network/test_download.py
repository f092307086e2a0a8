"""buildkit's own HTTP client."""

import gzip
from pathlib import Path

import pytest

from buildkit import InputError, UnavailableError
from buildkit.core.files import file_digest
from buildkit.network import settings
from buildkit.network.download import Downloader
from buildkit.network.relay import Reply, relaying
from tests.support.indexes import sdist
from tests.support.servers import unusable
from tests.support.web import LOGIN, SECRET, Answer, always, needs_login, once, proxy, serving


@pytest.fixture
def archive(tmp_path):
    return sdist(tmp_path / "site", "a")


@pytest.fixture
def download(archive, tmp_path):
    def run(url, *, checked=True):
        hashes = {"sha256": file_digest(archive)} if checked else {}
        downloader = Downloader(settings.read_settings())
        downloader.save_archive("it", f"{url}/a/{archive.name}", tmp_path / "got", hashes)
        return (tmp_path / "got").read_bytes()

    return run


def test_a_login_follows_a_redirect_only_to_its_own_server(site, download, tmp_path):
    with serving(site.folder) as other:

        def redirect(request):
            there = (
                other.url + request.path[4:] if "/hop" in request.path else f"/hop{request.path}"
            )
            return needs_login(request) or Answer(302, headers={"Location": there})

        site.interfere = redirect
        download(site.with_login())
    assert [each.headers["Authorization"] for each in other.requests] == [None]


def test_a_netrc_file_as_windows_saves_it(site, download):
    site.interfere = needs_login
    text = f"machine 127.0.0.1\nlogin team\npassword {SECRET}\n"
    (Path.home() / ".netrc").write_text(text, "utf-8-sig", newline="\r\n")
    download(site.url)
    download(site.url.replace("://", "://team@"))


@pytest.mark.parametrize("fault", [Answer(503), Answer(429), Answer(200, bytes(9999), cut_at=5000)])
def test_a_passing_fault_is_tried_again(site, download, fault):
    site.interfere = once(fault)
    download(site.url)


@pytest.mark.parametrize("checked", [True, False])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_content_encoding(site, archive, download, compress, checked):
    answer = Answer(200, compress(archive.read_bytes()), {"Content-Encoding": "gzip"})
    site.interfere = always(answer)
    assert download(site.url, checked=checked) == archive.read_bytes()


def test_half_an_archive_of_unstated_length(site, archive, download):
    site.interfere = always(Answer(200, archive.read_bytes()[:-200]))
    with pytest.raises(UnavailableError, match="not a whole archive"):
        download(site.url, checked=False)


@pytest.mark.parametrize(
    ("variable", "scheme"),
    [("PIP_PROXY", f"{LOGIN}@"), ("https_proxy", f"http://{LOGIN}@"), ("ALL_PROXY", "socks5h://")],
)
def test_proxies(tls_site, ca_file, download, monkeypatch, variable, scheme):
    monkeypatch.setenv("CURL_CA_BUNDLE", str(ca_file))
    with proxy() as (address, ports):
        monkeypatch.setenv(variable, scheme + address)
        download(tls_site.url)
        monkeypatch.setenv("NO_PROXY", "example.org,127.0.0.0/8")
        download(tls_site.url)
    assert len(ports) == 1


def test_a_client_certificate(authority, ca_file, download, monkeypatch, tmp_path):
    monkeypatch.setenv("PIP_CERT", str(ca_file))
    with serving(tmp_path / "site", authority, wants_client_certificate=True) as site:
        with pytest.raises(UnavailableError):
            download(site.url)
        monkeypatch.setenv("PIP_CLIENT_CERT", str(own := tmp_path / "me.pem"))
        with pytest.raises(InputError, match="client-cert"):
            download(site.url)
        authority.issue_cert("me").private_key_and_cert_chain_pem.write_to_path(own)
        download(site.url)


def test_the_true_causes(site, tls_site, download, monkeypatch):
    def cause(url):
        with pytest.raises(UnavailableError) as raised:
            download(url)
        return raised.value.cause

    assert "certificate is not trusted" in cause(tls_site.url)
    assert "HTTP status 404" in cause(f"{site.url}/absent")
    assert "Cannot download it" in cause("http://127.0.0.1:port")
    site.interfere = always(Answer(302, headers={"Location": "/"}))
    assert "redirects in a circle" in cause(site.url)
    with proxy() as (address, _):
        monkeypatch.setenv("HTTPS_PROXY", address)
        assert "proxy wants a login" in cause(tls_site.url)
    with unusable(listening=False) as address:
        monkeypatch.setenv("HTTPS_PROXY", address)
        assert "proxy cannot be reached" in cause(tls_site.url)
    monkeypatch.setenv("PIP_TIMEOUT", "0.1")
    with unusable(listening=True) as address:
        assert "timed out" in cause(f"http://{address}")


def test_a_full_disk_is_not_tried_again(site, archive):
    with Path("/dev/full").open("wb", 0) as full, pytest.raises(OSError, match="No space"):
        full.truncate = lambda: None
        Downloader(settings.read_settings()).fetch("it", f"{site.url}/a/{archive.name}", full)
    assert len(site.requests) == 1


def test_the_relay_answers_only_those_who_know_its_address():
    with relaying(lambda *request: Reply()) as relay:
        downloader = Downloader(settings.read_settings())
        downloader.read("it", f"{relay.url}a")
        with pytest.raises(UnavailableError, match="404"):
            downloader.read("it", f"http://127.0.0.1:{relay.server_port}/a")
