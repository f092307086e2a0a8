"""Everything that a build needs beside its source: toolchain, Python, tools and dependencies."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from buildkit.builder import backends, conan
from buildkit.builder.clones import redirect_clones
from buildkit.builder.machines import check_source
from buildkit.builder.paths import path_flags
from buildkit.builder.plan import Plan
from buildkit.builder.project import Project, stated_dependencies
from buildkit.builder.runner import Runner
from buildkit.builder.venv import BuildEnvironment, get_environment
from buildkit.builder.workspace import Workspace
from buildkit.core import conda, network, process
from buildkit.core.context import Context
from buildkit.core.programs import link_cmake_and_ninja
from buildkit.packages import group_name
from buildkit.toolchain.pythons import get_python, get_target_python
from buildkit.toolchain.render import Rendered, build_variables, write_files
from buildkit.toolchain.toolchain import Toolchain, get_toolchain


@dataclass(frozen=True)
class Provisions:
    toolchain: Toolchain
    files: Rendered
    environment: BuildEnvironment
    dependencies: conan.Dependencies
    runner: Runner
    """Has all of them on its PATH."""
    libraries: Path | None
    """The prefix with the target's libraries from conda-forge."""


def provide(context: Context, plan: Plan, workspace: Workspace, project: Project) -> Provisions:
    check_source(context, plan, project)
    toolchain = get_toolchain(context, plan.profile, plan.compiler, plan.libc, plan.cuda)
    if plan.recipe.needs.runs_tools:
        # Its tools must run here. The repair step gives the wheel's own files these settings.
        toolchain = replace(toolchain, loader_flags=(), rpath_flags=())
    runner = _runner(context, plan, workspace, toolchain)
    environment = _environment(runner, plan, project)
    flags = path_flags(context, workspace, toolchain, environment)
    toolchain = replace(toolchain, path_flags=flags)
    (workspace.folder / "toolchain").mkdir(exist_ok=True)
    files = write_files(toolchain, workspace.folder / "toolchain")

    dependencies = conan.Dependencies()
    if wanted := conan.wanted_by(plan.recipe.conan, project):
        dependencies = conan.install(
            runner,
            wanted,
            profiles=files,
            recipe_folders=[each for each in (project.folder, plan.source.recipe_folder) if each],
            output=workspace.folder / "conan",
            jobs=plan.jobs,
            path_flags=flags,
            remote=None if workspace.afresh else plan.servers.conan_remote,
            afresh=workspace.afresh and not context.offline,
        )
    runner = runner.with_path(environment.python.parent, *dependencies.program_folders)
    # For builds within the build, such as ExternalProject's, which get none of our arguments.
    runner = runner.with_path(files.wrappers).with_env(build_variables(toolchain, files))
    runner = redirect_clones(runner, plan, project).with_env(plan.recipe.cmake.environment)
    libraries = None
    if names := plan.recipe.needs.libraries:
        libraries = conda.environment(context, "-".join(names), names, arch=plan.profile.arch)
    return Provisions(toolchain, files, environment, dependencies, runner, libraries)


def dependencies_of(project: Project, workspace: Workspace, provisions: Provisions) -> list[str]:
    if (stated := stated_dependencies(project)) is not None:
        return stated
    python, folder = provisions.environment.python, workspace.empty("metadata")
    return backends.dynamic_dependencies(provisions.runner, project, python, folder)


def version_variables() -> dict[str, str]:
    """The caller's say in the project's version."""
    return {key: os.environ[key] for key in sorted(os.environ) if key.startswith("SETUPTOOLS_SCM_")}


def _runner(context: Context, plan: Plan, workspace: Workspace, toolchain: Toolchain) -> Runner:
    programs = link_cmake_and_ninja(workspace.empty("bin"))
    tools = [conda.environment(context, name, [name]) / "bin" for name in plan.recipe.needs.tools]
    env = process.clean_environment(
        programs,
        *tools,
        toolchain.make.parent,
        HOME=str(workspace.empty("home")),
        TMPDIR=str(workspace.empty("tmp")),
        CMAKE_GENERATOR="Ninja",
        CMAKE_BUILD_PARALLEL_LEVEL=str(plan.jobs),
        GIT_CEILING_DIRECTORIES=str(workspace.folder),
        GIT_OPTIONAL_LOCKS="0",
        PYTHONDONTWRITEBYTECODE="1",
        PYTHONHASHSEED="0",
        PYTHONUNBUFFERED="1",
        SOURCE_DATE_EPOCH=str(plan.epoch),
        TZ="UTC",
    )
    # Projects may download while they configure.
    env |= {} if context.offline else network.environment(context)
    return Runner(context, workspace.log, env | version_variables())


def _environment(runner: Runner, plan: Plan, project: Project) -> BuildEnvironment:
    context, stated = runner.context, plan.recipe.needs.python
    python = get_python(context, plan.python)
    target = (
        get_target_python(context, plan.python, plan.profile) if plan.profile.is_cross else None
    )
    if stated is not None:
        if plan.source.is_built_in and stated:
            context.ledger.carry_over(group_name("build", sorted(stated)))
        return get_environment(context, python, stated, target)
    environment = get_environment(context, python, project.requires, target)
    if plan.packs_library:
        return environment
    runner = runner.with_path(environment.python.parent)
    more = backends.dynamic_requirements(runner, project, environment.python)
    return get_environment(context, python, {*project.requires, *more}, target)
