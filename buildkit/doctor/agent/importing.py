"""Really importing a package, in a child process."""

from __future__ import annotations

import importlib
import os
import traceback
from pathlib import Path
from typing import Any

from buildkit.doctor.agent.disk import Disk, is_file
from buildkit.doctor.agent.isolation import Child

_MOST_CAUSES = 5


class Import:
    """It starts at once, and runs while the rest is examined."""

    def __init__(self, module: str, seconds: float) -> None:
        self._child = Child(lambda: _attempt(module), seconds)

    def outcome(self) -> dict[str, Any]:
        """How it failed and in which file, if it did, and the libraries that it left loaded."""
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
    """The first comes first. Packages wrap the loader's words in advice of their own."""
    causes = [error]
    while len(causes) < _MOST_CAUSES and (causes[0].__cause__ or causes[0].__context__):
        causes.insert(0, causes[0].__cause__ or causes[0].__context__ or error)
    return causes


def _place(error: BaseException) -> str | None:
    """The module that would not load, or else the innermost Python file."""
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, ImportError) and ".so" in (error.path or ""):
        files.append(error.path or "")
    here = (file for file in reversed(files) if os.path.isabs(file) and is_file(Path(file)))  # noqa: PTH117
    return next((os.path.realpath(file) for file in here if "/importlib/" not in file), None)
