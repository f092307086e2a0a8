"""The records of one ELF file: its linking, its processor, its GPU code and its NumPy ABI."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

Binding = Literal["C API", "Cython", "pybind11", "rust-numpy"]

Release = tuple[int, int]

ZSTD_SINCE = (12, 4)
"""Older toolkits cannot compress with Zstandard, and older drivers cannot unpack it."""

# (e_machine, bits, little-endian) -> the name in wheel tags
_NAMES = {
    (3, 32, True): "i686",
    (8, 64, True): "mips64el",
    (20, 32, False): "ppc",
    (21, 64, False): "ppc64",
    (21, 64, True): "ppc64le",
    (22, 64, False): "s390x",
    (40, 32, True): "armv7l",
    (62, 32, True): "x32",
    (62, 64, True): "x86_64",
    (183, 64, True): "aarch64",
    (243, 64, True): "riscv64",
    (258, 64, True): "loongarch64",
}
_ARM_SOFT_FLOAT = 0x200

ACCELERATORS = {164: "hexagon", 190: "cuda", 205: "intel-gpu", 224: "amdgpu", 247: "bpf"}

# The relocations that ask for an offset from the thread pointer: TPOFF or TPREL.
STATIC_TLS_RELOCATIONS = {
    3: {14, 37},
    21: {73},
    22: {56},
    40: {19},
    62: {18, 23},
    183: {1030},
    243: {11},
    258: {11},
}

LinkedLibc = Literal["glibc", "musl", "other"]

# How each C library and its loader are named. "other" is Android, the BSDs and Solaris.
_LIBC_NAMES: dict[LinkedLibc, re.Pattern[str]] = {
    "glibc": re.compile(r"lib[cm]\.so\.6|libpthread\.so\.0|ld-linux.*|ld64\.so\.[12]"),
    "other": re.compile(
        r"libc\.so\.\d[\d.]*|linker(64)?|lib(log|android|m|dl)\.so|libdl\.so\.1|libm\.so\.2"
    ),
    "musl": re.compile(r"libc\.so|(libc\.|ld-)musl-.*"),
}


@dataclass(frozen=True, eq=False)
class ElfFacts:
    """What the dynamic loader would learn from one ELF file."""

    machine: str
    """As in wheel tags: x86_64, aarch64, ppc64le."""
    kind: Literal["program", "library", "data"]
    """Object files, core dumps, debug files, firmware and GPU code are data: nothing loads them."""
    for_linux: bool = True
    position_independent: bool = True
    refuses_dlopen: bool = False
    """It is marked as a program, or was linked with -z nodlopen."""
    headers_moved: bool = False
    """The program headers do not directly follow the file header."""
    interpreter: str | None = None
    soname: str | None = None
    needed: tuple[str, ...] = ()
    rpath: tuple[str, ...] = ()
    runpath: tuple[str, ...] = ()
    has_runpath: bool = False
    """Even an empty DT_RUNPATH switches DT_RPATH off."""
    imports: frozenset[str] = frozenset()
    required_imports: frozenset[str] = frozenset()
    """The imports that are not weak, and that a relocation uses."""
    exports: frozenset[str] = frozenset()
    version_needs: tuple[VersionNeed, ...] = ()
    versions_defined: tuple[str, ...] = ()
    segments: tuple[Segment, ...] = ()
    """The loadable ones."""
    stack: Literal["plain", "executable", "unstated"] = "plain"
    tls_size: int = 0
    uses_static_tls: bool = False
    """It reaches its own thread-local variables by the initial-exec model."""
    static_tls_imports: frozenset[str] = frozenset()
    text_relocations: bool = False
    packed_relocations: bool = False
    relocations_apart: bool = False
    """The PLT's relocations do not directly follow the others, as glibc before 2.23 assumes.

    It does so only when it binds symbols at once, so this is false for a program that binds lazily.
    """
    marks_plt: bool = False
    """It was linked with -z mark-plt."""
    tables_beyond_segments: bool = False
    """Some of the loader's tables lie past a segment's end, though still in its last page."""
    flushes_subnormals: bool = False
    """Its constructor makes the processor take tiny numbers for zero, as after -ffast-math."""
    isa_level: int | None = None
    """2 to 4 for x86-64-v2 to v4. Unknown otherwise: libc's start files mark all code level 1."""
    cuda: CudaFacts | None = None
    """None without GPU code, and where only the loader's tables were read."""
    numpy: NumpyAbi | None = None
    """None if it does not use NumPy's ABI, and where only the loader's tables were read."""

    @cached_property
    def libc_evidence(self) -> tuple[LinkedLibc, str] | None:
        """The C library that this was linked for, and the name that shows it."""
        if not self.for_linux:
            return "other", "another operating system's ABI"
        names = [*self.needed, self.interpreter or ""]
        for kind, pattern in _LIBC_NAMES.items():
            for name in names:
                if pattern.fullmatch(name.rpartition("/")[2]):
                    return kind, name
        return None

    @property
    def libc(self) -> LinkedLibc | None:
        return self.libc_evidence[0] if self.libc_evidence else None

    @cached_property
    def needs_by_library(self) -> dict[str, list[VersionNeed]]:
        grouped: dict[str, list[VersionNeed]] = {}
        for need in self.version_needs:
            grouped.setdefault(need.library, []).append(need)
        return grouped

    @cached_property
    def unversioned_imports(self) -> frozenset[str]:
        """The required imports that ask for no symbol version."""
        return self.required_imports.difference(*(need.symbols for need in self.version_needs))

    @cached_property
    def init_functions(self) -> list[str]:
        """The exported functions by which Python creates an extension module."""
        return sorted(name for name in self.exports if name.startswith(("PyInit", "PyModExport")))

    @property
    def is_extension_module(self) -> bool:
        return bool(self.init_functions)

    @property
    def is_static(self) -> bool:
        return self.kind == "program" and self.interpreter is None

    def exports_starting_with(self, prefix: str) -> list[str]:
        names = self._sorted_exports
        return names[bisect_left(names, prefix) : bisect_left(names, prefix + chr(0x10FFFF))]

    @cached_property
    def _sorted_exports(self) -> list[str]:
        return sorted(self.exports)


@dataclass(frozen=True)
class Segment:
    """One program header."""

    type: int
    flags: int
    offset: int
    address: int
    file_size: int
    memory_size: int
    align: int


@dataclass(frozen=True)
class VersionNeed:
    """One symbol version, such as GLIBC_2.34, asked of one library."""

    library: str
    version: str
    symbols: tuple[str, ...]
    weak: bool = False


@dataclass(frozen=True)
class NumpyAbi:
    """How one binary uses NumPy's C interface."""

    binding: Binding
    major: Literal[1, 2]
    """The NumPy that it was built for. A build for NumPy 2 also runs on NumPy 1."""
    oldest: str | None = None
    """The oldest NumPy that it accepts, which only recent headers record as text."""


@dataclass(frozen=True, order=True)
class DeviceCode:
    """One cubin, or one piece of PTX."""

    kind: Literal["sass", "ptx"]
    architecture: int
    """86 for sm_86."""
    variant: str = ""
    """`a` for features of this one chip, `f` for those of its family."""
    toolkit: Release = (0, 0)
    """The oldest CUDA release that can have written it."""
    is_zstd: bool = False

    @property
    def name(self) -> str:
        return f"sm_{self.architecture}{self.variant}"


@dataclass(frozen=True)
class CudaFacts:
    """The CUDA code in one binary."""

    sass: tuple[str, ...]
    """The architectures of its machine code, oldest first, such as sm_86 and sm_90a."""
    ptx: tuple[str, ...]
    toolkit: str | None = None
    """The oldest CUDA release that can have built it. Most binaries show the very one."""
    unreadable: str | None = None
    """Why the lists may be incomplete."""
    fatbins: Mapping[frozenset[DeviceCode], int] = field(
        default_factory=dict, repr=False, hash=False
    )
    """How many fatbins hold each choice of code. The driver takes one from each fatbin."""
    relocatable_ptx: frozenset[DeviceCode] = field(default=frozenset(), repr=False)
    """What the driver compiles and links anew when the linked machine code does not fit."""

    def __str__(self) -> str:
        kinds = (("machine code", self.sass), ("PTX", self.ptx))
        return " and ".join(f"{kind} for {' '.join(names)}" for kind, names in kinds if names)

    @property
    def code(self) -> frozenset[DeviceCode]:
        """All that the driver has to choose from."""
        return self.relocatable_ptx.union(*self.fatbins)


def machine_name(number: int, bits: int, little_endian: bool, flags: int) -> str:
    """Return the processor that an ELF header describes, as wheel tags name it."""
    name = _NAMES.get((number, bits, little_endian)) or ACCELERATORS.get(number)
    if name == "armv7l" and flags & _ARM_SOFT_FLOAT:
        return "armel"
    return name or f"machine-{number}-{bits}{'le' if little_endian else 'be'}"
