"""A script and the test command beside it: how to start the two, and what their end means."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from buildkit.core import process
from buildkit.core.errors import CheckFailedError, InputError
from buildkit.core.files import inside
from buildkit.enclave import supervisor_worker
from buildkit.explain.failures import known_cures
from buildkit.sandbox.command import starter
from buildkit.sandbox.environment import Sandbox
from buildkit.sandbox.test_command import DEFAULT_TIMEOUT, PROJECT

# No script would look there, so none passes by files that the image lacks.
_USERS_FILES = "/.outside"
_LINES_SHOWN = 30


@dataclass(frozen=True)
class Program:
    argv: Sequence[str]
    folder: str
    variables: Sequence[str] | None = None
    """The names of those that it keeps of the supervisor's environment. None is for all."""


def supervisor(
    python: str, script: Program, check: Program | None, limits: Mapping[str, int]
) -> list[str]:
    """The command line that runs supervisor_worker.py on `python`."""
    request = {"script": asdict(script), "check": check and asdict(check), "limits": limits}
    source = Path(supervisor_worker.__file__).read_text("utf-8")
    return [python, "-I", "-S", "-X", "utf8", "-c", source, json.dumps(request)]


def place_check(
    sandbox: Sandbox, words: Sequence[str], project: Path, root: Path
) -> tuple[Sandbox, Program]:
    """The test command on the target, which sees `project` and the user's files that it names."""
    seen_as = str(project) if sandbox.weak_loader else f"{_USERS_FILES}{project}"
    try:
        start = starter(sandbox, words[0].replace(PROJECT, str(project)), project)
    except InputError as error:
        cure = "The test command runs on the target. Write it like: python check.py"
        raise InputError(error.cause, f"{error.cure}\n{cure}") from None
    argv = [*start, *(word.replace(PROJECT, seen_as) for word in words[1:])]
    absolute = {word for word in argv if word.startswith("/")}
    in_image = {word for word in absolute if os.access(inside(root, word), os.F_OK)}
    if sandbox.weak_loader:
        argv = [str(inside(root, word)) if word in in_image else word for word in argv]
        return sandbox, Program(argv, seen_as)
    paths = {word for word in absolute - in_image if not word.startswith(_USERS_FILES)}
    in_project = {word for word in paths if Path(word).is_relative_to(project)}
    files = set(filter(os.path.isfile, paths - in_project))
    shown = sorted({str(project), *files})
    mounts = (word for path in shown for word in ("--ro-bind", path, _USERS_FILES + path))
    argv = [_USERS_FILES + word if word in in_project | files else word for word in argv]
    sandbox = replace(sandbox, bubblewrap=sandbox.bubblewrap.with_options(*mounts))
    return sandbox, Program(argv, seen_as)


def failure(
    finished: process.Completed, where: str, timeout: float | None, *cures: str
) -> CheckFailedError:
    """The error for a run that has not passed."""
    if finished.timed_out:
        cause = f"The run did not end within {timeout or DEFAULT_TIMEOUT:g} seconds"
        cures = ("Raise --timeout. A service needs a --test-command, and ends with it.", *cures)
    elif finished.returncode == supervisor_worker.CHECK_FAILED:
        cause = "The test command failed"
    elif finished.returncode == supervisor_worker.NO_SERVICE:
        cause = "The test did not reach a service"
        cures = (
            "Have --test-command wait for the service and send it a realistic load. For a script "
            "that ends by itself, leave that option out.",
            *cures,
        )
    else:
        cause = "The script failed"
    output = finished.tail(_LINES_SHOWN) or "(It printed nothing.)"
    return CheckFailedError(
        f"{cause} {where}:\n{output}", "\n".join([*known_cures(finished.output), *cures])
    )
