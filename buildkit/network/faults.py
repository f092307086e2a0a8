"""Explain a failed download, buildkit's own or another program's, from the table in faults.toml."""

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import NamedTuple

from buildkit.core.errors import BuildkitError, UnavailableError, full_disk, is_full_disk
from buildkit.network.settings import holds_certificate, read_settings

# How requests, Conan, curl, git and CMake write an HTTP status.
_STATUS = (
    r"(?:HTTP status|HTTP/[\d.]+|\berror:?|\bcode|response|connection failed:|too many) ({0})\b"
    r"|\s({0})(?: Client Error| Server Error|: [A-Z])"
)


def diagnose(what: str, output: str, extra_fix: str = "") -> BuildkitError | None:
    """Return the error for a program that failed to download `what`, if `output` shows why."""
    if is_full_disk(output):
        return full_disk()
    if not (found := _find_fault(output)):
        return None
    fault, match = found
    cause = fault.cause.format(status=next(filter(None, match.groups()), ""))
    line = output[output.rfind("\n", 0, match.start()) + 1 :].partition("\n")[0].strip()
    fixes = [fault.fix, extra_fix] if extra_fix else [fault.fix]
    if fault.name == "server-certificate":
        useless = (path for path in read_settings().authorities if not holds_certificate(path))
        fixes = [*(f"Your settings name {path}, which holds no CA." for path in useless), *fixes]
    return UnavailableError(f"Cannot download {what}: {cause}.\n{line}", "\n".join(fixes))


def is_transient(output: str) -> bool:
    """Return whether a program's output shows a fault that another attempt may not meet."""
    found = _find_fault(output)
    return bool(found and found[0].transient)


class _Fault(NamedTuple):
    """A known reason for a failed download. faults.toml explains the fields."""

    name: str
    cause: str
    fix: str
    pattern: str = ""
    status: str = ""
    transient: bool = False


def _find_fault(output: str) -> tuple[_Fault, re.Match[str]] | None:
    """Return the first known fault that the output shows, and where it does."""
    for fault in _known_faults():
        patterns = filter(None, (fault.status and _STATUS.format(fault.status), fault.pattern))
        if match := re.search("|".join(patterns), output, re.IGNORECASE):
            return fault, match
    return None


@cache
def _known_faults() -> list[_Fault]:
    tables = tomllib.loads(Path(__file__).with_name("faults.toml").read_text("utf-8"))
    return [_Fault(name, **table) for name, table in tables.items()]
