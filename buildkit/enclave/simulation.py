"""Running a staged tree with nothing but libc beside it, and measuring what it takes."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError
from buildkit.core.files import inside, link_tree
from buildkit.enclave.libos import OPEN_FILES, STACK_MB
from buildkit.enclave.request import Request
from buildkit.enclave.staging import APP, SCRIPT, ZONES, Staged, add_libc
from buildkit.enclave.supervision import Program, failure, place_check, supervisor
from buildkit.enclave.supervisor_worker import BYSTANDER, SCRIPT_FAILED
from buildkit.enclave.watching import Peak, Watch
from buildkit.sandbox import emulation
from buildkit.sandbox.environment import Sandbox
from buildkit.sandbox.imitation import imitate_in_python
from buildkit.sandbox.imports import PackageResult, describe_results, read_outcome
from buildkit.sandbox.interpreter import PREFIX, site_packages
from buildkit.sandbox.smoke import SmokeResult, on_target_cpu, result_of
from buildkit.sandbox.test_command import DEFAULT_TIMEOUT

_LIMITS = {"RLIMIT_STACK": STACK_MB << 20, "RLIMIT_NOFILE": OPEN_FILES}
_UNWRITTEN = "No bundle was written."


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
            model = {emulation.MODEL_VARIABLE: sandbox.emulator.model}
            command, for_qemu = emulation.emulated(
                emulation.PROGRAM, command, {**variables, **model}
            )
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
