"""From a prepared source tree to an unrepaired wheel."""

import shutil
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from buildkit.build import backends
from buildkit.build.openmp import check_openmp
from buildkit.build.plan import Plan
from buildkit.build.project import Project
from buildkit.build.provisions import Provisions
from buildkit.build.runner import Runner
from buildkit.build.speed.ccache import CacheCounts, compiler_cache
from buildkit.build.speed.distcc import distributed
from buildkit.build.speed.tuner import share_tools, write_tuning
from buildkit.build.tree import header_names_digest
from buildkit.build.workspace import Workspace
from buildkit.core.errors import UnavailableError
from buildkit.core.files import read_text, write_script

# Rpaths inside the build folder are relative, so Conan's libraries are reached through it.
_CONAN_LINK = "buildkit-conan"


@dataclass(frozen=True)
class Compiled:
    wheel: Path
    library_folders: tuple[Path, ...]
    """Where the shared libraries that it was linked against are."""
    cache: CacheCounts


def compile_wheel(
    plan: Plan, workspace: Workspace, project: Project, provisions: Provisions
) -> Compiled:
    recipe, runner = plan.recipe, provisions.runner
    toolchain, environment = provisions.toolchain, provisions.environment
    dependencies = provisions.dependencies

    places = {"recipe": plan.source.recipe_folder or project.folder}
    chosen = {key: backends.expand(value, places) for key, value in plan.defines.items()}
    chosen |= plan.user_defines
    headers = header_names_digest(workspace.tree)
    workspace.prepare_build(
        everything=(
            chosen,
            toolchain.identity,
            toolchain.compilers,
            toolchain.sysroot,
            toolchain.cuda,
            dependencies,
            headers,
            plan.epoch,
            plan.tuning,
        ),
        settings=(environment, metadata.version("buildkit-ml")),  # it may pass other variables
    )
    named = [Path(each) for each in chosen.get("CMAKE_PREFIX_PATH", "").split(";") if each]
    prefixes = [*named, environment.site_packages]
    defines = {
        "CMAKE_TOOLCHAIN_FILE": str(provisions.files.cmake_toolchain),
        # CMake leaves room for the build's rpath, so its length would shape the installed file.
        "CMAKE_BUILD_RPATH_USE_ORIGIN": "ON",
        "FETCHCONTENT_UPDATES_DISCONNECTED": "ON" if runner.context.offline else "OFF",
        **environment.cmake_defines(),
    }
    if dependencies.cmake_prefix:
        (link := workspace.build / _CONAN_LINK).unlink(missing_ok=True)
        link.symlink_to(workspace.folder / "conan")
        prefixes.insert(-1, link / dependencies.cmake_prefix)
        # Conan writes config files, which CMake's own Find modules would otherwise hide.
        defines["CMAKE_FIND_PACKAGE_PREFER_CONFIG"] = "ON"
    defines |= chosen | {"CMAKE_PREFIX_PATH": ";".join(map(str, prefixes))}
    if plan.tuning:
        defines["CMAKE_PROJECT_INCLUDE"] = str(write_tuning(runner.context, plan, workspace))
    _provide_programs(runner, plan, workspace.build)
    runner = runner.with_path(workspace.build / "bin") if recipe.cmake.programs else runner
    runner = distributed(runner, plan, workspace, toolchain.compilers)

    with compiler_cache(runner, plan, workspace, toolchain, headers) as cache:
        job = backends.Job(
            recipe, project, cache.runner, environment.python, defines, workspace.build
        )
        wheel = backends.make_wheel(job, workspace.empty("built"))
    check_openmp(wheel, workspace.build, recipe.cmake.openmp_option, defines)
    share_tools(runner.context, plan, workspace)
    libraries = [prefix / name for prefix in named for name in ("lib", "lib64")]
    libraries += [*dependencies.library_folders, *toolchain.compilers.runtime_folders()]
    libraries += toolchain.cuda.library_folders if toolchain.cuda else []
    return Compiled(wheel, tuple(each for each in libraries if each.is_dir()), cache.counts())


def _provide_programs(runner: Runner, plan: Plan, build_folder: Path) -> None:
    for place, name in plan.recipe.cmake.programs.items():
        destination = build_folder / place
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.unlink(missing_ok=True)
        script = plan.source.recipe_folder / name if plan.source.recipe_folder else None
        if script and script.is_file():
            write_script(destination, read_text(script))
        elif program := shutil.which(name, path=runner.env["PATH"]):
            destination.symlink_to(program)
        else:
            raise UnavailableError(
                f"The recipe needs the program {name}, and nothing supplies it.",
                "Add its package to 'tools' under [needs], or to 'tool_requires' under [conan].",
            )
