"""Interrupting, resuming and overlapping real builds."""

import fcntl
import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import accumulate

import pytest

from buildkit import Context
from tests.support.processes import wait_until
from tests.support.projects import C_PROJECT, write_tree

pytestmark = pytest.mark.toolchain


@pytest.fixture
def gated():
    """A project with two steps: one that counts its runs, then one that waits for a file.

    Those files lie in the cache, since a change to one outside it would start the build afresh.
    """
    with Context().scratch() as folder:
        write_gated_project(folder)
        yield folder
        (folder / "go").touch()


def write_gated_project(folder):
    steps = f"""
        add_custom_command(OUTPUT first COMMAND sh -c "echo ran >> {folder}/runs; touch first"
                           VERBATIM)
        add_custom_target(second ALL sh ${{CMAKE_SOURCE_DIR}}/wait.sh DEPENDS first)
    """
    wait = f"""
        exec 7> {folder}/alive && flock --shared 7 && echo >> {folder}/waiting
        until [ -e {folder}/go ]; do sleep 0.1; done
    """
    cmake = C_PROJECT["CMakeLists.txt"] + steps
    write_tree(folder / "project", C_PROJECT | {"CMakeLists.txt": cmake, "wait.sh": wait})


def has_waiting_step(folder):
    """Ask the lock that such a step holds, since a build's process ids are its own."""
    with (folder / "alive").open() as alive, suppress(BlockingIOError):
        fcntl.flock(alive, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return False
    return True


def start(folder, *more, **options):
    command = ["wheel", "project", "--profile", "manylinux_2_17", "--no-test", *more]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen([sys.executable, "-m", "buildkit", *command], cwd=folder, **options)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_build_leaves_no_child_and_resumes(gated, number, code):
    with start(gated) as build:
        wait_until((gated / "waiting").exists, 600)
        assert has_waiting_step(gated)
        build.send_signal(number)
        assert "Traceback" not in build.communicate()[1]
    assert build.returncode == code
    wait_until(lambda: not has_waiting_step(gated))
    assert list((gated / "dist").iterdir()) == []

    (gated / "go").touch()
    with start(gated) as build:
        errors = build.communicate()[1]
    assert build.returncode == 0, errors
    assert (gated / "runs").read_text() == "ran\n"


def test_two_builds_at_once_take_turns(gated):
    with start(gated) as first:
        wait_until((gated / "waiting").exists, 600)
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


def test_ctrl_c_stops_the_builds_of_all_profiles(gated):
    (waiting := gated / "waiting").touch()
    with start(gated, "--profile", "manylinux_2_28", "--profile", "occlum", "-j", "2") as build:
        wait_until(lambda: len(waiting.read_text()) == 2, 600)
        build.send_signal(signal.SIGINT)
        assert "Traceback" not in build.communicate(timeout=120)[1]
    assert build.returncode == 130
    assert len(waiting.read_text()) == 2
    wait_until(lambda: not has_waiting_step(gated))


def test_profiles_are_built_side_by_side_within_the_jobs(cli, tmp_path):
    """Each compile job notes its start and its end, once both builds have begun to compile."""
    steps = """
        add_custom_target(meet sh ${CMAKE_SOURCE_DIR}/meet.sh)
        add_library(more OBJECT a.c b.c c.c)
        add_dependencies(more meet)
        target_compile_options(more PRIVATE "SHELL:-wrapper sh,${CMAKE_SOURCE_DIR}/note.sh")
        set_property(TARGET more PROPERTY C_COMPILER_LAUNCHER env BUILDKIT_UNCACHED=1)
    """
    files = {
        "CMakeLists.txt": C_PROJECT["CMakeLists.txt"] + steps,
        "meet.sh": f"""
            echo >> {tmp_path}/met
            timeout 300 sh -c 'until [ $(wc -l < {tmp_path}/met) -gt 1 ]; do sleep 0.1; done'
        """,
        "note.sh": f'echo 1 >> {tmp_path}/jobs; sleep 0.2; "$@"; echo -1 >> {tmp_path}/jobs',
    }
    project = write_tree(
        tmp_path / "project", C_PROJECT | files | dict.fromkeys(["a.c", "b.c", "c.c"], "")
    )
    profiles = ("--profile", "manylinux_2_17", "--profile", "manylinux_2_28")
    result = cli("wheel", project, *profiles, "-j", "2", "--format", "json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert max(accumulate(map(int, (tmp_path / "jobs").read_text().split()))) == 2

    wheels = json.loads(result.stdout)["wheels"]
    assert [each["plan"]["profile"] for each in wheels] == list(profiles[1::2])
    assert wheels[0]["log"] != wheels[1]["log"]
    told = result.stderr.split("Target 2 of 2")
    assert [part.count("Repairing and auditing") for part in told] == [1, 1]
