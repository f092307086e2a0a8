"""Cutting out of an ELF file the tables that the loader reads, so that they can be judged afar."""

from __future__ import annotations

import base64
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

_ELF_32, _ELF_64_LITTLE_ENDIAN = b"\x7fELF\1", b"\x7fELF\2\1"
_PT_LOAD, _PT_DYNAMIC = 1, 2
_SMALL_SEGMENTS = (2, 3, 4, 0x6474E553)  # dynamic, interpreter, notes, GNU properties
NEEDED, SONAME, RPATH, RUNPATH = 1, 14, 15, 29
_STRTAB, _RELA, _RELACOUNT, _RELA_BYTES = 5, 7, 0x6FFFFFF9, 24
# The tag of each table's address, and of its size. Those with none end where the next begins.
_TABLES = {
    _STRTAB: 10,
    _RELA: 8,
    23: 2,  # JMPREL
    **dict.fromkeys((4, 6, 0x6FFFFEF5, 0x6FFFFFF0, 0x6FFFFFFC, 0x6FFFFFFE), -1),
}
_LONGEST_TABLE = 64 << 20


class Tables:
    """A file that is damaged, or not for a 64-bit little-endian processor, has only its start."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._size = 0
        self._regions = [(0, 4096)]
        self._loads: list[tuple[int, int, int]] = []
        self.machine = 0
        self.is_32_bit = False
        self.names: dict[int, list[str]] = {NEEDED: [], SONAME: [], RPATH: [], RUNPATH: []}
        with suppress(OSError, struct.error, ValueError, OverflowError), path.open("rb") as file:
            self._size = os.fstat(file.fileno()).st_size
            header = file.read(64)
            self.is_32_bit = header.startswith(_ELF_32)
            if header.startswith(_ELF_64_LITTLE_ENDIAN):
                self.machine, table, count = struct.unpack_from("<18xH12xQ16xH", header)
                self._read_dynamic(file, self._read_segments(file, table, count))

    def extract(self) -> dict[str, Any]:
        pieces = {}
        with suppress(OSError), self._path.open("rb") as file:
            for offset, length in sorted(self._regions):
                pieces[offset] = base64.b64encode(self._read(file, offset, length)).decode()
        return {"size": self._size, "pieces": pieces}

    def _read(self, file: BinaryIO, offset: int, length: int) -> bytes:
        file.seek(min(offset, self._size))
        return file.read(max(min(length, _LONGEST_TABLE), 0))

    def _read_segments(self, file: BinaryIO, table: int, count: int) -> bytes:
        """Returns the dynamic segment."""
        self._regions.append((table, count * 56))
        dynamic = b""
        for kind, offset, address, size in struct.iter_unpack(
            "<I4xQQ8xQ16x", self._read(file, table, count * 56)
        ):
            if kind == _PT_LOAD:
                self._loads.append((address, offset, size))
            elif kind in _SMALL_SEGMENTS:
                self._regions.append((offset, size))
            if kind == _PT_DYNAMIC:
                dynamic = self._read(file, offset, size - size % 16)
        return dynamic

    def _read_dynamic(self, file: BinaryIO, segment: bytes) -> None:
        entries = list(struct.iter_unpack("<QQ", segment))
        entries = entries[: [tag for tag, _ in entries].index(0)]
        values = dict(entries)
        starts = [values[tag] for tag in _TABLES if tag in values]
        for tag in _TABLES.keys() & values.keys():
            start = values[tag]
            room = min((other - start for other in starts if other > start), default=_LONGEST_TABLE)
            # Relative relocations come first, are most of their table, and name no symbol.
            skipped = values.get(_RELACOUNT, 0) * _RELA_BYTES if tag == _RELA else 0
            offset, left = self._in_file(start + skipped)
            self._regions.append((offset, min(values.get(_TABLES[tag], room) - skipped, left)))
        strings, _ = self._in_file(values.get(_STRTAB, 0))
        for tag, value in entries:
            if tag in self.names:
                raw = self._read(file, strings + value, 1 << 14)
                self.names[tag].append(os.fsdecode(raw.partition(b"\0")[0]))

    def _in_file(self, address: int) -> tuple[int, int]:
        """The offset of an address, and how much of its segment follows."""
        for start, offset, size in reversed(self._loads):
            if start <= address < start + size:
                return offset + address - start, start + size - address
        return 0, 0
