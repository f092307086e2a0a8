import subprocess
import sys

import pytest

from buildkit.network import conda
from tests.support.projects import C_PROJECT, write_tree

pytestmark = pytest.mark.toolchain


def build_with_small_disk(context, project, folder):
    """Build with one page of space in `folder`, filled by an earlier wheel; then list it."""
    bwrap = [conda.program(context, "bwrap", "bubblewrap"), "--dev-bind", "/", "/"]
    script = 'cd "$1"; echo old > old.whl; shift; "$@"; code=$?; ls -A; exit $code'
    command = [sys.executable, "-m", "buildkit", "wheel", project, "--no-test"]
    command += ["--profile", "manylinux_2_17", "-o", project / "dist"]
    return subprocess.run(
        [*bwrap, "--size", "4096", "--tmpfs", folder, "sh", "-c", script, "sh", folder, *command],
        capture_output=True,
        text=True,
    )


def test_a_full_output_disk_leaves_no_partial_wheel(context, tmp_path):
    result = build_with_small_disk(context, write_tree(tmp_path, C_PROJECT), tmp_path / "dist")
    assert (result.returncode, result.stdout) == (4, "old.whl\n")
    assert "error: The disk is full" in result.stderr


def test_a_full_cache_disk_is_noticed_before_compiling(context, tmp_path):
    project = write_tree(tmp_path, C_PROJECT)
    result = build_with_small_disk(context, project, context.folder("builds"))
    assert result.returncode == 4
    assert result.stderr.startswith("error: The disk is too full")
