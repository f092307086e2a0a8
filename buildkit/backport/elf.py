"""Change what a 64-bit little-endian ELF file asks of the loader, without reading it whole.

No code or data moves. Symbols get their new names and versions in place, and the tables that grow
are written anew, into one segment at the end of the file.
"""

import mmap
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from buildkit.binary.elf_layout import DT, PT_LOAD, Dynamic, ElfFile
from buildkit.binary.facts import Segment
from buildkit.binary.symbols import symbol_count, version_need_entries
from buildkit.core.errors import CheckFailedError

ARCHES = ("x86_64", "aarch64")

_RELATIVE = {62: 8, 183: 1027}  # the type of a relative relocation, by their e_machine
_PT_NULL, _PT_DYNAMIC, _PT_INTERP, _PT_NOTE, _PT_PHDR = 0, 2, 3, 4, 6
_PT_GNU_STACK, _PT_GNU_PROPERTY = 0x6474E551, 0x6474E553
_SHT_STRTAB, _SHT_RELA, _SHT_DYNAMIC, _SHT_NOBITS, _SHT_VERNEED = 3, 4, 6, 8, 0x6FFFFFFE
_READ_WRITE, _ALLOCATED, _WEAK = 6, 2, 2
_UNVERSIONED, _VERSION_INDEX = 1, 0x7FFF
_SMALLEST_PAGE, _LARGEST_PAGE = 1 << 12, 1 << 16
_E_PHOFF, _E_PHNUM = 32, 56

_SYMBOL_BYTES = 24
_DYNAMIC_ENTRY, _RELOCATION = struct.Struct("<QQ"), struct.Struct("<QQQ")
_NEEDED_FILE, _NEEDED_VERSION = struct.Struct("<HHIII"), struct.Struct("<IHHII")
_PROGRAM_HEADER, _SECTION_HEADER = struct.Struct("<II6Q"), struct.Struct("<II4QII2Q")


@dataclass(frozen=True)
class Import:
    """A symbol as a binary asks for it. Without a version, any library may supply it."""

    name: str
    library: str = ""
    version: str = ""

    def __str__(self) -> str:
        return f"{self.name}@{self.version}" if self.version else self.name


@dataclass
class Rewrite:
    """What is to change in one file."""

    needed: list[str]
    """All the libraries that it is to need, in order."""
    imports: dict[tuple[str, str], Import] = field(default_factory=dict)
    """What to ask for in place of each symbol and version."""
    dropped_versions: set[tuple[str, str]] = field(default_factory=set)
    """Each library and version to ask for no more. None of their symbols may remain."""
    renamed: dict[str, str] = field(default_factory=dict)
    """The new name of each library of which it asks versions."""
    soname: str | None = None
    search_path: list[str] | None = None
    """The whole rpath, unless it stays."""
    inheritable: bool = True
    """Write that as DT_RPATH, and not as DT_RUNPATH."""
    join_relocations: bool = False
    """Write all relocations as one plain table, without DT_RELR and with the PLT's at its end."""
    clear_stack: bool = False


def rewrite_elf(file: Path, rewrite: Rewrite) -> None:
    """Apply the rewrite to the file, in place."""
    with file.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as content:
        rewriter = _Rewriter(content, rewrite)
        if rewriter.has_payload():
            raise CheckFailedError(
                f"{file.name} cannot be changed: the program has data appended to its own end.",
                "Rebuild it for the target.",
            )
        offset, segment = rewriter.run()
        opened.seek(offset)
        opened.write(segment)


class _Rewriter:
    """Edits a mapped file, and collects the contents of its new segment."""

    def __init__(self, content: mmap.mmap, rewrite: Rewrite) -> None:
        self._content, self._rewrite = content, rewrite
        self._elf = elf = ElfFile(lambda at, length: content[at : at + length], len(content))
        self._old = old = Dynamic(elf, elf.segment(_PT_DYNAMIC))
        self._strings = bytearray(elf.read_mapped(old[DT.STRTAB], old[DT.STRSZ], "the strings"))
        self._entries = list(old.entries)
        self._segment = bytearray()

        start, count, _ = elf.section_table
        places = (start + row * _SECTION_HEADER.size for row in range(count))
        self._sections = {
            place: list(_SECTION_HEADER.unpack_from(content, place))
            for place in places
            if place + _SECTION_HEADER.size <= len(content)
        }

        self._spare = self._spare_header()
        self._page = min(max(_SMALLEST_PAGE, *(it.align for it in elf.loads)), _LARGEST_PAGE)
        end = max(load.address + load.memory_size for load in elf.loads)
        self._offset, self._address = _aligned(len(content), self._page), _aligned(end, self._page)
        if elf.segment(_PT_INTERP) and not self._spare:
            # Linux before 5.18 seeks a program's headers as if the first segment mapped them.
            base = elf.loads[0].address - elf.loads[0].offset
            self._offset = max(self._offset, self._address - base)
            self._address = base + self._offset

    def has_payload(self) -> bool:
        """Whether it is a program that ends with data of no section, as PyInstaller makes them."""
        if not (self._elf.segment(_PT_INTERP) and self._sections):
            return False
        ends = [max(self._sections) + _SECTION_HEADER.size]
        ends += [row[4] + row[5] for row in self._sections.values() if row[1] != _SHT_NOBITS]
        ends += [each.offset + each.file_size for each in self._elf.segments]
        return any(self._content[max(*ends, len(self._content) - _SMALLEST_PAGE) :])

    def run(self) -> tuple[int, bytearray]:
        """Edit the file, and return the offset and the contents of the segment to add."""
        self._write_versions()
        self._write_libraries()
        if self._rewrite.join_relocations:
            self._join_relocations()
        strings = self._add(self._strings, _SHT_STRTAB, self._old[DT.STRTAB])
        self._set({DT.STRTAB: strings.address, DT.STRSZ: strings.file_size})
        table = b"".join(_DYNAMIC_ENTRY.pack(*entry) for entry in [*self._entries, (0, 0)])
        [*_, old] = (each for each in self._elf.segments if each.type == _PT_DYNAMIC)
        self._write_program_headers(self._add(table, _SHT_DYNAMIC, old.address))
        return self._offset, self._segment

    def _write_versions(self) -> None:
        """Redirect the imports, and write the list of the versions that are then needed."""
        old, rewrite = self._old, self._rewrite
        needs = list(version_need_entries(self._elf, old))
        kept = {
            index: (rewrite.renamed.get(library, library), version, flags)
            for library, version, index, flags in needs
            if (library, version) not in rewrite.dropped_versions
        }
        if rewrite.imports:
            self._redirect_imports({i & _VERSION_INDEX: name for _, name, i, _ in needs}, kept)
        by_library: dict[str, list[tuple[int, int, int, int]]] = defaultdict(list)
        for index, (library, version, flags) in kept.items():
            by_library[library].append((_elf_hash(version), flags, index, self._string(version)))
        table = bytearray()
        for number, (library, versions) in enumerate(by_library.items(), 1):
            step = _NEEDED_VERSION.size
            following = step * (len(versions) + 1) if number < len(by_library) else 0
            table += _NEEDED_FILE.pack(1, len(versions), self._string(library), step, following)
            for fields in versions:
                table += _NEEDED_VERSION.pack(*fields, 0 if fields is versions[-1] else step)
        address = self._add(table, _SHT_VERNEED, old[DT.VERNEED], len(by_library)).address
        if table:
            self._set({DT.VERNEED: address, DT.VERNEEDNUM: len(by_library)})
        else:
            # The loader crashes on symbols' version indexes in a file that has no versions.
            self._remove(DT.VERNEED, DT.VERNEEDNUM, *([] if DT.VERDEF in old else [DT.VERSYM]))

    def _redirect_imports(self, old: dict[int, str], kept: dict[int, tuple[str, str, int]]) -> None:
        """Give symbols their new names and versions, and add those versions to the `kept` ones."""
        elf, dynamic, content = self._elf, self._old, self._content
        symbols, _ = elf.place_of(dynamic[DT.SYMTAB], "the symbols")
        versions, _ = elf.place_of(dynamic[DT.VERSYM], "the versions")
        indexes = {need[:2]: index for index, need in kept.items() if not need[2] & _WEAK}
        highest = max(_UNVERSIONED, dynamic[DT.VERDEFNUM], *old)
        table = content[versions : versions + 2 * symbol_count(elf, dynamic)]
        for row, index in enumerate(elf.numbers("H", table)):
            if not (version := old.get(index & _VERSION_INDEX)):
                continue
            symbol = symbols + row * _SYMBOL_BYTES
            name = dynamic.name_at(*struct.unpack_from("<I", content, symbol))
            if not (new := self._rewrite.imports.get((name, version))):
                continue
            if new.name != name:
                struct.pack_into("<I", content, symbol, self._string(new.name))
            if new.version and (new.library, new.version) not in indexes:
                indexes[new.library, new.version] = highest = highest + 1
                kept[highest] = (new.library, new.version, 0)
            new_index = indexes.get((new.library, new.version), _UNVERSIONED)
            struct.pack_into("<H", content, versions + 2 * row, new_index)

    def _write_libraries(self) -> None:
        rewrite = self._rewrite
        self._remove(DT.NEEDED)
        self._entries[:0] = [(DT.NEEDED, self._string(name)) for name in rewrite.needed]
        if rewrite.soname:
            self._set({DT.SONAME: self._string(rewrite.soname)})
        if rewrite.search_path is not None:
            self._remove(DT.RPATH, DT.RUNPATH)
        if rewrite.search_path:
            tag = DT.RPATH if rewrite.inheritable else DT.RUNPATH
            self._set({tag: self._string(":".join(rewrite.search_path))})

    def _join_relocations(self) -> None:
        """Write an ordinary relocation for each packed one, then the others, then the PLT's."""
        elf, old = self._elf, self._old
        packed = elf.numbers("Q", elf.read_mapped(old[DT.RELR], old[DT.RELRSZ], "DT_RELR"))
        table = bytearray()
        for place in _relocated_places(packed):
            addend = int.from_bytes(elf.read_mapped(place, 8, "a relocated word"), "little")
            table += _RELOCATION.pack(place, _RELATIVE[elf.machine], addend)
        relative = len(table) // _RELOCATION.size + old[DT.RELACOUNT]
        size = old[DT.RELASZ]
        if old[DT.RELA] <= old[DT.JMPREL] < old[DT.RELA] + size:  # it may include the PLT's
            size = old[DT.JMPREL] - old[DT.RELA]
        table += elf.read_mapped(old[DT.RELA], size, "the relocations")
        address = self._add(table, _SHT_RELA, old[DT.RELA] if size else 0).address
        if plt := elf.read_mapped(old[DT.JMPREL], old[DT.PLTRELSZ], "the PLT's relocations"):
            self._set({DT.JMPREL: self._add(plt, _SHT_RELA, old[DT.JMPREL]).address})
        self._remove(DT.RELR, DT.RELRSZ, DT.RELRENT)
        self._set({DT.RELA: address, DT.RELASZ: len(table)})
        self._set({DT.RELAENT: _RELOCATION.size, DT.RELACOUNT: relative})

    def _spare_header(self) -> Segment | None:
        """Return a program header that can make way for the new segment's, if there is one.

        A program gives up a note, since some loaders insist that its headers stay where they are.
        """
        elf = self._elf
        if self._rewrite.clear_stack and not elf.segment(_PT_GNU_STACK):
            return None  # it needs two
        notes = [each for each in elf.segments if each.type == _PT_NOTE]
        properties = elf.segment(_PT_GNU_PROPERTY)
        repeated = [it for it in notes if replace(it, type=_PT_GNU_PROPERTY) == properties]
        choices = [*repeated, *(notes if elf.segment(_PT_INTERP) else ())]
        return elf.segment(_PT_NULL) or next(iter(choices), None)

    def _write_program_headers(self, dynamic: Segment) -> None:
        headers = [each for each in self._elf.segments if each is not self._spare]
        if self._rewrite.clear_stack:
            headers = [each for each in headers if each.type != _PT_GNU_STACK]
            headers.append(Segment(_PT_GNU_STACK, _READ_WRITE, 0, 0, 0, 0, 16))
        moved = {_PT_DYNAMIC: dynamic}
        length = (len(headers) + 1) * _PROGRAM_HEADER.size
        if not self._spare:
            moved[_PT_PHDR] = self._add(bytes(length))
        headers = [replace(moved.get(each.type, each), type=each.type) for each in headers]
        size = len(self._segment)
        # Old loaders write to the dynamic section. All want the segments in order of address.
        load = Segment(PT_LOAD, _READ_WRITE, self._offset, self._address, size, size, self._page)
        headers.insert(headers.index(self._elf.loads[-1]) + 1, load)
        table = b"".join(map(_program_header, headers))
        if self._spare:
            [start] = struct.unpack_from("<Q", self._content, _E_PHOFF)
            self._content[start : start + length] = table
        else:
            self._segment[-length:] = table
            struct.pack_into("<Q", self._content, _E_PHOFF, moved[_PT_PHDR].offset)
            struct.pack_into("<H", self._content, _E_PHNUM, len(headers))

    def _add(
        self, table: bytes | bytearray, kind: int = 0, old_address: int = 0, count: int = 0
    ) -> Segment:
        """Add a table to the new segment, and return its place.

        The section of that `kind` at `old_address` follows it, for tools such as readelf.
        """
        start = _aligned(len(self._segment), 8)
        self._segment += bytes(start - len(self._segment)) + table
        offset, address, size = self._offset + start, self._address + start, len(table)
        for place, row in self._sections.items():
            if row[1] == kind and row[2] & _ALLOCATED and row[3] == old_address:
                row[3:6] = address, offset, size
                row[7] = count if kind == _SHT_VERNEED else row[7]
                _SECTION_HEADER.pack_into(self._content, place, *row)
        return Segment(0, _READ_WRITE, offset, address, size, size, 8)

    def _string(self, text: str) -> int:
        """Return the offset of a text in the string table, to which it is added if need be."""
        raw = text.encode("utf-8", "surrogateescape") + b"\0"
        if (offset := self._strings.rfind(b"\0" + raw) + 1) == 0:
            offset = len(self._strings)
            self._strings += raw
        return offset

    def _set(self, values: dict[DT, int]) -> None:
        self._remove(*values)
        self._entries += values.items()

    def _remove(self, *tags: DT) -> None:
        self._entries = [entry for entry in self._entries if entry[0] not in tags]


def _relocated_places(packed: Iterable[int]) -> Iterator[int]:
    """Decode DT_RELR. An even word is an address, and an odd one a bitmap of the next 63 words."""
    following = 0
    for word in packed:
        if word & 1:
            yield from (following + 8 * bit for bit in range(63) if word >> bit + 1 & 1)
            following += 8 * 63
        else:
            yield word
            following = word + 8


def _program_header(segment: Segment) -> bytes:
    place = (segment.offset, segment.address, segment.address)
    sizes = (segment.file_size, segment.memory_size, segment.align)
    return _PROGRAM_HEADER.pack(segment.type, segment.flags, *place, *sizes)


def _elf_hash(name: str) -> int:
    """Return System V's hash of a name, which the loader compares before the name itself."""
    value = 0
    for byte in name.encode("utf-8", "surrogateescape"):
        value = (value << 4) + byte
        value = (value ^ (value & 0xF0000000) >> 24) & 0x0FFFFFFF
    return value


def _aligned(number: int, unit: int) -> int:
    return number + -number % unit
