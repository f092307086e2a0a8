"""Offer uv a local index that has, for each release of a project, the best file for the target."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from io import BytesIO
from itertools import product
from pathlib import Path
from urllib.parse import quote, unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version
from unearth import Link

from buildkit.binary.wheel import Wheel, parse_metadata, read_metadata
from buildkit.core.context import fingerprint
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import file_digest
from buildkit.core.ledger import Input, Ledger
from buildkit.core.versions import allows_python
from buildkit.index.client import File, Indexes, filename_of, hashes_of
from buildkit.index.request import ResolveRequest, supported_tags
from buildkit.index.uv_sources import check_from_index
from buildkit.network.download import DownloadError
from buildkit.network.relay import Reply

_BY_ADDRESS = re.compile(r"(?im)^((?:Requires-Dist:\s*)?([\w.-]+) *(?:\[.*?\])?) *@ *(\S+)")


class Candidates:
    """Chooses the files that uv may see, by the target's tags, pip's settings and the pins."""

    def __init__(
        self, indexes: Indexes, request: ResolveRequest, pins: Sequence[Input], ledger: Ledger
    ) -> None:
        self._indexes, self._request, self._ledger = indexes, request, ledger
        self.settings = indexes.downloader.settings
        self.pins = {pin.name: pin for pin in pins}
        self.may_build: dict[str, bool] = {}
        """Under pip's prefer-binary, a project's sdists are withheld until they are needed."""
        tags = supported_tags(request.python, request.platforms)
        self._ranks = {tag: rank for rank, tag in enumerate(reversed(tags), 1)}

    def of(self, name: str) -> dict[Version, File]:
        """Return the best file of each release. A pinned project has only its pinned file."""
        if pyproject := self._ledger.pyproject:
            check_from_index([name], [pyproject], self._request)
        if pin := self.pins.get(name):
            files = self._indexes.files(name, lambda it: bool(pin.digest and self._pinned(it, pin)))
            if file := self._pinned(files, pin):
                return {file.version: file}
            if any(each.has_version(pin.version) for each in files):
                lack = f"the index has no file of {name}=={pin.version} with the pinned hash"
                raise self._ledger.drift(lack)
            return {}
        best = {it.version: it for it in reversed(self.usable(self._indexes.files(name), name))}
        wheels = {version: file for version, file in best.items() if file.tags}
        if wheels and self.settings.pip_flag("prefer-binary"):
            return best if self.may_build.setdefault(name, False) else wheels
        return best

    def newest_unusable(
        self, name: str, taken: Version, limits: list[Requirement]
    ) -> Version | None:
        """Return the release that would have been taken if it had a wheel for the target."""
        if name in self.pins:
            return None
        specifiers = (str(it.specifier) for it in limits if canonicalize_name(it.name) == name)
        allowed = SpecifierSet(",".join(specifiers))
        newer = {
            each.version
            for each in self._indexes.files(name)
            if each.version > taken and each.version in allowed and not each.version.is_prerelease
            if not each.link.is_yanked and self.suits_python(each)
        }
        # If one of them is usable, then something else holds the project back.
        return max(newer) if newer and newer.isdisjoint(self.of(name)) else None

    def _pinned(self, files: list[File], pin: Input) -> File | None:
        for file in self.usable(files, pin.name):
            if file.has_version(pin.version):
                listed = hashes_of(file.link).get("sha256")
                if pin.digest in ("", listed or file_digest(self._indexes.fetch(file.link))):
                    return file
        return None

    def usable(self, files: list[File], name: str) -> list[File]:
        """Return the files that may be installed, best first, and of equals the first found."""
        option = "only-binary" if self._request.platforms else self.format_option(name)
        wheels, sdists = option != "no-binary", option != "only-binary"
        usable = [each for each in files if (wheels and self._rank(each) if each.tags else sdists)]
        usable.sort(key=lambda it: (not it.link.is_yanked, self._rank(it), it.build), reverse=True)
        return list(filter(self.suits_python, usable))

    def _rank(self, file: File) -> int:
        return max((self._ranks.get(tag, 0) for tag in file.tags), default=0)

    def format_option(self, name: str) -> str:
        """Return "only-binary", "no-binary" or "". As in pip, a name wins over :all:."""
        for key, option in product((name, ":all:"), ("only-binary", "no-binary")):
            names = ",".join(self.settings.pip_list(option)).split(",")
            if any(canonicalize_name(each) == key for each in names):
                return option
        return ""

    def suits_python(self, file: File) -> bool:
        return allows_python(file.link.requires_python, self._request.python)


class LocalIndex:
    """The index that the relay serves to uv.

    Its paths are NAME/, NAME/VERSION/FILE, and direct/KEY/FILE for a requirement's URL.
    """

    def __init__(self, indexes: Indexes, candidates: Candidates, given: Sequence[Wheel]) -> None:
        self._indexes, self.candidates = indexes, candidates
        self._given = {each.project: each for each in given}
        self._links: dict[str, Link] = {}
        self._metadata = cache(partial(wheel_metadata, indexes, indexes.fetch))
        self.offered: dict[str, dict[Version, File]] = {}
        self.url = ""
        """The relay's, once it runs."""

    def for_uv(self, text: str) -> str:
        """Return requirements or metadata, with each web URL changed to lead through the relay."""
        return _BY_ADDRESS.sub(self._relayed, text)

    def link(self, url: str) -> Link:
        """Return the real link behind a URL that uv was given."""
        return self._links.get(unquote(url.removeprefix(self.url).partition("#")[0])) or Link(url)

    def requirements(self, wheel: Link) -> Iterator[Requirement]:
        for text in parse_metadata(self._metadata(wheel)).requirements:
            with suppress(InvalidRequirement):  # uv is more forgiving
                yield Requirement(text)

    def answer(self, method: str, path: str, headers: Mapping[str, str]) -> Reply:
        """Answer uv's request for a project's page, a wheel's metadata or a file."""
        name, _, file = path.partition("/")
        if not file:
            return page_reply(name, self._page(name))
        if name in self._given:
            metadata = self._given[name].resolver_metadata
        elif path.endswith(".metadata"):
            wheel = self._links[unquote(path).removesuffix(".metadata")]
            metadata = self._metadata(wheel).decode(errors="replace")
        else:
            return Reply(self._indexes.fetch(self._links[unquote(path)]).open("rb"))
        return Reply(BytesIO(self.for_uv(metadata).encode()))

    def _relayed(self, requirement: re.Match[str]) -> str:
        start, name, url = requirement.groups()
        if canonicalize_name(name) in self._given:  # which takes its place
            return start
        if url.startswith(("http://", "https://")):
            link = Link(url)
            self._links[path := f"direct/{fingerprint(url)}/{filename_of(link)}"] = link
            url = self.url + quote(path)
            url += f"#subdirectory={link.subdirectory}" if link.subdirectory else ""
        return f"{start} @ {url}"

    def _page(self, name: str) -> list[dict[str, object]]:
        if given := self._given.get(name):
            wheel = f"{name.replace('-', '_')}-{given.version}-py3-none-any.whl"
            return [page_entry(wheel, wheel)]
        self.offered[name] = self.candidates.of(name)
        page = []
        for version, file in self.offered[name].items():
            path = f"{version}/{filename_of(file.link)}"
            self._links[f"{name}/{path}"] = file.link
            yanked = file.link.is_yanked and name not in self.candidates.pins
            page.append(page_entry(filename_of(file.link), path) | {"yanked": yanked})
        return page


def announced_metadata(indexes: Indexes, wheel: Link) -> bytes:
    """Return a wheel's METADATA if the index offers it as a file of its own, or else b""."""
    if wheel.dist_info_link and not wheel.is_file:
        with suppress(DownloadError):  # some mirrors announce it, and do not have it
            _, body = indexes.downloader.read("metadata", wheel.dist_info_link.url)
            if b"Metadata-Version:" in body:  # or uv would pass over the release
                return body
    return b""


def wheel_metadata(indexes: Indexes, fetch: Callable[[Link], Path], wheel: Link) -> bytes:
    """Return a wheel's METADATA, downloading the wheel only if there is no other way."""
    if announced := announced_metadata(indexes, wheel):
        return announced
    file = fetch(wheel)
    try:
        return read_metadata(file)
    except InputError as error:
        cause = f"{wheel.url} is not a valid wheel.\n{error.cause}"
        raise UnavailableError(cause, "Replace or remove it there.") from error


def page_reply(name: str, entries: Sequence[Mapping[str, object]]) -> Reply:
    """Return a project's page in the JSON form of the Simple API."""
    page = {"meta": {"api-version": "1.0"}, "name": name, "files": entries}
    kind = {"Content-Type": "application/vnd.pypi.simple.v1+json"}
    return Reply(BytesIO(json.dumps(page).encode()), kind)


def page_entry(filename: str, path: str) -> dict[str, object]:
    """Return one file's entry for `page_reply`."""
    has_metadata = filename.endswith(".whl")
    return {"filename": filename, "url": quote(path), "hashes": {}, "core-metadata": has_metadata}
