"""Doing what may crash or hang in a child process."""

from __future__ import annotations

import json
import os
import resource
import select
import signal
import time
import traceback
from collections.abc import Callable
from typing import Any

_RESULT = b"\nresult: "
_OUTPUT_KEPT = 4000
_LAST_CHANCE_SECONDS = 0.2
"""To read what a child has written while others were awaited."""


class Child:
    """A process that starts on `work` at once."""

    def __init__(self, work: Callable[[], Any], seconds: float) -> None:
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self._reader, writer = os.pipe()
        self._process = os.fork()
        if self._process == 0:
            _work_and_exit(work, writer)
        os.close(writer)
        self.printed = ""
        self.timed_out = False

    def result(self) -> tuple[Any, str | None]:
        """Waits for the result of its work, or else gives how it failed and what it printed."""
        deadline = max(self._deadline, time.monotonic() + _LAST_CHANCE_SECONDS)
        output, status = _collect(self._process, self._reader, deadline)
        os.close(self._reader)
        printed, returned, result = output.rpartition(_RESULT)
        said = (printed if returned else output)[-_OUTPUT_KEPT:].decode(errors="replace").strip()
        self.printed, self.timed_out = said, status is None
        if returned and status == 0:
            return json.loads(result.partition(b"\n")[0]), None
        if status is None:
            said += f"\nno answer within {self._seconds:g} seconds"
        elif os.WIFSIGNALED(status):
            said += f"\ncrashed with {signal.Signals(os.WTERMSIG(status)).name}"
        code = os.WEXITSTATUS(status or 0)
        return None, said.strip() or f"ended the process with exit code {code}"


def isolated(work: Callable[[], Any], seconds: float) -> tuple[Any, str | None]:
    return Child(work, seconds).result()


def _work_and_exit(work: Callable[[], Any], pipe: int) -> None:
    status = 1
    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(pipe, 1)
        os.dup2(pipe, 2)
        os.write(pipe, _RESULT + json.dumps(work()).encode() + b"\n")
        status = 0
    except BaseException as error:
        os.write(pipe, "".join(traceback.format_exception_only(type(error), error)).encode())
    finally:
        os._exit(status)


def _collect(child: int, pipe: int, deadline: float) -> tuple[bytes, int | None]:
    """The output and the wait status. The pipe may close before the child ends, or outlive it."""
    output, status, watched = b"", None, [pipe]
    while time.monotonic() < deadline:
        if select.select(watched, [], [], 0.05 if watched and status is None else 0.002)[0]:
            chunk = os.read(pipe, 1 << 16)
            output, watched = (output + chunk)[-(1 << 20) :], watched if chunk else []
        elif status is not None:
            break
        if status is None:
            ended, code = os.waitpid(child, os.WNOHANG)
            status = code if ended else None
    if status is None:
        os.kill(child, signal.SIGKILL)  # not awaited: it may be stuck in a dead network mount
    return output, status
