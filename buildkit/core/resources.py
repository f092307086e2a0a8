"""How many jobs this machine, or the container around us, can bear."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from buildkit.core.files import text_if_readable


def default_jobs(memory_mb_per_job: int, root: Path = Path("/")) -> int:
    cpus = min([len(os.sched_getaffinity(0)), *_cpu_quotas(root)])
    by_memory = [limit // (memory_mb_per_job << 20) for limit in _memory_limits(root)]
    return max(1, min([cpus, *by_memory]))


def _cpu_quotas(root: Path) -> Iterator[int]:
    for group in _control_groups(root, "cpu"):
        fields = text_if_readable(group / "cpu.max").split() or [
            text_if_readable(group / "cpu.cfs_quota_us"),
            text_if_readable(group / "cpu.cfs_period_us"),
        ]
        if len(fields) == 2 and all(map(str.isdigit, fields)):
            yield math.ceil(int(fields[0]) / int(fields[1]))


def _memory_limits(root: Path) -> Iterator[int]:
    if available := re.search(r"MemAvailable:\s+(\d+) kB", text_if_readable(root / "proc/meminfo")):
        yield int(available[1]) << 10
    for group in _control_groups(root, "memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if (limit := text_if_readable(group / name)).isdigit():
                yield int(limit)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Our group and all above it, since any may hold the limit. Covers cgroup v1 and v2."""
    for line in text_if_readable(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / each for each in (group, *group.parents))
