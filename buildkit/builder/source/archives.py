"""Read and unpack source archives, within limits. A member that would land outside is refused."""

import calendar
import gzip
import io
import lzma
import os
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from buildkit.core.errors import InputError
from buildkit.core.files import NESTING, TEXT_BYTES, exceeded, too_deep

# Extraction filters came with 3.11.4, and Debian 12 has 3.11.2.
if TYPE_CHECKING or sys.version_info >= (3, 11, 4):
    import tarfile
else:
    from backports import tarfile

_Member = tuple[str, int, tarfile.TarInfo | zipfile.ZipInfo]
_MAX_MEMBERS = 500_000
_MAX_UNPACKED_GIB = 16
_CORRUPTION_ERRORS = (
    *(tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile),
    *(zlib.error, lzma.LZMAError, EOFError, KeyError),
    *(MemoryError, RecursionError),  # from a header of an absurd size, or a chain of headers
)


def unpack(path: Path, folder: Path) -> Path:
    """Unpack into `folder` with the dates that the archive gives, and return the tree's top."""
    with _open_archive(path) as archive:
        for name in (PurePosixPath(name) for name, *_ in _members(path, archive)):
            if name.is_absolute() or ".." in name.parts:
                raise _unsafe(path, f"'{name}' escapes its folder")
        folder.mkdir(parents=True)
        if isinstance(archive, zipfile.ZipFile):
            for member in archive.infolist():
                written = Path(archive.extract(member, folder))
                if member.external_attr >> 16 & 0o100:
                    written.chmod(0o755)
                with suppress(ValueError):  # some tools write a month of 0
                    os.utime(written, (calendar.timegm(member.date_time),) * 2)
        else:
            archive.extractall(folder, filter="data")
    entries = list(folder.iterdir())
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else folder


def read_top_file(path: Path, name: str, or_in: str = ".") -> bytes:
    """Return the file that matches the pattern `name` in the archive's top folder, or b"".

    It may also be in a subfolder that matches `or_in`.
    """

    def is_wanted(member: str) -> bool:
        below = PurePosixPath("/", *PurePosixPath(member).parts[1:])
        return below.match(f"/{name}") or below.match(f"/{or_in}/{name}")

    with _open_archive(path) as archive:
        for found, size, member in _members(path, archive):
            if not is_wanted(found):
                continue
            if size > TEXT_BYTES:
                raise exceeded(f"{found} in {path}", f"{TEXT_BYTES >> 20} MiB for a text file")
            if isinstance(archive, zipfile.ZipFile):
                return archive.read(found)
            if isinstance(member, tarfile.TarInfo) and member.isfile():
                return (archive.extractfile(member) or io.BytesIO()).read()
    return b""


def member_names(path: Path) -> list[str]:
    with _open_archive(path) as archive:
        return [name for name, *_ in _members(path, archive)]


@contextmanager
def _open_archive(path: Path) -> Iterator[tarfile.TarFile | zipfile.ZipFile]:
    """Open a tar or zip archive, and turn any sign of damage in the block into InputError."""
    try:
        with path.open("rb") as file:
            if not any(file.read(512)):  # lzma would read gigabytes of zeros as empty streams
                raise tarfile.ReadError("it is empty, or starts with zeros")
        # Tar first: is_zipfile also accepts a tar whose last member is a zip.
        if not tarfile.is_tarfile(path) and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as zipped:
                yield zipped
        else:
            with tarfile.open(path) as tarred:
                yield tarred
    except tarfile.FilterError as error:
        raise _unsafe(path, str(error)) from error
    except _CORRUPTION_ERRORS as error:
        raise InputError(
            f"{path} is damaged, or is not a source archive: {str(error).partition(chr(10))[0]}",
            "Get the file again, or name a project's folder.",
        ) from error


def _members(path: Path, archive: tarfile.TarFile | zipfile.ZipFile) -> Iterator[_Member]:
    """Yield each member's name, size and header, and fail at the first that passes a limit."""
    total = 0
    for count, member in enumerate(_headers(archive), 1):
        name, size, _ = member
        if (total := total + size) > _MAX_UNPACKED_GIB << 30:
            raise exceeded(path, f"{_MAX_UNPACKED_GIB} GiB for an unpacked source")
        if count > _MAX_MEMBERS:
            raise exceeded(path, f"{_MAX_MEMBERS:,} files in a source archive")
        if name.count("/") > NESTING:
            raise too_deep(path)
        yield member


def _headers(archive: tarfile.TarFile | zipfile.ZipFile) -> Iterator[_Member]:
    if isinstance(archive, zipfile.ZipFile):
        return ((each.filename, each.file_size, each) for each in archive.infolist())
    return ((each.name, each.size, each) for each in archive)


def _unsafe(path: Path, reason: str) -> InputError:
    return InputError(
        f"{path} has an unsafe member: {reason}.",
        "Do not trust this archive; get it from its publisher.",
    )
