"""Installing a wheel in the target's sandbox and testing it there."""

import shutil
import signal
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.sandbox.dependencies import split_requests
from buildkit.sandbox.environment import Isolation, open_sandbox
from buildkit.sandbox.imports import import_script
from buildkit.sandbox.wheels import platform_refusal, python_for
from buildkit.targets.loading import load_profile
from buildkit.targets.profile import Profile, ProfileRef

DEFAULT_TIMEOUT = 600.0
# No imports from beside the script, no lost output, and a traceback even after an abort.
_PYTHON_OPTIONS = ("-I", "-u", "-X", "utf8", "-X", "faulthandler")


@dataclass(frozen=True)
class SmokeResult:
    passed: bool
    output: str
    """All that the test printed, or why it could not start."""
    isolation: Isolation | Literal["none"]
    """`none` if the wheel was refused before anything ran."""
    glibc: str
    """Empty on musl."""
    python: str
    summary: str
    """One sentence on the outcome, and on what the test really ran."""
    libc: str = ""
    """Its kind and version."""

    def to_json(self) -> dict[str, object]:
        return asdict(self)


def run_smoke_test(
    wheel: Path,
    profile: ProfileRef,
    *,
    script: Path | None = None,
    python: str | None = None,
    requirements: Sequence[str] = (),
    context: Context | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> SmokeResult:
    """Install `wheel` for the target and run `script`, or else import and load what it holds.

    `requirements` are further requirements or wheel files. A test that fails is a result; bad
    input and a failed download raise.
    """
    context = context or Context()
    target = load_profile(profile)
    wheels, wanted = split_requests([Path(wheel), *requirements])
    if script and not script.is_file():
        raise InputError(f"There is no script {script}.", "Check the path.")
    version = python_for(wheels, target, python)
    for each in wheels:
        if refusal := platform_refusal(each, target):
            output = f"{refusal}\nBuild one for this profile with 'buildkit wheel'.\n"
            summary = "Failed before anything ran: the target's pip would refuse the wheel's tag."
            libc = _libc_fields(target, target.libc.version)
            return SmokeResult(False, output, "none", python=version, summary=summary, **libc)

    with (
        open_sandbox(context, target, version, wheels, wanted) as sandbox,
        context.scratch() as cwd,
    ):
        context.step(f"Testing {wheels[0].path.name}")
        test = cwd / (script.name if script else "imports.py")
        if script:
            shutil.copyfile(script, test)
        else:
            test.write_text(import_script(sandbox))
        argv = [sandbox.python_inside, *_PYTHON_OPTIONS, f"./{test.name}"]
        with sandbox.invocation(argv, cwd, "/test") as (command, env, fds):
            finished = process.run(command, env=env, cwd=cwd, pass_fds=fds, timeout=timeout)
    output = finished.output
    if finished.timed_out:
        output += (
            f"\nThe test did not end within {timeout:g} seconds, and was stopped. "
            "Look for a deadlock after its last line of output; 'buildkit run' has no limit.\n"
        )
    return SmokeResult(
        passed=finished.ok and not finished.timed_out,
        output=output,
        isolation=sandbox.isolation,
        python=version,
        summary=f"{_outcome(finished)} {sandbox.describe()}.",
        **_libc_fields(target, sandbox.system.version),
    )


def _libc_fields(target: Profile, version: str) -> dict[str, str]:
    kind = target.libc.kind
    return {"glibc": version if kind == "glibc" else "", "libc": f"{kind} {version}"}


def _outcome(finished: process.Completed) -> str:
    if finished.timed_out:
        return "Timed out"
    if finished.ok:
        return "Passed"
    # bubblewrap reports a signal as a shell does.
    number = -finished.returncode if finished.returncode < 0 else finished.returncode - 128
    return f"Crashed ({signal.Signals(number).name})" if 0 < number < 32 else "Failed"
