"""Detect the build machine's architecture, glibc and job count, and tell x86-64 levels apart."""

import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import cast, get_args

from buildkit.core.errors import UnavailableError
from buildkit.core.files import text_if_readable
from buildkit.target.profile import CPU_LEVELS, Arch, CpuLevel

_LEVEL_FLAGS: dict[CpuLevel, set[str]] = {
    "x86-64-v2": {"cx16", "lahf_lm", "popcnt", "sse4_1", "sse4_2", "ssse3"},
    "x86-64-v3": {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"},
    "x86-64-v4": {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"},
}

# How projects name the files that they choose at run time, by the lowest level that runs them.
_VARIANT_NAMES: dict[CpuLevel | None, str] = {
    None: r"avx_?512_?(fp16|bf16|vnni|vbmi|spr|icl)|avx_?vnni|amx|sve2?|dotprod|i8mm|asimd[a-z]+"
    r"|armv[89][._]?\d|icelake|cascadelake|cooperlake|alderlake|sapphirerapids|zen\d|piledriver",
    "x86-64-v4": r"avx_?512[a-z]*|skylake[a-z]*|x86.(64.)?v4",
    "x86-64-v3": r"avx|fma|bmi|f16c|aesni|p?clmul|haswell|sandybridge|ivybridge|x86.(64.)?v3",
    "x86-64-v2": r"s?sse[34]|popcnt|nehalem|x86.(64.)?v2",
    "x86-64": r"sse2|neon",
}


def host_arch() -> Arch:
    """Return this machine's architecture. Fail if buildkit does not support it."""
    machine = platform.machine()
    if machine not in get_args(Arch):
        raise UnavailableError(
            f"This machine's architecture, {machine}, is not supported.", "Use x86_64 Linux."
        )
    return cast(Arch, machine)


def host_glibc() -> str:
    """Return this machine's glibc version, such as "2.36". Fail if it has another libc."""
    try:
        described = os.confstr("CS_GNU_LIBC_VERSION")
    except (ValueError, OSError):
        described = None
    if not described:
        raise UnavailableError(
            "This machine does not use glibc.",
            "Run buildkit on a glibc distribution, and name the target with --profile.",
        )
    return ".".join(described.split()[1].split(".")[:2])


def host_cpu_level() -> CpuLevel:
    """Return the x86-64 level of this machine's CPU."""
    return cpu_level_of(set(Path("/proc/cpuinfo").read_text().split()))


def cpu_flags_of(level: CpuLevel) -> set[str]:
    """Return the flags that /proc/cpuinfo lists for a level, beyond those of plain x86-64."""
    within = CPU_LEVELS[1 : CPU_LEVELS.index(level) + 1]
    return {flag for each in within for flag in _LEVEL_FLAGS[each]}


def cpu_level_of(flags: set[str]) -> CpuLevel:
    """Return the level of a CPU that has these flags in /proc/cpuinfo."""
    reached: CpuLevel = "x86-64"
    for level, needed in _LEVEL_FLAGS.items():
        if not needed <= flags:
            break
        reached = level
    return reached


def is_cpu_variant(name: str, above: CpuLevel | None = None) -> bool:
    """Return whether a file is named after an instruction set, as kernel_avx2.so is.

    With `above`, only the instruction sets that this level lacks count.
    """
    within = CPU_LEVELS[: CPU_LEVELS.index(above) + 1] if above else ()
    choices = "|".join(names for level, names in _VARIANT_NAMES.items() if level not in within)
    return bool(re.search(rf"(?<![a-z])({choices})(?![a-z])", name, re.IGNORECASE))


def default_jobs(memory_mb_per_job: int, root: Path = Path("/")) -> int:
    """Return how many jobs the CPUs and memory of this machine, or its container, can run."""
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
    """Yield this process's cgroup (v1 or v2) and those above it: any may hold the limit."""
    for line in text_if_readable(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / each for each in (group, *group.parents))
