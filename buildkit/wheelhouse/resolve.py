"""Give the resolver a wheelhouse's request: its lines, and what may be built of each project."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from buildkit.audit.system_libraries import CXX_RUNTIME
from buildkit.index.releases import Policy
from buildkit.index.resolve import Resolver
from buildkit.recipe.model import Recipe
from buildkit.wheelhouse.request import WheelhouseRequest, name_of
from buildkit.wheelhouse.store import PackageFinder


def open_resolver(
    request: WheelhouseRequest,
    finder: PackageFinder,
    preferred: Mapping[str, str],
    files: Collection[str],
    upgraded: Collection[str],
    ruled_out: Mapping[tuple[str, str], str],
) -> Resolver:
    """Return a resolver for the request. `plan_packages` describes the other arguments."""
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
            preferred="" if name in upgraded else preferred.get(name, ""),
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
