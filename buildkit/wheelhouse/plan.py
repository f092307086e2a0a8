"""Decide each package's release, and whether its wheel is taken, repaired, backported or built.

No package is compiled. But published wheels are downloaded, audited, repaired and backported here,
since one that cannot be changes which releases can be chosen. The audit also tells which NumPy
releases each wheel can work with. A dry run audits only the wheels that this machine has already.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from buildkit.audit.system_libraries import CXX_RUNTIME
from buildkit.core.context import Context
from buildkit.core.errors import InputError, NoWheelsError
from buildkit.core.process import in_parallel
from buildkit.index.client import DOWNLOADS_AT_ONCE, File, filename_of, hashes_of
from buildkit.index.finder import is_tree
from buildkit.index.releases import Fix, Policy, Reason
from buildkit.index.requirements import name_of
from buildkit.index.resolve import Chosen, Resolver
from buildkit.recipe.model import Recipe
from buildkit.wheelhouse.audit import NUMPY, SetAuditor, adapt_published
from buildkit.wheelhouse.gpu import VariantChooser
from buildkit.wheelhouse.make import WheelMaker, canonical_requirements
from buildkit.wheelhouse.record import Package, PassedOver
from buildkit.wheelhouse.request import WheelhouseRequest
from buildkit.wheelhouse.store import PackageFinder


def open_resolver(
    request: WheelhouseRequest,
    finder: PackageFinder,
    *,
    preferred: Mapping[str, str],
    files: Collection[str],
    upgraded: Collection[str],
    ruled_out: Mapping[tuple[str, str], str],
) -> Resolver:
    """Return a resolver for the request.

    The `preferred` versions are kept unless a requirement forces a change, each with the file that
    is named in `files`. The `upgraded` projects get their newest releases. `ruled_out` says, by
    name and version, why a release must not be chosen.
    """
    settings = finder.indexes.downloader.settings

    def policy(name: str) -> Policy:
        recipe = request.recipe_for(name)
        option = settings.pip_choice(name, "only-binary", "no-binary")
        return Policy(
            may_build=option != "only-binary",
            must_build=_why_must_build(request, name, recipe, option),
            newest=request.settings.newest,
            known_versions=recipe.versions if recipe else (),
            # --take asks for a wheel as it is, which pip refuses if its tag is too new.
            backport_platforms=() if name in request.take else request.backport_platforms,
            preferred=preferred.get(name, ""),
            preferred_files=files,
            upgrade=name in upgraded,
            ruled_out={version: why for (it, version), why in ruled_out.items() if it == name},
        )

    overrides = tuple(each.requirement for each in request.overrides)
    target = replace(request.target, overrides=overrides, excluded=request.excluded)
    placed = (each for each in request.overrides if each.requirement.url or each.hashes)
    resolver = Resolver(target, finder, policy, request.wanted, [*placed, *request.constraints])
    # No index has the C++ runtime, which a wheel that is already backported may require.
    if CXX_RUNTIME not in map(name_of, resolver.roots):
        resolver.leave_out(CXX_RUNTIME)
    return resolver


def _why_must_build(
    request: WheelhouseRequest, name: str, recipe: Recipe | None, pip_option: str
) -> str:
    """Return why no published wheel of any version will do, or nothing."""
    profile = request.profile
    if name in request.build:
        return "--build names it"
    if name in request.take:
        return ""
    if pip_option == "no-binary":
        return "--no-binary names it"
    if not recipe:
        return ""
    if request.settings.compute and profile.gpu.compute and recipe.cuda:
        return f"--compute asks for its GPU code for {', '.join(profile.gpu.compute)}"
    needs = (patch.when_lacking for patch in recipe.patches)
    if lacking := [each for each in needs if each and profile.limits.lacks(each)]:
        return f"its published wheels need {' and '.join(lacking)}, which {profile.name} lacks"
    return ""


def plan_packages(
    context: Context,
    request: WheelhouseRequest,
    resolver: Resolver,
    finder: PackageFinder,
    maker: WheelMaker,
    auditor: SetAuditor,
) -> tuple[list[Package], Chosen]:
    """Return each package with its action, and the files that the resolver has chosen.

    One error names all that stands in the way.
    """
    variants, is_dry_run = VariantChooser(context, request, resolver), request.settings.dry_run
    while True:  # until neither the GPUs nor the audit rule out any more wheels
        chosen = resolver.resolve()
        if variants.narrow(chosen):
            continue
        if unsuitable := list(variants.problems(chosen)):  # before gigabytes are downloaded
            raise _no_wheels_error(request, [*resolver.problems, *unsuitable])
        finder.download(it for it in chosen.values() if not (it.tags and is_dry_run))
        planned = _packages(resolver, finder, chosen)
        packages, rejected = adapt_published(request, maker, auditor, planned)
        for name, reason in rejected.items():
            resolver.releases(name).reject(chosen[name], reason)
        conflicts = auditor.numpy_conflicts(packages)
        if not (rejected or _narrow_for_numpy(request, resolver, chosen, conflicts)):
            break
    _warn(context, request, resolver, chosen)
    variants.advise(chosen)
    problems = [*resolver.problems, *_missing_hashes(request, resolver, chosen)]
    for link, name in resolver.unbuilt.items():
        why = "only its build can tell its version, and what it requires"
        origin = finder.origin(link)
        packages.append(Package(name or origin.address, "", "build", why, origin))
    request.check_uv_sources(packages, maker.checkouts)
    problems += _impossible_builds(maker, resolver, chosen, packages)
    if problems:
        raise _no_wheels_error(request, problems)
    auditor.check_before_building(packages)
    return packages, chosen


def _packages(resolver: Resolver, finder: PackageFinder, chosen: Chosen) -> Iterator[Package]:
    """Yield a package for each chosen file, with the action that the file's name suggests."""
    needs, limits = resolver.needs(chosen, resolver.roots), resolver.limits(chosen)
    sizes = dict(
        zip(chosen, in_parallel(finder.size, chosen.values(), DOWNLOADS_AT_ONCE), strict=True)
    )
    for name, file in sorted(chosen.items()):
        parents = {by for by, wanted in needs if name_of(wanted) == name} - {"", name}
        is_too_new = file in resolver.releases(name).too_new
        requires = () if file.tags else resolver.metadata(name, file).requirements
        yield Package(
            name,
            str(file.version),
            "backport" if is_too_new else "take" if file.tags else "build",
            _reason_for_action(resolver, name, file, limits[name]),
            finder.origin(file.link),
            _passed_over(resolver, name, chosen, limits[name]),
            tuple(sorted(parents)),
            requires=canonical_requirements(requires),
            released=f"{time:%Y-%m-%d}" if (time := file.uploaded) else "",
            size=sizes[name],
            downloaded=is_tree(file.link) or bool(finder.stored(file.link)),
        )


def _reason_for_action(resolver: Resolver, name: str, file: File, limit: SpecifierSet) -> str:
    releases = resolver.releases(name)
    if file in releases.too_new:
        return releases.why_no_compatible_tag([file])
    if file.tags:
        is_pure = all(tag.platform == "any" for tag in file.tags)
        return "it is pure Python" if is_pure else "it has a wheel for this target"
    if releases.is_direct:
        return "it is given as source"
    lack, older = releases.why_no_wheel(file.version).text, releases.newest_wheel(limit)
    is_too_old = older and not releases.is_recent(older, limit)
    return f"{lack}; the last release with a fitting wheel is {older}" if is_too_old else lack


def _passed_over(
    resolver: Resolver, name: str, chosen: Chosen, limit: SpecifierSet
) -> PassedOver | None:
    """Return the newest release within `limit` and why it was not chosen, unless it was.

    One that was ruled out counts too: it may be the cause of the older releases that set `limit`.
    """
    releases = resolver.releases(name)
    newest = releases.newest(releases.specifier)
    if newest not in releases.ruled_out:
        newest = releases.newest(limit)
    if newest and newest > chosen[name].version:
        return PassedOver(str(newest), resolver.why_not(name, newest, chosen))
    return None


def _narrow_for_numpy(
    request: WheelhouseRequest,
    resolver: Resolver,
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
    maker: WheelMaker, resolver: Resolver, chosen: Chosen, packages: Sequence[Package]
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
    request: WheelhouseRequest, resolver: Resolver, chosen: Chosen
) -> Iterator[Reason]:
    """Yield a problem for each package without a hash. As in pip, one hash asks for all."""
    if not request.needs_hashes:
        return
    lines = [*resolver.wanted, *request.constraints]
    hashed = {name_of(each) for each in lines if each.hashes or each.is_locked}
    in_files = (each.requirement for each in resolver.wanted if each.where)
    for by, wanted in resolver.needs(chosen, in_files):
        if (name := name_of(wanted)) in chosen and name not in hashed:
            hashed.add(name)
            link, is_direct = chosen[name].link, resolver.releases(name).is_direct
            if not (is_direct and (is_tree(link) or hashes_of(link))):
                needed = f", which {by} needs," if by else ""
                yield Reason(f"{name} {chosen[name].version}{needed} has no hash", Fix.MISSING_HASH)


def _warn(context: Context, request: WheelhouseRequest, resolver: Resolver, chosen: Chosen) -> None:
    """Warn of yanked files, and of options and extras that have no effect."""
    for name, file in chosen.items():
        if name in request.take and not file.tags:
            context.warn(f"--take names {name}, but {file.version} has no wheel for this target.")
        if file.link.is_yanked:
            context.warn(f"{filename_of(file.link)} is used, though it has been yanked.")
    for root in (each for each in resolver.roots if each.extras and name_of(each) in chosen):
        file = chosen[name := name_of(root)]
        stated = canonicalize_name(" ".join(resolver.metadata(name, file).requirements))
        for extra in sorted(root.extras):
            if not any(f"{q}{canonicalize_name(extra)}{q}" in stated for q in "'\""):
                context.warn(f"{name} {file.version} requires nothing for an extra '{extra}'.")


def _no_wheels_error(request: WheelhouseRequest, problems: Sequence[Reason]) -> NoWheelsError:
    target = f"{request.profile.name} with Python {request.target.python}"
    cause = "\n- ".join([f"The requirements cannot be met on {target}:", *map(str, problems)])
    fixes = [fix.value for fix in Fix if any(fix in each.fixes for each in problems)]
    return NoWheelsError(cause, "\n".join([*fixes, "Nothing was built."]))
