"""Running a staged tree with nothing but libc beside it, and measuring what it takes."""

import os
import re
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.files import inside, link_file, link_tree
from buildkit.enclave.staging import APP, SCRIPT, Staged
from buildkit.sandbox.environment import Sandbox
from buildkit.sandbox.interpreter import PREFIX

_SAMPLE_SECONDS = 0.01


@dataclass(frozen=True)
class Peak:
    mapped_mb: int
    """Address space, since Occlum backs every mapping with enclave memory, touched or not."""
    threads: int


def simulate(
    context: Context, sandbox: Sandbox, staged: Staged, variables: Mapping[str, str]
) -> tuple[process.Completed, Peak]:
    with context.scratch() as scratch:
        (workdir := scratch / "host").mkdir()
        if sandbox.weak_loader:  # nothing can be mounted, so the tree's paths cannot be used
            script = str(inside(staged.root, SCRIPT))
            variables = {key: value for key, value in variables.items() if "/" not in value}
        else:
            script, sandbox = SCRIPT, _alone(sandbox, staged, scratch / "root")
        argv = [sandbox.python_inside, script]
        stopped = threading.Event()
        peaks: list[Future[Peak]] = []
        with (
            sandbox.invocation(argv, workdir, "/host", variables) as (command, env, fds),
            ThreadPoolExecutor(1) as sampler,
        ):

            def watch(group: int) -> None:
                peaks.append(sampler.submit(_peak_of, group, stopped))

            try:
                finished = process.run(command, env=env, cwd=workdir, pass_fds=fds, on_start=watch)
            finally:
                stopped.set()
    return finished, peaks[0].result()


def _alone(sandbox: Sandbox, staged: Staged, root: Path) -> Sandbox:
    system = sandbox.system
    for name in (system.interpreter, *(f"{system.libdir}/{each}" for each in staged.from_libc)):
        if inside(system.root, name).exists():
            inside(root, name).parent.mkdir(parents=True, exist_ok=True)
            link_file(inside(system.root, name), inside(root, name))
    link_tree(inside(staged.root, APP), inside(root, APP))
    bare = replace(system, root=root, paths=(system.libdir, system.interpreter, APP))
    return replace(sandbox, system=bare, prefix=inside(staged.root, PREFIX))


def _peak_of(group: int, stopped: threading.Event) -> Peak:
    """Watch a process group from outside, since Occlum's /proc has no such figures."""
    kilobytes, threads = 0, 1
    while not stopped.wait(_SAMPLE_SECONDS):
        statuses = _statuses(group)
        kilobytes = max(kilobytes, _total("VmPeak", statuses))
        threads = max(threads, _total("Threads", statuses))
    return Peak(-(-kilobytes // 1024), threads)


def _statuses(group: int) -> str:
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has just ended
            if int(entry.name) != group and os.getpgid(int(entry.name)) == group:
                found.append((entry / "status").read_text(errors="replace"))
    return "".join(status for status in found if not status.startswith("Name:\tbwrap\n"))


def _total(field: str, statuses: str) -> int:
    return sum(map(int, re.findall(rf"^{field}:\s+(\d+)", statuses, re.MULTILINE)))
