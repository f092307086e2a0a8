"""Read ELF files, and find the file that this machine's loader takes for each needed library.

`binary.elf` and `binary.loader` do more, but they cannot be sent to a bare Python 3.7.
"""

from __future__ import annotations

import base64
import os
import platform
import re
import struct
import sys
from collections import Counter, deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from buildkit.doctor.agent.disk import Disk, is_file, real

if TYPE_CHECKING:
    Link = tuple[Path, str, Path | None]

_ORIGIN = re.compile(r"\$(?:ORIGIN\b|\{ORIGIN\})")
_MUSL_FOLDERS = "/lib:/usr/local/lib:/usr/lib"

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


class Loader:
    """A model of the dynamic loader, as the examined Python's process has it."""

    def __init__(self, disk: Disk, is_glibc: bool) -> None:
        self._disk = disk
        self._tables: dict[Path, ElfTables] = {}
        self._is_glibc = is_glibc
        self.library_path = _folders(os.environ.get("LD_LIBRARY_PATH", ""))
        arch = platform.machine()
        if is_glibc:
            listed = re.findall(rb"(?<=\0)/[^\0]+", disk.read(Path("/etc/ld.so.cache")))
            self.cached = [Path(os.fsdecode(path)) for path in listed]
            defaults = ":".join(f"/lib{x}:/usr/lib{x}" for x in (f"/{arch}-linux-gnu", "64", ""))
        else:
            self.cached = []
            defaults = disk.text(Path(f"/etc/ld-musl-{arch}.path")) or _MUSL_FOLDERS
        self._defaults = _folders(defaults.replace("\n", ":"))
        python = real(Path(sys.executable))
        self._machine = self.tables(python).machine
        preloaded = map(Path, re.split(r"[: ]", os.environ.get("LD_PRELOAD", "")))
        self._preloaded = self.by_soname(filter(is_file, preloaded))
        self._at_start = dict(self._preloaded)
        self._from_python = self._search_path(python, [])[1]
        self._at_start.update((name, path) for _, name, path in self.links(python) if path)

    def tables(self, binary: Path) -> ElfTables:
        if binary not in self._tables:
            self._tables[binary] = ElfTables(binary)
        return self._tables[binary]

    def by_soname(self, libraries: Iterable[Path]) -> dict[str, Path]:
        """Map sonames to files. A soname that several have is left out: their order is unknown."""
        named = [(name, path) for path in libraries for name in self.tables(path).names[SONAME]]
        counts = Counter(name for name, _ in named)
        return {name: path for name, path in named if counts[name] == 1}

    def links(self, root: Path, imported: dict[str, Path] | None = None) -> list[Link]:
        """Return each binary, a library that it needs and the file taken, in the loader's order.

        `imported` are the libraries that an import has really loaded, which overrule any search.
        """
        loaded: dict[str, Path | None] = dict(self._at_start)
        links, visited = [], {root}
        queue = deque([(root, self._from_python)])
        while queue:
            requester, inherited = queue.popleft()
            folders, handed_down = self._search_path(requester, inherited)
            for name in self.tables(requester).names[NEEDED]:
                if name not in loaded:
                    found = self.find(_expand(name, requester), folders)
                    seen = (imported or {}).get(name)
                    loaded[name] = found if not seen or (found and real(found) == seen) else seen
                provider = loaded[name]
                links.append((requester, name, provider))
                if provider and provider not in visited:
                    visited.add(provider)
                    queue.append((provider, handed_down))
        return links

    def shadows(
        self, links: Iterable[Link], brought: Iterable[Path], imported: dict[str, Path]
    ) -> list[dict[str, Any]]:
        """Return the libraries that load in place of one on the rpath, or among those `brought`."""
        by_name = {path.name: path for path in brought}
        shadows: dict[tuple[Path, Path], dict[str, Any]] = {}
        for requester, name, winner in dict.fromkeys(links):
            nearby = (folder / name for folder in self._own_folders(requester))
            own = next(filter(is_file, nearby), by_name.get(name))
            if not (own and winner) or real(own) == real(winner) or self._is_foreign(own):
                continue
            if self._disk.digest(own) != self._disk.digest(winner):
                reason = self._reason(name, winner, imported)
                shadow = {"own": own, "winner": winner, "reason": reason, "users": []}
                shadows.setdefault((own, winner), shadow)["users"].append(requester)
        return list(shadows.values())

    def _reason(self, name: str, winner: Path, imported: dict[str, Path]) -> str:
        if name in self._preloaded:
            return "LD_PRELOAD"
        if any(real(folder / name) == real(winner) for folder in self.library_path):
            return "LD_LIBRARY_PATH"
        if name in self._at_start:
            return "python"
        system = self.find(name, [])
        is_systems = system is not None and real(system) == real(winner)
        return "system" if is_systems and name not in imported else "import"

    def find(self, name: str, folders: list[Path]) -> Path | None:
        """Search `folders`, then ld.so.cache, then the default folders."""
        candidates = [
            *(folder / name for folder in folders),
            *(p for p in self.cached if p.name == name and "glibc-hwcaps" not in p.parts),
            *(folder / name for folder in self._defaults),
        ]
        # The loader passes over another processor's library, but stops at a damaged one.
        usable = (p for p in filter(is_file, candidates) if not self._is_foreign(p))
        return next(usable, None)

    def _is_foreign(self, path: Path) -> bool:
        tables = self.tables(path)
        return tables.is_32_bit or tables.machine not in (0, self._machine)

    def _search_path(self, binary: Path, inherited: list[Path]) -> tuple[list[Path], list[Path]]:
        """Return the folders that a binary searches first, and those that it hands down."""
        own = self._own_folders(binary)
        if not self._is_glibc:
            return self.library_path + own + inherited, own + inherited
        if self.tables(binary).names[RUNPATH]:
            return self.library_path + own, inherited
        return own + inherited + self.library_path, own + inherited

    def _own_folders(self, binary: Path) -> list[Path]:
        names = self.tables(binary).names
        return _folders(_expand(":".join(names[RUNPATH] or names[RPATH]), binary))


class ElfTables:
    """The parts of an ELF file that the loader reads.

    Of a file that is damaged, or not for a 64-bit little-endian processor, that is only its start.
    """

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
        """Return those parts in base64, so that buildkit can audit the file from afar."""
        pieces = {}
        with suppress(OSError), self._path.open("rb") as file:
            for offset, length in sorted(self._regions):
                pieces[offset] = base64.b64encode(self._read(file, offset, length)).decode()
        return {"size": self._size, "pieces": pieces}

    def _read(self, file: BinaryIO, offset: int, length: int) -> bytes:
        file.seek(min(offset, self._size))
        return file.read(max(min(length, _LONGEST_TABLE), 0))

    def _read_segments(self, file: BinaryIO, table: int, count: int) -> bytes:
        """Note where the segments lie, and return the dynamic one."""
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
        """Return the offset of an address, and how much of its segment follows."""
        for start, offset, size in reversed(self._loads):
            if start <= address < start + size:
                return offset + address - start, start + size - address
        return 0, 0


def _expand(text: str, binary: Path) -> str:
    return _ORIGIN.sub(lambda _: str(binary.parent), text)


def _folders(search_path: str) -> list[Path]:
    return [real(Path(folder)) for folder in search_path.split(":") if folder]
