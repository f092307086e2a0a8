"""Reading the user's settings, and what Conan, git and CMake make of them."""

import os
import re
import ssl
import subprocess
from pathlib import Path

import certifi
import pytest

from buildkit import InputError
from buildkit.core import process
from buildkit.core.process import CONAN, link_cmake_and_ninja
from buildkit.network import settings as network
from buildkit.network.conda import Channel
from buildkit.network.faults import diagnose
from buildkit.network.settings import ca_bundle
from tests.support.projects import write_tree
from tests.support.servers import unusable
from tests.support.web import LOGIN, Answer, always, proxy, serving

CONANFILE = """
from conan import ConanFile
from conan.tools.files import download

class Recipe(ConanFile):
    def source(self):
        download(self, "{url}/file", "file", retry=0)
"""
CMAKE_SCRIPT = """
file(DOWNLOAD {url}/file got TLS_VERIFY ON STATUS status LOG log)
if(NOT status MATCHES "^0;")
  message(FATAL_ERROR "${{status}}\\n${{log}}")
endif()
"""


@pytest.fixture
def fetch(private, tmp_path):
    """Have one of the programs download from a site that `publish` has filled."""

    def run(client, url):
        work = tmp_path / client
        texts = {"conanfile.py": CONANFILE, "get.cmake": CMAKE_SCRIPT}
        write_tree(work, {name: text.format(url=url) for name, text in texts.items()})
        argv = {
            "conan": [*CONAN, "source", ".", *network.conan_options()],
            "git": ["git", "ls-remote", f"{url}/repository"],
            "cmake": [link_cmake_and_ninja(work) / "cmake", "-P", "get.cmake"],
        }[client]
        env = process.clean_environment(HOME=str(work), GIT_TERMINAL_PROMPT="0")
        return process.run(argv, env=env | network.environment(private), cwd=work)

    (tmp_path / "site").mkdir(exist_ok=True)
    (tmp_path / "site/file").write_text("content")
    subprocess.run(["git", "init", "-q", "--bare", tmp_path / "site/repository"], check=True)
    subprocess.run(["git", "update-server-info"], cwd=tmp_path / "site/repository", check=True)
    return run


def test_pips_order_of_precedence(monkeypatch, tmp_path):
    monkeypatch.delenv("PIP_CONFIG_FILE")
    write_tree(Path.home(), {".pip/pip.conf": "[global]\nproxy = old:1\ntimeout = 1\nretries = 7"})
    (newer := Path.home() / ".config/pip").mkdir(parents=True)
    text = "[install]\nDefault_Timeout = 3\n[global]\ntimeout = 2\ntrusted-host =\n  A\n  b:1\n"
    (newer / "pip.conf").write_text(text, "utf-8-sig", newline="\r\n")
    settings = network.read_settings()
    assert (settings.timeout, settings.retries) == (3, 1)
    assert (settings.proxies["https"], settings.trusted_hosts) == ("http://old:1", ("a", "b:1"))
    monkeypatch.setenv("PIP_CONFIG_FILE", str(write_tree(tmp_path, {"c": "[global]"}) / "c"))
    assert not network.read_settings().trusted_hosts


@pytest.mark.parametrize(
    ("file", "text", "expected"),
    [
        (".pip/pip.conf", "index-url = https://me:secret@host", "pip's settings in"),
        (".pip/pip.conf", "[global]\ntimeout = soon", "'timeout' is 'soon'"),
    ],
)
def test_settings_that_cannot_be_read(monkeypatch, file, text, expected):
    monkeypatch.delenv("PIP_CONFIG_FILE")
    write_tree(Path.home(), {file: text})
    with pytest.raises(InputError, match=expected) as raised:
        network.read_settings()
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("text", ["a: [secret", "- secret"])
def test_a_broken_condarc_stops_only_conda(monkeypatch, tmp_path, ca_file, text):
    write_tree(Path.home(), {".condarc": text, ".mambarc": f"ssl_verify: {ca_file}"})
    assert network.read_settings().authorities == (ca_file,)
    with pytest.raises(InputError, match="conda's settings in") as raised:
        Channel("it", tmp_path)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    "place",
    ["/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem", ssl.get_default_verify_paths().openssl_capath],
)
def test_the_systems_cas_on_any_distribution(monkeypatch, ca_file, place):
    pem = ca_file.read_text()
    reader = "buildkit.network.settings._certificates_in"
    monkeypatch.setattr(reader, lambda it: [pem] * (it == Path(place)))
    assert pem in ca_bundle([])


@pytest.mark.parametrize("as_folder", [False, True])
@pytest.mark.parametrize(
    "place",
    [
        *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT"),
        *("GIT_SSL_CAINFO", "CONDA_SSL_VERIFY", ".pip/pip.conf", ".condarc"),
    ],
)
def test_a_ca_named_anywhere_joins_the_public_ones(private, monkeypatch, ca_file, place, as_folder):
    named = ca_file.parent if as_folder else ca_file
    files = {".pip/pip.conf": f"[global]\ncert = {named}", ".condarc": f"ssl_verify: {named}"}
    if place in files:
        monkeypatch.delenv("PIP_CONFIG_FILE")
        write_tree(Path.home(), {place: files[place]})
    else:
        monkeypatch.setenv(place, str(named))
    bundle = Path(network.environment(private)["SSL_CERT_FILE"]).read_text()
    assert ca_file.read_text() in bundle
    assert certifi.contents().rpartition("-----BEGIN")[2] in bundle


def test_certificates_as_people_save_them(private, monkeypatch, ca_file):
    pem = ca_file.read_text()
    broken = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
    monkeypatch.setenv("SSL_CERT_FILE", str(ca_file))
    for raw in (
        ssl.PEM_cert_to_DER_cert(pem),
        (broken + pem).replace("\n", "\r\n").encode("utf-16"),
    ):
        ca_file.write_bytes(raw)
        bundle = network.environment(private)["SSL_CERT_FILE"]
        assert pem in Path(bundle).read_text()
        ssl.create_default_context(cafile=bundle)


@pytest.mark.parametrize("scheme", [f"http://{LOGIN}@", "socks5h://"])
@pytest.mark.parametrize("client", ["conan", "git", "cmake"])
def test_pips_proxy_and_ca_reach_each_program(
    fetch, tls_site, ca_file, monkeypatch, client, scheme
):
    with proxy() as (address, ports):
        monkeypatch.setenv("PIP_PROXY", scheme + address)
        monkeypatch.setenv("PIP_CERT", str(ca_file.parent))
        result = fetch(client, tls_site.url)
    assert result.ok, result.output
    assert ports


@pytest.mark.parametrize("client", ["conan", "git"])
def test_a_client_certificate(fetch, authority, ca_file, monkeypatch, tmp_path, client):
    authority.issue_cert("me").private_key_and_cert_chain_pem.write_to_path(tmp_path / "me.pem")
    monkeypatch.setenv("PIP_CLIENT_CERT", str(tmp_path / "me.pem"))
    monkeypatch.setenv("PIP_CERT", str(ca_file))
    with serving(tmp_path / "site", authority, wants_client_certificate=True) as site:
        assert fetch(client, site.url).ok


def cause(result):
    assert not result.ok
    error = diagnose("it", result.output)
    assert error, result.output
    return str(error)


@pytest.mark.parametrize("client", ["conan", "git", "cmake"])
class TestTrueCause:
    @pytest.mark.parametrize("status", [401, 403, 503])
    def test_a_status(self, fetch, site, client, status):
        site.interfere = always(Answer(status))
        assert re.search(rf"\(HTTP status [^)]*{status}", cause(fetch(client, site.url)))

    def test_a_ca_file_that_is_not_there(self, fetch, tls_site, monkeypatch, client):
        monkeypatch.setenv("PIP_CERT", "/no/such.pem")
        said = cause(fetch(client, tls_site.url))
        assert "certificate is not trusted" in said
        assert "/no/such.pem" in said

    def test_a_proxy_that_wants_a_login(self, fetch, tls_site, monkeypatch, client):
        with proxy() as (address, _):
            monkeypatch.setenv("HTTPS_PROXY", address)
            assert "proxy wants a login" in cause(fetch(client, tls_site.url))

    def test_no_server(self, fetch, client):
        with unusable(listening=False) as address:
            assert "was refused" in cause(fetch(client, f"http://{address}"))


@pytest.mark.parametrize("client", ["conan", "git"])
def test_silence_ends(fetch, monkeypatch, client):
    monkeypatch.setenv("PIP_TIMEOUT", "0.2")
    with unusable(listening=True) as address:
        assert "timed out" in cause(fetch(client, f"http://{address}"))


def test_a_full_disk_is_no_fault_of_the_network():
    assert diagnose("it", f"Connection broken: {os.strerror(28)}").exit_code == 4


def test_a_compilers_words_are_no_fault_of_the_network():
    assert diagnose("it", "a.c:503: error: expected ';'\nmake: *** [all] Error 2") is None
