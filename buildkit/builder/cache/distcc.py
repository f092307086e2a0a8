"""Send compile jobs to other machines through distcc, and set such a worker up."""

import ipaddress
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path

from buildkit.builder.inputs import with_ledger
from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.runner import Runner
from buildkit.builder.servers import DISTCC_PORT, Worker, find_distcc
from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import write_if_changed, write_script
from buildkit.toolchain.compilers import Compilers, get_compilers

_TRIAL_SECONDS = 10
_PREFIX_COMMAND = "buildkit-distcc"
# With ccache's -fpch-preprocess, a worker would get the name of a precompiled header, not its text.
# For a preprocessed file, clang drops the prefix maps that __builtin_FILE still needs.
_PREFIX_SCRIPT = """#!/bin/sh
compiler=$1; shift
for argument; do
    shift
    case ${{compiler##*/}}:$argument in
        *:-fpch-preprocess) continue ;;
        *clang*:-ffile-prefix-map=*) set -- "$@" -Xclang "-fmacro-prefix-map=${{argument#*=}}" ;;
    esac
    set -- "$@" "$argument"
done
exec {distcc}/"${{compiler##*/}}" "$@"
"""


@dataclass(frozen=True)
class WorkerSetup:
    """How to start a distcc worker, and how builds reach it."""

    command: tuple[str, ...]
    """Starts distccd, on the machine that was set up."""
    address: str
    """What builds give to --distcc."""


def set_up_worker(
    plan: Plan | Sequence[Plan],
    listen: str,
    allow: str,
    port: int = DISTCC_PORT,
    *,
    context: Context | None = None,
) -> WorkerSetup:
    """Fetch each plan's compilers to this machine, and return the command that starts distccd."""
    try:
        address, clients = ipaddress.ip_address(listen), ipaddress.ip_network(allow, strict=False)
    except ValueError as error:
        raise InputError(f"{error}.", "Write --listen 10.0.0.5 --allow 10.0.0.0/24.") from error
    context, plans = context or Context(), [plan] if isinstance(plan, Plan) else plan
    compilers = (get_compilers(with_ledger(context, each), each.compiler) for each in plans)
    folders = sorted({_compiler_wrappers(context, each) for each in compilers})
    programs = "".join(f"{program}\n" for each in folders for program in sorted(each.glob("[!.]*")))
    listing = context.folder("distcc") / f"{'-'.join(each.name for each in folders)}.list"
    write_if_changed(listing, programs)
    jobs = min(each.jobs for each in plans)
    command = (
        # Two words of the path must match: the identity and the name.
        *("env", f"DISTCC_CMDLIST={listing}", "DISTCC_CMDLIST_NUMWORDS=2"),
        *("distccd", "--daemon", "--no-detach", "--log-stderr", f"--jobs={jobs}"),
        *(f"--listen={address}", f"--allow={clients}", f"--port={port}"),
    )
    host = f"[{address}]" if address.version == 6 else str(address)
    return WorkerSetup(command, str(Worker(host, port, jobs)))


def with_distcc(runner: Runner, plan: Plan, workspace: Workspace, compilers: Compilers) -> Runner:
    """Return a runner that sends compile jobs to the plan's workers that compile a trial file."""
    context, workers = runner.context, plan.servers.workers
    if not workers:
        return runner
    distcc = find_distcc()
    wrappers = _compiler_wrappers(context, compilers)
    can_compile = partial(_can_compile, context, distcc, wrappers / compilers.cc.name, compilers)
    usable = list(compress(workers, process.in_parallel(can_compile, workers, len(workers))))
    for worker in sorted(set(workers) - set(usable), key=str):
        context.warn(
            f"Leaving out the distcc worker {worker}: it is down, slow, or has another compiler. "
            "'buildkit worker' sets one up."
        )
    if not usable:
        return runner
    runner, hosts = runner.showing(Path(distcc)), []
    for worker in usable:
        runner, (host, port) = runner.reaching((worker.host.strip("[]"), worker.port))
        hosts.append(str(Worker(f"[{host}]" if ":" in host else host, port, worker.jobs)))
    script = _PREFIX_SCRIPT.format(distcc=shlex.join([distcc, str(wrappers)]))
    write_script(workspace.folder / "bin" / _PREFIX_COMMAND, script)
    local = f"--localslots={plan.jobs} --localslots_cpp={2 * plan.jobs} localhost/{plan.jobs}"
    settings = {
        "CCACHE_PREFIX": _PREFIX_COMMAND,
        "DISTCC_DIR": str(workspace.empty("distcc")),
        "DISTCC_HOSTS": " ".join([*hosts, local]),
        "BUILDKIT_LOCAL_HOSTS": local,
        "CMAKE_BUILD_PARALLEL_LEVEL": str(plan.jobs + sum(worker.jobs for worker in usable)),
    }
    failed = "A distcc worker failed during the build, so its files are compiled here."
    return replace(
        runner.with_env(settings),
        warnings={r"^distcc\[\d+\].* (ERROR: (?!compile)|failed to distribute)": failed},
    )


def _compiler_wrappers(context: Context, compilers: Compilers) -> Path:
    """Return a folder of wrappers for the compilers, named after the compilers' identity.

    A worker has that path only if its compilers are the very same.
    """
    folder = context.folder("distcc", compilers.identity)
    for program in (compilers.cc, compilers.cxx):
        write_script(folder / program.name, f'#!/bin/sh\nexec {shlex.quote(str(program))} "$@"\n')
    return folder


def _can_compile(
    context: Context, distcc: str, cc: Path, compilers: Compilers, worker: Worker
) -> bool:
    with context.scratch() as scratch:
        (scratch / "trial.c").write_text("int trial;\n")
        env = process.clean_environment(
            DISTCC_HOSTS=str(worker), DISTCC_FALLBACK="0", DISTCC_DIR=str(scratch)
        )
        command = [distcc, str(cc), *compilers.flags, "-c", "trial.c", "-o", "trial.o"]
        return process.run(command, env=env, cwd=scratch, timeout=_TRIAL_SECONDS).ok
