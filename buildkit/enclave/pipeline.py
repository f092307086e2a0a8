"""The steps from wheels to a bundle that Occlum or Gramine can take, in the order of running."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from buildkit.audit import Report, audit_paths
from buildkit.binary.wheel import Wheel
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import inside, work_in_progress
from buildkit.core.ledger import Ledger
from buildkit.core.options import takes_fields_of
from buildkit.enclave.bundle import (
    Bundle,
    check_unmodified,
    check_wheels_like,
    ledger_from_bundle,
    was_resolved_as_wheelhouse,
    wheels_of_bundle,
    write_record,
)
from buildkit.enclave.cautions import cautions_for
from buildkit.enclave.checks import (
    NumpyMismatchError,
    bundle_folder,
    check_names,
    check_numpy,
    check_sandbox,
    check_settings,
    check_time_zone,
    libos_for,
    warn_of_settings,
)
from buildkit.enclave.libos import EnclaveImage
from buildkit.enclave.settings import BundleSettings
from buildkit.enclave.simulate import RunOptions, simulate
from buildkit.enclave.stage import (
    APP,
    CERTIFICATES,
    LIBRARIES,
    ROOT,
    SCRIPT,
    ZONES,
    Staged,
    list_included,
    stage,
)
from buildkit.recipe.catalog import (
    known_recipes,
    recipe_for_distribution,
    recipes_for_distributions,
)
from buildkit.sandbox.commands import Command
from buildkit.sandbox.imports import import_script
from buildkit.sandbox.install import check_platforms, python_for, split_requests
from buildkit.sandbox.sandbox import Sandbox, open_sandbox
from buildkit.sandbox.system import PREFIX, site_packages
from buildkit.target.load import load_profile
from buildkit.target.profile import Profile, ProfileRef
from buildkit.toolchain.sysroot import choose_sysroot, get_sysroot
from buildkit.wheelhouse.pipeline import wheels_for

_MOST_THREADS = 4
_THREAD_CAPS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(frozen=True, kw_only=True)
class _Arguments(BundleSettings):
    context: Context | None = None


@takes_fields_of(_Arguments, ProfileRef=ProfileRef)
def bundle_wheels(settings: _Arguments) -> Bundle:
    """Write `output`/bundle, once its tree has passed the audit and run in the simulation.

    The host passes in the `host_variables` when it starts the enclave. With `debug`, it can read
    the enclave's memory.
    """
    context = (settings.context or Context()).writing_to(Path(settings.output))
    context = replace(context, recipes=(*settings.recipes, *context.recipes))

    # 1. Refuse all that can be refused before any work.
    run = _run_options(settings)
    ledger_from_bundle(context, settings.like, upgrade=settings.upgrade)
    known_recipes(context.recipes)
    folder = bundle_folder(settings.output)
    check_settings(settings, run, folder)
    included = list_included(context, settings.includes)
    check_names(run.libos, included)
    warn_of_settings(context, run, folder)

    # Wheels that are only named get the newest dependencies, as from pip. If that NumPy does not
    # suit them, the steps run again with the wheelhouse's resolver, which heeds NumPy's ABI.
    if not (settings.requirement_files or was_resolved_as_wheelhouse(settings.like)):
        try:
            return _make_bundle(context, settings, run, included, folder, as_wheelhouse=False)
        except NumpyMismatchError:
            if settings.like:
                raise
        context.note("The newest NumPy does not suit every package, so they are resolved again.")
    return _make_bundle(context, settings, run, included, folder, as_wheelhouse=True)


def _make_bundle(
    context: Context,
    settings: BundleSettings,
    run: RunOptions,
    included: Mapping[Path, Path],
    folder: Path,
    *,
    as_wheelhouse: bool,
) -> Bundle:
    """Make the bundle beside `folder`, and then put it in the place of any earlier one."""
    profile, libos = run.profile, run.libos
    context = replace(
        context, ledger=ledger_from_bundle(context, settings.like, upgrade=settings.upgrade)
    )

    # 2. Choose the wheels and the Python.
    requests: Sequence[str | Path] = [*map(Path, settings.wheels), *settings.requirements]
    python = settings.python
    if as_wheelhouse:
        requests, python = _resolve_as_wheelhouse(context, settings, profile, requests)
    wheels, requirements = split_requests(requests)
    if not wheels:
        raise InputError("A bundle needs a wheel.", "Name one, or a requirements file with -r.")
    check_platforms(wheels, profile)
    python = python_for(wheels, profile, python)

    # 3. Install them on the target's libc.
    with (
        open_sandbox(context, profile, python, wheels, requirements) as sandbox,
        work_in_progress(folder.parent) as temporary,
    ):
        check_sandbox(sandbox, settings.includes)
        _pin_fallback_glibc(context, profile)

        # 4. Stage the image's tree.
        context.step("Staging the image's files")
        new, root = temporary / "new", temporary / "new" / ROOT
        file = settings.script or _smoke_test(context, wheels)
        script = file.read_bytes() if file else import_script(sandbox).encode()
        staged = stage(context, sandbox, script, included, root)
        variables = _environment(context, run, sandbox, settings.threads)
        check_names(libos, (path.relative_to(root) for path in sorted(root.rglob("*"))))
        check_numpy(staged, python)
        check_time_zone(root, variables)
        cautions = tuple(cautions_for(inside(root, APP), profile.limits)) if settings.script else ()
        for caution in cautions:
            context.warn(caution)

        # 5. Audit it, run it, and measure what it takes.
        context.step("Auditing them")
        audit = _audit(staged, profile)
        context.step("Running them in the simulation")
        test, peak = simulate(context, run, sandbox, staged, variables, is_import_test=not file)

        # 6. Write the LibOS's configuration, and the record.
        image = EnclaveImage(
            name=_name(settings.script, wheels[0]),
            profile=profile,
            staged=staged,
            system=sandbox.system,
            command=(f"{PREFIX}/bin/python{python}", SCRIPT, *run.arguments),
            environment=variables,
            resources=libos.resources(peak, settings.headroom, settings.memory_mb),
            host_variables=run.host_variables,
            debug=settings.debug,
        )
        libos.write(image, new)
        bundle = Bundle(
            folder=folder,
            name=image.name,
            command=image.command,
            python=python,
            peak=peak,
            headroom=settings.headroom,
            resources=image.resources,
            audit=audit,
            cautions=cautions,
            test_output=test.output,
            test_summary=test.summary,
            sandbox_proved=test.sandbox_proved,
            cpu_proved=test.cpu_proved,
            inputs=tuple(sorted({*context.ledger.used, *(each.as_input() for each in wheels)})),
            debug=settings.debug,
            resolved_as_wheelhouse=as_wheelhouse,
            run_options=run,
        )
        write_record(new, bundle.to_json())

        # 7. Publish it.
        check_unmodified(folder)  # again, since the test may have taken an hour
        if folder.exists():
            folder.rename(temporary / "old")
        new.rename(folder)
    return bundle


def _run_options(settings: BundleSettings) -> RunOptions:
    profile, text = load_profile(settings.profile), settings.test_command
    libos = libos_for(profile)
    return RunOptions(
        profile=libos.as_shipped(profile),
        libos=libos,
        arguments=tuple(settings.arguments),
        environment=dict(settings.environment or {}),
        host_variables=tuple(dict.fromkeys(settings.host_variables)),
        test_command=() if text is None else Command.parse(text).steps[0].words,
        project=Path.cwd(),
        timeout=settings.timeout,
    )


def _resolve_as_wheelhouse(
    context: Context, settings: BundleSettings, profile: Profile, requests: Sequence[str | Path]
) -> tuple[list[Path], str]:
    """Return the whole set's wheels and their Python.

    With --like they are held to those of the earlier bundle, but for the user's own wheel files.
    """
    own = {each.project for each in split_requests(requests)[0]}
    pins = [each for each in wheels_of_bundle(settings.like) if each.name not in own]
    wheels, python = wheels_for(
        settings.requirement_files,
        profile,
        requirements=requests,
        python=settings.python,
        pins={each.name: each.version for each in pins},
        context=replace(context, ledger=Ledger()),
    )
    if settings.like:
        resolved = (each.as_input() for each in split_requests(wheels)[0])
        check_wheels_like(context.ledger, pins, (it for it in resolved if it.name not in own))
    return wheels, python


def _pin_fallback_glibc(context: Context, profile: Profile) -> None:
    """Record the ready-made glibc too, on which --like tests where the SDK is not installed."""
    libc = profile.libc.model_copy(update={"sdk": None})
    if profile.libc.sdk and libc.kind == "glibc" and not libc.sysroot:
        get_sysroot(context, choose_sysroot(profile.model_copy(update={"libc": libc})))


def _smoke_test(context: Context, wheels: Sequence[Wheel]) -> Path | None:
    """Return the smoke test of the first wheel that has a recipe."""
    recipes = (recipe_for_distribution(wheel.project, context.recipes) for wheel in wheels)
    return next((each.smoke_test for each in recipes if each), None)


def _environment(
    context: Context, run: RunOptions, sandbox: Sandbox, threads: int | None
) -> dict[str, str]:
    """Return the enclave's variables: the defaults, then the recipes', then the user's."""
    packages = site_packages(sandbox.prefix, sandbox.python).glob("*.dist-info")
    recipes = recipes_for_distributions(
        (each.name.partition("-")[0] for each in packages), context.recipes
    )
    threads = threads or min(_MOST_THREADS, len(os.sched_getaffinity(0)))
    variables = {
        **run.libos.environment,
        "PATH": f"{PREFIX}/bin",
        "HOME": "/tmp",
        "USER": "user",  # there is no /etc/passwd to look it up in
        "TMPDIR": "/tmp",
        "TZDIR": ZONES,
        "PYTHONTZPATH": ZONES,
        "SSL_CERT_FILE": CERTIFICATES,
        "LD_LIBRARY_PATH": f"{sandbox.system.libdir}:{LIBRARIES}",
        "PYTHONHOME": PREFIX,
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
        # Each arena reserves 64 MB, which an enclave must really have.
        "MALLOC_ARENA_MAX": "1",
        # Libraries size their pools by the host's cores, whatever the enclave allows.
        **dict.fromkeys(_THREAD_CAPS, str(threads)),
        **{key: value for each in recipes for key, value in each.enclave.environment.items()},
        **run.environment,
    }
    return {name: it for name, it in variables.items() if name not in run.host_variables}


def _audit(staged: Staged, profile: Profile) -> Report:
    """Audit the tree, and fail on any error."""
    on_search_path = [path.name for path in inside(staged.root, LIBRARIES).glob("*.so*")]
    report = audit_paths([staged.root], profile=profile, provided=on_search_path)
    report.raise_errors(f"These files will not work on {profile.name}:", "No bundle was written.")
    return report


def _name(script: Path | None, wheel: Wheel) -> str:
    """Return a name for the image that is safe as a file's name and as an argument."""
    return re.sub(r"[^\w.-]|^[.-]", "_", script.stem if script else wheel.project, flags=re.ASCII)
