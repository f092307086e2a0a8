"""Everything that a build needs beside its source: toolchain, Python, tools and dependencies.

The files and folders outside the source that the user or the recipe has pointed a build at.

Keeping the folders of the build machine out of what the compilers write.

Telling whether a project has Fortran to compile.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from buildkit.binary.wheel import parse_metadata
from buildkit.builder.env import conan
from buildkit.builder.env.libraries import fetch_libraries
from buildkit.builder.env.python import Venv, get_venv, pose_as_target
from buildkit.builder.env.rust import RustBuild, prepare_rust
from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.runner import Runner, backend_of
from buildkit.builder.source.git import redirect_clones
from buildkit.builder.source.project import Project
from buildkit.builder.source.tree import header_names_digest
from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.files import read_text
from buildkit.core.process import find_patchelf, link_cmake_and_ninja
from buildkit.explain.failures import SourceMap
from buildkit.index import group_name
from buildkit.network import conda, settings
from buildkit.toolchain.fortran import can_have_fortran, is_locked_out
from buildkit.toolchain.python import get_python
from buildkit.toolchain.render import (
    Rendered,
    build_variables,
    compiler_variables,
    write_files,
)
from buildkit.toolchain.toolchain import Toolchain, get_toolchain, response_file
from buildkit.toolchain.wrappers import guarded

# In a CMake list, a search path, or behind a flag such as -I.
_ABSOLUTE = re.compile(r"(?:^|(?<=[\s;:=,@'\"]))(?:-[A-Za-z]+)?(/[^;:,'\"]+)")

_DEPTHS = 6  # of folders inside the source from which a compiler is run

_SOURCES = (".f", ".for", ".ftn", ".f77", ".f90", ".f95", ".f03", ".f08")
_BUILD_FILES = ("CMakeLists.txt", "meson.build", "setup.py", "Makefile")
# At the start of a line, so that no `if` is around it.
_REQUIRED = re.compile(
    r"""(?imx) ^(project|enable_language|add_languages) \s* \(
        (?![^)]*(OPTIONAL|required\s*:\s*false)) ([^)]*[\s,\[])? '?fortran['\s)]"""
)
_MENTIONED = re.compile(r"(?i)fortran|f2py|\bFC\b")

MESON_BACKEND = "mesonpy"
# A setup.py that runs CMake may follow it with `make`, and may be older than CMake 4 allows.
_FOR_OWN_CMAKE = {
    "CMAKE_GENERATOR": "Unix Makefiles",
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
}


def named_paths(plan: Plan) -> list[Path]:
    flags = plan.profile.flags
    texts = (*plan.defines.values(), *plan.user_defines.values(), *flags.c, *flags.cxx, *flags.link)
    texts += (*plan.environment.values(), *map(str, plan.config_settings.values()))
    # A space may be part of a path, or end it.
    pieces = (piece for text in texts for piece in (text, *text.split()))
    found = {Path(path) for piece in pieces for path in _ABSOLUTE.findall(piece)}
    found |= {*plan.library_dirs, *filter(None, [plan.source.recipe_folder])}
    return sorted(each for each in found if each.exists())


def path_flags(
    context: Context, workspace: Workspace, toolchain: Toolchain, venv: Venv, *, any_folder: bool
) -> tuple[str, ...]:
    """Give each folder a name that is the same on every machine.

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
    """ccache hands the compiler the paths inside the home as relative ones."""
    outside = [at for at in places if folder.is_relative_to(home) and not at.is_relative_to(folder)]
    return [str(folder), *(os.path.relpath(folder, at) for at in outside)]


def with_fortran(context: Context, toolchain: Toolchain, project: Project) -> Toolchain:
    """One that has gfortran if the project needs it, or could use it and the target has one."""
    profile = toolchain.profile
    if not (requires_fortran(project) or profile.compiler.fortran):
        is_at_hand = can_have_fortran(profile) and not is_locked_out(context, profile)
        if not (is_at_hand and may_use_fortran(project)):
            return toolchain
    return toolchain.with_fortran(context)


def requires_fortran(project: Project) -> bool:
    return any(map(_REQUIRED.search, _build_files(project, "")))


def may_use_fortran(project: Project) -> bool:
    """Whether it has such sources, and its build speaks of them. Vendored code lies deeper."""
    texts = (text for depth in ("", "*/") for text in _build_files(project, depth))
    files = project.cmake_folder.rglob("*.[fF]*")
    return any(map(_MENTIONED.search, texts)) and any(it.suffix.lower() in _SOURCES for it in files)


def _build_files(project: Project, depth: str) -> list[str]:
    files = (each for name in _BUILD_FILES for each in project.cmake_folder.glob(depth + name))
    return [re.sub("#.*", "", read_text(each)) for each in files if each.is_file()]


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
    *,
    tools: Sequence[str] = (),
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
    needs_pkg_config = project.backend == MESON_BACKEND or toolchain.libraries
    for tool in dict.fromkeys([*tools, *(["pkg-config"] if needs_pkg_config else [])]):
        runner = runner.with_path(conda.program(context, tool).parent)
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
    env |= {} if context.offline else settings.environment(context)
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
