"""Read untrusted zip archives, with ISA-L, which inflates three times as fast as zlib."""

import io
import os
import posixpath
import re
import struct
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from isal import igzip_lib, isal_zlib

from buildkit.binary.elf_layout import ReadAt
from buildkit.core.errors import InputError, UnavailableError

CHUNK_BYTES = 1 << 20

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


@contextmanager
def open_zip(path: Path) -> Iterator["Zip"]:
    """Open an archive. Fail if it is damaged, unsafe to unpack, or over the limits."""
    with path.open("rb") as file:
        yield Zip(str(path), file, file_reader(file), None)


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
        """Open an archive within this one. A large one goes to disk, to keep memory bounded."""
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
            yield Zip(label, file, file_reader(file), self)

    def chunks(self, name: str) -> Iterator[bytes]:
        """Yield a member's contents, and fail at the end if its size or checksum is wrong."""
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
        if entry.compress_type == zipfile.ZIP_STORED:
            return self.as_stored(entry)
        return _inflate(self.as_stored(entry), min(CHUNK_BYTES, entry.file_size + 1))

    def as_stored(self, entry: zipfile.ZipInfo) -> Iterator[bytes]:
        """Yield an entry's bytes as they lie in the archive, neither inflated nor checked."""
        header = self._read_at(entry.header_offset, _LOCAL_HEADER.size)
        magic, flags, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        raw_name = self._read_at(entry.header_offset + _LOCAL_HEADER.size, name_length)
        name = raw_name.decode("utf-8" if flags & _UTF8 else "cp437", "surrogateescape")
        if magic != b"PK\3\4" or name != entry.orig_filename:
            raise self._damaged(f"{entry.filename} is not where the list of files says")
        start = entry.header_offset + _LOCAL_HEADER.size + name_length + extra_length
        end = start + entry.compress_size
        places = range(start, end, _INPUT_BYTES)
        return (self._read_at(place, min(_INPUT_BYTES, end - place)) for place in places)

    def _declared_count(self) -> int:
        """Return the number of files in the ZIP64 end record. Archives without one have few."""
        length = min(self._size, _ZIP64_END_BYTES)
        record = _ZIP64_END.search(self._read_at(self._size - length, length))
        return int.from_bytes(record[1], "little") if record else 0

    def _add(self, entry: zipfile.ZipInfo) -> None:
        """List an entry among the `members`, or fail if it is not safe to unpack."""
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
        """Count the entries against the limits, and fail if those are passed."""
        self._allowance.members -= len(entries)
        self._allowance.size -= sum(entry.file_size for entry in entries)
        if self._allowance.members < 0:
            raise self._too_large(f"more than {MAX_MEMBERS:,} files")
        if self._allowance.size < 0:
            raise self._too_large(f"more than {MAX_UNPACKED_BYTES >> 30} GiB when unpacked")

    def _check_placement(self, entries: list[zipfile.ZipInfo]) -> None:
        """Fail if entries overlap, as those of a zip bomb do."""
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


@dataclass
class _Allowance:
    """What is left of the limits, for an archive and all that are nested in it."""

    members: int = MAX_MEMBERS
    size: int = MAX_UNPACKED_BYTES


def file_reader(file: BinaryIO) -> ReadAt:
    """Return a function that reads an open file at any offset, from any thread."""
    descriptor = file.fileno()
    return lambda offset, length: os.pread(descriptor, length, offset)


def zip_from_bytes(label: str, content: bytes, outer: Zip | None = None) -> Zip:
    """Open an archive that is in memory. `label` names it in errors."""
    return Zip(label, io.BytesIO(content), lambda at, length: content[at : at + length], outer)


def _inflate(blocks: Iterator[bytes], most: int) -> Iterator[bytes]:
    inflater = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_DEFLATE)
    while not inflater.eof:
        block = next(blocks, b"") if inflater.needs_input else b""
        if chunk := inflater.decompress(block, most):
            yield chunk
        elif not block:
            return
