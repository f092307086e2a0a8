"""Finding shared libraries by soname, and making a new one pass for an old one."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerDefSection
from elftools.elf.segments import InterpSegment

from buildkit.target.profile import version_key

_LIBRARY_NAME = re.compile(r".+\.so(\.\d+)*")
_VD_HASH_OFFSET = 8


def is_library(path: Path) -> bool:
    """By name alone, so that a damaged library is still tried, and fails."""
    return bool(_LIBRARY_NAME.fullmatch(path.name)) and path.is_file()


def needed_by(binary: Path) -> list[str]:
    """The sonames in DT_NEEDED. For a file that is not ELF, the loader has the last word."""
    with binary.open("rb") as stream:
        try:
            return [
                tag.needed  # type: ignore[attr-defined]
                for segment in ELFFile(stream).iter_segments()
                if isinstance(segment, DynamicSegment)
                for tag in segment.iter_tags("DT_NEEDED")
            ]
        except ELFError:
            return []


def interpreter_of(program: Path) -> str | None:
    with program.open("rb") as stream:
        try:
            segments = ELFFile(stream).iter_segments()
            names = (s.get_interp_name() for s in segments if isinstance(s, InterpSegment))
            return next(names, None)
        except ELFError:
            return None


def with_dependencies(sonames: Iterable[str], folders: Sequence[Path]) -> dict[str, Path]:
    """Those of `sonames` that are in `folders`, and all there that they need in turn."""
    found: dict[str, Path] = {}
    pending = list(sonames)
    while pending:
        soname = pending.pop()
        path = next((folder / soname for folder in folders if (folder / soname).is_file()), None)
        if path and soname not in found and "/" not in soname:
            found[soname] = path
            pending += needed_by(path)
    return found


def without_newer_versions(library: Path, ceilings: Mapping[str, str]) -> bytes:
    """The library, with its symbol versions above `ceilings` (such as GLIBCXX: 3.4.19) hidden.

    The loader matches a version by its hash. Spoiling the hash gives others the usual "version
    not found", while the library's references to itself, which share that hash, still resolve.
    """
    content = bytearray(library.read_bytes())
    with library.open("rb") as stream:
        for section in ELFFile(stream).iter_sections():
            if not isinstance(section, GNUVerDefSection):
                continue
            offset = section["sh_offset"]
            for definition, names in section.iter_versions():
                match = re.fullmatch(r"([A-Z]+)_(\d+(?:\.\d+)*)", next(names).name)
                ceiling = ceilings.get(match[1]) if match else None
                if match and ceiling and version_key(match[2]) > version_key(ceiling):
                    content[offset + _VD_HASH_OFFSET] ^= 1
                offset += definition["vd_next"]
    return bytes(content)
