"""Tell which GPUs, host compilers, drivers and libraries go with each release of CUDA.

The tables are in releases.toml and libraries.toml. An architecture is a number: 86 for compute
capability 8.6.
"""

import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from buildkit.core.versions import version_key

if TYPE_CHECKING:
    from buildkit.cuda.gpus import Compute

_SONAME = re.compile(r"lib(\w+?)(?:-[0-9a-f]{8})?\.so(?:\.(\d{1,3})(\.\d{1,3})?[\d.]*)?", re.ASCII)
_UNSUFFIXED_SINCE = 13  # from this release on, the toolkit's wheels have no -cuNN in their names

GPU_DRIVER = re.compile(r"lib(cuda|nvidia-ml|nvcuvid)\.so[\d.]*")
"""The libraries that come with NVIDIA's driver."""
TOOLKIT_LIBRARIES = (
    "cudart cublas* cufft* cufile* cupti curand cusolver* cusparse* nvJitLink nvrtc* nvToolsExt"
)
"""Globs for the toolkit's common libraries: the names between "lib" and ".so"."""
NVIDIA_LIBRARY = re.compile(r"lib(cu(da|blas|dnn|fft|file|pti|rand|solver|sparse)|nccl|nv)")
"""The start of every soname that may be NVIDIA's, whether or not the table has it."""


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
        if (since := _tables("releases")["variants"].get(compute.variant)) and (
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
        for version, entry in _tables("releases")["toolkits"].items()
    )


def last_cuda_for(architecture: int) -> int | None:
    """Return the last major release that compiles for an architecture, if it has been dropped."""
    dropped = _tables("releases")["dropped_after"]
    return next((int(major) for major in dropped if architecture in dropped[major]), None)


def projects_numbered_as_cuda() -> list[str]:
    """Return the Python projects whose major version is that of the CUDA that they are for."""
    return list(_tables("releases")["numbered_as_cuda"])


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
    has_jetson = not {gpu, code.architecture}.isdisjoint(_tables("releases")["jetson"])
    return has_jetson and _is_for_an_earlier_minor(code, gpu)


def _is_for_an_earlier_minor(code: GpuCode, gpu: int) -> bool:
    return code.variant != "a" and gpu // 10 * 10 <= code.architecture < gpu


def is_newer_than_known(cuda: str) -> bool:
    """Return whether this release came after the last one in the table."""
    return version_key(cuda)[:2] > version_key(known_releases()[-1].version)


def driver_for_ptx(cuda: str) -> Driver | None:
    """Return the oldest driver that compiles this release's PTX."""
    drivers = _tables("releases")["drivers"]
    known = [each for each in drivers if version_key(each) <= version_key(cuda)[:2]]
    return Driver(drivers[known[-1]], not is_newer_than_known(cuda)) if known else None


def driver_for_runtime(cuda: str) -> Driver | None:
    """Return the oldest driver that runs this release's machine code.

    Since CUDA 11, any driver of the same major release does.
    """
    major = version_key(cuda)[0]
    return driver_for_ptx(f"{major}.0" if major >= 11 else cuda)


@dataclass(frozen=True)
class CudaLibrary:
    """A shared library of CUDA. In its methods, `built_with` is the major release of its user."""

    component: str
    majors: tuple[int, ...]
    """The major releases of CUDA that have this soname. Empty if it does not tell."""

    def describe(self, built_with: int | None) -> str:
        """Return words such as "for CUDA 12", for a message about the library."""
        majors = " or ".join(map(str, self._likely(built_with)))
        cuda = f"CUDA {majors}" if majors else "CUDA"
        return f"the {cuda} runtime" if self.component == "cuda-runtime" else f"for {cuda}"

    def project(self, built_with: int | None) -> str:
        """Return the name of NVIDIA's wheel that has the library."""
        major = max(self._likely(built_with), default=None)
        suffix = "-cuNN" if major is None else f"-cu{major}"
        is_in_toolkit = _tables("libraries")[self.component].get("in_toolkit", True)
        if major and major >= _UNSUFFIXED_SINCE and is_in_toolkit:
            suffix = ""
        return f"nvidia-{self.component}{suffix}"

    def is_installed_by(self, project: str) -> bool:
        """Return whether the wheel of this name has the library."""
        if not (match := re.fullmatch(rf"nvidia-{self.component}(?:-cu(\d\d))?", project)):
            return False
        if not self.majors:
            return True
        return int(match[1]) in self.majors if match[1] else self.majors[-1] >= _UNSUFFIXED_SINCE

    def _likely(self, built_with: int | None) -> tuple[int, ...]:
        """Return the major releases that the library may belong to."""
        fits = built_with and (built_with in self.majors or not self.majors)
        return (built_with,) if built_with and fits else self.majors


def cuda_library(soname: str) -> CudaLibrary | None:
    """Return the CUDA library that has this soname, if any does."""
    if not (match := _SONAME.fullmatch(soname)):
        return None
    for component, entry in _tables("libraries").items():
        if not re.fullmatch(entry["stem"], match[1]):
            continue
        if not match[2] or entry.get("numbered_apart"):
            return CudaLibrary(component, ())
        number, majors = int(match[2]), entry.get("majors", {})
        if number > max(map(int, majors), default=number):
            return CudaLibrary(component, ())  # of a release newer than the table
        return CudaLibrary(component, tuple(majors.get(str(number), [number])))
    return None


def runtime_release(soname: str) -> str | None:
    """Return the oldest release whose runtime has this soname. All of CUDA 11 has `.11.0`."""
    match = _SONAME.fullmatch(soname)
    return f"{match[2]}{match[3] or '.0'}" if match and match[1] == "cudart" and match[2] else None


def runtime_soname(major: int, minor: int) -> str:
    """Return the soname of a release's runtime. All of CUDA 11 shares `.11.0`."""
    if major > 11:
        return f"libcudart.so.{major}"
    return f"libcudart.so.{major}.{0 if major == 11 else minor}"


@cache
def _tables(name: str) -> dict[str, Any]:
    """Read a file of tables on first use, since most audits meet no CUDA."""
    return tomllib.loads(Path(__file__).with_name(f"{name}.toml").read_text("utf-8"))
