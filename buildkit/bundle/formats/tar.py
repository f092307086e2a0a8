"""`--as tar`: the bundle's folder as an archive. Images are made of the same kind of tar file."""

import gzip
import io
import stat
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from buildkit.bundle import stage
from buildkit.bundle.application import Application, Format
from buildkit.core.context import Context
from buildkit.core.files import source_date_epoch

_GZIP_LEVEL = 3  # much quicker than the default, and little larger
_CHUNK_BYTES = 1 << 20

Members = Mapping[str, Path | bytes]
"""What goes into an archive, by its name there: a file, folder or link, or a file's bytes."""


class TarArchive(Format):
    """An archive that unpacks into a folder with the application's name."""

    suffix = ".tar.gz"

    def write(self, context: Context, application: Application, file: Path) -> None:
        with file.open("wb") as stream, compressing(stream) as compressed:
            write_members(members_of(application.folder, application.name), compressed)


def documents_of(application: Application, place: str) -> dict[str, Path]:
    """Return the SBOM and the licence texts, as members of the folder `place`."""
    licences = members_of(application.folder / stage.LICENCES, f"{place}/{stage.LICENCES}")
    return licences | {f"{place}/{stage.SBOM}": application.folder / stage.SBOM}


def members_of(top: Path, name: str) -> dict[str, Path]:
    """Return `top` and all below it, with `top` called `name`. Links are not followed."""
    found = {name: top}
    if top.is_dir() and not top.is_symlink():
        for entry in top.iterdir():
            found |= members_of(entry, f"{name}/{entry.name}")
    return found


def write_members(members: Members, stream: IO[bytes] | gzip.GzipFile) -> None:
    """Write a tar file whose bytes depend on neither the machine, the user nor the clock."""
    with tarfile.TarFile(
        fileobj=stream, mode="w", encoding="utf-8", copybufsize=_CHUNK_BYTES
    ) as archive:
        for name, source in sorted(members.items()):
            header = tarfile.TarInfo(name)
            header.mtime = source_date_epoch()
            if isinstance(source, bytes):
                header.size, header.mode = len(source), 0o755 if source[:2] == b"#!" else 0o644
                archive.addfile(header, io.BytesIO(source))
                continue
            header.mode = mode_of(source)
            if source.is_symlink():
                header.type, header.linkname = tarfile.SYMTYPE, str(source.readlink())
                archive.addfile(header)
            elif source.is_dir():
                header.type = tarfile.DIRTYPE
                archive.addfile(header)
            else:
                header.size = source.stat().st_size
                with source.open("rb") as content:
                    archive.addfile(header, content)


def mode_of(path: Path) -> int:
    """Return permissions that let everybody read. A sticky folder, like /tmp, is open to all."""
    mode = path.lstat().st_mode
    if stat.S_ISDIR(mode) and mode & stat.S_ISVTX:
        return 0o1777
    return 0o755 if mode & stat.S_IXUSR else 0o644


def compressing(stream: IO[bytes]) -> gzip.GzipFile:
    """Return a gzip stream with no name or time. It is zlib's, as ISA-L's may vary with the CPU."""
    return gzip.GzipFile("", "wb", _GZIP_LEVEL, stream, mtime=0)
