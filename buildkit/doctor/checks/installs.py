"""Is a package installed once, as recorded, and beside versions that it works with?"""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from buildkit.audit.report import Finding, listing
from buildkit.doctor.checklist import Conflict
from buildkit.doctor.survey import Install, Owner, Package, Survey
from buildkit.explain.catalog import finding


def check_installs(survey: Survey, package: Package) -> Iterator[Finding]:
    claimants = [install for install in package.installs if install.has_module]
    active = package.active
    if active and len(claimants) > 1:
        rivals = [install for install in claimants if install is not active]
        cause = "rival-packages"
        if len({install.installer for install in claimants}) > 1:
            cause = "mixed-installers"
        message = f"is installed by {active} and also by {listing(map(str, rivals))}"
        steps = [uninstall(survey, package, rival) for rival in rivals]
        if any(rival.is_imported for rival in rivals):
            message += ", which overwrite each other's files"
            steps.append(reinstall(survey, active))  # removing one takes files of the other along
        yield finding(cause, package.folder or active.record, message, " && ".join(steps))
    if active and package.folder and not active.is_imported:
        message = f"comes first on sys.path, and hides {active}"
        fix = "take it off PYTHONPATH, or delete it"
        yield finding("rival-packages", package.folder, message, fix)
    for install in package.installs:
        if install is active or not install.has_module:
            yield from _changed_files(survey, install)


def check_conflicts(
    survey: Survey, package: Package, conflicts: Sequence[Conflict]
) -> Iterator[Finding]:
    for conflict in conflicts:
        clashing = [
            f"{name} {survey.versions[name]}"
            for name in conflict.others
            if is_in(survey.versions.get(name), conflict.other_versions)
        ]
        if clashing and is_in(package.version, conflict.versions):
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
            yield finding("changed-files", install.record, message, reinstall(survey, install))


def is_in(version: str | None, specifier: str) -> bool:
    try:
        return SpecifierSet(specifier).contains(Version(version or ""), prereleases=True)
    except InvalidVersion:
        return False


def reinstall(survey: Survey, owner: Owner) -> str:
    if owner.installer == "conda":
        return _conda(owner, "install", "--force-reinstall", f"{owner.name}={owner.version}")
    return _pip(
        survey, "install", "--force-reinstall", "--no-deps", f"{owner.name}=={owner.version}"
    )


def uninstall(survey: Survey, package: Package, owner: Owner) -> str:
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
