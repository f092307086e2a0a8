import subprocess
from pathlib import Path

import pytest

from buildkit import UnavailableError
from buildkit.builder.source.git import cached_mirror
from tests.support.web import SECRET, Answer, files_with_secret, needs_login, once


@pytest.fixture
def clone(tmp_path, private):
    folder = tmp_path / "site/r"
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@example.org"]
    subprocess.run([*git, "init", "-q", folder], check=True)
    for command in (["commit", "-qm", "one", "--allow-empty"], ["update-server-info"]):
        subprocess.run([*git, *command], cwd=folder, check=True)
    return lambda url: cached_mirror(private, "r", f"{url}/r/.git", "HEAD")


def test_one_503_is_tried_again(site, clone):
    site.interfere = once(Answer(503))
    assert clone(site.url).is_dir()


def test_logins_are_used_and_are_not_stored(site, clone, private, monkeypatch, tmp_path):
    site.interfere = needs_login
    with pytest.raises(UnavailableError, match="401"):
        clone(site.url)
    clone(site.with_login())
    (tmp_path / "logins").write_text(f"machine 127.0.0.1 login team password {SECRET}")
    monkeypatch.setenv("NETRC", str(tmp_path / "logins"))
    clone(site.url)
    assert not files_with_secret(private.home)


def test_gits_own_ca_setting_still_counts(tls_site, ca_file, clone):
    (Path.home() / ".gitconfig").write_text(f"[http]\nsslCAInfo = {ca_file}")
    clone(tls_site.url)


def test_a_trusted_host(tls_site, clone, monkeypatch):
    monkeypatch.setenv("PIP_TRUSTED_HOST", tls_site.url.removeprefix("https://"))
    clone(tls_site.url)
