"""List and download the files that pip's indexes and find-links offer."""

import json
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache, partial
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

from packaging.tags import Tag
from packaging.utils import BuildTag, canonicalize_name, canonicalize_version, parse_wheel_filename
from packaging.version import Version
from unearth import Link, PackageFinder
from unearth.auth import get_keyring_auth
from unearth.collector import IndexPage, parse_html_page
from unearth.utils import is_archive_file, splitext

from buildkit.core import cache, process
from buildkit.core.context import Context
from buildkit.core.errors import UnavailableError
from buildkit.core.files import INDEX_PAGE_BYTES, decode_text, file_digest, remove_leftovers
from buildkit.core.versions import abi_tag
from buildkit.index.request import ResolveRequest
from buildkit.network.download import Downloader, DownloadError, Progress
from buildkit.network.settings import (
    FIRST_INDEXES,
    PACKAGE_INDEXES,
    NetworkSettings,
    user_path,
    without_login,
)

DOWNLOADS_AT_ONCE = 6
VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")

_FLAT = "#flat"  # ends the URL of an index that lists all its files on one page, as find-links do
_JSON = "application/vnd.pypi.simple.v1+json"
_ACCEPT = {"Accept": f"{_JSON}, application/vnd.pypi.simple.v1+html; q=0.1, text/html; q=0.01"}
# A list without files has such a heading, or no words but those of its links.
_LISTING = re.compile(rb"(?i)links for|index of|listing for|simple index|pypi:repo|api-version")
_NO_OTHER_INDEX = (
    "No other index is used in its place, since a stranger's package may have the same name there. "
    "If you do not need it, remove it from pip's settings or from the requirements file."
)
_MARKUP = re.compile(rb"(?is)<a\s.*?</a>|<.*?>|\s")


@dataclass(eq=False, repr=False)
class SizedLink(Link):
    """A link with its file's size, which unearth's parser drops."""

    size: int = 0


@dataclass(frozen=True)
class File:
    """A wheel or an sdist that an index offers."""

    version: Version
    link: Link
    tags: frozenset[Tag] = frozenset()
    """An sdist has none."""
    build: BuildTag = ()

    @property
    def name(self) -> str:
        return filename_of(self.link)

    @property
    def size(self) -> int:
        """Its length in bytes, or 0 if the index does not tell it."""
        if self.link.is_file and self.link.file_path.is_file():
            return self.link.file_path.stat().st_size
        return self.link.size if isinstance(self.link, SizedLink) else 0

    @property
    def uploaded(self) -> datetime | None:
        return self.link.upload_time

    def has_version(self, text: str) -> bool:
        return canonicalize_version(self.version) == canonicalize_version(text)


def filename_of(link: Link) -> str:
    """Return a link's file name. `Link.filename` stops at an "@", as in an Azure feed's URL."""
    return unquote(link.url.partition("#")[0].partition("?")[0]).rpartition("/")[2]


def hashes_of(link: Link) -> dict[str, str]:
    """Return the digests that a link states, by algorithm."""
    return {name: values[0].lower() for name, values in (link.hash_option or {}).items()}


def public_index() -> str:
    """Return the URL of pip's default index."""
    return PackageFinder().sources[0]["url"]


def index_urls(settings: NetworkSettings) -> list[str]:
    """Return the URLs of the indexes that pip would ask."""
    default = [] if settings.pip_list("index-url") else [public_index()]
    indexes = [*default, *settings.pip_list("index-url", "extra-index-url")]
    return [] if settings.pip_flag("no-index") else list(map(as_url, indexes))


class Indexes:
    """A client for all of pip's indexes and find-links. Several threads may use it at once.

    With a `target`, it may leave out some of the wheels that are for other machines or Pythons.
    """

    def __init__(
        self,
        context: Context,
        settings: NetworkSettings,
        scratch: Path,
        target: ResolveRequest | None = None,
    ) -> None:
        self._foreign_kind = lru_cache(maxsize=None)(partial(_foreign_kind, target))
        self._tied = {it: as_url(url) for it, url in settings.by_package(PACKAGE_INDEXES).items()}
        self._first = list(map(as_url, settings.pip_list(FIRST_INDEXES)))
        self._indexes = index_urls(settings)
        self._find_links = list(map(as_url, settings.pip_list("find-links")))
        sources = [*self._indexes, *self._find_links, *self._first, *self._tied.values()]
        self._flat = {*self._find_links, *(it.removesuffix(_FLAT) for it in sources if _FLAT in it)}
        self.downloader = Downloader(settings, sources)  # which refuses a malformed address
        self.is_local = all(Link(each).is_file for each in sources)
        self._unreachable: dict[str, DownloadError] = {}
        """These are not asked again for each project."""
        self._context, self._scratch = context, scratch
        self._pages: dict[str, list[Link]] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def files(self, name: str, is_enough: Callable[[list[File]], bool] | None = None) -> list[File]:
        """Return a project's files from every index.

        An index that fails is an error, since another may hold a stranger's project of that name.
        `is_enough` may excuse it if a checksum vouches for one of the other files.
        """
        name = canonicalize_name(name)
        if name in self._tied:
            return self._files_at(self._tied[name], name)
        first = next((each for each in self._first if self._files_at(each, name)), None)
        sources = [*self._find_links, *([first] if first else self._indexes)]
        files: list[File] = []
        failures = []
        for source in sources:
            try:
                files += self._files_at(source, name)
            except UnavailableError as error:
                failures.append(error)
        if failures and not (is_enough and is_enough(files)):
            if len(sources) == 1:
                raise failures[0]
            raise UnavailableError(failures[0].cause, f"{failures[0].cure}\n{_NO_OTHER_INDEX}")
        return files

    def fetch(self, link: Link, progress: Progress = lambda done, total: None) -> Path:
        """Return the link's file, downloaded under its own name.

        It is kept in the cache only if its hash is known, and otherwise in the scratch folder.
        """
        if link.is_file and not hashes_of(link):
            return link.file_path
        digest = hashes_of(link).get("sha256", "")
        with self._locks[digest or link.url]:
            if digest.isalnum() and not link.is_file:
                cache.hold(kept := self._context.folder("downloads", "wheels"))
                folder = kept / digest
            else:
                folder = self._scratch / str(hash(link.url))
            folder.mkdir(exist_ok=True)
            remove_leftovers(folder)
            path = folder / filename_of(link)
            if not path.is_file() or digest not in ("", file_digest(path)):
                self.downloader.save_archive(path.name, link.url, path, hashes_of(link), progress)
        return path

    def _files_at(self, source: str, name: str) -> list[File]:
        source = source.removesuffix(_FLAT)
        page = source if source in self._flat else f"{source.rstrip('/')}/{name}/"
        return list(files_among(self._links(source, page, name), name))

    def _links(self, source: str, page: str, name: str) -> list[Link]:
        with self._locks[page]:
            if page not in self._pages:
                self._check_usable(source)
                try:
                    self._pages[page] = self._read_with_keyring(source, page, name)
                except DownloadError as error:
                    if error.unreachable:
                        self._unreachable[source] = error
                    is_index = page != source
                    if not (is_index and self._means_no_project(error, source, name)):
                        raise
                    self._pages[page] = []
            return self._pages[page]

    def _check_usable(self, source: str) -> None:
        """Fail for a source that would only seem to be empty, or that must not be asked."""
        if error := self._unreachable.get(source):
            raise error
        if variable := VARIABLE.search(unquote(source)):
            cause = f"{source} needs the variable {variable[1]}, which is empty or not set."
            raise UnavailableError(cause, "Set it.")
        if not self.downloader.settings.is_secure(source):
            host = urlsplit(without_login(source)).netloc
            raise UnavailableError(
                f"{source} is not used, since anyone on the way could alter what plain HTTP "
                "carries.",
                f"Use HTTPS, or add {host} to pip's 'trusted-host' or to PIP_TRUSTED_HOST.",
            )
        if not self.is_local and (link := Link(source)).is_file and not link.file_path.exists():
            cause = f"{link.file_path}, which is named as an index or find-links, does not exist."
            raise UnavailableError(cause, "Check the path, and that its disk is mounted.")

    def _means_no_project(self, error: DownloadError, index: str, name: str) -> bool:
        """Tell whether an HTTP error means that the index has no such project.

        An index in a storage bucket, such as PyTorch's, says 403 for what it does not list.
        """
        if error.status == 403:
            with suppress(UnavailableError):
                links = self._read(f"{index.rstrip('/')}/", name, is_front=True)
                folders = (Path(each.parsed.path) for each in links if not _is_archive(each))
                listed = {canonicalize_name(each.name) for each in folders}
                return bool(listed) and name not in listed
        return error.status in (404, 410)

    def _read_with_keyring(self, source: str, page: str, name: str) -> list[Link]:
        """Read a page, and if that needs a login, try again with one from the keyring."""
        try:
            return self._read(page, name)
        except DownloadError as error:
            settings = self.downloader.settings
            provider = settings.pip.get("keyring-provider", "auto")
            # As in pip, 'auto' leaves the keyring alone under no-input, since it might prompt.
            must_not_prompt = provider == "auto" and settings.pip_flag("no-input")
            if error.status != 401 or provider == "disabled" or must_not_prompt:
                raise
            parts = urlsplit(source)
            places = (without_login(source), parts.netloc.rpartition("@")[2])
            logins = (get_keyring_auth(place, parts.username) for place in places)
            if not (login := process.interruptibly(lambda: next(filter(None, logins), None))):
                raise
            self.downloader.logins.add(source, login)
        return self._read(page, name)

    def _read(self, page: str, name: str, *, is_front: bool = False) -> list[Link]:
        if (link := Link(page)).is_file:
            return _links_in(link.file_path, as_index=page not in self._flat)
        if _is_archive(link):
            return [link]
        what = f"the list of {name}'s files"
        response, body = self.downloader.read(what, page, _ACCEPT, INDEX_PAGE_BYTES)
        kind = response.headers.get("Content-Type", "")
        try:
            if kind.startswith(_JSON):
                links = list(self._parse_json(Link(response.url).url_without_fragment, body))
            else:
                links = list(parse_html_page(_page(Link(response.url), body)))
            has_files = is_front or any(map(_is_archive, links))
            if not (has_files or _LISTING.search(body)) and _MARKUP.sub(b"", body):
                raise ValueError("it is another web page, such as an error or a login form")
        except (AttributeError, RecursionError, TypeError, ValueError) as error:
            raise UnavailableError(
                f"{page} is not the page of a package index: {error}.",
                "Try again. If it persists, check pip's index settings (pip config list).",
            ) from error
        return links

    def _parse_json(self, page: str, body: bytes) -> Iterator[Link]:
        """Yield the files on a project's page in the JSON form of the Simple API.

        Most are wheels that the target cannot use. For speed, a release keeps one of each kind.
        """
        seen = set[tuple[str, str]]()
        for file in json.loads(decode_text(body)).get("files", []):
            if (name := file.get("filename", "")).endswith(".whl") and name.count("-") > 3:
                _, version, ending = name.split("-", 2)
                if (kind := self._foreign_kind(ending)) and (version, kind) in seen:
                    continue
                seen.add((version, kind))
            if url := file.get("url"):
                uploaded, size = file.get("upload-time"), file.get("size")
                yield SizedLink(
                    url if url.startswith("https://") else urljoin(page, url),  # which is slow
                    page,
                    yank_reason=file.get("yanked") or None,
                    requires_python=file.get("requires-python"),
                    dist_info_metadata=file.get("core-metadata", file.get("dist-info-metadata")),
                    hashes=file.get("hashes"),
                    upload_time=datetime.fromisoformat(uploaded) if uploaded else None,
                    size=size if isinstance(size, int) else 0,
                )


def _is_archive(link: Link) -> bool:
    return is_archive_file(filename_of(link))


def as_url(place: str) -> str:
    """Return a URL as it is, and a path as a file: URL."""
    return place if "://" in place or place.startswith("file:") else user_path(place).as_uri()


def _page(link: Link, body: bytes) -> IndexPage:
    return IndexPage(link, decode_text(body).encode(), "utf-8", "")


def _foreign_kind(target: ResolveRequest | None, ending: str) -> str:
    """Return what a wheel is for, or nothing if it may suit the target.

    `ending` is what follows the version in its name. Wheels of one kind are all of no use to the
    target for the same reason.
    """
    abi, _, platform = ending.removesuffix(".whl").partition("-")[2].rpartition("-")
    if "linux" not in platform:
        return "" if "any" in platform else "another system"
    if not (target and target.platforms):
        return ""
    if target.arch not in platform:
        return "another CPU"
    suits = any(each in abi for each in (abi_tag(target.python), "abi3", "none"))
    return "" if suits else f"another Python on {'musl' if 'musl' in platform else 'glibc'}"


def _links_in(path: Path, *, as_index: bool = False) -> list[Link]:
    if as_index and (path / "index.html").is_file():
        path /= "index.html"
    if path.is_dir():
        files = sorted(each for each in path.iterdir() if each.is_file())
        return [link for each in files for link in _links_in(each)]
    if path.suffix in (".html", ".htm") and path.is_file():
        return list(parse_html_page(_page(Link.from_path(path), path.read_bytes())))
    return [Link.from_path(path)] if path.is_file() else []


def files_among(links: Iterable[Link], name: str) -> Iterator[File]:
    """Yield the links that are wheels or sdists of the project `name`."""
    for link in links:
        with suppress(ValueError):  # not named like a distribution
            if (filename := filename_of(link)).endswith(".whl"):
                project, version, rest = filename.split("-", 2)
                if _canonical(project) == name:
                    yield File(_version(version), link, *_tags_and_build(rest))
            elif _canonical(filename[: len(name) + 1]) == f"{name}-" and _is_archive(link):
                yield File(_version(splitext(filename)[0][len(name) + 1 :]), link)


# A project may have thousands of wheels, which share a few versions and endings.
_canonical = lru_cache(maxsize=64)(canonicalize_name)
_version = lru_cache(maxsize=4096)(Version)


@lru_cache(maxsize=4096)
def _tags_and_build(ending: str) -> tuple[frozenset[Tag], BuildTag]:
    _, _, build, tags = parse_wheel_filename(f"any-0-{ending}")
    return tags, build
