"""Zip archives, checked and inflated by ISA-L, which is about three times as fast as zlib.

Reading a compressed file at any offset, in bounded memory and nearly always in one pass.
"""

import io
import os
import posixpath
import re
import struct
import tempfile
import zipfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from isal import igzip_lib, isal_zlib

from buildkit.binary.elf_layout import ReadAt
from buildkit.core.errors import InputError, UnavailableError

CHUNK_BYTES = 1 << 20
KEPT_AT_START = 24 << 20
_KEPT_BEHIND = 16 << 20

Chunks = Callable[[], Iterator[bytes]]
"""Starts a pass over a file. Every pass yields the same chunks, none of them empty."""

MAX_MEMBERS = 1_000_000
MAX_UNPACKED_BYTES = 64 << 30
MAX_NESTED_BYTES = 2 << 30
MAX_NESTING = 4

_LOCAL_HEADER = struct.Struct("<4s2xH18xHH")
_ZIP64_END = re.compile(rb"PK\x06\x06.{28}(.{8}).{16}PK\x06\x07", re.DOTALL)
_ZIP64_END_BYTES = 98 + 0xFFFF  # with the longest comment
_ENCRYPTED, _UTF8 = 1, 0x800
_NESTED_IN_MEMORY = 16 << 20
_INPUT_BYTES = 1 << 19
_ZIPFILE_ERRORS = (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, OSError)


class Stream:
    """Keeps the start of a file and what was read last.

    Linkers put the loader's tables at the start, and patchelf moves them to the end, beside the
    dynamic segment. Anything else costs another pass. `observers` see each byte once.
    """

    def __init__(self, chunks: Chunks, observers: Sequence[Callable[[bytes], object]] = ()) -> None:
        self._restart = chunks
        self._observers = list(observers)
        self._observed = 0
        self._rewind()

    def add_observer(self, observe: Callable[[bytes], object]) -> None:
        """For one that is chosen by the start of the file, before any more has been read."""
        for _, chunk in self._first:
            observe(chunk)
        self._observers.append(observe)

    def read_at(self, offset: int, length: int) -> bytes:
        end = offset + length
        if self._has_dropped(offset, end):
            self._rewind()
        pieces = [
            chunk[max(offset - start, 0) : end - start]
            for start, chunk in (*self._first, *self._latest)
            if start < end and offset < start + len(chunk)
        ]
        while (start := self._position) < end and (chunk := self._advance()):
            self._keep(start, chunk)
            pieces.append(chunk[max(offset - start, 0) : end - start])
        return b"".join(pieces)

    def is_at_hand(self, offset: int) -> bool:
        """Whether reading there costs no further pass."""
        return not self._has_dropped(offset, offset + 1)

    def finish(self) -> None:
        """Read to the end, where the checksum is. Nothing can be read after this."""
        self._first.clear()
        self._latest.clear()
        while self._advance():
            pass

    def _rewind(self) -> None:
        self._pass = self._restart()
        self._position = 0
        self._first: list[tuple[int, bytes]] = []
        self._latest: deque[tuple[int, bytes]] = deque()

    def _has_dropped(self, offset: int, end: int) -> bool:
        if not self._latest:
            return False
        start, chunk = self._first[-1]
        return max(offset, start + len(chunk)) < min(end, self._latest[0][0])

    def _keep(self, start: int, chunk: bytes) -> None:
        if start < KEPT_AT_START:
            self._first.append((start, chunk))
            return
        self._latest.append((start, chunk))
        while start - self._latest[0][0] > _KEPT_BEHIND:
            self._latest.popleft()

    def _advance(self) -> bytes:
        chunk = next(self._pass, b"")
        self._position += len(chunk)
        if self._position > self._observed:
            self._observed = self._position
            for observe in self._observers:
                observe(chunk)
        return chunk


@dataclass
class _Allowance:
    """Shared by an archive and all that are nested in it."""

    members: int = MAX_MEMBERS
    size: int = MAX_UNPACKED_BYTES


class Zip:
    """An archive that several threads can read at once."""

    def __init__(self, label: str, file: BinaryIO, read_at: ReadAt, outer: "Zip | None") -> None:
        self.label = label
        self._read_at = read_at
        self._depth: int = outer._depth + 1 if outer else 0
        self._allowance: _Allowance = outer._allowance if outer else _Allowance()
        self._size = file.seek(0, os.SEEK_END)
        if self._declared_count() > MAX_MEMBERS:  # before zipfile spends minutes listing them
            raise self._too_large(f"more than {MAX_MEMBERS:,} files")
        try:
            with zipfile.ZipFile(file) as directory:
                entries = directory.infolist()
        except _ZIPFILE_ERRORS as error:
            raise self._damaged(f"its list of files cannot be read ({error})") from error
        self._charge(entries)
        self._check_placement(entries)
        self.members: dict[str, zipfile.ZipInfo] = {}
        for entry in entries:
            self._add(entry)

    def read(self, name: str) -> bytes:
        return b"".join(self.chunks(name))

    @contextmanager
    def nested(self, name: str) -> Iterator["Zip"]:
        """An archive within this one. A large one is unpacked to disk, to keep memory bounded."""
        label, size = f"{self.label}!/{name}", self.members[name].file_size
        if self._depth >= MAX_NESTING:
            raise self._too_large(f"archives nested more than {MAX_NESTING} deep")
        if size > MAX_NESTED_BYTES:
            raise self._too_large(f"a nested archive of over {MAX_NESTED_BYTES >> 30} GiB")
        if size <= _NESTED_IN_MEMORY:
            yield zip_from_bytes(label, self.read(name), self)
            return
        with ExitStack() as stack:
            try:
                file = stack.enter_context(tempfile.TemporaryFile())
                file.writelines(self.chunks(name))
                file.flush()
            except OSError as error:
                raise UnavailableError(
                    f"Cannot unpack {label} into a temporary file: {error.strerror}.",
                    f"Set TMPDIR to a folder with {size >> 20} MiB of free space.",
                ) from error
            yield _zip_from_file(label, file, self)

    def chunks(self, name: str) -> Iterator[bytes]:
        entry = self.members[name]
        size = checksum = 0
        try:
            for chunk in self._unpack(entry):
                size += len(chunk)
                if size > entry.file_size:
                    break
                checksum = isal_zlib.crc32(chunk, checksum)
                yield chunk
        except igzip_lib.IsalError as error:  # type: ignore[misc]  # isal's stub is wrong
            raise self._damaged(f"{name} cannot be inflated") from error
        if (size, checksum) != (entry.file_size, entry.CRC):
            raise self._damaged(f"{name} does not match its recorded size and checksum")

    def _unpack(self, entry: zipfile.ZipInfo) -> Iterator[bytes]:
        header = self._read_at(entry.header_offset, _LOCAL_HEADER.size)
        magic, flags, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        raw_name = self._read_at(entry.header_offset + _LOCAL_HEADER.size, name_length)
        name = raw_name.decode("utf-8" if flags & _UTF8 else "cp437", "surrogateescape")
        if magic != b"PK\3\4" or name != entry.orig_filename:
            raise self._damaged(f"{entry.filename} is not where the list of files says")
        start = entry.header_offset + _LOCAL_HEADER.size + name_length + extra_length
        end = start + entry.compress_size
        places = range(start, end, _INPUT_BYTES)
        blocks = (self._read_at(place, min(_INPUT_BYTES, end - place)) for place in places)
        if entry.compress_type == zipfile.ZIP_STORED:
            return blocks
        return _inflate(blocks, min(CHUNK_BYTES, entry.file_size + 1))

    def _declared_count(self) -> int:
        """The number of files in the ZIP64 end record; an archive without one has few."""
        length = min(self._size, _ZIP64_END_BYTES)
        record = _ZIP64_END.search(self._read_at(self._size - length, length))
        return int.from_bytes(record[1], "little") if record else 0

    def _add(self, entry: zipfile.ZipInfo) -> None:
        name = posixpath.normpath(entry.orig_filename)
        if name.startswith("/") or ".." in entry.orig_filename.replace("\\", "/").split("/"):
            raise self._unsafe(f"the name {entry.orig_filename!r} leads out of the archive")
        if entry.orig_filename.endswith("/"):
            return
        if name == "." or "\0" in name:
            raise self._unsafe(f"{entry.orig_filename!r} cannot be the name of a file")
        # Fat jars repeat names, and Java reads the last. Installers disagree on a wheel that does.
        earlier = self.members.get(name)
        if earlier and (self.label.lower().endswith(".whl") or earlier.filename != entry.filename):
            raise self._unsafe(f"it holds {name!r} twice")
        if entry.flag_bits & _ENCRYPTED:
            raise self._unsafe(f"{name!r} is encrypted")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise self._unsafe(f"{name!r} is compressed by another method than deflate")
        self.members[name] = entry

    def _charge(self, entries: list[zipfile.ZipInfo]) -> None:
        self._allowance.members -= len(entries)
        self._allowance.size -= sum(entry.file_size for entry in entries)
        if self._allowance.members < 0:
            raise self._too_large(f"more than {MAX_MEMBERS:,} files")
        if self._allowance.size < 0:
            raise self._too_large(f"more than {MAX_UNPACKED_BYTES >> 30} GiB when unpacked")

    def _check_placement(self, entries: list[zipfile.ZipInfo]) -> None:
        free = 0
        for entry in sorted(entries, key=lambda entry: entry.header_offset):
            end = entry.header_offset + _LOCAL_HEADER.size + entry.compress_size
            if entry.header_offset < free or end > self._size:
                raise self._damaged(f"{entry.filename} overlaps another file, or the archive's end")
            free = end

    def _damaged(self, why: str) -> InputError:
        return InputError(f"{self.label} is damaged: {why}.", "Download or build it again.")

    def _unsafe(self, why: str) -> InputError:
        return InputError(f"{self.label} cannot be unpacked: {why}.", "Pack it again.")

    def _too_large(self, what: str) -> InputError:
        return InputError(
            f"{self.label} holds {what}, which is past buildkit's limit.",
            "If you trust it, unpack it and audit the folder.",
        )


@contextmanager
def open_zip(path: Path) -> Iterator[Zip]:
    with path.open("rb") as file:
        yield _zip_from_file(str(path), file, None)


def _zip_from_file(label: str, file: BinaryIO, outer: Zip | None) -> Zip:
    descriptor = file.fileno()
    return Zip(label, file, lambda start, length: os.pread(descriptor, length, start), outer)


def zip_from_bytes(label: str, content: bytes, outer: Zip | None = None) -> Zip:
    return Zip(label, io.BytesIO(content), lambda at, length: content[at : at + length], outer)


def _inflate(blocks: Iterator[bytes], most: int) -> Iterator[bytes]:
    inflater = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_DEFLATE)
    while not inflater.eof:
        block = next(blocks, b"") if inflater.needs_input else b""
        if chunk := inflater.decompress(block, most):
            yield chunk
        elif not block:
            return
