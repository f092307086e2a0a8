"""Starts a script, runs the test command beside it if there is one, and then stops the script.

It also runs inside the simulation, on any Python and with no fork.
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
"""The first is a pass, of a script that had no socket when it was stopped."""
_PATIENCE_SECONDS, _SETTLING_SECONDS, _GRACE_SECONDS = 15, 0.3, 5

_ended: dict[int, int] = {}


def supervise(script: dict[str, Any], check: dict[str, Any] | None, limits: dict[str, int]) -> int:
    for name, wanted in limits.items():
        hard = resource.getrlimit(kind := getattr(resource, name))[1]
        resource.setrlimit(kind, (wanted if hard < 0 else min(wanted, hard), hard))
    service = _spawn(**script)
    client = _spawn(**check) if check else service
    _wait(lambda: service in _ended or client in _ended)
    if _ended.get(service) == 0 and not _wait(lambda: client in _ended, _PATIENCE_SECONDS):
        return _tell(SCRIPT_FAILED, "The script has ended, and the test command still waits")
    if _ended.get(client) == 0:  # which proves nothing of a script that is still starting
        _wait(lambda: service in _ended or _has_socket(service), _PATIENCE_SECONDS)
        _wait(lambda: service in _ended, _SETTLING_SECONDS)
    if status := _ended.get(service):
        return _tell(SCRIPT_FAILED, f"The script {_ending(status)}")
    served = service in _ended or _has_socket(service)
    for number in (signal.SIGTERM, signal.SIGKILL):
        if service not in _ended:
            os.kill(service, number)
            _wait(lambda: service in _ended, _GRACE_SECONDS)
    if status := _ended[client]:
        return _tell(CHECK_FAILED, f"The test command {_ending(status)}")
    return 0 if served else NO_SERVICE


def _spawn(argv: list[str], folder: str, bystander: bool) -> int:
    os.chdir(folder)
    environment = {key: it for key, it in os.environ.items() if bystander or key != BYSTANDER}
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    return os.posix_spawnp(argv[0], argv, environment, setsigdef=ignored_by_python)


def _wait(condition: Callable[[], bool], seconds: float = float("inf")) -> bool:
    """Meanwhile it collects every process that ends, as process 1 must."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                _ended[ended[0]] = ended[1]
    return condition()


def _has_socket(process: int) -> bool:
    with suppress(OSError):
        return any(each.is_socket() for each in Path(f"/proc/{process}/fd").iterdir())
    return False


def _ending(status: int) -> str:
    if os.WIFSIGNALED(status):
        number = os.WTERMSIG(status)
        return f"was ended by signal {number} ({signal.strsignal(number)})"
    return f"ended with exit code {os.WEXITSTATUS(status)}"


def _tell(code: int, sentence: str) -> int:
    sys.stderr.write(f"{sentence}.\n")
    return code


if __name__ == "__main__":
    sys.exit(supervise(**json.loads(sys.argv[1])))
