"""Run the audit's rules on installed binaries, against the libraries that the machine has."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from buildkit.audit.findings import Finding, Severity, finding
from buildkit.audit.rules import CHECKS
from buildkit.audit.rules.clashes import openmp_runtimes
from buildkit.audit.subject import Subject
from buildkit.audit.system_libraries import backport_supplies
from buildkit.audit.target import GLIBC_OWN_NAME, Target, standard_target
from buildkit.binary.artifact import Artifact, Binary
from buildkit.binary.ctypes_calls import PythonFacts
from buildkit.binary.elf_layout import DamagedElfError
from buildkit.binary.loader import Link, Load
from buildkit.core.versions import version_key
from buildkit.cuda.releases import driver_for_runtime, runtime_release
from buildkit.doctor.checks.copies import check_shadows, python_facts
from buildkit.doctor.checks.installs import REBUILD
from buildkit.doctor.survey import InstalledPackage, Survey
from buildkit.target.host import cpu_level_of
from buildkit.target.profile import CPU_LEVELS

# A library that has loaded can still fail later for these reasons, and for no others.
_FAILS_WHEN_CALLED = ("cpu-level", "ctypes-symbol", "driver-too-old")
_MILDER: dict[Severity, Severity] = {"error": "warning", "warning": "note", "note": "note"}


def audit_installed(survey: Survey) -> Iterator[list[Finding]]:
    """Yield the list of findings for each package in turn."""
    target = _this_machine(survey)
    subjects = [(each, _subject(survey, each, target)) for each in survey.packages]
    openmp = openmp_runtimes([subject for _, subject in subjects])
    for package, subject in subjects:
        own = {binary.path for binary in subject.binaries}
        found = [each for check in CHECKS for each in check(subject)]
        found += [*_damaged(survey, package), *_driver(survey, subject)]
        found = [f for f in found if f.file in own or f.severity == "error"]
        found = [_for_an_installation(f, _backport_or_rebuild(package, subject)) for f in found]
        found = _with_shadows(survey, package, list(_weigh_against_load(package, found)))
        # They meet only if one program imports both packages.
        yield [*found, *map(_milder, openmp.get(subject.artifact.path, ()))]


def _with_shadows(survey: Survey, package: InstalledPackage, found: list[Finding]) -> list[Finding]:
    """Add the shadowed libraries. Where a finding names the winning copy, the two are merged."""
    for shadow, explained in zip(package.shadows, check_shadows(survey, package), strict=True):
        is_named = [each.provider == shadow.winner for each in found]
        if any(is_named):
            fix = f"{explained.fix}, so that {shadow.own} loads"
            pairs = zip(found, is_named, strict=True)
            found = [replace(each, fix=fix) if names_it else each for each, names_it in pairs]
            continue
        if explained.severity == "error":
            found = [f for f in found if f.rule != "undefined-symbol" or f.file not in shadow.users]
        found.append(explained)
    return found


def _weigh_against_load(package: InstalledPackage, found: list[Finding]) -> Iterator[Finding]:
    """Lower each finding's severity, unless it is an error that the real load has not refuted."""
    # The symbols of a missing version are missing too, which needs no second finding.
    too_new = {each.file for each in found if each.rule.endswith("-too-new")}
    for each in (f for f in found if f.rule != "undefined-symbol" or f.file not in too_new):
        stands = each.severity == "error" and (
            package.load_failure or each.rule in _FAILS_WHEN_CALLED
        )
        yield each if stands else _milder(each)


def _milder(each: Finding) -> Finding:
    return replace(each, severity=_MILDER[each.severity])


def _this_machine(survey: Survey) -> Target:
    """Return a target that promises no library: each must be among those that were found."""
    target = standard_target("glibc" if survey.glibc else "musl", survey.arch)
    level = CPU_LEVELS.index(cpu_level_of(set(survey.cpu_flags))) + 1
    return replace(
        target,
        name="this machine",
        version=version_key(survey.glibc or ""),
        libraries=frozenset(),
        cpu_level=level if survey.cpu_flags else None,
        includes_later_libcs=False,
        is_surveyed=True,
    )


def _subject(survey: Survey, package: InstalledPackage, target: Target) -> Subject:
    """Describe an installed package to the audit, with the links that the agent has resolved."""
    paths = package.binaries
    binaries = {path: Binary(path, path, elf) for path in paths if (elf := survey.elf(path))}
    loads = []
    for root in package.links.keys() & binaries.keys():
        links = tuple(
            Link(binaries[requester], name, binaries.get(provider or ""), ())
            for requester, name, provider in package.links[root]
            if requester in binaries
        )
        members = dict.fromkeys([binaries[root], *(k.provider for k in links if k.provider)])
        loads.append(Load(binaries[root], tuple(members), links))
    site = Path(package.folder or "/").parent
    own = [b for path, b in binaries.items() if path in package.links or site in Path(path).parents]
    # The calls into a recipe's library are checked for each of its copies instead.
    python = PythonFacts() if package.copies else python_facts(package)
    artifact = Artifact(Path(package.name), "folder", tuple(own), python=python)
    return Subject(artifact, target, own, known_loads=sorted(loads, key=lambda k: k.root.path))


def _backport_or_rebuild(package: InstalledPackage, subject: Subject) -> str:
    """Return how to get the package for this machine's glibc and C++ runtime."""
    lacking = (
        (link.requester.elf, need)
        for link in subject.links
        for need in link.requester.elf.needs_by_library.get(link.name, ())
        if link.provider and not (need.weak or need.version in link.provider.elf.versions_defined)
    )
    if not backport_supplies(lacking, subject.target):
        return REBUILD
    return (
        "backport its wheel, with nothing to compile: buildkit probe > target.toml, then "
        f"buildkit wheelhouse {package.name} --profile target.toml, and install from that folder"
    )


def _for_an_installation(each: Finding, replacement: str) -> Finding:
    """Return a finding with the rule and the fix that suit the user of a package.

    The audit advises a wheel's maker, and takes any library that it can see for bundled.
    """
    if each.rule == "missing-library":
        fix = "install that library, or put its folder on LD_LIBRARY_PATH"
        return replace(each, fix=fix)
    if each.rule != "bundled-too-old":
        return each
    if GLIBC_OWN_NAME.fullmatch(each.library):
        return replace(each, rule="glibc-too-new", fix=replacement)
    fix = f"upgrade that copy, or take it off the loader's path; or {replacement}"
    return replace(each, rule="runtime-too-new", fix=fix)


def _damaged(survey: Survey, package: InstalledPackage) -> Iterator[Finding]:
    for path in package.binaries:
        facts = survey.extracts[path].facts
        if isinstance(facts, DamagedElfError) and path not in survey.unreadable:
            yield finding("damaged-elf", path, f"is damaged: {facts.cause}", "install it again")


def _driver(survey: Survey, subject: Subject) -> Iterator[Finding]:
    """Report a driver that is too old. With none at all there is no GPU, and the CPU works."""
    for link in subject.links:
        release = runtime_release(link.name)
        needed = driver_for_runtime(release) if release else None
        if release and needed and needed.is_known and needed.rules_out(survey.driver):
            message = (
                f"uses the CUDA {version_key(release)[0]} runtime, which needs {needed}; "
                f"this machine has {survey.driver}"
            )
            yield finding("driver-too-old", link.requester.path, message)
