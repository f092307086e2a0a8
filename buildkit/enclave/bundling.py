"""From wheels to a folder that is ready for the LibOS's own programs."""

import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from buildkit.audit import Report, audit_paths
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError, InputError, UnavailableError
from buildkit.core.files import inside, read_text
from buildkit.core.inputs import Ledger
from buildkit.enclave.bundle import Bundle, Packages
from buildkit.enclave.cautions import cautions_for
from buildkit.enclave.libos import Image
from buildkit.enclave.record import ledger_like, wheels_like, write_record
from buildkit.enclave.request import Request, bundle_folder, check_names, check_request, libos_for
from buildkit.enclave.simulation import simulate
from buildkit.enclave.staging import APP, CERTIFICATES, LIBRARIES, ROOT, SCRIPT, Staged, stage
from buildkit.recipe.catalog import recipe_for_distribution, recipes_for_distributions
from buildkit.sandbox.dependencies import split_requests
from buildkit.sandbox.environment import Sandbox, open_sandbox
from buildkit.sandbox.interpreter import PREFIX, site_packages
from buildkit.sandbox.smoke import import_script
from buildkit.sandbox.test_command import Command
from buildkit.sandbox.wheels import Wheel, check_platforms, python_for
from buildkit.targets.loading import load_profile
from buildkit.targets.profile import Profile, ProfileRef
from buildkit.toolchain.sysroot import choose_libc_to_run_on, choose_sysroot, get_sysroot
from buildkit.wheelhouse import wheels_for

_MOST_THREADS = 4
_THREAD_CAPS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def bundle_wheels(
    wheels: Sequence[Path | str] = (),
    profile: ProfileRef = "occlum",
    *,
    output: Path | str = "dist",
    script: Path | None = None,
    arguments: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
    test_command: str | None = None,
    timeout: float | None = None,
    includes: Sequence[Path] = (),
    requirements: Sequence[str] = (),
    requirement_files: Sequence[str | Path] = (),
    python: str | None = None,
    threads: int | None = None,
    headroom: float = 2,
    memory_mb: int | None = None,
    like: Path | None = None,
    upgrade: bool = False,
    context: Context | None = None,
) -> Bundle:
    """Write `output`/bundle, once its tree has passed the audit and run in the simulation."""
    context, target = context or Context(), load_profile(profile)
    target = libos_for(target).as_shipped(target)
    context = replace(context, ledger=ledger_like(context, like, upgrade=upgrade))
    request = Request(
        profile=target,
        folder=bundle_folder(output),
        script=script,
        includes=tuple(includes),
        arguments=tuple(arguments),
        environment=dict(environment or {}),
        check=() if test_command is None else Command.parse(test_command).steps[0].words,
        project=Path.cwd(),
        timeout=timeout,
        headroom=headroom,
        memory_mb=memory_mb,
    )
    check_request(request)
    if fault := request.libos.fault_in_place(request.folder):
        context.warn(f"{fault}. Move the bundle first.")
    requests: Sequence[str | Path] = [*map(Path, wheels), *requirements]
    if requirement_files:
        requests, python = _gathered(context, target, requirement_files, requests, python, like)
    given, wanted = split_requests(requests)
    if not given:
        raise InputError("A bundle needs a wheel.", "Name one, or a requirements file with -r.")
    check_platforms(given, target)
    packages = Packages(python_for(given, target, python), tuple(given), tuple(wanted))
    threads = threads or min(_MOST_THREADS, len(os.sched_getaffinity(0)))
    with (
        open_sandbox(context, target, packages.python, given, wanted) as sandbox,
        tempfile.TemporaryDirectory(dir=request.folder.parent, prefix=".bundle-") as temporary,
    ):
        _check_sandbox(sandbox, request)
        _pin_stand_in(context, target)
        bundle = _make(context, request, packages, sandbox, threads, Path(temporary, "new"))
        if request.folder.exists():
            request.folder.rename(Path(temporary, "old"))
        shutil.move(Path(temporary, "new"), request.folder)
    return bundle


def _make(
    context: Context,
    request: Request,
    packages: Packages,
    sandbox: Sandbox,
    threads: int,
    folder: Path,
) -> Bundle:
    libos, profile, root = request.libos, request.profile, folder / ROOT
    context.step("Staging the image's files")
    script = _script(sandbox, packages.wheels, request.script)
    staged = stage(context, sandbox, script, request.includes, root)
    check_names(libos, (path.relative_to(root) for path in sorted(root.rglob("*"))))
    cautions = tuple(cautions_for(inside(root, APP), profile.limits)) if request.script else ()
    for caution in cautions:
        context.warn(caution)

    context.step("Auditing them")
    audit = _audit(staged, profile)

    context.step("Running them in the simulation")
    variables = _environment(request, sandbox, threads)
    output, peak = simulate(context, request, sandbox, staged, variables)

    name = _name(request.script, packages.wheels[0])
    command = (f"{PREFIX}/bin/python{packages.python}", SCRIPT, *request.arguments)
    resources = libos.resources(peak, request.headroom, request.memory_mb)
    libos.write(Image(name, profile, staged, sandbox.system, command, variables, resources), folder)
    inputs = {*context.ledger.used, *(each.as_input() for each in packages.wheels)}
    bundle = Bundle(
        folder=request.folder,
        command=command,
        peak=peak,
        headroom=request.headroom,
        resources=resources,
        audit=audit,
        test_output=output,
        test_summary=f"Passed {sandbox.describe()}.",
        inputs=tuple(sorted(inputs)),
        name=name,
        cautions=cautions,
        request=request,
        packages=packages,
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
    own = {each.name for each in split_requests(requests)[0]}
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
    if sandbox.system.version != (own := choose_libc_to_run_on(request.profile).version):
        raise CheckFailedError(
            f"Some of the packages need a newer musl than the image's {own}.",
            "Name older releases of them with --with, or build them with 'buildkit wheel'.",
        )


def _name(script: Path | None, wheel: Wheel) -> str:
    return re.sub(r"[^\w.-]|^[.-]", "_", script.stem if script else wheel.name, flags=re.ASCII)


def _environment(request: Request, sandbox: Sandbox, threads: int) -> dict[str, str]:
    packages = site_packages(sandbox.prefix, sandbox.python).glob("*.dist-info")
    recipes = recipes_for_distributions(each.name.partition("-")[0] for each in packages)
    return {
        **request.libos.environment,
        "PATH": f"{PREFIX}/bin",
        "HOME": "/tmp",
        "USER": "user",  # there is no /etc/passwd to look it up in
        "PYTHONTZPATH": f"{PREFIX}/share/zoneinfo",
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
        **request.environment,
    }


def _script(sandbox: Sandbox, wheels: Sequence[Wheel], own: Path | None) -> str:
    recipes = (recipe_for_distribution(wheel.name) for wheel in wheels)
    script = own or next((each.smoke_test for each in recipes if each), None)
    return read_text(script) if script else import_script(sandbox)


def _audit(staged: Staged, profile: Profile) -> Report:
    on_search_path = [path.name for path in inside(staged.root, LIBRARIES).glob("*.so*")]
    report = audit_paths([staged.root], profile=profile, provided=on_search_path)
    report.raise_errors(f"These files will not work on {profile.name}:", "No bundle was written.")
    return report
