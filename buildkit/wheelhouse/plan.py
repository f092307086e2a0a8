"""Deciding for each package whether its wheel is taken, repaired or built. Nothing is compiled."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError, InputError, NoWheelsError, suggest
from buildkit.core.process import in_parallel
from buildkit.index.client import DOWNLOADS_AT_ONCE, File, filename_of, hashes_of
from buildkit.wheelhouse.make import NUMPY, Workshop, normalised
from buildkit.wheelhouse.record import Package, PassedOver
from buildkit.wheelhouse.request import Order, name_of
from buildkit.wheelhouse.resolve import Chosen, Resolver, open_resolver
from buildkit.wheelhouse.store import Supply, is_tree

# The audit's rules that judge a wheel by the others of its set. No repair of it would help.
_RULES_OF_THE_SET = ("numpy-abi", "file-clash")
# What to add to the message, by the words that show the need.
_CURES = {
    "given hashes": "Hashes that were made for another platform admit only its files: lock again "
    "for this one, or keep just the versions with --ignore-hashes.",
    "has no hash": "Once one requirement has a hash, all need one: add them, or pass "
    "--ignore-hashes.",
    "the rest of the set needs": "Loosen what limits NumPy, or use a release that was built for "
    "that NumPy.",
    "no index knows": "Check the names, and pip's index settings (pip config list).",
    "no source is published": "If the source is in a repository, require 'NAME @ git+URL@REF'. "
    "Or try another --python or --profile.",
    "fails the audit": "If the target has a library that a wheel needs, name it with --provided. "
    "--take NAME accepts a wheel whatever the audit finds.",
    "needs Python": "--python chooses another Python.",
    "no set of releases": "Loosen one of the requirements that conflict.",
    "no release matches": "Correct the version.",
}


def plan_packages(shop: Workshop, earlier: Sequence[Package] = ()) -> list[Package]:
    """Choose each package's release and action, keeping the `earlier` releases where they fit.

    Raises one error that names all that stands in the way.
    """
    context, order, supply = shop.context, shop.order, shop.supply
    preferred = {each.name: each.version for each in earlier}
    context.step(f"Resolving for {order.profile.name} and Python {order.target.python}")
    with open_resolver(context, order, supply, preferred) as resolver:
        packages = None
        while packages is None:
            chosen = resolver.resolve()
            in_parallel(supply.origin, [file.link for file in chosen.values()], DOWNLOADS_AT_ONCE)
            packages = _judged(resolver, shop, chosen, list(_packages(resolver, supply, chosen)))
        _warn(context, order, resolver, chosen)
        problems = [*resolver.problems, *_unhashed(order, resolver, chosen)]
        for link, name in resolver.unbuilt.items():
            reason = "only its build can tell its version, and what it requires"
            origin = supply.origin(link)
            packages.append(Package(name or origin.address, "", "build", reason, origin))
    order.check_uv_sources(packages, shop.checkouts)
    for each in packages:
        try:
            shop.check(each)
        except InputError as error:
            problems.append(f"{each} must be built, since {each.reason}. But: {error}")
    if problems:
        raise _refusal(order, problems)
    _check_names(order, packages)
    published = [shop.take(each) for each in packages if each.action != "build"]
    shop.check_together(published, only=_RULES_OF_THE_SET)  # before any build is paid for
    return packages


def _packages(resolver: Resolver, supply: Supply, chosen: Chosen) -> Iterator[Package]:
    needs, limits = resolver.needs(chosen, resolver.roots), resolver.limits(chosen)
    for name, file in sorted(chosen.items()):
        parents = {by for by, wanted in needs if name_of(wanted) == name} - {"", name}
        yield Package(
            name,
            str(file.version),
            "take" if file.tags else "build",
            _reason(resolver, name, file, limits[name]),
            supply.origin(file.link),
            _passed_over(resolver, name, chosen, limits[name]),
            tuple(sorted(parents)),
            requires=() if file.tags else normalised(resolver.metadata(name, file).requirements),
        )


def _reason(resolver: Resolver, name: str, file: File, limit: SpecifierSet) -> str:
    releases = resolver.releases(name)
    if file.tags:
        is_pure = all(tag.platform == "any" for tag in file.tags)
        return "it is pure Python" if is_pure else "its wheel passes the audit"
    if releases.is_direct:
        return "it is given as source"
    lack, older = releases.lack_of_wheel(file.version), releases.newest_wheel(limit)
    is_too_old = older and not releases.is_recent(older, limit)
    return f"{lack}; the last release with a fitting wheel is {older}" if is_too_old else lack


def _passed_over(
    resolver: Resolver, name: str, chosen: Chosen, limit: SpecifierSet
) -> PassedOver | None:
    releases, taken = resolver.releases(name), chosen[name]
    if not (newest := releases.newest(limit)) or newest <= taken.version:
        return None
    for held, why in resolver.held.items():
        if held.name == name and not held.specifier.contains(newest, prereleases=True):
            return PassedOver(str(newest), why)
    is_kept = resolver.preferred.get(name) == str(taken.version)
    reason = "the earlier release is kept" if is_kept else "it does not fit the rest of the set"
    if file := releases.offered.get(newest):
        for wanted in resolver.requirements(name, file):
            other = chosen.get(name_of(wanted))
            is_unmet = other and not wanted.specifier.contains(other.version, prereleases=True)
            if is_unmet or resolver.is_unavailable(wanted):
                reason = f"it needs {wanted.name}{wanted.specifier}"
    elif newest not in releases.sources:
        reason = f"{releases.lack_of_wheel(newest)}, and {releases.lack_of_source(newest)}"
    elif taken.tags:
        reason = releases.lack_of_wheel(newest)
    elif releases.recipe:
        reason = "the recipe does not know it"
    return PassedOver(str(newest), reason)


def _judged(
    resolver: Resolver, shop: Workshop, chosen: Chosen, packages: list[Package]
) -> list[Package] | None:
    """With the repairs that the audit calls for, or None if the releases must be chosen again."""
    published = [each for each in packages if each.action == "take"]
    faults = shop.faults([shop.take(each) for each in published], ignoring=_RULES_OF_THE_SET)
    is_settled, judged = True, []
    for package in packages:
        if fault := faults.get(package.name):
            what = f"{Path(fault.file).name} {fault.message}"
            try:
                package = shop.repair(replace(package, action="repair", reason=what))
            except CheckFailedError:
                reason = f"its wheel fails the audit: {what}"
                resolver.releases(package.name).reject(chosen[package.name], reason)
                is_settled = False
        judged.append(package)
    return judged if is_settled and _suit_numpy(resolver, shop, chosen, judged) else None


def _suit_numpy(
    resolver: Resolver, shop: Workshop, chosen: Chosen, packages: list[Package]
) -> bool:
    """Return whether the wheels can use the set's NumPy. If not, narrow the resolver's choice.

    NumPy is held to what a wheel was built for, if the requirements allow. Otherwise that wheel is
    ruled out. One that was built here, or that --take names, is left for the audit to judge.
    """
    for package, allowed in shop.numpy_conflicts(packages):
        built_for = f"was built for {NUMPY}{allowed}"
        if resolver.hold(NUMPY, allowed, f"{package} {built_for}"):
            return False
        if package.action != "build" and package.name not in shop.order.choices.take:
            needed = f"{NUMPY}{resolver.limits(chosen)[NUMPY] or f' {chosen[NUMPY].version}'}"
            reason = f"its wheel {built_for}, but the rest of the set needs {needed}"
            resolver.releases(package.name).reject(chosen[package.name], reason)
            return False
    return True


def _unhashed(order: Order, resolver: Resolver, chosen: Chosen) -> Iterator[str]:
    """As in pip, with one hash everything that the files lead to must have one."""
    if not order.needs_hashes:
        return
    lines = list(zip(order.wanted, resolver.roots, strict=True))
    hashed = {name_of(root) for line, root in lines if line.hashes}
    hashed |= {name_of(line) for line in order.constraints if line.hashes}
    for by, wanted in resolver.needs(chosen, (root for line, root in lines if line.where)):
        if (name := name_of(wanted)) in chosen and name not in hashed:
            hashed.add(name)
            link, is_direct = chosen[name].link, resolver.releases(name).is_direct
            if not (is_direct and (is_tree(link) or hashes_of(link))):
                yield f"{name} {chosen[name].version}{by and f', which {by} needs,'} has no hash"


def _warn(context: Context, order: Order, resolver: Resolver, chosen: Chosen) -> None:
    for name, file in chosen.items():
        if name in order.choices.take and not file.tags:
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
    is_used = order.choices.build or any(each and each.cuda for each in recipes)
    if order.choices.compute and order.profile.gpu.compute and not is_used:
        context.note("No recipe here builds for CUDA. To build a package for it, add --build NAME.")


def _check_names(order: Order, packages: list[Package]) -> None:
    names = {each.name for each in packages}
    for option in ("build", "take"):
        for name in sorted(set(getattr(order.choices, option)) - names):
            if all(each.version for each in packages):
                cause = f"--{option} names {name}, which is not in the set."
                raise InputError(cause, suggest(name, names))


def _refusal(order: Order, problems: list[str]) -> NoWheelsError:
    cause = "\n- ".join(
        [
            f"The requirements cannot be met on {order.profile.name} with Python "
            f"{order.target.python}:",
            *problems,
        ]
    )
    cures = [cure for words, cure in _CURES.items() if words in cause]
    return NoWheelsError(cause, "\n".join([*cures, "Nothing was built."]))
