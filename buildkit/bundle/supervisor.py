"""Start a script, run the test command beside it if there is one, and then stop the script.

This file also runs inside the simulation, on any Python and with no fork.
"""

from __future__ import annotations

import json
import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

BYSTANDER = "BUILDKIT_BYSTANDER"
"""In the environment of each process that is no part of the application."""
NO_SERVICE, SCRIPT_FAILED, CHECK_FAILED = 100, 101, 102
_PATIENCE_SECONDS, _SETTLING_SECONDS, _GRACE_SECONDS = 15, 0.3, 5
_REAL_PROC = "/.proc"  # where the simulation keeps what the LibOS's /proc lacks

_ended: dict[int, int] = {}


def supervise(script: dict[str, Any], check: dict[str, Any] | None, limits: dict[str, int]) -> int:
    """Run both programs within the rlimits `limits`, and return 0 or the code of the failure."""
    for name, wanted in limits.items():
        hard = resource.getrlimit(kind := getattr(resource, name))[1]
        resource.setrlimit(kind, (wanted if hard < 0 else min(wanted, hard), hard))
    service = _spawn(**script)
    client = _spawn(**check) if check else service
    _wait(lambda: service in _ended or client in _ended)
    if _ended.get(service) == 0 and not _wait(lambda: client in _ended, _PATIENCE_SECONDS):
        return _fail(SCRIPT_FAILED, "The script has ended, and the test command still waits")
    if _ended.get(client) == 0:  # which proves nothing of a script that is still starting
        _wait(lambda: service in _ended or _has_socket(), _PATIENCE_SECONDS)
        _wait(lambda: service in _ended, _SETTLING_SECONDS)
    if status := _ended.get(service):
        return _fail(SCRIPT_FAILED, f"The script {_describe_status(status)}")
    is_service = service in _ended or _has_socket()
    for number in (signal.SIGTERM, signal.SIGKILL):
        if service not in _ended:
            os.kill(service, number)
            _wait(lambda: service in _ended, _GRACE_SECONDS)
    if status := _ended[client]:
        return _fail(CHECK_FAILED, f"The test command {_describe_status(status)}")
    if not is_service:
        return _fail(NO_SERVICE, "The test command has ended, and the script has no socket open")
    return 0


def _spawn(
    argv: list[str], folder: str, variables: list[str] | None, environment: dict[str, str]
) -> int:
    os.chdir(folder)
    kept = os.environ if variables is None else variables
    inherited = {name: value for name, value in os.environ.items() if name in kept}
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    return os.posix_spawnp(argv[0], argv, {**inherited, **environment}, setsigdef=ignored_by_python)


def _wait(condition: Callable[[], bool], seconds: float = float("inf")) -> bool:
    """Wait until `condition` holds, and return whether it does.

    Meanwhile it reaps every process that ends, as process 1 must.
    """
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                _ended[ended[0]] = ended[1]
    return condition()


def _has_socket() -> bool:
    """Whether a process of our group has a socket, other than a pair such as asyncio makes."""
    proc = Path(_REAL_PROC if Path(_REAL_PROC).is_dir() else "/proc")
    pairs = set()
    with suppress(OSError):
        rows = (line.split() for line in (proc / "self/net/unix").read_bytes().splitlines()[1:])
        pairs = {f"socket:[{int(row[6])}]" for row in rows if len(row) == 7}  # they have no path
    for process in (each for each in proc.iterdir() if each.name.isdigit()):
        with suppress(OSError):  # it has just ended
            if _group(process) == _group(proc / "self"):
                held = {Path(os.path.realpath(each)).name for each in (process / "fd").iterdir()}
                if any(each.startswith("socket:") for each in held - pairs):
                    return True
    return False


def _group(process: Path) -> bytes:
    return (process / "stat").read_bytes().rpartition(b")")[2].split()[2]


def _describe_status(status: int) -> str:
    if os.WIFSIGNALED(status):
        number = os.WTERMSIG(status)
        return f"was ended by signal {number} ({signal.strsignal(number)})"
    return f"ended with exit code {os.WEXITSTATUS(status)}"


def _fail(code: int, sentence: str) -> int:
    sys.stderr.write(f"{sentence}.\n")
    return code


if __name__ == "__main__":
    sys.exit(supervise(**json.loads(sys.argv[1])))
