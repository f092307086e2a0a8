"""Where two wheels differ: which members, and in an ELF file, which sections."""

import io
import zipfile
from hashlib import sha256
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from buildkit.core.errors import CheckFailedError


def check_identical(first: Path, second: Path) -> None:
    if listed := "\n".join(f"    {each}" for each in _differences(first, second)):
        raise CheckFailedError(
            f"The build is not reproducible. Two builds differ in:\n{listed}",
            f"Look there for times, paths and random values. The wheels are {first} and {second}",
        )


def _differences(first: Path, second: Path) -> list[str]:
    if first.name != second.name:
        return [f"the names: {first.name} and {second.name}"]
    with zipfile.ZipFile(first) as one, zipfile.ZipFile(second) as other:
        names, other_names = set(one.namelist()), set(other.namelist())
        found = [f"{name}: in only one of them" for name in sorted(names ^ other_names)]
        for name in sorted(names & other_names):
            ours, theirs = one.read(name), other.read(name)
            if one.getinfo(name).external_attr != other.getinfo(name).external_attr:
                found.append(f"{name}: its permissions")
            # RECORD only repeats the others.
            if ours != theirs and not name.endswith(".dist-info/RECORD"):
                found.append(f"{name}: {_where(ours, theirs)}")
    return found or (["the archive itself"] if first.read_bytes() != second.read_bytes() else [])


def _where(first: bytes, second: bytes) -> str:
    try:
        changed = {name for name, _ in _sections(first) ^ _sections(second)}
    except ELFError:
        return "its contents"
    return f"sections {', '.join(sorted(changed))}" if changed else "its ELF headers"


def _sections(content: bytes) -> set[tuple[str, bytes]]:
    sections = ELFFile(io.BytesIO(content)).iter_sections()
    return {(section.name, sha256(section.data()).digest()) for section in sections}
