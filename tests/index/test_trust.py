"""No stranger's package comes in place of a private one, and no token is stored."""

import re
import subprocess
from pathlib import Path
from uuid import uuid4

import pytest

from buildkit import BuildkitError, InputError, UnavailableError, make_wheelhouse
from tests.support.indexes import project_files, wheel
from tests.support.servers import unusable
from tests.support.web import SECRET, Answer, always, files_with_secret, serving

APP = '[project]\nname = "app"\nversion = "1"\n'
ELSEWHERE = '[tool.uv.sources]\nShared_Lib = { path = "libs/shared" }\n'


@pytest.fixture
def gather(index, private, tmp_path, monkeypatch):
    """Writes `files`, and gathers a wheelhouse of the first one's requirements."""
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)

    def run(files, *requirements, read=None, **options):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        defaults = {"python": "3.11", "output": "wheels", "test": False, "context": private}
        read = [*files][:1] if read is None else read
        house = make_wheelhouse(
            requirements, "manylinux_2_17", requirement_files=read, **defaults | options
        )
        return {each.name: each for each in house.packages}

    return run


@pytest.mark.parametrize("option", ["--extra-index-url", "--find-links"])
@pytest.mark.parametrize("listening", [False, True])
def test_an_unreachable_place_stops_the_run(gather, index, monkeypatch, option, listening):
    wheel(index.folder, "leaf")
    monkeypatch.setenv("PIP_TIMEOUT", "0.5")
    monkeypatch.setenv("PIP_RETRIES", "0")
    with unusable(listening=listening) as dead, pytest.raises(UnavailableError, match=dead):
        gather({"r.txt": f"{option} http://{dead}/\nleaf"})


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--extra-index-url {url}/${{UNSET_TOKEN}}/simple", "variable UNSET_TOKEN"),
        ("--find-links {url}/moved/", "404"),
        ("--find-links ./not-mounted", "not-mounted.*does not exist"),
    ],
)
def test_a_source_that_would_seem_empty_stops_the_run(gather, index, line, expected):
    wheel(index.folder, "leaf")
    with pytest.raises(UnavailableError, match=expected):
        gather({"r.txt": line.format(url=index.url) + "\nleaf"})


def test_uv_sources_that_do_not_bear_on_the_set_are_no_obstacle(gather, index, tmp_path):
    wheel(index.folder, "leaf")
    own = wheel(tmp_path / "own", "shared-lib", "2")
    mac = 'leaf = { path = "x", marker = "sys_platform == \'darwin\'" }\nunused = { git = "x" }'
    text = APP + 'dependencies = ["leaf", "shared-lib"]\n' + ELSEWHERE + mac
    assert gather({"pyproject.toml": text}, own)["shared-lib"].version == "2"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[dependency-groups]\nx = [{ include-group = 'y' }]", "toml:4: .*'y' not found"),
        ("[dependency-groups]\nx = [3]", "toml:4: .*Invalid dependency group item"),
        ("[dependency-groups]\nx = []\nX = []", "toml:4: .*Duplicate"),
        ("requires-python = 'three'", "toml:4: Invalid specifier"),
    ],
)
def test_a_mistake_in_a_pyproject_is_located(gather, text, expected):
    with pytest.raises(InputError, match=expected):
        gather({"pyproject.toml": APP + text}, read=["pyproject.toml[x]"])


@pytest.mark.parametrize(
    "files",
    [
        {"r.txt": "-i URL/${TOKEN}\nleaf"},
        {"r.txt": "-i ${WHOLE}\nleaf"},
        {"r.txt": "--no-index\n-f URL/${TOKEN}/leaf/\nleaf"},
        {"r.txt": "URL/${TOKEN}/leaf/leaf-1.0-py3-none-any.whl"},
        {"r.txt": "-c c.txt\nleaf", "c.txt": "leaf @ URL/${TOKEN}/leaf/leaf-1.0-py3-none-any.whl"},
        {
            "pyproject.toml": APP
            + 'dependencies = ["leaf @ URL/${TOKEN}/leaf/leaf-1.0-py3-none-any.whl"]'
        },
    ],
)
def test_a_token_is_not_stored_and_may_be_rotated(
    gather, index, private, tmp_path, monkeypatch, events, files
):
    files = {name: text.replace("URL", index.url) for name, text in files.items()}
    for token, is_locked in ((f"{SECRET}+1", False), (f"{SECRET}+1", False), (f"{SECRET}+2", True)):
        wheel(index.folder / token, "leaf")
        monkeypatch.setenv("TOKEN", token)
        monkeypatch.setenv("WHOLE", f"{index.url}/{token}")
        assert gather(files, locked=is_locked)["leaf"].wheel == "leaf-1.0-py3-none-any.whl"
    assert files_with_secret(private.home) + files_with_secret(tmp_path / "work") == []
    assert SECRET not in str(events)


def test_a_token_in_pips_settings_is_not_stored(gather, index, private, tmp_path, monkeypatch):
    wheel(index.folder / f"{SECRET}-of-pip", "leaf")
    monkeypatch.setenv("PIP_INDEX_URL", f"{index.url}/{SECRET}-of-pip")
    assert "leaf" in gather({}, "leaf")
    assert files_with_secret(private.home) + files_with_secret(tmp_path / "work") == []


@pytest.mark.parametrize(
    "line",
    [
        "-i URL/${TOKEN}\nleaf",
        "-r URL/${TOKEN}/more.txt",
        "leaf @ URL/key-${TOKEN}/leaf-1.0-py3-none-any.whl",
        "--indx ${TOKEN}",
        "leaf @@ host/${TOKEN}",
    ],
)
def test_a_token_is_in_no_error(gather, index, monkeypatch, line):
    monkeypatch.setenv("TOKEN", "hush")
    index.interfere = always(Answer(401))
    with pytest.raises(BuildkitError, match=r"\$\{TOKEN\}") as raised:
        gather({"r.txt": line.replace("URL", index.url)})
    assert "hush" not in str(raised.value)


def test_a_variable_that_chooses_the_file_takes_effect(gather, index, monkeypatch):
    files = {"r.txt": f"{index.url}/${{CHANNEL}}/leaf/leaf-${{RELEASE}}-py3-none-any.whl"}
    for channel, version in (("stable", "1.0"), ("stable", "2.0"), ("nightly", "2.0")):
        published = wheel(index.folder / channel, "leaf", version, text=f"# {channel}")
        monkeypatch.setenv("CHANNEL", channel)
        monkeypatch.setenv("RELEASE", version)
        assert gather(files)["leaf"].version == version
        assert Path("wheels", published.name).read_bytes() == published.read_bytes()


@pytest.mark.toolchain
@pytest.mark.parametrize("needed_by", ["build", "test"])
def test_uv_sources_count_in_the_build_of_one_wheel(cli, tmp_path, needed_by):
    name = f"shared-{uuid4().hex}"  # so that no earlier run has cached it
    wheel(tmp_path / "links", name)
    files = project_files(tmp_path, "app", build_requires=[name] if needed_by == "build" else [])
    for file, content in files.items():
        (tmp_path / "app" / file).write_bytes(content)
    plain = f'{files["pyproject.toml"].decode()}\n{APP}dependencies = ["{name}"]\n'
    placed = f'{plain}[tool.uv.sources]\n{name} = {{ path = "../shared" }}'
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": tmp_path / "links" / name}
    for text, code in ((placed, 2), (plain, 0), (placed, 2)):  # the last meets a warm cache
        (tmp_path / "app/pyproject.toml").write_text(text)
        more = ["--no-test"] if needed_by == "build" else []
        result = cli("wheel", "app", "--profile=manylinux_2_17", *more, cwd=tmp_path, env=env)
        assert result.returncode == code, result.stderr
        assert ("tool.uv.sources" in result.stderr) is bool(code)


@pytest.mark.toolchain
def test_a_repositorys_uv_sources_count_and_its_token_is_not_stored(cli, tmp_path):
    wheel(tmp_path / "links", "shared-lib")
    repository = tmp_path / "site" / SECRET / "app"
    built = wheel(repository.parent, "app", "1", "shared-lib")
    for file, content in project_files(tmp_path, "app", "1").items():
        if file != built.name:
            (repository / file).write_bytes(content)
    with (repository / "pyproject.toml").open("a") as pyproject:
        pyproject.write(f"\n{ELSEWHERE}")
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@example.org"]
    for command in ("init -q", "add .", "commit -qm 1", "update-server-info"):
        subprocess.run([*git, *command.split()], cwd=repository, check=True)
    links = tmp_path / "links/shared-lib"
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": links, "TOKEN": SECRET}
    with serving(tmp_path / "site") as site:
        (tmp_path / "r.txt").write_text(f"app @ git+{site.url}/${{TOKEN}}/app/.git")
        options = ("--profile=manylinux_2_17", "--no-test")
        result = cli("wheelhouse", "-r", "r.txt", *options, cwd=tmp_path, env=env)
    assert result.returncode == 2, result.stderr
    checkout = re.search(r"shared-lib: path = libs/shared, in (.*)/pyproject.toml", result.stderr)
    assert files_with_secret(Path(checkout[1])) == []
    assert SECRET not in result.stderr
