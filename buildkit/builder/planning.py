"""Turn the settings into a `Plan`, and refuse what cannot work before anything is compiled.

`make_plan` takes each decision once, from top to bottom. Where the settings leave a choice open,
the lock file makes it.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import TypeVar

from buildkit.builder.drivers.library import bindings_of
from buildkit.builder.env.libraries import choose_libraries
from buildkit.builder.hooks import call_hook
from buildkit.builder.inputs import LockedTools
from buildkit.builder.library_search import with_known_libraries
from buildkit.builder.plan import Plan
from buildkit.builder.servers import Servers, find_distcc, parse_servers
from buildkit.builder.settings import OPTIONS, Settings
from buildkit.builder.source.cibuildwheel import with_cibuildwheel
from buildkit.builder.source.project import Project
from buildkit.builder.source.project_settings import pyproject_of, with_project_settings
from buildkit.builder.source.resolve import Source, fetch_project, resolve_source
from buildkit.builder.variants import Variant, apply_variant, choose_variant
from buildkit.builder.verify import is_openmp_off
from buildkit.core.context import Context
from buildkit.core.errors import InputError, NoWheelsError
from buildkit.core.files import expand_home, read_text, source_date_epoch
from buildkit.core.ledger import Input
from buildkit.core.versions import python_number, version_key
from buildkit.cuda.releases import known_releases
from buildkit.recipe.model import Patch, Recipe
from buildkit.recipe.tuning import CLANG_TUNING_FILE, Tuning, for_another_build, tuning_for
from buildkit.records.lockfile import BuildKey, read_lock
from buildkit.records.migrate import is_locked_untuned
from buildkit.sandbox.commands import Command
from buildkit.sandbox.limits import check_limits
from buildkit.target.host import default_jobs, host_cpu_level, host_glibc
from buildkit.target.load import is_built_in, load_profile
from buildkit.target.profile import CPU_LEVELS, CpuLevel, Profile
from buildkit.toolchain import glibc
from buildkit.toolchain.compilers import choose_compilers, has_openmp, suggest_clang
from buildkit.toolchain.python import choose_python, musl_release
from buildkit.toolchain.sysroot import choose_sysroot
from buildkit.toolchain.toolchain import check_paths

_CXX_SOURCE = re.compile(r"\.(cc|cpp|cxx)\b")

Result = TypeVar("Result")
_OLDEST_MINOR = 11  # of the Pythons that run buildkit


def make_plan(
    context: Context,
    settings: Settings,
    *,
    fetch: bool = False,
    pins: frozenset[Input] | None = None,
    relocking: bool = False,
) -> Plan:
    """Decide everything about a build.

    Without `fetch`, nothing is downloaded, so the plan of a project that is named by its release
    or its repository lacks what the project's own files say. `pins` take the place of the lock
    file. `relocking` allows a build that the lock file does not have yet.
    """
    settings = _validated(settings)
    stated_profile = load_profile(
        settings.profile, compute=settings.compute, cuda=settings.cuda, python=settings.python
    )
    python, libc = choose_python(stated_profile, settings.python), choose_sysroot(stated_profile)
    servers = parse_servers(settings.compiler_cache, settings.conan_remote, settings.distcc)
    if servers.workers and not context.offline:
        find_distcc()

    # Which build this is: the project, its Python and its variant. A lock pins each by that.
    source = resolve_source(settings.source, settings.tree, python, recipes=context.recipes)
    name, default_python = source.selection.recipe.name, python
    locked = _locked_builds(settings.lock if pins is None else None, name, stated_profile.name)
    if not (settings.python or stated_profile.python.version):
        python = _python_of_lock(locked, default_python)
        settings = settings if python == default_python else replace(settings, python=python)
    # A lock of the build for the CPU holds, whatever GPUs the machine has.
    use_gpus = [build for build, _, each in locked if each == python] != [name]
    variant = choose_variant(context, settings, source, stated_profile, use_gpus=use_gpus)

    def pins_of(variant: Variant) -> frozenset[Input]:
        key = " ".join([name, *variant.words]), stated_profile.name, python
        return locked.get(key, frozenset()) if pins is None else pins

    # The source. Only that shows whether a project without a recipe has any use for the GPUs.
    source_pins = pins_of(variant) or pins_of(replace(variant, compute=()))
    release = next((p for p in source_pins if p.kind == "source" and p.group == p.name), None)
    if python != default_python or (release and not source.local):
        source = resolve_source(
            settings.source, settings.tree, python, release, recipes=context.recipes
        )
    will_be_refused = settings.lock and not (source_pins or relocking)
    if fetch and source.awaits_fetching and not will_be_refused:
        source = fetch_project(context, source, python)
    settings, test_command = _with_project_settings(
        context, settings, source, stated_profile, python
    )

    # How it is built: the recipe's tables, the compilers, the tuning and the patches.
    applied = apply_variant(context, settings, source, stated_profile, variant)
    recipe, profile, source = applied.recipe, applied.profile, source.with_recipe(applied.recipe)
    build_pins = pins_of(variant if applied.cuda else replace(variant, compute=()))
    tuning, untuned = _tuning(settings, source, profile, build_pins, for_gpu=bool(applied.cuda))
    plan = Plan(
        settings=settings,
        source=source,
        profile=profile,
        built_in_profile=is_built_in(stated_profile),
        python=python,
        compiler=applied.compiler,
        libc=libc,
        cuda=applied.cuda,
        features=tuple(sorted(variant.features)),
        patches=_patches(recipe, tuning, profile),
        tuning=tuning,
        jobs=settings.jobs or default_jobs(recipe.needs.memory_mb),
        servers=Servers() if context.offline else servers,
        epoch=source_date_epoch(),
        test_command=test_command,
        untuned=tuple(untuned),
        given_pins=pins,
    )
    plan = _with_preferred_compiler(plan, build_pins)
    plan, is_frozen = with_locked_tools(plan, build_pins), bool(settings.lock) and not relocking
    plan = with_known_libraries(context, plan, build_pins, is_frozen=is_frozen)

    # What can be refused already. An archive's contents are checked once it is unpacked.
    if source.local and source.local.is_dir():
        check_source(plan, project := plan.find_project(source.local, source.local))
        plan = replace(plan, conanfile=project.conanfile)
    _check_plan(context, plan)
    if source.recipe_folder and not (source.local or source.selection.sha256 or release):
        known = "has no checksum of" if source.selection.url else "does not know"
        context.warn(
            f"The recipe {known} {recipe.name} {source.selection.version}. It will be "
            "tried with no pinned checksum, and may not build."
        )
    return plan


def with_source(context: Context, plan: Plan) -> Plan:
    """Return the plan, completed if it was made without the source, as by `plan_wheel`."""
    if not plan.source.awaits_fetching:
        return plan
    return make_plan(context, plan.settings, fetch=True, pins=plan.given_pins)


def with_locked_tools(plan: Plan, pins: Collection[Input]) -> Plan:
    """Return the plan with the lock's compiler, libc and toolkit, where buildkit chooses those."""
    of_profile = [pin for pin in pins if (pin.kind, pin.name) == ("profile", plan.profile.name)]
    if not of_profile:
        return plan
    locked, compiler, cuda = LockedTools.parse(max(of_profile).version), plan.compiler, plan.cuda
    version = locked.compiler.removeprefix(f"{compiler.family} ")
    was_fetched = any(pin.group.startswith(f"{compiler.family}-{version}") for pin in pins)
    if was_fetched and not (compiler.cc or plan.profile.compiler.version):
        oldest = plan.recipe.needs.compilers.get(compiler.family, "0")
        compiler = replace(compiler, version=max(version, oldest, key=version_key))
    if cuda and locked.may_choose_cuda(plan):
        release = next(
            (each for each in known_releases() if each.version == locked.cuda), cuda.release
        )
        cuda = replace(cuda, release=release)
    libc = glibc.as_locked(plan.libc, plan.profile, locked.libc)
    return replace(plan, compiler=compiler, libc=libc, cuda=cuda)


def run_on_usable_python(context: Context, plan: Plan, run: Callable[[Plan], Result]) -> Result:
    """Call `run` with the plan, and then for older Pythons if the test's packages have no wheels.

    Those are tried only if nobody has named a Python. The one that runs buildkit is just a
    default, and may be too new for the target.
    """
    try:
        return run(with_source(context, plan))
    except NoWheelsError as error:
        if plan.lock or not plan.python_is_default:
            raise
        newest = version_key(plan.python)[1]
        for minor in range(newest - 1, _OLDEST_MINOR - 1, -1):
            context.warn(
                f"The test's packages cannot be had for Python 3.{minor + 1} on "
                f"{plan.profile.name}, so Python 3.{minor} is tried. --python names another."
            )
            try:
                older = make_plan(context, replace(plan.settings, python=f"3.{minor}"), fetch=True)
            except InputError:  # the project needs a newer one
                break
            try:
                return run(older)
            except NoWheelsError:
                continue
        raise error from None


def _validated(settings: Settings) -> Settings:
    """Fail on a malformed setting, and return a plain `Settings` with one type for each field."""
    if settings.jobs is not None and settings.jobs < 1:
        raise InputError(f"Cannot run {settings.jobs} jobs.", "Give -j a number from 1 up.")
    for key in settings.defines or ():
        if not re.fullmatch(r"[\w.+-]+", key, re.ASCII):
            raise InputError(f"'{key}' is not a CMake variable.", "Write -D KEY=VALUE.")
    for key in settings.environment or ():
        if not re.fullmatch(r"[A-Za-z_]\w*", key, re.ASCII):
            raise InputError(f"'{key}' is not the name of a variable.", "Write --env KEY=VALUE.")
    if "" in (settings.config_settings or ()):
        raise InputError("A setting for the backend has no name.", "Write -C KEY=VALUE.")
    for folder in settings.library_dirs:
        if not folder.is_dir():
            raise InputError(f"There is no folder {folder}.", "Correct -L.")
    for path in settings.allowed_paths:
        if not expand_home(path).exists():
            raise InputError(f"There is no {path}.", "Correct --allow-path.")
    values = {each.name: getattr(settings, each.name) for each in fields(Settings)}
    for name, option in OPTIONS.items():
        if option.usage.endswith("KEY=VALUE"):
            values[name] = dict(values[name] or {})
        elif option.collect is tuple and not isinstance(values[name], str):
            values[name] = tuple(values[name])
    return replace(
        Settings(**values),
        as_library=settings.as_library or settings.jar,
        library_dirs=tuple(folder.resolve() for folder in settings.library_dirs),
        allowed_paths=tuple(expand_home(each).absolute() for each in settings.allowed_paths),
        lock=Path(settings.lock) if settings.lock else None,
    )


def _locked_builds(lock: Path | None, name: str, profile: str) -> dict[BuildKey, frozenset[Input]]:
    """Return the lock file's builds of this project for this profile, of any Python and variant."""
    builds = read_lock(lock) if lock and lock.is_file() else {}
    return {
        key: pins
        for key, pins in builds.items()
        if key[0].split()[:1] == [name] and key[1] == profile
    }


def _python_of_lock(builds: Mapping[BuildKey, object], default: str) -> str:
    """Return the default Python if the locked builds allow it, or else their newest."""
    pythons = sorted({python for _, _, python in builds})
    if not pythons or default in pythons:
        return default
    return max(pythons, key=lambda each: version_key(python_number(each)))


def _with_project_settings(
    context: Context, settings: Settings, source: Source, profile: Profile, python: str
) -> tuple[Settings, Command | None]:
    """Return the settings with those of the project's pyproject.toml, and the test command.

    Where there is a recipe, it replaces the project's own settings.
    """
    recipe, origin, command = source.selection.recipe, source.local or source.fetched, None
    if origin and not source.recipe_folder:
        pyproject = pyproject_of(source)
        settings = with_project_settings(context, settings, pyproject)
        if not settings.as_library:
            settings, command = with_cibuildwheel(
                context, settings, pyproject, profile, python, is_release=not origin.is_dir()
            )
    text = settings.test_command
    if text is None and not settings.as_library:
        text = recipe.test_command
    return _validated(settings), command if text is None else Command.parse(text)


def _tuning(
    settings: Settings, source: Source, profile: Profile, pins: Collection[Input], *, for_gpu: bool
) -> tuple[Tuning | None, list[str]]:
    """Return what applies of the recipe's tuning, and the keys that the settings turn off."""
    folder, selection, defines = source.recipe_folder, source.selection, settings.defines or {}
    if not settings.tuning:
        return None, []
    tuning = tuning_for(folder, selection, profile, for_gpu=for_gpu, as_library=settings.as_library)
    if not (tuning and (defines or profile.has_flags)):
        return tuning, []
    if "CMAKE_PROJECT_INCLUDE" in defines:  # which is how the tuning gets in
        return None, ["all"]
    if is_locked_untuned(pins, tuning.patches):
        return None, ["all"]
    return for_another_build(tuning, defines)


def _with_preferred_compiler(plan: Plan, pins: Collection[Input]) -> Plan:
    """Return the plan with clang, if the release is tuned for it and nothing may count on gcc."""
    profile, wanted, source = plan.profile, plan.profile.compiler, plan.source
    is_decided = (
        wanted.family or wanted.version or plan.compiler.cc or plan.cuda or profile.is_cross
    )
    has_settings = plan.user_defines or plan.environment or plan.settings.config_settings
    is_untested = has_settings or profile.has_flags or plan.libc.folder
    locked = (LockedTools.parse(pin.version) for pin in pins if pin.kind == "profile")
    is_locked_to_gcc = any(tools.compiler.startswith("gcc") for tools in locked)
    if not plan.settings.tuning or is_decided or is_untested or is_locked_to_gcc:
        return plan
    tuning = tuning_for(
        source.recipe_folder,
        source.selection,
        profile,
        for_gpu=False,
        as_library=plan.as_library,
        name=CLANG_TUNING_FILE,
    )
    if not tuning:
        return plan
    if plan.servers.workers:  # clang's precompiled headers would keep every file away from them
        tuning = tuning.model_copy(update={"precompiled": ()})
    oldest = plan.recipe.needs.compilers.get("clang", "0")
    return replace(
        plan,
        compiler=choose_compilers(profile, {"clang": oldest}),
        tuning=tuning,
        tuning_file=CLANG_TUNING_FILE,
        patches=_patches(plan.recipe, tuning, profile),
    )


def _patches(recipe: Recipe, tuning: Tuning | None, profile: Profile) -> tuple[Patch, ...]:
    """Return the recipe's patches that this target needs, and then the tuning's."""
    needed = (
        p for p in recipe.patches if not p.when_lacking or profile.limits.lacks(p.when_lacking)
    )
    return (*needed, *(Patch(file=file) for file in (tuning.patches if tuning else ())))


def _check_plan(context: Context, plan: Plan) -> None:
    """Fail on whatever can be told to be impossible without the source."""
    check_paths(context, plan.compiler, plan.libc, plan.cuda)
    _check_plain_paths(context, plan)
    if plan.test:
        check_limits(plan.profile)
    if plan.profile.libc.kind == "musl":
        musl_release(plan.python)  # fails if there is no such Python for musl
    choose_libraries(plan.native_libraries, plan.profile)  # fails if the target cannot have one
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
