"""Unpacking source archives, and refusing any member that would land outside."""

import gzip
import lzma
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from buildkit.core.errors import InputError

# Extraction filters came with 3.11.4, and Debian 12 has 3.11.2.
if TYPE_CHECKING or sys.version_info >= (3, 11, 4):
    import tarfile
else:
    from backports import tarfile

_DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile),
    *(zlib.error, lzma.LZMAError, EOFError, KeyError),
)


@contextmanager
def _reading(path: Path) -> Iterator[tarfile.TarFile | zipfile.ZipFile]:
    try:
        # Tar first: is_zipfile also accepts a tar whose last member is a zip.
        if not tarfile.is_tarfile(path) and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as zipped:
                yield zipped
        else:
            with tarfile.open(path) as tarred:
                yield tarred
    except tarfile.FilterError as error:
        raise _unsafe(path, str(error)) from error
    except _DAMAGE as error:
        raise InputError(
            f"{path} is damaged, or is not a source archive: {str(error).partition(chr(10))[0]}",
            "Get the file again, or name a project's folder.",
        ) from error


def unpack(path: Path, folder: Path) -> Path:
    """Unpack into `folder`, and return the top of the tree."""
    with _reading(path) as archive:
        names = archive.namelist() if isinstance(archive, zipfile.ZipFile) else archive.getnames()
        for name in map(PurePosixPath, names):
            if name.is_absolute() or ".." in name.parts:
                raise _unsafe(path, f"'{name}' escapes its folder")
        folder.mkdir(parents=True)
        if isinstance(archive, zipfile.ZipFile):
            for member in archive.infolist():
                written = Path(archive.extract(member, folder))
                if member.external_attr >> 16 & 0o100:
                    written.chmod(0o755)
        else:
            archive.extractall(folder, filter="data")
    entries = list(folder.iterdir())
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else folder


def read_top_file(path: Path, name: str, or_in: str = ".") -> bytes:
    """A file in the archive's top folder or a folder of that, or nothing. `name` is a pattern."""

    def is_wanted(member: str) -> bool:
        below = PurePosixPath("/", *PurePosixPath(member).parts[1:])
        return below.match(f"/{name}") or below.match(f"/{or_in}/{name}")

    with _reading(path) as archive:
        if isinstance(archive, zipfile.ZipFile):
            return next(map(archive.read, filter(is_wanted, archive.namelist())), b"")
        for member in archive:
            if member.isfile() and is_wanted(member.name) and (file := archive.extractfile(member)):
                return file.read()
    return b""


def _unsafe(path: Path, reason: str) -> InputError:
    return InputError(
        f"{path} has an unsafe member: {reason}.", "Do not trust this archive; get a sound copy."
    )
