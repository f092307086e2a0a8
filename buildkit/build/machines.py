"""Refusing a plan that the build machine, the target or the compiler cannot carry out."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.target.host import host_cpu_level, host_glibc
from buildkit.target.profile import CPU_LEVELS, CpuLevel
from buildkit.target.versions import version_key
from buildkit.toolchain.compilers import clang_instead
from buildkit.toolchain.pythons import musl_release
from buildkit.toolchain.toolchain import check_paths

if TYPE_CHECKING:
    from buildkit.build.plan import Plan

_CXX_SUFFIXES = (".cc", ".cpp", ".cxx")
_ONLY_C = re.compile(r"project\s*\([^)]*\sC[\s)]", re.IGNORECASE)


def check_plan(context: Context, plan: "Plan") -> None:
    check_paths(context, plan.compiler, plan.libc, plan.cuda)
    _check_plain_paths(context, plan)
    _check_target(plan)
    _check_cpus(context, plan)
    if (local := plan.source.local) and local.is_dir():
        check_cxx(plan, local)
    elif plan.source.recipe_folder and plan.recipe.needs.compilers:
        check_cxx(plan, None)


def check_cxx(plan: "Plan", tree: Path | None) -> None:
    """With no tree to look into, the library is taken to be C++."""
    if not plan.compiler.has_cxx and (tree is None or _uses_cxx(tree)):
        raise InputError(
            f"{plan.recipe.name} is C++, and {plan.compiler.cc} has no C++ library.",
            clang_instead(plan.profile),
        )


def _uses_cxx(tree: Path) -> bool:
    if not any(path.suffix in _CXX_SUFFIXES for path in tree.rglob("*.c*")):
        return False
    cmake = "".join(each.read_text(errors="replace") for each in tree.rglob("CMakeLists.txt"))
    return bool(re.search(r"\bCXX\b", cmake)) or not _ONLY_C.search(cmake)


def _check_target(plan: "Plan") -> None:
    recipe, profile = plan.recipe, plan.profile
    if recipe.architectures and profile.arch not in recipe.architectures:
        raise InputError(
            f"The recipe {recipe.name} builds only for {' and '.join(recipe.architectures)}.",
            "Choose another profile.",
        )
    if profile.libc.kind == "musl":
        musl_release(plan.python)
        if recipe.needs.libraries:
            raise InputError(
                f"{recipe.name} needs {', '.join(recipe.needs.libraries)} from conda-forge, which "
                "has nothing for musl.",
                "Choose a profile for glibc.",
            )


def _check_plain_paths(context: Context, plan: "Plan") -> None:
    for path in (context.home, plan.libc.folder, plan.compiler.cc, plan.compiler.cxx):
        if plan.recipe.needs.plain_paths and re.search(r"[^\w./@+=~-]", str(path), re.ASCII):
            raise InputError(
                f"The build of {plan.recipe.name} cannot handle the path '{path}'.",
                "Keep BUILDKIT_HOME, the sysroot and the compilers in paths without spaces or "
                "accents. The source and the output folder may have them.",
            )


def _check_cpus(context: Context, plan: "Plan") -> None:
    name, needs, profile = plan.recipe.name, plan.recipe.needs, plan.profile
    if needs.cpu and profile.cpu is None:
        context.note(f"{name} needs a CPU of level {needs.cpu}, whatever the wheel's tag says.")
    if _above(needs.cpu, profile.cpu):
        raise InputError(
            f"{name} needs a CPU of level {needs.cpu}; profile '{profile.name}' has {profile.cpu}.",
            "It cannot run on that target. If the target is newer, raise 'cpu' in the profile.",
        )
    runs_tools = needs.runs_tools and not plan.borrows_tools
    if (runs_tools or plan.test) and _above(profile.cpu, here := host_cpu_level()):
        raise InputError(
            f"This machine's CPU ({here}) cannot run code for {profile.cpu}.",
            "Build on a newer one" + ("." if runs_tools else ", or pass --no-test."),
        )
    native = runs_tools and not profile.is_cross
    if native and version_key(plan.libc.version) > version_key(host_glibc()):
        raise InputError(
            f"The build of {name} runs programs linked for glibc {plan.libc.version}, and this "
            f"machine has {host_glibc()}.",
            "Build on a newer machine, or for an older glibc: that wheel runs on both.",
        )


def _above(level: CpuLevel | None, other: CpuLevel | None) -> bool:
    return bool(level and other and CPU_LEVELS.index(level) > CPU_LEVELS.index(other))
