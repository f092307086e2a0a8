"""Choose a build's variant (library, GPUs, features), and merge the recipe's tables for it."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from buildkit.builder.settings import Settings
from buildkit.builder.source.archives import member_names, read_top_file
from buildkit.builder.source.resolve import Source
from buildkit.core.context import Context
from buildkit.core.errors import InputError, suggest
from buildkit.core.files import text_if_readable
from buildkit.cuda.gpus import Compute, parse_compute
from buildkit.recipe.model import Feature, Recipe
from buildkit.target.profile import Profile
from buildkit.toolchain.compilers import CompilerChoice, choose_compilers
from buildkit.toolchain.cuda import CudaChoice, choose_cuda

_BUILD_SCRIPTS = ("CMakeLists.txt", "meson.build", "setup.py")
_FINDS_CUDA = re.compile(
    r"""(?mx) ^[^#\n]* (
        (?i:find_package) \s*\(\s* CUDA(Toolkit)?\b | (?i:project) \s*\([^)]*\sCUDA[\s)]
        | dependency \s*\(\s* 'cuda' | \bCUDAExtension\b | \bCUDA_(HOME|PATH)\b | \bcudart\b )"""
)


@dataclass(frozen=True)
class Variant:
    """What sets a build apart from the plain wheel of the same recipe, profile and Python."""

    as_library: bool
    compute: Sequence[Compute]
    """With none, the build is for the CPU."""
    features: Collection[str]

    @property
    def words(self) -> list[str]:
        """Name it, as a lock file does."""
        library = ["library"] if self.as_library else []
        return [*library, *map(str, self.compute), *sorted(self.features)]


@dataclass(frozen=True)
class AppliedVariant:
    """The recipe and the profile with a variant merged in, and the compilers that it needs."""

    recipe: Recipe
    profile: Profile
    compiler: CompilerChoice
    cuda: CudaChoice | None


def choose_variant(
    context: Context, settings: Settings, source: Source, profile: Profile, *, use_gpus: bool
) -> Variant:
    """Choose the GPUs and the features, which are the same for every release of a project.

    Without `use_gpus`, GPUs that the profile merely lists are passed over.
    """
    recipe = source.selection.recipe
    if recipe.architectures and profile.arch not in recipe.architectures:
        raise InputError(
            f"The recipe {recipe.name} builds only for {' and '.join(recipe.architectures)}.",
            "Choose another profile.",
        )
    if settings.as_library and source.recipe_folder and recipe.library is None:
        raise InputError(
            f"The recipe {recipe.name} has no [library] table.", "Use 'buildkit wheel' for it."
        )
    named = _named_features(recipe, settings.features)
    use_gpus = use_gpus or settings.names_gpus or bool(profile.gpu.cuda)
    for_gpu = use_gpus and _wants_gpu(context, source, profile, settings.names_gpus)
    if for_gpu and not profile.gpu.compute:  # a toolkit alone, which this refuses with the reason
        choose_cuda(context, profile, choose_compilers(profile, recipe.needs.compilers))
    features = _with_cpu_feature(recipe, profile, named, for_gpu=for_gpu)
    compute = parse_compute(profile.gpu.compute) if for_gpu else ()
    return Variant(settings.as_library, compute, tuple(features))


def apply_variant(
    context: Context, settings: Settings, source: Source, profile: Profile, variant: Variant
) -> AppliedVariant:
    """Merge the recipe's tables for the variant and the target, and choose the compilers.

    If no toolkit supports the profile's GPUs, a project that does not use CUDA is built without.
    """
    recipe = source.selection.recipe
    for table, applies in (
        (recipe.library, variant.as_library or recipe.wheel == "library"),
        (recipe.cross, profile.is_cross),
        (recipe.musl, profile.libc.kind == "musl"),
    ):
        recipe = recipe.with_variant(table if applies else None)
    features = [recipe.features[name] for name in variant.features]
    gpu = None
    if variant.compute:
        for_gpu = recipe.with_variant(recipe.cuda)
        libraries = [name for feature in features for name in feature.cuda_libraries]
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
            if settings.names_gpus or profile.gpu.cuda or recipe.cuda or _uses_cuda(source):
                raise
    for feature in features:
        recipe = recipe.with_variant(feature)
        if feature.cpu:
            needs = recipe.needs.model_copy(update={"cpu": feature.cpu})
            recipe = recipe.model_copy(update={"needs": needs})
            profile = profile.model_copy(update={"cpu": profile.cpu or feature.cpu})
    cuda, compiler = gpu or (None, choose_compilers(profile, recipe.needs.compilers))
    return AppliedVariant(recipe, profile, compiler, cuda)


def _named_features(recipe: Recipe, typed: Sequence[str]) -> dict[str, Feature]:
    """Return the features that the user has named, or fail on one that the recipe lacks."""
    known = {name.lower(): name for name in recipe.features}
    words = re.findall(r"[^\s,;]+", (typed if isinstance(typed, str) else ",".join(typed)).lower())
    for word in words:
        if word not in known:
            fix = suggest(word, known) if known else "It has none; leave the option out."
            raise InputError(f"{recipe.name} has no feature '{word}'.", fix)
    return {name: each for name, each in recipe.features.items() if name.lower() in words}


def _with_cpu_feature(
    recipe: Recipe, profile: Profile, named: dict[str, Feature], *, for_gpu: bool
) -> dict[str, Feature]:
    """Return the named features and the one for the profile's CPU level. Fail if they conflict."""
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
    """Return whether to build with CUDA. A project that is not at hand is offered it."""
    recipe = source.selection.recipe
    if not (profile.gpu.compute or profile.gpu.cuda):
        return False
    if source.recipe_folder is None:
        is_folder = source.local is not None and source.local.is_dir()
        return named_gpus or not is_folder or _uses_cuda(source)
    if recipe.cuda is None and named_gpus:
        raise InputError(
            f"The recipe {recipe.name} has no build for CUDA.",
            "Leave out --compute and --cuda, or add a [cuda] table to a copy of the recipe.",
        )
    if recipe.cuda is None:
        context.note(f"The recipe {recipe.name} has no build for CUDA, so this is for the CPU.")
    return recipe.cuda is not None


def _uses_cuda(source: Source) -> bool:
    """Return whether the project has a .cu file, or a build script that looks for the toolkit."""
    if not (project := source.local or source.fetched):
        return False
    if not project.is_dir():
        scripts = (read_top_file(project, name).decode(errors="replace") for name in _BUILD_SCRIPTS)
        has_kernels = any(name.endswith(".cu") for name in member_names(project))
        return has_kernels or any(map(_FINDS_CUDA.search, scripts))
    for parent, folders, files in os.walk(project / source.part):
        # CMakeFiles has the .cu file with which an earlier build has tried the compiler.
        skipped = ("site-packages", "CMakeFiles")
        folders[:] = [name for name in folders if name[0] != "." and name not in skipped]
        for name in files:
            is_script = name in _BUILD_SCRIPTS or name.endswith(".cmake")
            text = text_if_readable(Path(parent, name)) if is_script else ""
            if name.endswith(".cu") or _FINDS_CUDA.search(text):
                return True
    return False
