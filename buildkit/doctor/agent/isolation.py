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


def isolated(work: Callable[[], Any], seconds: float) -> tuple[Any, str | None]:
    """The result of `work`, or else how it failed and what it printed."""
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        _work_and_exit(work, writer)
    os.close(writer)
    output, status = _collect(child, reader, time.monotonic() + seconds)
    os.close(reader)
    printed, returned, result = output.rpartition(_RESULT)
    if returned and status == 0:
        return json.loads(result.partition(b"\n")[0]), None
    said = (printed if returned else output)[-_OUTPUT_KEPT:].decode(errors="replace").strip()
    if status is None:
        said += f"\nno answer within {seconds:g} seconds"
    elif os.WIFSIGNALED(status):
        said += f"\ncrashed with {signal.Signals(os.WTERMSIG(status)).name}"
    return None, said.strip() or f"ended the process with exit code {os.WEXITSTATUS(status or 0)}"


def _work_and_exit(work: Callable[[], Any], pipe: int) -> None:
    status = 1
    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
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
