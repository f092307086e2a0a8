"""Building and running an enclave from a bundle, with the LibOS's own programs."""

import os
import sys
from dataclasses import replace
from pathlib import Path

from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import BuildFailedError
from buildkit.core.files import inside
from buildkit.enclave.bundle import Bundle
from buildkit.enclave.libos import Start
from buildkit.enclave.record import note_derived
from buildkit.enclave.request import require_installed
from buildkit.enclave.staging import APP, ROOT
from buildkit.enclave.supervision import Program, failure, place_check, supervisor
from buildkit.sandbox.environment import open_sandbox
from buildkit.sandbox.test_command import DEFAULT_TIMEOUT


def run_instance(bundle: Bundle, *, context: Context | None = None) -> int:
    """Make the enclave inside the bundle's folder, run it, and return its exit code.

    A service runs until its test command ends, and raises if that fails.
    """
    context, request = context or Context(), bundle.request
    require_installed(request.libos)

    def run(folder: Path, *command: str) -> None:
        context.step(f"Running {' '.join(command)}")
        if not (result := process.run(command, env=os.environ, cwd=folder)).ok:
            raise BuildFailedError(
                f"{' '.join(command)} failed:\n{result.tail()}", f"It ran in {folder}"
            )

    start = request.libos.build(run, bundle.folder, bundle.name, bundle.command)
    note_derived(bundle.folder, start.made)
    context.step(f"Running {' '.join(start.argv[:2])}")
    seconds = request.timeout or DEFAULT_TIMEOUT
    if request.check:
        finished = _run_service(context, bundle, start, seconds)
    else:  # the environment holds such things as SGX_MODE
        finished = process.run_attached(
            start.argv, env=os.environ, cwd=start.folder, timeout=seconds
        )
    if finished.timed_out or (request.check and not finished.ok):
        shown = replace(finished, output=finished.output or "(Its output is above.)")
        raise failure(shown, f"under {start.argv[0]}", request.timeout)
    return finished.returncode


def _run_service(
    context: Context, bundle: Bundle, start: Start, seconds: float
) -> process.Completed:
    """The enclave listens on this machine, so the test command's sandbox shares its network."""
    request, packages, root = bundle.request, bundle.packages, bundle.folder / ROOT
    with open_sandbox(
        context, request.profile, packages.python, packages.wheels, packages.requirements
    ) as sandbox:
        app = ("--ro-bind", str(inside(root, APP)), APP)
        bubblewrap = sandbox.bubblewrap.on_host_network().with_options(*app)
        sandbox = replace(sandbox, bubblewrap=bubblewrap, filter=None)
        sandbox, check = place_check(sandbox, request.check, request.project, root)
        alone = supervisor(sandbox.python_inside, check, None, {})
        with sandbox.invocation(alone, sandbox.temporary, "/tmp") as invocation:
            variables = (f"{name}={value}" for name, value in invocation.env.items())
            boxed = Program(["env", "-i", *variables, *invocation.argv], str(request.project))
            argv = supervisor(sys.executable, Program(start.argv, str(start.folder)), boxed, {})
            finished = process.run(argv, env=os.environ, timeout=seconds)
    if finished.ok:
        context.note(f"The test command passed under {start.argv[0]}:\n{finished.tail()}".strip())
    return finished
