"""Does another copy of a library load in place of the one that a package brings?"""

from collections.abc import Iterator
from pathlib import PurePosixPath

from buildkit.audit.catalog import Severity
from buildkit.audit.report import Finding, listing
from buildkit.binary.demangling import demangle
from buildkit.doctor.survey import Package, Shadow, Survey
from buildkit.explain.catalog import finding

# How the winner got there, and what removes it.
_REASONS = {
    "LD_PRELOAD": ("is named in LD_PRELOAD", "take {winner} out of LD_PRELOAD"),
    "LD_LIBRARY_PATH": ("is on LD_LIBRARY_PATH", "take {folder} off LD_LIBRARY_PATH"),
    "python": ("was loaded with Python itself", "upgrade it, or name {own} in LD_PRELOAD"),
    "import": (
        "was loaded by an earlier import",
        "upgrade the package that brings it, or name {own} in LD_PRELOAD",
    ),
    "system": ("is where the loader looks", "put {own_folder} on LD_LIBRARY_PATH"),
}


def check_shadows(survey: Survey, package: Package) -> Iterator[Finding]:
    for shadow in package.shadows:
        reason, cure = _REASONS[shadow.reason]
        message = f"{reason}, and loads in place of {shadow.own}"
        # Two packages often bring the same runtime, and either copy serves both.
        severity: Severity = "warning" if shadow.reason.startswith("LD_") else "note"
        if lacking := _lacking(survey, shadow):
            message += demangle(f"; it lacks {listing(lacking)}")
            severity = "error" if package.failure else "warning"
        fix = cure.format(
            winner=shadow.winner,
            folder=PurePosixPath(shadow.winner).parent,
            own=shadow.own,
            own_folder=PurePosixPath(shadow.own).parent,
        )
        yield finding("shadowed-library", shadow.winner, message, fix, severity)


def _lacking(survey: Survey, shadow: Shadow) -> set[str]:
    """The symbols and versions that are asked of the library, and only the package's copy has."""
    own, winner = survey.elf(shadow.own), survey.elf(shadow.winner)
    if not (own and winner):
        return set()
    asked: set[str] = set()
    for user in filter(None, map(survey.elf, shadow.users)):
        asked |= user.required_imports | {need.version for need in user.version_needs}
    # glibc only warns when a library has no versions at all.
    versions = winner.versions_defined or own.versions_defined
    return asked & {*own.exports, *own.versions_defined} - {*winner.exports, *versions}
