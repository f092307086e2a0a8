"""Running a staged tree with nothing but libc beside it, and measuring what it takes."""

import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError
from buildkit.core.files import inside, link_tree
from buildkit.enclave.libos import OPEN_FILES, STACK_MB
from buildkit.enclave.request import Request
from buildkit.enclave.staging import APP, SCRIPT, Staged, add_libc
from buildkit.enclave.supervision import Program, failure, has_passed, place_check, supervisor
from buildkit.enclave.supervisor_worker import BYSTANDER, NO_SERVICE
from buildkit.enclave.watching import Peak, Watch
from buildkit.sandbox.environment import Sandbox
from buildkit.sandbox.imitation import imitate_in_python
from buildkit.sandbox.interpreter import PREFIX, site_packages
from buildkit.sandbox.test_command import DEFAULT_TIMEOUT

_LIMITS = {"RLIMIT_STACK": STACK_MB << 20, "RLIMIT_NOFILE": OPEN_FILES}
_UNWRITTEN = "No bundle was written."


def simulate(
    context: Context,
    request: Request,
    sandbox: Sandbox,
    staged: Staged,
    variables: Mapping[str, str],
) -> tuple[str, Peak]:
    """The output and the peak of a run that passed."""
    libos, timeout, where = request.libos, request.timeout, sandbox.describe()
    watch = Watch(libos.accounting, sandbox.temporary, stops_idle=not (request.check or timeout))
    with context.scratch() as scratch:
        workdir = sandbox.temporary if libos.workdir == "/tmp" else scratch / "host"
        workdir.mkdir(exist_ok=True)
        if sandbox.weak_loader:  # nothing can be mounted, so the tree's paths cannot be used
            script, folder = str(inside(staged.root, SCRIPT)), str(workdir)
            variables = {key: value for key, value in variables.items() if "/" not in value}
            variables |= request.environment
        else:
            script, folder = SCRIPT, libos.workdir
            sandbox = _alone(sandbox, staged, scratch / "root")
        check = None
        if request.check:
            sandbox, check = place_check(sandbox, request.check, request.project, staged.root)
        started = Program([sandbox.python_inside, script, *request.arguments], folder)
        argv = supervisor(sandbox.python_inside, started, check, _LIMITS)
        stopped = threading.Event()
        peaks: list[Future[Peak]] = []
        with (
            sandbox.invocation(argv, workdir, folder, {**variables, BYSTANDER: "1"}) as invocation,
            ThreadPoolExecutor(1) as sampler,
        ):
            try:
                finished = process.run(
                    invocation.argv,
                    env=invocation.env,
                    cwd=workdir,
                    pass_fds=invocation.pass_fds,
                    timeout=timeout or DEFAULT_TIMEOUT,
                    on_line=context.output,
                    on_start=lambda it: peaks.append(sampler.submit(watch.follow, it, stopped)),
                )
            finally:
                stopped.set()
    if watch.idle_port:
        raise CheckFailedError(
            f"The script only waits for requests on port {watch.idle_port}, so it was stopped:\n"
            f"{finished.tail()}".strip(),
            "For a service, give a --test-command that sends it some. If it does end by itself, "
            f"give --timeout.\n{_UNWRITTEN}",
        )
    if not has_passed(finished):
        raise failure(finished, where, timeout, _UNWRITTEN)
    if finished.returncode == NO_SERVICE:
        context.warn(
            "The script had no socket open when it was stopped, so the test and the peak cover "
            "only its start. --test-command is for a service; leave it out for a script that ends."
        )
    return finished.output, peaks[0].result()


def _alone(sandbox: Sandbox, staged: Staged, root: Path) -> Sandbox:
    system, prefix = sandbox.system, inside(root, PREFIX)
    link_tree(staged.root, root)
    add_libc(staged, system, root)
    imitate_in_python(sandbox.profile.limits, site_packages(prefix, sandbox.python))
    bare = replace(system, root=root, paths=(system.libdir, system.interpreter, APP, "/etc"))
    # The supervisor is process 1, so that the script has the number that /proc is laid out for.
    bubblewrap = sandbox.bubblewrap.with_options("--as-pid-1")
    return replace(sandbox, system=bare, prefix=prefix, bubblewrap=bubblewrap)
