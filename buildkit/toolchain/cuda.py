"""Getting the CUDA toolkit."""

from dataclasses import dataclass
from pathlib import Path

from buildkit.core import cache, conda
from buildkit.core.context import Context, fingerprint
from buildkit.core.files import file_digest
from buildkit.targets.compute import Compute
from buildkit.toolchain.cuda_choice import CudaChoice, target_folder

_PACKAGES = ("cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cudart-static", "cuda-cccl")
_BEHIND_NVCC = ("bin/nvcc", "bin/cudafe++", "bin/ptxas", "bin/fatbinary", "nvvm/bin/cicc")
_RUNS_ON_GLIBC = "2.28"  # the toolkit's own programs; what they compile runs on 2.17


@dataclass(frozen=True)
class Cuda:
    version: str
    nvcc: Path
    compute: tuple[Compute, ...]
    identity: str
    """Changes with the toolkit's files, and not with its place."""
    prefix: Path | None = None
    """Set for one from conda-forge."""

    @property
    def root(self) -> Path:
        return self.nvcc.parents[1]

    @property
    def target(self) -> Path:
        return target_folder(self.nvcc)

    @property
    def library_folders(self) -> list[Path]:
        return [each for name in ("lib", "lib64") if (each := self.target / name).is_dir()]

    @property
    def cmake_architectures(self) -> str:
        return ";".join(each.cmake for each in self.compute)


def get_cuda(context: Context, choice: CudaChoice) -> Cuda:
    version = choice.release.version
    if choice.nvcc:
        programs = [choice.nvcc, *(choice.nvcc.parents[1] / name for name in _BEHIND_NVCC)]
        identity = fingerprint([file_digest(each) for each in programs if each.is_file()])
        return Cuda(version, choice.nvcc, choice.compute, identity)
    specs = [f"cuda-version={version}", *_PACKAGES, *choice.libraries]
    name = "-".join(["cuda", version, *choice.libraries])
    prefix = conda.environment(context, name, specs, glibc=_RUNS_ON_GLIBC)
    identity = fingerprint(cache.inputs_of(prefix))
    return Cuda(version, prefix / "bin/nvcc", choice.compute, identity, prefix)
