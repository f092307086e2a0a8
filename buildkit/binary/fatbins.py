"""Find NVIDIA's fatbins in a file as it streams past.

Only the section headers say where they are, and those come last. So they are found by content,
so that the file is inflated only once.
"""

import struct
from collections import Counter
from collections.abc import Generator, Iterable
from dataclasses import dataclass

from buildkit.binary.elf_layout import MAGIC, ElfFile, section_ranges
from buildkit.binary.facts import ZSTD_SINCE, CudaFacts, DeviceCode, Release

MAX_ENTRIES = 500_000

_MAGIC = b"\x50\xed\x55\xba\x01"  # with the format's version
_HEADER = struct.Struct("<4xHHQ")
_LINKED, _RELOCATABLE = ".nv_fatbin", "__nv_relfatbin"
_SMALLEST_WITH_A_KERNEL = 2048

# NVIDIA publishes no layout of an entry; this one is tested against its tools.
_ENTRY_HEADER = struct.Struct("<H2xIQ4xIHHI8xQ8xQ")
_PEEK_BYTES = 512
"""Of each entry, enough for its header and the start of its code."""

_PTX, _CUBINS = 1, (2, 0x10)
_LZ4, _ZSTD = 0x2000, 0x8000
_VARIANTS = {0x100000: "a", 0x200000: "f"}
_ARCHITECTURES = range(10, 1000)
_ELF_VERSION = slice(20, 24)
_BLACKWELL = 100
_CUDA_13_ATTRIBUTE = b"\0\2\x09"
_FIRST_RELEASES = {100: (12, 8), 89: (11, 8), 86: (11, 1), 80: (11, 0), 75: (10, 0), 70: (9, 0)}
# Other versions of PTX are four major numbers below their release: 7.8 came with CUDA 11.8.
_PTX_RELEASES = {
    (5, 0): (8, 0),
    (6, 0): (9, 0),
    (6, 1): (9, 1),
    (6, 2): (9, 2),
    (6, 3): (10, 0),
    (6, 4): (10, 1),
    (6, 5): (10, 2),
    (8, 6): (12, 7),
    (8, 7): (12, 8),
    (8, 8): (12, 9),
}


@dataclass(frozen=True, slots=True)
class _Fatbin:
    offset: int
    code: frozenset[DeviceCode]
    has_kernels: bool
    """nvcc adds an empty fatbin when it links, for its default GPU unless it is told another."""
    is_whole: bool


class FatbinFinder:
    """Collects the fatbins of a file. Feed it every byte once, in order; it skips the code."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._window = b""
        self._start = 0
        self._steps = 0
        self._found: list[_Fatbin] = []
        self._choices: dict[frozenset[DeviceCode], frozenset[DeviceCode]] = {}
        self._reader = self._read_all()
        self._wanted = 0

    def feed(self, chunk: bytes) -> None:
        passed = min(self._wanted - self._start, len(self._window))
        self._window = self._window[passed:] + chunk
        self._start += passed
        self._wanted = next(self._reader, self._size)

    def facts(self, elf: ElfFile) -> CudaFacts | None:
        """Return the GPU code that was found, or None if the file has none."""
        if not self._found:
            return None
        sections = section_ranges(elf, _LINKED, _RELOCATABLE)
        unlinked = sections.get(_RELOCATABLE, range(0))
        linked = [each for each in self._found if each.code and each.offset not in unlinked]
        code = {piece for each in linked for piece in each.code}
        sass = _names(code, "sass")
        # NVIDIA's device libraries come along with every architecture, of which none is used.
        own = {each.code for each in self._found if each.offset in unlinked}
        own = {each for each in own if set(_names(each, "sass")).issubset(sass)}
        relocatable_ptx = frozenset(piece for each in own for piece in each if piece.kind == "ptx")
        code |= relocatable_ptx
        unreadable = self._fault(sections.get(_LINKED, range(0)))
        if not code and not unreadable:
            return None
        major, minor = max((piece.toolkit for piece in code), default=(0, 0))
        return CudaFacts(
            sass=sass,
            ptx=_names(code, "ptx"),
            toolkit=f"{major}.{minor}" if major else None,
            unreadable=unreadable,
            fatbins=Counter(each.code for each in [f for f in linked if f.has_kernels] or linked),
            relocatable_ptx=relocatable_ptx,
        )

    def _fault(self, section: range) -> str | None:
        """Return why some GPU code may have been missed, if it may."""
        if self._steps > MAX_ENTRIES:
            return f"it has more than {MAX_ENTRIES:,} entries in fatbins"
        # Elsewhere, the magic number alone is a constant in a program that handles fatbins.
        for each in self._found:
            if not each.is_whole and (each.code or each.offset in section):
                return f"the fatbin at byte {each.offset} is cut short or malformed"
        return None

    # These generators yield the offset of the first byte that they still need, to wait for more.

    def _read_all(self) -> Generator[int, None, None]:
        at = 0
        while self._steps <= MAX_ENTRIES:
            if (place := self._window.find(_MAGIC, at - self._start)) >= 0:
                at = yield from self._read_fatbin(self._start + place)
                continue
            # Most chunks have none, and CPython sees that twice as fast from the end.
            while place < 0:
                # Keeping the end of a chunk means copying the next, so do it only if needed.
                kept = len(_MAGIC) - 1 if _MAGIC[0] in self._window[-len(_MAGIC) :] else 0
                at = max(at, self._start + len(self._window) - kept)
                yield at
                place = self._window.rfind(_MAGIC, at - self._start)

    def _read_fatbin(self, offset: int) -> Generator[int, None, int]:
        """Read the fatbin at `offset`, and return where to search on."""
        self._steps += 1
        header = yield from self._peek(offset, _HEADER.size)
        version, header_size, size = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
        at, end = offset + _HEADER.size, offset + _HEADER.size + size
        is_sound = (version, header_size) == (1, _HEADER.size)
        pieces, has_kernels = set(), False
        while is_sound and at < end and self._steps <= MAX_ENTRIES:
            self._steps += 1
            entry = _read_entry((yield from self._peek(at, _PEEK_BYTES)))
            if not entry or at + entry.length > min(end, self._size):
                break
            if entry.code:
                pieces.add(entry.code)
                is_large = entry.code_bytes >= _SMALLEST_WITH_A_KERNEL
                has_kernels |= is_large or entry.code.kind == "ptx"
            at += entry.length
        code = self._choices.setdefault(frozenset(pieces), frozenset(pieces))
        self._found.append(_Fatbin(offset, code, has_kernels, is_sound and at == end))
        return at

    def _peek(self, offset: int, length: int) -> Generator[int, None, bytes]:
        while self._start + len(self._window) < min(offset + length, self._size):
            yield offset
        return self._window[offset - self._start : offset - self._start + length]


def _names(code: Iterable[DeviceCode], kind: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(piece.name for piece in sorted(code) if piece.kind == kind))


@dataclass(frozen=True)
class _Entry:
    length: int
    """With its header."""
    code: DeviceCode | None
    """None for what no driver runs, such as input to link-time optimisation."""
    code_bytes: int
    """Once it is unpacked."""


def _read_entry(start: bytes) -> _Entry | None:
    """Return the entry that begins with these bytes, or None if they are not one."""
    if len(start) < _ENTRY_HEADER.size:
        return None
    kind, header_size, size, extras, minor, major, architecture, flags, unpacked = (
        _ENTRY_HEADER.unpack_from(start)
    )
    if not kind or header_size < _ENTRY_HEADER.size or architecture not in _ARCHITECTURES:
        return None
    variant = next((name for flag, name in _VARIANTS.items() if flags & flag), "")
    code, is_zstd = None, bool(flags & _ZSTD)
    if kind == _PTX:
        code = DeviceCode("ptx", architecture, variant, _ptx_release(major, minor), is_zstd)
    elif kind in _CUBINS:
        if (major, minor) < (1, 8):
            shown = _release_in_elf_header(start[header_size : header_size + size], flags)
        else:
            # CUDA 12 writes this format only for Blackwell, and then without that attribute.
            is_13 = architecture < _BLACKWELL or _extras(start, extras) == _CUDA_13_ATTRIBUTE
            shown = (13, 0) if is_13 else (0, 0)
        first = max((r for a, r in _FIRST_RELEASES.items() if a <= architecture), default=(0, 0))
        code = DeviceCode("sass", architecture, variant, max(shown, first), is_zstd)
    return _Entry(header_size + size, code, unpacked if flags & (_LZ4 | _ZSTD) else size)


def _ptx_release(major: int, minor: int) -> Release:
    return _PTX_RELEASES.get((major, minor), (major + 4, minor) if major >= 7 else (0, 0))


def _extras(start: bytes, place: int) -> bytes:
    """Return the first attribute of a cubin, which an offset at `place` leads to."""
    offset = int.from_bytes(start[place : place + 4], "little") if place else len(start)
    return start[offset : offset + len(_CUDA_13_ATTRIBUTE)]


def _release_in_elf_header(cubin: bytes, flags: int) -> Release:
    """Return the CUDA release that wrote a cubin. Until 13, its ELF version tells: 129 is 12.9."""
    if flags & _ZSTD:
        return ZSTD_SINCE
    header = _start_of_lz4(cubin, _ELF_VERSION.stop) if flags & _LZ4 else cubin
    version = int.from_bytes(header[_ELF_VERSION], "little")
    return divmod(version, 10) if header.startswith(MAGIC) and 50 <= version < 130 else (0, 0)


def _start_of_lz4(block: bytes, wanted: int) -> bytes:
    """Return the first bytes of an LZ4 block, or fewer if it is cut short or wrong."""
    source, out = iter(block), bytearray()

    def length(count: int) -> int:
        more = 255 if count == 15 else 0
        while more == 255:
            more = next(source, 0)
            count += more
        return count

    while len(out) < wanted and (token := next(source, None)) is not None:
        out += bytes(byte for _, byte in zip(range(length(token >> 4)), source, strict=False))
        distance = next(source, 0) | next(source, 0) << 8
        if not 0 < distance <= len(out):
            break
        for _ in range(min(length(token & 15) + 4, wanted)):
            out.append(out[-distance])
    return bytes(out)
