"""Audit a set's wheels together, and repair or backport the published ones that need it.

What is read from each wheel, and what the audit finds in each set, is kept in the cache.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from buildkit.audit import Finding
from buildkit.audit.run import judge, load_target
from buildkit.audit.system_libraries import CXX_RUNTIME
from buildkit.backport.plan import BACKPORTED_RULES
from buildkit.binary.wheel import parse_metadata, read_metadata
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError, InputError
from buildkit.index.releases import Fix, Reason
from buildkit.wheelhouse.make import WheelMaker, published_requirements, with_published_wheel
from buildkit.wheelhouse.output import counted
from buildkit.wheelhouse.record import Action, Origin, Package
from buildkit.wheelhouse.request import RELOCK, WheelhouseRequest
from buildkit.wheelhouse.store import WheelStore

NUMPY = "numpy"
"""The one project whose ABI the audit reads from other projects' binaries."""

# The audit's rules that judge a wheel by the others of its set. No repair of it would help.
_RULES_OF_THE_SET = ("numpy-abi", "file-clash")

Findings = dict[str, tuple[Finding, ...]]


class _Verdict(NamedTuple):
    """What the audit says of one wheel of a set."""

    findings: tuple[Finding, ...]
    numpy: str
    """The NumPy releases that it can work with, as a version specifier."""


class SetAuditor:
    """Audits sets of stored wheels."""

    def __init__(self, context: Context, request: WheelhouseRequest, store: WheelStore) -> None:
        self._context, self._request, self.store = context, request, store
        self.numpy_limits: dict[Origin, SpecifierSet] = {}
        """The NumPy releases that each audited wheel can work with, by its origin."""

    def audit(self, packages: Sequence[Package]) -> Findings:
        """Return the findings by each package's name, with all the wheels judged together."""
        if not (paths := tuple(map(self.store.path, packages))):
            return {}
        asked = self._request.settings
        key = ("audit", paths, self._request.profile, sorted(asked.provided), asked.compute)
        findings = {}
        verdicts = self.store.remembered(key, lambda: self._judge(paths))
        for package, verdict in zip(packages, verdicts, strict=True):
            self.numpy_limits[package.origin] = SpecifierSet(verdict.numpy)
            if verdict.findings:
                findings[package.name] = verdict.findings
        return findings

    def _judge(self, paths: Sequence[Path]) -> list[_Verdict]:
        self._context.step(f"Auditing {counted(len(paths), 'wheel')}")
        target = load_target(self._request.profile)
        artifacts = [self.store.read(each, target) for each in paths]
        asked, verdicts = self._request.settings, []
        gpus = target.gpus.replaced_by(asked.compute) if asked.compute else None
        for report in judge(artifacts, target, asked.provided, gpus=gpus).artifacts:
            folder = f"{report.path.parent}{os.sep}"  # a record must not say where the cache lies
            findings = (replace(it, fix=it.fix.replace(folder, "")) for it in report.findings)
            verdicts.append(_Verdict(tuple(findings), report.numpy or ""))
        return verdicts

    def errors(self, packages: Sequence[Package]) -> list[tuple[str, Finding]]:
        """Return each error with its package's name, but for the wheels that --take accepts."""
        accepted = {each.name for each in packages if self._request.accepts_unchecked(each)}
        return [
            (name, each)
            for name, findings in self.audit(packages).items()
            for each in findings
            if each.severity == "error" and name not in accepted
        ]

    def check(self, packages: Sequence[Package], only: Collection[str] = ()) -> None:
        """Fail if the audit finds an error among them, by any rule or `only` by some."""
        errors = [(name, it) for name, it in self.errors(packages) if it.rule in only or not only]
        if errors:
            heading = f"These wheels will not work together on {self._request.profile.name}:"
            is_locked = self._request.settings.is_locked
            relock = f"Choose the releases again with {RELOCK}. " if is_locked else ""
            raise CheckFailedError(
                "\n".join([heading, *(f"{name}: {each}" for name, each in errors)]),
                f"{relock}--take NAME accepts a wheel whatever the audit finds.",
            )

    def findings_before_building(self, packages: Iterable[Package]) -> Findings:
        """Return the findings of those wheels of a plan that can be audited already."""
        return self.audit(_to_audit(packages))

    def check_before_building(self, packages: Iterable[Package]) -> None:
        """Fail if the published wheels cannot work together, before any build is paid for."""
        self.check(_to_audit(packages), only=_RULES_OF_THE_SET)

    def numpy_conflicts(self, packages: Sequence[Package]) -> list[tuple[Package, SpecifierSet]]:
        """Return each audited package that cannot use the set's NumPy, with those that it can."""
        return [
            (package, allowed)
            for numpy in packages
            if numpy.name == NUMPY and numpy.version
            for package in packages
            if (allowed := self.numpy_limits.get(package.origin))
            if package is not numpy and not allowed.contains(numpy.version, prereleases=True)
        ]


def adapt_published(
    request: WheelhouseRequest, maker: WheelMaker, auditor: SetAuditor, planned: Iterable[Package]
) -> tuple[list[Package], dict[str, Reason]]:
    """Backport the wheels whose tags are too new, audit the set, and adapt those that fail.

    Returns the packages, and by its name why each wheel that could not be adapted is rejected.
    A wheel is left as it is, and not `audited`, unless it has been downloaded, as have those that
    it requires: they may hold its libraries.
    """
    others, rejected = list(planned), {}
    packages = {each.name: each for each in others}
    for package in (each for each in others if each.action != "build"):
        if not all(it.downloaded for it in (package, *published_requirements(package, others))):
            packages[package.name] = replace(package, audited=False)

    def adapt(package: Package) -> None:
        try:
            packages[package.name] = maker.repair_or_build(package, others)
        except CheckFailedError as error:
            rejected[package.name] = _why_rejected(maker, package, error)

    for package in [each for each in packages.values() if each.action == "backport"]:
        if package.audited:
            adapt(package)
    if rejected:  # the set is going to change, so it is not worth an audit
        return others, rejected
    faults = defaultdict(list)
    for name, error in auditor.errors(_to_audit(_with_runtime(maker, auditor.store, packages))):
        if error.rule not in _RULES_OF_THE_SET and name in packages:
            faults[name].append(error)
    for name, errors in faults.items():
        too_new = [it for it in errors if it.rule in BACKPORTED_RULES]
        action: Action = "backport" if too_new and request.backport_platforms else "repair"
        first = [*too_new, *errors][0]
        fault = f"{Path(first.file).name} {first.message}"
        if packages[name].action == "take":
            adapt(replace(packages[name], action=action, reason=fault))
        else:
            rejected[name] = Reason(f"its backport fails the audit: {fault}", Fix.FAILED_AUDIT)
    return _with_runtime(maker, auditor.store, packages), rejected


def _why_rejected(maker: WheelMaker, package: Package, error: CheckFailedError) -> Reason:
    """Return why a wheel whose repair or backport has failed cannot be used."""
    if package.action == "repair":
        return Reason(f"its wheel fails the audit: {package.reason}", Fix.FAILED_AUDIT)
    if not maker.read_published(package).binaries:  # so nothing shows what its tag stands for
        return Reason(package.reason)
    first_fault = error.cause.splitlines()[:2][-1].strip()
    return Reason(f"{package.reason}, and its backport is refused: {first_fault}", Fix.FAILED_AUDIT)


def _to_audit(packages: Iterable[Package]) -> list[Package]:
    """Return those that can be audited unbuilt, each with its backport or its published wheel."""
    ready = (each for each in packages if each.action != "build" and each.audited)
    return [each if each.action == "backport" else with_published_wheel(each) for each in ready]


def _with_runtime(
    maker: WheelMaker, store: WheelStore, packages: Mapping[str, Package]
) -> list[Package]:
    """Return the packages in order, with the C++ runtime among them if any wheel requires it."""
    wheels = {each.name: store.path(each) for each in _to_audit(packages.values())}
    stated = store.remembered(  # a large wheel takes long to open
        ("metadata", wheels),
        lambda: {name: parse_metadata(read_metadata(path)) for name, path in wheels.items()},
    )
    pins = {
        name: Requirement(text)
        for name, metadata in stated.items()
        for text in metadata.requirements
        if canonicalize_name(text).startswith(f"{CXX_RUNTIME}==")
    }
    if not pins:
        return list(packages.values())
    runtime = packages.get(CXX_RUNTIME) or maker.runtime()
    for name, pin in pins.items():
        if not pin.specifier.contains(runtime.version, prereleases=True):
            raise InputError(
                f"{packages[name]} needs {pin}, but the set has {runtime}.",
                "A process has one C++ runtime. Give the published wheels in place of those that "
                "another buildkit has backported.",
            )
    whole = {**packages, runtime.name: replace(runtime, required_by=tuple(sorted(pins)))}
    return [whole[name] for name in sorted(whole)]
