"""The dynamic segment and its string table."""

from collections import defaultdict
from enum import IntEnum

from buildkit.binary.facts import Segment
from buildkit.binary.image import DamagedElfError, Image

_MAX_SEGMENT_BYTES = 1 << 20


class Tag(IntEnum):
    NEEDED = 1
    PLTRELSZ = 2
    HASH = 4
    STRTAB = 5
    SYMTAB = 6
    RELA = 7
    RELASZ = 8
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
    RELR = 36
    GNU_HASH = 0x6FFFFEF5
    VERSYM = 0x6FFFFFF0
    RELACOUNT = 0x6FFFFFF9
    RELCOUNT = 0x6FFFFFFA
    FLAGS_1 = 0x6FFFFFFB
    VERDEF = 0x6FFFFFFC
    VERNEED = 0x6FFFFFFE


class Dynamic:
    def __init__(self, image: Image, segment: Segment | None) -> None:
        self._values: dict[int, list[int]] = defaultdict(list)
        self._strings = b""
        if segment:
            self._read_entries(image, segment)
            self._strings = image.read_mapped(self[Tag.STRTAB], self[Tag.STRSZ], "the string table")
        # Names may share their tails, but only a crafted table repeats itself more than this.
        self._name_bytes_left = 16 * len(self._strings) + (1 << 20)

    def __contains__(self, tag: Tag) -> bool:
        return tag in self._values

    def __getitem__(self, tag: Tag) -> int:
        """The last value, as in the loader, or 0."""
        return self._values.get(tag, [0])[-1]

    def names(self, tag: Tag) -> tuple[str, ...]:
        return tuple(map(self.name_at, self._values.get(tag, ())))

    def name(self, tag: Tag) -> str | None:
        return self.name_at(self[tag]) if tag in self else None

    def name_at(self, offset: int) -> str:
        end = self._strings.find(0, offset) if offset < len(self._strings) else -1
        if end < 0:
            raise DamagedElfError("a name lies outside the string table")
        self._name_bytes_left -= end - offset
        if self._name_bytes_left < 0:
            raise DamagedElfError("its names are far longer than the string table that holds them")
        return self._strings[offset:end].decode("utf-8", "surrogateescape")

    def _read_entries(self, image: Image, segment: Segment) -> None:
        length = min(segment.file_size, _MAX_SEGMENT_BYTES)
        raw = image.read_mapped(segment.address, length, "the dynamic segment")
        words = image.numbers(image.word, raw)
        for tag, value in zip(words[::2], words[1::2], strict=False):
            if tag == 0:
                break
            self._values[tag].append(value)
        if Tag.STRTAB not in self or Tag.SYMTAB not in self:
            raise DamagedElfError("the dynamic segment names no symbol or string table")
