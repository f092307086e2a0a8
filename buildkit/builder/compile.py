"""From a prepared source tree to an unrepaired wheel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from buildkit.builder import backends
from buildkit.builder.configure import chosen_defines, configured, named_prefixes
from buildkit.builder.cross_tools import provide_tools
from buildkit.builder.gpu_check import check_gpu_code
from buildkit.builder.hooks import Build, call_hook
from buildkit.builder.library.packing import module_name, pack_library
from buildkit.builder.library.staging import stage
from buildkit.builder.openmp import check_openmp
from buildkit.builder.plan import Plan
from buildkit.builder.project import Project
from buildkit.builder.provisions import Provisions
from buildkit.builder.speed.ccache import CacheCounts
from buildkit.builder.speed.tuner import share_tools
from buildkit.builder.workspace import Workspace


@dataclass(frozen=True)
class Compiled:
    wheel: Path
    library_folders: tuple[Path, ...]
    """Where the shared libraries that it was linked against are."""
    cache: CacheCounts
    copied: Mapping[str, Path]
    """Libraries that are already in it, and where each came from."""


def compile_wheel(
    plan: Plan, workspace: Workspace, project: Project, provisions: Provisions
) -> Compiled:
    context = provisions.runner.context
    if plan.borrows_tools:
        provide_tools(context, plan, workspace)
    named = named_prefixes(chosen_defines(plan, workspace, project, provisions))
    folders = _library_folders(provisions, named)
    copied: Mapping[str, Path] = {}
    with configured(plan, workspace, project, provisions) as (job, cache):
        if plan.packs_library:
            build = Build(plan, provisions.toolchain, project.cmake_folder, workspace.build)
            wheel, copied = _library_wheel(job, build, workspace, (*plan.library_dirs, *folders))
        else:
            wheel = backends.make_wheel(job, workspace.empty("built"))
    check_openmp(wheel, workspace.build, plan.recipe.cmake.openmp_option, job.defines)
    if plan.cuda:
        check_gpu_code(wheel, plan.cuda.compute, required=plan.requires_gpu_code)
    share_tools(context, plan, workspace)
    return Compiled(wheel, folders, cache.counts(), copied)


def _library_wheel(
    job: backends.Job, build: Build, workspace: Workspace, search: Sequence[Path]
) -> tuple[Path, Mapping[str, Path]]:
    backends.run_cmake(job, job.recipe.cmake.targets)
    job.runner.context.step(f"Packaging {job.recipe.name}")
    (package := workspace.empty("library") / module_name(build.plan)).mkdir()
    stage(job, package)
    if build.plan.as_library:
        call_hook(build.plan, "arrange", build, package)
    return pack_library(build.plan, package, search, workspace.empty("built"))


def _library_folders(provisions: Provisions, named: list[Path]) -> tuple[Path, ...]:
    toolchain = provisions.toolchain
    folders = [prefix / name for prefix in named for name in ("lib", "lib64")]
    folders += [*provisions.dependencies.library_folders, *toolchain.runtime_folders()]
    folders += [provisions.libraries / "lib"] if provisions.libraries else []
    folders += toolchain.cuda.library_folders if toolchain.cuda else []
    return tuple(each for each in folders if each.is_dir())
