import os
import signal
import subprocess
import sys

import pytest

from buildkit import UnavailableError
from buildkit.core import process
from tests.support.processes import is_running, wait_until


def test_output_reaches_the_result_the_log_and_the_callback(tmp_path):
    lines = []
    script = "echo out; printf 'caf\\351\\n' >&2; exit 3"
    result = process.run(["sh", "-c", script], log=tmp_path / "log", on_line=lines.append)
    assert (result.returncode, lines) == (3, ["out", "caf\ufffd"])
    assert (tmp_path / "log").read_text().endswith(result.output)


def test_the_callers_environment_stays_out(monkeypatch):
    monkeypatch.setenv("CFLAGS", "-march=native")
    assert "CFLAGS" not in process.run(["env"]).output


def test_a_missing_program():
    with pytest.raises(UnavailableError, match="Cannot start /no/such"):
        process.run(["/no/such"])


def test_a_timeout_ends_grandchildren_too():
    for seconds in (0.2, 2, 60):  # until the shell has had the time to start it
        result = process.run(["sh", "-c", "sleep 600 & echo $!; wait"], timeout=seconds)
        if result.output:
            break
    assert result.timed_out
    wait_until(lambda: not is_running(int(result.output)))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_children_end_with_us(number):
    code = (
        "from buildkit.core.process import run\n"
        "run(['sh', '-c', 'sleep 600 & echo $!; wait'], on_line=lambda x: print(x, flush=True))"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        grandchild = int(parent.stdout.readline())
        assert is_running(grandchild)
        os.kill(parent.pid, number)
    wait_until(lambda: not is_running(grandchild))


# It holds our pipe, and tells its id once it has left the process group.
DAEMON = "setsid sh -c 'echo $$; touch left; exec sleep 600' &"


def test_a_daemon_is_not_waited_for(tmp_path):
    script = f"{DAEMON} until [ -e left ]; do :; done; sleep 600 & printf $!"
    result = process.run(["sh", "-c", script], cwd=tmp_path)
    daemon, in_the_group = map(int, result.output.split())
    os.kill(daemon, signal.SIGKILL)
    wait_until(lambda: not is_running(in_the_group))


def test_a_daemon_does_not_hold_up_an_interrupt(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "_GRACE_SECONDS", 600)

    def interrupt(line):
        raise KeyboardInterrupt(int(line))

    with pytest.raises(KeyboardInterrupt) as raised:
        process.run(["sh", "-c", f"{DAEMON} wait"], cwd=tmp_path, on_line=interrupt)
    os.kill(raised.value.args[0], signal.SIGKILL)


def test_a_program_can_still_print_while_it_cleans_up_after_our_kill(tmp_path):
    """Ninja prints as it passes SIGTERM on to its compilers. SIGPIPE would leave them running."""
    script = "trap 'echo stopping; touch cleaned; exit' TERM; touch ready; sleep 60 & wait"
    code = f"from buildkit.core import process; process.run(['sh', '-c', {script!r}])"
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) as parent:
        wait_until((tmp_path / "ready").exists)
        parent.kill()
    wait_until((tmp_path / "cleaned").exists, 30)
