"""The symbol versions that a file needs and defines."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from buildkit.binary.dynamic import Dynamic, Tag
from buildkit.binary.facts import VersionNeed
from buildkit.binary.image import DamagedElfError, Image

_MAX_TABLE_BYTES = 1 << 20
_MAX_VERSIONS = 0x7FFF  # a symbol refers to its version in 15 bits
_FLAG_BASE, _FLAG_WEAK = 1, 2


def read_version_needs(
    image: Image, dynamic: Dynamic, symbols: Mapping[int, Sequence[str]]
) -> tuple[VersionNeed, ...]:
    if Tag.VERNEED not in dynamic:
        return ()
    table = image.read_up_to(dynamic[Tag.VERNEED], _MAX_TABLE_BYTES, "the version needs")
    unclaimed = dict(symbols)
    needs = (
        VersionNeed(
            library=dynamic.name_at(library),
            version=dynamic.name_at(name),
            symbols=tuple(sorted(unclaimed.pop(index & _MAX_VERSIONS, ()))),
            weak=bool(flags & _FLAG_WEAK),
        )
        for start, (library, first, _) in _linked(table, 0, image.layout("4xIII"))
        for _, (flags, index, name, _) in _linked(table, start + first, image.layout("4xHHII"))
    )
    found = tuple(islice(needs, _MAX_VERSIONS))
    if next(needs, None):
        raise DamagedElfError("it needs more symbol versions than ELF can number")
    return found


def read_versions_defined(image: Image, dynamic: Dynamic) -> tuple[str, ...]:
    if Tag.VERDEF not in dynamic:
        return ()
    table = image.read_up_to(dynamic[Tag.VERDEF], _MAX_TABLE_BYTES, "the version definitions")
    return tuple(
        dynamic.name_at(_entry(table, start + first, image.layout("II"))[0])
        for start, (flags, first, _) in _linked(table, 0, image.layout("2xH8xII"))
        if not flags & _FLAG_BASE
    )


def _linked(
    table: bytes, start: int, entry: struct.Struct
) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Walk a list in which each entry ends with the distance to the next."""
    while True:
        fields = _entry(table, start, entry)
        yield start, fields
        if not fields[-1]:
            return
        start += fields[-1]


def _entry(table: bytes, start: int, entry: struct.Struct) -> tuple[int, ...]:
    if start + entry.size > len(table):
        raise DamagedElfError("a symbol version table runs past the end of its segment")
    return entry.unpack_from(table, start)
