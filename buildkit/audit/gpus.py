"""A target's GPUs and driver, and which code they run."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from buildkit.binary import ElfFacts
from buildkit.binary.facts import ZSTD_SINCE, DeviceCode
from buildkit.core.versions import dotted, version_key
from buildkit.cuda.libraries import runtime_release
from buildkit.cuda.releases import Driver, driver_for_ptx, driver_for_runtime

if TYPE_CHECKING:
    from buildkit.target.profile import Gpu

_JETSON = (32, 53, 62, 72, 87, 101, 110)  # CUDA 13 renumbers Thor from 10.1 to 11.0


@dataclass(frozen=True)
class Gpus:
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
        """With the GPUs that --compute names. `none` takes the driver away too."""
        named = _architectures([compute])
        return Gpus(named, self.driver, present=True) if named else Gpus()


@dataclass(frozen=True)
class DriverNeed:
    driver: Driver
    cuda: str
    """The release whose driver that is."""
    reason: str


def capability(architecture: int) -> str:
    return dotted(divmod(architecture, 10))


def runs_on(code: DeviceCode, gpu: int) -> bool:
    if code.architecture == gpu or (code.kind == "ptx" and not code.variant):
        return code.architecture <= gpu
    return _is_for_an_earlier_minor(code, gpu) and not crosses_jetson(code, gpu)


def crosses_jetson(code: DeviceCode, gpu: int) -> bool:
    """The numbers fit, but NVIDIA's binary compatibility leaves out Jetson, in both directions."""
    return _is_for_an_earlier_minor(code, gpu) and (gpu in _JETSON or code.architecture in _JETSON)


def _is_for_an_earlier_minor(code: DeviceCode, gpu: int) -> bool:
    return code.variant != "a" and gpu // 10 * 10 <= code.architecture < gpu


def driver_need(elf: ElfFacts) -> DriverNeed | None:
    """The oldest driver on which a binary can use any GPU, if the binary shows it."""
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
    needs = filter(None, map(driver_need, binaries))
    return max((need.driver.branch for need in needs), key=version_key, default=None)


def _architectures(compute: Iterable[str]) -> tuple[int, ...]:
    """A GPU is the same whether `a`, `f` or `+PTX` follows its number."""
    if not (texts := list(compute)):
        return ()
    from buildkit.cuda.gpus import parse_compute

    return tuple(sorted({10 * each.major + each.minor for each in parse_compute(texts)}))
