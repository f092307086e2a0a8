"""Interrupting, resuming and overlapping real builds."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support.processes import is_running, wait_until
from tests.support.projects import C_PROJECT, write_tree

pytestmark = pytest.mark.toolchain


@pytest.fixture
def gated(tmp_path):
    """A project with two steps: one that counts its runs, then one that waits for a file."""
    steps = f"""
        add_custom_command(OUTPUT first COMMAND sh -c "echo ran >> {tmp_path}/runs; touch first"
                           VERBATIM)
        add_custom_target(second ALL sh ${{CMAKE_SOURCE_DIR}}/wait.sh DEPENDS first)
    """
    wait = f"""
        echo $$ > {tmp_path}/pid.new && mv {tmp_path}/pid.new {tmp_path}/pid
        until [ -e {tmp_path}/go ]; do sleep 0.1; done
    """
    cmake = C_PROJECT["CMakeLists.txt"] + steps
    write_tree(tmp_path / "project", C_PROJECT | {"CMakeLists.txt": cmake, "wait.sh": wait})
    yield tmp_path
    (tmp_path / "go").touch()


def start(folder, **options):
    command = ["wheel", "project", "--profile", "manylinux_2_17", "--no-test"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen([sys.executable, "-m", "buildkit", *command], cwd=folder, **options)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_build_leaves_no_child_and_resumes(gated, number, code):
    with start(gated) as build:
        wait_until((gated / "pid").exists, 600)
        build.send_signal(number)
        assert "Traceback" not in build.communicate()[1]
    assert build.returncode == code
    wait_until(lambda: not is_running(int((gated / "pid").read_text())))
    assert list((gated / "dist").iterdir()) == []

    (gated / "go").touch()
    with start(gated) as build:
        errors = build.communicate()[1]
    assert build.returncode == 0, errors
    assert (gated / "runs").read_text() == "ran\n"


def test_two_builds_at_once_take_turns(gated):
    with start(gated) as first:
        wait_until((gated / "pid").exists, 600)
        with start(gated) as second:
            assert "Waiting for another" in second.stderr.readline()
            (gated / "go").touch()
            assert first.communicate()[0].split()[0] == second.communicate()[0].split()[0]
    assert (first.returncode, second.returncode) == (0, 0)
    assert len(list((gated / "dist").glob("*.whl"))) == 1


def test_a_terminal_gets_a_bar_with_an_estimate(gated):
    ours, theirs = pty.openpty()
    env = os.environ | {"CI": "", "TERM": "xterm", "COLUMNS": "120"}
    shown = ""
    with start(gated, stderr=theirs, env=env) as build, suppress(OSError):
        os.close(theirs)
        while chunk := os.read(ours, 65536):
            shown += chunk.decode(errors="replace")
            if "/4" in shown.partition("Compiling")[2]:
                (gated / "go").touch()
    os.close(ours)
    assert build.returncode == 0, shown
    assert "━" in shown
    assert shown.rpartition("/4")[2].partition("\r")[0].count(":") == 4  # elapsed and remaining
