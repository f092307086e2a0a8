"""Deciding everything about a build, and refusing what cannot work, before any download."""

import re
from collections.abc import Callable, Collection
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from buildkit.builder.drivers import choose_driver
from buildkit.builder.lockfile import Tools, key_of, read_lock
from buildkit.builder.plan import Plan
from buildkit.builder.preflight import check_plan, check_source
from buildkit.builder.servers import Servers, find_distcc, parse_servers
from buildkit.builder.settings import Settings
from buildkit.builder.source.cibuildwheel import with_cibuildwheel
from buildkit.builder.source.project_settings import Pyproject, with_own_settings
from buildkit.builder.source.resolve import Source, fetch_project, resolve_source
from buildkit.builder.variants import choose_variants
from buildkit.core.context import Context
from buildkit.core.errors import InputError, NoWheelsError
from buildkit.core.files import source_date_epoch
from buildkit.core.ledger import Input
from buildkit.core.versions import python_number, version_key
from buildkit.cuda.releases import RELEASES
from buildkit.recipe.model import Patch
from buildkit.recipe.tuning import Tuning, for_another_build, tuning_for
from buildkit.sandbox.commands import Command
from buildkit.target.host import default_jobs
from buildkit.target.load import is_built_in, load_profile
from buildkit.target.profile import Profile
from buildkit.toolchain import glibc
from buildkit.toolchain.python import choose_python
from buildkit.toolchain.sysroot import choose_sysroot

T = TypeVar("T")
_OLDEST_MINOR = 11  # of the Pythons that run buildkit


def make_plan(context: Context, settings: Settings, fetched: Source | None = None) -> Plan:
    """Where the settings leave a choice open, a lock file makes it."""
    settings, decide = _checked(settings), partial(_decide, fetched=fetched)
    if not (settings.lock and settings.lock.is_file()):
        return decide(context, settings)
    quiet, builds = replace(context, listener=None), read_lock(settings.lock)
    try:
        plan = decide(quiet, settings)
    except InputError:  # no toolkit supports the probed GPUs, which the lock may pass over
        plan = decide(quiet, settings, use_gpus=False)
    alike = [
        (name, python)
        for name, profile, python in builds
        if name.split()[:1] == [plan.recipe.name] and profile == plan.profile.name
    ]
    python, pythons = plan.python, {python for _, python in alike}
    if pythons and python not in pythons and plan.python_is_default:
        python = max(sorted(pythons), key=lambda each: version_key(python_number(each)))
        settings = replace(settings, python=python)
    # A lock of the build for the CPU holds, whatever GPUs the machine has.
    use_gpus = [name for name, each in alike if each == python] != [plan.recipe.name]
    pins = builds.get(key_of(decide(quiet, settings, use_gpus=use_gpus)), frozenset())
    return decide(context, settings, pins, use_gpus=use_gpus)


def with_source(context: Context, plan: Plan) -> Plan:
    """The plan for a project without a recipe is complete only once its source is at hand."""
    if not plan.source.awaits_fetching:
        return plan
    fetched = fetch_project(context, plan.source, plan.python)
    return make_plan(context, plan.settings, fetched)


def with_locked_tools(plan: Plan, pins: Collection[Input]) -> Plan:
    """The compiler, libc and toolkit of the lock, where buildkit would now fetch others."""
    of_profile = [pin for pin in pins if (pin.kind, pin.name) == ("profile", plan.profile.name)]
    if not of_profile:
        return plan
    locked, compiler, cuda = Tools.parse(max(of_profile).version), plan.compiler, plan.cuda
    version = locked.compiler.removeprefix(f"{compiler.family} ")
    was_fetched = any(pin.group.startswith(f"{compiler.family}-{version}") for pin in pins)
    if was_fetched and not (compiler.cc or plan.profile.compiler.version):
        oldest = plan.recipe.needs.compilers.get(compiler.family, "0")
        compiler = replace(compiler, version=max(version, oldest, key=version_key))
    if cuda and locked.may_choose_cuda(plan):
        release = next((each for each in RELEASES if each.version == locked.cuda), cuda.release)
        cuda = replace(cuda, release=release)
    libc = glibc.as_locked(plan.libc, plan.profile, locked.libc)
    return replace(plan, compiler=compiler, libc=libc, cuda=cuda)


def on_usable_python(context: Context, plan: Plan, attempt: Callable[[Plan], T]) -> T:
    """The Python that runs buildkit is only a default, and may be too new for the target."""
    try:
        return attempt(with_source(context, plan))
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
                older = make_plan(context, replace(plan.settings, python=f"3.{minor}", lock=None))
                older = with_source(context, older)
            except InputError:  # the project needs a newer one
                break
            try:
                return attempt(older)
            except NoWheelsError:
                continue
        raise error from None


def _checked(settings: Settings) -> Settings:
    """With one spelling of each value, and none of the API's further arguments."""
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
    values = {each.name: getattr(settings, each.name) for each in fields(Settings)}
    return replace(
        Settings(**values),
        as_library=settings.as_library or settings.jar,
        defines=dict(settings.defines or {}),
        library_dirs=tuple(folder.resolve() for folder in settings.library_dirs),
        config_settings=dict(settings.config_settings or {}),
        environment=dict(settings.environment or {}),
        native_libraries=tuple(settings.native_libraries),
        provided=tuple(settings.provided),
        requirements=tuple(settings.requirements),
        lock=Path(settings.lock) if settings.lock else None,
    )


def _decide(
    context: Context,
    settings: Settings,
    pins: Collection[Input] = (),
    *,
    fetched: Source | None,
    use_gpus: bool = True,
) -> Plan:
    given = load_profile(settings.profile, compute=settings.compute, cuda=settings.cuda)
    python = choose_python(given, settings.python)
    release = next((p for p in pins if p.kind == "source" and p.group == p.name), None)
    source = fetched or resolve_source(settings.source, settings.tree, python, release)
    settings, test_command = _with_projects_say(context, settings, source, given, python)
    if fetched:  # all else was said of the first plan
        context = replace(context, listener=None)
    libc = choose_sysroot(given)
    variants = choose_variants(context, settings, source, given, use_gpus=use_gpus)
    recipe, profile = variants.recipe, variants.profile
    source = source.with_recipe(recipe)
    tuning, untuned = _tuning(settings, source, profile, pins, for_gpu=bool(variants.cuda))
    patches = (*recipe.patches, *(Patch(file=file) for file in (tuning.patches if tuning else ())))
    servers = parse_servers(settings.compiler_cache, settings.conan_remote, settings.distcc)
    if servers.workers and not context.offline:
        find_distcc()
    plan = Plan(
        settings=settings,
        source=source,
        profile=profile,
        built_in_profile=is_built_in(given),
        python=python,
        compiler=variants.compiler,
        libc=libc,
        cuda=variants.cuda,
        features=variants.features,
        patches=tuple(
            p for p in patches if not p.when_lacking or profile.limits.lacks(p.when_lacking)
        ),
        tuning=tuning,
        jobs=settings.jobs or default_jobs(recipe.needs.memory_mb),
        servers=Servers() if context.offline else servers,
        epoch=source_date_epoch(),
        test_command=test_command,
        untuned=tuple(untuned),
    )
    plan = with_locked_tools(plan, pins)
    if source.local and source.local.is_dir():  # an archive is not unpacked yet
        choose_driver(plan, project := plan.find_project(source.local, source.local))
        check_source(replace(context, listener=None), plan, project)
        plan = replace(plan, conanfile=project.conanfile)
    check_plan(context, plan)
    if source.recipe_folder and not (source.local or source.selection.sha256 or release):
        known = "has no checksum of" if source.selection.url else "does not know"
        context.warn(
            f"The recipe {known} {recipe.name} {source.selection.version}. It will be "
            "tried with no pinned checksum, and may not build."
        )
    return plan


def _with_projects_say(
    context: Context, settings: Settings, source: Source, profile: Profile, python: str
) -> tuple[Settings, Command | None]:
    """The settings with what the project adds, and the test. A recipe speaks for its project."""
    recipe, origin, command = source.selection.recipe, source.local or source.fetched, None
    if origin and not source.recipe_folder:
        if source.local and source.project_folder:
            pyproject = Pyproject.of_own(source.project_folder)
        else:
            pyproject = Pyproject.of_downloaded(source.project_folder or origin, recipe.name)
        settings = with_own_settings(context, settings, pyproject)
        if not settings.as_library:
            settings, command = with_cibuildwheel(
                context,
                settings,
                pyproject,
                profile,
                python,
                is_release=not origin.is_dir(),
            )
    text = settings.test_command
    if text is None and not settings.as_library:
        text = recipe.test_command
    return _checked(settings), command if text is None else Command.parse(text)


def _tuning(
    settings: Settings, source: Source, profile: Profile, pins: Collection[Input], *, for_gpu: bool
) -> tuple[Tuning | None, list[str]]:
    """What applies of the recipe's tuning, and the keys that the user's settings turn off."""
    folder, selection, defines = source.recipe_folder, source.selection, settings.defines or {}
    if not settings.tuning:
        return None, []
    tuning = tuning_for(folder, selection, profile, for_gpu=for_gpu, as_library=settings.as_library)
    if not (tuning and (defines or profile.has_flags)):
        return tuning, []
    if "CMAKE_PROJECT_INCLUDE" in defines:  # which is how the tuning gets in
        return None, ["all"]
    # Such a build was once untuned, so its lock may lack these patches.
    pinned = {pin.name for pin in pins if pin.kind == "patch"}
    if pins and not pinned.issuperset(file.name for file in tuning.patches):
        return None, ["all"]
    return for_another_build(tuning, defines)
