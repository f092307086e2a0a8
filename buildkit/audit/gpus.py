"""Describe a target's GPUs, and find the oldest NVIDIA driver that a binary needs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from buildkit.binary.facts import ZSTD_SINCE, ElfFacts
from buildkit.core.versions import dotted, version_key
from buildkit.cuda.libraries import runtime_release
from buildkit.cuda.releases import Driver, driver_for_ptx, driver_for_runtime

if TYPE_CHECKING:
    from buildkit.target.profile import Gpu


@dataclass(frozen=True)
class Gpus:
    """The GPUs and the driver of a target."""

    architectures: tuple[int, ...] = ()
    """86 for compute capability 8.6."""
    driver: str | None = None
    present: bool = False
    """There is one, though neither it nor its driver may be known."""

    @classmethod
    def of(cls, gpu: "Gpu") -> "Gpus":
        return cls(
            _architectures(gpu.compute), gpu.driver, any((gpu.compute, gpu.driver, gpu.cuda))
        )

    def replaced_by(self, compute: str) -> "Gpus":
        """Return the GPUs that --compute names, with this driver. `none` drops that too."""
        named = _architectures([compute])
        return Gpus(named, self.driver, present=True) if named else Gpus()


@dataclass(frozen=True)
class DriverNeed:
    """The oldest driver that a binary can use, and why."""

    driver: Driver
    cuda: str
    """The release whose driver that is."""
    reason: str


def capability(architecture: int) -> str:
    """Return an architecture as a compute capability: "8.6" for 86."""
    return dotted(divmod(architecture, 10))


def driver_need(elf: ElfFacts) -> DriverNeed | None:
    """Return the oldest driver on which a binary can use any GPU, if the binary shows it."""
    # A runtime that is linked in leaves no name, but is no older than the code beside it.
    shown = [*map(runtime_release, elf.needed), elf.cuda.toolkit if elf.cuda else None]
    if not (release := max(filter(None, shown), key=version_key, default=None)):
        return None
    major = version_key(release)[0]
    name = str(major) if major >= 11 else release
    if major == ZSTD_SINCE[0] and elf.cuda and any(piece.is_zstd for piece in elf.cuda.code):
        name, reason = dotted(ZSTD_SINCE), "has GPU code that is compressed with Zstandard"
        driver = driver_for_ptx(name)
    else:
        driver, reason = driver_for_runtime(release), f"is built with CUDA {name}"
    return DriverNeed(driver, name, reason) if driver else None


def lowest_driver(binaries: Iterable[ElfFacts]) -> str | None:
    """Return the oldest driver branch that suits all the binaries, if any shows one."""
    needs = filter(None, map(driver_need, binaries))
    return max((need.driver.branch for need in needs), key=version_key, default=None)


def _architectures(compute: Iterable[str]) -> tuple[int, ...]:
    """Parse compute capabilities. A suffix such as `a`, `f` or `+PTX` names the same GPU."""
    if not (texts := list(compute)):
        return ()
    from buildkit.cuda.gpus import parse_compute

    return tuple(sorted({10 * each.major + each.minor for each in parse_compute(texts)}))
