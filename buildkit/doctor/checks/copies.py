"""Check that the right copy of each native library loads, and report stale or shadowing ones."""

import re
import shlex
from base64 import b64decode
from collections.abc import Iterator
from functools import partial
from pathlib import PurePosixPath

from buildkit.audit.findings import Finding, Severity, finding, listing
from buildkit.binary.ctypes_calls import PythonFacts, may_load_libraries, read_python_facts
from buildkit.binary.symbols import demangle
from buildkit.doctor.checklist import Library
from buildkit.doctor.checks.installs import reinstall_command, uninstall_command, version_matches
from buildkit.doctor.survey import Copy, InstalledPackage, Shadow, Survey

_FUNCTIONS_SHOWN = 100

# How the winner got there, and what removes it.
_REASONS = {
    "LD_PRELOAD": ("is named in LD_PRELOAD", "take {winner} out of LD_PRELOAD"),
    "LD_LIBRARY_PATH": ("is on LD_LIBRARY_PATH", "take {winner.parent} off LD_LIBRARY_PATH"),
    "python": ("was loaded with Python itself", "upgrade it, or name {own} in LD_PRELOAD"),
    "import": (
        "was loaded by an earlier import",
        "upgrade the package that brings it, or name {own} in LD_PRELOAD",
    ),
    "system": ("is where the loader looks", "put {own.parent} on LD_LIBRARY_PATH"),
}


def check_copies(survey: Survey, package: InstalledPackage, library: Library) -> Iterator[Finding]:
    """Check every copy of the library that the package loads with ctypes."""
    chosen = package.chosen
    if package.folder and not chosen:
        message = f"has no {library.file} in any folder where it looks"
        yield finding("missing-library", package.folder, message, _restore(survey, package))
    is_exact = library.checks_patch is not None and version_matches(
        package.version, library.checks_patch
    )
    if is_exact and chosen and _is_own(chosen, package) and _is_other_release(chosen, package):
        message = f"{_describe(chosen, package)} loads it, and refuses any version but its own"
        yield finding(
            "stale-library", chosen.path, message, _fix_for_loaded(survey, package, chosen)
        )
    # Parsing the package takes longer than all the other checks, so skip it where it is needless.
    suspects = [c for c in package.copies if not (_is_own(c, package) and c.reported_version)]
    handles = python_facts(package).handles if suspects else []
    calls = max((set(handle.required_calls) for handle in handles), key=len, default=set())
    for copy in suspects:
        elf = survey.elf(copy.path)
        yield from _check_copy(survey, package, copy, calls - elf.exports if elf else set())
    yield from _passed_over(package)
    for path in survey.replaced:
        if PurePosixPath(path).name.startswith(library.file):
            message = "was replaced or deleted after the running process had loaded it"
            yield finding("stale-library", path, message, "restart that process", "warning")


def python_facts(package: InstalledPackage) -> PythonFacts:
    """Return the ctypes calls in the package's Python files."""
    sources = {name: b64decode(text) for name, text in package.sources.items()}
    loaders = [name for name, source in sources.items() if may_load_libraries(source)]
    return read_python_facts({name: partial(iter, [s]) for name, s in sources.items()}, loaders)


def _check_copy(
    survey: Survey, package: InstalledPackage, copy: Copy, lacking: set[str]
) -> Iterator[Finding]:
    is_own, is_other_release = _is_own(copy, package), _is_other_release(copy, package)
    described = _describe(copy, package)
    if not copy.chosen:
        # A library that has an owner, but no Python package, was installed on purpose.
        matters = package.is_installed or not copy.owner
        if matters and not is_own and (is_other_release or lacking or not copy.owner):
            yield _unused_copy(survey, package, copy)
    elif is_own:
        if lacking:  # as likely a build without some feature as a stale one
            message = f"{described} loads it{_lacks(lacking)}"
            yield finding("ctypes-symbol", copy.path, message, None, "warning")
    elif is_other_release or lacking:
        message = f"{described} loads it{_lacks(lacking)}"
        yield finding("stale-library", copy.path, message, _fix_for_loaded(survey, package, copy))
    elif any(_is_own(other, package) for other in package.copies):
        message = f"{described} loads it in place of its own"
        fix = _fix_for_loaded(survey, package, copy)
        yield finding("stale-library", copy.path, message, fix, "warning")


def _release(version: str | None) -> list[str]:
    return re.findall(r"\d+", version or "")[:3]


def _is_own(copy: Copy, package: InstalledPackage) -> bool:
    """Return whether it is intact and of the package's release. It may report another patch."""
    if not (copy.owner and copy.intact and package.version):
        return False
    release = _release(package.version)
    return _release(copy.owner.version) == release and _release(copy.version)[:2] == release[:2]


def _is_other_release(copy: Copy, package: InstalledPackage) -> bool:
    versions = _release(copy.version), _release(package.version)
    return all(versions) and versions[0] != versions[1]


def _describe(copy: Copy, package: InstalledPackage) -> str:
    version = f"version {copy.version}" if copy.version else "of unknown version"
    user = f"{package.name} {package.version or ''}".rstrip()
    return f"is {version}, {copy.ownership}; {user}"


def _lacks(functions: set[str]) -> str:
    if not functions:
        return ""
    return f", and calls what it lacks: {listing(functions, _FUNCTIONS_SHOWN)}"


def _unused_copy(survey: Survey, package: InstalledPackage, copy: Copy) -> Finding:
    if not package.is_installed:
        outlook = "is not installed, but may pick it up once it is"
    elif copy.searched:
        outlook = "would take it if the copy before it went"
    else:
        outlook = f"does not load it, but it lies in {copy.place}, where other programs may"
    message = f"{_describe(copy, package)} {outlook}"
    return finding("stale-library", copy.path, message, _remove(survey, package, copy), "warning")


def _passed_over(package: InstalledPackage) -> Iterator[Finding]:
    """Report the copies that the package tries first, and that do not load."""
    for copy in package.copies:
        if copy.chosen or not copy.searched:
            return
        message = f"does not load, so {package.name} takes the next copy: {copy.failure}"
        fix = shlex.join(["buildkit", "audit", copy.path, "--profile", "host"])
        yield finding("load-failed", copy.path, message, fix, "warning")


def _fix_for_loaded(survey: Survey, package: InstalledPackage, copy: Copy) -> str:
    if copy.owner and not copy.intact:
        return reinstall_command(survey, copy.owner)
    if copy.owner and package.active and copy.owner.record == package.active.record:
        return "this wheel was packed with a stale library; build it again from a clean tree"
    removal = _remove(survey, package, copy)
    if any(
        other.searched and _is_own(other, package) and not other.failure for other in package.copies
    ):
        return removal
    return f"{removal} && {_restore(survey, package)}"


def _remove(survey: Survey, package: InstalledPackage, copy: Copy) -> str:
    if not copy.owner:
        return shlex.join(["rm", copy.path])
    is_foreign = all(copy.owner.record != install.record for install in package.installs)
    if is_foreign and copy.place == "LD_LIBRARY_PATH" and not copy.searched:
        return f"take {PurePosixPath(copy.path).parent} off LD_LIBRARY_PATH"
    return uninstall_command(survey, package, copy.owner)


def _restore(survey: Survey, package: InstalledPackage) -> str:
    if not package.active:
        return shlex.join([survey.python, "-m", "pip", "install", package.name])
    installer = package.active.installer
    parts = (i for i in package.installs if i.installer == installer and i.missing)
    return reinstall_command(survey, next(parts, package.active))


def check_shadows(survey: Survey, package: InstalledPackage) -> Iterator[Finding]:
    """Yield one finding for each library that loads in place of the package's own."""
    for shadow in package.shadows:
        reason, fix = _REASONS[shadow.reason]
        message = f"{reason}, and loads in place of {shadow.own}"
        # Two packages often bring the same runtime, and either copy works for both.
        severity: Severity = "warning" if shadow.reason.startswith("LD_") else "note"
        if lacking := _lacking(survey, shadow):
            message += demangle(f"; it lacks {listing(lacking)}")
            severity = "error" if package.failure else "warning"
        winner, own = PurePosixPath(shadow.winner), PurePosixPath(shadow.own)
        fix = fix.format(winner=winner, own=own)
        yield finding("shadowed-library", shadow.winner, message, fix, severity)


def _lacking(survey: Survey, shadow: Shadow) -> set[str]:
    """Return the needed symbols and versions that only the package's own copy has."""
    own, winner = survey.elf(shadow.own), survey.elf(shadow.winner)
    if not (own and winner):
        return set()
    asked: set[str] = set()
    for user in filter(None, map(survey.elf, shadow.users)):
        asked |= user.required_imports | {need.version for need in user.version_needs}
    # glibc only warns when a library has no versions at all.
    versions = winner.versions_defined or own.versions_defined
    return asked & {*own.exports, *own.versions_defined} - {*winner.exports, *versions}
