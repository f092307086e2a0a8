"""What a plan costs and shows: downloads, marks, refusals, and what a second run need not do."""

import json
import os
import re
from hashlib import sha256
from pathlib import Path

import pytest

from buildkit import BuildFailedError, Context, UnavailableError, build_wheel, make_wheelhouse
from buildkit.wheelhouse.summary import describe
from tests.support.indexes import sdist, wheel
from tests.support.web import Answer

LARGE = 3_000_000


@pytest.fixture
def served(index):
    """The index gets hashes, sizes, dates and ranges. Returns the bytes of wheels that it sent."""
    sent = []

    def entry(file):
        year = 2015 if file.name.startswith("old") else 2999
        return {
            "filename": file.name,
            "url": file.name,
            "hashes": {"sha256": sha256(file.read_bytes()).hexdigest()},
            "size": file.stat().st_size,
            "upload-time": f"{year}-03-01T00:00:00Z",
        }

    def answer(request):
        path = index.folder / request.path.strip("/")
        if path.is_dir():
            page = {"meta": {"api-version": "1.1"}, "files": list(map(entry, path.iterdir()))}
            kind = {"Content-Type": "application/vnd.pypi.simple.v1+json"}
            return Answer(200, json.dumps(page).encode(), kind)
        if not (path.suffix == ".whl" and path.exists()):
            return None
        whole, headers = path.read_bytes(), {"Accept-Ranges": "bytes"}
        start, end, status = 0, len(whole), 200
        if asked := re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers["Range"] or ""):
            start = int(asked[1]) if asked[1] else max(0, end - int(asked[2]))
            end = min(end, int(asked[2]) + 1) if asked[1] and asked[2] else end
            status, headers["Content-Range"] = 206, f"bytes {start}-{end - 1}/{len(whole)}"
        sent.append(end - start if request.command == "GET" else 0)
        return Answer(status, whole[start:end], headers)

    index.interfere = answer
    return sent


def large_wheel(index, name, *requires):
    return wheel(index.folder, name, "1", *requires, text=f"# {os.urandom(LARGE).hex()}")


def steps(events):
    return [each.message.split()[0] for each in events if each.kind == "step"]


def test_a_plan_downloads_no_wheel_and_says_what_it_has_not_audited(make, index, served, events):
    top = large_wheel(index, "top", "leaf", "native")
    large_wheel(index, "leaf")
    sdist(index.folder, "native", "1")
    make("leaf", output="other")
    progress = [(it.done, it.total) for it in events if it.kind == "progress"]
    assert progress[0][0] < progress[-1][0] == progress[-1][1] >= 3
    served.clear()

    house = make("top", dry_run=True)
    assert sum(served) < LARGE / 4
    marks = {each.name: (each.downloaded, each.audited) for each in house.packages}
    assert (marks["top"], marks["leaf"]) == ((False, False), (True, True))
    text = describe(house, Path())
    assert "1 more is taken as published, not audited: top 1" in text
    assert f"download: {round(top.stat().st_size / 1e6)} MB in 1 file" in text
    assert "compile: native 1" in text


def test_an_index_in_html_has_its_sizes_asked_for(make, index, served):
    top, with_ranges = large_wheel(index, "top"), index.interfere
    index.interfere = lambda request: with_ranges(request) if ".whl" in request.path else None
    (package,) = make("top", dry_run=True).packages
    assert (package.size, package.downloaded) == (top.stat().st_size, False)
    assert sum(served) < LARGE / 4


def test_a_wheel_is_not_judged_without_those_that_it_requires(make, index, served):
    wheel(index.folder, "top", "1", "leaf ; python_version > '3.11'")
    large_wheel(index, "leaf")
    make("top")
    house = make("top", python="3.12", output="other", dry_run=True)
    assert [(it.name, it.downloaded, it.audited) for it in house.packages] == [
        ("leaf", False, False),
        ("top", True, False),
    ]


def test_the_table_leads_with_what_needs_attention(make, index, served):
    names = [f"ordinary{number}" for number in range(3)]
    for name in (*names, "old"):
        wheel(index.folder, name, "1")
    sdist(index.folder, "source", "1")
    make(*names, "old", output="other")
    lines = describe(make(*names, "old", "source", dry_run=True), Path()).splitlines()
    assert [each.split()[:3] for each in lines[1:3]] == [
        ["source", "1", "build"],
        ["old", "1", "take"],
    ]
    assert re.search(r"it is 1\d years old, from 2015-03-01", lines[2])
    assert lines[3] == "3 more are taken as published: ordinary0 1, ordinary1 1, ordinary2 1"


def test_a_set_is_audited_once_for_each_target(make, index, served, events, private):
    wheel(index.folder, "a", "1")

    def audits(**options):
        events.clear()
        make("a", upgrade=True, **options)
        return steps(events).count("Auditing")

    assert (audits(), audits(dry_run=True), audits(output="other")) == (1, 0, 0)
    assert audits(profile="musllinux_1_2", dry_run=True) == 1
    for result in (private.home / "downloads/wheels/results").iterdir():
        result.write_bytes(result.read_bytes()[:-9])
    assert audits(dry_run=True) == 1


def test_a_build_that_is_known_to_fail_is_refused(plan, index, tmp_path):
    source = sdist(index.folder, "llvmlite", "0.50.0")
    with pytest.raises(UnavailableError, match=r"llvmlite 0\.50\.0 must be built.*LLVM"):
        plan("llvmlite", profile="musllinux_1_2")
    assert list(plan("llvmlite")) == ["llvmlite 0.50.0 build"]
    context = Context(home=tmp_path / "home")  # musl's build refuses a path with a space
    (given,) = plan(source, profile="musllinux_1_2", context=context).values()
    assert given.action == "build"

    sdist(index.folder, "sklearn", "0.0")
    sdist(index.folder, "sklearn", "0.0.post12")
    with pytest.raises(UnavailableError, match="scikit-learn"):
        plan("sklearn")
    assert list(plan("sklearn==0.0")) == ["sklearn 0.0 build"]


@pytest.mark.upstream
@pytest.mark.parametrize("name", ["llvmlite", "pytorch", "sklearn"])
def test_each_refused_build_does_fail(name, tmp_path, context):
    options = {"python": "3.11", "output": tmp_path, "test": False, "context": context}
    with pytest.raises(UnavailableError, match="known to fail"):
        make_wheelhouse([name], "musllinux_1_2", dry_run=True, **options)
    with pytest.raises(BuildFailedError):
        build_wheel(name, "musllinux_1_2", **options)
