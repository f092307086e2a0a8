"""Sets that need a build, the test of the whole set, and -r on other commands."""

import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

from buildkit import BuildFailedError, CheckFailedError, make_wheelhouse
from tests.support.builds import OLD_GLIBC
from tests.support.confinement import confined_cli
from tests.support.indexes import project_files, sdist, wheel
from tests.support.projects import write_tree
from tests.support.web import SECRET, files_with_secret
from tests.wheelhouse.conftest import built_for_numpy_1

pytestmark = pytest.mark.toolchain


@pytest.fixture
def links(tmp_path, monkeypatch):
    """A folder in place of an index, with the usual cache and so its toolchains."""
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "links").mkdir()

    def add(make, *arguments, **options):
        made = make(tmp_path / "made", *arguments, **options)
        return made.replace(folder / made.name)

    Path("requirements.txt").write_text("--no-index\n--find-links links\ntop\n")
    return add


def make(*more, context=None, **options):
    options |= {"requirement_files": ["requirements.txt"], "python": "3.11", "context": context}
    return make_wheelhouse(more, "manylinux_2_17", output="wheels", **options)


def test_a_failed_build_stops_no_other_and_a_rerun_resumes(links, context, events):
    links(wheel, "top", "1", "broken", "sound")
    links(sdist, "sound", note=bytes(Path.cwd()))
    links(sdist, "broken", note=bytes(Path.cwd()), fails=True)
    with pytest.raises(
        BuildFailedError, match=r"(?s)broken 1\.0 failed.*No wheelhouse was written"
    ):
        make(context=context, test=False)
    assert [each.name for each in Path("wheels").iterdir()] == ["incomplete"]
    assert {each.name[:3] for each in Path("wheels/incomplete").glob("*.whl")} == {"top", "sou"}
    assert not Path("wheels/incomplete/requirements.txt").exists()

    links(sdist, "broken", "1.1", note=bytes(Path.cwd()))
    events.clear()
    house = make(context=context, test_command="python -c 'import top, broken, sound'")
    assert [f"{each} {each.action}" for each in house.packages] == [
        "broken 1.1 build",
        "sound 1.0 build",
        "top 1 take",
    ]
    builds = [each.message for each in events if each.message.startswith("Building")]
    assert builds == ["Building broken 1.1 (1 of 1)"]
    assert "glibc 2.17" in house.test
    assert not Path("wheels/incomplete").exists()


def test_a_set_that_fails_its_test_leaves_the_earlier_one(links):
    links(wheel, "top", "1")
    before = make(test=False).files
    links(wheel, "bad", text="raise OSError('no good here')")
    with pytest.raises(
        CheckFailedError, match=r"(?s)Importing bad failed.*no good here.*as it was"
    ):
        make("bad")
    with pytest.raises(CheckFailedError, match=r"(?s)The test command failed.*ZeroDivisionError"):
        make("bad", take=["bad"], test_command="python -c 1/0")
    assert json.loads(Path("wheels/wheelhouse.json").read_text())["files"] == before


def test_a_project_is_never_vouched_for_and_a_lock_takes_its_edits(links, tmp_path):
    def write(text):
        for name, content in project_files(tmp_path, "app", text=text).items():
            (tmp_path / "app" / name).write_bytes(content)

    links(wheel, "top", "1")
    write("raise OSError('no good here')")
    with pytest.raises(CheckFailedError, match="Importing app failed"):
        make("./app", take=["app"])
    make("./app", test=False)
    write("# repaired")
    with zipfile.ZipFile(make("./app", test=False, locked=True).wheels[0]) as edited:
        assert edited.read("app.py").endswith(b"# repaired")


def test_run_test_and_bundle_take_a_requirements_file(cli, links, tmp_path):
    links(wheel, "top", "1", "leaf")
    links(wheel, "leaf", "2")
    Path("app.py").write_text("import leaf, top; print('versions', top.VERSION, leaf.VERSION)")
    own, file = wheel(tmp_path, "leaf", "3"), ("-r", "requirements.txt")
    assert "versions 1 2" in cli("run", *file, *OLD_GLIBC, "--", "python", "app.py").stdout
    assert "versions 1 3" in cli("test", own, *file, *OLD_GLIBC, "--script", "app.py").stdout
    result = cli("bundle", *file, "--script", "app.py", "--format", "json")
    assert "versions 1 2" in json.loads(result.stdout or "{}")["test"]["output"], result.stderr


def test_numpy_is_held_back_for_a_wheel_that_was_built_in_the_set(links, tree, tmp_path):
    links(wheel, "top", "1")
    links(wheel, "numpy", "1.26.4")
    links(wheel, "numpy", "2.2.6")
    made = built_for_numpy_1(tree)
    (project := tmp_path / "old").mkdir()
    for name, content in project_files(tmp_path, "old").items():
        if not name.endswith(".whl"):
            (project / name).write_bytes(content)
    made.replace(project / made.name)
    house = make("./old", test=False)
    assert list(map(str, house.packages)) == ["numpy 1.26.4", "old 1.0", "top 1"]
    with pytest.raises(CheckFailedError, match="numpy-abi"):
        make("./old", "numpy>=2", test=False)


def test_a_set_is_tested_again_until_its_test_was_a_full_one(cli, links):
    links(wheel, "top", "1")
    command = ("wheelhouse", "-r", "requirements.txt", "--profile", "host")
    assert "test: Sandbox not proved" in confined_cli(*command).stdout
    assert confined_cli(*command, "--require-sandbox").returncode == 3
    assert "test: Passed" in cli(*command).stdout
    assert "Nothing has changed" in cli(*command, "--require-sandbox").stderr


BACKEND_WITH_TOKEN = """
import glob, os, shutil
def build_wheel(folder, settings=None, *more, **options):
    (name,) = glob.glob("*.whl")
    if not settings["token"].startswith("s3cret"):
        raise SystemExit("the token was refused")
    return os.path.basename(shutil.copy(name, folder))
"""


def test_a_hidden_setting_reaches_the_build_and_a_change_of_it_is_noticed(links, tmp_path):
    files = project_files(tmp_path, "top") | {"backend.py": BACKEND_WITH_TOKEN.encode()}
    for name, content in files.items():
        (tmp_path / "top" / name).write_bytes(content)
    source = shutil.make_archive("links/top-1.0", "gztar", tmp_path, "top")
    Path("requirements.txt").write_text(f"{source} --config-settings token={SECRET}")
    assert make(test=False).files == make(test=False, locked=True).files
    assert files_with_secret(tmp_path / "wheels") == []
    Path("requirements.txt").write_text(f"{source} --config-settings token=another")
    with pytest.raises(BuildFailedError, match="the token was refused"):
        make(test=False)


def test_a_dependency_is_cloned_with_its_own_login_on_every_run(links, tmp_path, monkeypatch):
    for name, content in project_files(tmp_path, "lib").items():
        (tmp_path / "lib" / name).write_bytes(content)
    git = "git -c user.name=test -c user.email=test@example.org"
    subprocess.run(
        f"git init -q && git add . && {git} commit -qm 1", shell=True, check=True, cwd="lib"
    )
    # In place of ssh: it runs the command on this machine, but only for the user git.
    Path("ssh").write_text('case $1 in git@*) exec sh -c "$2" ;; esac\nexit 255\n')
    monkeypatch.setenv("GIT_SSH_COMMAND", f"sh {tmp_path / 'ssh'}")
    monkeypatch.setenv("GIT_SSH_VARIANT", "simple")
    links(wheel, "top", "1", f"lib @ git+ssh://git@localhost{tmp_path / 'lib'}")
    for _ in range(2):
        assert list(map(str, make(test=False).packages)) == ["lib 1.0", "top 1"]


OPTIONAL_EXTENSION = """
from setuptools import Extension, setup
fast = Extension("app.fast", ["fast.c"], optional=True)
setup(name="app", version="1", packages=["app"], ext_modules=[fast])
"""


def test_the_output_folder_is_no_part_of_a_project_in_the_working_folder(cli, tmp_path):
    write_tree(
        tmp_path,
        {"app/__init__.py": "", "pyproject.toml": '[project]\nname = "app"\nversion = "1"'},
    )
    result = cli("wheelhouse", ".", *OLD_GLIBC, "--no-test", cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_a_pure_fallback_is_accepted_only_while_the_option_is_given(cli, tmp_path):
    write_tree(
        tmp_path, {"app/__init__.py": "", "setup.py": OPTIONAL_EXTENSION, "fast.c": "#error"}
    )
    command = ("wheelhouse", ".", *OLD_GLIBC, "--no-test")
    accepted = cli(*command, "--allow-missing-extensions", cwd=tmp_path)
    assert "accepted: app 1:" in accepted.stdout, accepted.stderr
    refused = cli(*command, cwd=tmp_path)
    assert refused.returncode and "--allow-missing-extensions" in refused.stderr
