"""Deciding everything about a build, and refusing what cannot work, before any download."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from buildkit.builder.machines import check_plan, check_source
from buildkit.builder.project import Project, check_project, find_library_project, find_project
from buildkit.builder.record.lockfile import Tools, key_of, read_lock
from buildkit.builder.settings import Settings
from buildkit.builder.source import Source, resolve_source
from buildkit.builder.speed.servers import Servers, find_distcc, parse_servers
from buildkit.builder.variants import choose_variants
from buildkit.core.context import Context
from buildkit.core.epoch import source_date_epoch
from buildkit.core.errors import InputError
from buildkit.core.inputs import Input
from buildkit.core.resources import default_jobs
from buildkit.recipe.model import Patch, Recipe
from buildkit.recipe.tuning import Tuning, tuning_for
from buildkit.targets.cuda import RELEASES
from buildkit.targets.loading import is_built_in, load_profile
from buildkit.targets.profile import Profile, ProfileRef
from buildkit.targets.versions import version_key
from buildkit.toolchain import glibc
from buildkit.toolchain.compilers import CompilerChoice
from buildkit.toolchain.cuda_choice import CudaChoice
from buildkit.toolchain.pythons import choose_python
from buildkit.toolchain.sysroot import SysrootChoice, choose_sysroot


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
    requires_gpu_code: bool = False
    features: tuple[str, ...] = ()
    as_library: bool = False
    """The result is a folder with the native library, and no wheel."""
    built_in_profile: bool = False
    settings: Settings = field(default=Settings(""), compare=False, repr=False)

    @property
    def python_is_default(self) -> bool:
        """Whether it is only the one that runs buildkit."""
        return not (self.settings.python or self.profile.python.version)

    @property
    def packs_library(self) -> bool:
        return self.as_library or self.recipe.wheel == "library"

    @property
    def variant(self) -> list[str]:
        """What sets it apart from the plain wheel of the same recipe, profile and Python."""
        compute = map(str, self.cuda.compute if self.cuda else ())
        return [*(["library"] if self.as_library else []), *compute, *self.features]

    def find_project(self, tree: Path, shown_as: object) -> Project:
        find = find_library_project if self.packs_library else find_project
        return find(tree, self.recipe.layouts, shown_as)

    @property
    def recipe(self) -> Recipe:
        return self.source.selection.recipe

    @property
    def borrows_tools(self) -> bool:
        """Whether the programs that the build runs come from a build for this machine."""
        return bool(self.profile.is_cross and self.recipe.cross and self.recipe.cross.tools)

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
            "source": str(self.source.local or selection.url or "the package index"),
            "sha256": selection.sha256,
            "profile": self.profile.name,
            "python": self.python,
            "compiler": str(self.compiler),
            "sysroot": str(self.libc),
            "cuda": str(self.cuda) if self.cuda else None,
            "compute": [str(each) for each in self.cuda.compute] if self.cuda else [],
            "features": list(self.features),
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
    features: Sequence[str] = (),
    as_library: bool = False,
    context: Context | None = None,
) -> Plan:
    """What `build_wheel` would do with the same arguments. Downloads and writes nothing."""
    settings = Settings(
        *(source, profile, tree, python, jobs, defines, test, library_dirs, provided, requirements),
        *(tuning, lock, verify_reproducible, compiler_cache, conan_remote, distcc, compute, cuda),
        *(features, as_library),
    )
    return make_plan(context or Context(), settings)


def make_plan(context: Context, settings: Settings) -> Plan:
    """Where the settings leave a choice open, a lock file makes it."""
    if not (settings.lock and Path(settings.lock).is_file()):
        return _decide(context, settings)
    quiet, builds = replace(context, listener=None), read_lock(Path(settings.lock))
    plan = _decide(quiet, settings)
    alike = [
        (name, python)
        for name, profile, python in builds
        if name.split()[:1] == [plan.recipe.name] and profile == plan.profile.name
    ]
    pythons = {python for _, python in alike}
    if pythons and plan.python not in pythons and plan.python_is_default:
        settings = replace(settings, python=max(pythons, key=version_key))
    python = settings.python or plan.python
    # A lock of the build for the CPU holds, whatever GPUs the machine has.
    use_gpus = [name for name, each in alike if each == python] != [plan.recipe.name]
    pins = builds.get(key_of(_decide(quiet, settings, use_gpus=use_gpus)), frozenset())
    return _decide(context, settings, pins, use_gpus=use_gpus)


def with_locked_tools(plan: Plan, pins: Collection[Input]) -> Plan:
    """The compiler, libc and toolkit of the lock, where buildkit would now fetch others."""
    pin = next(
        (p for p in sorted(pins) if (p.kind, p.name) == ("profile", plan.profile.name)), None
    )
    if pin is None:
        return plan
    locked, compiler, cuda = Tools.parse(pin.version), plan.compiler, plan.cuda
    family, _, version = locked.compiler.partition(" ")
    was_fetched = any(p.kind == "conda" and p.group.startswith(f"{family}-{version}") for p in pins)
    if (
        was_fetched
        and family == compiler.family
        and not (compiler.cc or plan.profile.compiler.version)
    ):
        oldest = plan.recipe.needs.compilers.get(compiler.family, "0")
        compiler = replace(compiler, version=max(version, oldest, key=version_key))
    if cuda and not (cuda.nvcc or plan.settings.cuda):
        release = next((each for each in RELEASES if each.version == locked.cuda), cuda.release)
        cuda = replace(cuda, release=release)
    libc = glibc.as_locked(plan.libc, plan.profile, locked.libc)
    return replace(plan, compiler=compiler, libc=libc, cuda=cuda)


def _decide(
    context: Context,
    settings: Settings,
    pins: Collection[Input] = (),
    *,
    use_gpus: bool = True,
) -> Plan:
    defines, jobs, as_library = settings.defines, settings.jobs, settings.as_library
    profile = load_profile(settings.profile, compute=settings.compute, cuda=settings.cuda)
    python, built_in = choose_python(profile, settings.python), is_built_in(profile)
    release = next((p.version for p in pins if p.kind == "source" and p.group == p.name), None)
    resolved = resolve_source(settings.source, settings.tree, python, release)
    libc = choose_sysroot(profile)
    named_gpus = settings.compute is not None or settings.cuda is not None
    use_gpus = use_gpus or named_gpus or bool(profile.gpu.cuda)
    variants = choose_variants(
        context,
        resolved,
        profile,
        settings.features,
        as_library=as_library,
        named_gpus=named_gpus,
        use_gpus=use_gpus,
    )
    recipe, profile, toolkit = variants.recipe, variants.profile, variants.cuda
    resolved = resolved.with_recipe(recipe)
    _check_options(jobs, defines or {}, settings.library_dirs)
    as_tested = not defines and not any(profile.flags.model_dump().values())
    tuned = (
        tuning_for(
            resolved.recipe_folder,
            resolved.selection,
            profile,
            for_gpu=bool(toolkit),
            as_library=as_library,
        )
        if settings.tuning and as_tested
        else None
    )
    for_speed = [Patch(file=file) for file in tuned.patches] if tuned else []
    servers = parse_servers(settings.compiler_cache, settings.conan_remote, settings.distcc)
    if servers.workers and not context.offline:
        find_distcc()
    option = recipe.cmake.openmp_option
    plan = Plan(
        source=resolved,
        profile=profile,
        python=python,
        compiler=variants.compiler,
        libc=libc,
        patches=tuple(
            patch
            for patch in (*recipe.patches, *for_speed)
            if patch.when_lacking is None or profile.limits.lacks(patch.when_lacking)
        ),
        defines=({option: "ON"} if option else {}) | recipe.cmake.defines,
        user_defines=dict(defines or {}),
        jobs=jobs or default_jobs(recipe.needs.memory_mb),
        test=settings.test,
        library_dirs=tuple(folder.resolve() for folder in settings.library_dirs),
        provided=tuple(settings.provided),
        requirements=tuple(settings.requirements),
        conanfile=None,
        epoch=source_date_epoch(),
        tuning=tuned,
        servers=Servers() if context.offline else servers,
        lock=Path(settings.lock) if settings.lock else None,
        verify_reproducible=settings.verify_reproducible,
        cuda=toolkit,
        requires_gpu_code=named_gpus or bool(profile.gpu.cuda or recipe.cuda),
        features=variants.features,
        as_library=as_library,
        built_in_profile=built_in,
        settings=settings,
    )
    plan = with_locked_tools(plan, pins)
    if resolved.local and resolved.local.is_dir():
        check_project(project := plan.find_project(resolved.local, resolved.local), recipe, python)
        plan = replace(plan, conanfile=project.conanfile)
        check_source(replace(context, listener=None), plan, project)
    check_plan(context, plan)
    if resolved.local is None and resolved.selection.sha256 is None and not release:
        known = "has no checksum of" if resolved.selection.url else "does not know"
        context.warn(
            f"The recipe {known} {recipe.name} {resolved.selection.version}. It will be "
            "tried with no pinned checksum, and may not build."
        )
    return plan


def _check_options(
    jobs: int | None, defines: Mapping[str, str], library_dirs: Sequence[Path]
) -> None:
    if jobs is not None and jobs < 1:
        raise InputError(f"Cannot run {jobs} jobs.", "Give -j a number from 1 up.")
    for key in defines:
        if not re.fullmatch(r"[\w.+-]+", key, re.ASCII):
            raise InputError(f"'{key}' is not a CMake variable.", "Write -D KEY=VALUE.")
    for folder in library_dirs:
        if not folder.is_dir():
            raise InputError(f"There is no folder {folder}.", "Correct -L.")
