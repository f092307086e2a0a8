"""A set from a Poetry project, or from a conda environment.yml."""

import hashlib
import json
from pathlib import Path

import pytest

from buildkit import BuildkitError, InputError
from tests.index.conftest import extra
from tests.support.applications import library, project, releases, write
from tests.support.indexes import wheel
from tests.support.web import SECRET, files_with_secret, needs_login

__all__ = ["extra"]


POETRY = """
[tool.poetry]
package-mode = false
[tool.poetry.dependencies]
python = "^3.11"
top = { version = "^1.0", extras = ["fast"] }
forked = [{ version = "<2", python = "<3.12" }, { version = "^1 || ^2", python = ">=3.12" }]
win = { version = "*", platform = "win32" }
plots = { version = "~1.0", optional = true }
shared = { path = "libs/shared", develop = true }
[tool.poetry.extras]
Plot_It = ["plots"]
[tool.poetry.group.dev.dependencies]
checker = "*"
"""
# As Poetry 2.5 computes it for that file.
CONTENT_HASH = "909b97140e09222bc8649b4f05949fddb07fba1febde8ef2c8ddae8a1a38ebb6"
# Each package's name, version, group and marker, and its other keys.
LOCKED = [
    (
        "top",
        "1.0",
        "main",
        "",
        'dependencies.speed = {version = "*", optional = true}\nextras.fast = ["speed (>=1)"]',
    ),
    ("speed", "1.0", "main", "", ""),
    ("forked", "1.0", "main", "python_version == '3.11'", ""),
    ("forked", "2.0", "main", "python_version >= '3.12'", ""),
    ("win", "1.0", "main", "sys_platform == 'win32'", ""),
    ("plots", "1.0", "main", "extra == 'plot-it'", ""),
    ("checker", "1.0", "dev", "", ""),
    ("shared", "0.1", "main", "", 'source = {type = "directory", url = "libs/shared"}'),
]


@pytest.fixture
def poetry_project(make, index):
    """Returns a function that writes its lock, in Poetry 2's format or in an older one."""
    files = {("top", "1.0"): wheel(index.folder, "top", "1.0", "speed; extra == 'fast'")}
    files |= {it[:2]: wheel(index.folder, *it[:2]) for it in LOCKED[1:-1]}
    for name in ("top", "plots", "shared"):
        wheel(index.folder, name, "9.0")
    library("libs/shared")
    write({"pyproject.toml": POETRY})

    def lock(lock_version):
        text = f'[metadata]\nlock-version = "{lock_version}"\npython-versions = "^3.11"\n'
        text += f'content-hash = "{CONTENT_HASH}"\n[metadata.files]\n'
        packages = ""
        for name, version, group, marker, more in LOCKED:
            packages += f'[[package]]\nname = "{name}"\nversion = "{version}"\n{more}\n'
            packages += 'python-versions = "*"\n'
            if lock_version == "2.1":
                packages += f'groups = ["{group}"]\n' + f'markers = "{marker}"\n' * bool(marker)
            if file := files.get((name, version)):
                digest = hashlib.sha256(file.read_bytes()).hexdigest()
                listed = f'[{{file = "{file.name}", hash = "sha256:{digest}"}}]\n'
                if lock_version != "1.1":
                    packages += f"files = {listed}"
                elif name != "forked":
                    text += f"{name} = {listed}"
        write({"poetry.lock": f"{packages}{text}"})
        wheel(index.folder, "top", "1.5")

    return lock


@pytest.mark.parametrize("lock_version", ["2.1", "2.0", "1.1", None])
def test_a_poetry_project_gives_what_the_target_needs(poetry_project, read, lock_version):
    if lock_version:
        poetry_project(lock_version)
    common = ["shared 0.1", "speed 1.0", "top 1.0"]
    assert read("poetry.lock" if lock_version else ".") == ["forked 1.0", *common]
    more = read("pyproject.toml[plot_it,dev]", python="3.12")
    assert more == ["checker 1.0", "forked 2.0", "plots 1.0", *common]
    with pytest.raises(InputError, match=r"needs Python .*, not 3\.10"):
        read(".", python="3.10")


@pytest.mark.parametrize("lock_version", ["2.1", "1.1"])
def test_a_poetry_locks_hashes_count_and_a_stale_one_is_refused(
    poetry_project, read, index, lock_version
):
    poetry_project(lock_version)
    wheel(index.folder, "speed", text="# replaced")
    with pytest.raises(BuildkitError, match=r"speed.*hashes"):
        read("poetry.lock")
    write({"pyproject.toml": POETRY.replace("^1.0", "^1.5")})
    with pytest.raises(InputError, match=r"(?s)out of date.*poetry lock"):
        read("poetry.lock")


@pytest.mark.parametrize(
    ("priority", "expected"),
    [("primary", "both 1.0"), ("supplemental", "both 2.0"), ("explicit", "both 2.0")],
)
def test_poetrys_sources(read, index, extra, monkeypatch, priority, expected):
    monkeypatch.delenv("PIP_EXTRA_INDEX_URL")
    wheel(index.folder, "own", "9.0"), wheel(index.folder, "both", "2.0")
    wheel(extra.folder, "own", "1.0"), wheel(extra.folder, "both", "1.0")
    tables = '[tool.poetry.dependencies]\nown = { source = "team" }\n[[tool.poetry.source]]\n'
    tables += f'name = "team"\nurl = "{extra.url}"\npriority = "{priority}"'
    write({"pyproject.toml": project("own", "both", more=tables)})
    assert read(".") == [expected, "own 1.0"]


def test_poetrys_tables_add_to_the_standard_ones(read, index):
    wheel(index.folder, "leaf", "1.0"), wheel(index.folder, "leaf", "2.0")
    wheel(index.folder, "checker"), wheel(index.folder, "unused")
    tables = """
        [tool.poetry]
        dependencies = { leaf = "<2", unused = "*" }
        group.lint.dependencies.checker = "*"
        group.test.include-groups = ["Lint"]
        group.dev.include-groups = ["test"]
    """
    write({"pyproject.toml": project("leaf", more=tables)})
    assert read(".[dev]") == ["checker 1.0", "leaf 1.0"]


def test_a_locked_package_comes_from_its_source(make, index, extra, private, monkeypatch):
    """One without is from the public index, which Poetry before 1.8 asked after primary ones."""
    monkeypatch.delenv("PIP_EXTRA_INDEX_URL")
    monkeypatch.setenv("POETRY_HTTP_BASIC_TEAM_USERNAME", "team")
    monkeypatch.setenv("POETRY_HTTP_BASIC_TEAM_PASSWORD", SECRET)
    extra.interfere = needs_login
    wheel(index.folder, "leaf"), wheel(index.folder, "own"), wheel(extra.folder, "own")
    source = {"name": "team", "url": extra.url}
    hashed = {"dependencies": {"leaf": "*"}, "dev-dependencies": None, "extras": None}
    digest = hashlib.sha256(json.dumps(hashed | {"source": [source]}, sort_keys=True).encode())
    tables = f"""
        [tool.poetry]
        dependencies.leaf = "*"
        source = [{{ name = "team", url = "{extra.url}" }}]
    """
    lock = f"""
        metadata = {{ python-versions = "*", content-hash = "{digest.hexdigest()}" }}
        [[package]]
        name = "leaf"
        version = "1.0"
        dependencies.own = "*"
        [[package]]
        name = "own"
        version = "1.0"
        source = {{ type = "legacy", url = "{extra.url}", reference = "team" }}
    """
    write({"pyproject.toml": tables, "poetry.lock": lock})
    for _ in ("with its pyproject.toml", "alone"):
        house = make(requirement_files=["poetry.lock"], upgrade=True)
        servers = [each.origin.address.split("/")[2].rpartition("@")[2] for each in house.packages]
        assert servers == [each.url.removeprefix("http://") for each in (index, extra)]
        assert files_with_secret(private.home) + files_with_secret(house.folder) == []
        assert not any(each.headers["Authorization"] for each in index.requests)
        Path("pyproject.toml").unlink(missing_ok=True)
        write({"poetry.lock": lock.replace("version = ", 'groups = ["main"]\nversion = ')})


ENVIRONMENT = """\ufeffname: analysis\r
channels: [conda-forge]
dependencies:
  - python=3.10
  - pip
  - conda-forge::NumPy=1.26
  - pytorch >=2, <2.2
  - python-dateutil=2.9.0=pyhd8ed1ab_0
  - scipy 1.1
  - pandas[version='<2']
  - sel(win): pillow
  - graphviz
  - team::requests
  - tqdm=1
  - pip:
      - -r file:more.txt
      - tqdm==2.0
"""


def test_an_environment_gives_its_python_and_no_namesake(make, index, events):
    offered = {
        "numpy": "1.26.4 1.27",
        "torch": "2.1 2.2",
        "python-dateutil": "2.9.0.post0 2.9.1",
        "scipy": "1.1 1.1.1",
        "pandas": "1.5 2.0",
        "tqdm": "1.0 2.0",
        **dict.fromkeys(("pytorch", "graphviz", "requests", "pillow", "pip", "leaf"), "1.0"),
    }
    for name, versions in offered.items():
        for version in versions.split():
            wheel(index.folder, name, version)
    write({"env/environment.yml": ENVIRONMENT, "env/more.txt": "leaf"})
    house = make(requirement_files=["env/environment.yml"], python=None, dry_run=True)
    assert house.python == "3.10"
    assert releases(house) == [
        *("leaf 1.0", "numpy 1.26.4", "pandas 1.5", "python-dateutil 2.9.0.post0"),
        *("scipy 1.1", "torch 2.1", "tqdm 2.0"),
    ]
    assert any(": graphviz, requests." in it.message for it in events if it.kind == "warning")


@pytest.mark.toolchain
def test_other_conda_packages_are_taken_only_if_built_from_the_index(cli, tmp_path):
    for name in ("toolz", "mamba", "no-such-conda-package"):
        wheel(tmp_path, name).rename(tmp_path / f"{name.replace('-', '_')}-1.0-py3-none-any.whl")
    write({tmp_path / "e.yml": "dependencies: [toolz, mamba, no-such-conda-package]"})
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": tmp_path}
    options = ("--profile=manylinux_2_17", "--no-test", "-o", "wheels")
    result = cli("wheelhouse", "-r", "e.yml", *options, cwd=tmp_path, env=env)
    assert result.returncode == 0, result.stderr
    assert [each.name[:6] for each in tmp_path.glob("wheels/*.whl")] == ["toolz-"]
    assert "mamba, no-such-conda-package" in " ".join(result.stderr.split())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("environment.yml", "dependencies: ["),
        ("environment.yml", "- numpy"),
        ("environment.yml", "dependencies: [[numpy]]"),
        ("environment.yml", "dependencies: [{pip: numpy}]"),
        ("environment.yml", "dependencies: [python>=3.12, numpy]"),
        ("environment.yml", "dependencies: [python=3.11, cudatoolkit]"),
        ("poetry.lock", "[[package]]"),
        ("pyproject.toml", '[tool.poetry.dependencies]\nleaf = "^^1"'),
        ("pyproject.toml", '[tool.poetry.dependencies]\nleaf = { source = "nowhere" }'),
    ],
)
def test_a_file_that_gives_no_set_is_named(read, name, text):
    Path(name).write_text(text)
    with pytest.raises(InputError, match=name):
        read(name)
