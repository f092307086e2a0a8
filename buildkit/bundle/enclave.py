"""The steps of a bundle that only an enclave has: its checks, its simulation and its limits."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from buildkit.bundle import checks, production, stage
from buildkit.bundle.application import Application
from buildkit.bundle.libos import EnclaveImage, Resources, cautions_for
from buildkit.bundle.measure import Peak
from buildkit.bundle.production import Overlay, Production
from buildkit.bundle.settings import BundleSettings
from buildkit.bundle.simulate import RunOptions, simulate
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError, InputError, UnavailableError
from buildkit.core.files import inside
from buildkit.recipe import catalog
from buildkit.sandbox.commands import Command
from buildkit.sandbox.sandbox import Sandbox
from buildkit.sandbox.system import PREFIX, site_packages
from buildkit.sandbox.test import SmokeResult
from buildkit.target.profile import Profile
from buildkit.toolchain.sysroot import choose_sysroot, get_sysroot

_MOST_THREADS = 4
_THREAD_CAPS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(frozen=True)
class Enclave:
    """What the simulation has shown of an enclave."""

    test_result: SmokeResult
    peak: Peak
    resources: Resources
    cautions: tuple[str, ...]


def run_options(settings: BundleSettings, profile: Profile) -> RunOptions:
    """Return how the enclave is run. An option wins over the overlay's setting for it."""
    libos, text = checks.libos_for(profile), settings.test_command
    profile = libos.as_shipped(profile)
    overlay = libos.read_overlay(Path(settings.overlay)) if settings.overlay else Overlay()
    encrypted = production.encrypted_places(list(map(str, settings.encrypted)))
    production.check_mounts(overlay, encrypted)
    return RunOptions(
        profile=profile,
        libos=libos,
        arguments=tuple(settings.arguments),
        environment={**overlay.environment, **(settings.environment or {})},
        host_variables=tuple(dict.fromkeys((*settings.host_variables, *overlay.host_variables))),
        test_command=() if text is None else Command.parse(text).steps[0].words,
        project=Path.cwd(),
        timeout=settings.timeout,
        production=Production(
            encrypted,
            attest=settings.attest or overlay.attest,
            debug=settings.debug or bool(overlay.debug),
            overlay=overlay,
            libc=libos.installed_libc(profile),
        ),
    )


def check_request(
    context: Context, settings: BundleSettings, run: RunOptions, included: Mapping[Path, Path]
) -> tuple[RunOptions, dict[Path, Path]]:
    """Fail, before any work, on what the LibOS cannot take.

    Return the included files that go into the image, and options that hold those to be encrypted.
    """
    shipped, withheld = production.split_included(included, run.production.encrypted)
    asked = replace(run.production, withheld=withheld)
    for path in map(Path, settings.encrypted):
        (place,) = production.encrypted_places([str(path)])
        if place not in withheld and not path.is_absolute() and path.exists():
            raise InputError(
                f"--encrypted {path} names {place} in the enclave, and nothing is included there.",
                f"Add --include {path.parts[0]}, or write {place} for a mount that starts empty.",
            )
    run.libos.check(run.profile, settings.memory_mb or asked.overlay.memory_mb)
    checks.check_names(run.libos, [*shipped, *map(Path, asked.encrypted)])
    checks.check_variables(run.environment, run.host_variables)  # with those of the overlay
    for name in run.host_variables:
        if name.startswith("SECRET_PROVISION_") and name != "SECRET_PROVISION_SERVERS":
            raise InputError(
                f"With {name} from the host, the host could choose the key.", "Set it with --env."
            )
    for warning in run.libos.check_production(asked, run.environment):
        context.warn(warning)
    if insecure := [*asked.overlay.insecure, *["debugging"] * bool(asked.overlay.debug)]:
        context.warn(f"{settings.overlay} makes the enclave insecure, with {', '.join(insecure)}.")
    checks.warn_of_settings(context, run, checks.bundle_folder(settings.output))
    return replace(run, production=asked), shipped


def finish(context: Context, application: Application, run: RunOptions) -> Enclave:
    """Run the audited tree in the simulation, and write the LibOS's configuration beside it."""
    settings, sandbox, staged = application.settings, application.sandbox, application.staged
    libos, root = run.libos, staged.root
    asked = run.production
    if sandbox.weak_loader and (settings.includes or asked.encrypted):
        raise UnavailableError(
            "This machine forbids namespaces, so the script could not find its files in /app.",
            "Bundle on a machine that allows them, or leave out --include and --encrypted.",
        )
    _pin_fallback_glibc(context, run.profile)
    variables = _environment(context, run, sandbox, settings.threads)
    checks.check_names(libos, (path.relative_to(root) for path in sorted(root.rglob("*"))))
    checks.check_time_zone(root, variables)
    app = inside(root, stage.APP)
    cautions = tuple(cautions_for(app, run.profile.limits)) if settings.has_entry_point else ()
    for caution in cautions:
        context.warn(caution)

    context.step("Running them in the simulation")
    test, peak = simulate(context, run, application, variables)
    memory_mb = settings.memory_mb or asked.overlay.memory_mb
    resources = libos.resources(peak, settings.headroom, memory_mb)
    if (threads := asked.overlay.threads) is not None:
        if threads <= peak.threads:
            raise CheckFailedError(
                f"The script used {peak.threads} threads, and the overlay's {threads} must also "
                f"hold {libos.title}'s own.",
                f"Raise it to {resources.threads}, or leave it out.",
            )
        resources = replace(resources, threads=threads)
    image = EnclaveImage(
        name=application.name,
        profile=run.profile,
        staged=staged,
        system=sandbox.system,
        command=application.command,
        environment=variables,
        resources=resources,
        host_variables=run.host_variables,
        production=asked,
    )
    libos.write(image, application.folder)
    return Enclave(test, peak, image.resources, cautions)


def _pin_fallback_glibc(context: Context, profile: Profile) -> None:
    """Record the ready-made glibc too, on which --like tests where the SDK is not installed."""
    libc = profile.libc.model_copy(update={"sdk": None})
    if profile.libc.sdk and libc.kind == "glibc" and not libc.sysroot:
        get_sysroot(context, choose_sysroot(profile.model_copy(update={"libc": libc})))


def _environment(
    context: Context, run: RunOptions, sandbox: Sandbox, threads: int | None
) -> dict[str, str]:
    """Return the enclave's variables: the defaults, then the recipes', then the user's."""
    packages = site_packages(sandbox.prefix, sandbox.python).glob("*.dist-info")
    recipes = catalog.recipes_for_distributions(
        (each.name.partition("-")[0] for each in packages), context.recipes
    )
    threads = threads or min(_MOST_THREADS, len(os.sched_getaffinity(0)))
    variables = {
        **run.libos.environment,
        "PATH": f"{PREFIX}/bin",
        "HOME": "/tmp",
        "USER": "user",  # there is no /etc/passwd to look it up in
        "TMPDIR": "/tmp",
        "TZDIR": stage.ZONES,
        "PYTHONTZPATH": stage.ZONES,
        "SSL_CERT_FILE": stage.CERTIFICATES,
        "LD_LIBRARY_PATH": f"{sandbox.system.libdir}:{stage.LIBRARIES}",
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
