"""Installing a wheel in the target's sandbox and testing it there."""

import signal
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.sandbox.dependencies import split_requests
from buildkit.sandbox.emulation import ARM_LEVEL
from buildkit.sandbox.environment import Isolation, Sandbox, on_emulated_cpu, open_sandbox
from buildkit.sandbox.imports import import_script as import_script
from buildkit.sandbox.wheels import platform_refusal, python_for
from buildkit.targets.loading import load_profile
from buildkit.targets.profile import Profile, ProfileRef

DEFAULT_TIMEOUT = 600.0
# No imports from beside the script, no lost output, and a traceback even after an abort.
_PYTHON_OPTIONS = ("-I", "-u", "-X", "utf8", "-X", "faulthandler")

_EMULATED_SECONDS = 600.0
_ILLEGAL = f"uncaught target signal {signal.SIGILL:d} "  # qemu's words, for any of its processes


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
    """A sentence or two on the outcome, and on what the test really ran."""
    libc: str = ""
    """Its kind and version."""
    cpu: str = ""
    """The level of the oldest CPU that gave this result."""
    emulated: bool = False
    """Whether that CPU was qemu's."""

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

    with open_sandbox(context, target, version, wheels, wanted) as sandbox:
        context.step(f"Testing {wheels[0].path.name}")
        if script:
            return run_script(context, sandbox, script, timeout)
        return run_imports(context, sandbox, sandbox.wheel_files, timeout)


def run_script(
    context: Context, sandbox: Sandbox, script: Path, timeout: float = DEFAULT_TIMEOUT
) -> SmokeResult:
    source = script.read_bytes()
    return _run_python(context, sandbox, script.name, lambda _: source, timeout)


def run_imports(
    context: Context, sandbox: Sandbox, files: Sequence[Path], timeout: float = DEFAULT_TIMEOUT
) -> SmokeResult:
    """Import and load what these installed files hold. They are relative to the prefix."""
    return _run_python(
        context, sandbox, "imports.py", lambda each: import_script(each, files).encode(), timeout
    )


def _run_python(
    context: Context,
    sandbox: Sandbox,
    name: str,
    source_for: Callable[[Sandbox], bytes],
    timeout: float,
) -> SmokeResult:
    def run(sandbox: Sandbox, timeout: float) -> SmokeResult:
        with context.scratch() as cwd:
            (cwd / name).write_bytes(source_for(sandbox))
            argv = [sandbox.python_inside, *_PYTHON_OPTIONS, f"./{name}"]
            with sandbox.invocation(argv, cwd, "/test") as (command, env, fds):
                finished = process.run(command, env=env, cwd=cwd, pass_fds=fds, timeout=timeout)
        return result_of(finished, sandbox, timeout)

    return on_target_cpu(context, sandbox, run, timeout)


def on_target_cpu(
    context: Context,
    sandbox: Sandbox,
    run: Callable[[Sandbox, float], SmokeResult],
    timeout: float,
) -> SmokeResult:
    """Run a test, and if it passes, once more on an emulated CPU of the target's level.

    qemu is slow and not faithful in all things, so only an illegal instruction fails there.
    """
    result = run(sandbox, timeout)
    if not result.passed:
        return result
    with on_emulated_cpu(context, sandbox) as emulated:
        if not emulated:
            return result
        context.step(f"Testing on an emulated {emulated.cpu_level} CPU")
        again = run(emulated, min(timeout, _EMULATED_SECONDS))
    if again.passed:
        summary = f"{result.summary} It also passed on an emulated {again.cpu} CPU."
        return replace(result, summary=summary, cpu=again.cpu, emulated=True)
    if _ILLEGAL in again.output:
        advice = (
            f"The wheel, or a package that it needs, uses an instruction that a CPU of level "
            f"{again.cpu} lacks. Build it for that level; if every target is newer, raise 'cpu' "
            "in the profile."
        )
        summary = f"Crashed (SIGILL) on an emulated {again.cpu} CPU, {sandbox.describe()}."
        output = f"{again.output}\n{advice}\n"
        return replace(again, output=output, summary=summary, isolation=result.isolation)
    ending = again.output.strip().rpartition("\n")[2]
    context.warn(
        f"The test passed on this machine's CPU, but did not finish under qemu, so nothing is "
        f"proved for a CPU of level {again.cpu}. It ended with: {ending}"
    )
    return result


def result_of(finished: process.Completed, sandbox: Sandbox, timeout: float) -> SmokeResult:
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
        python=sandbox.python,
        cpu=sandbox.cpu_level or ARM_LEVEL,
        emulated=bool(sandbox.emulator),
        summary=f"{_outcome(finished)} {sandbox.describe()}.",
        **_libc_fields(sandbox.profile, sandbox.system.version),
    )


def _libc_fields(target: Profile, version: str) -> dict[str, Any]:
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
