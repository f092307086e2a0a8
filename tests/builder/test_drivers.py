"""Drivers, and the steps around them that need no toolchain."""

import pytest

from buildkit import BuildFailedError, InputError, plan_wheel
from buildkit.builder import drivers
from buildkit.builder.checks import only_wheel
from buildkit.builder.plan import Workspace
from tests.support.builds import OLD_GLIBC, build
from tests.support.projects import C_PROJECT, PYPROJECT, write_tree
from tests.support.releases import copy_buildkit

SETUPTOOLS = PYPROJECT.replace("scikit_build_core.build", "setuptools.build_meta").replace(
    "scikit-build-core>=0.11", "setuptools"
)
NEW_DRIVER = """
    from buildkit.builder.backend import backend_of
    from buildkit.builder.drivers import Compiled

    def accepts(plan, project):
        return project.backend.startswith("setuptools") and not plan.recipe.cmake.targets

    def build(job, output):
        python = job.environment.venv.python
        with backend_of(job.project.folder, python, job.runner, "Compiling") as backend:
            backend.build("wheel", output)
        return Compiled()
"""


def test_every_module_there_is_a_driver():
    found = drivers.all_drivers()
    assert len(found) >= 3
    assert all(isinstance(each, drivers.Driver) for each in found)


@pytest.mark.parametrize(
    ("pyproject", "recipe", "as_library", "expected"),
    [
        (PYPROJECT, "", False, "scikit_build"),
        (PYPROJECT, 'cmake.targets = ["tiny"]', False, "scikit_build"),
        (SETUPTOOLS, 'cmake.targets = ["tiny"]', False, "cmake"),
        (SETUPTOOLS, 'wheel = "library"', False, "library"),
        (PYPROJECT, "[library]", True, "library"),
    ],
)
def test_exactly_one_accepts_a_project(tmp_path, pyproject, recipe, as_library, expected):
    files = {"pyproject.toml": pyproject, "recipe.toml": f'name = "tiny"\n{recipe}'}
    plan = plan_wheel(write_tree(tmp_path, C_PROJECT | files), tree=tmp_path, as_library=as_library)
    project = plan.find_project(tmp_path, tmp_path)
    accepting = [each.__name__ for each in drivers.all_drivers() if each.accepts(plan, project)]
    assert accepting == [f"{drivers.__name__}.{expected}"]


def test_a_project_that_none_accepts_is_refused_while_planning(tmp_path):
    with pytest.raises(InputError, match=r"built by setuptools\.build_meta"):
        plan_wheel(write_tree(tmp_path, {"pyproject.toml": SETUPTOOLS}))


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


@pytest.mark.toolchain
def test_a_new_backend_takes_one_file(cli, tmp_path):
    env = copy_buildkit(tmp_path / "copy")
    write_tree(tmp_path / "copy", {"buildkit/builder/drivers/plain.py": NEW_DRIVER})
    setup = "from setuptools import *\nsetup(ext_modules=[Extension('tiny', ['tiny.c'])])"
    module = """
        #include <Python.h>
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tiny"};
        PyMODINIT_FUNC PyInit_tiny(void) { return PyModuleDef_Init(&definition); }
    """
    files = {"pyproject.toml": SETUPTOOLS, "setup.py": setup, "tiny.c": module}
    wheel = build(cli, write_tree(tmp_path / "project", files), *OLD_GLIBC, env=env, cwd=tmp_path)
    assert "import tiny" in wheel["test"]["output"]
