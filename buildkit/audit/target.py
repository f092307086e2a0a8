"""Describe the system that an audit checks against, from a platform tag or from a profile.

That includes its GPUs, and the NVIDIA driver that a binary asks of it.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from buildkit.audit.findings import library_table
from buildkit.audit.pythons import Python
from buildkit.binary.artifact import Binary
from buildkit.binary.facts import ZSTD_SINCE, ElfFacts
from buildkit.binary.loader import MUSL_OWN_NAME
from buildkit.core.versions import Numbers, dotted, version_key
from buildkit.cuda.releases import (
    GPU_DRIVER,
    Driver,
    driver_for_ptx,
    driver_for_runtime,
    runtime_release,
)
from buildkit.target.platforms import (
    LibcKind,
    TagPolicy,
    parse_tag,
    standard_loader,
    tag_name,
    tag_policy,
)

if TYPE_CHECKING:
    from buildkit.target.profile import Gpu, Limits, Profile

LIBPYTHON = re.compile(r"lib(python|pypy)[\d.]*[a-z]*(-c)?\.so[\d.]*")
COMPILER_RUNTIME = re.compile(r"lib(g?omp|atomic|quadmath|itm|stdc\+\+|gcc_s)\.so[\d.]*")

GLIBC_OWN_NAME = re.compile(
    r"lib[cm]\.so\.6|lib(dl|resolv)\.so\.2|lib(anl|mvec|nsl|rt|util)\.so\.1|libpthread\.so\.0"
    r"|ld-linux[\w-]*\.so\.\d|ld(64)?\.so\.[12]"
)
_MVEC_SINCE = (2, 22)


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
class Target:
    """What a system is known to have: its processor, libc, libraries, GPUs and Python."""

    name: str
    arch: str
    libc: LibcKind
    version: Numbers
    """The libc's version. If it is empty, any version will do."""
    policy: TagPolicy
    libraries: frozenset[str]
    """The sonames of its shared libraries, beyond libc's own."""
    interpreter: str | None
    profile: str | None = None
    """What to pass to --profile in a fix."""
    ceilings: Mapping[str, Numbers] = field(default_factory=dict)
    """The newest symbol versions, where they differ from the policy's."""
    cpu_level: int | None = None
    """The x86-64 level. With none, any will do."""
    cpu_is_assumed: bool = False
    """Whether `cpu_level` is only the default for a profile without `cpu`."""
    folders: tuple[str, ...] = ()
    """Absolute folders that belong in an rpath."""
    limits: "Limits | None" = None
    includes_later_libcs: bool = True
    """Whether it stands for every later release of its libc too, as a manylinux tag does."""
    is_fully_known: bool = True
    """False for a plain linux tag, which does not say what else the machine has."""
    is_surveyed: bool = False
    """True for a real machine, on which doctor has looked for each needed library."""
    gpus: Gpus = field(default_factory=Gpus)
    python: Python | None = None
    named_libraries: frozenset[str] = frozenset()
    """Those of `libraries` that the profile itself lists."""

    def fits(self, binary: Binary) -> bool:
        """Whether a binary is built for this processor and libc."""
        return binary.elf.machine == self.arch and binary.elf.libc in (None, self.libc)

    def has_library(self, name: str) -> bool:
        """Whether the system is sure to have a library of this soname."""
        if name in self.libraries or (self.gpus.present and GPU_DRIVER.fullmatch(name)):
            return True
        if self.libc == "musl":
            return bool(MUSL_OWN_NAME.fullmatch(name))
        if name.startswith("libmvec.") and self.is_older_than(_MVEC_SINCE):
            return False
        return bool(GLIBC_OWN_NAME.fullmatch(name))

    def libraries_bringing(self, name: str) -> frozenset[str]:
        """Return those of its libraries that are never installed without the one of this soname."""
        return self.libraries.intersection(library_table("brought_by").get(name, ()))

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


def target_library(soname: str) -> str | None:
    """Return what a library belongs to, if it must be the target's own and cannot be bundled."""
    known = library_table("of_the_target").items()
    return next((whole for pattern, whole in known if fnmatchcase(soname, pattern)), None)


def standard_target(libc: LibcKind, arch: str, version: Numbers = ()) -> Target:
    """Return what a manylinux or musllinux tag promises. No version means the newest."""
    policy = tag_policy(libc, arch, version)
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
    """Return what a profile promises. `reference` is how the user named the profile."""
    from buildkit.target.policy import target_policy
    from buildkit.target.profile import CPU_LEVELS

    libc, runtime = profile.libc, profile.runtime
    policy = tag_policy(libc.kind, profile.arch, version_key(libc.version))
    promised = target_policy(profile)
    return Target(
        name=profile.name or f"{libc.kind} {libc.version}",
        arch=profile.arch,
        libc=libc.kind,
        version=version_key(libc.version),
        policy=policy,
        libraries=promised.libraries,
        interpreter=profile.interpreter,
        profile=reference,
        ceilings={
            key: version_key(value) for key, value in runtime.by_namespace().items() if value
        },
        cpu_level=CPU_LEVELS.index(promised.cpu) + 1 if promised.cpu else None,
        cpu_is_assumed=promised.cpu_is_assumed,
        folders=(*libc.rpath, *([libc.libdir] if libc.libdir else [])),
        limits=profile.limits,
        includes_later_libcs=runtime.baseline == "manylinux",
        gpus=Gpus.of(profile.gpu),
        python=Python.named(profile.python.version or ""),
        named_libraries=frozenset(runtime.libraries),
    )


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
