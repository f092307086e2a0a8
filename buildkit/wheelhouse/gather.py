"""Gather one target's set: plan it, get its wheels, audit them and test them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from textwrap import indent

from packaging.utils import canonicalize_name

from buildkit.binary.wheel import Metadata, parse_metadata, read_metadata
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import BuildkitError, InputError, from_os_error
from buildkit.core.files import write_if_changed
from buildkit.core.ledger import Ledger
from buildkit.index.resolve import Chosen, Resolver
from buildkit.network import settings as network
from buildkit.records.formats import buildkit_version
from buildkit.sandbox.commands import Command
from buildkit.wheelhouse.audit import SetAuditor
from buildkit.wheelhouse.lock import Pins, commit_pins, terms_met
from buildkit.wheelhouse.make import WheelMaker, canonical_requirements
from buildkit.wheelhouse.plan import open_resolver, plan_packages
from buildkit.wheelhouse.record import Package, PassedOver, Wheelhouse, read_record
from buildkit.wheelhouse.request import RELOCK
from buildkit.wheelhouse.store import PackageFinder, WheelStore
from buildkit.wheelhouse.summary import table
from buildkit.wheelhouse.test import PackagesFailedError, run_wheelhouse_tests

_MOST_RETRIES = 3  # each costs a whole test, and still older releases seldom do better


class Gatherer:
    """One target's set while it is being gathered. Each step leaves its result in `house`."""

    house: Wheelhouse

    def __init__(self, context: Context, pins: Pins, scratch: Path) -> None:
        self.context, self.pins, self.request = context, pins, (request := pins.request)
        self.store = WheelStore(context)
        self._finder = PackageFinder(context, request, self.store, scratch)
        self._maker = WheelMaker(context, request, self.store, self._finder, scratch)
        self._auditor = SetAuditor(context, request, self.store)
        self._cached_record = self.store.folder / f"{fingerprint(request.terms())}.json"
        self._ruled_out = pins.failed_releases()
        given = request.settings.pins.items()
        self.preferred = {k: v for k, v in given if not pins.upgrade.covers(k)} | pins.versions
        """The version that a plan keeps of each package, unless a requirement forbids it."""
        self.shared: dict[str, tuple[str, str]] = {}
        """Each version that it takes to be like the other targets, and the reason in words."""
        self.with_wheels: dict[str, set[str]] = {}
        """The versions of each package that the last plan could have taken without a build."""
        self.yanked: set[tuple[str, str]] = set()
        """Those of them that have been yanked, by name and version."""
        self.failures: dict[str, BuildkitError] = {}
        """The error of each package whose wheel could not be made."""
        self.has_planned = False
        """Whether the set comes from the resolver, and not from a record."""

    @property
    def wheels(self) -> dict[str, Path]:
        return {each.name: self.store.path(each) for each in self.house.packages if each.wheel}

    def using_indexes(self) -> AbstractContextManager[object]:
        """Return a block in which builds and tests follow the request's index settings too."""
        return network.overriding(self.request.index_settings)

    def reuse_plan(self, *, from_cache: bool) -> bool:
        """Take the earlier plan of the same request, if there is one, and return whether it did.

        Offline, that plan may be from other indexes.
        """
        if self.pins.upgrade:
            return False
        records = list(self.pins.records[:1])
        if from_cache:
            with suppress(InputError):
                records += filter(None, [read_record(self._cached_record)])
        terms, indexes = self.request.terms(), self.request.index_fingerprint()
        for record in records:
            is_same = terms_met(record, terms) == set(terms)
            # A release that failed to build may have been fixed since.
            is_current = record.indexes == indexes and record.has_all_wheels
            is_current &= all(self.preferred.get(k, v) == v for k, v in record.versions.items())
            if self.request.settings.dry_run:  # no build will show what a folder now requires
                is_current &= not any(each.is_local for each in record.packages)
            if record.packages and is_same and (is_current or self.context.offline):
                self.request.check_uv_sources(record.packages)
                self.house = replace(record, request=terms)
                if record is not self.pins.locked:  # only a lock holds a branch to its commit
                    packages = (
                        replace(each, wheel="", inputs=()) if each.is_from_repository else each
                        for each in record.packages
                    )
                    self.house = replace(self.house, packages=tuple(packages))
                return True
        return False

    def plan(self, keeping: Mapping[str, str] | None = None) -> None:
        """Resolve the requirements. The versions in `keeping` are preferred as the pins are."""
        request, pins, context = self.request, self.pins, self.context
        for package, _ in pins.built():
            self._finder.built_metadata.setdefault(package.origin.address, self._stated(package))
        if (is_dry_run := request.settings.dry_run) and pins.locked:  # it builds no folder
            for package in (each for each in pins.locked.packages if each.is_local):
                self._finder.assume_built(package)
        shared = {name: version for name, (version, _) in self.shared.items()}
        preferred = {**self.preferred, **shared, **(keeping or {})}
        context.step(f"Resolving for {request.profile.name} and Python {request.target.python}")
        with open_resolver(
            request,
            self._finder,
            preferred=preferred,
            files={each.origin.file for each in pins.packages},
            upgraded=set(map(canonicalize_name, pins.upgrade.packages)) - preferred.keys(),
            ruled_out=self._ruled_out,
        ) as resolver:
            planned, chosen = plan_packages(
                context, request, resolver, self._finder, self._maker, self._auditor
            )
            pins.check_same_files(planned)
            self._note_alternatives(resolver, chosen)
            packages = tuple(map(self._with_reasons, pins.carry_over(planned)))
            asked = canonicalize_name(request.settings.why or "")
            why = tuple(_explain(asked, packages, resolver, chosen))
        self.house = Wheelhouse(
            profile=request.profile.name,
            python=request.target.python,
            request=request.terms(),
            indexes=request.index_fingerprint(),
            packages=packages,
            findings=self._auditor.findings_before_building(packages) if is_dry_run else {},
            why=why,
        )
        self.has_planned = True

    def make_wheels(self) -> None:
        """Get each package's wheel. One that fails stops no other, and is noted in `failures`.

        The plan is made again if a built wheel shows what no plan could know: other requirements
        than its source stated, or that it was built for another NumPy.
        """
        while True:
            planned = self.house.packages
            if (packages := self._make_each(planned)) != planned:
                self.house = replace(self.house, packages=packages, audited_by="")
            self.house = self.house.untested()
            self.request.check_uv_sources(packages, self._maker.checkouts)
            if self.failures or self.request.settings.is_locked:
                return
            metadata_changed = any(map(_metadata_changed, planned, packages))
            if not (metadata_changed or self._has_new_numpy_conflict()):
                return
            self.context.note("The wheels tell more than the plan knew, so the plan is redone.")
            self.plan(None if metadata_changed else self.house.versions)

    def audit(self) -> None:
        """Fail if a wheel is missing, or if the wheels do not pass the audit together."""
        if failures := self.failures:
            blocks = [f"{name} failed:\n{indent(str(it), '  ')}" for name, it in failures.items()]
            raise type(next(iter(failures.values())))("\n".join(blocks))
        self._auditor.check(self.house.packages)
        findings = self._auditor.audit(self.house.packages)
        self.house = replace(self.house, findings=findings, audited_by=buildkit_version())

    def remember(self) -> None:
        """Keep the set's record in the cache, for a run that is offline or has no folder."""
        write_if_changed(self._cached_record, self.house.untested().as_text())

    def test(self, command: Command | None) -> None:
        """Test the set on the target, and pass over each release that fails there for another.

        If no other does better, the first set is put back, and its failure is raised.
        """
        first_set, errors = self.house, list[BuildkitError]()
        while True:
            try:
                if errors:
                    self.plan()
                    if self.house.builds - first_set.builds:
                        break
                    self.make_wheels()
                    self.audit()
                self.house = run_wheelhouse_tests(
                    self.context, self.request, self.house, self.wheels, command
                )
            except BuildkitError as error:
                errors.append(error)
                if len(errors) > _MOST_RETRIES or not self._rule_out(error):
                    break
            else:
                return
        self.house = first_set
        raise errors[0]

    def _rule_out(self, error: BuildkitError) -> bool:
        """Rule out the published releases that a test's error blames. Return whether any were."""
        if not isinstance(error, PackagesFailedError) or self.request.settings.is_locked:
            return False
        packages = self.house.packages
        failed = [each for each in packages if each.name in error.reasons]
        # A package fails if what it imports does. A wheel that has passed before is not at fault.
        culprits = [it for it in failed if set(failed).isdisjoint(it.dependencies(packages))]
        culprits = culprits or failed  # they require each other
        if any(each.action == "build" or self.pins.has_passed(each) for each in culprits):
            return False
        for each in culprits:
            reason = f"it fails its check on the target: {error.reasons[each.name]}"
            self.context.warn(f"{each} is passed over, since {reason}")
            self._ruled_out[each.name, each.version] = reason
            self.shared.pop(each.name, None)
        return bool(culprits)

    def _with_reasons(self, package: Package) -> Package:
        """Return the package with the reasons for its version that no resolver knows."""
        ruled_out = self._ruled_out.items()
        failed = tuple(PassedOver(key[1], why) for key, why in ruled_out if key[0] == package.name)
        version, reason = self.shared.get(package.name, ("", ""))
        newer, usable = package.passed_over, self.with_wheels.get(package.name, ())
        if version == package.version and newer and newer.version in usable:
            package = replace(package, passed_over=replace(newer, reason=reason))
        return replace(package, failed=failed)

    def _note_alternatives(self, resolver: Resolver, chosen: Chosen) -> None:
        """Fill `with_wheels` and `yanked`, from which the targets' common releases are chosen."""
        for name, limit in resolver.limits(chosen).items():
            wheels = resolver.releases(name).wheels
            self.with_wheels[name] = set(map(str, limit.filter(wheels)))
            self.yanked |= {(name, str(it.version)) for it in wheels.values() if it.link.is_yanked}

    def _stated(self, built: Package) -> Metadata:
        """Return an earlier build's metadata. Its record will do, but has no address's login."""
        if wheel := self.store.find(built.wheel, built.sha256):
            return parse_metadata(read_metadata(wheel))
        return Metadata(built.name, built.version, "", built.requires)

    def _make_each(self, packages: Sequence[Package]) -> tuple[Package, ...]:
        """Make each wheel. While some versions are unknown, build only those packages."""
        unknown = [each for each in packages if not each.version]
        builds = [it for it in unknown or packages if it.action == "build" and not it.wheel]
        if builds:
            self.context.note(f"The plan is:\n{indent(table(packages), '  ')}")
        made, self.failures, number = {}, {}, 0
        for package in _parents_first(packages):
            if package in builds:
                number += 1
                self.context.step(f"Building {package} ({number} of {len(builds)})")
            elif unknown:
                if package.wheel:
                    self._finder.requirers.append(self.store.path(package))
                continue
            try:
                new = self._maker.make(self.pins.with_commit(package), packages)
            except (BuildkitError, OSError) as raised:
                error = from_os_error(raised) if isinstance(raised, OSError) else raised
                self.context.warn(f"{package} failed. The other packages go on.")
                self.failures[str(package)] = error
                made[package] = replace(package, wheel="", sha256="", error=error.cause)
                continue
            made[package] = replace(new, error="")
            self.pins.commits.extend(commit_pins([new]))
            self._finder.requirers.append(self.store.path(new))
            locked = replace(package, version=new.version) if package.is_local else package
            if self.request.settings.is_locked and _metadata_changed(locked, new):
                raise Ledger(relock=RELOCK).drift(f"{new} now has other requirements")
        return tuple(made.get(each, each) for each in packages)

    def _has_new_numpy_conflict(self) -> bool:
        """Return whether a wheel that no plan has seen cannot use the set's NumPy."""
        if self.house.is_audited:
            return False
        seen = set(self._auditor.numpy_limits)
        self._auditor.audit(self.house.packages)
        conflicts = self._auditor.numpy_conflicts(self.house.packages)
        return any(package.origin not in seen for package, _ in conflicts)


def _explain(
    name: str, packages: Sequence[Package], resolver: Resolver, chosen: Chosen
) -> Iterator[str]:
    """Yield the answer to --why: the resolver's lines, and what only the lock knows."""
    for package in (each for each in packages if each.name == name):
        from_resolver = resolver.why(name, chosen) if name in chosen else []
        yield f"{package} ({package.action}: {package.reason})"
        yield from (f"  {line}" for line in from_resolver)
        if (newer := package.passed_over) and not any(newer.reason in it for it in from_resolver):
            yield f"  it was chosen over {newer.version}, since {newer.reason}"


def _parents_first(packages: Sequence[Package]) -> list[Package]:
    """Order them so that each follows those that require it, whose wheels may hold its address."""
    ordered, left = list[Package](), list(packages)
    while left:
        waiting = {each.name for each in left}
        ready = [each for each in left if waiting.isdisjoint(each.required_by)] or left[:1]
        ordered += ready
        left = [each for each in left if each not in ready]
    return ordered


def _metadata_changed(planned: Package, made: Package) -> bool:
    """Return whether a wheel states another version or other requirements than were planned."""
    before, after = (canonical_requirements(each.requires) for each in (planned, made))
    return made.version != planned.version or before != after
