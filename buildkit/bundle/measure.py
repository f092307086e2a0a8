"""Measure the peak memory and threads of a running application.

It is watched from outside the sandbox, since a LibOS's /proc does not have these figures.
"""

import math
import os
import re
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from buildkit.bundle.supervisor import BYSTANDER
from buildkit.core.files import text_if_readable

_SAMPLE_SECONDS, _SURVEY_SECONDS = 0.01, 0.2
_IDLE_SECONDS, _IDLE_SHARE = 10, 0.05
_GROWTH = 1.002
_GUARD_KB = 64
_PARTS_SHOWN = 5
_MAPPING = re.compile(
    r"^\w+-\w+ (\S+) \S+ \S+ \S+ *(.*)\nSize: +(\d+) kB\n(?:.*\n)*?Rss: +(\d+)", re.MULTILINE
)


@dataclass(frozen=True)
class Accounting:
    """What a LibOS counts against an enclave's memory."""

    one_pool: bool
    """All processes share the enclave. Otherwise each gets one of its own."""
    holds_tmp: bool
    """Files in /tmp take enclave memory."""


@dataclass(frozen=True)
class Peak:
    """The most memory and threads that an application took."""

    mapped_mb: int
    """Address space, since an enclave backs every mapping with its memory, touched or not."""
    threads: int
    parts: Mapping[str, int] = field(default_factory=dict, compare=False)
    """What took it near the peak, in MB, the largest first."""

    def describe_parts(self, *, in_full: bool = False) -> str:
        parts = list(self.parts.items())[: None if in_full else _PARTS_SHOWN]
        return ", ".join(f"{name} {megabytes} MB" for name, megabytes in parts)


@dataclass(frozen=True)
class _Process:
    folder: Path
    peak_kb: int
    size_kb: int
    resident_kb: int
    threads: int
    ticks: int


class Monitor:
    """Samples one process group. With `stops_idle`, it ends a service that only waits."""

    def __init__(self, accounting: Accounting, temporary: Path, *, stops_idle: bool) -> None:
        self._accounting, self._temporary, self._stops_idle = accounting, temporary, stops_idle
        self._mapped_kb, self._threads, self._files_kb = 0, 1, 0
        self._parts: Counter[str] = Counter()
        self._weight = 0.0
        self._busy = (time.monotonic(), 0)
        self.idle_port: int | None = None
        """Where the service listened, if it was ended."""

    @contextmanager
    def sampling(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that starts to sample a process group, until the block ends."""
        stopped, started = threading.Event(), list[Future[None]]()
        with ThreadPoolExecutor(1) as thread:
            try:
                yield lambda group: started.append(thread.submit(self._follow, group, stopped))
            finally:
                stopped.set()
        for each in started:
            each.result()  # raises the thread's error, if it had one

    def peak(self) -> Peak:
        parts = self._parts + Counter({"files in /tmp": self._files_kb})
        megabytes = {name: round(size / 1024) for name, size in parts.most_common() if size > 1024}
        return Peak(math.ceil((self._mapped_kb + self._files_kb) / 1024), self._threads, megabytes)

    def _follow(self, group: int, stopped: threading.Event) -> None:
        surveyed = 0.0
        while not stopped.wait(_SAMPLE_SECONDS):
            if not (processes := _processes(group)):
                continue
            self._sample(processes)
            if time.monotonic() - surveyed > _SURVEY_SECONDS:
                surveyed = time.monotonic()
                self._count_files(processes)
                if self._stops_idle and self._is_idle_service(processes):
                    os.killpg(group, signal.SIGKILL)
        self._count_files([])

    def _sample(self, processes: list[_Process]) -> None:
        threads = [each.threads for each in processes]
        if not self._accounting.one_pool:
            processes, threads = [max(processes, key=lambda each: each.peak_kb)], [max(threads)]
        self._mapped_kb = max(self._mapped_kb, sum(each.peak_kb for each in processes))
        self._threads = max(self._threads, sum(threads))
        # With the resident size, since what has just been mapped is not yet touched.
        weight = sum(each.size_kb + each.resident_kb / 2 for each in processes)
        if weight > self._weight * _GROWTH and (parts := _memory_by_use(processes)):
            self._weight, self._parts = weight, parts

    def _count_files(self, processes: list[_Process]) -> None:
        """Add up the files in /tmp, and those that are open and unnamed, as tempfile makes them."""
        if self._accounting.holds_tmp:
            with suppress(OSError):  # one has just gone
                held = (it.stat() for each in processes for it in (each.folder / "fd").iterdir())
                files = [each for each in held if not each.st_nlink]
                files += (path.lstat() for path in self._temporary.rglob("*"))
                size = sum({each.st_ino: each.st_size for each in files}.values())
                self._files_kb = max(self._files_kb, size // 1024)

    def _is_idle_service(self, processes: list[_Process]) -> bool:
        """Whether it listens on a port, and has used next to no CPU time for a while."""
        now, ticks = time.monotonic(), sum(each.ticks for each in processes)
        since, before = self._busy
        if abs(ticks - before) > _IDLE_SHARE * _IDLE_SECONDS * os.sysconf("SC_CLK_TCK"):
            self._busy = (now, ticks)
        elif now - since > _IDLE_SECONDS:
            self._busy = (now, ticks)
            self.idle_port = min(
                (it for each in processes for it in _listening_ports(each)), default=None
            )
        return self.idle_port is not None


def _processes(group: int) -> list[_Process]:
    """Return the application's processes. A child that shares its parent's memory counts once."""
    found: dict[tuple[str, int], _Process] = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, KeyError):  # it has just ended
            if int(folder.name) == group or os.getpgid(int(folder.name)) != group:
                continue
            status = (folder / "status").read_text(errors="replace")
            if status.startswith("Name:\tbwrap\n") or _is_bystander(folder):
                continue
            figures = {key: int(it) for key, it in re.findall(r"(?m)^(\w+):\s+(\d+)", status)}
            stat = (folder / "stat").read_text(errors="replace").rpartition(")")[2].split()
            peak, size, resident = figures["VmPeak"], figures["VmSize"], figures["VmRSS"]
            ticks, stack_start = int(stat[11]) + int(stat[12]), stat[25]
            process = _Process(folder, peak, size, resident, figures["Threads"], ticks)
            found.setdefault((stack_start, size), process)
    return list(found.values())


def _is_bystander(folder: Path) -> bool:
    environment = (folder / "environ").read_bytes()  # empty as a process starts or ends
    return not environment or f"{BYSTANDER}=".encode() in environment


def _memory_by_use(processes: list[_Process]) -> Counter[str]:
    """Return the kB that stacks, each package's code and data take."""
    parts: Counter[str] = Counter()
    for process in processes:
        follows_guard = False
        for rights, name, *sizes in _MAPPING.findall(text_if_readable(process.folder / "smaps")):
            size, resident = map(int, sizes)
            if name == "[stack]" or (follows_guard and not name):
                parts["thread stacks"] += size
            elif package := re.search(r"/site-packages/([^/.]+)", name):
                parts[f"{package[1]}'s code"] += size
            elif re.search(r"/lib(64)?/|/bin/python", name):
                parts["Python and libc"] += size
            else:
                parts["data"] += resident
                parts["reserved but untouched"] += size - resident
            follows_guard = rights == "---p" and not name and size <= _GUARD_KB
    return parts


def _listening_ports(process: _Process) -> Iterator[int]:
    """Yield the TCP ports on which a process listens."""
    with suppress(OSError):
        own = {str(each.readlink()) for each in (process.folder / "fd").iterdir()}
        for table in ("tcp", "tcp6"):
            for line in text_if_readable(process.folder / "net" / table).splitlines()[1:]:
                _, address, _, state, *_, inode = line.split()[:10]
                if state == "0A" and f"socket:[{inode}]" in own:
                    yield int(address.rpartition(":")[2], 16)
