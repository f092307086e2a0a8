"""Deciding everything about a build, and refusing what cannot work, before any download."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from buildkit.build.gpu import plan_gpu
from buildkit.build.project import check_project, find_project
from buildkit.build.recipe import Needs, Patch, Recipe
from buildkit.build.resources import default_jobs
from buildkit.build.source import Source, resolve_source
from buildkit.build.speed.servers import Servers, find_distcc, parse_servers
from buildkit.build.speed.tuning import Tuning, tuning_for
from buildkit.core.context import Context
from buildkit.core.epoch import source_date_epoch
from buildkit.core.errors import InputError
from buildkit.target.host import host_cpu_level, host_glibc
from buildkit.target.loading import load_profile
from buildkit.target.profile import CPU_LEVELS, CpuLevel, Profile, ProfileRef, version_key
from buildkit.toolchain.compilers import CompilerChoice
from buildkit.toolchain.cuda_choice import CudaChoice
from buildkit.toolchain.pythons import choose_python
from buildkit.toolchain.sysroot import SysrootChoice, choose_sysroot
from buildkit.toolchain.toolchain import check_paths


@dataclass(frozen=True)
class Plan:
    source: Source
    profile: Profile
    python: str
    compiler: CompilerChoice
    libc: SysrootChoice
    patches: tuple[Patch, ...]
    defines: Mapping[str, str]
    """The recipe's and the user's, before placeholders are filled in."""
    user_defines: Mapping[str, str]
    jobs: int
    test: bool
    library_dirs: tuple[Path, ...]
    provided: tuple[str, ...]
    requirements: tuple[str, ...]
    """Further packages for the test."""
    conanfile: Path | None
    """The project's own, where it is known before the source is unpacked."""
    epoch: int
    """The time that the wheel records."""
    tuning: Tuning | None
    servers: Servers
    lock: Path | None
    verify_reproducible: bool
    cuda: CudaChoice | None = None

    @property
    def recipe(self) -> Recipe:
        return self.source.selection.recipe

    @property
    def names_other_files(self) -> bool:
        """Whether a variable or a flag may lead the build to files that are not in its source."""
        flags = self.profile.flags
        texts = (*self.defines.values(), *self.user_defines.values())
        texts += (*flags.c, *flags.cxx, *flags.link)
        return any("/" in text or "{recipe}" in text for text in texts)

    def to_json(self) -> dict[str, Any]:
        selection, conan = self.source.selection, self.recipe.conan
        own_conan = [str(self.conanfile)] if self.conanfile else []
        return {
            "name": self.recipe.name,
            "version": selection.version,
            "source": str(self.source.local or "the package index"),
            "sha256": selection.sha256,
            "profile": self.profile.name,
            "python": self.python,
            "compiler": str(self.compiler),
            "sysroot": f"glibc {self.libc.glibc} from {self.libc.folder or 'conda-forge'}",
            "cuda": str(self.cuda) if self.cuda else None,
            "compute": [str(each) for each in self.cuda.compute] if self.cuda else [],
            "tools": list(self.recipe.needs.tools),
            "conan": [*conan.requires, *conan.tool_requires] or own_conan,
            "patches": [patch.file.name for patch in self.patches],
            "defines": {**self.defines, **self.user_defines},
            "tuned": self.tuning is not None,
            "lock": str(self.lock) if self.lock else None,
            "verify_reproducible": self.verify_reproducible,
            "source_date_epoch": self.epoch,
            "jobs": self.jobs,
            "test": self.test,
        }


def plan_wheel(
    source: str | Path,
    profile: ProfileRef = "host",
    *,
    tree: Path | None = None,
    python: str | None = None,
    jobs: int | None = None,
    defines: Mapping[str, str] | None = None,
    test: bool = True,
    library_dirs: Sequence[Path] = (),
    provided: Sequence[str] = (),
    requirements: Sequence[str] = (),
    tuning: bool = True,
    lock: Path | None = None,
    verify_reproducible: bool = False,
    compiler_cache: str | None = None,
    conan_remote: str | None = None,
    distcc: str | None = None,
    compute: str | None = None,
    cuda: str | Path | None = None,
    context: Context | None = None,
) -> Plan:
    """What `build_wheel` would do with the same arguments. Downloads and writes nothing."""
    context, profile = context or Context(), load_profile(profile, compute=compute, cuda=cuda)
    python = choose_python(profile, python)
    resolved = resolve_source(source, tree, python)
    libc, insist = choose_sysroot(profile), compute is not None or cuda is not None
    if profile.libc.kind == "musl":
        recipe = resolved.selection.recipe
        resolved = resolved.with_recipe(recipe.with_variant(recipe.musl))
    resolved, compiler, toolkit = plan_gpu(context, resolved, profile, insist=insist)
    recipe = resolved.selection.recipe
    if jobs is not None and jobs < 1:
        raise InputError(f"Cannot run {jobs} jobs.", "Give -j a number from 1 up.")
    for key in defines or ():
        if not re.fullmatch(r"[\w.+-]+", key, re.ASCII):
            raise InputError(f"'{key}' is not a CMake variable.", "Write -D KEY=VALUE.")
    conanfile = None
    if resolved.local and resolved.local.is_dir():
        project = find_project(resolved.local, recipe.layouts, resolved.local)
        check_project(project, recipe, python)
        conanfile = project.conanfile
    for folder in library_dirs:
        if not folder.is_dir():
            raise InputError(f"There is no folder {folder}.", "Correct -L.")
    as_tested = not defines and not any(profile.flags.model_dump().values())
    same_link = toolkit is None and profile.arch == "x86_64"
    tuned = tuning_for(resolved, same_link=same_link) if tuning and as_tested else None
    for_speed = [Patch(file=file) for file in tuned.patches] if tuned else []
    servers = parse_servers(compiler_cache, conan_remote, distcc)
    if servers.workers and not context.offline:
        find_distcc()
    option = recipe.cmake.openmp_option
    plan = Plan(
        source=resolved,
        profile=profile,
        python=python,
        compiler=compiler,
        libc=libc,
        patches=tuple(
            patch
            for patch in (*recipe.patches, *for_speed)
            if patch.when_lacking is None or profile.limits.lacks(patch.when_lacking)
        ),
        defines=({option: "ON"} if option else {}) | recipe.cmake.defines,
        user_defines=dict(defines or {}),
        jobs=jobs or default_jobs(recipe.needs.memory_mb),
        test=test,
        library_dirs=tuple(folder.resolve() for folder in library_dirs),
        provided=tuple(provided),
        requirements=tuple(requirements),
        conanfile=conanfile,
        epoch=source_date_epoch(),
        tuning=tuned,
        servers=Servers() if context.offline else servers,
        lock=Path(lock) if lock else None,
        verify_reproducible=verify_reproducible,
        cuda=toolkit,
    )
    check_paths(context, plan.compiler, plan.libc, toolkit)
    _check_plain_paths(context, plan)
    _check_machines(context, plan, recipe.needs)
    if resolved.local is None and resolved.selection.sha256 is None:
        context.warn(
            f"The recipe does not know {recipe.name} {resolved.selection.version}. It will be "
            "tried with no pinned checksum, and may not build."
        )
    return plan


def _check_plain_paths(context: Context, plan: Plan) -> None:
    for path in (context.home, plan.libc.folder, plan.compiler.cc, plan.compiler.cxx):
        if plan.recipe.needs.plain_paths and re.search(r"[^\w./@+=~-]", str(path), re.ASCII):
            raise InputError(
                f"The build of {plan.recipe.name} cannot handle the path '{path}'.",
                "Keep BUILDKIT_HOME, the sysroot and the compilers in paths without spaces or "
                "accents. The source and the output folder may have them.",
            )


def _check_machines(context: Context, plan: Plan, needs: Needs) -> None:
    name, profile = plan.recipe.name, plan.profile
    if needs.cpu and profile.cpu is None:
        context.note(f"{name} needs a CPU of level {needs.cpu}, whatever the wheel's tag says.")
    if _above(needs.cpu, profile.cpu):
        raise InputError(
            f"{name} needs a CPU of level {needs.cpu}; profile '{profile.name}' has {profile.cpu}.",
            "It cannot run on that target. If the target is newer, raise 'cpu' in the profile.",
        )
    if (needs.runs_tools or plan.test) and _above(profile.cpu, here := host_cpu_level()):
        raise InputError(
            f"This machine's CPU ({here}) cannot run code for {profile.cpu}.",
            "Build on a newer one" + ("." if needs.runs_tools else ", or pass --no-test."),
        )
    if needs.runs_tools and version_key(plan.libc.glibc) > version_key(host_glibc()):
        raise InputError(
            f"The build of {name} runs programs linked for glibc {plan.libc.glibc}, and this "
            f"machine has {host_glibc()}.",
            "Build on a newer machine, or for an older glibc: that wheel runs on both.",
        )


def _above(level: CpuLevel | None, other: CpuLevel | None) -> bool:
    return bool(level and other and CPU_LEVELS.index(level) > CPU_LEVELS.index(other))
