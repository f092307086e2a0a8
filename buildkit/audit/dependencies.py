"""Libraries that come from somewhere other than the artifact or the target's base system."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

from buildkit.audit.cuda_libraries import cuda_library
from buildkit.binary.loader import Link
from buildkit.binary.wheel import SITE_PACKAGES, normalised

LIBPYTHON = re.compile(r"lib(python|pypy)[\d.]*[a-z]*(-c)?\.so[\d.]*")
GPU_DRIVER = re.compile(r"lib(cuda|nvidia-ml|nvcuvid)\.so[\d.]*")
COMPILER_RUNTIME = re.compile(r"lib(g?omp|atomic|quadmath|itm|stdc\+\+|gcc_s)\.so[\d.]*")

_CUDA = "cudart cublas* cufft* cufile* cupti curand cusolver* cusparse* nvJitLink nvrtc* nvToolsExt"
# For projects whose libraries are not named after them: the names between "lib" and ".so".
_LIBRARIES_OF = {
    "cuda-toolkit": f"{_CUDA} npp* nvjpeg nvvm",
    "intel-cmplr-lib-rt": "imf intlc irc irng svml",
    "intel-openmp": "iomp5",
    "pyarrow": "arrow* parquet",
    "tensorflow*": "tensorflow*",
    "torch": f"torch* c10* caffe2* shm {_CUDA} cudnn* nccl",
}
# These wrap the C library of the same name, but do not install it for others.
_BINDINGS = frozenset({"blosc", "lmdb", "lz4", "snappy", "uv", "xxhash", "zmq", "zstd"})
_CUDA_SUFFIX = re.compile(r"-cu\d+$")


def declared_by(link: Link, projects: Collection[str]) -> str | None:
    """Which of a wheel's declared dependencies installs the library, if any."""
    # torch has an OpenMP runtime, but only its own extensions can count on finding it loaded.
    if "torch" in projects and link.name == "libgomp.so.1":
        extends_torch = any(name.startswith("libtorch") for name in link.requester.elf.needed)
        return "torch" if extends_torch else None
    installing = (p for p in projects if _installs(p, link.name) or _is_searched(p, link))
    return min(installing, default=None)


def _installs(project: str, library: str) -> bool:
    if project.startswith("nvidia-") and (cuda := cuda_library(library)):
        return cuda.is_installed_by(project)
    stem = library.removeprefix("lib").partition(".so")[0]
    for pattern, libraries in _LIBRARIES_OF.items():
        if fnmatchcase(project, pattern) and any(fnmatchcase(stem, p) for p in libraries.split()):
            return True
    bare = _CUDA_SUFFIX.sub("", project)
    if bare.startswith("nvidia-"):  # nvidia-nvshmem has libnvshmem_host
        return stem.lower().startswith(bare.rpartition("-")[2])
    if project in _BINDINGS:
        return False
    return f"{normalised(stem)}-".startswith(f"{bare.removeprefix('lib')}-")


def _is_searched(project: str, link: Link) -> bool:
    """Whether the rpath leads into the project's own folder, such as `$ORIGIN/../torch/lib`."""
    if project.startswith("nvidia-"):
        return False  # they all share one folder, so only their names tell them apart
    inside = (f.removeprefix(f"{SITE_PACKAGES}/") for f in link.searched)
    tops = {normalised(folder.partition("/")[0].removesuffix(".libs")) for folder in inside}
    return _CUDA_SUFFIX.sub("", project) in tops
