"""NVIDIA's CUDA releases: the GPUs, host compilers and drivers that each works with."""

from collections.abc import Mapping
from dataclasses import dataclass

from buildkit.core.versions import version_key


@dataclass(frozen=True)
class CudaRelease:
    version: str
    architectures: tuple[int, ...]
    newest_compilers: Mapping[str, int]
    is_assumed: bool = False
    """It is newer than the table, and its limits are those of the last release there."""


@dataclass(frozen=True)
class Driver:
    """The oldest driver that will do."""

    branch: str
    is_known: bool = True
    """False for a release newer than the table, whose driver is some branch after this one."""

    def __str__(self) -> str:
        if self.is_known:
            return f"driver {self.branch} or later"
        return f"a driver newer than {self.branch}"

    def rules_out(self, installed: str | None) -> bool:
        oldest = int(self.branch) + (0 if self.is_known else 1)
        return bool(installed and version_key(installed) < (oldest,))


_HOPPER = (50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90)
_BLACKWELL = (*_HOPPER, 100, 101, 120)
_FROM_TURING = (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)

RELEASES = tuple(
    CudaRelease(version, tuple(sorted(architectures)), {"gcc": gcc, "clang": clang})
    for version, architectures, gcc, clang in (
        ("12.0", _HOPPER, 12, 14),
        ("12.1", _HOPPER, 12, 15),
        ("12.2", _HOPPER, 12, 15),
        ("12.4", _HOPPER, 13, 17),
        ("12.6", _HOPPER, 13, 18),
        ("12.8", _BLACKWELL, 14, 19),
        ("12.9", (*_BLACKWELL, 103, 121), 14, 19),
        ("13.0", _FROM_TURING, 15, 20),
        ("13.1", _FROM_TURING, 15, 21),
        ("13.2", _FROM_TURING, 15, 21),
    )
)
"""Those from conda-forge that buildkit chooses among. A newer one must be asked for."""

# The driver that came with each release.
_DRIVERS = {
    "9.0": "384",
    "9.1": "390",
    "9.2": "396",
    "10.0": "410",
    "10.1": "418",
    "10.2": "440",
    "11.0": "450",
    "11.1": "455",
    "11.2": "460",
    "11.3": "465",
    "11.4": "470",
    "11.5": "495",
    "11.6": "510",
    "11.7": "515",
    "11.8": "520",
    "12.0": "525",
    "12.1": "530",
    "12.2": "535",
    "12.3": "545",
    "12.4": "550",
    "12.5": "555",
    "12.6": "560",
    "12.8": "570",
    "12.9": "575",
    "13.0": "580",
    "13.1": "590",
    "13.2": "595",
}


def is_newer_than_known(cuda: str) -> bool:
    return version_key(cuda)[:2] > version_key(RELEASES[-1].version)


def driver_for_ptx(cuda: str) -> Driver | None:
    """The oldest driver that compiles this release's PTX."""
    known = [each for each in _DRIVERS if version_key(each) <= version_key(cuda)[:2]]
    return Driver(_DRIVERS[known[-1]], not is_newer_than_known(cuda)) if known else None


def driver_for_runtime(cuda: str) -> Driver | None:
    """Since CUDA 11, machine code runs on any driver of the same major release."""
    major = version_key(cuda)[0]
    return driver_for_ptx(f"{major}.0" if major >= 11 else cuda)
