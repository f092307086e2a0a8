"""The packages for a test, from indexes on loopback."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import trustme

from buildkit import InputError, UnavailableError
from buildkit.core.errors import NoWheelsError
from buildkit.core.files import file_digest
from buildkit.core.ledger import Input, Ledger
from buildkit.network.download import Downloader
from buildkit.network.settings import read_settings
from buildkit.sandbox.install import choose_distributions, dependencies_to_fetch, split_requests
from buildkit.sandbox.installed import install_into
from buildkit.target.platforms import platform_tags
from buildkit.toolchain.python import TargetPython
from tests.support.indexes import sdist, wheel
from tests.support.servers import unusable
from tests.support.web import Answer, always, files_with_secret, needs_login, once, proxy, serving

PYTHON = TargetPython("{}.{}".format(*sys.version_info), Path(sys.base_prefix))
FAR = "http://mirror.invalid:8080"
OLD_MUSL = ("1.1", "x86_64", "musl")
OLD, NEW = "py3-none-manylinux2014_x86_64", "py3-none-manylinux_2_28_x86_64"


@pytest.fixture
def install(private, tmp_path_factory):
    """Returns NAME-VERSION of all that was installed."""

    def run(*requests, target=("2.17", "x86_64"), context=private):
        prefix = tmp_path_factory.mktemp("prefix")
        asked = (*split_requests(requests), PYTHON, platform_tags(*target))
        install_into(context, prefix, choose_distributions(context, *asked), PYTHON)
        return {each.stem for each in prefix.rglob("*.dist-info")}

    return run


def said(events, kind):
    return "\n".join(each.message for each in events if each.kind == kind)


def locked(context, *pins):
    return replace(context, ledger=Ledger(frozenset(pins)))


def pin(file, group):
    return Input("python", group, *file.name.split("-")[:2], file_digest(file))


def test_markers_are_the_targets_at_every_depth(index, install):
    wheel(index.folder, "top", "1", "middle")
    wheel(
        index.folder,
        "middle",
        "1",
        "arm; platform_machine == 'aarch64'",
        "x; platform_machine == 'x86_64'",
    )
    wheel(index.folder, "arm", "1")
    assert install("top", target=("2.28", "aarch64")) == {"top-1", "middle-1", "arm-1"}


@pytest.mark.parametrize(
    ("target", "expected"),
    [(("2.26", "x86_64"), "a-2"), (("2.41", "x86_64"), "a-3"), (("1.1", "x86_64", "musl"), "a-4")],
)
def test_the_targets_exact_tags_count(index, install, target, expected):
    platforms = ["manylinux1", "manylinux_2_24", "manylinux_2_27", "musllinux_1_1", "musllinux_1_2"]
    for version, platform in enumerate(platforms, 1):
        wheel(index.folder, "a", str(version), tag=f"py3-none-{platform}_x86_64")
    assert install("a", target=target) == {expected}


def test_an_older_release_is_never_taken_in_silence(index, install, events):
    wheel(index.folder, "a", "1", "b<2", tag=OLD)
    wheel(index.folder, "a", "2", tag=NEW)
    wheel(index.folder, "b", "1", tag=OLD)
    wheel(index.folder, "b", "2", tag=NEW)
    for _ in ("fetched", "cached"):
        events.clear()
        assert install("a") == {"a-1", "b-1"}
        assert said(events, "note") == "Using a 1, b 1."
        assert "manylinux_2_17_x86_64: a 1 (not 2). " in said(events, "warning")


def test_own_wheels_take_part_at_every_depth_with_their_extras(index, install, tmp_path):
    wheel(index.folder, "middle", "1", "leaf[fast]")
    wheel(index.folder, "middle", "2", "leaf>=2")
    wheel(index.folder, "leaf", "9", "theirs")
    for name in ("speed", "theirs"):
        wheel(index.folder, name, "1")
    leaf = wheel(tmp_path, "leaf", "1.dev0+own", "speed; extra == 'fast'", "nvidia-absent")
    assert install("middle") == {"middle-2", "leaf-9", "theirs-1"}
    assert install("middle", leaf) == {"middle-1", "leaf-1.dev0+own", "speed-1"}
    assert install("middle") == {"middle-2", "leaf-9", "theirs-1"}
    assert install(f"{leaf}[fast]") == install(leaf, "leaf[fast]") == {"leaf-1.dev0+own", "speed-1"}


def test_what_was_fetched_ahead_installs_the_wheel_offline(index, install, private, tmp_path):
    wheel(index.folder, "a", "1")
    install("A>=1")
    own = wheel(tmp_path, "own", "1", "a >=1; python_version > '3'")
    assert install(own, context=replace(private, offline=True)) == {"own-1", "a-1"}
    assert {each.group for each in private.ledger.used} == {"test: a>=1"}


def test_fetching_ahead_covers_linked_cuda_packages(private):
    def sets(context, may_link_cuda):
        found = dependencies_to_fetch(context, ["a", "NVIDIA_x"], may_link_cuda=may_link_cuda)
        return [len(each) for each in found]

    assert (sets(private, False), sets(private, True), sets(locked(private), True)) == (
        [1],
        [1, 2],
        [1],
    )


def test_no_wheels_is_told_from_a_fault(index, install):
    wheel(index.folder, "a", tag=NEW)
    sdist(index.folder, "a")
    with pytest.raises(NoWheelsError, match="no wheels of a for Python"):
        install("a")


@pytest.mark.parametrize("status", [401, 403, 429, 503])
def test_a_failing_index_never_leads_to_an_older_release(index, extra, install, status):
    wheel(index.folder, "a", "2")
    wheel(extra.folder, "a", "1")
    index.interfere = always(Answer(status))
    with pytest.raises(UnavailableError, match=f"HTTP status {status}") as raised:
        install("a")
    assert not isinstance(raised.value, NoWheelsError)
    index.interfere = always(None)
    assert install("a") == {"a-2"}


def test_a_bad_certificate_never_leads_to_an_older_release(index, install, monkeypatch, tmp_path):
    wheel(index.folder, "a", "1")
    with serving(tmp_path / "secure", trustme.CA()) as secure:
        wheel(secure.folder, "a", "2")
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", secure.url)
        with pytest.raises(UnavailableError, match="certificate is not trusted"):
            install("a")
        monkeypatch.setenv("PIP_TRUSTED_HOST", "127.0.0.1")
        with proxy() as (address, ports):
            monkeypatch.setenv("HTTPS_PROXY", f"socks5://{address}")
            assert install("a") == {"a-2"}
        assert ports


def test_a_bucket_that_forbids_what_it_lacks(index, extra, install):
    wheel(index.folder, "a", "1")
    wheel(extra.folder, "other")
    extra.interfere = always(Answer(403), "/a/")
    assert install("a") == {"a-1"}


def test_an_unreachable_index_stops_the_run(index, extra, install, monkeypatch):
    wheel(index.folder, "a", "2")
    wheel(extra.folder, "a", "1")
    with unusable(listening=False) as dead, monkeypatch.context() as outage:
        outage.setenv("PIP_INDEX_URL", f"http://{dead}")
        with pytest.raises(UnavailableError, match="was refused"):
            install("a")
    assert install("a") == {"a-2"}


@pytest.mark.parametrize("option", ["PIP_INDEX_URL", "PIP_FIND_LINKS"])
def test_plain_http_is_used_only_if_trusted(index, extra, install, monkeypatch, option):
    wheel(index.folder, "a", "2")
    wheel(extra.folder, "a", "1")
    asked, really_open = [], Downloader._open

    def on_loopback(self, method, url, headers):
        asked.append(url)
        return really_open(self, method, url.replace(FAR, index.url), headers)

    monkeypatch.setattr(Downloader, "_open", on_loopback)
    monkeypatch.setenv("PIP_INDEX_URL", extra.url)
    monkeypatch.setenv(option, FAR if option == "PIP_INDEX_URL" else f"{FAR}/a/")
    with pytest.raises(UnavailableError, match=r"add mirror\.invalid:8080 to pip's 'trusted-host'"):
        install("a")
    assert not [url for url in asked if url.startswith(FAR)]
    monkeypatch.setenv("PIP_TRUSTED_HOST", "mirror.invalid:8080")
    assert install("a") == {"a-2"}


@pytest.mark.parametrize(
    ("url", "is_secure"),
    [
        ("https://far.invalid", True),
        ("file:///wheels", True),
        ("http://user:word@LocalHost:1", True),
        ("http://127.1.2.3", True),
        ("http://[::1]:1", True),
        ("http://trusted.invalid:1", True),
        ("HTTP://far.invalid", False),
        ("http://localhost@127.0.0.1.invalid", False),
        ("http://192.0.2.1", False),
    ],
)
def test_which_addresses_are_secure(index, monkeypatch, url, is_secure):
    monkeypatch.setenv("PIP_TRUSTED_HOST", "trusted.invalid")
    assert read_settings().is_secure(url) is is_secure


def test_musl_1_1_gets_no_wheel_for_a_newer_musl(index, install):
    wheel(index.folder, "a", tag="py3-none-musllinux_1_2_x86_64")
    with pytest.raises(NoWheelsError, match="musllinux_1_1"):
        install("a", target=OLD_MUSL)


def test_a_failing_index_is_not_taken_for_a_lack_of_wheels(index, install):
    wheel(index.folder, "a", tag="py3-none-musllinux_1_1_x86_64")
    index.interfere = once(Answer(401), "/a/")
    with pytest.raises(UnavailableError, match="HTTP status 401") as raised:
        install("a", target=OLD_MUSL)
    assert not isinstance(raised.value, NoWheelsError)
    assert install("a", target=OLD_MUSL) == {"a-1.0"}


def test_no_password_is_stored(index, install, private, monkeypatch):
    wheel(index.folder, "a", "1")
    direct = wheel(index.folder, "b", "1")
    digest = file_digest(index.folder / "a/a-1-py3-none-any.whl")
    (index.folder / "a/index.html").write_text(
        f'<a href="a-1-py3-none-any.whl#sha256={digest}" data-core-metadata="true">'
    )
    index.interfere = needs_login
    monkeypatch.setenv("PIP_INDEX_URL", index.with_login())
    assert install("a", f"b @ {index.with_login()}/b/{direct.name}") == {"a-1", "b-1"}
    assert not files_with_secret(private.home)


def test_pips_constraints_and_pre(index, install, monkeypatch, tmp_path):
    for version in ("1", "2", "3rc1"):
        wheel(index.folder, "a", version)
    assert install("a") == {"a-2"}
    monkeypatch.setenv("PIP_PRE", "yes")
    assert install("a") == {"a-3rc1"}
    (tmp_path / "outer.txt").write_text(
        "# ours\n--no-index\n-c inner.txt\n", "utf-16", newline="\r\n"
    )
    (tmp_path / "inner.txt").write_text("A<2 \\\n  --hash=sha256:0  # why\nunused==1\n")
    monkeypatch.setenv("PIP_CONSTRAINT", str(tmp_path / "outer.txt"))
    assert install("a") == {"a-1"}


@pytest.mark.parametrize(
    "settings",
    [
        {"PIP_INDEX_URL": "{folder}"},
        {"PIP_INDEX_URL": "file://{folder}/"},
        {"PIP_NO_INDEX": "true", "PIP_FIND_LINKS": "/no/such {folder}/a"},
        {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "{url}/a/"},
        {"UV_INDEX": "/no/such", "UV_OFFLINE": "1", "PIP_REQUIRE_HASHES": "1"},
    ],
)
def test_every_kind_of_source(index, install, monkeypatch, settings):
    wheel(index.folder, "a", "1")
    for name, value in settings.items():
        monkeypatch.setenv(name, value.format(folder=index.folder, url=index.url))
    assert install("a") == {"a-1"}


def test_an_index_with_odd_habits(index, install, monkeypatch):
    """An "@" in its path, and a web page in place of the metadata that it announces."""
    files = [wheel(index.folder / "feed@Release", "a", version) for version in "12"]
    links = (f'<a href="{each.name}" data-core-metadata="true">' for each in files)
    files[0].with_name("index.html").write_text("".join(links))
    index.interfere = always(Answer(200, b"<html>"), ".metadata")
    monkeypatch.setenv("PIP_INDEX_URL", f"{index.url}/feed@Release")
    assert install("a") == {"a-2"}


def test_a_malformed_address(index, install, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "http://[oops/simple")
    with pytest.raises(InputError, match="not a valid address"):
        install("a")


def test_pins_choose_the_release_and_the_file(index, extra, install, private):
    wheel(index.folder, "a", "1", "b", tag=OLD)
    wheel(index.folder, "a", "2")
    files = [wheel(extra.folder, "a", "1", "b"), wheel(index.folder, "b", "1")]
    pins = [pin(each, "test: a") for each in files]
    context = locked(private, *pins, Input("python", "test: a", "unused", "1", "0"))
    assert install("a", context=context) == {"a-1", "b-1"}
    assert context.ledger.used == set(pins)
    with pytest.raises(InputError, match="needs the python input b 1"):
        install("a", context=locked(private, pins[0]))
    with pytest.raises(InputError, match="no file of b==1 with the pinned hash"):
        install("a", context=locked(private, pins[0], replace(pins[1], digest="0")))


@pytest.mark.parametrize("name", ["requirements.txt", "dev.IN", "-r a/b.txt", "./wanted"])
def test_a_list_of_requirements_is_no_package(monkeypatch, tmp_path, name):
    monkeypatch.chdir(tmp_path)
    Path("wanted").touch()
    with pytest.raises(InputError, match="names a file that is not a wheel"):
        split_requests([name])
    assert len(split_requests(["ruamel.yaml", "wanted>=0", "wanted"])[1]) == 3


def test_a_pin_outlasts_a_yank(index, install, private, events):
    file = wheel(index.folder, "a", "1")
    file.with_name("index.html").write_text(f'<a href="{file.name}" data-yanked="bug">')
    assert install("a", context=locked(private, pin(file, "test: a"))) == {"a-1"}
    assert "yanked" in said(events, "warning")
    with pytest.raises(NoWheelsError):
        install("a")


def test_offline_with_other_settings(index, install, private, monkeypatch, events):
    pins = [pin(wheel(index.folder, name, "1"), "test: a") for name in ("a", "unused")]
    monkeypatch.setenv("PIP_PRE", "1")
    install("a")
    monkeypatch.delenv("PIP_PRE")
    offline = replace(private, offline=True)
    assert install("a", context=locked(offline, *pins)) == {"a-1"}
    assert not said(events, "warning")
    assert install("a", context=offline) == {"a-1"}
    assert "other settings" in said(events, "warning")
    with pytest.raises(UnavailableError, match="not in the cache"):
        install("a", context=locked(offline, replace(pins[0], digest="0")))


def test_what_a_given_wheel_shaped_stands_in_for_nothing_else(index, install, private, tmp_path):
    files = [wheel(index.folder, "a", "1", "b"), wheel(index.folder, "b", "1")]
    pins, offline = [pin(each, "test: a") for each in files], replace(private, offline=True)
    install("a", wheel(tmp_path, "b", "2"), context=locked(private, *pins))
    for context in (offline, locked(offline, *pins)):
        with pytest.raises(UnavailableError, match="not in the cache"):
            install("a", context=context)


def test_what_an_upgrade_fetched_is_used_offline(index, install, private):
    old = pin(wheel(index.folder, "a", "1"), "test: a")
    wheel(index.folder, "m", "1")
    ledger = Ledger(frozenset([old]), relocking=True)
    install("a", "m", context=replace(private, ledger=ledger))
    offline = locked(replace(private, offline=True), *ledger.used)
    assert install("a", "m", context=offline) == {"a-1", "m-1"}


def test_an_error_page_is_told_from_an_empty_listing(index, extra, install):
    wheel(extra.folder, "a", "1")
    index.interfere = always(Answer(200, b'<h1>Down for maintenance</h1><a href="/">Home</a>'))
    with pytest.raises(UnavailableError, match="another web page"):
        install("a")
    index.interfere = always(Answer(200, b"<h1>Links for a</h1>"))
    assert install("a") == {"a-1"}


def test_a_pinned_checksum_excuses_an_unreachable_index(extra, install, private, monkeypatch):
    pinned = locked(private, pin(wheel(extra.folder, "a", "1"), "test: a"))
    with unusable(listening=False) as dead:
        monkeypatch.setenv("PIP_INDEX_URL", f"http://{dead}")
        assert install("a", context=pinned) == {"a-1"}


@pytest.mark.parametrize("is_local", [True, False])
def test_a_dependencys_dependency_by_address(index, install, monkeypatch, tmp_path, is_local):
    leaf = wheel(index.folder / "aside", "leaf", "1", "speed; extra == 'fast'")
    url = leaf.as_uri() if is_local else f"{index.with_login()}/aside/leaf/{leaf.name}"
    other = "leaf @ file:///leaf-3-py3-none-any.whl ; platform_machine == 'aarch64'"
    wheel(index.folder, "middle", "1", f"leaf[fast] @ {url} ; platform_machine == 'x86_64'", other)
    wheel(index.folder, "leaf", "9")
    wheel(index.folder, "speed", "1")
    index.interfere = needs_login
    monkeypatch.setenv("PIP_INDEX_URL", index.with_login())
    assert install("middle") == {"middle-1", "leaf-1", "speed-1"}
    assert install("middle", wheel(tmp_path, "leaf", "2")) == {"middle-1", "leaf-2"}
    assert install(wheel(tmp_path, "own", "1", f"leaf @ {url}")) == {"own-1", "leaf-1"}


def test_a_source_among_the_constraints_is_named(index, install, monkeypatch, tmp_path, events):
    for version in "12":
        wheel(index.folder, "a", version)
    (tmp_path / "c.txt").write_text("--find-links /ours\n-i http://me:word@127.0.0.1\na==${WANTED}")
    monkeypatch.setenv("PIP_CONSTRAINT", str(tmp_path / "c.txt"))
    monkeypatch.setenv("WANTED", "1")
    assert install("a") == {"a-1"}
    assert "'--find-links /ours' in pip's constraints" in said(events, "warning")
    assert "word" not in said(events, "warning")


@pytest.mark.parametrize("name", ["typo", "top"])
def test_an_unknown_project_is_no_lack_of_wheels(index, install, name):
    wheel(index.folder, "top", "1", "typo")
    with pytest.raises(UnavailableError, match="No index knows typo") as raised:
        install(name)
    assert not isinstance(raised.value, NoWheelsError)
    wheel(index.folder, "top", "2", tag=NEW)  # which needs no such project
    with pytest.raises(NoWheelsError):
        install("top")
