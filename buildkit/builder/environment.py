"""Everything that a build needs beside its source: toolchain, Python, tools and dependencies."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from buildkit.binary.wheel import parse_metadata
from buildkit.builder.backend import backend_of
from buildkit.builder.conan import installing as conan
from buildkit.builder.named_paths import named_paths
from buildkit.builder.native.cargo import RustBuild, prepare_rust
from buildkit.builder.native.fortran import with_fortran
from buildkit.builder.native.libraries import fetch_libraries
from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.posing import pose_as_target
from buildkit.builder.prefix_map import path_flags
from buildkit.builder.runner import Runner
from buildkit.builder.source.clones import redirect_clones
from buildkit.builder.source.project import Project
from buildkit.builder.source.tree import header_names_digest
from buildkit.builder.venv import Venv, get_venv
from buildkit.core import conda, network, process
from buildkit.core.context import Context
from buildkit.core.programs import find_patchelf, link_cmake_and_ninja
from buildkit.explain.failures import SourceMap
from buildkit.packages import group_name
from buildkit.toolchain.guard import guarded
from buildkit.toolchain.pythons import get_python
from buildkit.toolchain.render import (
    Rendered,
    build_variables,
    compiler_variables,
    write_files,
)
from buildkit.toolchain.toolchain import Toolchain, get_toolchain

MESON_BACKEND = "mesonpy"
# A setup.py that runs CMake may follow it with `make`, and may be older than CMake 4 allows.
_FOR_OWN_CMAKE = {
    "CMAKE_GENERATOR": "Unix Makefiles",
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
}


@dataclass(frozen=True)
class Environment:
    toolchain: Toolchain
    files: Rendered
    venv: Venv
    dependencies: conan.Dependencies
    runner: Runner
    """Has all of them on its PATH."""
    libraries: Path | None
    """The prefix with the target's libraries from conda-forge."""
    headers: str
    """Changes when the source gains or loses a header."""
    rust: RustBuild | None = None

    @property
    def library_folders(self) -> list[Path]:
        """Where the shared libraries are that a build may link against."""
        cuda, libraries = self.toolchain.cuda, self.libraries
        return [
            *self.dependencies.library_folders,
            *self.toolchain.runtime_folders(),
            *([libraries / "lib"] if libraries else []),
            *(cuda.library_folders if cuda else []),
        ]


def prepare_environment(
    context: Context,
    plan: Plan,
    workspace: Workspace,
    project: Project,
    proxy: Mapping[str, str] | None = None,
) -> Environment:
    """Fetch and set up all of it. `proxy` has variables for the project's own code alone."""
    toolchain = get_toolchain(context, plan.profile, plan.compiler, plan.libc, plan.cuda)
    libraries = fetch_libraries(context, plan, workspace)
    toolchain = libraries.searched_by(context, with_fortran(context, toolchain, project))
    by_cmake = is_cmake_build(plan, project)
    if plan.recipe.needs.runs_tools or not by_cmake:
        # Its tools must run here. The repair step gives the wheel's own files these settings.
        toolchain = replace(toolchain, loader_flags=(), rpath_flags=())
    toolchain = guarded(context, toolchain, named_paths(plan))
    runner = _runner(context, plan, workspace, toolchain)
    venv = _venv(context, plan, project)
    flags = path_flags(context, workspace, toolchain, venv, any_folder=not by_cmake)
    toolchain = replace(toolchain, path_flags=flags)
    (workspace.folder / "toolchain").mkdir(exist_ok=True)
    files = write_files(toolchain, workspace.folder / "toolchain")

    def install(wanted: Sequence[str], output: Path) -> conan.Dependencies:
        if not wanted:
            return conan.Dependencies()
        return conan.install(
            runner,
            wanted,
            profiles=files,
            recipe_folders=[each for each in (project.folder, plan.source.recipe_folder) if each],
            output=output,
            jobs=plan.jobs,
            path_flags=flags,
            remote=None if workspace.afresh else plan.servers.conan_remote,
            afresh=workspace.afresh and not context.offline,
        )

    dependencies = install(conan.wanted_by(plan.recipe.conan, project), workspace.folder / "conan")
    dependencies = dependencies.with_libraries(libraries.complete(install, toolchain.sysroot))
    runner = runner.with_path(files.wrappers, *dependencies.program_folders)
    if project.backend == MESON_BACKEND or toolchain.libraries:  # not every machine has it
        runner = runner.with_path(conda.program(context, "pkg-config").parent)
    if by_cmake:  # for builds within it, such as ExternalProject's, which get none of our arguments
        runner = runner.with_env(build_variables(toolchain, files))
    else:
        runner = runner.with_path(files.cc.parent).with_env(compiler_variables(toolchain, files))
        runner = runner.with_env(_FOR_OWN_CMAKE)
    if toolchain.cross:
        runner = runner.with_env({"BUILDKIT_RUN_ON_TARGET": str(files.run_on_target)})
    runner = redirect_clones(runner, plan.recipe.cmake, project.cmake_folder)
    runner, rust = prepare_rust(runner, plan, workspace, project, toolchain, files, venv)
    runner = _with_users_variables(runner, {**plan.environment, **(proxy or {})})
    headers = header_names_digest(workspace.tree)
    if more := _further_requirements(runner, plan, project, venv):
        venv = _venv(context, plan, project, *more)
        path_flags(context, workspace, toolchain, venv, any_folder=not by_cmake)
    runner = runner.with_path(venv.python.parent)
    prefix = libraries.fetched
    return Environment(toolchain, files, venv, dependencies, runner, prefix, headers, rust)


def is_cmake_build(plan: Plan, project: Project) -> bool:
    """Whether buildkit configures CMake itself, and so need not go through the environment."""
    return project.drives_cmake or bool(plan.recipe.cmake.targets) or not project.backend


def ask_for_dependencies(project: Project, environment: Environment) -> list[str]:
    """What the wheel will require, as the backend tells it."""
    runner, python = environment.runner, environment.venv.python
    with (
        runner.context.scratch() as scratch,
        backend_of(project.folder, python, runner, "Reading the dependencies") as backend,
    ):
        if not (folder := backend.prepare("wheel", scratch)):
            return []  # it could tell only by building the wheel
        return list(parse_metadata(Path(folder, "METADATA").read_bytes()).requirements)


def version_variables() -> dict[str, str]:
    """The caller's say in the project's version."""
    return {key: os.environ[key] for key in sorted(os.environ) if key.startswith("SETUPTOOLS_SCM_")}


def _runner(context: Context, plan: Plan, workspace: Workspace, toolchain: Toolchain) -> Runner:
    programs = link_cmake_and_ninja(workspace.empty("bin"))
    # Or a backend would require its wheel on some machines, and not on others.
    (programs / "patchelf").symlink_to(find_patchelf())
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
    env |= {"BUILDKIT_SLOT": str(context.job_slot)} if context.job_slot else {}
    # Projects may download while they configure.
    env |= {} if context.offline else network.environment(context)
    original = local if (local := plan.source.local) and local.is_dir() else workspace.tree
    source = SourceMap(workspace.tree, original, workspace.build)
    return Runner(context, workspace.log, env | version_variables(), source, plan.settings.secrets)


def _with_users_variables(runner: Runner, variables: Mapping[str, str]) -> Runner:
    """A PATH of the user's comes after the toolchain, and before the system's."""
    ours = runner.env["PATH"].removesuffix(os.pathsep + process.SYSTEM_PATH)
    search = filter(None, (ours, variables.get("PATH"), process.SYSTEM_PATH))
    return runner.with_env({**variables, "PATH": os.pathsep.join(search)})


def _venv(context: Context, plan: Plan, project: Project, *more: str) -> Venv:
    stated = plan.recipe.needs.python
    if stated and plan.source.is_built_in:
        context.ledger.carry_over(group_name("build", sorted(stated)))
    wanted = {*project.requires, *more} if stated is None else stated
    venv = get_venv(context, get_python(context, plan.python), wanted)
    if is_cmake_build(plan, project) and not plan.profile.is_cross:
        return venv
    return pose_as_target(context, venv, plan.profile)


def _further_requirements(runner: Runner, plan: Plan, project: Project, venv: Venv) -> set[str]:
    """What the backend asks for beyond pyproject.toml, such as a plugin, or a newer CMake."""
    if plan.recipe.needs.python is not None or not project.backend:
        return set()
    runner, step = runner.with_path(venv.python.parent), "Reading the build requirements"
    with backend_of(project.folder, venv.python, runner, step) as backend:
        return backend.get_requires_for_build("wheel", plan.config_settings) - {*project.requires}
