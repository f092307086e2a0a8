"""The machine that buildkit runs on."""

import os
import platform
from pathlib import Path
from typing import cast, get_args

from buildkit.core.errors import UnavailableError
from buildkit.targets.profile import CPU_LEVELS, Arch, CpuLevel

_LEVEL_FLAGS: dict[CpuLevel, set[str]] = {
    "x86-64-v2": {"cx16", "lahf_lm", "popcnt", "sse4_1", "sse4_2", "ssse3"},
    "x86-64-v3": {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"},
    "x86-64-v4": {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"},
}


def host_arch() -> Arch:
    machine = platform.machine()
    if machine not in get_args(Arch):
        raise UnavailableError(
            f"This machine's architecture, {machine}, is not supported.", "Use x86_64 Linux."
        )
    return cast(Arch, machine)


def host_glibc() -> str:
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
    return cpu_level_of(set(Path("/proc/cpuinfo").read_text().split()))


def flags_of(level: CpuLevel) -> set[str]:
    """What /proc/cpuinfo lists for it beyond the baseline."""
    within = CPU_LEVELS[1 : CPU_LEVELS.index(level) + 1]
    return {flag for each in within for flag in _LEVEL_FLAGS[each]}


def cpu_level_of(flags: set[str]) -> CpuLevel:
    """The level of a CPU with these flags in /proc/cpuinfo."""
    reached: CpuLevel = "x86-64"
    for level, needed in _LEVEL_FLAGS.items():
        if not needed <= flags:
            break
        reached = level
    return reached
