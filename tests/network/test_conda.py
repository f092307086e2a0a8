"""Real rattler, on a mirror on loopback."""

import asyncio
import hashlib
import io
import json
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import rattler.index

from buildkit import InputError, UnavailableError
from buildkit.core.ledger import Input, Ledger
from buildkit.network import conda
from tests.support.servers import unusable
from tests.support.web import (
    LOGIN,
    SECRET,
    Answer,
    always,
    files_with_secret,
    needs_login,
    once,
    proxy,
)


def publish(channel, *releases):
    packages = {}
    for subdir in ("linux-64", "noarch"):
        (channel / subdir).mkdir(parents=True)
    for name, version in releases:
        record = {
            "name": name,
            "version": version,
            "build": "0",
            "build_number": 0,
            "subdir": "linux-64",
        }
        paths = {"paths_version": 1, "paths": [{"_path": name, "path_type": "hardlink"}]}
        files = {
            "info/index.json": json.dumps(record),
            "info/paths.json": json.dumps(paths),
            name: version,
        }
        path = channel / f"linux-64/{name}-{version}-0.tar.bz2"
        with tarfile.open(path, "w:bz2") as archive:
            for file, text in files.items():
                member = tarfile.TarInfo(file)
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
        packages[path.name] = record | {"sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
    (channel / "linux-64/repodata.json").write_text(json.dumps({"packages": packages}))
    (channel / "noarch/repodata.json").write_text('{"packages": {}}')
    return packages


@pytest.fixture
def packages(tmp_path):
    return publish(tmp_path / "site/conda-forge", ("a", "1"), ("a", "2"), ("b", "1"))


@pytest.fixture
def mirror(site, packages, monkeypatch):
    monkeypatch.setenv("BUILDKIT_CONDA_MIRROR", f"{site.url}/conda-forge")
    return site


def version_of(context, name, spec=None):
    return (conda.environment(context, name, [spec or name]) / name).read_text()


@pytest.mark.parametrize(
    "text",
    [
        "channel_alias: {url}/",
        "custom_channels:\n  conda-forge: {url}",
        "mirrored_channels:\n  conda-forge: [{url}/conda-forge]",
        "channels:\n  - defaults\n  - {url}/conda-forge/",
    ],
)
def test_the_mirror_in_condarc(site, packages, private, text):
    (Path.home() / ".condarc").write_text(text.format(url=site.url), "utf-8-sig", newline="\r\n")
    assert version_of(private, "a") == "2"


def test_a_malformed_mirror(private):
    (Path.home() / ".condarc").write_text("custom_channels: [a]")
    with pytest.raises(InputError, match="malformed"):
        version_of(private, "a")


def test_a_mirror_in_a_folder(packages, private, monkeypatch, tmp_path):
    monkeypatch.setenv("BUILDKIT_CONDA_MIRROR", str(tmp_path / "site/conda-forge"))
    assert version_of(private, "a") == "2"


def test_ca_proxy_and_login_with_no_password_stored(
    tls_site, ca_file, packages, private, monkeypatch
):
    (tls_site.folder / "t").mkdir()
    (tls_site.folder / "t" / SECRET).symlink_to(tls_site.folder)
    tls_site.interfere = needs_login
    monkeypatch.setenv("BUILDKIT_CONDA_MIRROR", f"{tls_site.with_login()}/t/{SECRET}/conda-forge")
    monkeypatch.setenv("PIP_CERT", str(ca_file))
    with proxy() as (address, ports):
        monkeypatch.setenv("PIP_PROXY", f"{LOGIN}@{address}")
        assert version_of(private, "a") == "2"
    assert ports
    assert not files_with_secret(private.home)


def test_repodata_is_fetched_again_only_when_it_has_changed(mirror, private):
    def with_etag(request):
        if request.path.endswith("repodata.json"):
            answer = Answer(304) if request.headers["If-None-Match"] else mirror.usual(request.path)
            statuses.append(answer.status)
            return replace(answer, headers={"ETag": '"1"'})
        return None

    mirror.interfere, statuses = with_etag, []
    assert (version_of(private, "a"), version_of(private, "b")) == ("2", "1")
    assert statuses == [200, 200, 304, 304]


@pytest.mark.parametrize("ending", ["repodata.json", ".tar.bz2"])
def test_one_503_is_tried_again(mirror, private, ending):
    mirror.interfere = once(Answer(503), ending)
    assert version_of(private, "a") == "2"


@pytest.mark.parametrize("ending", ["", ".tar.bz2"])
@pytest.mark.parametrize("status", [401, 403, 404, 503])
def test_the_true_cause(mirror, private, status, ending):
    mirror.interfere = always(Answer(status), ending)
    with pytest.raises(UnavailableError, match=f"HTTP status {status}"):
        version_of(private, "a")


def test_a_missing_version_is_no_fault_of_the_network(mirror, private):
    with pytest.raises(UnavailableError, match="Check the versions"):
        version_of(private, "a", "a=3")


def test_a_missing_package_is_named_whatever_it_is_called(mirror, private):
    with pytest.raises(UnavailableError, match=r"No candidates were found for lib404") as raised:
        version_of(private, "a", "lib404")
    assert "HTTP status" not in raised.value.cause


def test_a_missing_dependency_is_named_before_a_long_explanation(site, private, monkeypatch):
    channel = site.folder / "deep"
    records = publish(channel, *(("a", str(number)) for number in range(30)))
    for record in records.values():
        record["depends"] = [f"absent{record['version']}"]
    (channel / "linux-64/repodata.json").write_text(json.dumps({"packages": records}))
    monkeypatch.setenv("BUILDKIT_CONDA_MIRROR", f"{site.url}/deep")
    with pytest.raises(UnavailableError) as raised:
        version_of(private, "a")
    assert "absent29" in raised.value.cause


@pytest.mark.parametrize("ending", ["repodata.json", ".tar.bz2"])
def test_an_error_page_does_not_last(mirror, private, ending):
    mirror.interfere = always(Answer(200, b"<html>", {"Cache-Control": "max-age=9999"}), ending)
    with pytest.raises(UnavailableError, match="web page"):
        version_of(private, "a")
    mirror.interfere = always(None)
    assert version_of(private, "a") == "2"


def test_a_silent_mirror(private, monkeypatch):
    monkeypatch.setenv("PIP_TIMEOUT", "0.1")
    with unusable(listening=True) as address:
        monkeypatch.setenv("BUILDKIT_CONDA_MIRROR", f"http://{address}/conda-forge")
        with pytest.raises(UnavailableError, match="timed out"):
            version_of(private, "a")


def test_a_pin_outranks_what_buildkit_now_asks_for(mirror, packages, private):
    pin = Input("conda", "a", "a", "1=0", packages["a-1-0.tar.bz2"]["sha256"])
    assert version_of(replace(private, ledger=Ledger(frozenset([pin]))), "a", "a>=2") == "1"


@pytest.mark.parametrize("answer", [Answer(404), Answer(500), Answer(200, b"<html>")])
def test_repodata_is_used_where_shards_fail(mirror, private, answer):
    asyncio.run(rattler.index.index_fs(mirror.folder / "conda-forge", write_shards=True))
    mirror.interfere = lambda request: answer if "/shards/" in request.path else None
    assert version_of(private, "a") == "2"
    assert any("/shards/" in request.path for request in mirror.requests)


def test_of_builds_for_cpu_levels_the_baseline_is_taken(mirror, packages, private):
    packages["a-1-0.tar.bz2"]["depends"] = ["__archspec 1.* x86_64"]
    packages["a-2-0.tar.bz2"]["depends"] = ["__archspec 1.* x86_64_v3"]
    repodata = mirror.folder / "conda-forge/linux-64/repodata.json"
    repodata.write_text(json.dumps({"packages": packages}))
    assert version_of(private, "a") == "1"
