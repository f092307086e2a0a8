"""Finding NVIDIA's fatbins in a file as it streams past.

Only the section headers say where they are, and those come last. So they are found by content,
which spares inflating the file twice.
"""

import struct
from collections import Counter
from collections.abc import Generator, Iterable
from dataclasses import dataclass

from buildkit.binary.fatbin_entry import PEEK_BYTES, read_entry
from buildkit.binary.gpu_code import CudaFacts, DeviceCode
from buildkit.binary.image import Image
from buildkit.binary.sections import section_ranges

MAX_ENTRIES = 500_000

_MAGIC = b"\x50\xed\x55\xba\x01"  # with the format's version
_HEADER = struct.Struct("<4xHHQ")
_LINKED, _RELOCATABLE = ".nv_fatbin", "__nv_relfatbin"
_SMALLEST_WITH_A_KERNEL = 2048


@dataclass(frozen=True, slots=True)
class _Fatbin:
    offset: int
    code: frozenset[DeviceCode]
    has_kernels: bool
    """nvcc adds an empty fatbin when it links, for its default GPU unless it is told another."""
    is_whole: bool


class FatbinFinder:
    """Feed it every byte of a file once, in order. It skips the code itself."""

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

    def facts(self, image: Image) -> CudaFacts | None:
        """None if the file has no GPU code."""
        if not self._found:
            return None
        sections = section_ranges(image, _LINKED, _RELOCATABLE)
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
                at = max(at, self._start + len(self._window) - len(_MAGIC) + 1)
                yield at
                place = self._window.rfind(_MAGIC, at - self._start)

    def _read_fatbin(self, offset: int) -> Generator[int, None, int]:
        """Returns where to search on."""
        self._steps += 1
        header = yield from self._peek(offset, _HEADER.size)
        version, header_size, size = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
        at, end = offset + _HEADER.size, offset + _HEADER.size + size
        is_sound = (version, header_size) == (1, _HEADER.size)
        pieces, has_kernels = set(), False
        while is_sound and at < end and self._steps <= MAX_ENTRIES:
            self._steps += 1
            entry = read_entry((yield from self._peek(at, PEEK_BYTES)))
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
