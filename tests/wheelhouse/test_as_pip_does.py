"""A set agrees with pip on patch releases, pip's newer settings, locks and build requirements."""

import hashlib
import json
import zipfile
from pathlib import Path
from uuid import uuid4

import pytest

from buildkit import BuildkitError, InputError, make_wheelhouse
from tests.support.applications import library, project, releases, write
from tests.support.indexes import wheel
from tests.support.web import Answer


@pytest.fixture
def client(index):
    early, late = "early; python_full_version < '3.11.3'", "late; python_full_version >= '3.11.5'"
    wheel(index.folder, "client", "1.0", early, late)
    wheel(index.folder, "early"), wheel(index.folder, "late")


@pytest.mark.parametrize(
    ("python", "probed", "expected"),
    [
        ("3.11.2", None, "client early"),
        ("3.11.9", "3.11.2", "client late"),
        ("3.11", None, "client early late"),
        ("3.11", "3.11.4", "client"),
        (None, "3.11.2", "client early"),
        ("3.11", "3.12.4", "client early late"),
    ],
)
def test_a_given_or_probed_patch_release_is_kept(client, make, python, probed, expected):
    version = f'python.version = "{probed}"' if probed else ""
    write({"node.toml": f'format = 1\nextends = "manylinux_2_17"\n{version}'})
    house = make("client", python=python, profile="node.toml", dry_run=True)
    assert " ".join(each.name for each in house.packages) == expected


def test_a_record_keeps_the_patch_release(client, make):
    make("client", python="3.11.2")
    assert releases(make("client", python=None, locked=True)) == ["client 1.0", "early 1.0"]
    with pytest.raises(InputError, match=r"3.11.9"):
        make("client", python="3.11.9", locked=True)


def test_a_project_narrows_the_patch_releases(client, make):
    write({"pyproject.toml": project("client").replace(">=3.11", "==3.11.2")})
    for python in ("3.11", "3.11.2"):
        house = make(requirement_files=["."], python=python, dry_run=True)
        assert releases(house) == ["client 1.0", "early 1.0"]
    with pytest.raises(InputError, match=r"==3.11.2, not 3.11.9"):
        make(requirement_files=["."], python="3.11.9")
    with pytest.raises(InputError, match="empty"):
        make(text="client; python_full_version == '3.11.2'", python="3.11.9")


def pylock(*packages):
    """Write a pylock.toml of wheels, each with its marker."""
    text = 'lock-version = "1.0"\ncreated-by = "a test"\n'
    for path, marker in packages:
        name, version = path.name.split("-")[:2]
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        text += f'[[packages]]\nname = "{name}"\nversion = "{version}"\nmarker = "{marker}"\n'
        text += f'wheels = [{{ path = "{path}", hashes.sha256 = "{digest}" }}]\n'
    write({"pylock.toml": text})


def test_a_pylock_is_not_resolved_again_and_its_forks_need_a_patch_release(make, tmp_path):
    pylock(
        (wheel(tmp_path, "old", "1.0", "base<2", "excluded"), "os_name == 'posix'"),
        (wheel(tmp_path, "base", "2.0"), "python_full_version < '3.11.3'"),
        (wheel(tmp_path, "base", "3.0"), "python_full_version >= '3.11.3'"),
    )
    house = make(requirement_files=["pylock.toml"], python="3.11.2")
    assert releases(house) == ["base 2.0", "old 1.0"]
    with pytest.raises(InputError, match=r"(?s)base==2.0.*base==3.0.*--python 3\.11\."):
        make(requirement_files=["pylock.toml"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-e ./lib ; sys_platform == 'linux'\n-e ./lib ; os_name == \"nt\"", ["lib 0.1"]),
        ("--all-releases base\nbase", ["base 2.0rc1"]),
        ("--all-releases :all:\n--only-final Base\nbase", ["base 1.0"]),
        ("--only-final base\n--all-releases base\nbase", ["base 2.0rc1"]),
        ("--no-require-hashes\nbase\nleaf==1.0 --hash=sha256:DIGEST", ["base 1.0", "leaf 1.0"]),
    ],
)
def test_lines_that_pip_takes(make, index, text, expected):
    wheel(index.folder, "base", "1.0"), wheel(index.folder, "base", "2.0rc1")
    digest = hashlib.sha256(wheel(index.folder, "leaf").read_bytes()).hexdigest()
    library("lib")
    assert releases(make(text=text.replace("DIGEST", digest), dry_run=True)) == expected


@pytest.mark.parametrize(
    ("of_pip", "of_uv", "expected"),
    [
        ("2020-06-01T00:00:00Z", "", "1.0"),
        ("P36500D", 'exclude-newer = "2021-01-02"', "2.0"),
        ("", 'exclude-newer = "2 weeks"', "2.0"),
        ("", 'exclude-newer = "2020-06-01"\nexclude-newer-package = { Base = false }', "3.0"),
    ],
)
def test_fresh_releases_are_held_back(make, index, monkeypatch, of_pip, of_uv, expected):
    years = {
        wheel(index.folder, "base", f"{n}.0").name: y for n, y in ((1, 2020), (2, 2021), (3, 2999))
    }
    files = [
        {"filename": name, "url": name, "hashes": {}, "upload-time": f"{year}-01-02T12:00:00Z"}
        for name, year in years.items()
    ]
    page = json.dumps({"meta": {"api-version": "1.1"}, "files": files}).encode()
    answer = Answer(200, page, {"Content-Type": "application/vnd.pypi.simple.v1+json"})
    index.interfere = lambda request: answer if request.path == "/base/" else None
    monkeypatch.setenv("PIP_UPLOADED_PRIOR_TO", of_pip)
    write({"pyproject.toml": project("base", more=f"[tool.uv]\n{of_uv}")})
    assert releases(make(requirement_files=["."], dry_run=True)) == [f"base {expected}"]


@pytest.mark.parametrize(
    "text", ["leaf; os_name ~= 'x'", "leaf; 'a' in extras", "leaf @ git+http://[::1/leaf"]
)
def test_a_requirement_that_only_looks_valid_is_named(make, index, text):
    wheel(index.folder, "top", "1.0", text)
    for requirements in (text, "top"):
        with pytest.raises(BuildkitError, match="leaf"):
            make(text=requirements, dry_run=True)


@pytest.mark.parametrize(
    "keys",
    [
        'marker = "os_name ~= \'x\'"\ndirectory.path = "."',
        'vcs = { type = "git", url = "not one", commit-id = "1" }',
    ],
)
def test_a_pylock_that_only_looks_valid_is_named(read, keys):
    start = 'lock-version = "1.0"\ncreated-by = "a test"\n[[packages]]\nname = "leaf"\n'
    write({"pylock.toml": start + keys})
    with pytest.raises(InputError, match=r"pylock\.toml|os_name"):
        read("pylock.toml")


def test_a_malformed_cut_off_is_named(make, index, monkeypatch):
    wheel(index.folder, "base")
    monkeypatch.setenv("PIP_UPLOADED_PRIOR_TO", "last week")
    with pytest.raises(BuildkitError, match="'last week', which is not a time"):
        make("base")


# It notes the releases of its build environment in the wheel, as a compiled-in ABI would.
STAMPING = """
import importlib.metadata, os, zipfile
def build_wheel(folder, *more, **options):
    (name,) = [each for each in os.listdir() if each.endswith(".whl")]
    found = sorted((it.name, it.version) for it in importlib.metadata.distributions())
    stamp = " ".join(name.partition("0")[0] + version for name, version in found)
    with zipfile.ZipFile(name) as old, zipfile.ZipFile(os.path.join(folder, name), "w") as new:
        for member in old.namelist():
            new.writestr(member, old.read(member))
        new.writestr("stamp.txt", stamp)
    return name
"""


@pytest.mark.toolchain
def test_a_build_gets_the_sets_releases_and_the_build_constraints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stems = ("core", "deep", "newer", "only", "tool")
    core, deep, newer, only, tool = names = [f"{each}0{uuid4().hex}" for each in stems]
    Path("links").mkdir()
    for name in names:
        for version in "12":
            path = wheel(tmp_path, name, version, *[deep] * (name == tool))
            path.rename(Path("links", path.name))
    addon = library("addon", core, deep, newer, build_requires=[core, f"{newer}>=2", only, tool])
    wheel(tmp_path, "addon", "0.1", core, deep, newer)  # the one that its backend hands out
    write({addon / "backend.py": STAMPING, "limits.txt": f"{tool}<2"})
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "links"))
    monkeypatch.setenv("PIP_BUILD_CONSTRAINT", str(tmp_path / "limits.txt"))

    def built_with(release):
        pins = [f"{core}=={release}", *(f"{each}==1" for each in (deep, newer, only))]
        house = make_wheelhouse(["./addon", *pins], "manylinux_2_17", python="3.11", test=False)
        return zipfile.ZipFile(house.wheels[0]).read("stamp.txt").decode()

    # `newer` is ruled out by the build requirement, and `only` is not needed to run addon.
    assert built_with(1) == "core1 deep1 newer2 only2 tool1"
    assert built_with(2) == "core2 deep1 newer2 only2 tool1"


@pytest.mark.toolchain
def test_a_build_requirement_comes_from_its_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tool = f"tool0{uuid4().hex}"
    stranger = wheel(tmp_path / "links", tool, "9")
    library(f"libs/{tool}")
    table = f'[tool.uv.sources]\n{tool} = {{ path = "../libs/{tool}" }}'
    write({library("addon", build_requires=[tool], more=table) / "backend.py": STAMPING})
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(stranger.parent))
    (built,) = make_wheelhouse(["./addon"], "manylinux_2_17", python="3.11", test=False).wheels
    assert zipfile.ZipFile(built).read("stamp.txt") == b"tool0.1"
