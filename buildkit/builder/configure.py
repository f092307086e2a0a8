"""From a prepared source tree to a job that is ready to compile, with its caches and workers."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from buildkit.builder import backends
from buildkit.builder.hooks import Build, call_hook
from buildkit.builder.plan import Plan
from buildkit.builder.project import Project
from buildkit.builder.provisions import Provisions
from buildkit.builder.runner import Runner
from buildkit.builder.speed.ccache import CompilerCache, compiler_cache
from buildkit.builder.speed.distcc import distributed
from buildkit.builder.speed.tuner import write_tuning
from buildkit.builder.tree import header_names_digest
from buildkit.builder.workspace import Workspace
from buildkit.core.errors import UnavailableError
from buildkit.core.files import read_text, write_script

# Rpaths inside the build folder are relative, so Conan's libraries are reached through it.
_CONAN_LINK = "buildkit-conan"


@contextmanager
def configured(
    plan: Plan, workspace: Workspace, project: Project, provisions: Provisions
) -> Iterator[tuple[backends.Job, CompilerCache]]:
    runner, toolchain = provisions.runner, provisions.toolchain
    chosen = chosen_defines(plan, workspace, project, provisions)
    headers = header_names_digest(workspace.tree)
    workspace.prepare_build(
        everything=(
            (chosen, toolchain.identity, toolchain.compilers, toolchain.sysroot, toolchain.cuda),
            (provisions.dependencies, headers, plan.epoch, plan.tuning, workspace.folder),
        ),
        # Another release of buildkit may pass other variables.
        settings=(provisions.environment, toolchain.link_flags, metadata.version("buildkit-ml")),
    )
    defines = _all_defines(plan, workspace, provisions, chosen)
    _provide_programs(runner, plan, workspace.build)
    runner = runner.with_path(workspace.build / "bin") if plan.recipe.cmake.programs else runner
    runner = distributed(runner, plan, workspace, toolchain.compilers)
    with compiler_cache(runner, plan, workspace, toolchain, headers) as cache:
        python = provisions.environment.python
        yield (
            backends.Job(plan.recipe, project, cache.runner, python, defines, workspace.build),
            cache,
        )


def chosen_defines(
    plan: Plan, workspace: Workspace, project: Project, provisions: Provisions
) -> dict[str, str]:
    """The recipe's, with their placeholders filled in, and then the user's."""
    places = {"recipe": plan.source.recipe_folder or project.folder, "tools": workspace.tools}
    places |= {"libraries": provisions.libraries} if provisions.libraries else {}
    places |= {"cuda": cuda.target} if (cuda := provisions.toolchain.cuda) else {}
    chosen = {key: backends.expand(value, places) for key, value in plan.defines.items()}
    build = Build(plan, provisions.toolchain, project.cmake_folder, workspace.build)
    chosen.update(call_hook(plan, "defines", build) or {})
    return chosen | dict(plan.user_defines)


def named_prefixes(defines: Mapping[str, str]) -> list[Path]:
    return [Path(each) for each in defines.get("CMAKE_PREFIX_PATH", "").split(";") if each]


def _all_defines(
    plan: Plan, workspace: Workspace, provisions: Provisions, chosen: Mapping[str, str]
) -> dict[str, str]:
    context, environment = provisions.runner.context, provisions.environment
    prefixes = named_prefixes(chosen)
    defines = {
        "CMAKE_TOOLCHAIN_FILE": str(provisions.files.cmake_toolchain),
        # CMake leaves room for the build's rpath, so its length would shape the installed file.
        "CMAKE_BUILD_RPATH_USE_ORIGIN": "ON",
        "FETCHCONTENT_UPDATES_DISCONNECTED": "ON" if context.offline else "OFF",
        **environment.cmake_defines(),
    }
    if conan := provisions.dependencies.cmake_prefix:
        (link := workspace.build / _CONAN_LINK).unlink(missing_ok=True)
        link.symlink_to(workspace.folder / "conan")
        prefixes.append(link / conan)
        # Conan writes config files, which CMake's own Find modules would otherwise hide.
        defines["CMAKE_FIND_PACKAGE_PREFER_CONFIG"] = "ON"
    prefixes += filter(None, (provisions.libraries, environment.site_packages))
    defines |= {**chosen, "CMAKE_PREFIX_PATH": ";".join(map(str, prefixes))}
    if plan.tuning:
        defines["CMAKE_PROJECT_INCLUDE"] = str(write_tuning(context, plan, workspace))
    return defines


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
