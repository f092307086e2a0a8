"""Prepare a build's environment: its toolchain, Python, tools, dependencies and variables."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from buildkit.binary.wheel import parse_metadata
from buildkit.builder.env import conan
from buildkit.builder.env.isolation import BuildIsolation, choose_isolation, isolate, tool_runner
from buildkit.builder.env.libraries import fetch_libraries
from buildkit.builder.env.python import Run, Venv, get_venv, with_target_sysconfig
from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.runner import Runner, backend_of
from buildkit.builder.source.git import redirect_clones
from buildkit.builder.source.project import Project
from buildkit.builder.source.tree import header_names_digest
from buildkit.core import process
from buildkit.core.context import Context
from buildkit.explain.failures import SourceMap
from buildkit.index.request import group_name
from buildkit.network import conda, settings
from buildkit.records import migrate
from buildkit.toolchain.cargo import (
    LEFT_OUT_WARNING,
    CargoFolders,
    RustBuild,
    find_manifests,
    prepare_cargo,
)
from buildkit.toolchain.fortran import may_use_fortran, requires_fortran
from buildkit.toolchain.python import get_python
from buildkit.toolchain.render import Rendered, build_variables, compiler_variables, write_files
from buildkit.toolchain.toolchain import Toolchain, get_toolchain, response_file
from buildkit.toolchain.wrappers import with_wrappers

# In a CMake list, a search path, or behind a flag such as -I.
_ABSOLUTE = re.compile(r"(?:^|(?<=[\s;:=,@'\"]))(?:-[A-Za-z]+)?(/[^;:,'\"]+)")

_DEPTHS = 6  # of folders inside the source from which a compiler is run

# A setup.py that runs CMake may follow it with `make`, and may be older than CMake 4 allows.
_FOR_OWN_CMAKE = {
    "CMAKE_GENERATOR": "Unix Makefiles",
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
}


@dataclass(frozen=True)
class Environment:
    """Everything that a driver needs, beside the source, to compile a project."""

    toolchain: Toolchain
    files: Rendered
    venv: Venv
    dependencies: conan.Dependencies
    runner: Runner
    """Runs programs with all of these in their environment."""
    libraries: Path | None
    """The prefix with the target's libraries from conda-forge."""
    headers: str
    """Changes when the source gains or loses a header."""
    isolation: BuildIsolation
    rust: RustBuild | None = None

    @property
    def library_folders(self) -> list[Path]:
        """The folders with the shared libraries that a build may link against."""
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
    *,
    tools: Sequence[str] = (),
) -> Environment:
    """Fetch and set up the whole environment.

    `proxy` has variables for the project's own code alone. `tools` names the programs from
    conda-forge that the project's backend needs on PATH.
    """
    toolchain = get_toolchain(context, plan.profile, plan.compiler, plan.libc, plan.cuda)
    libraries = fetch_libraries(context, plan, workspace)
    if requires_fortran(plan.profile, project.cmake_folder) or (
        not migrate.is_locked_without_fortran(context.ledger, plan.profile)
        and may_use_fortran(plan.profile, project.cmake_folder)
    ):
        toolchain = toolchain.with_fortran(context)
    toolchain = libraries.add_to(context, toolchain)
    by_cmake = is_cmake_build(plan, project)
    if plan.recipe.needs.runs_tools or not by_cmake:
        # Its tools must run here. The repair step gives the wheel's own files these settings.
        toolchain = replace(toolchain, loader_flags=(), rpath_flags=())
    named = named_paths(plan)
    isolation = choose_isolation(context, plan, named)
    toolchain = with_wrappers(context, toolchain, named)
    runner = _base_runner(context, plan, workspace, toolchain)
    run_tool = tool_runner(context, isolation, plan, workspace)
    venv = _venv(context, plan, project, run_tool)
    flags = _path_flags(context, workspace, toolchain, venv, any_folder=not by_cmake)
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
            target=plan.profile,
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
    for tool in dict.fromkeys([*tools, *(["pkg-config"] if toolchain.libraries else [])]):
        runner = runner.with_path(conda.program(context, tool).parent)
    runner = libraries.with_programs(
        runner, workspace, files.run_on_target if toolchain.cross else None
    )
    if by_cmake:  # for builds within it, such as ExternalProject's, which get none of our arguments
        runner = runner.with_env(build_variables(toolchain, files))
        if not plan.compiler.cc:  # the user's own may be a script that runs `gcc` by that name
            runner = runner.with_path(files.cc.parent)
    else:
        runner = runner.with_path(files.cc.parent).with_env(compiler_variables(toolchain, files))
        runner = runner.with_env(_FOR_OWN_CMAKE)
    if toolchain.cross:
        runner = runner.with_env({"BUILDKIT_RUN_ON_TARGET": str(files.run_on_target)})
    runner = redirect_clones(runner, plan.recipe.cmake, project.cmake_folder)
    rust, insist = None, bool(plan.profile.compiler.rust)
    if manifests := find_manifests(project.folder, project.backend, project.requires, insist):
        folders = CargoFolders(project.folder, workspace.tree, workspace.folder, workspace.cargo)
        rust = prepare_cargo(context, toolchain, files, manifests, folders, venv.target, plan.jobs)
        runner = runner.with_path(rust.programs).with_env(rust.variables)
        runner.warnings.update(LEFT_OUT_WARNING)
    runner = _with_users_variables(runner, {**plan.environment, **(proxy or {})})
    needed = [*named, *([rust.rust.root] if rust else [])]
    runner = isolate(runner, isolation, plan, workspace, toolchain, files, needed, proxy or {})
    headers = header_names_digest(workspace.tree)
    if more := _further_requirements(runner, plan, project, venv):
        venv = _venv(context, plan, project, run_tool, *more)
        _path_flags(context, workspace, toolchain, venv, any_folder=not by_cmake)
    runner = runner.with_path(venv.python.parent)
    prefix = libraries.fetched
    return Environment(
        toolchain, files, venv, dependencies, runner, prefix, headers, isolation.kind, rust
    )


def ask_for_dependencies(project: Project, environment: Environment) -> list[str]:
    """Return the requirements that the wheel will have, as the backend tells them."""
    runner, python = environment.runner, environment.venv.python
    with (
        runner.context.scratch() as scratch,
        backend_of(project.folder, python, runner, "Reading the dependencies") as backend,
    ):
        if not (folder := backend.prepare("wheel", scratch)):
            return []  # it could tell only by building the wheel
        return list(parse_metadata(Path(folder, "METADATA").read_bytes()).requirements)


def isolation_of(context: Context, plan: Plan) -> BuildIsolation:
    """Return how the plan's build is isolated on this machine."""
    return choose_isolation(context, plan, named_paths(plan)).kind


def is_cmake_build(plan: Plan, project: Project) -> bool:
    """Return whether buildkit configures CMake itself, and so needs no variables for it."""
    return project.drives_cmake or bool(plan.recipe.cmake.targets) or not project.backend


def named_paths(plan: Plan) -> list[Path]:
    """Return the existing paths that the user's or the recipe's settings point the build at."""
    flags = plan.profile.flags
    texts = (*plan.defines.values(), *plan.user_defines.values(), *flags.c, *flags.cxx, *flags.link)
    texts += (*plan.environment.values(), *map(str, plan.config_settings.values()))
    # A space may be part of a path, or end it.
    pieces = (piece for text in texts for piece in (text, *text.split()))
    found = {Path(path) for piece in pieces for path in _ABSOLUTE.findall(piece)}
    found |= {
        *plan.library_dirs,
        *plan.settings.allowed_paths,
        *filter(None, [plan.source.recipe_folder]),
    }
    return sorted(each for each in found if each.exists())


def version_variables() -> dict[str, str]:
    """Return the caller's variables that decide the project's version."""
    return {key: os.environ[key] for key in sorted(os.environ) if key.startswith("SETUPTOOLS_SCM_")}


def _base_runner(
    context: Context, plan: Plan, workspace: Workspace, toolchain: Toolchain
) -> Runner:
    """Return a runner with the build tools on PATH, and none of the caller's environment."""
    programs = process.link_cmake_and_ninja(workspace.empty("bin"))
    # Or a backend would require its wheel on some machines, and not on others.
    (programs / "patchelf").symlink_to(process.find_patchelf())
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
    env |= {} if context.offline else settings.environment(context)
    original = local if (local := plan.source.local) and local.is_dir() else workspace.tree
    source = SourceMap(workspace.tree, original, workspace.build)
    return Runner(context, workspace.log, env | version_variables(), source, plan.settings.secrets)


def _venv(context: Context, plan: Plan, project: Project, run: Run, *more: str) -> Venv:
    """Return the environment with the recipe's or the project's build requirements, and `more`."""
    stated = plan.recipe.needs.python
    if stated and plan.source.is_built_in:
        context.ledger.carry_over(group_name("build", sorted(stated)))
    wanted = {*project.requires, *more} if stated is None else stated
    venv = get_venv(context, get_python(context, plan.python), wanted, run)
    if is_cmake_build(plan, project) and not plan.profile.is_cross:
        return venv
    return with_target_sysconfig(context, venv, plan.profile)


def _further_requirements(runner: Runner, plan: Plan, project: Project, venv: Venv) -> set[str]:
    """Return what the backend asks for beyond pyproject.toml, such as a plugin."""
    if plan.recipe.needs.python is not None or not project.backend:
        return set()
    runner, step = runner.with_path(venv.python.parent), "Reading the build requirements"
    with backend_of(project.folder, venv.python, runner, step) as backend:
        return backend.get_requires_for_build("wheel", plan.config_settings) - {*project.requires}


def _with_users_variables(runner: Runner, variables: Mapping[str, str]) -> Runner:
    """Add the user's variables. Their PATH goes between the toolchain and the system."""
    ours = runner.env["PATH"].removesuffix(os.pathsep + process.SYSTEM_PATH)
    search = filter(None, (ours, variables.get("PATH"), process.SYSTEM_PATH))
    return runner.with_env({**variables, "PATH": os.pathsep.join(search)})


def _path_flags(
    context: Context, workspace: Workspace, toolchain: Toolchain, venv: Venv, *, any_folder: bool
) -> tuple[str, ...]:
    """Return flags that give each folder a name that is the same on every machine.

    `any_folder` is for a backend that may run the compiler elsewhere than in the build folder.
    """
    if not toolchain.compilers.maps_paths:
        context.warn("This compiler is too old to keep the build's paths out of the wheel.")
        return ()
    # The last match wins, so the widest come first.
    names = {
        context.home: "buildkit",
        toolchain.sysroot.root: "sysroot",
        toolchain.compilers.prefix: "toolchain",
        toolchain.cuda.root if toolchain.cuda else None: "cuda",
        venv.base.prefix: "python",
        (venv.target or venv.base).prefix: "python",
        venv.prefix: "environment",
        workspace.folder: "work",
        workspace.tree: ".",
    }
    places = [workspace.build]
    places += [workspace.tree.joinpath(*"_" * depth) for depth in range(_DEPTHS * any_folder)]
    maps = [
        f"{spelling}={name}"
        for folder, name in names.items()
        if folder and folder != Path("/")
        for spelling in _spellings(folder, context.home, places)
    ]
    # A batch includes its files from the build folder, which is absolute if ccache steps aside.
    from_build = workspace.build / os.path.relpath(workspace.tree, workspace.build)
    maps += [f"{workspace.build}=.", f"{from_build}=."]
    # In a file, so that another Python changes no command line, and Ninja rebuilds only its part.
    flags = [f"-ffile-prefix-map={each}" for each in maps]
    return (response_file(workspace.folder / "path-flags", flags),)


def _spellings(folder: Path, home: Path, places: Sequence[Path]) -> list[str]:
    """Return the ways in which a compiler may be told of a folder.

    ccache hands it the paths inside the cache as relative ones.
    """
    outside = [at for at in places if folder.is_relative_to(home) and not at.is_relative_to(folder)]
    return [str(folder), *(os.path.relpath(folder, at) for at in outside)]
