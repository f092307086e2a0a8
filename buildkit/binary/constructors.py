"""What a library's constructors do to the process that loads it."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from buildkit.binary.dynamic import Dynamic, Tag
from buildkit.binary.image import MAX_TABLE_BYTES, DamagedElfError, Image

IsAtHand = Callable[[int], bool]
"""Whether the file can be read cheaply at an offset."""
Read = Callable[[int, int], bytes]
"""Takes an address and a length, and gives nothing for a part that is not at hand."""

# The floating-point control register gets its flush-to-zero bit before any jump or return.
_FLUSHING = {
    "x86_64": re.compile(
        rb"[^\xc3\xe9\xeb]{0,32}?\x0f\xae[\x5c\x5d]"  # stmxcsr
        rb".{1,24}?(?:[\0\x40]\x80\0\0|\x80[\xcc-\xcf]\x80)"  # or with 0x8000 or 0x8040
        rb".{0,24}?\x0f\xae[\x54\x55]",  # ldmxcsr
        re.DOTALL,
    ),
    "aarch64": re.compile(  # perhaps bti; mov of 1 << 24; msr fpcr
        rb"(?:.\x24\x03\xd5)?[\0-\x1f]\x20\xa0[\x52\xd2][\0-\x1f]\x44\x1b\xd5", re.DOTALL
    ),
}
_CODE_BYTES = 96
_LAST_CONSTRUCTORS = 8  # compilers link crtfastmath.o after the program's own files
_SLOT, _RELOCATION = 8, 24


def flushes_subnormals(image: Image, dynamic: Dynamic, machine: str, at_hand: IsAtHand) -> bool:
    if not (flushing := _FLUSHING.get(machine)):
        return False

    def read(address: int, length: int) -> bytes:
        offset, _ = image.place_of(address, "a constructor")
        return image.read_up_to(address, length, "a constructor") if at_hand(offset) else b""

    with suppress(DamagedElfError):  # this fact is too small to decide that a file is damaged
        starts = filter(None, _last_constructors(image, dynamic, read))
        return any(flushing.match(read(start, _CODE_BYTES)) for start in starts)
    return False


def _last_constructors(image: Image, dynamic: Dynamic, read: Read) -> Iterator[int]:
    if not (length := min(dynamic[Tag.INIT_ARRAYSZ], _LAST_CONSTRUCTORS * _SLOT)):
        return
    first = dynamic[Tag.INIT_ARRAY] + dynamic[Tag.INIT_ARRAYSZ] - length
    slots = image.numbers("Q", read(first, length))
    yield from slots
    if not any(slots) and slots and dynamic[Tag.RELACOUNT]:
        # lld leaves the slots empty, and has each address only in the slot's relocation.
        for slot in range(first, first + length, _SLOT):
            yield _relative_relocation(image, dynamic, read, slot)


def _relative_relocation(image: Image, dynamic: Dynamic, read: Read, place: int) -> int:
    """The address that is written to `place`, or 0. Linkers sort these relocations by place."""

    def row(index: int) -> Sequence[int]:
        raw = read(dynamic[Tag.RELA] + index * _RELOCATION, _RELOCATION)
        return image.numbers("Q", raw.ljust(_RELOCATION, b"\0"))

    count = min(dynamic[Tag.RELACOUNT], MAX_TABLE_BYTES // _RELOCATION)
    found, _, address = row(bisect_left(range(count - 1), place, key=lambda index: row(index)[0]))
    return address if found == place else 0
