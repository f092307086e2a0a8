"""The project as users get it: its wheel, its public names and its manual."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from pydantic import BaseModel

import buildkit
from buildkit.cli.app import app
from buildkit.recipe.tuning import CudaTuning, Tuning
from tests.support.projects import write_cxx_project
from tests.upstream.results import with_table

ROOT = Path(__file__).parent.parent


def manual(page):
    return (ROOT / page).read_text("utf-8")


@pytest.mark.toolchain
def test_the_built_package_does_the_main_job_in_a_home_with_spaces(tmp_path, context):
    subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, ROOT], check=True)
    (package,) = tmp_path.glob("buildkit_ml-*.whl")
    zipfile.ZipFile(package).extractall(tmp_path / "site")
    home = tmp_path / "mon café"
    home.mkdir()
    (home / "downloads").symlink_to(context.folder("downloads"))
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "BUILDKIT_HOME": str(home)}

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


def test_every_public_name_is_exported_and_documented():
    for name in buildkit.__all__:
        assert getattr(buildkit, name)
        assert re.search(rf"`{name}\b", manual("docs/python.md")), name


def test_every_command_is_in_the_readme():
    for command in app.registered_commands:
        assert f"`{command.name}" in manual("README.md")


def test_the_table_of_results_is_the_one_that_the_upstream_tests_wrote():
    assert with_table(manual("docs/results.md")) == manual("docs/results.md")


def keys_of(model):
    for name, field in model.model_fields.items():
        yield name
        for inner in (field.annotation, *getattr(field.annotation, "__args__", ())):
            if isinstance(inner, type) and issubclass(inner, BaseModel):
                yield from keys_of(inner)


@pytest.mark.parametrize(
    ("model", "page"),
    [
        (buildkit.Profile, "profiles.md"),
        (buildkit.Recipe, "recipes.md"),
        (Tuning, "speed.md"),
        (CudaTuning, "speed.md"),
    ],
)
def test_every_key_is_documented(model, page):
    quoted = " ".join(re.findall(r"`([^`\n]+)`", manual(f"docs/{page}")))
    assert set(keys_of(model)) - set(re.findall(r"\w+", quoted)) == set()
