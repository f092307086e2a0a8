"""From wheels to a folder that is ready for `occlum build`."""

import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from buildkit.audit import Report, audit_paths
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError, InputError, UnavailableError
from buildkit.core.files import inside, output_folder, read_text
from buildkit.core.inputs import Input, Ledger
from buildkit.enclave import occlum
from buildkit.enclave.occlum import Resources
from buildkit.enclave.record import (
    BOM_FILE,
    CONFIGURATION_FILE,
    check_unmodified,
    ledger_like,
    wheels_like,
    write_record,
)
from buildkit.enclave.simulation import Peak, simulate
from buildkit.enclave.staging import LIBRARIES, SCRIPT, Staged, stage
from buildkit.explain.failures import known_cures
from buildkit.recipe.catalog import recipe_for_distribution
from buildkit.sandbox.dependencies import split_requests
from buildkit.sandbox.environment import Sandbox, open_sandbox
from buildkit.sandbox.interpreter import PREFIX
from buildkit.sandbox.smoke import import_script
from buildkit.sandbox.wheels import Wheel, check_platforms, python_for
from buildkit.targets.loading import list_profiles, load_profile
from buildkit.targets.profile import Profile, ProfileRef
from buildkit.toolchain.glibc import sdk_version
from buildkit.toolchain.sysroot import choose_sysroot, get_sysroot
from buildkit.wheelhouse import wheels_for

_MOST_THREADS = 4


@dataclass(frozen=True)
class Bundle:
    folder: Path
    command: tuple[str, ...]
    """What to give `occlum run`."""
    peak: Peak
    headroom: float
    resources: Resources
    audit: Report
    test_output: str
    test_summary: str
    inputs: tuple[Input, ...]

    def to_json(self) -> dict[str, Any]:
        return {
            "folder": str(self.folder),
            "command": list(self.command),
            "peak": asdict(self.peak),
            "headroom": self.headroom,
            "resources": asdict(self.resources),
            "findings": [asdict(f) for each in self.audit.artifacts for f in each.findings],
            "test": {"output": self.test_output, "summary": self.test_summary},
            "inputs": [asdict(each) for each in self.inputs],
        }


def bundle_wheels(
    wheels: Sequence[Path | str] = (),
    profile: ProfileRef = "occlum",
    *,
    output: Path | str = "dist",
    script: Path | None = None,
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
    context = replace(context, ledger=ledger_like(context, like, upgrade=upgrade))
    requests: Sequence[str | Path] = [*map(Path, wheels), *requirements]
    folder = output_folder(Path(output)) / "bundle"
    _check_request(target, folder, [*includes, *([script] if script else [])], headroom)
    if requirement_files:
        requests, python = _gathered(context, target, requirement_files, requests, python, like)
    given, wanted = split_requests(requests)
    if not given:
        raise InputError("A bundle needs a wheel.", "Name one, or a requirements file with -r.")
    check_platforms(given, target)
    version = python_for(given, target, python)
    threads = threads or min(_MOST_THREADS, len(os.sched_getaffinity(0)))
    with (
        open_sandbox(context, target, version, given, wanted) as sandbox,
        tempfile.TemporaryDirectory(dir=folder.parent, prefix=".bundle-") as temporary,
    ):
        if sandbox.weak_loader and includes:
            raise UnavailableError(
                "This machine forbids namespaces, so the script could not find its files in /app.",
                "Bundle on a machine that allows them, or leave out --include.",
            )
        _pin_stand_in(context, target)
        context.step("Staging the image's files")
        fresh = Path(temporary, "new")
        staged = stage(context, sandbox, _script(sandbox, given, script), includes, fresh / "root")
        occlum.write_bom(staged, target, fresh / BOM_FILE)
        context.step("Auditing them")
        audit = _audit(staged, target)
        context.step("Running them in the simulation")
        variables = occlum.environment(sandbox.system.libdir, threads)
        finished, peak = simulate(context, sandbox, staged, variables)
        if not finished.ok:
            raise CheckFailedError(
                f"The script failed {sandbox.describe()}:\n{finished.tail(20)}",
                "\n".join([*known_cures(finished.output), "No bundle was written."]),
            )
        if memory_mb and memory_mb < peak.mapped_mb:
            raise CheckFailedError(
                f"The script mapped {peak.mapped_mb} MB, more than --memory {memory_mb}.",
                "Raise it, or leave it out.",
            )
        bundle = Bundle(
            folder=folder,
            command=(f"{PREFIX}/bin/python{version}", SCRIPT),
            peak=peak,
            headroom=headroom,
            resources=occlum.resources_for(peak, headroom, memory_mb),
            audit=audit,
            test_output=finished.output,
            test_summary=f"Passed {sandbox.describe()}.",
            inputs=tuple(sorted({*context.ledger.used, *(each.as_input() for each in given)})),
        )
        settings = occlum.occlum_json(bundle.resources, variables)
        (fresh / CONFIGURATION_FILE).write_text(json.dumps(settings, indent=2) + "\n")
        write_record(fresh, bundle.to_json())
        if folder.exists():
            folder.rename(Path(temporary, "old"))
        shutil.move(fresh, folder)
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


def _check_request(profile: Profile, folder: Path, paths: Sequence[Path], headroom: float) -> None:
    usual_loader = profile.interpreter == profile.standard_interpreter and not profile.is_cross
    if not (profile.limits.pie_only and usual_loader):
        raise InputError(
            f"Profile '{profile.name}' does not describe Occlum with its glibc and usual loader.",
            "Use occlum or occlum-2.35, or a profile that extends one.",
        )
    _check_sdk(profile)
    if not 1 <= headroom <= 100:
        raise InputError("A bundle needs a headroom from 1 to 100.", "Correct that.")
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist.", "Check the path.")
        if folder.is_relative_to(path.resolve()):
            raise InputError(f"{path} holds the output folder.", "Name another with -o.")
    check_unmodified(folder)


def _check_sdk(profile: Profile) -> None:
    """The image gets the installed glibc, so the test must run on that one."""
    libc = profile.libc
    if libc.sysroot or (installed := sdk_version(profile)) in (None, libc.version):
        return
    fitting = (
        f"Use --profile {each.name}, for the wheels too."
        for each in list_profiles()
        if (each.libc.sdk, each.libc.version) == (libc.sdk, installed)
    )
    raise InputError(
        f"Profile '{profile.name}' is for glibc {libc.version}, but the image would get glibc "
        f"{installed} from {libc.sdk}.",
        next(fitting, f'Set version = "{installed}" under [libc], in a profile that extends it.'),
    )


def _pin_stand_in(context: Context, profile: Profile) -> None:
    """With --like on a machine that has no SDK, the test runs on the ready-made glibc."""
    libc = profile.libc.model_copy(update={"sdk": None})
    if not libc.sysroot:
        get_sysroot(context, choose_sysroot(profile.model_copy(update={"libc": libc})))


def _script(sandbox: Sandbox, wheels: Sequence[Wheel], own: Path | None) -> str:
    recipes = (recipe_for_distribution(wheel.name) for wheel in wheels)
    script = own or next((each.smoke_test for each in recipes if each), None)
    return read_text(script) if script else import_script(sandbox)


def _audit(staged: Staged, profile: Profile) -> Report:
    on_search_path = [path.name for path in inside(staged.root, LIBRARIES).glob("*.so*")]
    report = audit_paths([staged.root], profile=profile, provided=on_search_path)
    report.raise_errors(f"These files will not work on {profile.name}:", "No bundle was written.")
    return report
