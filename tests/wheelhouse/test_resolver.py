"""The resolver's choices where they take more than the newest release, and what it downloads."""

import json
import os
import re

import pytest

from buildkit import UnavailableError
from buildkit.core.files import file_digest
from tests.support.indexes import sdist, wheel
from tests.support.web import Answer


def list_in_json(index, details):
    """Serve pages in JSON, with hashes, sizes and the `details` of each version."""

    def page(request):
        if not request.path.endswith("/"):
            return None
        files = [
            {"url": it.name, "hashes": {"sha256": file_digest(it)}, "size": it.stat().st_size}
            | details.get(it.name.split("-")[1], {})
            for it in (index.folder / request.path.strip("/")).iterdir()
        ]
        kind = {"Content-Type": "application/vnd.pypi.simple.v1+json"}
        return Answer(200, json.dumps({"files": files}).encode(), kind)

    index.interfere = page
    return page


@pytest.mark.parametrize("order", [1, -1])
def test_an_upper_limit_leads_to_no_ancient_release(index, plan, order):
    """As with boto3 and aiobotocore, and with NumPy and numba, whichever is named first."""
    for number in range(1, 21):
        wheel(index.folder, "core", f"1.0.{number}")
        wheel(index.folder, "client", f"1.0.{number}", f"core>=1.0.{number}")
    wheel(index.folder, "lagging", "2.0.0", "core")
    for number in (1, 2, 3):
        wheel(index.folder, "lagging", f"2.0.{number}", f"core<=1.0.{number}")
    expected = ["core 1.0.3 take", "lagging 2.0.3 take"]
    assert list(plan(*["core", "lagging"][::order])) == expected
    assert list(plan(*["client", "lagging"][::order])) == ["client 1.0.3 take", *expected]


def test_a_deep_conflict_is_found_without_trying_every_combination(index, plan):
    bystanders = [f"other{number}" for number in range(12)]
    for version in "123":
        wheel(index.folder, "shared", version)
        for name in bystanders:
            wheel(index.folder, name, version, "shared>=1")
        wheel(index.folder, "top", version, "middle")
        wheel(index.folder, "middle", version, "shared<2")
    with pytest.raises(UnavailableError) as raised:
        plan(text="\n".join(["shared>=2", *bystanders, "top"]))
    assert raised.value.cause.splitlines()[1:] == [
        "- the requirements on shared conflict:",
        "    requirements.txt:1 has shared>=2",
        "    middle 3 needs shared<2",
        "    No set was found with other releases of middle.",
    ]


def test_pre_releases_yanked_files_and_local_versions(index, plan):
    for version in ("1", "2", "2+local", "3", "4rc1"):
        wheel(index.folder, "a", version)
    wheel(index.folder, "beta", "1b1", "a<5.dev0")
    wheel(index.folder, "eager", "1", "a>=4rc1")
    list_in_json(index, {"3": {"yanked": "a bug"}})
    assert list(plan("beta")) == ["a 2+local take", "beta 1b1 take"]
    assert list(plan("a", "eager")) == ["a 4rc1 take", "eager 1 take"]
    assert list(plan("a==3")) == ["a 3 take"]
    with pytest.raises(UnavailableError, match="3, it has been yanked"):
        plan("a>2.5,<3.5")
    with pytest.raises(UnavailableError, match="4rc1, it is a pre-release"):
        plan(text="--only-final :all:\neager")


def test_a_release_that_pip_would_refuse_is_passed_over(index, plan):
    wheel(index.folder, "a", "1")
    wheel(index.folder, "a", "2", "b>=1.0.*")
    assert "malformed requirement 'b>=1.0.*'" in plan("a")["a 1 take"].passed_over.reason
    wheel(index.folder, "a", "3", "b\nRequires-Python: >=3.12")  # which the page does not tell
    assert list(plan("a")) == ["a 1 take"]
    with pytest.raises(UnavailableError, match=r"a>=3: it needs Python >=3\.12"):
        plan("a>=3")


def test_without_a_patch_release_the_set_suits_every_one(index, plan):
    for version in "12":
        wheel(index.folder, "a", version, "fix; python_full_version < '3.11.3'")
    wheel(index.folder, "fix")
    list_in_json(index, {"2": {"requires-python": "!=3.11.1,>=3.9"}})
    assert list(plan("a")) == ["a 1 take", "fix 1.0 take"]
    assert list(plan("a", python="3.11.2")) == ["a 2 take", "fix 1.0 take"]
    assert list(plan("a", python="3.11.9")) == ["a 2 take"]
    with pytest.raises(UnavailableError, match="Give the target's patch release"):
        plan("a==2")


def test_a_cut_off_holds_back_fresh_releases(index, plan, monkeypatch):
    for version in "12":
        wheel(index.folder, "a", version)
    monkeypatch.setenv("PIP_UPLOADED_PRIOR_TO", "2025-06-01T00:00:00Z")
    with pytest.raises(UnavailableError, match="does not tell when"):
        plan("a")
    list_in_json(index, {it: {"upload-time": f"202{int(it) + 4}-01-01T00:00:00Z"} for it in "12"})
    assert plan("a")["a 1 take"].passed_over.reason == "it was not uploaded prior to 2025-06-01"


@pytest.mark.parametrize("has_sizes", [True, False])
def test_metadata_is_read_by_ranges_and_only_once(index, plan, has_sizes):
    padding = f"# {os.urandom(400_000).hex()}"
    wheel(index.folder, "a", "1", "b", text=padding)
    wheel(index.folder, "b", "1", "c", tag="py3-none-win_amd64", text=padding)
    sdist(index.folder, "b", "1")
    wheel(index.folder, "c", "1")
    page, sent = list_in_json(index, {} if has_sizes else {"1": {"size": None}}), []

    def by_ranges(request):
        if not request.path.endswith(".whl"):
            return page(request)
        whole = index.usual(request.path).body
        first, last = re.fullmatch(r"bytes=(\d*)-(\d+)", request.headers["Range"]).groups()
        start = int(first) if first else max(0, len(whole) - int(last))
        sent.append(part := whole[start : int(last) + 1 if first else None])
        span = f"bytes {start}-{start + len(part) - 1}/{len(whole)}"
        return Answer(206, part, {"Content-Range": span})

    index.interfere = by_ranges
    assert list(plan("a")) == ["a 1 take", "b 1 build", "c 1 take"]
    assert 0 < sum(map(len, sent)) < 150_000
    sent.clear()
    assert len(plan("a")) == 3
    assert not sent


@pytest.mark.parametrize("has_newer_plugin", [False, True])
def test_an_upgrade_moves_others_forward_or_not_at_all(index, make, has_newer_plugin):
    wheel(index.folder, "core", "1")
    wheel(index.folder, "app", "1", "core")
    wheel(index.folder, "plugin", "0.9", "core")
    wheel(index.folder, "plugin", "1", "core<2")
    wheel(index.folder, "other", "1")
    before = list(map(str, make("app", "plugin", "other").packages))
    wheel(index.folder, "core", "2")
    wheel(index.folder, "app", "2", "core>=2")
    wheel(index.folder, "other", "2")
    if has_newer_plugin:
        wheel(index.folder, "plugin", "2", "core")
    after = list(map(str, make("app", "plugin", "other", upgrade_packages=["app"]).packages))
    assert after == (["app 2", "core 2", "other 1", "plugin 2"] if has_newer_plugin else before)
