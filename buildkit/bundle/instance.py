"""Build and run a real enclave from a bundle, with the LibOS's own programs."""

import os
import sys
from dataclasses import replace
from pathlib import Path

from buildkit.bundle import simulate
from buildkit.bundle.checks import check_runnable
from buildkit.bundle.libos import Program
from buildkit.bundle.record import Bundle
from buildkit.bundle.stage import APP, ROOT
from buildkit.bundle.supervisor import NO_SERVICE
from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import BuildFailedError, InputError
from buildkit.core.files import inside, link_file
from buildkit.core.ledger import Ledger
from buildkit.sandbox.commands import COMMAND_TIMEOUT
from buildkit.sandbox.installed import unshare_files
from buildkit.sandbox.sandbox import open_sandbox
from buildkit.sandbox.system import PREFIX
from buildkit.sandbox.test import SmokeResult, kind_of_failure, timeout_message


def run_instance(bundle: Bundle, *, context: Context | None = None) -> int:
    """Make the enclave inside the bundle's folder, run it, and return its exit code.

    A service runs until its test command ends, and raises if that fails.
    """
    context, options = context or Context(), bundle.run_options
    if not options:
        raise InputError(f"{bundle.folder} is no enclave.", f"Start {bundle.folder}/run.")
    check_runnable(options.libos, bundle.folder)

    def run(folder: Path, *command: str) -> None:
        context.step(f"Running {' '.join(command)}")
        if not (result := process.run(command, env=os.environ, cwd=folder)).ok:
            raise BuildFailedError(
                f"{' '.join(command)} failed:\n{options.mask(result.tail())}", f"It ran in {folder}"
            )

    libos, asked = options.libos, options.production
    start = libos.build(run, bundle.folder, bundle.name, bundle.command, asked)
    with context.scratch() as scratch:
        return _run_enclave(context, bundle, options, libos.for_trial(run, start, asked, scratch))


def _run_enclave(
    context: Context, bundle: Bundle, options: simulate.RunOptions, start: Program
) -> int:
    """Run the built enclave, with the test command if it has one, and return its exit code."""
    context.step(f"Running {' '.join(start.argv[:2])}")
    timeout, where = options.timeout or COMMAND_TIMEOUT, f"under {start.argv[0]}"
    if options.test_command:
        finished = _run_service(context, bundle, start, timeout)
        finished = replace(finished, output=options.mask(finished.output))
        # The simulation has seen the service's socket. A LibOS may keep it out of sight.
        if finished.returncode in (0, NO_SERVICE):
            context.note(f"The test command passed {where}:\n{finished.tail()}".strip())
            return 0
    else:
        folder, variables = Path(start.folder), {**os.environ, **start.environment}
        finished = process.run_attached(start.argv, env=variables, cwd=folder, timeout=timeout)
        if not finished.timed_out:
            return finished.returncode
    output, summary = finished.output, f"{kind_of_failure(finished)} {where}."
    if finished.timed_out:
        output += f"\n{timeout_message(timeout)} {simulate.TIMEOUT_ADVICE}"
    result = SmokeResult(False, output, "none", "", "", summary)
    simulate.raise_if_run_failed(result, finished.returncode)
    return finished.returncode


def _run_service(
    context: Context, bundle: Bundle, start: Program, timeout: float
) -> process.Completed:
    """Run the enclave, and beside it the test command in a sandbox with the bundle's packages.

    The enclave listens on this machine, so that sandbox shares this machine's network.
    """
    options, root = bundle.run_options, bundle.folder / ROOT
    assert options
    pinned = Ledger(frozenset(bundle.inputs), relocking=True)
    quiet = replace(context, ledger=pinned, listener=None)
    with open_sandbox(quiet, options.profile, bundle.python, own_prefix=True) as sandbox:
        for file in filter(Path.is_file, (prefix := inside(root, PREFIX)).rglob("*")):
            if not (place := sandbox.prefix / file.relative_to(prefix)).exists():
                place.parent.mkdir(parents=True, exist_ok=True)
                link_file(file, place)
        if sandbox.weak_loader:  # where the test command could write into the finished bundle
            unshare_files(sandbox.prefix)
        sandbox = sandbox.with_mount(inside(root, APP), APP)
        bubblewrap = sandbox.bubblewrap.on_host_network()
        sandbox = replace(sandbox, bubblewrap=bubblewrap, seccomp_filter=None)
        words = options.test_command
        sandbox, client = simulate.prepare_test_command(sandbox, words, options.project, root)

        def supervised(command: list[str]) -> list[str]:
            sandboxed = Program(command, str(options.project), options.host_variables)
            return simulate.supervisor_command(sys.executable, start, sandboxed, {})

        return sandbox.run(
            client.argv,
            options.project,
            str(client.folder),
            variables=options.environment,
            secrets=options.host_values,
            timeout=timeout,
            parent=supervised,
        )
