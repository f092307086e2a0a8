"""Lock files, fetching ahead, and building with no network."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from buildkit import Context, InputError, build_wheel
from tests.support.builds import OLD_GLIBC, build, new_home
from tests.support.projects import (
    C_PROJECT,
    CONAN_DEPENDENCY,
    PYPROJECT,
    write_recipe,
    write_tree,
)
from tests.support.servers import unusable

pytestmark = pytest.mark.toolchain

RECIPE = {
    "recipe.toml": 'patches = [{ file = "a.patch" }]\nconan.requires = ["tinydep/1.0"]',
    "a.patch": "--- a/note\n+++ b/note\n@@ -1 +1 @@\n-old\n+new\n",
    **{f"conan/tinydep/{name}": text for name, text in CONAN_DEPENDENCY.items()},
}
PROJECT = C_PROJECT | {"note": "old\n", "pyproject.toml": PYPROJECT + '    dependencies = ["Six"]'}


@pytest.fixture(scope="module")
def locked(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("locked")
    env = write_recipe(folder, PROJECT, RECIPE)
    write_tree(folder, {"p.toml": 'extends = "manylinux_2_17"'})
    result = cli("lock", "recipe", "--profile", "p.toml", env=env, cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder


@contextmanager
def edited(path, pattern, replacement):
    before = path.read_text()
    after, count = re.subn(pattern, replacement, before)
    assert count
    path.write_text(after)
    try:
        yield
    finally:
        path.write_text(before)


def test_the_lock_pins_every_kind_by_hash_and_holds_no_address(locked):
    text = (locked / "buildkit.lock").read_text()
    kinds = set(re.findall(r'kind = "(\w+)".* digest = "[0-9a-f]{32,64}"', text))
    assert kinds == {"source", "recipe", "patch", "profile", "conda", "conan", "python"}
    assert 'group = "test: six"' in text
    assert "://" not in text
    assert str(locked) not in text


def test_fetch_then_build_and_test_with_no_network(cli, locked, tmp_path):
    """In a new home, so that each pin is fetched, and the lock as a Windows editor saves it."""
    lock = tmp_path / "saved.lock"
    lock.write_text((locked / "buildkit.lock").read_text(), "utf-8-sig", newline="\r\n")
    env = new_home(tmp_path / "home")
    target = (locked / "recipe", "--profile", locked / "p.toml", "--lock-file", lock)
    missing = cli("wheel", *target, "--offline", env=env, cwd=tmp_path)
    assert missing.returncode == 3
    assert re.search(r"patch is not in the cache.*\n.*buildkit fetch", missing.stderr)

    fetched = cli("fetch", *target, "--format", "json", env=env)
    assert fetched.returncode == 0, fetched.stderr
    unplugged = [
        "unshare",
        "--user",
        "--map-current-user",
        "--net",
        sys.executable,
        "-m",
        "buildkit",
    ]
    command = [*unplugged, "wheel", *target, "--offline", "--format", "json"]
    printed = subprocess.check_output(command, env=env, cwd=tmp_path)
    (wheel,) = json.loads(printed)["wheels"]
    assert (wheel["test"]["passed"], wheel["test"]["isolation"]) == (True, "sandbox")
    assert wheel["inputs"] == json.loads(fetched.stdout)["inputs"]
    usual = build(cli, *target, "--no-test", cwd=tmp_path)
    assert usual["sha256"] == wheel["sha256"]

    (header,) = (tmp_path / "home").glob("toolchains/glibc-2.17-*/*/sysroot/usr/include/stdio.h")
    text = header.read_text()
    header.unlink()  # it is a link into the shared downloads
    header.write_text(text.replace("printf", "damage"))
    shutil.rmtree(tmp_path / "home/builds")
    damaged = cli("wheel", *target, "--offline", env=env, cwd=tmp_path)
    assert damaged.returncode == 3
    assert re.search(r"stdio\.h has changed.\n.*buildkit cache verify", damaged.stderr)


@pytest.mark.parametrize(
    ("file", "pattern", "replacement", "named"),
    [
        ("recipe/a.patch", "new", "newer", "the patch input is a.patch"),
        ("recipe/recipe.toml", "(?=patches)", "keep = ['x']\n", "the recipe input is recipe.toml"),
        ("p.toml", "$", '\ncpu = "x86-64-v2"', "the profile input"),
        ("p.toml", "$", '\npython.version = "3.9"', "no build of tiny for p and Python 3.9"),
        ("recipe/conan/tinydep/tinydep.h", "int", "long", "the conan input is tinydep 1.0"),
        ("buildkit.lock", r'(kind = "source".*digest = ")....', r"\g<1>0000", "the source input"),
        ("buildkit.lock", r'(name = "make".*digest = ")....', r"\g<1>0000", "conda input is make"),
        ("buildkit.lock", r'.*group = "ccache".*\n', "", "needs the conda input 'ccache'"),
        ("buildkit.lock", r'(name = "pathspec".*digest = ")....', r"\g<1>0000", "pathspec"),
    ],
)
def test_drift_is_refused_before_compiling(locked, events, file, pattern, replacement, named):
    context = Context(listener=events.append)
    places = {"lock": locked / "buildkit.lock", "output": locked / "dist", "context": context}
    with edited(locked / file, pattern, replacement), pytest.raises(InputError) as caught:
        build_wheel(locked / "recipe", locked / "p.toml", **places)
    assert named in caught.value.cause
    assert "buildkit lock" in caught.value.cure
    assert not any(event.message.startswith("Compiling") for event in events)


def test_an_older_pin_is_what_gets_installed(cli, tmp_path):
    write_tree(tmp_path, PROJECT)
    options = (".", *OLD_GLIBC, "--with", "idna==3.7")
    assert cli("lock", *options, cwd=tmp_path).returncode == 0
    with edited(tmp_path / "buildkit.lock", "idna==3.7", "idna"):
        wheel = build(cli, ".", *OLD_GLIBC, "--with", "idna", "--locked", cwd=tmp_path)
    assert [each["version"] for each in wheel["inputs"] if each["name"] == "idna"] == ["3.7"]


def test_nothing_is_pinned_while_an_index_cannot_be_reached(cli, tmp_path):
    write_tree(tmp_path, PROJECT)
    with unusable(listening=False) as dead:
        env = {"PIP_EXTRA_INDEX_URL": f"http://{dead}", "PIP_RETRIES": "0"}
        never_cached = ("--with", "six!=0.404")
        result = cli("lock", ".", *OLD_GLIBC, *never_cached, cwd=tmp_path, env=env)
    assert (result.returncode, "was refused" in result.stderr) == (3, True)
    assert not (tmp_path / "buildkit.lock").exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (None, "There is no lock file"),
        ("format = 2", "Upgrade buildkit"),
        ("<<<<<<< HEAD", "not valid TOML"),
        (
            '[[builds]]\nname = "a"\nprofile = "b"\npython = "c"\ninputs = [{ kind = "python", '
            'group = "", name = "--index-url=x", version = "", digest = "" }]',
            "expected a package's name",
        ),
    ],
)
def test_a_lock_file_that_cannot_be_read(cli, tmp_path, text, expected):
    write_tree(tmp_path, {"buildkit.lock": text} if text else {})
    result = cli("wheel", "xgboost", "--locked", cwd=tmp_path)
    assert result.returncode == 2
    assert expected in result.stderr
