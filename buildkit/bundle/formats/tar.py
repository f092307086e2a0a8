"""`--as tar`: the bundle's folder as an archive. Images are made of the same kind of tar file."""

import io
import stat
import struct
import tarfile
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from buildkit.bundle import stage
from buildkit.bundle.application import Application, Format
from buildkit.core.context import Context
from buildkit.core.files import source_date_epoch
from buildkit.core.process import thread_pool

_GZIP_LEVEL = 3  # much quicker than the default, and little larger
_GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"  # with no name, time or system
_CHUNK_BYTES = 1 << 20
_THREADS = 8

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


def write_members(members: Members, stream: IO[bytes]) -> None:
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


@contextmanager
def compressing(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    """Yield a file whose contents go into `stream` as gzip, compressed in several threads.

    The result depends on neither their number nor the CPU. That rules out ISA-L, which is faster.
    """
    with thread_pool(_THREADS) as submit:
        writer = _GzipWriter(stream, submit)
        yield cast("IO[bytes]", writer)
        writer.finish()


class _GzipWriter:
    """Deflates each chunk by itself, and joins them into one gzip stream."""

    def __init__(self, stream: IO[bytes], submit: Callable[..., Future[bytes]]) -> None:
        self._stream, self._submit = stream, submit
        self._waiting = bytearray()
        self._deflating = deque[Future[bytes]]()
        self._size = self._checksum = 0
        stream.write(_GZIP_HEADER)

    def tell(self) -> int:
        return self._size

    def write(self, content: bytes) -> None:
        self._size += len(content)
        self._checksum = zlib.crc32(content, self._checksum)
        self._waiting += content
        if len(self._waiting) >= _CHUNK_BYTES:
            self._deflating.append(self._submit(_deflate, self._waiting, zlib.Z_SYNC_FLUSH))
            self._waiting = bytearray()
        if len(self._deflating) > 2 * _THREADS:
            self._stream.write(self._deflating.popleft().result())

    def finish(self) -> None:
        self._stream.writelines(each.result() for each in self._deflating)
        self._stream.write(_deflate(self._waiting, zlib.Z_FINISH))
        self._stream.write(struct.pack("<II", self._checksum, self._size % 2**32))


def _deflate(chunk: bytearray, ending: int) -> bytes:
    deflater = zlib.compressobj(_GZIP_LEVEL, wbits=-zlib.MAX_WBITS)
    return deflater.compress(chunk) + deflater.flush(ending)
