"""Sets that need a build, the test of the whole set, and -r on other commands."""

import json
from pathlib import Path

import pytest

from buildkit import BuildFailedError, CheckFailedError, make_wheelhouse
from tests.support.builds import OLD_GLIBC
from tests.support.indexes import project_files, sdist, wheel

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
    assert sum("since nothing has changed" in each.message for each in events) == 1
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


def test_a_project_is_never_vouched_for_and_a_lock_holds_its_bytes(links, tmp_path):
    def write(text):
        for name, content in project_files(tmp_path, "app", text=text).items():
            (tmp_path / "app" / name).write_bytes(content)

    links(wheel, "top", "1")
    write("raise OSError('no good here')")
    with pytest.raises(CheckFailedError, match="Importing app failed"):
        make("./app", take=["app"])
    make("./app", test=False)
    write("# mended")
    with pytest.raises(CheckFailedError, match=r"(?s)other bytes.*buildkit or app has changed"):
        make("./app", test=False, locked=True)


def test_what_the_python_for_musl_cannot_import_is_named_and_does_not_fail(links):
    links(wheel, "top", "1", "secure")
    links(wheel, "secure", text="import ssl")
    house = make_wheelhouse(
        [], "musllinux_1_2", requirement_files=["requirements.txt"], python="3.11"
    )
    assert house.test.endswith("secure was left out, since the sandbox's Python lacks _ssl.")


def test_run_test_and_bundle_take_a_requirements_file(cli, links, tmp_path):
    links(wheel, "top", "1", "leaf")
    links(wheel, "leaf", "2")
    Path("app.py").write_text("import leaf, top; print('versions', top.VERSION, leaf.VERSION)")
    own, file = wheel(tmp_path, "leaf", "3"), ("-r", "requirements.txt")
    assert "versions 1 2" in cli("run", *file, *OLD_GLIBC, "--", "python", "app.py").stdout
    assert "versions 1 3" in cli("test", own, *file, *OLD_GLIBC, "--script", "app.py").stdout
    result = cli("bundle", *file, "--script", "app.py", "--format", "json")
    assert "versions 1 2" in json.loads(result.stdout or "{}")["test"]["output"], result.stderr
