"""Find and download the files of a set, and keep them in the cache by their checksums."""

import hashlib
import io
import pickle
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from importlib import resources
from importlib.metadata import Distribution
from pathlib import Path
from typing import NoReturn, TypeVar, cast

from packaging.requirements import InvalidRequirement, Requirement
from unearth import Link

from buildkit.audit.run import needs_kernel_paths
from buildkit.audit.target import Target
from buildkit.binary.artifact import Artifact
from buildkit.binary.read import read_artifact
from buildkit.binary.wheel import Metadata, parse_metadata, read_metadata
from buildkit.builder.source.archives import read_top_file
from buildkit.builder.source.tree import content_digest
from buildkit.core import cache as home
from buildkit.core.context import Context
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import decode_text, file_digest, remove_leftovers, replacing
from buildkit.core.process import in_parallel
from buildkit.core.pyproject import Pyproject
from buildkit.core.redaction import redact
from buildkit.index.client import (
    DOWNLOADS_AT_ONCE,
    File,
    Indexes,
    filename_of,
    files_among,
    hashes_of,
)
from buildkit.index.finder import Finder, is_tree
from buildkit.network import settings as network
from buildkit.network.download import DownloadError, Progress
from buildkit.wheelhouse.output import counted
from buildkit.wheelhouse.record import Origin, Package, Wheelhouse
from buildkit.wheelhouse.request import WheelhouseRequest, recorded_address

_UNKNOWN = Metadata("", "", "", ())
_MEGABYTE = 1_000_000
_LONG_DOWNLOAD = 10 * _MEGABYTE

T = TypeVar("T")


class WheelStore:
    """The cache's folder of wheels and sdists. Each lies in a folder named by its SHA-256.

    What has been worked out from them, such as an audit, is kept beside them.
    """

    def __init__(self, context: Context) -> None:
        self.folder = context.folder("downloads", "wheels")
        home.hold(self.folder)

    def path(self, package: Package) -> Path:
        return self.folder / package.sha256 / package.wheel

    def find(self, name: str, sha256: str) -> Path | None:
        """Return the stored file, if it is there and undamaged."""
        path = self.folder / sha256 / name
        return path if path.is_file() and file_digest(path) == sha256 else None

    def add(self, file: Path) -> Path:
        """Copy a file into the store, and return the copy."""
        if not (stored := self.find(file.name, digest := file_digest(file))):
            (self.folder / digest).mkdir(exist_ok=True)
            remove_leftovers(self.folder / digest)
            with replacing(stored := self.folder / digest / file.name) as partial:
                shutil.copyfile(file, partial)
        return stored

    def adopt(self, house: Wheelhouse) -> None:
        """Add the wheels of an earlier run, so that an emptied cache costs no build."""
        for package in house.packages:
            if (house.folder / package.wheel).is_file() and not self.path(package).exists():
                self.add(house.folder / package.wheel)

    def with_downloads(self, house: Wheelhouse) -> Wheelhouse:
        """Return a recorded set as a plan, which says what this machine has yet to download."""

        def is_here(package: Package) -> bool:
            origin = package.origin
            wheels = (self.path(package), house.folder / package.wheel)
            files = (*wheels, self.folder / origin.sha256 / origin.file)
            return not (origin.file and "://" in origin.address) or any(map(Path.is_file, files))

        packages = (replace(each, downloaded=is_here(each)) for each in house.packages)
        return replace(house, packages=tuple(packages))

    def read(self, wheel: Path, target: Target | None = None) -> Artifact:
        """Return the facts of a stored wheel, with all that an audit for `target` needs."""
        paths = needs_kernel_paths(target)

        def read() -> Artifact:
            if not self.find(wheel.name, wheel.parent.name):  # or its facts would outlive a fix
                raise UnavailableError(f"{wheel} is damaged.", "Run the same command again.")
            return read_artifact(wheel, kernel_paths=paths)

        return self.remembered(("facts", wheel, paths), read)

    def remembered(
        self, key: object, compute: Callable[[], T], is_valid: Callable[[T], object] = bool
    ) -> T:
        """Return what `compute` gave in an earlier run of the same buildkit, or else call it.

        The `repr` of `key` must hold all that the result depends on. A result that is damaged, or
        that `is_valid` refuses, is computed again.
        """
        name = hashlib.sha256(ascii((_own_code_digest(), key)).encode()).hexdigest()
        file = self.folder / "results" / name
        with suppress(OSError, zlib.error):  # zlib is there for its checksum, too
            if is_valid(known := cast("T", pickle.loads(zlib.decompress(file.read_bytes())))):
                return known
        result = compute()
        file.parent.mkdir(exist_ok=True)
        with replacing(file) as partial:
            partial.write_bytes(zlib.compress(pickle.dumps(result), 1))
        return result


class PackageFinder(Finder):
    """Lists a project's files, downloads them into the store, and reads their metadata.

    It runs none of a project's code.
    """

    def __init__(
        self, context: Context, request: WheelhouseRequest, store: WheelStore, scratch: Path
    ) -> None:
        self._context, self._request, self._store, self._scratch = context, request, store, scratch
        self.built_metadata: dict[str, Metadata] = {}
        """What the wheel that was built from a source says, by the source's address."""
        self.requirers: list[Path] = []
        """The set's wheels so far. One of them may require another package by its address."""
        self._urls: dict[str, str] = {}
        self._fetched: dict[Link, Path] = {}
        self._stated = cache(self._read_metadata)

    @cached_property
    def indexes(self) -> Indexes:
        settings = replace(network.read_settings(), pip=self._request.pip)
        return Indexes(self._context, settings, self._scratch, self._request.target)

    def origin(self, link: Link) -> Origin:
        """Return where a link leads, as a record states it.

        A file that has not been fetched has the hash that its index states, if any.
        """
        if is_tree(link):
            self._urls[self.address(link)] = link.url
            return Origin(self.address(link))
        file = self.stored(link)
        digest = file.parent.name if file else hashes_of(link).get("sha256", "")
        return Origin(self.address(link), filename_of(link), digest)

    def stored(self, link: Link) -> Path | None:
        """Return the link's file in the store, if it can be had without a download."""
        if link.is_file:
            return self.fetch(link)
        if link not in self._fetched:
            if not (file := self._store.find(filename_of(link), hashes_of(link).get("sha256", ""))):
                return None
            self._fetched[link] = file
        return self._fetched[link]

    def size(self, file: File) -> int:
        """Return the bytes of a published file, or 0 if only a download would tell."""
        if is_tree(link := file.link):
            return 0
        if stored := self.stored(link):
            return stored.stat().st_size
        if not (file.size or self._context.offline):  # an index in HTML states no sizes
            with suppress(DownloadError, ValueError):
                headers, downloader = {"Accept-Encoding": "identity"}, self.indexes.downloader
                answer = downloader.fetch(
                    file.name, link.url, io.BytesIO(), method="HEAD", headers=headers
                )
                return int(answer.headers.get("Content-Length", 0))
        return file.size or 0

    def fetch(self, link: Link, progress: Progress | None = None) -> Path:
        """Return the link's file in the store. It is downloaded if need be."""
        if link in self._fetched or (not link.is_file and self.stored(link)):
            return self._fetched[link]
        if not link.is_file:
            self._require_network(filename_of(link))
        elif not link.file_path.is_file():
            raise InputError(f"{recorded_address(link.url)} does not exist.", "Check the path.")
        file = self.indexes.fetch(link, progress or self._progress_if_long(link))
        is_stored = file.parent.parent == self._store.folder
        return self._fetched.setdefault(link, file if is_stored else self._store.add(file))

    def download(self, files: Iterable[File]) -> None:
        """Fetch the files that the store lacks, several at once, and report the progress."""
        sizes = {each.link: each.size or 0 for each in files if not is_tree(each.link)}
        stored = in_parallel(self.stored, sizes, DOWNLOADS_AT_ONCE)
        sizes = {link: sizes[link] for link, file in zip(sizes, stored, strict=True) if not file}
        received = dict.fromkeys(sizes, 0)

        def fetch(link: Link) -> None:
            def report(done: int, total: int) -> None:
                received[link], sizes[link] = done, max(total, sizes[link])
                self._report_download(sum(received.values()), sum(sizes.values()))

            self.fetch(link, report)

        if sizes and not self._context.offline:
            self._context.step(f"Downloading {counted(len(sizes), 'file')}")
        in_parallel(fetch, sizes, DOWNLOADS_AT_ONCE)

    def required_url(self, origin: Origin) -> str | None:
        """Return the URL by which a package of the set requires `origin`, if one does.

        A record has the address without its login, so that one cannot be used to fetch it.
        """
        if known := self._urls.get(origin.address):
            return known
        urls = (url for wheel in self.requirers for url in _urls_required_by(wheel))
        return next((it for it in urls if self.address(Link(it)) == redact(origin.address)), None)

    def fetch_origin(self, name: str, origin: Origin) -> Path:
        """Return a recorded file. It is sought by name and checksum, so any mirror will do."""
        if stored := self._store.find(origin.file, origin.sha256):
            return stored
        urls = [each.requirement.url for each in self._request.all_lines]
        urls.append(self.required_url(origin))
        links = [Link(url) for url in urls if url and filename_of(Link(url)) == origin.file]
        checksum = f"sha256:{origin.sha256}"
        for link in links or (each.link for each in self.files(name)):
            if filename_of(link) == origin.file and self.has_hash(link, [checksum]):
                return self.fetch(link)
        raise UnavailableError(
            f"No index has {origin.file} with the checksum that the wheelhouse's record holds.",
            "Check pip's index settings (pip config list), or choose another release with "
            f"--upgrade-package {name}.",
        )

    def metadata(self, file: File, siblings: Iterable[File] = ()) -> Metadata:
        """Return a file's metadata.

        An sdist is taken to require what its `siblings` do, the same release's wheels for other
        machines.
        """
        if file.tags:
            return self._stated(file.link)
        if built := self.built_metadata.get(self.address(file.link)):
            return built
        wheels = [each.link for each in siblings if each.tags]
        wheels.sort(key=lambda link: "linux" not in filename_of(link))
        if wheels and (remote := self.remote_metadata(wheels[0])):
            return remote
        stated = self._stated(file.link)
        return self._stated(wheels[0]) if wheels and not stated.requirements else stated

    def assume_built(self, earlier: Package) -> None:
        """Take from a folder's earlier build whatever its pyproject.toml leaves to the backend."""
        project = Pyproject.in_folder(Path(earlier.origin.address))
        stated = _pyproject_metadata(project)
        self.built_metadata[earlier.origin.address] = replace(
            stated,
            name=stated.name or earlier.name,
            version=stated.version or earlier.version,
            requirements=earlier.requires if project.dependencies is None else stated.requirements,
        )

    @staticmethod
    def address(link: Link) -> str:
        return recorded_address(link.url if is_tree(link) else link.url_without_fragment)

    def files(self, name: str) -> list[File]:
        """Return a project's files on the indexes, and then those that a pylock.toml lists.

        The lock's come last, since its server may be out of this machine's reach.
        """
        lines = [each for each in self._request.lines(name) if each.links]
        locked = list(files_among((link for each in lines for link in each.links), name))
        # Without hashes, a namesake on an index could pass for the lock's file.
        may_differ = self._request.settings.ignore_hashes or all(each.hashes for each in lines)
        if locked and (not may_differ or all(each.link.is_file for each in locked)):
            return locked
        if not self.indexes.is_local:
            self._require_network(f"The list of {name}'s releases")
        return self.indexes.files(name, lambda _: bool(locked)) + locked

    def _progress_if_long(self, link: Link) -> Progress:
        """Return a callback that shows a single download as a step, if it turns out to be long."""
        announce = cache(lambda: self._context.step(f"Downloading {filename_of(link)}"))

        def report(done: int, total: int) -> None:
            if total >= _LONG_DOWNLOAD:
                announce()
                self._report_download(done, total)

        return report

    def _report_download(self, done: int, total: int) -> None:
        if total >= _MEGABYTE:
            self._context.progress(done // _MEGABYTE, total // _MEGABYTE, "MB downloaded")

    def _require_network(self, what: str) -> None:
        if self._context.offline:
            raise UnavailableError(
                f"{what} is not in the cache, and --offline forbids fetching it.",
                "Run the same command once without --offline.",
            )

    def _read_metadata(self, link: Link) -> Metadata:
        if filename_of(link).endswith(".whl"):
            return self.wheel_metadata(link)
        if link.is_vcs:
            return _UNKNOWN
        if is_tree(link):
            folder = link.file_path / (link.subdirectory or "")
            return _pyproject_metadata(Pyproject.in_folder(folder))
        file = self.fetch(link)
        with suppress(InputError):  # if this release is chosen, its build says what is wrong
            stated = parse_metadata(read_top_file(file, "PKG-INFO"))
            return replace(stated, requirements=stated.requirements or _EggInfo(file).requirements)
        return _UNKNOWN


class _EggInfo(Distribution):
    """An sdist's requires.txt. Older setuptools leave the requirements out of PKG-INFO."""

    def __init__(self, sdist: Path) -> None:
        self._listed = decode_text(read_top_file(sdist, "*.egg-info/requires.txt", "src"))
        self.requirements = tuple(self.requires or ())

    def read_text(self, filename: str) -> str:
        return self._listed if filename == "requires.txt" else "Metadata-Version: 1.0"

    def locate_file(self, path: object) -> NoReturn:
        raise NotImplementedError


@cache
def _own_code_digest() -> str:
    """Return a hash of buildkit's code and tables, which may change while its version stays."""
    return content_digest(Path(str(resources.files("buildkit"))))


def _urls_required_by(wheel: Path) -> Iterator[str]:
    for text in parse_metadata(read_metadata(wheel)).requirements:
        with suppress(InvalidRequirement):
            if "@" in text and (url := Requirement(text).url):
                yield url


def _pyproject_metadata(project: Pyproject) -> Metadata:
    """Return the metadata that a pyproject.toml states, with its extras as markers."""
    with suppress(InputError):  # the backend reports a malformed table better
        requirements = project.strings("project", "dependencies")
        for extra, texts in project.extras.items():
            for wanted, _, marker in (each.partition(";") for each in texts):
                condition = f"({marker}) and " if marker.strip() else ""
                requirements.append(f'{wanted} ; {condition}extra == "{extra}"')
        return Metadata(project.name, project.version, project.requires_python, tuple(requirements))
    return _UNKNOWN
