"""Run what may crash or hang in a child process: importing a package, or loading a library."""

from __future__ import annotations

import importlib
import json
import os
import resource
import select
import signal
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from buildkit.doctor.agent.disk import Disk, is_file

_RESULT = b"\nresult: "
_OUTPUT_KEPT = 4000
_LAST_CHANCE_SECONDS = 0.2
"""To read what a child has written while others were awaited."""

_MOST_CAUSES = 5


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
        """Wait, and return the work's result and None, or None and how the process failed."""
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
    """Return the child's output and its wait status, which is None if it ran out of time.

    The pipe may close before the child ends, or outlive it.
    """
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


class Import:
    """The import of a module in a child process, which runs while the rest is examined."""

    def __init__(self, module: str, seconds: float) -> None:
        self._child = Child(lambda: _attempt(module), seconds)

    def outcome(self) -> dict[str, Any]:
        """Return how and in which file it failed, if it did, and the libraries that it loaded."""
        result, ending = self._child.result()
        outcome = result or {"failure": ending, "place": None, "loaded": []}
        if result and result["failure"]:
            outcome["failure"] = f"{self._child.printed}\n{result['failure']}".strip()
        return {**outcome, "timed_out": self._child.timed_out}


def _attempt(module: str) -> dict[str, Any]:
    failure = place = None
    try:
        importlib.import_module(module)
    except (Exception, SystemExit) as error:
        causes = _causes(error)
        failure = "".join("".join(traceback.format_exception_only(type(e), e)) for e in causes)
        place = next(filter(None, map(_place, causes)), None)
    mapped = (line.split(None, 5)[-1] for line in Disk().text(Path("/proc/self/maps")).splitlines())
    loaded = sorted({path for path in mapped if ".so" in path and is_file(Path(path))})
    return {"failure": failure, "place": place, "loaded": loaded}


def _causes(error: BaseException) -> list[BaseException]:
    """Return the chain of errors, the original first. Packages wrap it in their own advice."""
    causes = [error]
    while len(causes) < _MOST_CAUSES and (causes[0].__cause__ or causes[0].__context__):
        causes.insert(0, causes[0].__cause__ or causes[0].__context__ or error)
    return causes


def _place(error: BaseException) -> str | None:
    """Return the module that would not load, or else the innermost Python file."""
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, ImportError) and ".so" in (error.path or ""):
        files.append(error.path or "")
    here = (file for file in reversed(files) if os.path.isabs(file) and is_file(Path(file)))  # noqa: PTH117
    return next((os.path.realpath(file) for file in here if "/importlib/" not in file), None)
