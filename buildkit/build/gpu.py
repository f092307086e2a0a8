"""Whether a build is for GPUs, and with which toolkit."""

from pathlib import Path

from buildkit.build.source import Source
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.target.profile import Profile
from buildkit.toolchain.compilers import CompilerChoice, choose_compilers
from buildkit.toolchain.cuda_choice import CudaChoice, choose_cuda_if_possible


def plan_gpu(
    context: Context, source: Source, profile: Profile, *, insist: bool
) -> tuple[Source, CompilerChoice, CudaChoice | None]:
    """The source with its recipe's [cuda] applied, if the profile has GPUs that it can use.

    `insist` means that the caller named the GPUs. A profile may only describe a machine that has
    some, which is no reason to refuse a library for the CPU.
    """
    recipe, gpu = source.selection.recipe, profile.gpu
    for_cpu = source, choose_compilers(profile, recipe.needs.compilers), None
    if not (gpu.compute or gpu.cuda):
        return for_cpu
    if recipe.cuda is None and source.recipe_folder:
        if insist:
            raise InputError(
                f"The recipe {recipe.name} has no build for CUDA.",
                "Leave out --compute and --cuda, or add a [cuda] table to a copy of the recipe.",
            )
        context.note(f"The recipe {recipe.name} has no build for CUDA, so this is for the CPU.")
        return for_cpu
    if recipe.cuda is None and not (insist or _may_use_cuda(source.local)):
        return for_cpu
    chosen = recipe.with_variant(recipe.cuda)
    choice = choose_cuda_if_possible(
        context,
        profile,
        choose_compilers(profile, chosen.needs.compilers),
        insist=insist,
        accepted=chosen.needs.compilers,
        oldest=recipe.cuda.oldest if recipe.cuda else "0",
        libraries=recipe.cuda.libraries if recipe.cuda else (),
    )
    if choice is None:
        return for_cpu
    return source.with_recipe(chosen), choice[1], choice[0]


def _may_use_cuda(project: Path | None) -> bool:
    if project is None or not project.is_dir():
        return True  # an archive is not unpacked yet
    files = (*project.rglob("CMakeLists.txt"), *project.rglob("*.cmake"))
    return any(b"CUDA" in file.read_bytes() for file in files if file.is_file())
