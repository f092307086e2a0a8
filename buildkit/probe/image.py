"""Read another system's files, never outside them: from a folder, or from a container image.

The image is one that Docker, podman, buildah or skopeo has saved, and is checked as it is opened.
"""

import bz2
import gzip
import hashlib
import lzma
import os
import posixpath
import sys
import tempfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self, cast

from pydantic import BaseModel, Field

from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import inside, parse_json

# podman and newer Dockers may compress layers with zstd.
if sys.version_info >= (3, 14):
    import tarfile

    from compression import zstd
else:
    from backports import zstd
    from backports.zstd import tarfile


MAX_READ_MB = 512
"""The limit for each file that is read: libc, Python and the runtime libraries."""
_MOST_LINKS = 40  # the kernel's limit too
_DELETED, _EMPTIED = ".wh.", ".wh..wh..opq"

_SAVE_AGAIN = "Save it again, as with 'docker save IMAGE -o FILE'."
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
_PREFERRED_ARCH = "amd64"
_MAX_LAYERS, _MAX_JSON_MB = 500, 16
_IMAGE_CONFIG_TYPES = (
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
    None,
)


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


class _Layer(BaseModel, frozen=True):
    name: str
    """Its path in the archive."""
    digest: str | None = Field(None, pattern="^sha(256|512):")
    digest_is_unpacked: bool = False
    """Docker's own layout has only the digest of the uncompressed layer."""


class _Manifest(BaseModel):
    os: str
    architecture: str
    variables: Sequence[str]
    layers: tuple[_Layer, ...]
    """The lowest first."""
    config: dict[str, Any]


@contextmanager
def open_image(context: Context, path: Path) -> Iterator[tuple[Root, Mapping[str, str]]]:
    """Yield the files and the environment variables of a saved image.

    It is a tar file or a folder in Docker's or OCI's layout, or a plain tar file of a root.
    """
    with _open_saved(context, path) as saved, ExitStack() as stack:
        if not (manifest := _choose_manifest(context, path, saved)):
            yield saved, {}
            return
        if len(manifest.layers) > _MAX_LAYERS:
            raise InputError(
                f"{path} is over the limit of {_MAX_LAYERS} layers.", "Probe its base image."
            )
        layers = (_open_layer(context, path, saved, each) for each in manifest.layers)
        root = Layers(map(stack.enter_context, layers))
        yield root, dict(each.partition("=")[::2] for each in manifest.variables)


@contextmanager
def open_layer_files(
    context: Context, path: Path
) -> Iterator[tuple[dict[str, Any], list[IO[bytes]]]]:
    """Yield a saved image's configuration, and its layers as stored. `open_image` checks those."""
    with _open_saved(context, path) as saved, ExitStack() as stack:
        if not (manifest := _choose_manifest(context, path, saved)):
            raise InputError(f"{path} is a root file system, and not an image.", _SAVE_AGAIN)
        names = [name for each in manifest.layers if (name := saved.find(each.name))]
        digests = (manifest.config.get("rootfs") or {}).get("diff_ids") or ()
        if not len(manifest.layers) == len(names) == len(digests) > 0:
            raise InputError(f"{path} lacks a layer, or a layer's digest.", _SAVE_AGAIN)
        yield manifest.config, [stack.enter_context(saved.open(name)) for name in names]


@contextmanager
def _open_saved(context: Context, path: Path) -> Iterator[Root]:
    """Yield the files of the tar file or the folder that an image was saved as."""
    if not path.exists():
        raise InputError(
            f"There is no file {path}.", f"Save the image first: docker save {path} -o image.tar"
        )
    if path.is_dir():
        yield Folder(path)
    elif path.is_file():
        with path.open("rb") as file, _open_tar(context, file, str(path)) as archive:
            yield Layers([archive])
    else:
        raise InputError(f"{path} is a pipe or a device, and not a file.", _SAVE_AGAIN)


@contextmanager
def _open_layer(
    context: Context, path: Path, saved: Root, layer: _Layer
) -> Iterator[tarfile.TarFile]:
    """Open a layer, after checking its digest."""
    if not (name := saved.find(layer.name)):
        raise InputError(f"{path} lacks its layer {layer.name}.", _SAVE_AGAIN)
    title = f"The layer {layer.name} of {path}"
    with saved.open(name) as file:
        # A decompressor checks what it unpacks.
        digest = None if layer.digest_is_unpacked and _decompressor_for(file) else layer.digest
        if digest:
            algorithm, _, expected = digest.partition(":")
            if hashlib.file_digest(file, algorithm).hexdigest() != expected:  # type: ignore[call-overload]
                raise InputError(
                    f"{title} is damaged or cut short: its digest differs.", _SAVE_AGAIN
                )
        with _open_tar(
            context, file, title, largest_needed=MAX_READ_MB << 20, is_verified=bool(digest)
        ) as archive:
            yield archive


def _choose_manifest(context: Context, path: Path, saved: Root) -> _Manifest | None:
    """Return the image to describe, of those for several processors. A plain root has none."""
    if not (saved.find("oci-layout") or saved.find("manifest.json")):
        return None
    try:
        found = {each.layers: each for each in _manifests(saved)}.values()
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(f"The manifest of {path} is damaged.", _SAVE_AGAIN) from None
    by_arch: dict[str, list[_Manifest]] = {}
    for each in (it for it in found if it.os == "linux"):
        by_arch.setdefault(each.architecture, []).append(each)
    if not by_arch:
        raise InputError(f"{path} holds no image for Linux.", "Save one that is.")
    arch = min(by_arch, key=lambda each: (each != _PREFERRED_ARCH, each != "arm64"))
    if len(by_arch[arch]) > 1:
        raise InputError(f"{path} holds {len(by_arch[arch])} images.", "Save just one of them.")
    if len(by_arch) > 1:
        context.warn(f"{path} is for {' and '.join(sorted(by_arch))}. This describes {arch}.")
    return by_arch[arch][0]


def _manifests(saved: Root) -> Iterator[_Manifest]:
    """Yield each image in the archive, whichever layout that has."""
    if saved.find("oci-layout"):
        yield from _oci_manifests(saved, _json(saved, "index.json"), "blobs/{}/{}", set())
    elif isinstance(listed := _json(saved, "manifest.json"), dict):
        yield from _oci_manifests(saved, listed, "{1}", set())  # as the transport dir: writes it
    else:
        for entry in listed:
            config = _json(saved, entry["Config"])
            digests = iter((config.get("rootfs") or {}).get("diff_ids") or ())
            layers = [
                _Layer(name=name, digest=next(digests, None), digest_is_unpacked=True)
                for name in entry["Layers"]
            ]
            yield _manifest(config, layers)


def _oci_manifests(
    saved: Root, document: Mapping[str, Any], place: str, seen: set[str]
) -> Iterator[_Manifest]:
    """Yield the images that an OCI index or manifest names, but not attestations or signatures.

    The manifests that an index names for other platforms are often left out of the archive.
    """

    def blob(descriptor: Mapping[str, str]) -> str:
        return place.format(*descriptor["digest"].split(":"))

    if "manifests" in document:
        if not (present := list(filter(saved.find, map(blob, document["manifests"])))):
            raise LookupError
        for name in (each for each in present if each not in seen):
            seen.add(name)
            yield from _oci_manifests(saved, _json(saved, name), place, seen)
    elif "subject" not in document and document["config"].get("mediaType") in _IMAGE_CONFIG_TYPES:
        layers = [_Layer(name=blob(each), digest=each["digest"]) for each in document["layers"]]
        yield _manifest(_json(saved, blob(document["config"])), layers)


def _manifest(config: Mapping[str, Any], layers: Sequence[_Layer]) -> _Manifest:
    return _Manifest(
        os=config.get("os", "linux"),
        architecture=config.get("architecture", _PREFERRED_ARCH),
        variables=(config.get("config") or {}).get("Env") or (),
        layers=tuple(layers),
        config=dict(config),
    )


def _json(saved: Root, name: str) -> Any:
    return parse_json(saved.read(name, _MAX_JSON_MB), f"The image's {name}")


@contextmanager
def _open_tar(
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
        if decompress := _decompressor_for(file):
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
            raise InputError(f"{title} {fault}: {reason}.", _SAVE_AGAIN) from error
        archive.fileobj = copy or file
        yield archive


def _check_limits(title: str, header: tarfile.TarInfo, count: int) -> None:
    """Fail if a tar file's `count`th member takes it over the limits."""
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


def _decompressor_for(file: IO[bytes]) -> Callable[..., Any] | None:
    """Return the function that opens `file`, if that is compressed. It rewinds the file."""
    file.seek(0)
    start = file.read(8)
    file.seek(0)
    return next((it for magic, it in _DECOMPRESSORS.items() if start.startswith(magic)), None)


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
