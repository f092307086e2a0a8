"""The usual ways to bind C, C++, Rust and Fortran, on three targets and with the same bytes."""

import pytest

from tests.support.backends import BINDINGS, FORTRAN
from tests.support.builds import build, evaluate
from tests.support.projects import write_tree
from tests.upstream.results import TARGETS

pytestmark = pytest.mark.upstream


@pytest.mark.parametrize("profile", TARGETS)
@pytest.mark.parametrize("name", BINDINGS)
def test_builds_and_computes(cli, tmp_path, name, profile):
    target = ("--profile", profile, "--python", "3.13")
    wheel = build(cli, write_tree(tmp_path / "p", BINDINGS[name]), *target, "-o", tmp_path)
    assert "warning: The project puts a path" not in wheel["stderr"]
    assert evaluate(cli, wheel, "tiny.total(40, 2)", *target) == "42"


def test_fortran_is_cross_compiled_for_arm_and_refused_for_musl(cli, tmp_path):
    project, arm = write_tree(tmp_path / "p", FORTRAN), ("--profile", TARGETS[2], "--python=3.13")
    assert evaluate(cli, build(cli, project, *arm, "-o", tmp_path), "tiny.total(4, 2)", *arm) == "6"
    refused = cli("wheel", project, "--profile", "musllinux_1_2", "-o", tmp_path)
    assert (refused.returncode, "gfortran" in refused.stderr) == (2, True), refused.stderr


@pytest.mark.parametrize("name", ["cython", "cython-meson", "maturin"])
def test_another_machine_makes_the_same_bytes_from_the_lock_offline(
    cli, tmp_path, other_home, name
):
    project = write_tree(tmp_path / "p", BINDINGS[name])
    options = ("--profile", "manylinux_2_28-aarch64", "--python", "3.13", "--no-test")
    here = build(cli, project, *options, cwd=tmp_path)
    assert cli("lock", project, *options, cwd=tmp_path).returncode == 0
    assert ("pyo3-ffi" if name == "maturin" else "target: numpy==") in next(
        tmp_path.rglob("buildkit.lock")
    ).read_text()
    moved = write_tree(tmp_path / "elsewhere/project", BINDINGS[name])
    options += ("--locked", "--lock-file", next(tmp_path.rglob("buildkit.lock")))
    fetched = cli("fetch", moved, *options, cwd=tmp_path, env=other_home)
    assert fetched.returncode == 0, fetched.stderr
    there = build(cli, moved, *options, "--offline", cwd=tmp_path, env=other_home)
    assert there["sha256"] == here["sha256"]
