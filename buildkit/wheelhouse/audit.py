"""Audit the wheels of a set together, and learn which NumPy releases each can work with."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.specifiers import SpecifierSet

from buildkit.audit import Finding, Report, audit_paths
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError
from buildkit.wheelhouse.record import Origin, Package
from buildkit.wheelhouse.request import RELOCK, WheelhouseRequest
from buildkit.wheelhouse.store import WheelStore
from buildkit.wheelhouse.summary import counted

NUMPY = "numpy"
"""The one project whose ABI the audit reads from other projects' binaries."""


class SetAuditor:
    """Audits sets of stored wheels. The same set is read only once."""

    def __init__(self, context: Context, request: WheelhouseRequest, store: WheelStore) -> None:
        self._context, self._request, self._store = context, request, store
        self._reports: dict[tuple[Path, ...], Report] = {}
        self.numpy_limits: dict[Origin, SpecifierSet] = {}
        """The NumPy releases that each audited wheel can work with, by its origin."""

    def audit(self, packages: Sequence[Package]) -> dict[str, tuple[Finding, ...]]:
        """Return the findings by each package's name, with all the wheels judged together."""
        if not (paths := tuple(map(self._store.path, packages))):
            return {}
        if paths not in self._reports:
            self._context.step(f"Auditing {counted(len(paths), 'wheel')}")
            profile, provided = self._request.profile, self._request.settings.provided
            self._reports[paths] = audit_paths(paths, profile=profile, provided=provided)
        findings = {}
        for package, artifact in zip(packages, self._reports[paths].artifacts, strict=True):
            self.numpy_limits[package.origin] = SpecifierSet(artifact.numpy or "")
            if artifact.findings:  # a record must not depend on where the cache lies
                findings[package.name] = tuple(
                    replace(each, fix=each.fix.replace(f"{artifact.path.parent}{os.sep}", ""))
                    for each in artifact.findings
                )
        return findings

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
