"""Is a package installed once, as recorded, and beside versions that it works with?"""

from collections.abc import Iterator, Sequence

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from buildkit.audit.report import Finding, listing
from buildkit.doctor.checklist import Conflict
from buildkit.doctor.checks.cures import reinstall, uninstall
from buildkit.doctor.survey import Install, Package, Survey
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
