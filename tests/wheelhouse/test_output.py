"""The folder: what installs from it, what a rerun does to it, and its lock."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from uv import find_uv_bin

from buildkit import CheckFailedError, InputError, UnavailableError
from buildkit.sandbox.install import split_requests
from buildkit.wheelhouse.summary import describe
from tests.support import wheels
from tests.support.indexes import sdist, wheel
from tests.support.web import SECRET, files_with_secret, serving

PYTHON = "{}.{}".format(*sys.version_info)


@pytest.fixture(autouse=True)
def projects(index):
    wheel(index.folder, "top", "1", "leaf")
    wheel(index.folder, "leaf", "1")


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


@pytest.mark.parametrize(
    "command",
    [
        "pip install --no-index --find-links wheels --require-hashes -r wheels/requirements.txt",
        "uv pip install --no-index --find-links wheels --require-hashes -r wheels/requirements.txt",
        "uv pip install --offline -r wheels/pylock.toml",
    ],
)
def test_pip_and_uv_install_it(make, tmp_path, command):
    make("top", python=PYTHON)
    tool, *arguments = command.split()
    start = [sys.executable, "-m", "pip"] if tool == "pip" else [find_uv_bin()]
    arguments += [f"--python={sys.executable}"] if tool == "uv" else []
    subprocess.run([*start, *arguments, "--target=site"], check=True)
    assert {each.name for each in tmp_path.glob("site/*.py")} == {"top.py", "leaf.py"}


def test_the_report_the_sbom_and_the_text(make, index, tmp_path):
    sdist(index.folder, "leaf", "2")
    house = make("top")
    report = json.loads((tmp_path / "wheels/wheelhouse.json").read_text())
    assert (report["schema"], report["complete"]) == (1, True)
    assert report["packages"][0]["origin"]["address"] == f"{index.url}/leaf/leaf-1-py3-none-any.whl"
    sbom = (tmp_path / "wheels/sbom.cdx.json").read_text()
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(sbom) is None
    edge = {"ref": "pkg:pypi/top@1", "dependsOn": ["pkg:pypi/leaf@1"]}
    assert edge in json.loads(sbom)["dependencies"]
    assert describe(house, house.folder.relative_to(tmp_path)).splitlines()[:5] == [
        "Package  Version  Action  Why",
        "leaf     1        take    passed over 2: it is published only as source",
        "1 more is taken as published: top 1",
        "",
        "wheels: 2 wheels for manylinux_2_17 and Python 3.11 (2 taken)",
    ]


@pytest.mark.toolchain
def test_the_sbom_lists_what_a_repair_bundled_even_from_an_older_record(make, index, tree):
    tree.library(
        "p/libp.so", "int omp_in_parallel(); int f() { return omp_in_parallel(); }", "-lgomp"
    )
    built = wheels.wheel(tree, "manylinux_2_17_x86_64")
    (index.folder / "p").mkdir()
    built.rename(index.folder / "p" / built.name)
    folder = make("p").folder
    before = contents(folder)
    (component,) = json.loads(before["sbom.cdx.json"])["components"]
    assert any(each["name"].startswith("libgomp-") for each in component["components"])

    older = json.loads(before["wheelhouse.json"])
    del older["packages"][0]["bundled"]
    (lock := folder.with_name("older.json")).write_text(json.dumps(older))
    assert contents(make("p", lock=lock, output="again").folder) == before


def test_a_rerun_asks_nobody_and_repairs_damage(make, index, tmp_path):
    damaged = make(text="top").wheels[0]
    before = contents(tmp_path / "wheels")
    wheel(index.folder, "leaf", "2")
    index.requests.clear()
    damaged.write_bytes(b"cut short")
    (tmp_path / "wheels/pylock.toml").unlink()
    make(text="# The same, written in another way.\nTop\n")
    assert (contents(tmp_path / "wheels"), index.requests) == (before, [])
    make(text="top", upgrade=True)
    assert [each.name for each in tmp_path.glob("wheels/leaf*")] == ["leaf-2-py3-none-any.whl"]


def test_files_that_are_not_ours_are_left_alone(make, index, tmp_path):
    (folder := tmp_path / "wheels").mkdir()
    (folder / "notes.txt").write_text("mine")
    shutil.copy(index.folder / "top/top-1-py3-none-any.whl", folder)
    mine = contents(folder)
    make("top")
    make("leaf")
    assert contents(folder).items() >= mine.items()
    (folder / "top-1-py3-none-any.whl").write_text("another")
    with pytest.raises(InputError, match=r"any\.whl would be .* did not write it"):
        make("top")
    with pytest.raises(InputError, match=r"requirements\.txt would be .* did not write it"):
        make(text="top", output=".")
    (folder / "requirements.txt").write_text("mine")
    with pytest.raises(InputError, match=r"requirements\.txt would be .* has been edited"):
        make("leaf")


def test_locked_and_offline_give_the_same_bytes(make, index, private, tmp_path, monkeypatch):
    make("top")
    first, lock = contents(tmp_path / "wheels"), shutil.copy("wheels/wheelhouse.json", tmp_path)
    wheel(index.folder, "leaf", "2")
    index.requests.clear()
    make("top", output="offline", context=replace(private, offline=True))
    assert contents(tmp_path / "offline") == first
    with serving(shutil.copytree(index.folder, tmp_path / "mirror")) as mirror:
        monkeypatch.setenv("PIP_INDEX_URL", mirror.url)
        make("top", output="far", lock=lock, context=replace(private, home=tmp_path / "home 2"))
        assert (contents(tmp_path / "far"), index.requests) == (first, [])
        wheel(mirror.folder, "leaf", "1", text="# replaced")
        with pytest.raises(UnavailableError, match=r"No index has leaf-1.* with the checksum"):
            make("top", output="x", lock=lock, context=replace(private, home=tmp_path / "home 3"))
    with pytest.raises(InputError, match="does not match:\n    only now: leaf>=2"):
        make("top", "leaf>=2", locked=True)
    with pytest.raises(InputError, match="There is no lock file"):
        make("top", output="new", locked=True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"schema": 2}, "newer than this buildkit"),
        ({"files": {"../mine": "0" * 64}}, "not the record of a wheelhouse"),
    ],
)
def test_a_record_that_cannot_be_used(make, tmp_path, change, words):
    make("top")
    record = tmp_path / "wheels/wheelhouse.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    with pytest.raises(InputError, match=words):
        make("leaf")


@pytest.mark.parametrize("file", ["requirements.txt", "pylock.toml"])
def test_its_own_files_work_as_input_with_no_index(make, index, file):
    first = make("top")
    index.requests.clear()
    second = make(requirement_files=[f"wheels/{file}"], output="again")
    assert [it.sha256 for it in second.packages] == [it.sha256 for it in first.packages]
    assert not index.requests


def test_with_takes_its_wheels_but_for_those_given_apart(make, tmp_path):
    make("top")
    own = wheel(tmp_path, "top", "2")
    given, _ = split_requests([own, "wheels"])
    assert [each.path.name for each in given] == [own.name, "leaf-1-py3-none-any.whl"]


def test_the_printed_command_needs_no_address_that_a_wheel_names(make, cli, index, tmp_path):
    with serving(tmp_path / "releases") as releases:
        wheel(releases.folder, "model")
        address = f"{releases.with_login()}/model/model-1.0-py3-none-any.whl"
        wheel(index.folder, "app", "1", f"model @ {address}")
        make("app", python=PYTHON)
        options = ("--profile", "manylinux_2_17", "--python", PYTHON, "--no-test", "-o", "far")
        lock, empty_cache = "--lock-file=wheels/wheelhouse.json", {"BUILDKIT_HOME": "home 2"}
        result = cli("wheelhouse", "app", *options, lock, env=empty_cache)
    assert result.returncode == 0, result.stderr
    command = shlex.split(result.stdout.partition("install: ")[2])
    subprocess.run([sys.executable, "-m", *command, "--target=site"], check=True)
    assert {each.name for each in tmp_path.glob("site/*.py")} == {"app.py", "model.py"}


def test_a_wheel_that_the_user_has_built_over_ours_is_never_lost(make, index, tmp_path):
    wheel(index.folder, "other")
    own = make("leaf").wheels[0]
    own.write_bytes(patched := wheel(tmp_path, "leaf", "1", text="PATCHED = True").read_bytes())
    for options in ({}, {"upgrade": True}, {"locked": True}):
        with pytest.raises(InputError, match=r"any\.whl would be .* has been edited"):
            make("leaf", **options)
    make(own)
    make("other")
    assert own.read_bytes() == patched


def test_a_wheel_of_the_user_that_pip_would_prefer_is_not_passed_over(make, tmp_path):
    def add(version, tag):
        made = wheel(tmp_path, "leaf", version, tag=tag)
        return made.replace(tmp_path / "wheels" / made.name)

    make("leaf")
    add("2", "py3-none-any")
    add("1", "py3-none-win_amd64")
    make("leaf")
    for version, tag in (("1+patched", "py3-none-any"), ("1", "cp311-none-any")):
        rival = add(version, tag)
        with pytest.raises(InputError, match="pip would choose"):
            make("leaf")
        rival.unlink()


# Runs the command, and kills it at its Nth renaming or removal of a file in ./wheels.
KILLED_AT = """
import os, sys
from buildkit.cli.main import main
left = [int(sys.argv.pop(1))]
def count(event, arguments):
    if event in ("os.rename", "os.remove") and "/wheels/" in (path := str(arguments[0])):
        if os.path.exists(path) and not path.endswith(".lock") and "downloads" not in path:
            left[0] -= 1
            if not left[0]:
                os.kill(os.getpid(), 9)
sys.addaudithook(count)
main()
"""


@pytest.mark.parametrize("step", [1, 5, 7, 9, 11])
def test_a_kill_leaves_a_true_record_and_the_rerun_leaves_no_litter(make, index, tmp_path, step):
    wheel(index.folder, "other")
    make("top")
    options = ("--profile", "manylinux_2_17", "--python", "3.11", "--no-test", "-o", "wheels")
    command = [sys.executable, "-c", KILLED_AT, str(step), "wheelhouse", "other", *options]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    record = json.loads((tmp_path / "wheels/wheelhouse.json").read_text())
    assert not record["complete"] or contents(tmp_path / "wheels").keys() >= record["files"].keys()
    house = make("other")
    assert contents(house.folder).keys() == {*house.files, "wheelhouse.json", ".contents.json"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_does_not_wait_for_a_silent_index(index, tmp_path, number):
    asked, over = threading.Event(), threading.Event()
    index.interfere = lambda request: asked.set() or (over.wait(60) and None)
    with subprocess.Popen(
        [sys.executable, "-m", "buildkit", "wheelhouse", "top", "--profile", "manylinux_2_17"],
        cwd=tmp_path,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert asked.wait(60)
            process.send_signal(number)
            assert process.wait(10) == 130
        finally:
            over.set()
            process.kill()


def test_a_token_from_a_variable_is_not_stored_and_may_be_rotated(
    make, index, tmp_path, monkeypatch
):
    for token in (SECRET, "rotated"):
        shutil.copytree(index.folder / "leaf", index.folder / token / "leaf")
    text = f"--index-url {index.url}/${{TOKEN}}\nleaf"
    monkeypatch.setenv("TOKEN", SECRET)
    make(text=text)
    assert files_with_secret(tmp_path / "wheels") == files_with_secret(tmp_path / "a home") == []
    first = contents(tmp_path / "wheels")
    monkeypatch.setenv("TOKEN", "rotated")
    index.requests.clear()
    make(text=text)
    make(text=text, locked=True)
    assert (contents(tmp_path / "wheels"), index.requests) == (first, [])


def test_a_lock_that_holds_a_setting_in_clear_still_matches_and_loses_it(make, tmp_path):
    text = f"leaf -C token={SECRET}"
    make(text=text)
    record = tmp_path / "wheels/wheelhouse.json"
    stored = record.read_text()
    assert "leaf -C token=****" in stored
    record.write_text(stored.replace("token=****", f"token={SECRET}"))
    make(text=text, locked=True)
    assert SECRET not in (tmp_path / "wheels/.contents.json").read_text()
    make(text=text)
    assert record.read_text() == stored


def test_a_set_that_markers_leave_empty_is_refused(make):
    with pytest.raises(InputError, match=r"No requirement applies.*win32"):
        make(text="top; sys_platform == 'win32'")


@pytest.mark.parametrize("text", ["[" * 100_000, '{"schema": 1, "packages": 3}', "[]", ""], ids=len)
def test_a_malformed_record_is_refused(make, tmp_path, text):
    (tmp_path / "lock.json").write_text(text)
    with pytest.raises(InputError, match=r"not the record of a wheelhouse|levels of nesting"):
        make("top", lock=tmp_path / "lock.json")


def test_two_wheels_that_own_one_file_are_refused_in_the_plan(plan, index, outside):
    for name in ("gui", "headless"):
        outside.write("pixels.py", f"FLAVOUR = {name!r}")
        made = wheels.wheel(outside, "any", project=name)
        (index.folder / name).mkdir()
        made.replace(index.folder / name / made.name)
    with pytest.raises(CheckFailedError, match=r"pixels\.py.*file-clash"):
        plan("gui", "headless")


@pytest.mark.parametrize("other", [{"python": "3.12"}, {"profile": "musllinux_1_2"}])
def test_the_wheels_of_another_target_are_kept(make, index, tmp_path, other):
    make("top")
    make("top", **other)  # the same wheels, so none is lost
    wheel(index.folder, "leaf", "2")
    before = contents(tmp_path / "wheels")
    with pytest.raises(InputError, match=r"holds the set for .* leaf-1-py3-none-any\.whl"):
        make("top", upgrade=True)
    assert contents(tmp_path / "wheels") == before
    assert "leaf 2" in map(str, make("top", upgrade=True, **other).packages)
