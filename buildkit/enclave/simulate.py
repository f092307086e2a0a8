"""Running a staged tree with nothing but libc beside it, and measuring what it takes.

A script and the test command beside it: how to start the two, and what their end means.
"""

import json
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError, InputError
from buildkit.core.files import inside, link_tree
from buildkit.enclave import supervisor_worker
from buildkit.enclave.libos import OPEN_FILES, STACK_MB
from buildkit.enclave.measure import Peak, Watch
from buildkit.enclave.request import Request
from buildkit.enclave.stage import APP, SCRIPT, ZONES, Staged, add_libc
from buildkit.enclave.supervisor_worker import BYSTANDER, SCRIPT_FAILED
from buildkit.explain.failures import known_cures
from buildkit.sandbox import qemu
from buildkit.sandbox.commands import DEFAULT_TIMEOUT, PROJECT, starter
from buildkit.sandbox.imports import PackageResult, describe_results, read_outcome
from buildkit.sandbox.limits import imitate_in_python
from buildkit.sandbox.sandbox import Sandbox
from buildkit.sandbox.system import PREFIX, site_packages
from buildkit.sandbox.test import SmokeResult, on_target_cpu, result_of

# No script would look there, so none passes by files that the image lacks.
_USERS_FILES = "/.outside"
_LINES_SHOWN = 30

_LIMITS = {"RLIMIT_STACK": STACK_MB << 20, "RLIMIT_NOFILE": OPEN_FILES}
_UNWRITTEN = "No bundle was written."


@dataclass(frozen=True)
class Program:
    argv: Sequence[str]
    folder: str
    variables: Sequence[str] | None = None
    """The names of those that it keeps of the supervisor's environment. None is for all."""


def supervisor(
    python: str, script: Program, check: Program | None, limits: Mapping[str, int]
) -> list[str]:
    """The command line that runs supervisor_worker.py on `python`."""
    request = {"script": asdict(script), "check": check and asdict(check), "limits": limits}
    source = Path(supervisor_worker.__file__).read_text("utf-8")
    return [python, "-I", "-S", "-X", "utf8", "-c", source, json.dumps(request)]


def place_check(
    sandbox: Sandbox, words: Sequence[str], project: Path, root: Path
) -> tuple[Sandbox, Program]:
    """The test command on the target, which sees `project` and the user's files that it names."""
    seen_as = str(project) if sandbox.weak_loader else f"{_USERS_FILES}{project}"
    try:
        start = starter(sandbox, words[0].replace(PROJECT, str(project)), project)
    except InputError as error:
        cure = "The test command runs on the target. Write it like: python check.py"
        raise InputError(error.cause, f"{error.cure}\n{cure}") from None
    argv = [*start, *(word.replace(PROJECT, seen_as) for word in words[1:])]
    absolute = {word for word in argv if word.startswith("/")}
    in_image = {word for word in absolute if os.access(inside(root, word), os.F_OK)}
    if sandbox.weak_loader:
        argv = [str(inside(root, word)) if word in in_image else word for word in argv]
        return sandbox, Program(argv, seen_as)
    paths = {word for word in absolute - in_image if not word.startswith(_USERS_FILES)}
    in_project = {word for word in paths if Path(word).is_relative_to(project)}
    files = set(filter(os.path.isfile, paths - in_project))
    shown = sorted({str(project), *files})
    mounts = (word for path in shown for word in ("--ro-bind", path, _USERS_FILES + path))
    argv = [_USERS_FILES + word if word in in_project | files else word for word in argv]
    sandbox = replace(sandbox, bubblewrap=sandbox.bubblewrap.with_options(*mounts))
    return sandbox, Program(argv, seen_as)


def failure(
    finished: process.Completed, where: str, timeout: float | None, *cures: str
) -> CheckFailedError:
    """The error for a run that has not passed."""
    if finished.timed_out:
        cause = f"The run did not end within {timeout or DEFAULT_TIMEOUT:g} seconds"
        cures = ("Raise --timeout. A service needs a --test-command, and ends with it.", *cures)
    elif finished.returncode == supervisor_worker.CHECK_FAILED:
        cause = "The test command failed"
    elif finished.returncode == supervisor_worker.NO_SERVICE:
        cause = "The test did not reach a service"
        cures = (
            "Have --test-command wait for the service and send it a realistic load. For a script "
            "that ends by itself, leave that option out.",
            *cures,
        )
    else:
        cause = "The script failed"
    output = finished.tail(_LINES_SHOWN) or "(It printed nothing.)"
    return CheckFailedError(
        f"{cause} {where}:\n{output}", "\n".join([*known_cures(finished.output), *cures])
    )


def simulate(
    context: Context,
    request: Request,
    sandbox: Sandbox,
    staged: Staged,
    variables: Mapping[str, str],
    *,
    is_import_test: bool,
) -> tuple[SmokeResult, Peak]:
    """Run the script and measure its peak, then run it on the target's CPU. Raise if it fails."""
    timeout = request.timeout or DEFAULT_TIMEOUT
    stops_idle = not (request.check or request.timeout)
    watch = Watch(request.libos.accounting, sandbox.temporary, stops_idle=stops_idle)
    peaks: list[Future[Peak]] = []
    tested: list[PackageResult] = []

    def run(sandbox: Sandbox, seconds: float) -> SmokeResult:
        start = partial(_run, context, request, sandbox, staged, variables, seconds)
        stopped = threading.Event()
        with ThreadPoolExecutor(1) as sampler:

            def measure(group: int) -> None:
                peaks.append(sampler.submit(watch.follow, group, stopped))

            try:
                finished = start(None if sandbox.emulator else measure)
            finally:
                stopped.set()
        if is_import_test:
            outcome = read_outcome(finished.output)
            tested.extend(() if sandbox.emulator else outcome.packages)
            code = finished.returncode or (0 if outcome.passed else SCRIPT_FAILED)
            finished = replace(finished, returncode=code, output=outcome.output)
        result = result_of(finished, sandbox, seconds)
        output = request.mask(result.output if finished.ok else finished.output)
        if not (result.passed or sandbox.emulator):
            raise _failure(request, sandbox, replace(finished, output=output), watch.idle_port)
        return replace(result, output=output)

    with context.scratch() as scratch:
        if sandbox.weak_loader:
            result = run(sandbox, timeout)
        else:
            result = on_target_cpu(context, _alone(sandbox, staged, scratch / "root"), run, timeout)
    if not result.passed:
        ending = process.Completed(1, result.output).tail()
        raise CheckFailedError(f"{result.summary}\n{ending}", _UNWRITTEN)
    summary = f"{result.summary} {describe_results(tested)}".strip()
    return replace(result, summary=summary), peaks[0].result()


def _failure(
    request: Request, sandbox: Sandbox, finished: process.Completed, idle_port: int | None
) -> CheckFailedError:
    if not idle_port:
        return failure(finished, sandbox.describe(), request.timeout, _UNWRITTEN)
    return CheckFailedError(
        f"The script only waits for requests on port {idle_port}, so it was stopped:\n"
        f"{finished.tail()}".strip(),
        "For a service, give a --test-command that sends it some. If it does end by itself, "
        f"give --timeout.\n{_UNWRITTEN}",
    )


def _run(
    context: Context,
    request: Request,
    sandbox: Sandbox,
    staged: Staged,
    variables: Mapping[str, str],
    seconds: float,
    on_start: Callable[[int], None] | None,
) -> process.Completed:
    """Run the script once, with exactly the enclave's variables, beside its test command."""
    script, folder, inherited = SCRIPT, request.libos.workdir, request.host_values
    names = [*variables, *inherited]
    with context.scratch() as scratch:
        workdir = sandbox.temporary if folder == "/tmp" else scratch
        if sandbox.weak_loader:  # nothing can be mounted, so the sandbox's own paths stand in
            script, folder = str(inside(staged.root, SCRIPT)), str(workdir)
            variables = {key: value for key, value in variables.items() if "/" not in value}
            variables |= {"TZDIR": str(inside(staged.root, ZONES))}
            variables |= {**request.environment, **inherited}
        check = None
        if request.check:
            sandbox, check = place_check(sandbox, request.check, request.project, staged.root)
        command = [sandbox.python_inside, script, *request.arguments]
        if sandbox.emulator:  # qemu does not follow the supervisor into a child
            model = {qemu.MODEL_VARIABLE: sandbox.emulator.model}
            command, for_qemu = qemu.emulated(qemu.PROGRAM, command, {**variables, **model})
            names = [*for_qemu, *inherited]
        argv = supervisor(sandbox.python_inside, Program(command, folder, names), check, _LIMITS)
        with sandbox.invocation(argv, workdir, folder, {**variables, BYSTANDER: "1"}) as invocation:
            return process.run(
                invocation.argv,
                # bubblewrap passes these on, which keeps the host's values off its command line.
                env=inherited | invocation.env,
                cwd=workdir,
                pass_fds=invocation.pass_fds,
                timeout=seconds,
                on_line=(lambda it: context.output(request.mask(it))) if context.verbose else None,
                on_start=on_start,
            )


def _alone(sandbox: Sandbox, staged: Staged, root: Path) -> Sandbox:
    """Return a sandbox that holds only the staged tree and libc, which it lays out in `root`."""
    system, prefix = sandbox.system, inside(root, PREFIX)
    link_tree(staged.root, root)
    add_libc(staged, system, root)
    imitate_in_python(sandbox.profile.limits, site_packages(prefix, sandbox.python))
    bare = replace(system, root=root, paths=(system.libdir, system.interpreter, APP, ZONES, "/etc"))
    # The supervisor is process 1, so that the script has the number that /proc is laid out for.
    bubblewrap = sandbox.bubblewrap.with_options("--as-pid-1")
    return replace(sandbox, system=bare, prefix=prefix, bubblewrap=bubblewrap)
