"""What the dynamic loader would learn from one ELF file."""

import re
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from buildkit.binary.gpu_code import CudaFacts
from buildkit.binary.numpy_abi import NumpyAbi

LibcKind = Literal["glibc", "musl", "other"]

# How each C library and its loader are named. "other" is Android, the BSDs and Solaris.
_LIBC_NAMES: dict[LibcKind, re.Pattern[str]] = {
    "glibc": re.compile(r"lib[cm]\.so\.6|libpthread\.so\.0|ld-linux.*|ld64\.so\.[12]"),
    "other": re.compile(
        r"libc\.so\.\d[\d.]*|linker(64)?|lib(log|android|m|dl)\.so|libdl\.so\.1|libm\.so\.2"
    ),
    "musl": re.compile(r"libc\.so|(libc\.|ld-)musl-.*"),
}


@dataclass(frozen=True)
class Segment:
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


@dataclass(frozen=True, eq=False)
class ElfFacts:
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
    def libc_evidence(self) -> tuple[LibcKind, str] | None:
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
    def libc(self) -> LibcKind | None:
        return self.libc_evidence[0] if self.libc_evidence else None

    @cached_property
    def needs_by_library(self) -> dict[str, list[VersionNeed]]:
        grouped: dict[str, list[VersionNeed]] = {}
        for need in self.version_needs:
            grouped.setdefault(need.library, []).append(need)
        return grouped

    @cached_property
    def unversioned_imports(self) -> frozenset[str]:
        return self.required_imports.difference(*(need.symbols for need in self.version_needs))

    @cached_property
    def init_functions(self) -> list[str]:
        """Those by which Python makes an extension module."""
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
