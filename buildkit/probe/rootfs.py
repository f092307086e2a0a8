"""Read another system's files, from a folder or from an image's layers, never outside them."""

import os
import posixpath
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from buildkit.core.errors import InputError
from buildkit.core.files import inside

# podman and newer Dockers may compress layers with zstd.
if sys.version_info >= (3, 14):
    import tarfile

    from compression import zstd
else:
    from backports import zstd
    from backports.zstd import tarfile

__all__ = ["MAX_READ_MB", "Folder", "Layers", "Root", "tarfile", "zstd"]

MAX_READ_MB = 512
"""The limit for each file that is read: libc, Python and the runtime libraries."""
_MOST_LINKS = 40  # the kernel's limit too
_DELETED, _EMPTIED = ".wh.", ".wh..wh..opq"


class Root(ABC):
    """A root file system. Paths are absolute, as that system names them.

    Subclasses are only given paths whose folders have been resolved.
    """

    def resolve(self, path: str) -> str | None:
        """Return the path without links, whether or not it exists, or None if they loop."""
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
        """Return the regular file that opening `path` gives."""
        return real if (real := self.resolve(path)) and self._is_file(real) else None

    def read(self, path: str, limit_mb: int = MAX_READ_MB) -> bytes:
        """Return the file's contents, or nothing if there is no such file."""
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
    """A root file system that is unpacked in a folder of this machine."""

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
