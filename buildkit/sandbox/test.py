"""Installing a wheel in the target's sandbox and testing it there."""

import re
import signal
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.limits import read_limited
from buildkit.sandbox.imports import PackageResult, describe_results, read_outcome
from buildkit.sandbox.imports import import_script as import_script
from buildkit.sandbox.install import split_requests
from buildkit.sandbox.qemu import ARM_LEVEL
from buildkit.sandbox.sandbox import Isolation, OldMuslError, Sandbox, on_emulated_cpu, open_sandbox
from buildkit.sandbox.wheels import platform_refusal, python_for
from buildkit.target.load import load_profile
from buildkit.target.profile import Profile, ProfileRef

DEFAULT_TIMEOUT = 600.0
# No imports from beside the script, no lost output, and a traceback even after an abort.
_PYTHON_OPTIONS = ("-I", "-u", "-X", "utf8", "-X", "faulthandler")

_EMULATED_SECONDS = 600.0
# The words of qemu, for any of its processes, and of a JVM, which catches the signal itself.
_ILLEGAL = re.compile(rf"uncaught target signal {signal.SIGILL:d} |SIGILL \(0x4\) at pc=")
# What NumPy, Cython, pybind11 and PyTorch say of a module that was compiled for another release.
# Cython's "size changed" is harmless as a warning, which means that a type has only grown.
_ABI_ERROR = re.compile(
    r"compiled using NumPy \S+ cannot be run|_ARRAY_API not found"
    r"|compiled against (?:ABI|API|NumPy C-API) version|numpy\._?core\.\w+ failed to import"
    r"|(?<!Warning: )(?<![\w.])[\w.]{1,200} size changed, may indicate binary incompatibility"
    r"|has the wrong size, try recompiling|does not export expected C (?:function|variable)"
    r"|C (?:function|variable) [\w.]+ has wrong signature"
    r"|was compiled for Python [\d.]+, but the interpreter version is incompatible"
    r"|operator torch\w+::\w+ does not exist|were compiled with different CUDA"
    r"|\.so[.\d]*: undefined symbol: (?:_Z|_?Py)\w+"
)


@dataclass(frozen=True)
class SmokeResult:
    passed: bool
    """Whether the test ran without error. `sandbox_proved` and `cpu_proved` say what that shows."""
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
    sandbox_proved: bool = False
    """Whether it passed with nothing but the target's files, and not in the weaker check."""
    cpu_proved: bool = False
    """Whether it passed on a CPU, real or emulated, that is no newer than the target's."""
    packages: tuple[PackageResult, ...] = ()
    """What the default test did with each wheel."""

    def to_json(self) -> dict[str, object]:
        return asdict(self)


def verdict(where: str, *, sandbox_proved: bool, cpu_proved: bool) -> str:
    """Word the outcome of tests that ran without error, as a sentence with no full stop.

    It starts with "Passed" only if nothing is left unproved. `where` is `Sandbox.describe()`.
    """
    proved = {"sandbox": sandbox_proved, "CPU": cpu_proved}
    if not (unproved := " and ".join(name for name, is_proved in proved.items() if not is_proved)):
        return f"Passed {where}"
    return f"{unproved[0].upper()}{unproved[1:]} not proved. The test ran without error {where}"


def abi_error(output: str) -> str:
    """Return why `output` fails a test whatever its exit code, or "" if it does not.

    Packages often catch a binary incompatibility on import, and crash at the first real call.
    """
    if not (found := _ABI_ERROR.search(output)):
        return ""
    return f"The output shows that two packages are not binary compatible: '{found[0]}'."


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

    def refused(reason: str, output: str) -> SmokeResult:
        summary = f"Failed before anything ran: {reason}."
        libc = _libc_fields(target, target.libc.version)
        return SmokeResult(False, output, "none", python=version, summary=summary, **libc)

    for each in wheels:
        if refusal := platform_refusal(each, target):
            output = f"{refusal}\nBuild one for this profile with 'buildkit wheel'.\n"
            return refused("the target's pip would refuse the wheel's tag", output)
    try:
        with open_sandbox(context, target, version, wheels, wanted) as sandbox:
            context.step(f"Testing {wheels[0].path.name}")
            if script:
                return run_script(context, sandbox, script, timeout)
            return run_imports(context, sandbox, sandbox.wheel_files, timeout)
    except OldMuslError as error:
        return refused("the target's musl is too old", f"{error.cause}\n{error.cure}\n")


def run_script(
    context: Context, sandbox: Sandbox, script: Path, timeout: float = DEFAULT_TIMEOUT
) -> SmokeResult:
    """Run a Python script, which cannot see the files beside it."""
    source = read_limited(script)

    def run(sandbox: Sandbox, timeout: float) -> SmokeResult:
        finished = _run_python(context, sandbox, script.name, source, timeout)
        return result_of(finished, sandbox, timeout)

    return on_target_cpu(context, sandbox, run, timeout)


def run_imports(
    context: Context, sandbox: Sandbox, files: Sequence[Path], timeout: float = DEFAULT_TIMEOUT
) -> SmokeResult:
    """Import and load what these installed files hold. They are relative to the prefix."""

    def run(sandbox: Sandbox, timeout: float) -> SmokeResult:
        script = import_script(sandbox, files).encode()
        finished = _run_python(context, sandbox, "imports.py", script, timeout)
        outcome = read_outcome(finished.output)
        # A package may have ended the process with 0.
        code = finished.returncode or int(not outcome.passed)
        judged = process.Completed(code, outcome.output, finished.timed_out)
        return replace(result_of(judged, sandbox, timeout), packages=outcome.packages)

    result = on_target_cpu(context, sandbox, run, timeout)
    if not result.passed:
        return result
    return replace(result, summary=f"{result.summary} {describe_results(result.packages)}".strip())


def _run_python(
    context: Context, sandbox: Sandbox, name: str, source: bytes, timeout: float
) -> process.Completed:
    with context.scratch() as cwd:
        (cwd / name).write_bytes(source)
        argv = [sandbox.python_inside, *_PYTHON_OPTIONS, f"./{name}"]
        with sandbox.invocation(argv, cwd, "/test") as (command, env, fds):
            return process.run(command, env=env, cwd=cwd, pass_fds=fds, timeout=timeout)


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
    if not result.passed or result.cpu_proved:
        return result
    with context.scratch() as scratch:
        try:
            emulated = on_emulated_cpu(context, sandbox, scratch)
        except UnavailableError as error:
            return replace(result, summary=f"{result.summary} {error.cause} {error.cure}")
        context.step(f"Testing on an emulated {emulated.cpu_level} CPU")
        again = run(emulated, min(timeout, _EMULATED_SECONDS))
    if again.passed:
        summary = verdict(sandbox.describe(), sandbox_proved=result.sandbox_proved, cpu_proved=True)
        summary += f". It also {'passed' if result.sandbox_proved else 'ran'} on an emulated "
        summary += f"{again.cpu} CPU."
        return replace(result, summary=summary, cpu=again.cpu, emulated=True, cpu_proved=True)
    if _ILLEGAL.search(again.output):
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
        f"The test did not finish under qemu, so nothing is proved for a CPU of level "
        f"{again.cpu}. It ended with: {ending}"
    )
    return replace(
        result, summary=f"{result.summary} It did not finish on an emulated {again.cpu} CPU."
    )


def result_of(finished: process.Completed, sandbox: Sandbox, timeout: float) -> SmokeResult:
    """Judge one run by its exit code and its output."""
    output, where = finished.output, sandbox.describe()
    passed = finished.ok and not finished.timed_out
    if finished.timed_out:
        output += (
            f"\nThe test did not end within {timeout:g} seconds, and was stopped. "
            "Look for a deadlock after its last line of output; 'buildkit run' has no limit.\n"
        )
    elif passed and (reason := abi_error(output)):
        passed, output = False, f"{output}\n{reason}\n"
    proved: dict[str, Any] = {
        "sandbox_proved": passed and not sandbox.weak_loader,
        "cpu_proved": passed and sandbox.has_target_cpu,
    }
    return SmokeResult(
        passed=passed,
        output=output,
        isolation=sandbox.isolation,
        python=sandbox.python,
        cpu=sandbox.cpu_level or ARM_LEVEL,
        emulated=bool(sandbox.emulator),
        summary=f"{verdict(where, **proved)}." if passed else f"{_failure(finished)} {where}.",
        **proved | _libc_fields(sandbox.profile, sandbox.system.version),
    )


def _libc_fields(target: Profile, version: str) -> dict[str, Any]:
    kind = target.libc.kind
    return {"glibc": version if kind == "glibc" else "", "libc": f"{kind} {version}"}


def _failure(finished: process.Completed) -> str:
    if finished.timed_out:
        return "Timed out"
    # bubblewrap reports a signal as a shell does.
    number = -finished.returncode if finished.returncode < 0 else finished.returncode - 128
    return f"Crashed ({signal.Signals(number).name})" if 0 < number < 32 else "Failed"
