"""Run a test in the sandbox, judge it, and word its failure.

`Test` is the base of every kind of test. The import test and the script test are here, and
the test command is in commands.py.
"""

import re
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from textwrap import indent
from typing import Literal, TypeVar

from buildkit.binary.symbols import demangle
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError, InputError, UnavailableError
from buildkit.core.files import read_limited
from buildkit.core.process import Completed, thread_pool
from buildkit.core.redaction import redact
from buildkit.records.formats import JsonModel
from buildkit.sandbox.imports import PackageResult, describe_results, import_script, read_outcome
from buildkit.sandbox.install import BUILD_ONE, platform_refusal, python_for, split_requests
from buildkit.sandbox.qemu import ARM_LEVEL
from buildkit.sandbox.sandbox import Isolation, OldMuslError, Sandbox, on_emulated_cpu, open_sandbox
from buildkit.target.load import load_profile
from buildkit.target.profile import ProfileRef

T = TypeVar("T")

DEFAULT_TIMEOUT = 600.0
# No imports from beside the script, no lost output, and a traceback even after an abort.
_PYTHON_OPTIONS = ("-I", "-u", "-X", "utf8", "-X", "faulthandler")

_EMULATED_TIMEOUT = 600.0
# The words of qemu, for any of its processes, and of a JVM, which catches the signal itself.
_ILLEGAL_INSTRUCTION = re.compile(
    rf"uncaught target signal {signal.SIGILL:d} |SIGILL \(0x4\) at pc="
)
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
class SmokeResult(JsonModel):
    """The outcome of one test on the target."""

    passed: bool
    """Whether the test ran without error. `sandbox_proved` and `cpu_proved` say what that shows."""
    output: str
    """All that the test printed, or why it could not start."""
    isolation: Isolation | Literal["none"]
    """`none` if nothing ran in the sandbox."""
    glibc: str
    """The version of glibc. Empty on musl."""
    python: str
    """The version of Python. Empty for a jar."""
    summary: str
    """A sentence or two on the outcome, and on what the test really ran."""
    libc: str = ""
    """The kind and version of libc."""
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

    def log_to(self, context: Context, log: Path) -> None:
        """Append the output and the summary to `log`, and show the output if that is wanted."""
        with log.open("a", encoding="utf-8") as file:
            file.write(redact(f"{self.output}\n{self.summary}\n"))
        context.output(self.output)


def run_smoke_test(
    wheel: Path,
    profile: ProfileRef,
    *,
    script: Path | None = None,
    python: str | None = None,
    requirements: Sequence[str] = (),
    context: Context | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    title: str | None = None,
) -> SmokeResult:
    """Install `wheel` for the target and run `script`, or else import and load what it holds.

    `requirements` are further requirements or wheel files, and `title` names the wheel in the log.
    A test that fails is a result; bad input and a failed download raise.
    """
    context = context or Context()
    target = load_profile(profile, python=python)
    wheels, wanted = split_requests([Path(wheel), *requirements])
    if script and not script.is_file():
        raise InputError(f"There is no script {script}.", "Check the path.")
    version = python_for(wheels, target, python)

    def refused(reason: str, output: str) -> SmokeResult:
        kind, release = target.libc.kind, target.libc.version
        summary = f"Failed before anything ran: {reason}."
        glibc = release if kind == "glibc" else ""
        return SmokeResult(False, output, "none", glibc, version, summary, f"{kind} {release}")

    for each in wheels:
        if refusal := platform_refusal(each, target):
            return refused(
                "the target's pip would refuse the wheel's tag", f"{refusal}\n{BUILD_ONE}\n"
            )
    try:
        with open_sandbox(context, target, version, wheels, wanted) as sandbox:
            context.step(f"Testing {title or wheels[0].path.name}", phase="testing")
            test = ScriptTest(script) if script else ImportTest(sandbox.wheel_files)
            return test.run(context, sandbox, timeout)
    except OldMuslError as error:
        return refused("the target's musl is too old", f"{error}\n")


def raise_if_failed(results: Mapping[str, SmokeResult], *fixes: str) -> None:
    """Raise one error for all the tests that have failed. Each key names one: "The jar's test".

    The error shows how their output ends. The fixes that `buildkit explain` knows precede `fixes`.
    """
    if not (failed := {name: each for name, each in results.items() if not each.passed}):
        return
    from buildkit.explain.failures import known_fixes

    by_last_line: dict[str, list[str]] = {}  # packages that import a broken one fail as it does
    for name, each in failed.items():
        by_last_line.setdefault(_last_lines(each.output, 1), []).append(name)
    lines = []
    for names in by_last_line.values():
        shown = min(names, key=lambda name: len(failed[name].output))
        ending = _last_lines(failed[shown].output, 30 if len(failed) == 1 else 15)
        ending = indent(demangle(ending) or "(It printed nothing.)", "    ")
        lines += [f"{shown} failed:", ending, failed[shown].summary]
        lines += [f"{name} failed in the same way." for name in names if name != shown]
    known = dict.fromkeys(fix for each in failed.values() for fix in known_fixes(each.output))
    raise CheckFailedError("\n".join(lines), "\n".join([*known, *fixes]))


class Test(ABC):
    """A test to run in a sandbox. Each kind says in `attempt` which programs it starts."""

    timeout_advice = (
        "Look for a deadlock after its last line of output; 'buildkit run' has no limit."
    )

    runs_side_by_side = False
    """Whether the emulated run may start together with the native one."""

    @abstractmethod
    def attempt(self, context: Context, sandbox: Sandbox, timeout: float) -> SmokeResult:
        """Run the test once, and return what `judge` makes of that."""

    def run(
        self,
        context: Context,
        sandbox: Sandbox,
        timeout: float = DEFAULT_TIMEOUT,
        *,
        emulate: bool = True,
    ) -> SmokeResult:
        """Run the test, and once more on an emulated CPU of the target's level.

        The second run counts only if the first passes.
        """
        if emulate and not sandbox.has_target_cpu:
            result = self._run_on_both_cpus(context, sandbox, timeout)
        else:
            result = self.attempt(context, sandbox, timeout)
        if result.passed and (packages := describe_results(result.packages)):
            return replace(result, summary=f"{result.summary} {packages}")
        return result

    def _run_on_both_cpus(self, context: Context, sandbox: Sandbox, timeout: float) -> SmokeResult:
        with context.scratch() as scratch, ExitStack() as stack:
            try:
                emulated = on_emulated_cpu(context, sandbox, scratch)
            except UnavailableError as error:
                result = self.attempt(context, sandbox, timeout)
                summary = f"{result.summary} {error.cause} {error.cure}"
                return replace(result, summary=summary) if result.passed else result
            again: Callable[[], SmokeResult]
            again = partial(self.attempt, context, emulated, min(timeout, _EMULATED_TIMEOUT))
            # Without namespaces, the two would compete for ports and files.
            if self.runs_side_by_side and not sandbox.weak_loader:
                again = stack.enter_context(in_background(again))
            if not (result := self.attempt(context, sandbox, timeout)).passed:
                return result
            context.step(f"Testing on an emulated {emulated.cpu_level} CPU", phase="testing")
            return _with_emulated_result(context, result, again(), sandbox.describe())

    def judge(self, finished: Completed, sandbox: Sandbox, timeout: float) -> SmokeResult:
        """Judge one run by its exit code and its output."""
        output, where = finished.output, sandbox.describe()
        passed = finished.ok and not finished.timed_out
        if finished.timed_out:
            output += f"\n{timeout_message(timeout)} {self.timeout_advice}\n"
        elif passed and (reason := abi_error(output)):
            passed, output = False, f"{output}\n{reason}\n"
        sandbox_proved = passed and not sandbox.weak_loader
        cpu_proved = passed and sandbox.has_target_cpu
        if passed:
            summary = verdict(where, sandbox_proved=sandbox_proved, cpu_proved=cpu_proved)
        else:
            summary = f"{kind_of_failure(finished)} {where}"
        kind, version = sandbox.profile.libc.kind, sandbox.system.version
        return SmokeResult(
            passed=passed,
            output=output,
            isolation=sandbox.isolation,
            glibc=version if kind == "glibc" else "",
            python=sandbox.python,
            summary=f"{summary}.",
            libc=f"{kind} {version}",
            cpu=sandbox.cpu_level or ARM_LEVEL,
            emulated=bool(sandbox.emulator),
            sandbox_proved=sandbox_proved,
            cpu_proved=cpu_proved,
        )

    def judge_imports(self, finished: Completed, sandbox: Sandbox, timeout: float) -> SmokeResult:
        """Judge one run of `import_script` by what it reports of each package."""
        readable, packages = read_outcome(finished)
        return replace(self.judge(readable, sandbox, timeout), packages=packages)


@dataclass(frozen=True)
class ScriptTest(Test):
    """Runs a Python script, which cannot see the files beside it."""

    script: Path
    runs_side_by_side = True

    def attempt(self, context: Context, sandbox: Sandbox, timeout: float) -> SmokeResult:
        source = read_limited(self.script)
        finished = _run_python(context, sandbox, self.script.name, source, timeout)
        return self.judge(finished, sandbox, timeout)


@dataclass(frozen=True)
class ImportTest(Test):
    """Imports and loads what some installed files hold, and runs each package's check."""

    files: Sequence[Path]
    """Relative to the sandbox's prefix."""
    runs_side_by_side = True

    def attempt(self, context: Context, sandbox: Sandbox, timeout: float) -> SmokeResult:
        source = import_script(sandbox, self.files).encode()
        finished = _run_python(context, sandbox, "imports.py", source, timeout)
        return self.judge_imports(finished, sandbox, timeout)


@contextmanager
def in_background(function: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """Start `function` in a thread, and yield one that waits for its result.

    If it is still running when the block ends, its programs are stopped.
    """
    with thread_pool(1) as submit:
        yield submit(function).result


def _run_python(
    context: Context, sandbox: Sandbox, name: str, source: bytes, timeout: float
) -> Completed:
    with context.scratch() as workdir:
        (workdir / name).write_bytes(source)
        argv = [sandbox.python_inside, *_PYTHON_OPTIONS, f"./{name}"]
        return sandbox.run(argv, workdir, timeout=timeout)


def until_failure(runs: Iterable[Completed]) -> Completed:
    """Take `runs` one by one until one fails, and return them as one run with all their output."""
    joined = Completed(0, "")
    for each in runs:
        joined = replace(each, output=joined.output + each.output)
        if not each.ok:
            break
    return joined


def _with_emulated_result(
    context: Context, result: SmokeResult, emulated: SmokeResult, where: str
) -> SmokeResult:
    """Combine a test that has passed with its second run, under qemu.

    qemu is slow and not faithful in all things, so only an illegal instruction fails the test.
    """
    cpu = f"an emulated {emulated.cpu} CPU"
    if emulated.passed:
        summary = verdict(where, sandbox_proved=result.sandbox_proved, cpu_proved=True)
        summary += f". It also {'passed' if result.sandbox_proved else 'ran'} on {cpu}."
        return replace(result, summary=summary, cpu=emulated.cpu, emulated=True, cpu_proved=True)
    if _ILLEGAL_INSTRUCTION.search(emulated.output):
        advice = (
            f"The wheel, or a package that it needs, uses an instruction that a CPU of level "
            f"{emulated.cpu} lacks. Build it for that level; if every target is newer, raise 'cpu' "
            "in the profile."
        )
        summary, output = f"Crashed (SIGILL) on {cpu}, {where}.", f"{emulated.output}\n{advice}\n"
        return replace(emulated, output=output, summary=summary, isolation=result.isolation)
    context.warn(
        f"The test did not finish under qemu, so nothing is proved for a CPU of level "
        f"{emulated.cpu}. It ended with: {_last_lines(emulated.output, 1)}"
    )
    return replace(result, summary=f"{result.summary} It did not finish on {cpu}.")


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


def timeout_message(timeout: float) -> str:
    return f"The test did not end within {timeout:g} seconds, and was stopped."


def kind_of_failure(finished: Completed) -> str:
    """Return the first words of a failed test's summary, such as "Crashed (SIGSEGV)"."""
    if finished.timed_out:
        return "Timed out"
    # bubblewrap reports a signal as a shell does.
    number = -finished.returncode if finished.returncode < 0 else finished.returncode - 128
    return f"Crashed ({signal.Signals(number).name})" if 0 < number < 32 else "Failed"


def _last_lines(output: str, count: int) -> str:
    return "\n".join(output.strip().splitlines()[-count:])
