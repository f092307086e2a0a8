"""Tell which GPUs, host compilers and drivers a CUDA release supports, and which code runs where.

The tables are in releases.toml. An architecture is a number: 86 for compute capability 8.6.
"""

import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from buildkit.core.versions import version_key

if TYPE_CHECKING:
    from buildkit.cuda.gpus import Compute


@dataclass(frozen=True)
class CudaRelease:
    """A toolkit: the architectures that it compiles for, and its newest gcc and clang."""

    version: str
    architectures: tuple[int, ...]
    newest_compilers: Mapping[str, int]
    is_assumed: bool = False
    """It is newer than the table, and its limits are those of the last release there."""

    def compiles(self, compute: "Compute") -> bool:
        """Return whether its nvcc compiles for this capability."""
        if (since := _tables()["variants"].get(compute.variant)) and (
            compute.number < since["architecture"]
            or version_key(self.version) < version_key(since["release"])
        ):
            return False
        if compute.number in self.architectures:
            return True
        # A newer release may add GPUs, even between others (10.7), but brings back no dropped one.
        known = {number for release in known_releases() for number in release.architectures}
        return self.is_assumed and compute.number > max(known.difference(self.architectures))

    def driver_for(self, compute: "Iterable[Compute]") -> "Driver | None":
        """Return the oldest driver that runs what this release compiles for these capabilities."""
        with_ptx = any(each.ptx for each in compute)  # which the driver itself has to compile
        return (driver_for_ptx if with_ptx else driver_for_runtime)(self.version)


@dataclass(frozen=True)
class Driver:
    """The oldest branch of NVIDIA's driver that some code needs."""

    branch: str
    is_known: bool = True
    """False for a release newer than the table, whose driver is some branch after this one."""

    def __str__(self) -> str:
        if self.is_known:
            return f"driver {self.branch} or later"
        return f"a driver newer than {self.branch}"

    def rules_out(self, installed: str | None) -> bool:
        """Return whether the installed driver, if it is known, is too old."""
        oldest = int(self.branch) + (0 if self.is_known else 1)
        return bool(installed and version_key(installed) < (oldest,))


@cache
def known_releases() -> tuple[CudaRelease, ...]:
    """Return the releases that buildkit chooses among, oldest first. Others must be named."""
    return tuple(
        CudaRelease(version, tuple(entry["architectures"]), entry["newest_compilers"])
        for version, entry in _tables()["toolkits"].items()
    )


def last_cuda_for(architecture: int) -> int | None:
    """Return the last major release that compiles for an architecture, if it has been dropped."""
    dropped = _tables()["dropped_after"]
    return next((int(major) for major in dropped if architecture in dropped[major]), None)


class GpuCode(Protocol):
    """A piece of compiled GPU code, such as `binary/` finds in a library."""

    @property
    def kind(self) -> str: ...
    @property
    def architecture(self) -> int: ...
    @property
    def variant(self) -> str: ...


def runs_on(code: GpuCode, gpu: int) -> bool:
    """Return whether a GPU runs this code: PTX of any earlier one, or machine code of its major."""
    if code.architecture == gpu or (code.kind == "ptx" and not code.variant):
        return code.architecture <= gpu
    return _is_for_an_earlier_minor(code, gpu) and not crosses_jetson(code, gpu)


def crosses_jetson(code: GpuCode, gpu: int) -> bool:
    """Return whether the code would run, but that NVIDIA's compatibility leaves out Jetson."""
    has_jetson = not {gpu, code.architecture}.isdisjoint(_tables()["jetson"])
    return has_jetson and _is_for_an_earlier_minor(code, gpu)


def _is_for_an_earlier_minor(code: GpuCode, gpu: int) -> bool:
    return code.variant != "a" and gpu // 10 * 10 <= code.architecture < gpu


def is_newer_than_known(cuda: str) -> bool:
    """Return whether this release came after the last one in the table."""
    return version_key(cuda)[:2] > version_key(known_releases()[-1].version)


def driver_for_ptx(cuda: str) -> Driver | None:
    """Return the oldest driver that compiles this release's PTX."""
    drivers = _tables()["drivers"]
    known = [each for each in drivers if version_key(each) <= version_key(cuda)[:2]]
    return Driver(drivers[known[-1]], not is_newer_than_known(cuda)) if known else None


def driver_for_runtime(cuda: str) -> Driver | None:
    """Return the oldest driver that runs this release's machine code.

    Since CUDA 11, any driver of the same major release does.
    """
    major = version_key(cuda)[0]
    return driver_for_ptx(f"{major}.0" if major >= 11 else cuda)


@cache
def _tables() -> dict[str, Any]:
    """Read the tables on first use, since most audits meet no CUDA."""
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
