"""Which of a recipe's variants a build takes: its library, a cross build, CUDA, its features."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from buildkit.builder.settings import Settings
from buildkit.builder.source.archives import member_names
from buildkit.builder.source.resolve import Source
from buildkit.core.context import Context
from buildkit.core.errors import InputError, suggest
from buildkit.recipe.model import Feature, Recipe
from buildkit.target.profile import Profile
from buildkit.toolchain.compilers import CompilerChoice, choose_compilers
from buildkit.toolchain.cuda import CudaChoice, choose_cuda


@dataclass(frozen=True)
class Variants:
    recipe: Recipe
    """With those that apply merged in."""
    profile: Profile
    compiler: CompilerChoice
    cuda: CudaChoice | None
    features: tuple[str, ...]


def choose_variants(
    context: Context, settings: Settings, source: Source, profile: Profile, *, use_gpus: bool
) -> Variants:
    """Without `use_gpus`, GPUs that only the profile has are passed over."""
    as_library, named_gpus = settings.as_library, settings.names_gpus
    recipe = source.selection.recipe
    if recipe.architectures and profile.arch not in recipe.architectures:
        raise InputError(
            f"The recipe {recipe.name} builds only for {' and '.join(recipe.architectures)}.",
            "Choose another profile.",
        )
    if as_library and source.recipe_folder and recipe.library is None:
        raise InputError(
            f"The recipe {recipe.name} has no [library] table.", "Use 'buildkit wheel' for it."
        )
    for variant, applies in (
        (recipe.library, as_library or recipe.wheel == "library"),
        (recipe.cross, profile.is_cross),
        (recipe.musl, profile.libc.kind == "musl"),
    ):
        recipe = recipe.with_variant(variant if applies else None)
    chosen = _named_features(recipe, settings.features)
    gpu = None
    use_gpus = use_gpus or named_gpus or bool(profile.gpu.cuda)
    if use_gpus and _wants_gpu(context, source, profile, named_gpus):
        for_gpu = recipe.with_variant(recipe.cuda)
        libraries = [name for each in chosen.values() for name in each.cuda_libraries]
        try:
            gpu = choose_cuda(
                context,
                profile,
                choose_compilers(profile, for_gpu.needs.compilers),
                accepted=for_gpu.needs.compilers,
                oldest=recipe.cuda.oldest if recipe.cuda else "0",
                libraries=(*(recipe.cuda.libraries if recipe.cuda else ()), *libraries),
            )
            recipe = for_gpu
        except InputError:
            if named_gpus or profile.gpu.cuda or recipe.cuda or _has_cuda_code(source):
                raise
    chosen = _settle_features(recipe, profile, chosen, for_gpu=gpu is not None)
    for feature in chosen.values():
        recipe = recipe.with_variant(feature)
        if feature.cpu:
            needs = recipe.needs.model_copy(update={"cpu": feature.cpu})
            recipe = recipe.model_copy(update={"needs": needs})
            profile = profile.model_copy(update={"cpu": profile.cpu or feature.cpu})
    cuda, compiler = gpu or (None, choose_compilers(profile, recipe.needs.compilers))
    return Variants(recipe, profile, compiler, cuda, tuple(sorted(chosen)))


def _named_features(recipe: Recipe, typed: Sequence[str]) -> dict[str, Feature]:
    known = {name.lower(): name for name in recipe.features}
    words = re.findall(r"[^\s,;]+", (typed if isinstance(typed, str) else ",".join(typed)).lower())
    for word in words:
        if word not in known:
            cure = suggest(word, known) if known else "It has none; leave the option out."
            raise InputError(f"{recipe.name} has no feature '{word}'.", cure)
    return {name: each for name, each in recipe.features.items() if name.lower() in words}


def _settle_features(
    recipe: Recipe, profile: Profile, named: dict[str, Feature], *, for_gpu: bool
) -> dict[str, Feature]:
    """Those named, and the one for the profile's CPU level."""
    for name, feature in named.items():
        if feature.cuda and not for_gpu:
            raise InputError(f"The feature {name} needs CUDA.", "Name the GPUs with --compute.")
        if feature.cuda is False and for_gpu:
            raise InputError(
                f"The feature {name} is not for CUDA.", "Leave it out, or pass --compute none."
            )
    if len(levels := [name for name, each in named.items() if each.cpu]) > 1:
        raise InputError(f"The features {' and '.join(levels)} exclude each other.", "Name one.")
    if levels or not profile.cpu:
        return named
    return named | {
        name: each
        for name, each in recipe.features.items()
        if each.cpu == profile.cpu and each.cuda in (None, for_gpu)
    }


def _wants_gpu(context: Context, source: Source, profile: Profile, named_gpus: bool) -> bool:
    recipe = source.selection.recipe
    if not (profile.gpu.compute or profile.gpu.cuda):
        return False
    if source.recipe_folder is None:
        is_folder = source.local is not None and source.local.is_dir()
        return named_gpus or not is_folder or _has_cuda_code(source)
    if recipe.cuda is None and named_gpus:
        raise InputError(
            f"The recipe {recipe.name} has no build for CUDA.",
            "Leave out --compute and --cuda, or add a [cuda] table to a copy of the recipe.",
        )
    if recipe.cuda is None:
        context.note(f"The recipe {recipe.name} has no build for CUDA, so this is for the CPU.")
    return recipe.cuda is not None


def _has_cuda_code(source: Source) -> bool:
    """Whether the project has a .cu file. One that is not fetched yet is planned again later."""
    if not (project := source.local or source.fetched):
        return False
    if not project.is_dir():
        return any(name.endswith(".cu") for name in member_names(project))
    for _, folders, files in os.walk(project / source.part):
        folders[:] = [name for name in folders if name[0] != "." and name != "site-packages"]
        if any(name.endswith(".cu") for name in files):
            return True
    return False
