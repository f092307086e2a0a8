"""The dynamic symbols, decoded a table at a time, and the versions that are needed and defined."""

import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from buildkit.binary.elf_layout import DamagedElfError, Dynamic, Image, Tag
from buildkit.binary.facts import STATIC_TLS_RELOCATIONS, VersionNeed

_STB_LOCAL, _STB_WEAK = 0, 2
_MAX_VERSIONS = 0x7FFF  # a symbol refers to its version in 15 bits
_EM_S390 = 22
_MAX_CHAIN_BYTES = 1 << 18
_MAX_VERSION_BYTES = 1 << 20
_FLAG_BASE, _FLAG_WEAK = 1, 2


@dataclass
class Symbols:
    imports: set[str] = field(default_factory=set)
    required_imports: set[str] = field(default_factory=set)
    exports: set[str] = field(default_factory=set)
    by_version: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))
    uses_static_tls: bool = False
    static_tls_imports: set[str] = field(default_factory=set)


def read_symbols(image: Image, dynamic: Dynamic) -> Symbols:
    found = Symbols()
    if Tag.SYMTAB not in dynamic:
        return found
    relocated, static_tls = _relocated_symbols(image, dynamic)
    # A GNU hash table with no exports says nothing of the imports, but the relocations do.
    count = max(_hashed_count(image, dynamic), max(relocated, default=0) + 1)
    entry = image.layout("IBxH16x" if image.bits == 64 else "I8xBxH")
    table = image.read_mapped(dynamic[Tag.SYMTAB], count * entry.size, "the symbol table")
    versions = image.numbers(
        "H",
        image.read_mapped(dynamic[Tag.VERSYM], count * 2, "the symbol version table")
        if Tag.VERSYM in dynamic
        else bytes(count * 2),
    )
    for index, (name_offset, info, section) in enumerate(entry.iter_unpack(table)):
        binding = info >> 4
        if binding == _STB_LOCAL or not name_offset:
            found.uses_static_tls |= index in static_tls
            continue
        name = dynamic.name_at(name_offset)
        found.by_version[versions[index] & _MAX_VERSIONS].append(name)
        if section:
            found.exports.add(name)
            found.uses_static_tls |= index in static_tls
            continue
        found.imports.add(name)
        if binding != _STB_WEAK and index in relocated:
            found.required_imports.add(name)
        if index in static_tls:
            found.static_tls_imports.add(name)
    return found


def _hashed_count(image: Image, dynamic: Dynamic) -> int:
    """ELF does not record the number of symbols; the hash tables imply it."""
    what = "the symbol hash table"
    if Tag.GNU_HASH in dynamic:
        start = dynamic[Tag.GNU_HASH]
        bucket_count, first, bloom_words, _ = image.numbers("I", image.read_mapped(start, 16, what))
        buckets = start + 16 + bloom_words * image.bits // 8
        last = max(
            image.numbers("I", image.read_mapped(buckets, 4 * bucket_count, what)), default=0
        )
        if last == 0 or last < first:
            return first
        chain = buckets + 4 * (bucket_count + last - first)
        for step, link in enumerate(
            image.numbers("I", image.read_up_to(chain, _MAX_CHAIN_BYTES, what))
        ):
            if link & 1:
                return last + step + 1
        raise DamagedElfError(f"{what} has a chain with no end")
    if Tag.HASH in dynamic:
        code, size = ("Q", 8) if (image.machine, image.bits) == (_EM_S390, 64) else ("I", 4)
        return image.numbers(code, image.read_mapped(dynamic[Tag.HASH], 2 * size, what))[1]
    return 0


def _relocated_symbols(image: Image, dynamic: Dynamic) -> tuple[set[int], set[int]]:
    """The indices of the symbols that any relocation uses, and that static TLS ones use."""
    tls_types = STATIC_TLS_RELOCATIONS.get(image.machine)
    if tls_types is None:  # an unknown processor may lay its relocations out differently
        return set(), set()
    shift = 32 if image.bits == 64 else 8
    infos = set(_relocation_infos(image, dynamic))
    return (
        {info >> shift for info in infos},
        {info >> shift for info in infos if info & ((1 << shift) - 1) in tls_types},
    )


def _relocation_infos(image: Image, dynamic: Dynamic) -> Iterator[int]:
    plt_words = 3 if dynamic[Tag.PLTREL] == Tag.RELA else 2
    for start, size, words, relative in (
        (Tag.RELA, Tag.RELASZ, 3, dynamic[Tag.RELACOUNT]),
        (Tag.REL, Tag.RELSZ, 2, dynamic[Tag.RELCOUNT]),
        (Tag.JMPREL, Tag.PLTRELSZ, plt_words, 0),
    ):
        # The leading relative relocations are most of the table, and name no symbol.
        skipped = min(relative * words * image.bits // 8, dynamic[size])
        raw = image.read_mapped(
            dynamic[start] + skipped, dynamic[size] - skipped, "a relocation table"
        )
        yield from image.numbers(image.word, raw)[1::words]


def read_version_needs(
    image: Image, dynamic: Dynamic, symbols: Mapping[int, Sequence[str]]
) -> tuple[VersionNeed, ...]:
    if Tag.VERNEED not in dynamic:
        return ()
    table = image.read_up_to(dynamic[Tag.VERNEED], _MAX_VERSION_BYTES, "the version needs")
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
    table = image.read_up_to(dynamic[Tag.VERDEF], _MAX_VERSION_BYTES, "the version definitions")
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
