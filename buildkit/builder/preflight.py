"""Refuse a plan that the build machine, the target or the compiler cannot carry out."""

import re

from buildkit.builder.drivers.library import bindings_of
from buildkit.builder.env.libraries import choose_libraries
from buildkit.builder.hooks import call_hook
from buildkit.builder.plan import Plan
from buildkit.builder.source.project import Project
from buildkit.builder.verify import is_openmp_off
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import read_text
from buildkit.core.versions import version_key
from buildkit.sandbox.limits import check_limits
from buildkit.target.host import host_cpu_level, host_glibc
from buildkit.target.profile import CPU_LEVELS, CpuLevel
from buildkit.toolchain.compilers import has_openmp, suggest_clang
from buildkit.toolchain.python import musl_release
from buildkit.toolchain.toolchain import check_paths

_CXX_SOURCE = re.compile(r"\.(cc|cpp|cxx)\b")


def check_plan(context: Context, plan: Plan) -> None:
    """Fail on whatever can be told to be impossible without the source."""
    check_paths(context, plan.compiler, plan.libc, plan.cuda)
    _check_plain_paths(context, plan)
    _check_target(plan)
    _check_cpus(context, plan)
    _check_runtimes(plan, needs_cxx=False, needs_openmp=bool(plan.recipe.cmake.openmp_option))
    if plan.settings.jar and not plan.source.local:
        bindings_of(plan, None)


def check_source(plan: Plan, project: Project) -> str | None:
    """Fail if the plan cannot build this project. Return any warning of the recipe's hook."""
    warning: str | None = call_hook(plan, "check", plan, project.cmake_folder)
    if plan.settings.jar:
        bindings_of(plan, project.cmake_folder)
    top = project.cmake_folder / "CMakeLists.txt"
    if plan.libc.kind == "musl" and plan.compiler.cc and top.is_file():
        cmake = re.sub("#.*", "", read_text(top))
        stated = re.search(r"\bproject\s*\(\s*[^\s)]+([^)]*)\)", cmake, re.IGNORECASE)
        languages = {"C", "CXX"}.intersection(stated[1].split() if stated else ())
        needs_cxx = "CXX" in languages or (not languages and bool(_CXX_SOURCE.search(cmake)))
        needs_openmp = bool(re.search(r"(?i)find_package\s*\(\s*OpenMP\b", cmake))
        _check_runtimes(plan, needs_cxx=needs_cxx, needs_openmp=needs_openmp)
    return warning


def _check_runtimes(plan: Plan, *, needs_cxx: bool, needs_openmp: bool) -> None:
    """Fail if an installed compiler for musl lacks C++ or OpenMP. All other compilers have both."""
    if not (plan.libc.kind == "musl" and (cc := plan.compiler.cc)):
        return
    needs_openmp &= not is_openmp_off(plan.recipe.cmake.openmp_option, plan.user_defines)
    cxx, openmp = plan.compiler.has_cxx, has_openmp(cc)
    if (needs_cxx and not cxx) or (needs_openmp and not openmp):
        has = {"C++ library": cxx, "OpenMP that Python can load": openmp}
        lacking = " and no ".join(name for name, there in has.items() if not there)
        raise InputError(
            f"{cc} cannot build {plan.recipe.name}: it has no {lacking}.",
            suggest_clang(plan.profile),
        )


def _check_target(plan: Plan) -> None:
    """Fail if the target's limits cannot be simulated, or it lacks the Python or a library."""
    profile = plan.profile
    if plan.test:
        check_limits(profile)
    if profile.libc.kind == "musl":
        musl_release(plan.python)
    choose_libraries(plan.native_libraries, profile)


def _check_plain_paths(context: Context, plan: Plan) -> None:
    """Fail if the recipe cannot handle spaces or accents, and a path of the build has some."""
    for path in (context.home, plan.libc.folder, plan.compiler.cc, plan.compiler.cxx):
        if plan.recipe.needs.plain_paths and re.search(r"[^\w./@+=~-]", str(path), re.ASCII):
            raise InputError(
                f"The build of {plan.recipe.name} cannot handle the path '{path}'.",
                "Keep BUILDKIT_HOME, the sysroot and the compilers in paths without spaces or "
                "accents. The source and the output folder may have them.",
            )


def _check_cpus(context: Context, plan: Plan) -> None:
    """Fail if the target cannot run the project, or this machine cannot run the build or test."""
    name, needs, profile = plan.recipe.name, plan.recipe.needs, plan.profile
    if needs.cpu and profile.cpu is None:
        context.note(f"{name} needs a CPU of level {needs.cpu}, whatever the wheel's tag says.")
    if _is_above(needs.cpu, profile.cpu):
        raise InputError(
            f"{name} needs a CPU of level {needs.cpu}; profile '{profile.name}' has {profile.cpu}.",
            "It cannot run on that target. If the target is newer, raise 'cpu' in the profile.",
        )
    runs_tools = needs.runs_tools and not plan.borrows_tools
    if (runs_tools or plan.test) and _is_above(profile.cpu, here := host_cpu_level()):
        raise InputError(
            f"This machine's CPU ({here}) cannot run code for {profile.cpu}.",
            "Build on a newer one" + ("." if runs_tools else ", or pass --no-test."),
        )
    native = runs_tools and not profile.is_cross
    if native and version_key(plan.libc.version) > version_key(host_glibc()):
        raise InputError(
            f"The build of {name} runs programs linked for glibc {plan.libc.version}, and this "
            f"machine has {host_glibc()}.",
            "Build on a newer machine, or for an older glibc: that wheel runs on both. In a "
            'profile, build_version = "2.28" under [libc] does so.',
        )


def _is_above(level: CpuLevel | None, other: CpuLevel | None) -> bool:
    return bool(level and other and CPU_LEVELS.index(level) > CPU_LEVELS.index(other))
