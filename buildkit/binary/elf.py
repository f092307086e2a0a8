"""Reading the facts of one ELF file.

What a library's constructors do to the process that loads it.
"""

import os
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from buildkit.binary.elf_layout import MAX_TABLE_BYTES, DamagedElfError, Dynamic, Image, ReadAt, Tag
from buildkit.binary.facts import ACCELERATORS, ElfFacts, Segment, machine_name
from buildkit.binary.fatbins import FatbinFinder
from buildkit.binary.symbols import read_symbols, read_version_needs, read_versions_defined
from buildkit.binary.zips import CHUNK_BYTES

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

_ET_REL, _ET_EXEC, _ET_DYN, _ET_CORE = 1, 2, 3, 4
_PT_DYNAMIC, _PT_INTERP, _PT_TLS = 2, 3, 7
_PT_GNU_STACK = 0x6474E551
_PF_X = 1
_DF_TEXTREL, _DF_1_NOOPEN, _DF_1_PIE = 4, 0x40, 0x08000000
_USUAL_MACHINES = ("x86_64", "aarch64")
_LINUX_ABIS = (0, 3)
_MAX_SEARCH_ITEMS = 2000
_MAX_PATH_BYTES = 4096
_PT_NOTE, _PT_GNU_PROPERTY = 4, 0x6474E553
_NT_GNU_PROPERTY, _X86_ISA_NEEDED = 5, 0xC0008002
_MAX_NOTE_BYTES = 1 << 16
_MAX_NOTE_SEGMENTS = 8
_OTHER_OWNER = re.compile(rb"(?:Android|DragonFly|(?:Free|Net|Open)BSD)\0")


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


def read_elf(path: Path) -> ElfFacts:
    """The facts of an ELF file on disk."""
    with path.open("rb") as file:
        descriptor = file.fileno()
        size = os.fstat(descriptor).st_size

        def read_at(offset: int, length: int) -> bytes:
            return os.pread(descriptor, length, offset)

        try:
            facts = parse_elf(read_at, size, lambda _: True)
        except DamagedElfError as error:
            raise DamagedElfError(
                f"{path} is not a valid ELF file: {error.cause}.", "Build or download it again."
            ) from error
        fatbins = FatbinFinder(size)
        while chunk := file.read(CHUNK_BYTES):
            fatbins.feed(chunk)
        return replace(facts, cuda=fatbins.facts(Image(read_at, size)))


def facts_of(binary: Path) -> ElfFacts:
    """Empty for a file that is damaged or not ELF: on those, the loader has the last word."""
    try:
        return read_elf(binary)
    except DamagedElfError:
        return ElfFacts(machine="", kind="data")


def parse_elf(read_at: ReadAt, size: int, at_hand: IsAtHand | None = None) -> ElfFacts:
    """The facts in the loader's tables, and in the constructors that are `at_hand`. No GPU code."""
    image = Image(read_at, size)
    machine = machine_name(image.machine, image.bits, image.little_endian, image.flags)
    if _is_data(image, machine):
        return ElfFacts(machine, "data")
    _check_loadable(image)

    dynamic = Dynamic(image, image.segment(_PT_DYNAMIC))
    symbols = read_symbols(image, dynamic)
    interpreter = _interpreter(image)
    is_program = (
        image.type == _ET_EXEC
        or dynamic[Tag.FLAGS_1] & _DF_1_PIE
        # Older linkers mark no PIE, and some libraries have an interpreter so that they can run.
        or (interpreter and Tag.DEBUG in dynamic)
    )
    tls = image.segment(_PT_TLS)
    return ElfFacts(
        machine=machine,
        kind="program" if is_program else "library",
        for_linux=image.os_abi in _LINUX_ABIS and not _names_another_system(image),
        position_independent=image.type == _ET_DYN,
        refuses_dlopen=image.type == _ET_EXEC
        or bool(dynamic[Tag.FLAGS_1] & (_DF_1_NOOPEN | _DF_1_PIE)),
        headers_moved=image.headers_moved,
        interpreter=interpreter,
        soname=dynamic.name(Tag.SONAME),
        needed=_within_limit(dynamic.names(Tag.NEEDED), "needed libraries"),
        rpath=_folders(dynamic.name(Tag.RPATH)),
        runpath=_folders(dynamic.name(Tag.RUNPATH)),
        has_runpath=Tag.RUNPATH in dynamic,
        imports=frozenset(symbols.imports),
        required_imports=frozenset(symbols.required_imports),
        exports=frozenset(symbols.exports),
        version_needs=read_version_needs(image, dynamic, symbols.by_version),
        versions_defined=read_versions_defined(image, dynamic),
        segments=tuple(image.loads),
        stack=_stack(image.segment(_PT_GNU_STACK)),
        tls_size=tls.memory_size if tls else 0,
        uses_static_tls=symbols.uses_static_tls,
        static_tls_imports=frozenset(symbols.static_tls_imports),
        text_relocations=Tag.TEXTREL in dynamic or bool(dynamic[Tag.FLAGS] & _DF_TEXTREL),
        packed_relocations=Tag.RELR in dynamic,
        tables_beyond_segments=image.reads_beyond_segments,
        flushes_subnormals=at_hand is not None
        and not is_program
        and flushes_subnormals(image, dynamic, machine, at_hand),
        isa_level=_isa_level(image) if machine == "x86_64" else None,
    )


def _is_data(image: Image, machine: str) -> bool:
    # objcopy --only-keep-debug leaves the segments in place, but empties them.
    dynamic = image.segment(_PT_DYNAMIC)
    is_debug_file = (
        dynamic is not None
        and dynamic.file_size == 0
        and all(load.file_size < load.memory_size for load in image.loads)
    )
    if image.type in (_ET_REL, _ET_CORE) or image.machine in ACCELERATORS or is_debug_file:
        return True
    # Firmware and other devices' code come in ELF too, with nothing that Linux would look for.
    is_bare = not any(map(image.segment, (_PT_DYNAMIC, _PT_INTERP, _PT_GNU_STACK, _PT_NOTE)))
    return is_bare and (machine not in _USUAL_MACHINES or image.type not in (_ET_EXEC, _ET_DYN))


def _check_loadable(image: Image) -> None:
    if image.type not in (_ET_EXEC, _ET_DYN):
        raise DamagedElfError(f"its type, {image.type}, is neither a program nor a library")
    if not image.is_standard:
        raise DamagedElfError("the file header has an unknown version, or stray bytes")
    if not image.loads:
        raise DamagedElfError("it has no loadable segment")
    if image.type == _ET_DYN and not image.segment(_PT_DYNAMIC):
        raise DamagedElfError("it is a shared object with no dynamic segment")
    for load in image.loads:
        if load.file_size:
            image.require_inside(load.offset, load.file_size, "a loadable segment")


def _interpreter(image: Image) -> str | None:
    if not (segment := image.segment(_PT_INTERP)):
        return None
    raw = image.read(segment.offset, min(segment.file_size, _MAX_PATH_BYTES), "the interpreter")
    return raw.partition(b"\0")[0].decode("utf-8", "surrogateescape")


def _folders(search_path: str | None) -> tuple[str, ...]:
    return _within_limit(tuple(search_path.split(":")), "rpath entries") if search_path else ()


def _within_limit(names: tuple[str, ...], what: str) -> tuple[str, ...]:
    """The search tries every library in every folder."""
    if len(names) > _MAX_SEARCH_ITEMS:
        raise DamagedElfError(f"it has {len(names)} {what}; the limit is {_MAX_SEARCH_ITEMS}")
    return names


def _stack(segment: Segment | None) -> Literal["plain", "executable", "unstated"]:
    if segment is None:
        return "unstated"
    return "executable" if segment.flags & _PF_X else "plain"


def _names_another_system(image: Image) -> bool:
    """Some systems leave the header's ABI byte as Linux does, and link no libc by name."""
    notes = [segment for segment in image.segments if segment.type == _PT_NOTE]
    for note in notes[:_MAX_NOTE_SEGMENTS]:
        with suppress(DamagedElfError):  # the loader needs no note
            raw = image.read(note.offset, min(note.file_size, _MAX_NOTE_BYTES), "a note")
            if _OTHER_OWNER.search(raw):
                return True
    return False


def _isa_level(image: Image) -> int | None:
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
