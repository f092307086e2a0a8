"""Find a project's files for the resolver, and read their metadata without downloading them."""

import hashlib
import io
import re
import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast
from zipfile import BadZipFile, ZipFile

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version
from unearth import Link

from buildkit.binary.wheel import Metadata, parse_metadata, read_metadata
from buildkit.core import cache, process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import TEXT_BYTES, replacing
from buildkit.index.client import File, Indexes, SizedLink, filename_of, hashes_of
from buildkit.index.requirements import display_url
from buildkit.network.download import Downloader, DownloadError
from buildkit.network.settings import without_login

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

T = TypeVar("T")

_REQUESTS_AT_ONCE = 8
_POLL_SECONDS = 0.1
_METADATA = re.compile(r"[^/]+\.dist-info/METADATA")
_RANGE_BYTES = 1 << 16  # which holds the list of members and the metadata of most wheels
_NOT_A_ZIP = (BadZipFile, EOFError, NotImplementedError, RuntimeError, ValueError, zlib.error)


class Finder(ABC):
    """Where the resolver gets files and their metadata. Several threads use it at once."""

    _context: Context

    @property
    @abstractmethod
    def indexes(self) -> Indexes: ...

    @abstractmethod
    def files(self, name: str) -> list[File]:
        """Return all of a project's wheels and sdists."""

    @abstractmethod
    def fetch(self, link: Link) -> Path:
        """Return the link's file. It is downloaded if need be."""

    @abstractmethod
    def metadata(self, file: File, siblings: Iterable[File] = ()) -> Metadata:
        """Return a file's metadata. `siblings` are the other files of its release."""

    def identify(self, link: Link) -> tuple[str, File | None]:
        """Return the name and the release behind a link, as far as they can be told."""
        if filename_of(link).endswith(".whl"):
            try:
                name, version, build, tags = parse_wheel_filename(filename_of(link))
            except InvalidWheelFilename:
                raise InputError(
                    f"{display_url(link.url)} is not named like a wheel.",
                    "Give it its original name, such as demo-1.0-py3-none-any.whl.",
                ) from None
            return name, File(version, link, tags, build)
        stated = self.metadata(File(Version("0"), link))
        with suppress(InvalidVersion):
            return stated.name, File(Version(stated.version), link)
        return stated.name, None

    def has_hash(self, link: Link, allowed: Collection[str]) -> bool:
        """Return whether the file has one of the hashes, each given as ALGORITHM:DIGEST.

        An index's own SHA-256 is believed here, since the download is checked against it.
        """
        kinds = {each.partition(":")[0] for each in allowed} & hashlib.algorithms_guaranteed
        if "sha256" in kinds and (listed := hashes_of(link).get("sha256")):
            return f"sha256:{listed}" in allowed
        content = self.fetch(link).read_bytes()
        return any(f"{kind}:{hashlib.new(kind, content).hexdigest()}" in allowed for kind in kinds)

    def wheel_metadata(self, wheel: Link) -> Metadata:
        """Return a wheel's metadata, downloading the wheel only if there is no other way."""
        if remote := self.remote_metadata(wheel):
            return remote
        file = self.fetch(wheel)
        try:
            return parse_metadata(read_metadata(file))
        except InputError as error:
            cause = f"{wheel.url} is not a valid wheel.\n{error.cause}"
            raise UnavailableError(cause, "Replace or remove it there.") from error

    def remote_metadata(self, wheel: Link) -> Metadata | None:
        """Return a wheel's metadata, if its server offers that as a file or sends byte ranges.

        It is kept in the cache if the index states the wheel's hash.
        """
        if wheel.is_file:
            return None
        digest = hashes_of(wheel).get("sha256")
        cache.hold(self._context.folder("downloads", "wheels"))
        folder = self._context.folder("downloads", "wheels", "metadata")
        # With the address in its name, one index cannot speak for another's file.
        kept = folder / fingerprint(without_login(wheel.url).partition("?")[0], digest)
        with suppress(OSError, zlib.error):  # zlib is there for its checksum, too
            return parse_metadata(zlib.decompress(kept.read_bytes()))
        if self._context.offline:
            return None
        downloader = self.indexes.downloader
        if not (raw := _announced(downloader, wheel) or _read_by_ranges(downloader, wheel)):
            return None
        if digest:
            with replacing(kept) as partial:
                partial.write_bytes(zlib.compress(raw.partition(b"\n\n")[0] + b"\n"))
        return parse_metadata(raw)


class Prefetcher:
    """Computes each result once, and some ahead of time in threads.

    An error is raised only in those who ask for the result.
    """

    def __init__(self) -> None:
        self._pool, self._stop = ThreadPoolExecutor(_REQUESTS_AT_ONCE), threading.Event()
        self._results: dict[Hashable, Future[Any]] = {}
        self._started: set[Hashable] = set()

    def result(self, key: Hashable, compute: Callable[[], T]) -> T:
        if (future := self._results.setdefault(key, own := Future[T]())) is own:
            try:
                future.set_result(compute())
            except BaseException as error:
                future.set_exception(error)
        while not (future.done() or wait([future], _POLL_SECONDS).done):
            process.check_interrupt()
        return cast("T", future.result())

    def soon(self, key: Hashable, work: Callable[[], object]) -> None:
        def run() -> None:
            with process.stopped_by(self._stop):
                work()

        if key not in self._started and not self._stop.is_set():
            self._started.add(key)
            self._pool.submit(copy_context().run, run)

    def close(self) -> None:
        self._stop.set()
        self._pool.shutdown(cancel_futures=True)


def is_tree(link: Link) -> bool:
    """Return whether it is a repository or a folder, which has no checksum."""
    return link.is_vcs or (link.is_file and link.file_path.is_dir())


def _announced(downloader: Downloader, wheel: Link) -> bytes:
    """Return a wheel's METADATA if the index offers it as a file of its own (PEP 658)."""
    if wheel.dist_info_link:
        with suppress(DownloadError):  # some mirrors announce it, and do not have it
            _, body = downloader.read("metadata", wheel.dist_info_link.url)
            if b"Metadata-Version:" in body:
                return body
    return b""


def _read_by_ranges(downloader: Downloader, wheel: Link) -> bytes:
    """Return a wheel's METADATA, or nothing if only its download can give it or a good error."""
    with suppress(_NoRangesError, *_NOT_A_ZIP), ZipFile(_RemoteFile(downloader, wheel)) as archive:
        found = [each for each in archive.infolist() if _METADATA.fullmatch(each.filename)]
        if len(found) == 1 and found[0].file_size <= TEXT_BYTES:
            return archive.read(found[0])
    return b""


class _NoRangesError(Exception):
    """The server does not send the part of a file that is asked for."""


class _RemoteFile(io.RawIOBase):
    """A file on a web server, of which only the parts that are read get downloaded."""

    def __init__(self, downloader: Downloader, link: Link) -> None:
        self._downloader, self._link, self._position = downloader, link, 0
        self._parts: dict[int, bytes] = {}
        # Some servers refuse a range that counts from the end.
        size = link.size if isinstance(link, SizedLink) else 0
        last = f"{max(0, size - _RANGE_BYTES)}-{size - 1}" if size else f"-{_RANGE_BYTES}"
        self._size = self._download(last, _RANGE_BYTES)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        start, view = self._position, memoryview(buffer)
        if (end := min(start + len(view), self._size)) <= start:
            return 0
        if not self._held(start, end):
            last = min(max(end, start + _RANGE_BYTES), self._size)
            self._download(f"{start}-{last - 1}", last - start)
        data = self._held(start, end)
        view[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _held(self, start: int, end: int) -> bytes:
        for offset, part in self._parts.items():
            if offset <= start and end <= offset + len(part):
                return part[start - offset : end - offset]
        return b""

    def _download(self, span: str, most_bytes: int) -> int:
        """Fetch one range, and return the size of the whole file."""

        def stop_if_whole(done: int, total: int) -> None:
            if total > most_bytes:
                raise _NoRangesError

        headers = {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
        with io.BytesIO() as body:
            try:
                response = self._downloader.fetch(
                    filename_of(self._link),
                    self._link.url,
                    body,
                    headers=headers,
                    progress=stop_if_whole,
                )
            except DownloadError as error:
                if error.status and (error.status < 500 or error.status == 501):
                    raise _NoRangesError from None
                raise
            sent = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
            if not sent:
                raise _NoRangesError
            self._parts[int(sent[1])] = body.getvalue()
            return int(sent[2])
