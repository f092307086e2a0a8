"""The errors that buildkit raises for expected failures, each with its exit code."""

import errno
import os
import shutil
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import ClassVar

from buildkit.core.redaction import redact

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)


class BuildkitError(Exception):
    """An expected failure. `cause` says what went wrong, and `cure` how to fix it, if known."""

    exit_code: ClassVar[int] = 1

    def __init__(self, cause: str, cure: str = "") -> None:
        self.cause = redact(cause)
        self.cure = redact(cure)
        super().__init__(self.cause, self.cure)

    def __str__(self) -> str:
        return f"{self.cause}\n{self.cure}" if self.cure else self.cause


class CheckFailedError(BuildkitError):
    """An audit found an error, or a test failed."""

    exit_code = 1


class InputError(BuildkitError):
    """Bad usage or unreadable input."""

    exit_code = 2


class UnavailableError(BuildkitError):
    """A tool is missing or a download failed."""

    exit_code = 3
    projects: Collection[str] = ()
    """If Python packages could not be resolved, the canonical names of those in the conflict."""


class NoWheelsError(UnavailableError):
    """The indexes answered, but have no set of wheels that suits the target."""


class BuildFailedError(BuildkitError):
    """A build step failed."""

    exit_code = 4


def is_full_disk(output: str) -> bool:
    """Return whether a program's output says that a disk or a quota is full."""
    return any(os.strerror(code) in output for code in _NO_SPACE)


def full_disk(where: str = "") -> BuildFailedError:
    """Return the error for a full disk. `where` is added to its first sentence."""
    return BuildFailedError(
        f"The disk is full{where}.",
        "Free some space ('buildkit cache prune'), or put BUILDKIT_HOME or -o elsewhere.",
    )


def from_os_error(error: OSError) -> BuildkitError:
    """Return the error to show for a failed file operation."""
    if isinstance(error, shutil.Error) and isinstance(failures := error.args[0], list):
        # copytree goes on after a failure, and keeps only the text of each.
        source, destination, reason = failures[0]
        if reason.startswith(tuple(f"[Errno {each}]" for each in _NO_SPACE)):
            return full_disk(f" ({destination})")
        error = OSError(f"{source} cannot be copied: {reason}")
    # A copy names its source first, but it is the destination's disk that is full.
    file = (error.errno in _NO_SPACE and error.filename2) or error.filename
    where = f" ({os.fsdecode(file)})" if isinstance(file, str | bytes | os.PathLike) else ""
    if error.errno in _NO_SPACE:
        return full_disk(where)
    return InputError(f"{error.strerror or error}{where}.", "Check the path and its permissions.")


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that names the nearest known word, or all of them when none is near."""
    choices = sorted(known)
    if nearest := get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}."
