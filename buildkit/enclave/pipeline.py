"""From wheels to a folder that is ready for the LibOS's own programs."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from buildkit.audit import Report, audit_paths
from buildkit.audit.rules.numpy_abi import allowed_numpy
from buildkit.binary.wheel import Wheel
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError, InputError, UnavailableError
from buildkit.core.files import inside, work_in_progress
from buildkit.core.ledger import Ledger
from buildkit.core.options import takes_fields_of
from buildkit.enclave.bundle import Bundle
from buildkit.enclave.cautions import cautions_for
from buildkit.enclave.libos import Image
from buildkit.enclave.record import (
    check_unmodified,
    ledger_like,
    was_resolved_as_wheelhouse,
    wheels_like,
    write_record,
)
from buildkit.enclave.request import Request, bundle_folder, check_names, check_request, libos_for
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
from buildkit.recipe.catalog import recipe_for_distribution, recipes_for_distributions
from buildkit.sandbox.commands import Command
from buildkit.sandbox.imports import import_script
from buildkit.sandbox.install import split_requests
from buildkit.sandbox.sandbox import Sandbox, open_sandbox
from buildkit.sandbox.system import PREFIX, site_packages
from buildkit.sandbox.wheels import check_platforms, python_for
from buildkit.target.load import load_profile
from buildkit.target.profile import Profile, ProfileRef
from buildkit.toolchain.sysroot import choose_sysroot, get_sysroot
from buildkit.wheelhouse.pipeline import wheels_for

_MOST_THREADS = 4
_THREAD_CAPS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_POSIX_ZONE = re.compile(r"(?:[A-Za-z]{3,}|<[\w+-]+>)[+-]?\d[\w<>+:,./-]*", re.ASCII)


class _NumpyMismatchError(CheckFailedError):
    """A package of the tree cannot work with the NumPy beside it."""


@dataclass(frozen=True)
class Packages:
    python: str
    wheels: tuple[Wheel, ...]
    requirements: tuple[Requirement, ...]
    resolved_as_wheelhouse: bool = False
    """Whether `wheels` is a whole set, chosen as `wheelhouse` chooses."""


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
    target = load_profile(settings.profile)
    target = libos_for(target).as_shipped(target)
    like, upgrade, test_command = settings.like, settings.upgrade, settings.test_command
    ledger_like(context, like, upgrade=upgrade)  # to refuse a bad record before the work
    run = RunOptions(
        profile=target,
        libos=libos_for(target),
        arguments=tuple(settings.arguments),
        environment=dict(settings.environment or {}),
        host_variables=tuple(dict.fromkeys(settings.host_variables)),
        test_command=() if test_command is None else Command.parse(test_command).steps[0].words,
        project=Path.cwd(),
        timeout=settings.timeout,
    )
    request = Request(
        profile=target,
        folder=bundle_folder(settings.output),
        script=settings.script,
        includes=tuple(settings.includes),
        run=run,
        headroom=settings.headroom,
        memory_mb=settings.memory_mb,
        debug=settings.debug,
    )
    check_request(request)
    included = list_included(context, request.includes)
    check_names(request.libos, included)
    _warn_of(context, request)
    requests: Sequence[str | Path] = [*map(Path, settings.wheels), *settings.requirements]
    threads = settings.threads or min(_MOST_THREADS, len(os.sched_getaffinity(0)))
    files = settings.requirement_files

    def make(*, as_wheelhouse: bool) -> Bundle:
        pinned = replace(context, ledger=ledger_like(context, like, upgrade=upgrade))
        chosen, version = requests, settings.python
        if as_wheelhouse:
            chosen, version = _gathered(pinned, target, files, requests, version, like)
        given, wanted = split_requests(chosen)
        if not given:
            raise InputError("A bundle needs a wheel.", "Name one, or a requirements file with -r.")
        check_platforms(given, target)
        version = python_for(given, target, version)
        packages = Packages(version, tuple(given), tuple(wanted), as_wheelhouse)
        return _publish(pinned, request, packages, included, threads)

    if files or was_resolved_as_wheelhouse(like):
        return make(as_wheelhouse=True)
    try:
        return make(as_wheelhouse=False)
    except _NumpyMismatchError:
        if like:
            raise
    context.note("The newest NumPy does not suit every package, so they are resolved again.")
    return make(as_wheelhouse=True)


def _warn_of(context: Context, request: Request) -> None:
    if fault := request.libos.fault_in_place(request.folder):
        context.warn(f"{fault}. Move the bundle first.")
    if stored := [name for name in request.run.possible_secrets if name in request.run.environment]:
        context.warn(
            f"The values of {', '.join(stored)} are written into {request.libos.title}'s "
            "configuration, which is not encrypted.\nTo keep one out of the bundle, name it with "
            "--host-env, and the host passes it in at the start."
        )
    if unset := [
        name for name in request.run.host_variables if name not in request.run.host_values
    ]:
        context.note(f"The test runs without {', '.join(unset)}, which this shell does not set.")


def _publish(
    context: Context,
    request: Request,
    packages: Packages,
    included: Mapping[Path, Path],
    threads: int,
) -> Bundle:
    """Make the bundle beside its folder, and then put it in the place of any earlier one."""
    profile, wheels = request.profile, packages.wheels
    with (
        open_sandbox(context, profile, packages.python, wheels, packages.requirements) as sandbox,
        work_in_progress(request.folder.parent) as temporary,
    ):
        _check_sandbox(sandbox, request)
        _pin_stand_in(context, profile)
        bundle = _make(context, request, packages, sandbox, included, threads, temporary / "new")
        check_unmodified(request.folder)  # again, since the test may have taken an hour
        if request.folder.exists():
            request.folder.rename(temporary / "old")
        (temporary / "new").rename(request.folder)
    return bundle


def _make(
    context: Context,
    request: Request,
    packages: Packages,
    sandbox: Sandbox,
    included: Mapping[Path, Path],
    threads: int,
    folder: Path,
) -> Bundle:
    libos, profile, root = request.libos, request.profile, folder / ROOT
    context.step("Staging the image's files")
    file = request.script or _smoke_test(packages.wheels)
    script = file.read_bytes() if file else import_script(sandbox).encode()
    staged = stage(context, sandbox, script, included, root)
    check_names(libos, (path.relative_to(root) for path in sorted(root.rglob("*"))))
    _check_numpy(staged, packages.python)
    variables = _environment(request, sandbox, threads)
    _check_time_zone(root, variables)
    cautions = tuple(cautions_for(inside(root, APP), profile.limits)) if request.script else ()
    for caution in cautions:
        context.warn(caution)

    context.step("Auditing them")
    audit = _audit(staged, profile)

    context.step("Running them in the simulation")
    test, peak = simulate(context, request.run, sandbox, staged, variables, is_import_test=not file)

    name = _name(request.script, packages.wheels[0])
    command = (f"{PREFIX}/bin/python{packages.python}", SCRIPT, *request.run.arguments)
    resources = libos.resources(peak, request.headroom, request.memory_mb)
    image = Image(
        name=name,
        profile=profile,
        staged=staged,
        system=sandbox.system,
        command=command,
        environment=variables,
        resources=resources,
        host_variables=request.run.host_variables,
        debug=request.debug,
    )
    libos.write(image, folder)
    inputs = {*context.ledger.used, *(each.as_input() for each in packages.wheels)}
    bundle = Bundle(
        folder=request.folder,
        command=command,
        peak=peak,
        headroom=request.headroom,
        resources=resources,
        audit=audit,
        test_output=test.output,
        test_summary=test.summary,
        inputs=tuple(sorted(inputs)),
        name=name,
        cautions=cautions,
        sandbox_proved=test.sandbox_proved,
        cpu_proved=test.cpu_proved,
        python=packages.python,
        debug=request.debug,
        resolved_as_wheelhouse=packages.resolved_as_wheelhouse,
        run_options=request.run,
    )
    write_record(folder, bundle.to_json())
    return bundle


def _gathered(
    context: Context,
    profile: Profile,
    files: Sequence[str | Path],
    requests: Sequence[str | Path],
    python: str | None,
    like: Path | None,
) -> tuple[list[Path], str]:
    """The files' wheels. They are held to those of an earlier bundle, but for the user's own."""
    own = {each.project for each in split_requests(requests)[0]}
    pins = {each.name: each for each in wheels_like(like) if each.name not in own}
    wheels, python = wheels_for(
        files,
        profile,
        requirements=requests,
        python=python,
        pins={name: each.version for name, each in pins.items()},
        context=replace(context, ledger=Ledger()),
    )
    for now in (each.as_input() for each in split_requests(wheels)[0] if like):
        if pins.get(now.name, now) != now:
            raise context.ledger.drift(f"the wheel is {now}; it has {pins[now.name]}")
        if not (now.name in {*pins, *own} or context.ledger.upgrading):
            raise context.ledger.lack(f"the wheel {now}")
    return wheels, python


def _pin_stand_in(context: Context, profile: Profile) -> None:
    """With --like on a machine that has no SDK, the test runs on the ready-made glibc."""
    libc = profile.libc.model_copy(update={"sdk": None})
    if profile.libc.sdk and libc.kind == "glibc" and not libc.sysroot:
        get_sysroot(context, choose_sysroot(profile.model_copy(update={"libc": libc})))


def _check_sandbox(sandbox: Sandbox, request: Request) -> None:
    if sandbox.weak_loader and request.includes:
        raise UnavailableError(
            "This machine forbids namespaces, so the script could not find its files in /app.",
            "Bundle on a machine that allows them, or leave out --include.",
        )


def _check_numpy(staged: Staged, python: str) -> None:
    """Fail if a package's binaries were built for another NumPy than the tree has."""
    packages = site_packages(inside(staged.root, PREFIX), python)
    by_package = defaultdict(list)
    for binary in staged.binaries:
        if (path := staged.root / binary.path).is_relative_to(packages):
            by_package[path.relative_to(packages).parts[0]].append(binary)
    for numpy in packages.glob("numpy-*.dist-info"):
        version = numpy.stem.partition("-")[2]
        for name, binaries in by_package.items():
            allowed = SpecifierSet(allowed_numpy(binaries) or "")
            if name != "numpy" and not allowed.contains(version, prereleases=True):
                raise _NumpyMismatchError(
                    f"{name} was built for numpy{allowed}, and cannot work with NumPy {version}.",
                    f"Add --with 'numpy{allowed}', with no --like, or use another release of it.",
                )


def _check_time_zone(root: Path, variables: Mapping[str, str]) -> None:
    """Fail on a TZ that libc would silently take for UTC."""
    zone = variables.get("TZ", "").removeprefix(":")
    file = inside(root, str(Path(variables.get("TZDIR", ZONES), zone)))
    if zone and not (_POSIX_ZONE.fullmatch(zone) or file.is_file()):
        raise InputError(
            "The value of TZ is not a time zone that the image has.",
            "Write it like Europe/Berlin, with that letter case.",
        )


def _name(script: Path | None, wheel: Wheel) -> str:
    return re.sub(r"[^\w.-]|^[.-]", "_", script.stem if script else wheel.project, flags=re.ASCII)


def _environment(request: Request, sandbox: Sandbox, threads: int) -> dict[str, str]:
    packages = site_packages(sandbox.prefix, sandbox.python).glob("*.dist-info")
    recipes = recipes_for_distributions(each.name.partition("-")[0] for each in packages)
    variables = {
        **request.libos.environment,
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
        **request.run.environment,
    }
    return {name: it for name, it in variables.items() if name not in request.run.host_variables}


def _smoke_test(wheels: Sequence[Wheel]) -> Path | None:
    recipes = (recipe_for_distribution(wheel.project) for wheel in wheels)
    return next((each.smoke_test for each in recipes if each), None)


def _audit(staged: Staged, profile: Profile) -> Report:
    on_search_path = [path.name for path in inside(staged.root, LIBRARIES).glob("*.so*")]
    report = audit_paths([staged.root], profile=profile, provided=on_search_path)
    report.raise_errors(f"These files will not work on {profile.name}:", "No bundle was written.")
    return report
