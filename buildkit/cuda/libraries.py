"""CUDA's shared libraries: which release has each, and which of NVIDIA's wheels."""

import re
from dataclasses import dataclass

_SONAME = re.compile(r"lib(\w+?)(?:-[0-9a-f]{8})?\.so(?:\.(\d{1,3})(\.\d{1,3})?[\d.]*)?", re.ASCII)
_PROJECTS = {
    "cudart": "cuda-runtime",
    "cublas(Lt)?|nvblas": "cublas",
    "cufftw?": "cufft",
    "cusolver(Mg)?": "cusolver",
    "cusparseLt": "cusparselt",
    "cusparse": "cusparse",
    "curand": "curand",
    "cupti": "cuda-cupti",
    "cufile": "cufile",
    "nvrtc": "cuda-nvrtc",
    "nvJitLink": "nvjitlink",
    "nvjpeg": "nvjpeg",
    "npp[a-z]+": "npp",
    "nvToolsExt": "nvtx",
    r"cudnn\w*": "cudnn",
    "nccl": "nccl",
}
# The CUDA majors behind each soname's number, where the two differ.
_MAJORS: dict[str, dict[int, tuple[int, ...]]] = {
    "cufft": {10: (10, 11), 11: (12,), 12: (13,)},
    "cusolver": {10: (10, 11), 11: (11, 12), 12: (13,)},
    "cusparse": {12: (12, 13)},
}
_NUMBERED_APART = ("cudnn", "cufile", "curand", "cusparselt", "nccl", "nvtx")
_UNSUFFIXED_SINCE = 13


@dataclass(frozen=True)
class CudaLibrary:
    component: str
    majors: tuple[int, ...]
    """The major releases of CUDA that have this soname. Empty if it does not tell."""

    def describe(self, built_with: int | None) -> str:
        majors = " or ".join(map(str, self._likely(built_with)))
        cuda = f"CUDA {majors}" if majors else "CUDA"
        return f"the {cuda} runtime" if self.component == "cuda-runtime" else f"for {cuda}"

    def project(self, built_with: int | None) -> str:
        """The wheel to depend on."""
        major = max(self._likely(built_with), default=None)
        suffix = "-cuNN" if major is None else f"-cu{major}"
        if major and major >= _UNSUFFIXED_SINCE and self._is_in_the_toolkit:
            suffix = ""
        return f"nvidia-{self.component}{suffix}"

    def is_installed_by(self, project: str) -> bool:
        if not (match := re.fullmatch(rf"nvidia-{self.component}(?:-cu(\d\d))?", project)):
            return False
        if not self.majors:
            return True
        return int(match[1]) in self.majors if match[1] else self.majors[-1] >= _UNSUFFIXED_SINCE

    def _likely(self, built_with: int | None) -> tuple[int, ...]:
        fits = built_with and (built_with in self.majors or not self.majors)
        return (built_with,) if built_with and fits else self.majors

    @property
    def _is_in_the_toolkit(self) -> bool:
        return self.component not in ("cudnn", "cusparselt", "nccl")


def cuda_library(soname: str) -> CudaLibrary | None:
    if not (match := _SONAME.fullmatch(soname)):
        return None
    component = next((p for stem, p in _PROJECTS.items() if re.fullmatch(stem, match[1])), None)
    if not component:
        return None
    if not match[2] or component in _NUMBERED_APART:
        return CudaLibrary(component, ())
    number, majors = int(match[2]), _MAJORS.get(component, {})
    if number > max(majors, default=number):
        return CudaLibrary(component, ())  # of a release newer than the table
    return CudaLibrary(component, majors.get(number, (number,)))


def runtime_release(soname: str) -> str | None:
    """The oldest release whose runtime has this name: `.11.0` stands for all of CUDA 11."""
    match = _SONAME.fullmatch(soname)
    return f"{match[2]}{match[3] or '.0'}" if match and match[1] == "cudart" and match[2] else None
