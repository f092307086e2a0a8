"""Read an ELF file's dynamic symbols and their versions, and demangle C++ names."""

import ctypes
import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from buildkit.binary.elf_layout import DT, DamagedElfError, Dynamic, ElfFile
from buildkit.binary.facts import STATIC_TLS_RELOCATIONS, VersionNeed

_STB_LOCAL, _STB_WEAK = 0, 2
_MAX_VERSIONS = 0x7FFF  # a symbol refers to its version in 15 bits
_UNVERSIONED = 1
_EM_S390 = 22
_MAX_CHAIN_BYTES = 1 << 18
_MAX_VERSION_BYTES = 1 << 20
_FLAG_BASE, _FLAG_WEAK = 1, 2

_MANGLED = re.compile(r"\b_Z\w{1,1000}\b", re.ASCII)
# What has digits without being a name: substitutions, parameters, constructors, literals, thunks.
_TOKEN = re.compile(r"S[\dA-Z]*_|T\d*_|DF\d+|[CD]\d|L[a-z]n?\d+E|T[hv][n\d_]+|(\d{1,4})", re.ASCII)


@dataclass
class Symbols:
    """The names in a dynamic symbol table. `ElfFacts` explains the fields."""

    imports: set[str] = field(default_factory=set)
    required_imports: set[str] = field(default_factory=set)
    exports: set[str] = field(default_factory=set)
    by_version: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))
    uses_static_tls: bool = False
    static_tls_imports: set[str] = field(default_factory=set)


def read_symbols(elf: ElfFile, dynamic: Dynamic) -> Symbols:
    """Read the dynamic symbol table. It is decoded all at once, for speed."""
    found = Symbols()
    if DT.SYMTAB not in dynamic:
        return found
    relocated, static_tls = _relocated_symbols(elf, dynamic)
    count = symbol_count(elf, dynamic, relocated)
    entry = elf.layout("IBxH16x" if elf.bits == 64 else "I8xBxH")
    table = elf.read_mapped(dynamic[DT.SYMTAB], count * entry.size, "the symbol table")
    versions = elf.numbers(
        "H",
        elf.read_mapped(dynamic[DT.VERSYM], count * 2, "the symbol version table")
        if DT.VERSYM in dynamic
        else bytes(count * 2),
    )
    imports = set()
    for index, (name_offset, info, section) in enumerate(entry.iter_unpack(table)):
        if info >> 4 == _STB_LOCAL or not name_offset:
            continue
        name = dynamic.name_at(name_offset)
        if (version := versions[index] & _MAX_VERSIONS) > _UNVERSIONED:
            found.by_version[version].append(name)
        if section:
            found.exports.add(name)
            continue
        imports.add(index)
        found.imports.add(name)
        if info >> 4 != _STB_WEAK and index in relocated:
            found.required_imports.add(name)
        if index in static_tls:
            found.static_tls_imports.add(name)
    found.uses_static_tls = bool(static_tls - imports)
    return found


def symbol_count(elf: ElfFile, dynamic: Dynamic, relocated: set[int] | None = None) -> int:
    """Return the number of dynamic symbols. Pass the `relocated` ones if they are known."""
    if relocated is None:
        relocated, _ = _relocated_symbols(elf, dynamic)
    # A GNU hash table with no exports says nothing of the imports, but the relocations do.
    return max(_hashed_count(elf, dynamic), max(relocated, default=0) + 1)


def _hashed_count(elf: ElfFile, dynamic: Dynamic) -> int:
    """Return the number of symbols that the hash table implies. ELF does not record it."""
    what = "the symbol hash table"
    if DT.GNU_HASH in dynamic:
        start = dynamic[DT.GNU_HASH]
        bucket_count, first, bloom_words, _ = elf.numbers("I", elf.read_mapped(start, 16, what))
        buckets = start + 16 + bloom_words * elf.bits // 8
        last = max(elf.numbers("I", elf.read_mapped(buckets, 4 * bucket_count, what)), default=0)
        if last == 0 or last < first:
            return first
        chain = buckets + 4 * (bucket_count + last - first)
        for step, link in enumerate(
            elf.numbers("I", elf.read_up_to(chain, _MAX_CHAIN_BYTES, what))
        ):
            if link & 1:
                return last + step + 1
        raise DamagedElfError(f"{what} has a chain with no end")
    if DT.HASH in dynamic:
        code, size = ("Q", 8) if (elf.machine, elf.bits) == (_EM_S390, 64) else ("I", 4)
        return elf.numbers(code, elf.read_mapped(dynamic[DT.HASH], 2 * size, what))[1]
    return 0


def _relocated_symbols(elf: ElfFile, dynamic: Dynamic) -> tuple[set[int], set[int]]:
    """Return the indices of the symbols that any relocation uses, and that static TLS ones use."""
    tls_types = STATIC_TLS_RELOCATIONS.get(elf.machine)
    if tls_types is None:  # an unknown processor may lay its relocations out differently
        return set(), set()
    shift = 32 if elf.bits == 64 else 8
    plt_words = 3 if dynamic[DT.PLTREL] == DT.RELA else 2
    infos: set[int] = set()  # each relocation's r_info word, which has its symbol and its type
    for start, size, words, relative in (
        (DT.RELA, DT.RELASZ, 3, dynamic[DT.RELACOUNT]),
        (DT.REL, DT.RELSZ, 2, dynamic[DT.RELCOUNT]),
        (DT.JMPREL, DT.PLTRELSZ, plt_words, 0),
    ):
        # The leading relative relocations are most of the table, and name no symbol.
        skipped = min(relative * words * elf.bits // 8, dynamic[size])
        address, length = dynamic[start] + skipped, dynamic[size] - skipped
        raw = elf.read_mapped(address, length, "a relocation table")
        infos.update(elf.numbers(elf.word, raw)[1::words])
    return (
        {info >> shift for info in infos},
        {info >> shift for info in infos if info & ((1 << shift) - 1) in tls_types},
    )


def read_version_needs(
    elf: ElfFile, dynamic: Dynamic, symbols: Mapping[int, Sequence[str]]
) -> tuple[VersionNeed, ...]:
    """Return the versions asked of other libraries. `symbols` are the names by version index."""
    unclaimed = dict(symbols)
    needs = (
        VersionNeed(
            library=library,
            version=version,
            symbols=tuple(sorted(unclaimed.pop(index & _MAX_VERSIONS, ()))),
            weak=bool(flags & _FLAG_WEAK),
        )
        for library, version, index, flags in version_need_entries(elf, dynamic)
    )
    found = tuple(islice(needs, _MAX_VERSIONS))
    if next(needs, None):
        raise DamagedElfError("it needs more symbol versions than ELF can number")
    return found


def version_need_entries(elf: ElfFile, dynamic: Dynamic) -> Iterator[tuple[str, str, int, int]]:
    """Yield the library, the name, the index and the flags of each version that is needed."""
    if DT.VERNEED not in dynamic:
        return
    table = elf.read_up_to(dynamic[DT.VERNEED], _MAX_VERSION_BYTES, "the version needs")
    for start, (library, first, _) in _linked(table, 0, elf.layout("4xIII")):
        for _, (flags, index, name, _) in _linked(table, start + first, elf.layout("4xHHII")):
            yield dynamic.name_at(library), dynamic.name_at(name), index, flags


def read_versions_defined(elf: ElfFile, dynamic: Dynamic) -> tuple[str, ...]:
    """Return the symbol versions that the file offers, such as GLIBCXX_3.4.19."""
    if DT.VERDEF not in dynamic:
        return ()
    table = elf.read_up_to(dynamic[DT.VERDEF], _MAX_VERSION_BYTES, "the version definitions")
    return tuple(
        dynamic.name_at(_entry(table, start + first, elf.layout("II"))[0])
        for start, (flags, first, _) in _linked(table, 0, elf.layout("2xH8xII"))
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


def identifiers(symbol: str) -> list[str]:
    """Return the names that a mangled name spells out, which are alike on every processor."""
    found, place = [], 0
    while symbol.startswith("_Z") and (token := _TOKEN.search(symbol, place)):
        place = token.end() + int(token[1] or 0)
        if word := symbol[token.end() : place]:
            found.append(word)
    return found


def demangle(text: str, form: str = "{plain} ({mangled})") -> str:
    """Put `form` in place of each mangled C++ name. On a machine with no libstdc++, they stay."""
    return _MANGLED.sub(lambda match: _rewrite(match[0], form), text)


def _rewrite(name: str, form: str) -> str:
    try:
        runtime = ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return name
    runtime.__cxa_demangle.restype = ctypes.POINTER(ctypes.c_char)
    if not (result := runtime.__cxa_demangle(name.encode(), None, None, None)):
        return name
    plain = ctypes.string_at(result).decode()
    runtime.free(result)
    return form.format(plain=plain, mangled=name)
