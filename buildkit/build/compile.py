"""From a prepared source tree to an unrepaired wheel."""

import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import cmake
import ninja

from buildkit.build import backends, conan
from buildkit.build.openmp import check_openmp
from buildkit.build.plan import Plan
from buildkit.build.project import Project
from buildkit.build.runner import Runner
from buildkit.build.venv import BuildEnvironment, get_environment
from buildkit.build.workspace import Workspace
from buildkit.core import conda, process
from buildkit.core.context import Context
from buildkit.core.errors import UnavailableError
from buildkit.core.files import read_text, write_if_changed
from buildkit.toolchain.pythons import get_python
from buildkit.toolchain.render import build_variables, write_files
from buildkit.toolchain.toolchain import Toolchain, get_toolchain


@dataclass(frozen=True)
class Compiled:
    wheel: Path
    library_folders: tuple[Path, ...]
    """Where the shared libraries that it was linked against are."""


def compile_wheel(context: Context, plan: Plan, workspace: Workspace, project: Project) -> Compiled:
    recipe = plan.recipe
    toolchain = get_toolchain(context, plan.profile, plan.compiler, plan.libc)
    if recipe.needs.runs_tools:
        # Its tools must run here. The repair step gives the wheel's own files these settings.
        toolchain = replace(toolchain, loader_flags=(), rpath_flags=())
    (workspace.folder / "toolchain").mkdir(exist_ok=True)
    files = write_files(toolchain, workspace.folder / "toolchain")
    runner = _runner(context, plan, workspace, toolchain)
    environment = _environment(runner, plan, project)

    dependencies = conan.Dependencies()
    if wanted := conan.wanted_by(recipe.conan, project):
        dependencies = conan.install(
            runner,
            wanted,
            profiles=files,
            recipe_folders=[each for each in (project.folder, plan.source.recipe_folder) if each],
            output=workspace.folder / "conan",
            jobs=plan.jobs,
        )
    runner = runner.with_path(environment.python.parent, *dependencies.program_folders)
    # For builds within the build, such as ExternalProject's, which get none of our arguments.
    runner = runner.with_env(build_variables(toolchain, files))

    places = {"recipe": plan.source.recipe_folder or project.folder}
    defines = {
        "CMAKE_TOOLCHAIN_FILE": str(files.cmake_toolchain),
        # Conan writes config files, which CMake's own Find modules would otherwise hide.
        **({"CMAKE_FIND_PACKAGE_PREFER_CONFIG": "ON"} if wanted else {}),
        **environment.cmake_defines(),
        **{key: backends.expand(value, places) for key, value in plan.defines.items()},
        **plan.user_defines,
    }
    named = [Path(each) for each in defines.get("CMAKE_PREFIX_PATH", "").split(";") if each]
    prefixes = [*named, *dependencies.cmake_prefixes, environment.site_packages]
    defines["CMAKE_PREFIX_PATH"] = ";".join(map(str, prefixes))
    build_folder = workspace.build_folder(defines, toolchain.identity, dependencies)
    defines.setdefault("FETCHCONTENT_UPDATES_DISCONNECTED", "ON" if context.offline else "OFF")
    _provide_programs(runner, plan, build_folder)
    job = backends.Job(recipe, project, runner, environment.python, defines, build_folder)
    wheel = backends.make_wheel(job, workspace.empty("built"))
    check_openmp(wheel, build_folder, recipe.cmake.openmp_option, defines)
    libraries = [prefix / name for prefix in named for name in ("lib", "lib64")]
    libraries += [*dependencies.library_folders, *toolchain.compilers.runtime_folders()]
    return Compiled(wheel, tuple(folder for folder in libraries if folder.is_dir()))


def _runner(context: Context, plan: Plan, workspace: Workspace, toolchain: Toolchain) -> Runner:
    # Links, because these two may share a folder with anything else that the user has installed.
    programs = workspace.empty("bin")
    (programs / "cmake").symlink_to(Path(cmake.CMAKE_BIN_DIR, "cmake"))
    (programs / "ninja").symlink_to(Path(ninja.BIN_DIR, "ninja"))
    tools = [conda.environment(context, name, [name]) / "bin" for name in plan.recipe.needs.tools]
    env = process.clean_environment(
        programs,
        *tools,
        toolchain.make.parent,
        HOME=str(workspace.empty("home")),
        TMPDIR=str(workspace.empty("tmp")),
        CMAKE_GENERATOR="Ninja",
        CMAKE_BUILD_PARALLEL_LEVEL=str(plan.jobs),
        # With paths relative to the workspace, builds in other workspaces hit the same entries.
        CCACHE_BASEDIR=str(workspace.folder),
        CCACHE_DEPEND="1",  # or a miss would preprocess each file twice
        CCACHE_IGNOREOPTIONS=" ".join(plan.recipe.cmake.ccache_ignores),
        GIT_CEILING_DIRECTORIES=str(workspace.folder),
        GIT_OPTIONAL_LOCKS="0",
        PYTHONDONTWRITEBYTECODE="1",
        PYTHONUNBUFFERED="1",
    )
    # Projects may download while they configure.
    network = {} if context.offline else process.network_environment()
    versioning = {key: os.environ[key] for key in os.environ if key.startswith("SETUPTOOLS_SCM_")}
    return Runner(context, workspace.log, env | network | versioning)


def _environment(runner: Runner, plan: Plan, project: Project) -> BuildEnvironment:
    context, stated = runner.context, plan.recipe.needs.python
    python = get_python(context, plan.python)
    if stated is not None:
        return get_environment(context, python, stated)
    environment = get_environment(context, python, project.requires)
    runner = runner.with_path(environment.python.parent)
    more = backends.dynamic_requirements(runner, project, environment.python)
    return get_environment(context, python, {*project.requires, *more})


def _provide_programs(runner: Runner, plan: Plan, build_folder: Path) -> None:
    for place, name in plan.recipe.cmake.programs.items():
        destination = build_folder / place
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.unlink(missing_ok=True)
        script = plan.source.recipe_folder / name if plan.source.recipe_folder else None
        if script and script.is_file():
            write_if_changed(destination, read_text(script))
            destination.chmod(0o755)
        elif program := shutil.which(name, path=runner.env["PATH"]):
            destination.symlink_to(program)
        else:
            raise UnavailableError(
                f"The recipe needs the program {name}, and nothing supplies it.",
                "Add its package to 'tools' under [needs], or to 'tool_requires' under [conan].",
            )
