"""What an ELF file's notes say: the system that it is for, and the x86-64 level that it needs."""

import re
from collections.abc import Iterator
from contextlib import suppress

from buildkit.binary.image import DamagedElfError, Image

_PT_NOTE, _PT_GNU_PROPERTY = 4, 0x6474E553
_NT_GNU_PROPERTY, _X86_ISA_NEEDED = 5, 0xC0008002
_MAX_NOTE_BYTES = 1 << 16
_MAX_NOTE_SEGMENTS = 8
_OTHER_OWNER = re.compile(rb"(?:Android|DragonFly|(?:Free|Net|Open)BSD)\0")


def names_another_system(image: Image) -> bool:
    """Some systems leave the header's ABI byte as Linux does, and link no libc by name."""
    notes = [segment for segment in image.segments if segment.type == _PT_NOTE]
    for note in notes[:_MAX_NOTE_SEGMENTS]:
        with suppress(DamagedElfError):  # the loader needs no note
            raw = image.read(note.offset, min(note.file_size, _MAX_NOTE_BYTES), "a note")
            if _OTHER_OWNER.search(raw):
                return True
    return False


def isa_level(image: Image) -> int | None:
    segment = image.segment(_PT_GNU_PROPERTY) or next(
        (note for note in image.segments if note.type == _PT_NOTE and note.align == 8), None
    )
    if segment is None:
        return None
    notes = image.read(segment.offset, min(segment.file_size, _MAX_NOTE_BYTES), "a note")
    for kind, value in _gnu_properties(image, notes):
        if kind == _X86_ISA_NEEDED and (level := (value & 0xF).bit_length()) > 1:
            return level
    return None


def _gnu_properties(image: Image, notes: bytes) -> Iterator[tuple[int, int]]:
    """The type and first word of each property. Notes and properties are padded to 8 bytes."""
    three_words = image.layout("III")
    start = 0
    while start + three_words.size <= len(notes):
        name_size, body_size, note_type = three_words.unpack_from(notes, start)
        place = _padded(start + three_words.size + name_size)
        end = min(place + body_size, len(notes))
        if note_type == _NT_GNU_PROPERTY and notes[start + 12 : start + 16] == b"GNU\0":
            while place + three_words.size <= end:
                kind, size, value = three_words.unpack_from(notes, place)
                yield kind, value
                place += 8 + _padded(size)
        start = max(_padded(end), place)


def _padded(size: int) -> int:
    return (size + 7) & ~7
