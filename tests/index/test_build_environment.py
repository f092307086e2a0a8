import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from buildkit import BuildFailedError, Context, InputError
from buildkit.builder.env.python import get_venv, with_target_sysconfig
from buildkit.core.files import file_digest
from buildkit.target.load import load_profile
from buildkit.toolchain.python import TargetPython, get_python
from tests.support.indexes import project_files, sdist, wheel

VERSION = "{}.{}".format(*sys.version_info)


def python_in(context, base=Path(sys.base_prefix), version=VERSION):
    """As if it had been fetched into that cache."""
    prefix = context.folder("toolchains") / "python-0123456789ab"
    if not prefix.exists():
        prefix.symlink_to(base)
    return TargetPython(version, prefix)


def output(*argv):
    return subprocess.check_output(argv, env={"PATH": os.defpath}, text=True).strip()


def test_sdists_addresses_and_repositories(index, private, tmp_path):
    wheel(index.folder, "helper")
    source = sdist(index.folder, "plain", build_requires=["helper"])
    direct = sdist(index.folder / "elsewhere", "direct")
    for name, content in project_files(tmp_path, "cloned").items():
        (tmp_path / "cloned" / name).write_bytes(content)
    git = ["git", "-C", tmp_path / "cloned", "-c", "user.name=t", "-c", "user.email=t@example.org"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "all"]):
        subprocess.run([*git, *command], check=True)
    wanted = [
        "plain",
        f"direct @ {index.url}/elsewhere/direct/{direct.name}",
        f"cloned @ git+file://{tmp_path}/cloned",
    ]
    environment = get_venv(private, python_in(private), wanted)
    assert list(environment.site_packages.glob("__pycache__/plain.*.pyc"))
    output(environment.python, "-c", "import plain, direct, cloned")
    digests = {each.name: each.digest for each in private.ledger.used}
    assert digests == {"plain": file_digest(source), "direct": file_digest(direct), "cloned": ""}


@pytest.mark.parametrize(("oldest", "expected"), [("2.0rc1", "2.0"), ("3.0a1", "3.0b1")])
def test_a_pre_release_as_a_lower_limit_still_prefers_a_final_one(index, private, oldest, expected):
    wheel(index.folder, "numpy", "2.0"), wheel(index.folder, "numpy", "3.0b1")
    get_venv(private, python_in(private), [f"numpy>={oldest}"])
    assert [each.version for each in private.ledger.used] == [expected]


def test_requirements_that_cannot_be_met(index, private):
    with pytest.raises(InputError, match="'--user' is not a requirement"):
        get_venv(private, python_in(private), ["--user"])
    folder = index.folder / "broken"
    folder.mkdir()
    (folder / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "absent"'
    )
    with pytest.raises(BuildFailedError, match="absent"):
        get_venv(private, python_in(private), [f"broken @ {folder.as_uri()}"])


def test_the_callers_python_settings_change_nothing(index, private, monkeypatch, tmp_path):
    shutil.unpack_archive(wheel(index.folder, "a"), tmp_path / "modules", "zip")
    for name in ("PYTHONPATH", "PIP_TARGET", "PIP_PREFIX", "VIRTUAL_ENV"):
        monkeypatch.setenv(name, str(tmp_path / "modules"))
    monkeypatch.setenv("PIP_NO_DEPS", "1")
    wheel(index.folder, "top", "1", "a")
    environment = get_venv(private, python_in(private), ["top"])
    assert (environment.site_packages / "a.py").is_file()
    assert {each.name for each in private.ledger.used} == {"a", "top"}


@pytest.fixture(
    params=[None, *(pytest.param(each, marks=pytest.mark.toolchain) for each in ("3.9", "3.14"))]
)
def base(request):
    if request.param is None:
        return Path(sys.base_prefix), VERSION
    return get_python(Context(), request.param).prefix, request.param


def test_a_cache_that_is_restored_at_another_path(base, index, private, tmp_path):
    wheel(index.folder, "tool", "7", script=True)
    python = python_in(private, *base)
    get_venv(private, python, ["tool"])
    moved = Context(private.home.rename(tmp_path / "moved"), offline=True)
    environment = get_venv(moved, python_in(moved, *base), ["tool"])
    assert output(environment.prefix / "bin/tool") == "7"
    prefixes = output(environment.python, "-c", "import sys; print(sys.prefix, sys.base_prefix)")
    assert [Path(each).resolve() for each in prefixes.split()] == [
        environment.prefix,
        base[0].resolve(),
    ]


@pytest.mark.toolchain
def test_a_cross_environment_finds_the_headers_after_a_move(tmp_path, monkeypatch):
    def posing(context, python):
        monkeypatch.setattr("buildkit.builder.env.python.get_target_python", lambda *_: python)
        return with_target_sysconfig(
            context, get_venv(context, python, []), load_profile("musllinux_1_2")
        )

    fetched = get_python(Context(), "3.11")
    python = python_in(before := Context(tmp_path / "before"), fetched.prefix, "3.11")
    posing(before, python)
    python = python_in(after := Context(before.home.rename(tmp_path / "after")), version="3.11")
    code = "import sysconfig as s; print(s.get_path('include'), s.get_config_var('INCLUDEPY'))"
    found = output(posing(after, python).python, "-c", code).split()
    assert found == [str(python.prefix / "include/python3.11")] * 2


def test_prefer_binary_builds_only_what_it_must(index, private, monkeypatch):
    for name in ("old", "new"):
        wheel(index.folder, name, "1")
        sdist(index.folder, name, "2")
    monkeypatch.setenv("PIP_PREFER_BINARY", "1")
    get_venv(private, python_in(private), ["old", "new>1"])
    assert {each.name: each.version for each in private.ledger.used} == {"old": "1", "new": "2"}


@pytest.mark.parametrize(("no", "only"), [(":all:", "x,A"), ("b", ":all:")])
def test_a_named_project_wins_over_all(index, private, monkeypatch, no, only):
    files = [sdist(index.folder, "b"), wheel(index.folder, "a")]
    wheel(index.folder, "b", text="# another")
    monkeypatch.setenv("PIP_NO_BINARY", no)
    monkeypatch.setenv("PIP_ONLY_BINARY", only)
    get_venv(private, python_in(private), ["a", "b"])
    assert {each.digest for each in private.ledger.used} == set(map(file_digest, files))
