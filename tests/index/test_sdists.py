import os
from contextlib import nullcontext
from dataclasses import replace

import pytest

from buildkit import UnavailableError
from buildkit.core.files import file_digest
from buildkit.index.sdists import fetch_sdist
from tests.support.indexes import sdist
from tests.support.servers import unusable
from tests.support.web import SECRET, Answer, always, needs_login


@pytest.fixture
def released(index):
    return sdist(index.folder, "tiny")


def test_a_download_is_kept_and_a_damaged_copy_is_replaced(released, private):
    sha256 = file_digest(released)
    path = fetch_sdist(private, "tiny", "1.0", sha256)
    assert fetch_sdist(replace(private, offline=True), "tiny", "1.0", sha256) == path
    path.write_bytes(b"damaged")
    assert file_digest(fetch_sdist(private, "tiny", "1.0", sha256)) == sha256


def test_what_the_first_release_cached_is_used_offline(released, private):
    old = released.rename(private.folder("downloads", "sdists") / "tiny-1.0.sdist")
    assert fetch_sdist(replace(private, offline=True), "tiny", "1.0", file_digest(old)) == old


def test_one_unreachable_index_of_two(released, private, monkeypatch):
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", os.environ["PIP_INDEX_URL"])
    with unusable(listening=False) as dead:
        monkeypatch.setenv("PIP_INDEX_URL", f"http://{dead}/")
        assert fetch_sdist(private, "tiny", "1.0", file_digest(released)).is_file()


def test_only_a_checksum_excuses_a_failing_index(index, extra, private):
    other = sdist(extra.folder, "tiny")
    index.interfere = always(Answer(503))
    with pytest.raises(UnavailableError, match="503"):
        fetch_sdist(private, "tiny", "1.0", None)
    assert fetch_sdist(private, "tiny", "1.0", file_digest(other)).is_file()


def test_a_fork_is_not_taken_for_upstream(released, index, private, monkeypatch):
    fork = sdist(index.folder / "fork", "tiny", note=b"forked")
    for folder, file in (("", released), ("/fork", fork)):
        url = f"{index.url}{folder}/tiny/{file.name}"
        monkeypatch.setenv("PIP_INDEX_URL", index.url + folder)
        for place in (url, None):
            assert (
                fetch_sdist(private, "tiny", "1.0", None, place).read_bytes() == file.read_bytes()
            )


def test_the_indexs_login_is_used_for_its_files(released, index, private, monkeypatch):
    index.interfere = needs_login
    monkeypatch.setenv("PIP_INDEX_URL", index.with_login())
    assert fetch_sdist(private, "Tiny", "1.0.0", None).is_file()


@pytest.mark.parametrize(
    ("provider", "no_input", "is_asked"),
    [("", "", True), ("", "1", False), ("subprocess", "1", True), ("disabled", "", False)],
)
def test_a_keyring_is_asked_as_pip_would(
    released, index, private, monkeypatch, tmp_path, provider, no_input, is_asked
):
    (program := tmp_path / "keyring").write_text(f"#!/bin/sh\necho team; echo {SECRET}\n")
    program.chmod(0o755)
    index.interfere = needs_login
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PIP_KEYRING_PROVIDER", provider)
    monkeypatch.setenv("PIP_NO_INPUT", no_input)
    with nullcontext() if is_asked else pytest.raises(UnavailableError, match=r"(?s)401.*keyring"):
        assert fetch_sdist(private, "tiny", "1.0", None).is_file()


@pytest.mark.parametrize(
    ("fault", "version", "sha256", "expected"),
    [
        (None, "1.0", "0" * 64, "Checksum mismatch.*got {}"),
        (Answer(200, bytes(200), cut_at=100), "1.0", None, "Cannot download tiny 1.0.*broke off"),
        (Answer(503), "1.0", None, "HTTP status 503"),
        (Answer(200, b"\n<html>Sign in</html>"), "1.0", None, "It is a web page"),
        (Answer(200, b'{"error": "quota"}'), "1.0", None, "not a whole archive"),
        (None, "2.0", None, "no sdist of tiny 2.0"),
    ],
)
def test_a_bad_download_leaves_nothing(
    released, index, private, monkeypatch, fault, version, sha256, expected
):
    index.interfere = always(fault, ".tar.gz")
    monkeypatch.setenv("PIP_INDEX_URL", index.with_login())
    with pytest.raises(UnavailableError, match=expected.format(file_digest(released))) as raised:
        fetch_sdist(private, "tiny", version, sha256)
    assert SECRET not in str(raised.value)
    left = private.folder("downloads", "sdists").iterdir()
    assert [path.suffix for path in left] == [".in-use"]  # only its lock


@pytest.mark.parametrize("by_first_release", [False, True])
def test_offline_another_indexs_copy_is_used_but_never_for_an_address(
    released, index, private, monkeypatch, events, by_first_release
):
    offline, url = replace(private, offline=True), f"{index.url}/tiny/{released.name}"
    fetch_sdist(private, "tiny", "1.0", None, url)
    with pytest.raises(UnavailableError, match="not in the cache"):
        fetch_sdist(offline, "tiny", "1.0", None)
    copy = fetch_sdist(private, "tiny", "1.0", None)
    if by_first_release:
        copy = copy.rename(copy.with_name("tiny-1.0.sdist"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    assert fetch_sdist(offline, "tiny", "1.0", None) == copy
    assert "other settings" in events[-1].message
    for version, place in (("1.0", f"{index.url}/fork.tar.gz"), ("1", None)):
        with pytest.raises(UnavailableError, match="not in the cache"):
            fetch_sdist(offline, "tiny", version, None, place)


def test_what_an_earlier_release_chose_without_an_index_is_not_used(released, private):
    released.rename(private.folder("downloads", "sdists") / "tiny-1.0-index-0-partial.sdist")
    with pytest.raises(UnavailableError, match="not in the cache"):
        fetch_sdist(replace(private, offline=True), "tiny", "1.0", None)
