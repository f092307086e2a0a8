"""Building and running an enclave from a bundle, with the LibOS's own programs."""

import os
import sys
from dataclasses import replace
from pathlib import Path

from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import BuildFailedError
from buildkit.core.files import inside
from buildkit.core.ledger import Ledger
from buildkit.enclave.bundle import Bundle
from buildkit.enclave.libos import Start
from buildkit.enclave.request import check_runnable
from buildkit.enclave.simulate import Program, failure, place_check, supervisor
from buildkit.enclave.stage import APP, ROOT
from buildkit.enclave.supervisor_worker import NO_SERVICE
from buildkit.sandbox.commands import DEFAULT_TIMEOUT
from buildkit.sandbox.sandbox import open_sandbox


def run_instance(bundle: Bundle, *, context: Context | None = None) -> int:
    """Make the enclave inside the bundle's folder, run it, and return its exit code.

    A service runs until its test command ends, and raises if that fails.
    """
    context, request = context or Context(), bundle.request
    check_runnable(request.libos, bundle.folder)

    def run(folder: Path, *command: str) -> None:
        context.step(f"Running {' '.join(command)}")
        if not (result := process.run(command, env=os.environ, cwd=folder)).ok:
            raise BuildFailedError(
                f"{' '.join(command)} failed:\n{request.mask(result.tail())}", f"It ran in {folder}"
            )

    start = request.libos.build(run, bundle.folder, bundle.name, bundle.command)
    context.step(f"Running {' '.join(start.argv[:2])}")
    seconds, where = request.timeout or DEFAULT_TIMEOUT, f"under {start.argv[0]}"
    if request.check:
        finished = _run_service(context, bundle, start, seconds)
        finished = replace(finished, output=request.mask(finished.output))
        # The simulation has seen the service's socket. A LibOS may keep it out of sight.
        if finished.returncode not in (0, NO_SERVICE):
            raise failure(finished, where, request.timeout)
        context.note(f"The test command passed {where}:\n{finished.tail()}".strip())
        return 0
    finished = process.run_attached(start.argv, env=os.environ, cwd=start.folder, timeout=seconds)
    if finished.timed_out:
        raise failure(replace(finished, output="(Its output is above.)"), where, request.timeout)
    return finished.returncode


def _run_service(
    context: Context, bundle: Bundle, start: Start, seconds: float
) -> process.Completed:
    """The enclave listens on this machine, so the test command's sandbox shares its network."""
    request, packages, root = bundle.request, bundle.packages, bundle.folder / ROOT
    pinned = Ledger(frozenset(bundle.inputs), upgrading=True)
    quiet = replace(context, ledger=pinned, listener=None)
    with open_sandbox(
        quiet, request.profile, packages.python, packages.wheels, packages.requirements
    ) as sandbox:
        app = ("--ro-bind", str(inside(root, APP)), APP)
        bubblewrap = sandbox.bubblewrap.on_host_network().with_options(*app)
        sandbox = replace(sandbox, bubblewrap=bubblewrap, filter=None)
        sandbox, check = place_check(sandbox, request.check, request.project, root)
        # bubblewrap inherits the host's values, which keeps them off its command line.
        given = {**request.environment, **(request.host_values if sandbox.weak_loader else {})}
        with sandbox.invocation(check.argv, request.project, check.folder, given) as invocation:
            variables = (f"{name}={value}" for name, value in invocation.env.items())
            command = ["env", *variables, *invocation.argv]
            boxed = Program(command, str(request.project), request.host_variables)
            argv = supervisor(sys.executable, Program(start.argv, str(start.folder)), boxed, {})
            return process.run(argv, env=os.environ, timeout=seconds)
