"""Check that a package is installed once, is intact, suits the others beside it, and imports."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from buildkit.audit.findings import Finding, finding, listing
from buildkit.doctor.checklist import Conflict
from buildkit.doctor.survey import Install, InstalledPackage, Owner, Survey
from buildkit.explain import explain_text

REBUILD = "use a build for this machine: buildkit probe > target.toml, then buildkit wheel"

_ABSENT = re.compile(r"ModuleNotFoundError: No module named '(\w+)'$")
_EXCEPTION = re.compile(r"^[\w.]*(?:Error|Exception|Exit|NotFound)\b.*", re.MULTILINE)
_OF_ITS_LIBRARY = ("ctypes-symbol", "load-failed", "missing-library", "stale-library")
_LONGEST_QUOTATION = 300


def check_installs(survey: Survey, package: InstalledPackage) -> Iterator[Finding]:
    """Report rival installations of the package, and files that differ from their record."""
    claimants = [install for install in package.installs if install.has_module]
    active = package.active
    if active and len(claimants) > 1:
        rivals = [install for install in claimants if install is not active]
        cause = "rival-packages"
        if len({install.installer for install in claimants}) > 1:
            cause = "mixed-installers"
        message = f"is installed by {active} and also by {listing(map(str, rivals))}"
        steps = [uninstall_command(survey, package, rival) for rival in rivals]
        if any(rival.is_imported for rival in rivals):
            message += ", which overwrite each other's files"
            # Removing one takes files of the other along.
            steps.append(reinstall_command(survey, active))
        yield finding(cause, package.folder or active.record, message, " && ".join(steps))
    if active and package.folder and not active.is_imported:
        message = f"comes first on sys.path, and hides {active}"
        fix = "take it off PYTHONPATH, or delete it"
        yield finding("rival-packages", package.folder, message, fix)
    for install in package.installs:
        if install is active or not install.has_module:
            yield from _changed_files(survey, install)


def check_conflicts(
    survey: Survey, package: InstalledPackage, conflicts: Sequence[Conflict]
) -> Iterator[Finding]:
    """Report the installed pairs of releases that are known not to work together."""
    for conflict in conflicts:
        clashing = [
            f"{name} {survey.versions[name]}"
            for name in conflict.others
            if version_matches(survey.versions.get(name), conflict.other_versions)
        ]
        if clashing and version_matches(package.version, conflict.versions):
            seen = f"reproduced with {'; '.join(conflict.reproduced)}"
            message = (
                f"{package.name} {package.version} with {' and '.join(clashing)}: "
                f"{conflict.problem} ({seen if conflict.reproduced else 'reported only'}; "
                f"see {conflict.source})"
            )
            yield finding("version-conflict", package.folder or "", message, conflict.fix)


def _changed_files(survey: Survey, install: Install) -> Iterator[Finding]:
    for files, state in ((install.changed, "changed"), (install.missing, "missing")):
        if files:
            message = f"{state} since {install} was installed: {listing(files, 3)}"
            yield finding(
                "changed-files", install.record, message, reinstall_command(survey, install)
            )


def version_matches(version: str | None, specifier: str) -> bool:
    """Return whether the version is valid and matches the specifier."""
    try:
        return SpecifierSet(specifier).contains(Version(version or ""), prereleases=True)
    except InvalidVersion:
        return False


def reinstall_command(survey: Survey, owner: Owner) -> str:
    if owner.installer == "conda":
        return _conda(owner, "install", "--force-reinstall", f"{owner.name}={owner.version}")
    return _pip(
        survey, "install", "--force-reinstall", "--no-deps", f"{owner.name}=={owner.version}"
    )


def uninstall_command(survey: Survey, package: InstalledPackage, owner: Owner) -> str:
    if owner.installer == "conda":
        return _conda(owner, "remove", "--force", owner.name)
    command = _pip(survey, "uninstall", owner.name)
    active, site = package.active, PurePosixPath(owner.record).parent
    if active and active.name == owner.name and PurePosixPath(active.record).parent != site:
        # pip removes the first of that name on sys.path, which would be the one in use.
        return f"PYTHONPATH={shlex.quote(str(site))} {command}"
    return command


def _pip(survey: Survey, *arguments: str) -> str:
    return shlex.join([survey.python, "-m", "pip", *arguments])


def _conda(owner: Owner, verb: str, *arguments: str) -> str:
    prefix = PurePosixPath(owner.record).parent.parent
    # A distribution that conda has installed, seen only through its own metadata, names no prefix.
    place = ["-p", str(prefix)] if owner.record.endswith(".json") else []
    return shlex.join(["conda", verb, *place, *arguments])


def check_import(
    survey: Survey, package: InstalledPackage, known: Sequence[Finding]
) -> Iterator[Finding]:
    """Explain why the package does not import, unless its `known` findings do so already."""
    failure, errors = package.failure, [each for each in known if each.severity == "error"]
    if package.import_timed_out and not package.load_failure:
        message = f"import {package.module} was still running when its time was up"
        fix = "raise --timeout; if it never ends, python -X importtime shows where it waits"
        yield finding("not-examined", package.folder or package.name, message, fix, "warning")
    if not failure or (errors and package.load_failure):
        return
    if any(each.rule == "shadowed-library" for each in errors):
        return
    explained = [each for each in explain_text(failure) if each.severity == "error"]
    absent = _ABSENT.search(failure)
    is_its_library = not absent and all(each.rule in _OF_ITS_LIBRARY for each in explained)
    if is_its_library and any(each.rule in _OF_ITS_LIBRARY for each in errors):
        return
    file = package.chosen.path if package.chosen and package.chosen.failure else None
    file = file or package.import_place or package.folder or package.name
    for each in explained:
        yield _in_this_environment(replace(each, file=each.file or file), survey, package)
    if explained:
        return
    what = "loading it" if package.chosen and package.chosen.failure else f"import {package.module}"
    message = f"{what} failed: {_quoted(failure)}"
    if "SIGILL" in failure:
        yield finding("cpu-level", file, message, REBUILD)
    elif absent:
        yield finding("load-failed", file, message, _install(survey, package, absent[1]))
    else:
        fix = f"install {package.name} again; if it stays so, {REBUILD}"
        yield finding("load-failed", file, message, fix)


def _quoted(failure: str) -> str:
    lines = _EXCEPTION.findall(failure)[-2:] or failure.splitlines()[-3:]
    return "; ".join(line[:_LONGEST_QUOTATION] for line in lines)


def _in_this_environment(each: Finding, survey: Survey, package: InstalledPackage) -> Finding:
    """Add the packages and their versions to a finding that `explain` has made from text alone."""
    if package.chosen and package.chosen.failure:
        return each
    owner = package.import_culprit or package.active
    where = f" in {owner.name} {owner.version}" if owner else ""
    each = replace(each, message=f"import {package.module} fails{where}: {each.message}")
    numpy = package.dependencies.get("numpy")
    if each.rule != "numpy-abi" or not (numpy and numpy.version and owner):
        return each
    each = replace(each, message=f"{each.message} (numpy {numpy.version})")
    if each.built_for != "NumPy 1":
        return each
    upgrade = _pip(survey, "install", "--upgrade", owner.name)
    hold = _pip(survey, "install", "numpy<2")
    return replace(each, fix=f"run {upgrade}, or else {hold}")


def _install(survey: Survey, package: InstalledPackage, module: str) -> str:
    """Return the fix for a missing module. pip adds the requirements of an installed package."""
    owner = package.import_culprit or package.active
    lacking = (each for each in package.dependencies.values() if each.is_required)
    if owner and owner.installer == "pip" and not all(each.version for each in lacking):
        return _pip(survey, "install", f"{owner.name}=={owner.version}")
    return f"install the package that has the module {module}"
