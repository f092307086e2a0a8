"""The profile's model: the one description of a target, from which everything else derives."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator

from buildkit.core.errors import InputError
from buildkit.core.toml import AnyCase, Line, LocalPath, Table
from buildkit.cuda.gpus import parse_compute
from buildkit.target.platforms import LibcKind, standard_loader

PROFILE_FORMAT = 1

Arch = Literal["x86_64", "aarch64"]
CpuLevel = Literal["x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4"]
CompilerFamily = Literal["gcc", "clang"]
LibOsName = Literal["occlum", "gramine"]
Facility = Literal[
    "cpu-clocks", "folder-rename", "fork-advice", "host-name", "shared-tmp", "unusual-sockets"
]
CPU_LEVELS: tuple[CpuLevel, ...] = get_args(CpuLevel)


def _dotted_numbers(value: Any) -> Any:
    if isinstance(value, float):
        raise ValueError("put the version in quotes, since TOML reads 3.10 as 3.1")
    if not re.fullmatch(r"\d+(\.\d+)*", str(value), re.ASCII):
        raise ValueError('expected a version such as "2.17"')
    return str(value)


def _has_minor(version: str) -> str:
    if "." not in version:
        raise ValueError('expected a major and a minor version, such as "2.17" or "3.11"')
    return version


def _absolute_path(path: str) -> str:
    if not path.startswith("/") or ".." in path.split("/") or ":" in path:
        raise ValueError("expected one absolute path on the target, without '..' or ':'")
    return path.rstrip("/") or "/"


def _relative_pattern(pattern: str) -> str:
    if {"", ".", ".."} & {*pattern.split("/")} or "**" in pattern:
        raise ValueError('expected a relative path such as "devices/system/cpu/cpu*/online"')
    return pattern


def _capabilities(value: Any) -> Any:
    """Turn GPU names and numbers into compute capabilities."""
    texts = [str(each) for each in value] if isinstance(value, list | tuple) else [str(value)]
    try:
        return tuple(map(str, parse_compute(texts))) if texts else ()
    except InputError as error:
        if all(re.fullmatch(r"\d+(\.\d+)+", each, re.ASCII) for each in texts):
            return tuple(texts)  # format 1 admits any version, so it is named where it is used
        raise ValueError(f"{error.cause} {error.cure}".rstrip(".")) from None


def _version_or_path(value: Any) -> Any:
    return value if "/" in str(value) else _dotted_numbers(value)


Version = Annotated[str, BeforeValidator(_dotted_numbers)]
MinorVersion = Annotated[Version, AfterValidator(_has_minor)]
VersionOrPath = Annotated[Line, BeforeValidator(_version_or_path)]
TargetPath = Annotated[Line, AfterValidator(_absolute_path)]
InnerPattern = Annotated[Line, AfterValidator(_relative_pattern)]


class Libc(Table):
    """The [libc] table: the target's C library, and where to find a copy of it."""

    kind: Annotated[LibcKind, AnyCase] = "glibc"
    version: MinorVersion = ""
    from_python: tuple[tuple[MinorVersion, MinorVersion], ...] = ()
    """Pairs of a Python, and the newer libc that the target has with that Python and later ones."""
    build_version: MinorVersion | None = None
    """An older glibc to compile against, so that the result also runs on the build machine."""
    sysroot: LocalPath | None = None
    """A sysroot or a bare glibc prefix to build and test on. It must exist."""
    sdk: LocalPath | None = None
    """Like `sysroot`, but used only where it is installed and has this version."""
    toolchain: tuple[Line, ...] = ()
    """C compilers for musl. The first that is installed supplies the libc."""
    interpreter: TargetPath | None = None
    libdir: TargetPath | None = None
    """The folder where the target's loader finds libc."""
    rpath: tuple[TargetPath, ...] = ()
    """Absolute folders that every binary searches, after its own $ORIGIN entries."""


class Compiler(Table):
    """The [compiler] table: the compilers to fetch, or the paths of installed ones."""

    family: Annotated[CompilerFamily, AnyCase] | None = None
    version: Version | None = None
    cc: Line | None = None
    cxx: Line | None = None
    rust: VersionOrPath | None = None
    """A version to fetch, or the path of an installed rustc."""
    fortran: VersionOrPath | None = None
    """A version of gfortran to fetch, or the path of an installed one."""


class Python(Table):
    """The [python] table: the target's Python."""

    version: MinorVersion | None = None
    """Such as 3.11, or 3.11.2 if every machine has that patch release."""


class Flags(Table):
    """The [flags] table: more flags for the compilers and the linker."""

    c: tuple[Line, ...] = ()
    cxx: tuple[Line, ...] = ()
    link: tuple[Line, ...] = ()


class Runtime(Table):
    """The [runtime] table: the target's shared libraries. Unset versions follow manylinux."""

    baseline: Annotated[Literal["manylinux", "libc"], AnyCase] = "manylinux"
    """Every library that manylinux allows, or only libc's own."""
    libraries: tuple[Line, ...] = ()
    """Sonames beyond the baseline."""
    glibcxx: Version | None = None
    cxxabi: Version | None = None
    gcc: Version | None = None

    def by_namespace(self) -> dict[str, str | None]:
        """Return the newest symbol version that the profile states for each namespace."""
        return {"GLIBCXX": self.glibcxx, "CXXABI": self.cxxabi, "GCC": self.gcc}


class Gpu(Table):
    """The [gpu] table: the target's GPUs and driver, and the CUDA toolkit to build with."""

    compute: Annotated[tuple[str, ...], BeforeValidator(_capabilities)] = ()
    """The compute capability of each kind of GPU, such as "8.6" or "8.6+PTX"."""
    driver: Version | None = None
    cuda: VersionOrPath | None = None
    """The toolkit to build with: a version to fetch, or the path of an installed one."""


class Limits(Table):
    """The [limits] table: where the platform offers less than Linux. An unset list is no limit."""

    syscalls: tuple[Annotated[Line, AnyCase], ...] | None = None
    """The system calls that exist. The others fail with ENOSYS."""
    last_syscall: int | None = None
    """Numbers above this fail with EINVAL instead."""
    proc: tuple[Line, ...] | None = None
    """The entries of /proc, such as `meminfo` and `self/maps`."""
    dev: tuple[Line, ...] | None = None
    sysfs: bool = True
    pie_only: bool = False
    """Programs must be position-independent and have an interpreter."""
    sys: tuple[InnerPattern, ...] | None = None
    """The files of /sys, as patterns."""
    status: tuple[Line, ...] | None = None
    """The fields of /proc/self/status."""
    without: tuple[Annotated[Facility, AnyCase], ...] = ()
    """What is missing though its system calls exist."""

    def lacks(self, feature: str) -> bool:
        """Return whether a facility, a system call, or a path in /proc, /dev or /sys is missing."""
        if feature in get_args(Facility):
            return feature in self.without
        if not feature.startswith("/"):
            return self.syscalls is not None and feature not in self.syscalls
        top, _, rest = feature[1:].partition("/")
        if top == "sys" and not self.sysfs:
            return True
        entries = {"proc": self.proc, "dev": self.dev, "sys": self.sys}.get(top)
        if entries is None or not rest:
            return False
        parts = rest.rstrip("/").split("/")
        return not any(all(map(fnmatchcase, parts, entry.split("/"))) for entry in entries)


class Profile(Table):
    """A description of the target machine, as a profile's TOML file gives it."""

    format: Literal[1] = 1
    name: Line = ""
    description: Line = ""
    extends: Line | None = None
    native: bool = False
    """Take the architecture and libc from the machine that buildkit runs on."""
    arch: Annotated[Arch, AnyCase] = "x86_64"
    cpu: Annotated[CpuLevel, AnyCase] | None = None
    libos: Annotated[LibOsName, AnyCase] | None = None
    """What `bundle` writes an image for. It has no bearing on a wheel."""
    libc: Libc = Libc()
    compiler: Compiler = Compiler()
    python: Python = Python()
    flags: Flags = Flags()
    runtime: Runtime = Runtime()
    gpu: Gpu = Gpu()
    limits: Limits = Limits()

    @property
    def standard_interpreter(self) -> str:
        """The path of the dynamic loader on an ordinary system with this libc."""
        return str(standard_loader(self.libc.kind, self.arch))

    @property
    def is_cross(self) -> bool:
        """Whether its programs do not run as they are on the machine that builds them."""
        return (self.libc.kind, self.arch) != ("glibc", "x86_64")

    @property
    def has_flags(self) -> bool:
        """Whether the profile adds any flag for the compilers or the linker."""
        return self.flags != Flags()

    @property
    def interpreter(self) -> str:
        """The path of the dynamic loader on the target."""
        return self.libc.interpreter or self.standard_interpreter


ProfileRef = Profile | str | Path
"""A profile, a built-in profile's name, or a profile's file."""
