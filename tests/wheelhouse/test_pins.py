"""wheelhouse.json as a lock: what stays, what moves, and what is said about it."""

import json
import shutil
import subprocess
from dataclasses import replace
from functools import partial
from uuid import uuid4

import pytest

from buildkit import (
    BuildFailedError,
    CheckFailedError,
    Context,
    InputError,
    UnavailableError,
    bundle_wheels,
    make_wheelhouses,
)
from buildkit.sandbox.install import split_requests
from tests.support.indexes import project_files, sdist, wheel

TARGET = ("--profile", "manylinux_2_17", "--python", "3.11", "--no-test", "-o", "wheels")
SHARED = Context()
"""The usual cache, which has the tools that a build or a test needs."""


@pytest.fixture
def publish(index):
    """Publishes top, which needs leaf, and other, all in one version."""

    def release(version):
        wheel(index.folder, "top", version, "leaf")
        wheel(index.folder, "leaf", version)
        wheel(index.folder, "other", version)

    release("1")
    return release


@pytest.fixture
def commit(tmp_path):
    """Commits a version of app to a branch, and returns the requirement of that branch."""

    def run(version, *requires):
        write_project(repository := tmp_path / "repository", version, f"# {uuid4()}", requires)
        git = ["git", "-C", repository, "-c", "user.name=A", "-c", "user.email=a@example.org"]
        for step in (["init", "-qb", "main"], ["add", "-A"], ["commit", "-qm", version]):
            subprocess.run([*git, *step], check=True)
        return f"app @ git+{repository.as_uri()}@main"

    return run


def changes(house):
    return list(map(str, house.changes))


def write_project(folder, version="1", text="", requires=()):
    files = project_files(folder.parent / "made", "app", version, text=text)
    built = wheel(folder.parent / "made", "app", version, *requires, text=text)
    folder.mkdir(exist_ok=True)
    for old in folder.glob("*.whl"):
        old.unlink()
    for name, content in (files | {built.name: built.read_bytes()}).items():
        (folder / name).write_bytes(content)


def test_only_what_is_forced_or_asked_for_moves(make, publish, index):
    assert changes(make("top", "other")) == []
    publish("2")
    assert changes(make("top", "other>=2")) == ["Updated other 1 -> 2"]
    assert changes(make("top", "other")) == []
    wheel(index.folder, "new", "1", "leaf")
    assert changes(make("top", "new")) == ["Added new 1", "Removed other 2"]
    assert changes(make("top", "new", upgrade_packages=["Top"])) == ["Updated top 1 -> 2"]
    assert changes(make("top", "new", upgrade=True, dry_run=True)) == ["Updated leaf 1 -> 2"]
    wheel(index.folder, "top", "3", "leaf>=2")
    forced = make("top", "new", upgrade_packages=["top"])
    assert changes(forced) == ["Updated leaf 1 -> 2", "Updated top 2 -> 3"]
    with pytest.raises(InputError, match=r"--upgrade-package names tpo.*\n.*'top'"):
        make("top", "new", upgrade_packages=["tpo"])


def test_other_places_to_look_move_nothing(make, publish, tmp_path, monkeypatch):
    (links := tmp_path / "links").mkdir()
    monkeypatch.setenv("PIP_FIND_LINKS", str(links))
    first = make("top")
    shutil.copy(wheel(tmp_path, "leaf", "2"), links)
    shutil.copy(wheel(tmp_path, "leaf", "1", tag="cp311-none-any"), links)
    assert make("top").wheels == first.wheels
    publish("2")
    monkeypatch.delenv("PIP_FIND_LINKS")
    assert make("top").wheels == first.wheels


@pytest.mark.toolchain
def test_a_failed_upgrade_moves_no_pin(make, publish, index):
    make = partial(make, context=SHARED)
    first = make("top")
    sdist(index.folder, "broken", "1", fails=True)
    publish("2")
    with pytest.raises(BuildFailedError):
        make("top", "broken", upgrade=True)
    assert make("top", "other").versions == first.versions | {"other": "2"}


def test_a_lock_from_version_control_replaces_the_set_in_the_folder(make, publish, tmp_path):
    make("top")
    publish("2")
    theirs = (make("top", output="theirs").folder / "wheelhouse.json").read_text()
    (lock := tmp_path / "wheels/wheelhouse.json").write_text(theirs := theirs + "\n")
    house = make("top", locked=True)
    assert sorted(tmp_path.glob("wheels/*.whl")) == house.wheels
    assert (house.versions, lock.read_text()) == ({"leaf": "2", "top": "2"}, theirs)


@pytest.mark.toolchain
def test_locked_takes_the_applications_new_code_but_no_new_requirement(make, publish, tmp_path):
    make = partial(make, context=SHARED)
    write_project(app := tmp_path / "app", requires=["leaf"])
    before = (lock := make(app).folder / "wheelhouse.json").read_bytes()
    publish("2")
    write_project(app, "1.1", "EDITED = True", ["leaf"])
    house = make(app, locked=True)
    assert (house.versions, lock.read_bytes()) == ({"app": "1.1", "leaf": "1"}, before)
    assert house.packages[0].sha256 in (tmp_path / "wheels/requirements.txt").read_text()
    assert [each.path.resolve() for each in split_requests(["wheels"])[0]] == house.wheels

    write_project(app, "1.1", requires=["leaf", "other"])
    with pytest.raises(InputError, match=r"app 1\.1 now has other requirements"):
        make(app, locked=True)
    assert changes(make(app)) == ["Updated app 1 -> 1.1", "Added other 2"]


@pytest.mark.toolchain
def test_a_plan_knows_a_folder_by_the_lock_and_by_its_pyproject(make, publish, tmp_path):
    make = partial(make, context=SHARED)
    write_project(app := tmp_path / "app", requires=["leaf"])
    with pytest.raises(InputError, match="Make the set first"):
        make(app, why="leaf")
    make(app)
    publish("2")
    assert "  app 1 needs leaf" in make(app, why="leaf").why
    assert changes(make(app, upgrade_packages=["leaf"], dry_run=True)) == ["Updated leaf 1 -> 2"]
    with (app / "pyproject.toml").open("a") as file:
        file.write('\n[project]\nname = "app"\ndynamic = ["version"]\ndependencies = ["other"]')
    assert changes(make(app, dry_run=True)) == ["Removed leaf 1", "Added other 2"]


@pytest.mark.toolchain
def test_a_branch_stays_at_its_commit_until_it_is_upgraded(make, publish, commit):
    make = partial(make, context=SHARED)
    first = make(app := commit("1"))
    commit("2")
    assert changes(make(app, "leaf")) == ["Added leaf 1"]
    first.wheels[0].unlink()  # as on a machine that has only the lock
    shutil.rmtree(SHARED.home / "downloads/wheels" / first.packages[0].sha256)
    assert make(app).packages == first.packages
    commit("3", "leaf")
    assert changes(make(app, upgrade_packages=["app"])) == ["Updated app 1 -> 3", "Added leaf 1"]
    assert changes(make(app, upgrade=True, dry_run=True)) == []  # only a build can tell


@pytest.mark.toolchain
def test_a_new_target_gets_the_commit_that_the_others_have(make, commit):
    make(app := commit("1"), context=SHARED)
    commit("2")
    options = {"python": ["3.11", "3.12"], "output": "wheels", "test": False, "context": SHARED}
    houses = make_wheelhouses([app], ["manylinux_2_17"], **options)
    assert [each.versions for each in houses.targets.values()] == [{"app": "1"}] * 2


def test_other_bytes_under_a_pinned_files_name_are_refused(make, publish, index):
    first = make("top")
    wheel(index.folder, "leaf", "1", text="REPLACED = True")
    with pytest.raises(InputError, match=r"leaf-1-py3-none-any\.whl.*\n.*--upgrade-package leaf"):
        make("top", "other")
    assert make("top", upgrade_packages=["leaf"]).packages[0].sha256 != first.packages[0].sha256


def test_a_vanished_pin_is_advised_to_move_alone(make, publish, index, private, tmp_path):
    make("top").wheels[0].unlink()
    publish("2")
    next(index.folder.glob("leaf/leaf-1-*")).unlink()
    elsewhere = replace(private, home=tmp_path / "an empty home")
    with pytest.raises(UnavailableError, match="--upgrade-package leaf"):
        make("top", context=elsewhere)
    assert changes(make("top", upgrade_packages=["leaf"])) == ["Updated leaf 1 -> 2"]


def test_an_upgrade_is_not_answered_by_the_cache(make, publish, private):
    make("top")
    with pytest.raises(UnavailableError, match="--offline"):
        make("top", upgrade_packages=["top"], context=replace(private, offline=True))


@pytest.mark.parametrize("version", ["one", "2"])
def test_a_version_that_was_edited_in_the_lock_is_refused(make, publish, version):
    lock = make("top").folder / "wheelhouse.json"
    lock.write_text(lock.read_text().replace('"version": "1"', f'"version": "{version}"'))
    with pytest.raises(InputError, match="not the record of a wheelhouse"):
        make("top")


def test_the_command_prints_the_changes_and_explains_a_version(cli, publish, index, tmp_path):
    def run(*options):
        return cli("wheelhouse", *options, *TARGET, cwd=tmp_path)

    run("top")
    publish("2")
    wheel(index.folder, "leaf", "3")
    wheel(index.folder, "top", "3", "leaf<3")
    assert run("top", "-P", "top").stdout.endswith("\n\nUpdated top 1 -> 3\n")
    why = run("top", "--why", "Leaf").stdout
    assert all(words in why for words in ("leaf 1", "top 3 needs leaf<3", "not 2: ")), why
    absent = run("top", "--why", "other")
    assert (absent.returncode, "not in the set" in absent.stderr) == (2, True)


@pytest.mark.toolchain
def test_a_release_that_fails_on_the_target_is_passed_over_once(make, index):
    make = partial(make, context=SHARED)
    at_exit = "import atexit, os; atexit.register(os._exit, 3); print('no such device', flush=True)"
    needs_no_rival = "import importlib.util as it; assert not it.find_spec('rival'), 'a rival'"
    wheel(index.folder, "top", "1", "leaf", text="import leaf")
    wheel(index.folder, "top", "2", "leaf", text="import leaf")
    wheel(index.folder, "leaf", "0")
    wheel(index.folder, "leaf", "1", text=needs_no_rival)
    wheel(index.folder, "leaf", "2", text=at_exit)  # so that top fails by itself too
    house = make("top", test=True)
    assert house.versions == {"leaf": "1", "top": "2"}
    assert "fails its check on the target" in house.packages[0].passed_over.reason
    assert "fails its check on the target" in "".join(make("top>=1", why="leaf").why)
    with pytest.raises(CheckFailedError, match="no such device"):
        make("top", "leaf>=2", test=True)
    wheel(index.folder, "rival")
    with pytest.raises(CheckFailedError, match="a rival"):  # a pin that has passed is not blamed
        make("top", "rival", test=True)


@pytest.mark.toolchain
def test_a_bundle_keeps_its_releases_in_the_same_way(publish, commit, tmp_path):
    def bundle(*requirements, **options):
        return bundle_wheels(
            profile="manylinux_2_17",
            python="3.11",
            requirements=[app, *requirements],
            output=tmp_path,
            test=False,
            context=SHARED,
            **options,
        ).packages

    app = commit("1")
    assert bundle("top") == ("app==1", "leaf==1", "top==1")
    publish("2")
    commit("2")
    assert bundle("top>=1", dry_run=True)[1:] == ("leaf==1", "top==1")
    assert bundle("top>=1", upgrade_packages=["leaf"]) == ("app==1", "leaf==2", "top==1")
    like = tmp_path / "bundle/bundle.json"
    assert bundle("top>=1", like=like, upgrade=True, dry_run=True)[1:] == ("leaf==2", "top==2")
    assert json.loads(like.read_text())["packages"] == ["app==1", "leaf==2", "top==1"]
    assert bundle("top>=1", upgrade_packages=["app"]) == ("app==2", "leaf==2", "top==1")


def test_an_upgrade_says_that_it_cannot_move_another_tools_lock(make, publish, private):
    make("top")
    publish("2")
    events = []
    context = replace(private, listener=events.append)
    house = make(
        requirement_files=["wheels/pylock.toml"], output="b", upgrade=True, context=context
    )
    assert house.versions == {"leaf": "1", "top": "1"}
    (warning,) = (each.message for each in events if each.kind == "warning")
    assert "pylock.toml stay" in warning
