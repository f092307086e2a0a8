"""Finding shared libraries by soname, and making a new one pass for an old one."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from buildkit.binary.elf import facts_of
from buildkit.binary.scanning import LIBRARY_NAME
from buildkit.targets.versions import version_key


def is_library(path: Path) -> bool:
    """By name alone, so that a damaged library is still tried, and fails."""
    return bool(LIBRARY_NAME.search(path.name)) and path.is_file()


def with_dependencies(sonames: Iterable[str], folders: Sequence[Path]) -> dict[str, Path]:
    """Those of `sonames` that are in `folders`, and all there that they need in turn."""
    found: dict[str, Path] = {}
    pending = list(sonames)
    while pending:
        soname = pending.pop()
        path = next((folder / soname for folder in folders if (folder / soname).is_file()), None)
        if path and soname not in found and "/" not in soname:
            found[soname] = path
            pending += facts_of(path).needed
    return found


def without_newer_versions(library: Path, ceilings: Mapping[str, str]) -> bytes:
    """The library, with its symbol versions above `ceilings` (such as GLIBCXX: 3.4.19) hidden.

    Writing a version's name in lower case gives others the usual "version not found", and hides
    it from whoever reads the file, while the library's references to itself still resolve.
    """
    content = library.read_bytes()
    for name in facts_of(library).versions_defined:
        match = re.fullmatch(r"([A-Z]+)_(\d+(?:\.\d+)*)", name)
        ceiling = ceilings.get(match[1]) if match else None
        if match and ceiling and version_key(match[2]) > version_key(ceiling):
            content = content.replace(f"{name}\0".encode(), f"{name.lower()}\0".encode())
    return content
