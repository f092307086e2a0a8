"""What the test will lack is said before anything is compiled."""

from types import SimpleNamespace
from uuid import uuid4

import pytest

from buildkit import UnavailableError, build_wheel, lock_inputs, plan_wheel
from buildkit.toolchain import python
from tests.support import wheels
from tests.support.confinement import confined_cli
from tests.support.projects import C_PROJECT, PYPROJECT, write_tree

pytestmark = pytest.mark.toolchain

DYNAMIC = {
    "pyproject.toml": PYPROJECT
    + """    dynamic = ["dependencies"]

    [tool.scikit-build]
    experimental = true
    metadata.dependencies = { provider = "needs", provider-path = "." }
    """,
    "needs.py": "def dynamic_metadata(*arguments):\n    return ['six==0.0.1']",
}


def needing(requirement):
    return {"pyproject.toml": f'{PYPROJECT}    dependencies = ["{requirement}"]'}


def pure_wheel(folder, name, requires=()):
    tree = SimpleNamespace(root=write_tree(folder / name, {f"{name}.py": ""}))
    return wheels.wheel(tree, "any", project=name, requires=requires)


@pytest.mark.parametrize("files", [needing("six==0.0.1"), DYNAMIC], ids=["stated", "dynamic"])
def test_a_dependency_that_cannot_be_had(tmp_path, context, events, files):
    project = write_tree(tmp_path, C_PROJECT | files)
    with pytest.raises(UnavailableError, match=r"(?s)six==0\.0\.1.*--no-test"):
        build_wheel(project, "manylinux_2_17", python="3.11", output=tmp_path, context=context)
    assert not any(event.message.startswith("Compiling") for event in events)


def test_a_sandbox_that_is_required_and_forbidden(tmp_path):
    write_tree(tmp_path, C_PROJECT)
    result = confined_cli("wheel", ".", "--require-sandbox", cwd=tmp_path)
    assert (result.returncode, "Compiling" in result.stderr) == (3, False)


def test_a_package_for_the_test_may_require_the_project(tmp_path):
    plugin = pure_wheel(tmp_path, "plugin", requires=["tiny==1.0"])
    project = write_tree(tmp_path / "project", C_PROJECT)
    built = build_wheel(project, "manylinux_2_17", requirements=[str(plugin)], output=tmp_path)
    assert built.test.passed


@pytest.mark.parametrize("version", ['version = "1.0"', 'dynamic = ["version"]'])
def test_so_may_a_dependency(tmp_path, monkeypatch, version):
    plugin = pure_wheel(tmp_path / "index", name := f"plugin{uuid4().hex}", requires=["tiny"])
    monkeypatch.setenv("PIP_FIND_LINKS", str(plugin.parent))
    monkeypatch.setenv("PIP_CONSTRAINT", str(write_tree(tmp_path, {"c": "tiny==1.0"}) / "c"))
    pyproject = needing(name)["pyproject.toml"].replace('version = "1.0"', version)
    if "dynamic" in version:
        pyproject += """
    [tool.scikit-build.metadata.version]
    provider = "scikit_build_core.metadata.regex"
    input = "version.py"
    """
    files = {"pyproject.toml": pyproject, "version.py": '__version__ = "1.0"'}
    project = write_tree(tmp_path / "project", C_PROJECT | files)
    assert build_wheel(project, "manylinux_2_17", output=tmp_path).test.passed


def test_a_default_python_gives_way_to_one_that_has_wheels(tmp_path, context, events, monkeypatch):
    monkeypatch.setattr(python, "sys", SimpleNamespace(version_info=(3, 12)))
    wheel = pure_wheel(tmp_path / "index", name := f"old{uuid4().hex}")
    wheel.rename(str(wheel).replace("-py3-", "-cp311-"))
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheel.parent))
    project, lock = write_tree(tmp_path / "p", C_PROJECT | needing(name)), tmp_path / "a.lock"

    lock_inputs([plan_wheel(project, "manylinux_2_17")], lock)
    assert plan_wheel(project, "manylinux_2_17", lock=lock).python == "3.11"
    built = build_wheel(project, "manylinux_2_17", output=tmp_path, context=context)
    assert (built.plan.python, built.test.python) == ("3.11", "3.11")
    assert any("so Python 3.11 is tried" in event.message for event in events)
    with pytest.raises(UnavailableError, match=r"for Python 3\.12"):
        build_wheel(project, "manylinux_2_17", python="3.12", output=tmp_path)
