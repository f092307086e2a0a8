"""Read an ELF file into `ElfFacts`, from the tables that the dynamic loader reads."""

import os
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from buildkit.binary.elf_layout import (
    DT,
    MAX_TABLE_BYTES,
    DamagedElfError,
    Dynamic,
    ElfFile,
    IsAtHand,
    ReadAt,
)
from buildkit.binary.facts import ACCELERATORS, ElfFacts, Segment, machine_name
from buildkit.binary.fatbins import FatbinFinder
from buildkit.binary.symbols import read_symbols, read_version_needs, read_versions_defined
from buildkit.binary.zips import CHUNK_BYTES, file_reader

Read = Callable[[int, int], bytes]
"""Takes an address and a length, and returns nothing for a part that is not at hand."""

_ET_REL, _ET_EXEC, _ET_DYN, _ET_CORE = 1, 2, 3, 4
_PT_DYNAMIC, _PT_INTERP, _PT_TLS = 2, 3, 7
_PT_GNU_STACK = 0x6474E551
_PF_X = 1
_DF_TEXTREL, _DF_1_NOOPEN, _DF_1_PIE = 4, 0x40, 0x08000000
_DF_NOW, _DF_1_NOW = 8, 1
_USUAL_MACHINES = ("x86_64", "aarch64")
_LINUX_ABIS = (0, 3)
_MAX_SEARCH_ITEMS = 2000
_MAX_PATH_BYTES = 4096
_PT_NOTE, _PT_GNU_PROPERTY = 4, 0x6474E553
_NT_GNU_PROPERTY, _X86_ISA_NEEDED = 5, 0xC0008002
_MAX_NOTE_BYTES = 1 << 16
_MAX_NOTE_SEGMENTS = 8
_OTHER_OWNER = re.compile(rb"(?:Android|DragonFly|(?:Free|Net|Open)BSD)\0")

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


def read_elf(path: Path) -> ElfFacts:
    """Return the facts of an ELF file on disk. Finding its GPU code takes reading all of it."""
    with path.open("rb") as file:
        read_at, size = file_reader(file), os.fstat(file.fileno()).st_size
        try:
            facts = parse_elf(read_at, size, lambda _: True)
        except DamagedElfError as error:
            raise DamagedElfError(
                f"{path} is not a valid ELF file: {error.cause}.", "Build or download it again."
            ) from error
        fatbins = FatbinFinder(size)
        while chunk := file.read(CHUNK_BYTES):
            fatbins.feed(chunk)
        return replace(facts, cuda=fatbins.facts(ElfFile(read_at, size)))


def read_elf_tables(binary: Path) -> ElfFacts:
    """Return what the loader's tables say of a file on disk, without reading the rest of it.

    The facts are empty if it is damaged or not ELF, so that the real loader can report that.
    """
    with binary.open("rb") as file, suppress(DamagedElfError):
        return parse_elf(file_reader(file), os.fstat(file.fileno()).st_size)
    return ElfFacts(machine="", kind="data")


def parse_elf(read_at: ReadAt, size: int, at_hand: IsAtHand | None = None) -> ElfFacts:
    """Return the facts in the loader's tables, and in the constructors that are `at_hand`.

    It does not look for GPU code.
    """
    elf = ElfFile(read_at, size)
    machine = machine_name(elf.machine, elf.bits, elf.little_endian, elf.flags)
    if _is_data(elf, machine):
        return ElfFacts(machine, "data")
    _check_loadable(elf)

    dynamic = Dynamic(elf, elf.segment(_PT_DYNAMIC))
    symbols = read_symbols(elf, dynamic)
    interpreter = _interpreter(elf)
    is_program = (
        elf.type == _ET_EXEC
        or dynamic[DT.FLAGS_1] & _DF_1_PIE
        # Older linkers mark no PIE, and some libraries have an interpreter so that they can run.
        or (interpreter and DT.DEBUG in dynamic)
    )
    tls = elf.segment(_PT_TLS)
    return ElfFacts(
        machine=machine,
        kind="program" if is_program else "library",
        for_linux=elf.os_abi in _LINUX_ABIS and not _names_another_system(elf),
        position_independent=elf.type == _ET_DYN,
        refuses_dlopen=elf.type == _ET_EXEC
        or bool(dynamic[DT.FLAGS_1] & (_DF_1_NOOPEN | _DF_1_PIE)),
        headers_moved=elf.headers_moved,
        interpreter=interpreter,
        soname=dynamic.name(DT.SONAME),
        needed=_within_limit(dynamic.names(DT.NEEDED), "needed libraries"),
        rpath=_folders(dynamic.name(DT.RPATH)),
        runpath=_folders(dynamic.name(DT.RUNPATH)),
        has_runpath=DT.RUNPATH in dynamic,
        imports=frozenset(symbols.imports),
        required_imports=frozenset(symbols.required_imports),
        exports=frozenset(symbols.exports),
        version_needs=read_version_needs(elf, dynamic, symbols.by_version),
        versions_defined=read_versions_defined(elf, dynamic),
        segments=tuple(elf.loads),
        stack=_stack(elf.segment(_PT_GNU_STACK)),
        tls_size=tls.memory_size if tls else 0,
        uses_static_tls=symbols.uses_static_tls,
        static_tls_imports=frozenset(symbols.static_tls_imports),
        text_relocations=DT.TEXTREL in dynamic or bool(dynamic[DT.FLAGS] & _DF_TEXTREL),
        packed_relocations=DT.RELR in dynamic,
        relocations_apart=bool(dynamic[DT.RELASZ] and dynamic[DT.PLTRELSZ])
        and bool(not is_program or dynamic[DT.FLAGS] & _DF_NOW or dynamic[DT.FLAGS_1] & _DF_1_NOW)
        and dynamic[DT.RELA] + dynamic[DT.RELASZ] - dynamic[DT.JMPREL]
        not in (0, dynamic[DT.PLTRELSZ]),
        marks_plt=machine == "x86_64" and DT.X86_64_PLT in dynamic,
        tables_beyond_segments=elf.reads_beyond_segments,
        flushes_subnormals=at_hand is not None
        and not is_program
        and _flushes_subnormals(elf, dynamic, machine, at_hand),
        isa_level=_isa_level(elf) if machine == "x86_64" else None,
    )


def _is_data(elf: ElfFile, machine: str) -> bool:
    """Whether no Linux loader is meant to load the file."""
    # objcopy --only-keep-debug leaves the segments in place, but empties them.
    dynamic = elf.segment(_PT_DYNAMIC)
    is_debug_file = (
        dynamic is not None
        and dynamic.file_size == 0
        and all(load.file_size < load.memory_size for load in elf.loads)
    )
    if elf.type in (_ET_REL, _ET_CORE) or elf.machine in ACCELERATORS or is_debug_file:
        return True
    # Firmware and other devices' code come in ELF too, with nothing that Linux would look for.
    is_bare = not any(map(elf.segment, (_PT_DYNAMIC, _PT_INTERP, _PT_GNU_STACK, _PT_NOTE)))
    return is_bare and (machine not in _USUAL_MACHINES or elf.type not in (_ET_EXEC, _ET_DYN))


def _check_loadable(elf: ElfFile) -> None:
    if elf.type not in (_ET_EXEC, _ET_DYN):
        raise DamagedElfError(f"its type, {elf.type}, is neither a program nor a library")
    if not elf.is_standard:
        raise DamagedElfError("the file header has an unknown version, or stray bytes")
    if not elf.loads:
        raise DamagedElfError("it has no loadable segment")
    if elf.type == _ET_DYN and not elf.segment(_PT_DYNAMIC):
        raise DamagedElfError("it is a shared object with no dynamic segment")
    for load in elf.loads:
        if load.file_size:
            elf.require_inside(load.offset, load.file_size, "a loadable segment")


def _interpreter(elf: ElfFile) -> str | None:
    if not (segment := elf.segment(_PT_INTERP)):
        return None
    raw = elf.read(segment.offset, min(segment.file_size, _MAX_PATH_BYTES), "the interpreter")
    return raw.partition(b"\0")[0].decode("utf-8", "surrogateescape")


def _folders(search_path: str | None) -> tuple[str, ...]:
    return _within_limit(tuple(search_path.split(":")), "rpath entries") if search_path else ()


def _within_limit(names: tuple[str, ...], what: str) -> tuple[str, ...]:
    """Return `names`, or fail if there are too many to try every library in every folder."""
    if len(names) > _MAX_SEARCH_ITEMS:
        raise DamagedElfError(f"it has {len(names)} {what}; the limit is {_MAX_SEARCH_ITEMS}")
    return names


def _stack(segment: Segment | None) -> Literal["plain", "executable", "unstated"]:
    if segment is None:
        return "unstated"
    return "executable" if segment.flags & _PF_X else "plain"


def _names_another_system(elf: ElfFile) -> bool:
    """Whether a note names Android or a BSD, whose headers may look just like Linux's."""
    notes = [segment for segment in elf.segments if segment.type == _PT_NOTE]
    for note in notes[:_MAX_NOTE_SEGMENTS]:
        with suppress(DamagedElfError):  # the loader needs no note
            raw = elf.read(note.offset, min(note.file_size, _MAX_NOTE_BYTES), "a note")
            if _OTHER_OWNER.search(raw):
                return True
    return False


def _isa_level(elf: ElfFile) -> int | None:
    """Return the x86-64 level that the file is marked as needing, if it is above the first."""
    segment = elf.segment(_PT_GNU_PROPERTY) or next(
        (note for note in elf.segments if note.type == _PT_NOTE and note.align == 8), None
    )
    if segment is None:
        return None
    notes = elf.read(segment.offset, min(segment.file_size, _MAX_NOTE_BYTES), "a note")
    for kind, value in _gnu_properties(elf, notes):
        if kind == _X86_ISA_NEEDED and (level := (value & 0xF).bit_length()) > 1:
            return level
    return None


def _gnu_properties(elf: ElfFile, notes: bytes) -> Iterator[tuple[int, int]]:
    """Yield the type and first word of each property. All are padded to 8 bytes."""
    three_words = elf.layout("III")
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


def _flushes_subnormals(elf: ElfFile, dynamic: Dynamic, machine: str, at_hand: IsAtHand) -> bool:
    """Whether a constructor turns on flush-to-zero, as linking with -ffast-math makes one do."""
    if not (flushing := _FLUSHING.get(machine)):
        return False

    def read(address: int, length: int) -> bytes:
        offset, _ = elf.place_of(address, "a constructor")
        return elf.read_up_to(address, length, "a constructor") if at_hand(offset) else b""

    with suppress(DamagedElfError):  # this fact is too small to decide that a file is damaged
        starts = filter(None, _last_constructors(elf, dynamic, read))
        return any(flushing.match(read(start, _CODE_BYTES)) for start in starts)
    return False


def _last_constructors(elf: ElfFile, dynamic: Dynamic, read: Read) -> Iterator[int]:
    """Yield the addresses of the last few functions in DT_INIT_ARRAY."""
    if not (length := min(dynamic[DT.INIT_ARRAYSZ], _LAST_CONSTRUCTORS * _SLOT)):
        return
    first = dynamic[DT.INIT_ARRAY] + dynamic[DT.INIT_ARRAYSZ] - length
    slots = elf.numbers("Q", read(first, length))
    yield from slots
    if not any(slots) and slots and dynamic[DT.RELACOUNT]:
        # lld leaves the slots empty, and has each address only in the slot's relocation.
        for slot in range(first, first + length, _SLOT):
            yield _relative_relocation(elf, dynamic, read, slot)


def _relative_relocation(elf: ElfFile, dynamic: Dynamic, read: Read, place: int) -> int:
    """Return the address that is written to `place`, or 0. Linkers sort these by place."""

    def row(index: int) -> Sequence[int]:
        raw = read(dynamic[DT.RELA] + index * _RELOCATION, _RELOCATION)
        return elf.numbers("Q", raw.ljust(_RELOCATION, b"\0"))

    count = min(dynamic[DT.RELACOUNT], MAX_TABLE_BYTES // _RELOCATION)
    found, _, address = row(bisect_left(range(count - 1), place, key=lambda index: row(index)[0]))
    return address if found == place else 0
