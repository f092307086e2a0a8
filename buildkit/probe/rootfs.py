"""Another system's files, in a folder or in layers. No link leads out of them.

Reading a tar file in one pass, whatever its compression, and noticing where it is damaged.
"""

import bz2
import gzip
import lzma
import os
import posixpath
import sys
import tempfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self, cast

from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import inside

MAX_READ_MB = 512
"""The limit for each file that is read: libc, Python and the runtime libraries."""
_MOST_LINKS = 40  # the kernel's limit too
_DELETED, _EMPTIED = ".wh.", ".wh..wh..opq"


# podman and newer Dockers may compress layers with zstd.
if sys.version_info >= (3, 14):
    import tarfile

    from compression import zstd
else:
    from backports import zstd
    from backports.zstd import tarfile

__all__ = ["SAVE_AGAIN", "decompressor_for", "open_tar", "tarfile", "zstd"]

SAVE_AGAIN = "Save it again, as with 'docker save IMAGE -o FILE'."
MAX_FILES, MAX_UNPACKED_GB = 2_000_000, 500
_MAX_NAME_LENGTH, _MAX_HEADER_BYTES, _MAX_PADDING_BYTES = 4096, 1 << 20, 16 << 20
_CHUNK_BYTES = 1 << 20
_DECOMPRESSORS: Mapping[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"]\0\0\x80": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}
_DAMAGE = (
    *(tarfile.TarError, zlib.error, lzma.LZMAError, zstd.ZstdError),
    *(EOFError, OSError, RecursionError, ValueError),
)


class _StrictHeader(tarfile.TarInfo):
    """Raises for a damaged header, which tarfile would take for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(str(error)) from None

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """tarfile's hook for subclasses. It reads an extended header into memory whole."""
        if not self.isreg() and self.size > _MAX_HEADER_BYTES:
            raise tarfile.ReadError("a header is over 1 MB")
        return super()._proc_member(archive)  # type: ignore[misc]


def decompressor_for(file: IO[bytes]) -> Callable[..., Any] | None:
    """The function that opens `file`, if that is compressed. It rewinds the file."""
    file.seek(0)
    start = file.read(8)
    file.seek(0)
    return next((it for magic, it in _DECOMPRESSORS.items() if start.startswith(magic)), None)


@contextmanager
def open_tar(
    context: Context,
    file: IO[bytes],
    title: str,
    *,
    largest_needed: int = sys.maxsize,
    is_verified: bool = False,
) -> Iterator[tarfile.TarFile]:
    """Open a tar file for reading its members in any order. `title` names it in errors.

    A compressed stream can only be read forwards, so its members of up to `largest_needed` bytes
    are copied to a temporary file. Only a tar file whose digest `is_verified` may lack the zeros
    that mark its end, as those of some image builders do.
    """
    with ExitStack() as stack:
        copy = archive = None
        if decompress := decompressor_for(file):
            file = stack.enter_context(decompress(file))
            copy = stack.enter_context(tempfile.TemporaryFile(dir=context.folder("tmp")))
        try:
            archive = stack.enter_context(tarfile.TarFile(fileobj=file, tarinfo=_StrictHeader))
            for count, header in enumerate(archive, 1):
                _check_limits(title, header, count)
                if copy and header.size <= largest_needed:
                    _copy_until(archive.offset, file, copy)
            _check_end(archive.offset, file, is_verified=is_verified)
        except _DAMAGE as error:
            if isinstance(error, OSError) and error.errno:  # the disk, and not a decompressor
                raise
            reason = str(error).partition("\n")[0].rstrip(":.")
            fault = "is damaged or cut short" if archive else "is not a tar file, or is damaged"
            raise InputError(f"{title} {fault}: {reason}.", SAVE_AGAIN) from error
        archive.fileobj = copy or file
        yield archive


def _check_limits(title: str, header: tarfile.TarInfo, count: int) -> None:
    if count > MAX_FILES or header.offset_data + header.size > MAX_UNPACKED_GB << 30:
        raise InputError(
            f"{title} is over the limit of {MAX_FILES:,} files and {MAX_UNPACKED_GB} GB.",
            "Probe its base image, or name its unpacked root with --root.",
        )
    if max(len(header.name), len(header.linkname)) > _MAX_NAME_LENGTH:
        raise tarfile.ReadError(f"a path has over {_MAX_NAME_LENGTH} characters")


def _copy_until(end: int, stream: IO[bytes], copy: IO[bytes]) -> None:
    """Copy the stream up to the offset `end`, to the same offsets in `copy`."""
    copy.seek(stream.tell())
    while chunk := stream.read(max(0, min(end - stream.tell(), _CHUNK_BYTES))):
        copy.write(chunk)


def _check_end(end: int, stream: IO[bytes], *, is_verified: bool) -> None:
    """Fail unless zeros, and nothing else, follow the last member, which ends at `end`."""
    if stream.tell() == end and not is_verified:
        raise tarfile.ReadError("its end is missing")
    padding = stream.read(_MAX_PADDING_BYTES)
    if padding.strip(b"\0") or len(padding) == _MAX_PADDING_BYTES:
        raise tarfile.ReadError("it has zeros in place of a header")


class Root(ABC):
    """Paths are absolute, as that system names them. Those of its own methods hold no link."""

    def resolve(self, path: str) -> str | None:
        """The path without links, whether or not something is there. None if they form a loop."""
        real, pending, links = "/", path.split("/"), 0
        while pending:
            step = posixpath.normpath(posixpath.join(real, pending.pop(0)))
            if (target := self._link(step)) is None:
                real = step
            elif links == _MOST_LINKS:
                return None
            else:
                real, links = "/" if target.startswith("/") else real, links + 1
                pending[:0] = target.split("/")
        return real

    def find(self, path: str) -> str | None:
        """The regular file that opening `path` gives."""
        return real if (real := self.resolve(path)) and self._is_file(real) else None

    def read(self, path: str, limit_mb: int = MAX_READ_MB) -> bytes:
        """The file's contents, or nothing if there is no such file."""
        if not (real := self.find(path)):
            return b""
        with self.open(real) as file:
            if file.seek(0, os.SEEK_END) > limit_mb << 20:
                raise InputError(
                    f"{real} in the image is over the limit of {limit_mb} MB.",
                    "Check that the image is whole, or write the profile by hand.",
                )
            file.seek(0)
            return file.read()

    @abstractmethod
    def open(self, path: str) -> IO[bytes]:
        """Open a file that `find` has returned."""

    @abstractmethod
    def _link(self, path: str) -> str | None: ...

    @abstractmethod
    def _is_file(self, path: str) -> bool: ...


@dataclass(frozen=True)
class Folder(Root):
    top: Path

    def _link(self, path: str) -> str | None:
        place = inside(self.top, path)
        return str(place.readlink()) if path != "/" and os.path.islink(place) else None  # noqa: PTH114

    def _is_file(self, path: str) -> bool:
        return self._link(path) is None and inside(self.top, path).is_file()

    def open(self, path: str) -> IO[bytes]:
        return inside(self.top, path).open("rb")


@dataclass(frozen=True)
class _Member:
    layer: tarfile.TarFile
    header: tarfile.TarInfo


_Tree = dict[str, "_Tree | _Member"]


class Layers(Root):
    """Tar files laid over each other, the lowest first. Only their headers are kept."""

    def __init__(self, layers: Iterable[tarfile.TarFile]) -> None:
        self._tree: _Tree = {}
        for layer in layers:
            headers = [(_absolute(each.name), each) for each in layer]
            for path, _ in headers:  # a deletion means the lower layers alone, wherever it stands
                self._delete(*posixpath.split(path))
            for path, header in headers:
                if not posixpath.basename(path).startswith(_DELETED) and path != "/":
                    self._add(*posixpath.split(path), _Member(layer, header))

    def _delete(self, folder: str, name: str) -> None:
        if name.startswith(_DELETED) and isinstance(tree := self._at(self.resolve(folder)), dict):
            for each in list(tree) if name == _EMPTIED else [name.removeprefix(_DELETED)]:
                tree.pop(each, None)

    def _add(self, folder: str, name: str, member: _Member) -> None:
        if not (real := self.resolve(folder)):
            return
        tree = self._tree
        for part in filter(None, real.split("/")):
            if not isinstance(below := tree.get(part), dict):
                below = tree[part] = {}
            tree = below
        if member.header.islnk():  # it keeps the contents, whatever becomes of the other name
            tree[name] = self._at(self.resolve(_absolute(member.header.linkname))) or {}
        elif not member.header.isdir():
            tree[name] = member
        elif not isinstance(tree.get(name), dict):
            tree[name] = {}

    def _at(self, path: str | None) -> _Tree | _Member | None:
        if path is None:
            return None
        found: _Tree | _Member | None = self._tree
        for part in filter(None, path.split("/")):
            found = found.get(part) if isinstance(found, dict) else None
        return found

    def _link(self, path: str) -> str | None:
        found = self._at(path)
        return (
            found.header.linkname if isinstance(found, _Member) and found.header.issym() else None
        )

    def _is_file(self, path: str) -> bool:
        return isinstance(found := self._at(path), _Member) and found.header.isreg()

    def open(self, path: str) -> IO[bytes]:
        member = self._at(path)
        assert isinstance(member, _Member)
        return cast(IO[bytes], member.layer.extractfile(member.header))


def _absolute(name: str) -> str:
    return posixpath.normpath(f"/{name.lstrip('/')}")
