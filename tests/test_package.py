"""The project as users get it: its wheel, and how quickly it starts."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import buildkit
from buildkit import api
from tests.support.projects import write_cxx_project

ROOT = Path(__file__).parent.parent


@pytest.mark.toolchain
def test_the_built_package_does_the_main_job_in_a_home_with_spaces(tmp_path, context):
    subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, ROOT], check=True)
    (package,) = tmp_path.glob("buildkit_ml-*.whl")
    zipfile.ZipFile(package).extractall(tmp_path / "site")
    home = tmp_path / "mon café"
    home.mkdir()
    (home / "downloads").symlink_to(context.folder("downloads"))
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "BUILDKIT_HOME": str(home)}
    del env["BUILDKIT_QEMU"]

    def run(*arguments):
        command = [sys.executable, "-m", "buildkit", *arguments]
        return subprocess.check_output(command, env=env, cwd=tmp_path, text=True)

    assert f"{tmp_path}/site/buildkit/data/recipes/catboost/" in run("recipes", "catboost")
    project = write_cxx_project(tmp_path / "project")
    assert "test: Passed" in run("wheel", project, "--profile", "manylinux_2_17")


def test_help_imports_nothing_heavy():
    code = "import sys, buildkit.cli.app; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"pydantic", "rich", "jinja2", "unearth", "conan", "elftools", "rattler"}


def test_running_in_the_sandbox_imports_no_http_client():
    code = "import sys; from buildkit import run_in_sandbox; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "requests" not in loaded


def test_a_public_name_imports_only_what_it_needs():
    code = "import sys; from buildkit import list_profiles; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"buildkit.builder", "buildkit.bundle", "buildkit.wheelhouse"}


def test_type_checkers_see_the_same_public_names():
    assert {name: getattr(buildkit, name) for name in buildkit.__all__} == {
        name: getattr(api, name) for name in api.__all__
    }


def test_a_documented_module_needs_no_import_of_its_own():
    subprocess.run([sys.executable, "-c", "import buildkit; buildkit.explain.CAUSES"], check=True)
