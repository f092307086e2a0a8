"""The records of one input that was read, such as a wheel or a folder, and of each binary in it."""

import posixpath
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from buildkit.binary.ctypes_calls import PythonFacts
from buildkit.binary.facts import ElfFacts
from buildkit.binary.jar import JavaFacts
from buildkit.binary.wheel import Wheel

Kind = Literal["wheel", "jar", "folder", "file"]

_VERSIONED_PYTHON = re.compile(r"^lib(?:64)?/python[\d.]+t?/site-packages(?=/|$)")


@dataclass(frozen=True, eq=False)
class Binary:
    """A program or shared library in an artifact."""

    path: str
    """Its name in the input. `!/` leads into a nested archive."""
    location: str
    """Where it lies once installed, which is what $ORIGIN depends on."""
    elf: ElfFacts
    kernel_paths: frozenset[str] = frozenset()
    """The paths under /proc and /sys in its strings, if they were asked for."""
    is_executable: bool = True
    """False where it will be unpacked without its run bit."""

    @property
    def name(self) -> str:
        return posixpath.basename(self.location)

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.location) or "."

    def is_named_by(self, text: str) -> bool:
        """Whether a string in source code, such as "lib/libx.so" or "libx", means this file."""
        stem = self.name.partition(".so")[0]
        last = posixpath.basename(text)
        return last == self.name or (last.removesuffix(".so").rstrip(".") == stem and "lib" in stem)


@dataclass(frozen=True)
class Artifact:
    """A wheel, a jar, a folder or a single file, with all that was read from it."""

    path: Path
    kind: Kind
    binaries: tuple[Binary, ...]
    damaged: dict[str, str] = field(default_factory=dict)
    """Why each damaged ELF file cannot be read."""
    links: dict[str, str] = field(default_factory=dict)
    """The final location of each symbolic link."""
    wheel: Wheel | None = None
    python: PythonFacts = field(default_factory=PythonFacts)
    java: JavaFacts = field(default_factory=JavaFacts)
    foreign_libraries: tuple[str, ...] = ()
    """The libraries for macOS or Windows."""
    lfs_pointers: tuple[str, ...] = ()
    """The files that hold only Git LFS's note of where their content is."""
    has_object_code: bool = False
    """It holds static libraries, or ELF files that are data."""
    python_sources: frozenset[str] = frozenset()
    on_library_path: frozenset[str] = frozenset()
    """The libraries that LD_LIBRARY_PATH will offer to every binary, if the caller knows any."""

    def at(self, location: str) -> Binary | None:
        """Return the binary that opening this location would give."""
        if self.wheel:
            location = _VERSIONED_PYTHON.sub("lib/python/site-packages", location)
        if self.links:  # any folder on the way may be a link too
            parts, location = location.split("/"), "."
            for part in parts:
                step = part if location == "." else f"{location}/{part}"
                location = self.links.get(step, step)
        return self._by_location.get(location)

    def named(self, name: str) -> list[Binary]:
        """Return the libraries with this file name or soname, wherever they lie."""
        return self._by_name.get(name, [])

    @cached_property
    def _by_location(self) -> dict[str, Binary]:
        return {binary.location: binary for binary in self.binaries}

    @cached_property
    def _by_name(self) -> dict[str, list[Binary]]:
        index: dict[str, list[Binary]] = {}
        for binary in self.binaries:
            if binary.elf.kind == "library":
                for name in {binary.name, binary.elf.soname or binary.name}:
                    index.setdefault(name, []).append(binary)
        return index
