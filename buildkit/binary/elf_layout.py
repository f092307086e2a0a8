"""Bounds-checked access to an ELF file's headers, segments and dynamic section.

It reads the file as the loader maps it. Section headers are used only to find a section by name.
"""

import struct
import sys
from array import array
from collections import defaultdict
from collections.abc import Callable
from enum import IntEnum
from itertools import starmap
from operator import itemgetter

from buildkit.binary.facts import Segment
from buildkit.core.errors import InputError

MAGIC = b"\x7fELF"
MAX_TABLE_BYTES = 512 << 20
PT_LOAD = 1

ReadAt = Callable[[int, int], bytes]
"""Takes an offset and a length."""
IsAtHand = Callable[[int], bool]
"""Whether the file can be read cheaply at an offset."""

_NOBITS = 8
_PAGE = 4096
_MAX_NAMES_BYTES = 16 << 20
_MAX_SEGMENT_BYTES = 1 << 20


class DamagedElfError(InputError):
    """A file that starts like ELF, but that no loader would accept."""


class ElfFile:
    """An ELF file's header and segments. Every offset and length in it is checked before use."""

    def __init__(self, read_at: ReadAt, size: int) -> None:
        self._read_at = read_at
        self._size = size
        ident = self.read(0, 16, "the file header")
        if ident[:4] != MAGIC or ident[4] not in (1, 2) or ident[5] not in (1, 2):
            raise DamagedElfError("the file header names no valid word size or byte order")
        self.bits = 32 * ident[4]
        self.little_endian = ident[5] == 1
        self.os_abi = ident[7]
        self.word = "Q" if self.bits == 64 else "I"

        header = self.layout(f"HHI3{self.word}I6H")
        fields = header.unpack(self.read(16, header.size, "the file header"))
        self.type, self.machine, version, _, table_offset, sections, self.flags = fields[:7]
        self.section_table: tuple[int, int, int] = (sections, fields[11], fields[12])
        """Its offset, its number of rows, and the row of the section names."""
        entry_size, count = fields[8:10]
        self.is_standard = version == ident[6] == 1 and not any(ident[9:])
        """The format's version and the header's padding are what glibc insists on."""
        self.headers_moved = table_offset != 16 + header.size
        self.reads_beyond_segments = False
        """A table was found only in the rest of a segment's last page."""
        self.segments = self._read_segments(table_offset, entry_size, count) if count else []
        self.loads = [segment for segment in self.segments if segment.type == PT_LOAD]

    def layout(self, fields: str) -> struct.Struct:
        """Return a `struct` format in the file's byte order."""
        return struct.Struct(("<" if self.little_endian else ">") + fields)

    def numbers(self, code: str, raw: bytes) -> "array[int]":
        """Decode a whole table at once."""
        table = array(code)
        table.frombytes(memoryview(raw)[: len(raw) - len(raw) % table.itemsize])
        if self.little_endian != (sys.byteorder == "little"):
            table.byteswap()
        return table

    def segment(self, segment_type: int) -> Segment | None:
        """Return the last segment of this type, as the loader would."""
        return next((s for s in reversed(self.segments) if s.type == segment_type), None)

    def require_inside(self, offset: int, length: int, what: str) -> None:
        """Fail if the range, which errors call `what`, ends past the end of the file."""
        if offset + length > self._size:
            raise DamagedElfError(
                f"{what} ends at byte {offset + length}, but the file has {self._size}"
            )

    def read(self, offset: int, length: int, what: str) -> bytes:
        """Return the bytes at an offset in the file."""
        self.require_inside(offset, length, what)
        if length > MAX_TABLE_BYTES:
            raise DamagedElfError(f"{what} claims {length} bytes, more than any real one")
        return self._read_at(offset, length)

    def read_mapped(self, address: int, length: int, what: str) -> bytes:
        """Return the bytes at an address in memory."""
        if not length:
            return b""
        offset, room = self.place_of(address, what)
        if room < length:
            raise DamagedElfError(f"{what} runs past the end of its segment")
        self.reads_beyond_segments |= not any(
            0 <= address - load.address <= load.file_size - length for load in self.loads
        )
        return self.read(offset, length, what)

    def read_up_to(self, address: int, length: int, what: str) -> bytes:
        """Return at most `length` bytes at an address, for a table of unknown length."""
        offset, room = self.place_of(address, what)
        return self.read(offset, min(length, room), what)

    def place_of(self, address: int, what: str) -> tuple[int, int]:
        """Return an address's offset in the file, and how many bytes are mapped from there on."""
        for load in reversed(self.loads):
            # Loaders map whole pages, and clear the rest of the last only before zeroed data.
            end = load.address + load.file_size
            if load.file_size and load.memory_size <= load.file_size:
                end += min(-end % _PAGE, max(self._size - load.offset - load.file_size, 0))
            if load.address <= address < end:
                return load.offset + address - load.address, end - address
        raise DamagedElfError(f"{what} is at address {address:#x}, which no segment maps")

    def _read_segments(self, offset: int, entry_size: int, count: int) -> list[Segment]:
        entry = self.layout("II6Q" if self.bits == 64 else "8I")
        if entry_size != entry.size:
            raise DamagedElfError(f"a program header has {entry_size} bytes, not {entry.size}")
        rows = entry.iter_unpack(self.read(offset, count * entry.size, "the program header table"))
        # The places of Segment's fields in a row: the flags moved in the 64-bit format.
        order = (0, 1, 2, 3, 5, 6, 7) if self.bits == 64 else (0, 6, 1, 2, 4, 5, 7)
        return list(starmap(Segment, map(itemgetter(*order), rows)))


def section_ranges(
    elf: ElfFile, *names: str, at_hand: IsAtHand = lambda _: True
) -> dict[str, range]:
    """Return where these sections lie, unless their names are missing, damaged or not `at_hand`."""
    offset, count, names_index = elf.section_table
    row = elf.layout(f"II4{elf.word}8x2{elf.word}")
    if names_index >= count:
        return {}
    try:
        rows = list(row.iter_unpack(elf.read(offset, count * row.size, "the section headers")))
        start, size = rows[names_index][4:6]
        length = min(size, _MAX_NAMES_BYTES)
        text = elf.read(start, length, "the section names") if at_hand(start) else b""
    except DamagedElfError:
        return {}
    return {
        name: range(start, start + size)
        for name in names
        for at, kind, _, _, start, size, *_ in rows
        if kind != _NOBITS and text.startswith(f"{name}\0".encode(), at)
    }


class DT(IntEnum):
    """The tags of the dynamic section's entries: DT_NEEDED and so on."""

    NEEDED = 1
    PLTRELSZ = 2
    HASH = 4
    STRTAB = 5
    SYMTAB = 6
    RELA = 7
    RELASZ = 8
    RELAENT = 9
    STRSZ = 10
    SONAME = 14
    RPATH = 15
    REL = 17
    RELSZ = 18
    PLTREL = 20
    DEBUG = 21
    TEXTREL = 22
    JMPREL = 23
    INIT_ARRAY = 25
    INIT_ARRAYSZ = 27
    RUNPATH = 29
    FLAGS = 30
    RELRSZ = 35
    RELR = 36
    RELRENT = 37
    GNU_HASH = 0x6FFFFEF5
    VERSYM = 0x6FFFFFF0
    RELACOUNT = 0x6FFFFFF9
    RELCOUNT = 0x6FFFFFFA
    FLAGS_1 = 0x6FFFFFFB
    VERDEF = 0x6FFFFFFC
    VERDEFNUM = 0x6FFFFFFD
    VERNEED = 0x6FFFFFFE
    VERNEEDNUM = 0x6FFFFFFF
    X86_64_PLT = 0x70000000


class Dynamic:
    """The entries of the dynamic section, and its string table."""

    def __init__(self, elf: ElfFile, segment: Segment | None) -> None:
        self._values: dict[int, list[int]] = defaultdict(list)
        self.entries: list[tuple[int, int]] = []
        """Each tag and its value, in order."""
        self._strings = b""
        if segment:
            self._read_entries(elf, segment)
            self._strings = elf.read_mapped(self[DT.STRTAB], self[DT.STRSZ], "the string table")
        # Names may share their tails, but only a crafted table repeats itself more than this.
        self._name_bytes_left = 16 * len(self._strings) + (1 << 20)

    def __contains__(self, tag: DT) -> bool:
        return tag in self._values

    def __getitem__(self, tag: DT) -> int:
        """Return the last value, as in the loader, or 0."""
        return self._values.get(tag, [0])[-1]

    def names(self, tag: DT) -> tuple[str, ...]:
        """Return the string of each entry with this tag."""
        return tuple(map(self.name_at, self._values.get(tag, ())))

    def name(self, tag: DT) -> str | None:
        return self.name_at(self[tag]) if tag in self else None

    def name_at(self, offset: int) -> str:
        """Return the string at an offset in the string table."""
        if (end := self._strings.find(0, offset)) < 0:
            raise DamagedElfError("a name lies outside the string table")
        self._name_bytes_left -= end - offset
        if self._name_bytes_left < 0:
            raise DamagedElfError("its names are far longer than the string table that holds them")
        return self._strings[offset:end].decode("utf-8", "surrogateescape")

    def _read_entries(self, elf: ElfFile, segment: Segment) -> None:
        length = min(segment.file_size, _MAX_SEGMENT_BYTES)
        raw = elf.read_mapped(segment.address, length, "the dynamic segment")
        words = elf.numbers(elf.word, raw)
        for tag, value in zip(words[::2], words[1::2], strict=False):
            if tag == 0:
                break
            self._values[tag].append(value)
            self.entries.append((tag, value))
        if DT.STRTAB not in self or DT.SYMTAB not in self:
            raise DamagedElfError("the dynamic segment names no symbol or string table")
