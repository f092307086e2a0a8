"""Tell from a soname which CUDA release has the library, and which of NVIDIA's wheels.

The components are in libraries.toml.
"""

import re
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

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
        is_in_toolkit = _components()[self.component].get("in_toolkit", True)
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
    for component, entry in _components().items():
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
def _components() -> dict[str, Any]:
    """Read the table on first use, since most audits meet no CUDA."""
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
