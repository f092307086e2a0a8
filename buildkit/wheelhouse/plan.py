"""Decide each package's release, and whether its wheel is taken, repaired, backported or built.

No package is compiled. But published wheels are downloaded, audited, repaired and backported here,
since one that cannot be changes which releases can be chosen. The audit also tells which NumPy
releases each wheel can work with.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from buildkit.audit import Finding, Report, audit_paths
from buildkit.audit.system_libraries import CXX_RUNTIME
from buildkit.backport.plan import BACKPORTED_RULES
from buildkit.binary.wheel import parse_metadata, read_metadata
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError, InputError, NoWheelsError, suggest
from buildkit.core.process import in_parallel
from buildkit.index.client import DOWNLOADS_AT_ONCE, File, filename_of, hashes_of
from buildkit.wheelhouse.make import WheelMaker, normalised, with_published_wheel
from buildkit.wheelhouse.output import counted
from buildkit.wheelhouse.record import Action, Origin, Package, PassedOver
from buildkit.wheelhouse.releases import Fix, Reason
from buildkit.wheelhouse.request import RELOCK, WheelhouseRequest, name_of
from buildkit.wheelhouse.resolve import Chosen, ReleaseResolver, open_resolver
from buildkit.wheelhouse.store import PackageFinder, WheelStore, is_tree

NUMPY = "numpy"
"""The one project whose ABI the audit reads from other projects' binaries."""

# The audit's rules that judge a wheel by the others of its set. No repair of it would help.
_RULES_OF_THE_SET = ("numpy-abi", "file-clash")


class SetAuditor:
    """Audits sets of stored wheels. The same set is read only once."""

    def __init__(self, context: Context, request: WheelhouseRequest, store: WheelStore) -> None:
        self._context, self._request, self.store = context, request, store
        self._reports: dict[tuple[Path, ...], Report] = {}
        self.numpy_limits: dict[Origin, SpecifierSet] = {}
        """The NumPy releases that each audited wheel can work with, by its origin."""

    def audit(self, packages: Sequence[Package]) -> dict[str, tuple[Finding, ...]]:
        """Return the findings by each package's name, with all the wheels judged together."""
        if not (paths := tuple(map(self.store.path, packages))):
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


def plan_packages(
    context: Context,
    request: WheelhouseRequest,
    finder: PackageFinder,
    maker: WheelMaker,
    auditor: SetAuditor,
    earlier: Sequence[Package] = (),
) -> list[Package]:
    """Choose each package's release and action, keeping the `earlier` releases where they fit.

    Raises one error that names all that stands in the way.
    """
    preferred = {each.name: each.version for each in earlier}
    context.step(f"Resolving for {request.profile.name} and Python {request.target.python}")
    with open_resolver(context, request, finder, preferred) as resolver:
        while True:  # until the audit rules out no more wheels
            chosen = resolver.resolve()
            in_parallel(finder.origin, [file.link for file in chosen.values()], DOWNLOADS_AT_ONCE)
            planned = _packages(resolver, finder, chosen)
            packages, rejected = _adapt_published(request, maker, auditor, planned)
            for name, reason in rejected.items():
                resolver.releases(name).reject(chosen[name], reason)
            conflicts = auditor.numpy_conflicts(packages)
            if not (rejected or _narrow_for_numpy(request, resolver, chosen, conflicts)):
                break
        _warn(context, request, resolver, chosen)
        problems = [*resolver.problems, *_missing_hashes(request, resolver, chosen)]
        for link, name in resolver.unbuilt.items():
            why = "only its build can tell its version, and what it requires"
            origin = finder.origin(link)
            packages.append(Package(name or origin.address, "", "build", why, origin))
        request.check_uv_sources(packages, maker.checkouts)
        problems += _impossible_builds(maker, resolver, chosen, packages)
    if problems:
        raise _no_wheels_error(request, problems)
    _check_names(request, packages)
    auditor.check(_to_audit(packages), only=_RULES_OF_THE_SET)  # before any build is paid for
    return packages


def _packages(
    resolver: ReleaseResolver, finder: PackageFinder, chosen: Chosen
) -> Iterator[Package]:
    """Yield a package for each chosen file, with the action that the file's name suggests."""
    needs, limits = resolver.needs(chosen, resolver.roots), resolver.limits(chosen)
    for name, file in sorted(chosen.items()):
        parents = {by for by, wanted in needs if name_of(wanted) == name} - {"", name}
        is_too_new = file in resolver.releases(name).too_new
        yield Package(
            name,
            str(file.version),
            "backport" if is_too_new else "take" if file.tags else "build",
            _reason_for_action(resolver, name, file, limits[name]),
            finder.origin(file.link),
            _passed_over(resolver, name, chosen, limits[name]),
            tuple(sorted(parents)),
            requires=() if file.tags else normalised(resolver.metadata(name, file).requirements),
        )


def _reason_for_action(
    resolver: ReleaseResolver, name: str, file: File, limit: SpecifierSet
) -> str:
    releases = resolver.releases(name)
    if file in releases.too_new:
        return releases.why_no_compatible_tag([file])
    if file.tags:
        is_pure = all(tag.platform == "any" for tag in file.tags)
        return "it is pure Python" if is_pure else "its wheel passes the audit"
    if releases.is_direct:
        return "it is given as source"
    lack, older = releases.why_no_wheel(file.version).text, releases.newest_wheel(limit)
    is_too_old = older and not releases.is_recent(older, limit)
    return f"{lack}; the last release with a fitting wheel is {older}" if is_too_old else lack


def _passed_over(
    resolver: ReleaseResolver, name: str, chosen: Chosen, limit: SpecifierSet
) -> PassedOver | None:
    """Return the newest release within `limit` and why it was not chosen, unless it was."""
    releases, taken = resolver.releases(name), chosen[name]
    if not (newest := releases.newest(limit)) or newest <= taken.version:
        return None
    for added, why in resolver.added_constraints.items():
        if added.name == name and not added.specifier.contains(newest, prereleases=True):
            return PassedOver(str(newest), why)
    is_kept = resolver.preferred.get(name) == str(taken.version)
    reason = "the earlier release is kept" if is_kept else "it does not fit the rest of the set"
    if file := releases.offered.get(newest):
        for wanted in resolver.requirements(name, file):
            other = chosen.get(name_of(wanted))
            is_unmet = other and not wanted.specifier.contains(other.version, prereleases=True)
            if is_unmet or resolver.is_unavailable(wanted):
                reason = f"it needs {wanted.name}{wanted.specifier}"
    elif newest not in releases.sdists:
        reason = f"{releases.why_no_wheel(newest)}, and {releases.why_no_sdist(newest)}"
    elif taken.tags:
        reason = releases.why_no_wheel(newest).text
    elif releases.recipe:
        reason = "the recipe does not know it"
    return PassedOver(str(newest), reason)


def _adapt_published(
    request: WheelhouseRequest, maker: WheelMaker, auditor: SetAuditor, planned: Iterable[Package]
) -> tuple[list[Package], dict[str, Reason]]:
    """Backport the wheels whose tags are too new, audit the set, and adapt those that fail.

    Returns the packages, and by its name why each wheel that could not be adapted is rejected.
    """
    packages = {each.name: each for each in planned}
    others, rejected = list(packages.values()), {}

    def adapt(package: Package) -> None:
        try:
            packages[package.name] = maker.repair_or_build(package, others)
        except CheckFailedError as error:
            rejected[package.name] = _why_rejected(maker, package, error)

    for package in (each for each in others if each.action == "backport"):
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
    """Return those that need no build, each with its backport or else its published wheel."""
    ready = (each for each in packages if each.action != "build")
    return [each if each.action == "backport" else with_published_wheel(each) for each in ready]


def _with_runtime(
    maker: WheelMaker, store: WheelStore, packages: Mapping[str, Package]
) -> list[Package]:
    """Return the packages in order, with the C++ runtime among them if any wheel requires it."""
    pins = {
        package.name: Requirement(text)
        for package in _to_audit(packages.values())
        for text in parse_metadata(read_metadata(store.path(package))).requirements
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


def _narrow_for_numpy(
    request: WheelhouseRequest,
    resolver: ReleaseResolver,
    chosen: Chosen,
    conflicts: Sequence[tuple[Package, SpecifierSet]],
) -> bool:
    """Narrow the resolver's choice for a wheel that cannot use the set's NumPy. Return if it did.

    NumPy is held to what the wheel was built for, if the requirements allow. Otherwise that wheel
    is ruled out. One that was built here, or that --take names, is left for the audit to judge.
    """
    for package, allowed in conflicts:
        built_for = f"was built for {NUMPY}{allowed}"
        if resolver.constrain(NUMPY, allowed, f"{package} {built_for}"):
            return True
        if package.action != "build" and package.name not in request.take:
            needed = f"{NUMPY}{resolver.limits(chosen)[NUMPY] or f' {chosen[NUMPY].version}'}"
            text = f"its wheel {built_for}, but the rest of the set needs {needed}"
            reason = Reason(text, Fix.OTHER_NUMPY)
            resolver.releases(package.name).reject(chosen[package.name], reason)
            return True
    return False


def _impossible_builds(
    maker: WheelMaker, resolver: ReleaseResolver, chosen: Chosen, packages: Sequence[Package]
) -> Iterator[Reason]:
    """Yield a problem for each build that the builder refuses to plan."""
    for package in (each for each in packages if each.action == "build"):
        try:
            maker.check_buildable(package)
        except InputError as error:
            file = chosen.get(package.name)
            fixes = resolver.releases(package.name).why_no_wheel(file.version).fixes if file else ()
            yield Reason(f"{package} must be built, since {package.reason}. But: {error}", *fixes)


def _missing_hashes(
    request: WheelhouseRequest, resolver: ReleaseResolver, chosen: Chosen
) -> Iterator[Reason]:
    """Yield a problem for each package without a hash. As in pip, one hash asks for all."""
    if not request.needs_hashes:
        return
    lines = list(zip(request.wanted, resolver.roots, strict=True))
    hashed = {name_of(root) for line, root in lines if line.hashes}
    hashed |= {name_of(line) for line in request.constraints if line.hashes}
    for by, wanted in resolver.needs(chosen, (root for line, root in lines if line.where)):
        if (name := name_of(wanted)) in chosen and name not in hashed:
            hashed.add(name)
            link, is_direct = chosen[name].link, resolver.releases(name).is_direct
            if not (is_direct and (is_tree(link) or hashes_of(link))):
                needed = f", which {by} needs," if by else ""
                yield Reason(f"{name} {chosen[name].version}{needed} has no hash", Fix.MISSING_HASH)


def _warn(
    context: Context, request: WheelhouseRequest, resolver: ReleaseResolver, chosen: Chosen
) -> None:
    """Warn of yanked files, and of options and extras that have no effect."""
    for name, file in chosen.items():
        if name in request.take and not file.tags:
            context.warn(f"--take names {name}, but {file.version} has no wheel for this target.")
        if file.link.is_yanked:
            context.warn(f"{filename_of(file.link)} is used, though it has been yanked.")
    for root in (each for each in resolver.roots if name_of(each) in chosen):
        file = chosen[name := name_of(root)]
        stated = canonicalize_name(" ".join(resolver.metadata(name, file).requirements))
        for extra in sorted(root.extras):
            if not any(f"{q}{canonicalize_name(extra)}{q}" in stated for q in "'\""):
                context.warn(f"{name} {file.version} requires nothing for an extra '{extra}'.")
    recipes = (resolver.releases(name).recipe for name in chosen)
    is_used = request.build or any(each and each.cuda for each in recipes)
    if request.settings.compute and request.profile.gpu.compute and not is_used:
        context.note("No recipe here builds for CUDA. To build a package for it, add --build NAME.")


def _check_names(request: WheelhouseRequest, packages: list[Package]) -> None:
    """Fail if --build or --take names a package that is not in the set."""
    names = {each.name for each in packages}
    for option, named in (("build", request.build), ("take", request.take)):
        for name in sorted(named - names):
            if all(each.version for each in packages):
                cause = f"--{option} names {name}, which is not in the set."
                raise InputError(cause, suggest(name, names))


def _no_wheels_error(request: WheelhouseRequest, problems: Sequence[Reason]) -> NoWheelsError:
    target = f"{request.profile.name} with Python {request.target.python}"
    cause = "\n- ".join([f"The requirements cannot be met on {target}:", *map(str, problems)])
    fixes = [fix.value for fix in Fix if any(fix in each.fixes for each in problems)]
    return NoWheelsError(cause, "\n".join([*fixes, "Nothing was built."]))
