"""Several targets in one command and one lock, and the settings in pyproject.toml."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest

from buildkit import BuildFailedError, Context, InputError, make_wheelhouses
from buildkit.sandbox.install import split_requests
from buildkit.wheelhouse.settings import as_package_advice
from tests.support.indexes import project_files, sdist, wheel
from tests.support.web import SECRET
from tests.wheelhouse.test_resolver import list_in_json

OLD, NEW = "manylinux_2_17-py3.11", "manylinux_2_17-py3.12"
ONLY_OLD, ONLY_NEW = "cp311-none-any", "cp312-none-any"
SHARED = Context()
"""The usual cache, which has the tools that a build needs."""


@pytest.fixture
def several(make, private):
    def run(*requirements, **options):
        defaults = {"python": ["3.11", "3.12"], "output": "wheels", "context": private}
        return make_wheelhouses(requirements, ["manylinux_2_17"], test=False, **defaults | options)

    return run


def test_targets_share_each_release_that_all_can_take(several, index):
    for name in ("lags", "gaps"):
        wheel(index.folder, name, "1")
        wheel(index.folder, name, "3", tag=ONLY_NEW)
    wheel(index.folder, "gaps", "2", tag=ONLY_OLD)
    wheel(index.folder, "apart", "1", tag=ONLY_OLD)
    sdist(index.folder, "apart", "1")  # which is not built just to be alike
    wheel(index.folder, "apart", "2", tag=ONLY_NEW)
    wheel(index.folder, "extra", "1")
    houses = several("lags", "gaps", "apart", "extra; python_version < '3.12'")
    assert houses.targets[NEW].versions == {"apart": "2", "gaps": "1", "lags": "1"}
    assert houses.differences == {"apart": {OLD: "1", NEW: "2"}, "extra": {OLD: "1", NEW: ""}}
    assert OLD in houses.targets[NEW].packages[-1].passed_over.reason


@pytest.mark.parametrize("needed", ["pinned<2", "unbuilt"])
def test_a_common_release_moves_no_pin_and_adds_no_build(several, index, needed):
    wheel(index.folder, "pinned", "1")
    wheel(index.folder, "pinned", "2")
    sdist(index.folder, "unbuilt", "1")
    several("pinned")
    wheel(index.folder, "leaf", "1", f"{needed}; python_version == '3.12'")
    wheel(index.folder, "leaf", "2", tag=ONLY_NEW)
    houses = several("pinned", "leaf", dry_run=True)
    assert houses.differences == {"leaf": {OLD: "1", NEW: "2"}}


def test_targets_do_not_meet_on_a_yanked_release(several, index):
    wheel(index.folder, "leaf", "1")
    wheel(index.folder, "leaf", "2")
    wheel(index.folder, "leaf", "3", tag=ONLY_NEW)
    list_in_json(index, {"2": {"yanked": "a bug"}})
    assert [each.versions for each in several("leaf").targets.values()] == [{"leaf": "1"}] * 2


def test_an_upgrade_takes_no_target_below_its_pin(several, make, index):
    wheel(index.folder, "leaf", "1")
    wheel(index.folder, "leaf", "2", tag=ONLY_NEW)
    make("leaf", python="3.12")
    assert several("leaf").differences == {"leaf": {OLD: "1", NEW: "2"}}
    wheel(index.folder, "leaf", "3", tag=ONLY_NEW)
    assert several("leaf", upgrade_packages=["leaf"]).differences == {"leaf": {OLD: "1", NEW: "3"}}


def test_only_the_lock_says_which_releases_a_new_target_joins(several, make, index):
    wheel(index.folder, "leaf", "1")
    several("leaf", python=["3.11", "3.13"])
    wheel(index.folder, "leaf", "2")
    make("leaf", python="3.12", output=f"wheels/{NEW}")  # as a killed upgrade leaves it
    houses = several("leaf", "missing; python_version == '3.11'", python=["3.11", "3.12"])
    assert (list(houses.failures), houses.targets[NEW].versions) == ([OLD], {"leaf": "1"})


def test_a_new_target_joins_the_pins_of_one_that_fails(several, make, index):
    wheel(index.folder, "leaf", "1")
    make("leaf")
    wheel(index.folder, "leaf", "2")
    houses = several("leaf", "missing; python_version == '3.11'")
    assert (list(houses.failures), houses.targets[NEW].versions) == ([OLD], {"leaf": "1"})


def test_an_option_may_name_a_package_that_only_some_targets_have(several, index):
    wheel(index.folder, "leaf", "1")
    wheel(index.folder, "extra", "1")
    wanted = ("leaf", "extra; python_version < '3.12'")
    assert list(several(*wanted, take=["extra"]).targets) == [OLD, NEW]
    assert list(several(*wanted, take=["extra"], python="3.12", upgrade=True).targets) == [NEW]
    with pytest.raises(InputError, match="--take names extar"):
        several(*wanted, take=["extar"])


def test_the_lock_names_the_targets_that_the_command_does_not(several, make, private, index):
    def targets(*profiles, output="wheels", **options):
        options |= {"output": output, "test": False, "context": private}
        return list(make_wheelhouses(["leaf"], *profiles, **options).targets)

    wheel(index.folder, "leaf", "1")
    several("leaf")
    assert targets(upgrade_packages=["leaf"]) == targets("manylinux_2_17") == [OLD, NEW]
    assert targets("musllinux_1_2", dry_run=True)[1] == "musllinux_1_2-py3.12"
    assert targets(python="3.12") == [NEW]
    make("leaf", python="3.12", output="one")
    assert targets(output="one", locked=True) == [NEW]

    Path("own.toml").write_text('extends = "manylinux_2_17"\nname = "own"')
    targets("own.toml", python="3.12")
    with pytest.raises(InputError, match=r"own-py3\.12.*\n.*--profile"):
        targets()
    Path("wheels/wheelhouse.json").write_text('{"schema": 2, "targets": {}}')
    with pytest.raises(InputError, match="has no set"):
        targets(locked=True)


def test_a_lock_of_several_from_version_control_replaces_a_single_set(several, make, index):
    wheel(index.folder, "leaf", "1")
    make("leaf")
    several("leaf", output="theirs")
    shutil.copy("theirs/wheelhouse.json", "wheels")
    make("leaf", python="3.12", locked=True)
    assert {each.name for each in Path("wheels").iterdir()} == {NEW, "wheelhouse.json"}


@pytest.mark.parametrize(
    ("table", "meant"), [("packages.leaf", "package"), ("wheelhouses", "wheelhouse")]
)
def test_a_misspelt_table_is_refused(make, table, meant):
    Path("pyproject.toml").write_text(f"[tool.buildkit.{table}]\njobs = 1")
    with pytest.raises(InputError, match=f"Did you mean '{meant}'"):
        make("leaf")


def test_a_new_target_joins_the_pins_and_the_first_set_gets_a_folder(
    several, make, index, tmp_path
):
    wheel(index.folder, "leaf", "1")
    make("leaf")
    wheel(index.folder, "leaf", "2")
    with pytest.raises(InputError, match="not among these targets"):
        several("leaf", python=["3.12", "3.13"])
    assert several("leaf").targets[NEW].versions == {"leaf": "1"}
    assert {each.name for each in tmp_path.glob("wheels/*")} == {OLD, NEW, "wheelhouse.json"}
    third = make("leaf", python="3.13")
    assert (third.versions, third.folder.name) == ({"leaf": "1"}, "manylinux_2_17-py3.13")
    lock = json.loads((tmp_path / "wheels/wheelhouse.json").read_text())
    assert (lock["schema"], len(lock["targets"])) == (2, 3)
    with pytest.raises(InputError, match=f"holds several sets.\n.*wheels/{OLD}"):
        split_requests(["wheels"])


def test_the_one_lock_gives_all_targets_or_one(several, make, private, index, tmp_path):
    wheel(index.folder, "leaf", "1")
    first = several("leaf")
    before = (lock := tmp_path / "wheels/wheelhouse.json").read_bytes()
    wheel(index.folder, "leaf", "2")
    for name in (OLD, NEW):
        shutil.rmtree(tmp_path / "wheels" / name)
    assert make("leaf", locked=True).wheels == first.targets[OLD].wheels
    assert not (tmp_path / "wheels" / NEW).exists()
    again = make_wheelhouses(["leaf"], locked=True, output="wheels", test=False, context=private)
    assert (again, lock.read_bytes()) == (first, before)
    assert make("leaf", lock=lock, output="one").wheels == list(tmp_path.glob("one/leaf-1*"))
    with pytest.raises(InputError, match=r"has no set for manylinux_2_17-py3\.13"):
        make("leaf", python="3.13", locked=True)
    assert several("leaf>=1").targets[NEW].versions == {"leaf": "1"}


def test_pyproject_names_the_targets_and_one_that_fails_stops_no_other(cli, index, tmp_path):
    wheel(index.folder, "leaf", "1", tag=ONLY_OLD)
    (tmp_path / "pyproject.toml").write_text(
        '[project]\nname = "app"\nversion = "1"\ndependencies = ["leaf"]\n'
        '[tool.buildkit.wheelhouse]\nrequirement = "pyproject.toml"\nno-test = true\n'
        'profile = "manylinux_2_17"\npython = ["3.11", "3.12"]\noutput = "wheels"\n'
    )
    failed = cli("wheelhouse", cwd=tmp_path)
    assert (failed.returncode, f"FAILED: {NEW}" in failed.stdout) == (3, True)
    assert (tmp_path / "wheels" / OLD / "requirements.txt").is_file()
    wheel(index.folder, "leaf", "2", tag=ONLY_NEW)
    last_lines = [each.split() for each in cli("wheelhouse", cwd=tmp_path).stdout.splitlines()[-2:]]
    assert last_lines == [["Package", OLD, NEW], ["leaf", "1", "2"]]


_BACKEND = """
import os, shutil
def build_wheel(folder, settings=None, *more):
    if not (os.environ.get("LICENCE") and settings == {"fast": "true"}):
        raise SystemExit("app.c:1:10: fatal error: unheard_of.h: No such file or directory")
    (name,) = [each for each in os.listdir() if each.endswith(".whl")]
    shutil.copy(name, folder)
    return name
"""


@pytest.mark.toolchain
def test_a_package_gets_wheels_options_from_its_table(make, tmp_path):
    make = partial(make, context=SHARED)
    files = project_files(tmp_path, "app") | {"backend.py": _BACKEND.encode()}
    for name, content in files.items():
        (tmp_path / "app" / name).write_bytes(content)
    with pytest.raises(BuildFailedError, match=r"\[tool\.buildkit\.package\.app\]") as raised:
        make("app @ " + (tmp_path / "app").as_uri())
    assert "--native-library" not in str(raised.value)

    table = f'[tool.buildkit.package.App]\nenv.LICENCE = "{SECRET}"\nconfig-settings.fast = true\n'
    (settings := tmp_path / "pyproject.toml").write_text(table)
    assert SECRET not in (make("./app").folder / "wheelhouse.json").read_text()
    settings.write_text(table + "no-tuning = true")
    with pytest.raises(InputError, match="only now: --no-tuning for app"):
        make("./app", locked=True)
    settings.write_text(table + 'python = "3.12"')
    with pytest.raises(InputError, match=r"unknown key 'python'.*\nIts keys are: .*native-library"):
        make("./app")


@pytest.mark.parametrize(
    ("advice", "expected"),
    [
        ("pass --native-library libyaml; or", 'pass native-library = ["libyaml"]; or\nSuch'),
        ("name it with --native-library.", 'name it with native-library = ["NAME"].\nSuch'),
        ("try -D BUILD_SHARED_LIBS=ON.", 'try define = ["BUILD_SHARED_LIBS=ON"].\nSuch'),
        ("name it with -L, or", 'name it with library-dir = ["DIR"], or\nSuch'),
        ("Try --no-tuning.", "Try no-tuning = true.\nSuch"),
        ("pass --allow-host-compiler now", "pass --allow-host-compiler now"),
        ("    cmake -D A=1 --env B", "    cmake -D A=1 --env B"),
    ],
)
def test_advice_for_wheel_is_spelt_as_keys(advice, expected):
    assert as_package_advice(advice, "app").partition(" a key")[0] == expected
