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
from typing import Any

BYSTANDER = "BUILDKIT_BYSTANDER"
"""In the environment of each process that is no part of the application."""
SCRIPT_FAILED, CHECK_FAILED = 101, 102
_GRACE_SECONDS = 5


def supervise(script: dict[str, Any], check: dict[str, Any] | None, limits: dict[str, int]) -> int:
    for name, wanted in limits.items():
        hard = resource.getrlimit(kind := getattr(resource, name))[1]
        resource.setrlimit(kind, (wanted if hard < 0 else min(wanted, hard), hard))
    service = _spawn(**script)
    running = {service: "script", **({_spawn(**check): "test command"} if check else {})}
    while running:
        child, status = os.wait()
        if (what := running.pop(child, None)) and status:
            sys.stderr.write(f"The {what} {_ending(status)}.\n")
        if what == "test command" and service in running:
            _stop(running.popitem()[0])
        if what and status:
            return SCRIPT_FAILED if child == service else CHECK_FAILED
    return 0


def _spawn(argv: list[str], folder: str, bystander: bool) -> int:
    os.chdir(folder)
    environment = {key: it for key, it in os.environ.items() if bystander or key != BYSTANDER}
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    return os.posix_spawnp(argv[0], argv, environment, setsigdef=ignored_by_python)


def _stop(child: int) -> None:
    os.kill(child, signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_SECONDS
    while not os.waitpid(child, os.WNOHANG)[0]:
        if time.monotonic() > deadline:
            os.kill(child, signal.SIGKILL)
        time.sleep(0.02)


def _ending(status: int) -> str:
    if os.WIFSIGNALED(status):
        return (
            f"was ended by signal {os.WTERMSIG(status)} ({signal.strsignal(os.WTERMSIG(status))})"
        )
    return f"ended with exit code {os.WEXITSTATUS(status)}"


if __name__ == "__main__":
    sys.exit(supervise(**json.loads(sys.argv[1])))
