"""What the rules judge against: a platform tag or a profile, in one form.

Libraries that come from somewhere other than the artifact or the target's base system.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from buildkit.audit.gpus import Gpus
from buildkit.audit.pythons import Python
from buildkit.binary import Binary
from buildkit.binary.loader import MUSL_OWN_NAME, Link
from buildkit.binary.wheel import SITE_PACKAGES, normalised
from buildkit.core.versions import Numbers, version_key
from buildkit.cuda.libraries import cuda_library
from buildkit.target.platforms import (
    LibcKind,
    Policy,
    parse_tag,
    policy_for,
    standard_loader,
    tag_name,
)

if TYPE_CHECKING:
    from buildkit.target.profile import Limits, Profile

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

GLIBC_OWN_NAME = re.compile(
    r"lib[cm]\.so\.6|lib(dl|resolv)\.so\.2|lib(anl|mvec|nsl|rt|util)\.so\.1|libpthread\.so\.0"
    r"|ld-linux[\w-]*\.so\.\d|ld(64)?\.so\.[12]"
)
_MVEC_SINCE = (2, 22)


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


@dataclass(frozen=True)
class Target:
    name: str
    arch: str
    libc: LibcKind
    version: Numbers
    """Of libc. With none, any version will do."""
    policy: Policy
    libraries: frozenset[str]
    """Beyond libc's own."""
    interpreter: str | None
    profile: str | None = None
    """What to pass to --profile in a fix."""
    ceilings: Mapping[str, Numbers] = field(default_factory=dict)
    """The newest symbol versions, where they differ from the policy's."""
    cpu_level: int | None = None
    """The x86-64 level. With none, any will do."""
    folders: tuple[str, ...] = ()
    """Absolute folders that belong in an rpath."""
    limits: "Limits | None" = None
    includes_later_libcs: bool = True
    is_fully_known: bool = True
    """False for a plain linux tag, which does not say what else the machine has."""
    gpus: Gpus = field(default_factory=Gpus)
    python: Python | None = None
    named_libraries: frozenset[str] = frozenset()
    """Those of `libraries` that the profile itself lists."""

    def fits(self, binary: Binary) -> bool:
        return binary.elf.machine == self.arch and binary.elf.libc in (None, self.libc)

    def has_library(self, name: str) -> bool:
        if name in self.libraries or (self.gpus.present and GPU_DRIVER.fullmatch(name)):
            return True
        if self.libc == "musl":
            return bool(MUSL_OWN_NAME.fullmatch(name))
        if name.startswith("libmvec.") and self.is_older_than(_MVEC_SINCE):
            return False
        return bool(GLIBC_OWN_NAME.fullmatch(name))

    def is_older_than(self, version: Numbers) -> bool:
        return bool(self.version) and self.version < version

    def accepts_tag(self, tag: str) -> bool:
        """Whether pip would install a wheel with this platform tag."""
        if not (parsed := parse_tag(tag)):
            return tag == "any"
        libc, arch, version = parsed
        return arch == self.arch and libc in (None, self.libc) and version <= self.version

    @property
    def tag(self) -> str:
        if not self.version:
            return f"linux_{self.arch}"
        return f"{tag_name(self.libc, self.version)}_{self.arch}"


def standard_target(libc: LibcKind, arch: str, version: Numbers = ()) -> Target:
    """Every system that a manylinux or musllinux tag covers, or with no version the newest."""
    policy = policy_for(libc, arch, version)
    return Target(
        name=tag_name(libc, version) if version else f"{arch} Linux with {libc}",
        arch=arch,
        libc=libc,
        version=version,
        policy=policy,
        libraries=policy.libraries,
        interpreter=standard_loader(libc, arch),
        cpu_level=1 if version else None,
    )


def profile_target(profile: "Profile", reference: str) -> Target:
    from buildkit.target.host import host_cpu_level
    from buildkit.target.profile import CPU_LEVELS

    libc, runtime = profile.libc, profile.runtime
    policy = policy_for(libc.kind, profile.arch, version_key(libc.version))
    is_distribution = runtime.baseline == "manylinux"
    cpu = profile.cpu or (host_cpu_level() if profile.native else CPU_LEVELS[0])
    return Target(
        name=profile.name or f"{libc.kind} {libc.version}",
        arch=profile.arch,
        libc=libc.kind,
        version=version_key(libc.version),
        policy=policy,
        libraries=frozenset(runtime.libraries).union(policy.libraries if is_distribution else ()),
        interpreter=profile.interpreter,
        profile=reference,
        ceilings={
            key: version_key(value) for key, value in runtime.by_namespace().items() if value
        },
        cpu_level=CPU_LEVELS.index(cpu) + 1,
        folders=(*libc.rpath, *([libc.libdir] if libc.libdir else [])),
        limits=profile.limits,
        includes_later_libcs=is_distribution,
        gpus=Gpus.of(profile.gpu),
        python=Python.named(profile.python.version or ""),
        named_libraries=frozenset(runtime.libraries),
    )
