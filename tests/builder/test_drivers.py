"""Drivers, and the steps around them that need no toolchain."""

import json

import pytest

from buildkit import BuildFailedError, plan_wheel
from buildkit.builder import drivers
from buildkit.builder.plan import Workspace
from buildkit.builder.runner import Runner
from buildkit.builder.verify import only_wheel
from tests.support.projects import C_PROJECT, PYPROJECT, write_tree

SETUPTOOLS = PYPROJECT.replace("scikit_build_core.build", "setuptools.build_meta").replace(
    "scikit-build-core>=0.11", "setuptools"
)
MESON = SETUPTOOLS.replace("setuptools.build_meta", "mesonpy")


def test_every_module_there_is_a_driver():
    found = drivers.all_drivers()
    names = {each.__name__.rpartition(".")[2] for each in found}
    assert names >= {"cmake", "library", "meson", "pep517", "scikit_build"}
    assert all(isinstance(each, drivers.Driver) for each in found)


@pytest.mark.parametrize(
    ("pyproject", "recipe", "as_library", "expected"),
    [
        (PYPROJECT, "", False, "scikit_build"),
        (PYPROJECT, 'cmake.targets = ["tiny"]', False, "scikit_build"),
        (SETUPTOOLS, 'cmake.targets = ["tiny"]', False, "cmake"),
        (SETUPTOOLS, 'wheel = "library"', False, "library"),
        (PYPROJECT, "[library]", True, "library"),
        (SETUPTOOLS, "", False, "pep517"),
        (SETUPTOOLS.replace("setuptools.build_meta", "unheard.of"), "", False, "pep517"),
        (MESON, "", False, "meson"),
        (MESON, 'cmake.targets = ["tiny"]', False, "cmake"),
    ],
)
def test_the_driver_follows_the_backend_and_the_recipe(
    tmp_path, pyproject, recipe, as_library, expected
):
    files = {"pyproject.toml": pyproject, "recipe.toml": f'name = "tiny"\n{recipe}'}
    plan = plan_wheel(write_tree(tmp_path, C_PROJECT | files), tree=tmp_path, as_library=as_library)
    project = plan.find_project(tmp_path, tmp_path)
    assert drivers.choose_driver(plan, project).__name__ == f"{drivers.__name__}.{expected}"


def test_two_drivers_may_not_accept_one_project(tmp_path, monkeypatch):
    plan = plan_wheel(write_tree(tmp_path, C_PROJECT))
    monkeypatch.setattr("buildkit.builder.drivers.meson.accepts", lambda plan, project: True)
    with pytest.raises(RuntimeError, match=r"Several drivers accept .*meson.*scikit_build"):
        drivers.choose_driver(plan, plan.find_project(tmp_path, tmp_path))


@pytest.mark.parametrize("quote", [str, repr, json.dumps])
def test_a_secret_stays_out_of_the_log_however_it_is_quoted(tmp_path, context, quote):
    runner = Runner(context, tmp_path / "log", {}, secrets=[secret := 'hunter\\two"three'])
    runner.run("Compiling", ["/bin/echo", quote(secret)])
    assert "****" in runner.log.read_text()
    assert "hunter" not in runner.log.read_text()


def test_the_source_is_copied_afresh_and_what_a_backend_left_is_removed(tmp_path, context):
    plan = plan_wheel(source := write_tree(tmp_path / "project", C_PROJECT))
    workspace = Workspace(
        write_tree(tmp_path / "work", {"source/lib/old.so": ""}), tmp_path / "log"
    )
    project = workspace.copy_source(context, plan, source, None)
    assert project.folder == workspace.tree
    assert list(workspace.tree.parent.iterdir()) == [workspace.tree]
    assert (workspace.tree / "tiny.c").read_text() == C_PROJECT["tiny.c"]


@pytest.mark.parametrize("names", [[], ["a.whl", "b.whl"]])
def test_a_driver_must_leave_one_wheel(tmp_path, names):
    with pytest.raises(BuildFailedError, match=f"left {len(names)} wheels"):
        only_wheel(write_tree(tmp_path, dict.fromkeys(names, "")), tmp_path / "log")


def test_ninja_counts_files_and_make_gives_a_percentage(tmp_path, context, events):
    lines = ["/bin/echo", "[3/100] Building a.o\n[ 41%] Building b.o"]
    Runner(context, tmp_path / "log", {}).run("Compiling", lines)
    assert [(each.done, each.is_percent) for each in events] == [(3, False), (41, True)]
