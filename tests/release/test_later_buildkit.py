"""Stored locks, under a buildkit whose built-in files have changed."""

import json
import re
import shutil
import tomllib

import pytest

from buildkit import Context, Input, plan_wheel
from buildkit.core.ledger import Ledger, Upgrade
from tests.support.builds import build
from tests.support.releases import STORED, copy_buildkit

TINY = ("--source", "project", "--profile", "cluster.toml", "--lock-file", "own.lock")
NEWER = '\n[versions."99.0"]\nsha256 = "' + "0" * 64 + '"\n'


def read_lock(path):
    return {
        (build["name"], build["profile"], build["python"]): {
            Input(**pin) for pin in build["inputs"]
        }
        for build in tomllib.loads(path.read_text())["builds"]
    }


def edit(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text(), count=1)
    assert count
    path.write_text(text)


@pytest.fixture
def here(tmp_path):
    """The stored files and the copy share a folder."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    return {"env": copy_buildkit(tmp_path), "cwd": tmp_path}


@pytest.fixture
def first_steps(cli, here, tmp_path):
    """Offline with an empty cache, a lock that holds leads to exit code 3."""
    env = here["env"] | {"BUILDKIT_HOME": tmp_path / "home"}
    return lambda *options: cli("wheel", *options, "--offline", env=env, cwd=tmp_path)


@pytest.mark.parametrize(
    ("file", "pattern", "replacement", "named"),
    [
        ("profiles/occlum.toml", '"cpuinfo", ', "", "profile input occlum (limits.proc)"),
        ("recipes/catboost/recipe.toml", "= 1400", "= 1500", "input recipe.toml of catboost"),
        ("recipes/catboost/tuning.toml", "^", "# new\n", "input tuning.toml of catboost"),
        ("recipes/catboost/memory-without-statm.patch", "^", "New\n", "memory-without-statm"),
        ("recipes/catboost/recipe.toml", 'clang = "19"', 'clang = "20"', "now clang 20"),
    ],
)
def test_a_change_of_ours_is_named(first_steps, tmp_path, file, pattern, replacement, named):
    edit(tmp_path / file, pattern, replacement)
    lock = ("--python", "3.11", "--lock-file", "built-in.lock")
    result = first_steps("catboost", "--profile", "occlum", *lock)
    assert (result.returncode, "catboost 1.2.10 is not in" in result.stderr) == (3, True)
    assert re.search(f"warning: .*{re.escape(named)}.*'buildkit lock'", result.stderr)


def test_a_users_profile_follows_its_base_and_stays_strict_itself(first_steps, tmp_path):
    options = ("recipe", *TINY[:3], "enclave.toml", *TINY[4:], "--python", "3.11")
    edit(tmp_path / "profiles/occlum.toml", "3.4.24", "3.4.25")
    result = first_steps(*options)
    assert (result.returncode, "enclave (runtime.glibcxx)" in result.stderr) == (3, True)
    edit(tmp_path / "enclave.toml", "-DENCLAVE", "-DOTHER")
    result = first_steps(*options)
    assert (result.returncode, "the profile input is enclave" in result.stderr) == (2, True)


def test_a_users_file_named_like_ours_is_strict(first_steps, tmp_path):
    shutil.copytree(tmp_path / "recipes/xgboost", tmp_path / "mine")
    shutil.copy(tmp_path / "profiles/manylinux_2_17.toml", tmp_path)
    edit(tmp_path / "mine/recipe.toml", "= 1500", "= 1600")
    edit(tmp_path / "manylinux_2_17.toml", "^", 'cpu = "x86-64-v2"\n')
    for source, profile in (("./mine", "manylinux_2_17"), ("xgboost", "manylinux_2_17.toml")):
        result = first_steps(source, "--profile", profile, "--lock-file", "built-in.lock")
        assert (result.returncode, "does not match: the " in result.stderr) == (2, True)


def test_the_lock_chooses_the_release_the_compiler_and_the_toolkit(cli, here, tmp_path):
    edit(tmp_path / "recipes/xgboost/recipe.toml", "$", NEWER)
    edit(tmp_path / "buildkit/toolchain/compilers.py", '"gcc": "14"', '"gcc": "15"')
    edit(tmp_path / "built-in.lock", "CUDA 13.2", "CUDA 13.1")

    def chosen(*options):
        target = ("--profile", "cuda13", "--compute", "8.6", "--python", "3.11")
        result = cli("wheel", "xgboost", *target, *options, "--dry-run", "--format", "json", **here)
        (plan,) = json.loads(result.stdout)["plans"]
        return plan["version"], plan["compiler"][:6], plan["cuda"][:9]

    assert chosen() == ("99.0", "gcc 15", "CUDA 13.2")
    assert chosen("--lock-file", "built-in.lock") == ("3.2.0", "gcc 14", "CUDA 13.1")


def test_the_lock_chooses_the_python_unless_the_user_has(first_steps, tmp_path):
    arm, lock = "manylinux_2_28-aarch64", STORED / "built-in.lock"
    assert plan_wheel("xgboost", arm, lock=lock, context=Context(tmp_path)).python == "3.13"
    result = first_steps("xgboost", "--profile", arm, "--python", "3.12", "--lock-file", lock)
    assert (result.returncode, "no build of xgboost" in result.stderr) == (2, True)


def test_another_release_than_the_locked_one_is_refused(first_steps):
    lock = ("--profile", "occlum", "--python", "3.11", "--lock-file", "built-in.lock")
    result = first_steps("catboost==1.2.8", *lock)
    assert (result.returncode, "it has catboost 1.2.10" in result.stderr) == (2, True)


@pytest.mark.toolchain
def test_locking_again_adds_what_a_later_recipe_needs_and_keeps_every_pin(cli, here, tmp_path):
    recipe = shutil.copytree(tmp_path / "recipe", tmp_path / "recipes/tiny") / "recipe.toml"
    edit(recipe, "$", '\nneeds.python = ["scikit-build-core>=0.10"]')
    respelt = build(cli, "tiny", *TINY, **here)
    assert "list of requirements 'build: scikit-build-core>=0.10' has changed" in respelt["stderr"]

    edit(recipe, r'0\.10"\]', '0.10", "idna"]\nneeds.tools = ["nasm"]')
    lacking = cli("wheel", "tiny", *TINY, **here)
    assert lacking.returncode == 2
    assert re.search(r"needs the conda input 'nasm'.*\n.*'buildkit lock'", lacking.stderr)

    assert "Added nasm" in cli("lock", "tiny", *TINY, **here).stdout
    old, new = read_lock(STORED / "own.lock"), read_lock(tmp_path / "own.lock")
    key = ("tiny", "cluster", "3.11")
    added = new.pop(key) - (kept := old.pop(key))
    assert new == old
    now = {(e.name, e.version, e.digest) for e in read_lock(tmp_path / "own.lock")[key]}
    assert {e.name for e in kept if (e.name, e.version, e.digest) not in now} == {"recipe.toml"}
    assert {"nasm", "idna", "recipe.toml"} <= {each.name for each in added}
    backends = {e.version for e in (*kept, *added) if e.name == "scikit-build-core"}
    assert len(backends) == 1
    assert "has changed" not in build(cli, "tiny", *TINY, **here)["stderr"]


@pytest.mark.toolchain
def test_a_pin_stays_until_an_upgrade_asks_and_a_users_edit_is_accepted(cli, here, tmp_path):
    def lock(*options):
        result = cli("lock", "recipe", *TINY, *options, **here)
        assert result.returncode == 0, result.stderr
        pins = read_lock(tmp_path / "own.lock")["tiny", "cluster", "3.11"]
        return result.stdout, {each.name: each.version for each in pins}

    lock("--with", "idna==3.7", "--with", "iniconfig==1.1.1")
    loose = ("--with", "idna", "--with", "iniconfig")
    edit(tmp_path / "recipe/tens.patch", "10", "11")
    said, kept = lock(*loose)
    assert (kept["idna"], kept["iniconfig"]) == ("3.7", "1.1.1")
    assert re.findall(r"(?m)^(Updated|Added|Removed) (\S+)", said) == [("Updated", "tens.patch")]

    said, upgraded = lock(*loose, "--upgrade-package", "IDNA")
    assert {name for name in kept if kept[name] != upgraded[name]} == {"idna"}
    assert f"Updated idna 3.7 -> {upgraded['idna']}" in said
    assert lock("--with", "idna==3.8", "--with", "iniconfig")[1] == kept | {"idna": "3.8"}


def test_an_upgrade_asks_the_server_though_the_cache_has_an_entry(tmp_path):
    published, fetched = {"tool": "1", "helper": "1"}, []

    def fill(entry, pins):
        versions = published | {each.name: each.version for each in pins}
        fetched.append(entry)
        return [Input("conda", "tools", name, it, it * 64) for name, it in versions.items()]

    def use(**options):
        context = Context(tmp_path, ledger=Ledger(**options))
        context.pinned("toolchains", "tools", ("conda", "tools"), fill)
        return frozenset(context.ledger.used)

    def versions(pins):
        return {each.name: each.version for each in pins}

    first = use()
    published = {"tool": "2", "helper": "2"}
    assert use(pinned=first, relocking=True) == first
    one = use(pinned=first, relocking=True, newer=Upgrade(packages=["tool"]))
    assert versions(one) == {"tool": "2", "helper": "1"}
    assert versions(use(newer=Upgrade(everything=True))) == published
    fetched.clear()
    assert (use(pinned=one), fetched) == (one, [])
