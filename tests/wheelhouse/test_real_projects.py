"""Projects locked by real uv and real Poetry give sets that pass their test on the target."""

import os
import subprocess
import sys

import pytest

from buildkit import make_wheelhouse
from tests.support.applications import commit, project, releases, uv_lock, write

pytestmark = [pytest.mark.toolchain, pytest.mark.upstream]

SETUPTOOLS = '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'
EXTENSION = '[tool.setuptools]\next-modules = [{ name = "fast", sources = ["fast.c"] }]'
SOURCE = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "fast"};
PyMODINIT_FUNC PyInit_fast(void) { return PyModuleDef_Init(&definition); }
"""


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """Writes a library with a C extension, and returns the address of another's repository."""
    monkeypatch.chdir(tmp_path)
    write(
        {
            "libs/fast/pyproject.toml": project(name="fast", more=SETUPTOOLS + EXTENSION),
            "libs/fast/fast.c": SOURCE,
            "tagged/pyproject.toml": project("six<1.17", name="tagged", more=SETUPTOOLS),
            "tagged/tagged.py": "import six",
        }
    )
    commit("tagged", "v1")
    return (tmp_path / "tagged").as_uri()


@pytest.mark.parametrize("profile", ["manylinux_2_17", "musllinux_1_2", "manylinux_2_28-aarch64"])
def test_a_uv_workspace(repository, profile):
    tables = f"""
        [tool.uv]
        override-dependencies = ["six==1.17.0"]
        workspace.members = ["apps/*"]
        sources.api.workspace = true
        sources.fast.path = "libs/fast"
        sources.tagged = {{ git = "{repository}", tag = "v1" }}
    """
    member = project("fast", "idna==3.7", name="api", more=SETUPTOOLS)
    write({"apps/api/pyproject.toml": member, "apps/api/api.py": "import fast, idna"})
    write({"pyproject.toml": project("api", "tagged", more=tables)})
    uv_lock()
    house = make_wheelhouse([], profile, requirement_files=["uv.lock"], python="3.11")
    assert releases(house) == ["api 1", "fast 1", "idna 3.7", "six 1.17.0", "tagged 1"]
    assert house.test
    write({"apps/api/api.py": "import fast  # edited"})
    again = make_wheelhouse([], profile, requirement_files=["uv.lock"], python="3.11")
    assert again.request == house.request


def test_a_poetry_project(repository, tmp_path):
    tables = f"""
        [tool.poetry]
        package-mode = false
        [tool.poetry.dependencies]
        python = "^3.11"
        idna = "~3.7"
        fast = {{ path = "libs/fast" }}
        tagged = {{ git = "{repository}", tag = "v1" }}
    """
    write({"pyproject.toml": tables})
    subprocess.run([sys.executable, "-m", "venv", "tool"], check=True)
    subprocess.run(["tool/bin/pip", "install", "--quiet", "poetry"], check=True)
    env = os.environ | {"POETRY_VIRTUALENVS_CREATE": "0", "POETRY_CACHE_DIR": str(tmp_path / "c")}
    subprocess.run(["tool/bin/poetry", "lock", "--quiet"], env=env, check=True)
    house = make_wheelhouse([], "manylinux_2_17", requirement_files=["poetry.lock"], python="3.11")
    assert releases(house) == ["fast 1", "idna 3.7", "six 1.16.0", "tagged 1"]
    assert house.test
