"""The one index that uv sees: the user's own wheels, and of all others what suits the target."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from io import BytesIO
from urllib.parse import quote, unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import Version
from unearth import Link

from buildkit.binary.wheel import parse_metadata, read_metadata
from buildkit.core.download import DownloadError
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.relay import Reply
from buildkit.packages.candidates import Candidates
from buildkit.packages.indexes import File, Indexes, filename_of
from buildkit.packages.request import Given


class View:
    """Its paths are NAME/, NAME/VERSION/FILE, and direct/NUMBER/FILE for a requirement's URL."""

    def __init__(self, indexes: Indexes, candidates: Candidates, given: Sequence[Given]) -> None:
        self._indexes, self._candidates = indexes, candidates
        self._given = {each.name: each for each in given}
        self._links: dict[str, Link] = {}
        self._metadata = cache(self._read_metadata)
        self.offered: dict[str, dict[Version, File]] = {}

    def add(self, url: str) -> str:
        """The path under which the file at `url` is served."""
        link = Link(url)
        self._links[path := f"direct/{len(self._links)}/{filename_of(link)}"] = link
        return quote(path) + (f"#subdirectory={link.subdirectory}" if link.subdirectory else "")

    def link(self, path: str) -> Link:
        return self._links[unquote(path.partition("#")[0])]

    def requirements(self, wheel: Link) -> Iterator[Requirement]:
        for text in parse_metadata(self._metadata(wheel)).requirements:
            with suppress(InvalidRequirement):  # uv is more forgiving
                yield Requirement(text)

    def answer(self, method: str, path: str, headers: Mapping[str, str]) -> Reply:
        name, _, file = path.partition("/")
        if not file:
            page = {"meta": {"api-version": "1.0"}, "name": name, "files": self._page(name)}
            kind = {"Content-Type": "application/vnd.pypi.simple.v1+json"}
            return Reply(BytesIO(json.dumps(page).encode()), kind)
        if name in self._given:
            return Reply(BytesIO(_metadata_of(self._given[name])))
        if path.endswith(".metadata"):
            return Reply(BytesIO(self._metadata(self.link(path.removesuffix(".metadata")))))
        return Reply(self._indexes.fetch(self.link(path)).open("rb"))

    def _page(self, name: str) -> list[dict[str, object]]:
        if given := self._given.get(name):
            wheel = f"{name.replace('-', '_')}-{given.version}-py3-none-any.whl"
            return [_entry(wheel, wheel)]
        self.offered[name] = self._candidates.of(name)
        page = []
        for version, file in self.offered[name].items():
            path = f"{version}/{filename_of(file.link)}"
            self._links[f"{name}/{path}"] = file.link
            page.append(_entry(filename_of(file.link), path) | {"yanked": file.link.is_yanked})
        return page

    def _read_metadata(self, wheel: Link) -> bytes:
        if wheel.dist_info_link and not wheel.is_file:
            with suppress(DownloadError):  # some mirrors announce it, and do not have it
                _, body = self._indexes.downloader.read("metadata", wheel.dist_info_link.url)
                if b"Metadata-Version:" in body:  # or uv would pass over the release
                    return body
        file = self._indexes.fetch(wheel)
        try:
            return read_metadata(file)
        except InputError as error:
            cause = f"{wheel.url} is not a valid wheel.\n{error.cause}"
            raise UnavailableError(cause, "Replace or remove it there.") from error


def _entry(filename: str, path: str) -> dict[str, object]:
    has_metadata = filename.endswith(".whl")
    return {"filename": filename, "url": quote(path), "hashes": {}, "core-metadata": has_metadata}


def _metadata_of(given: Given) -> bytes:
    lines = ["Metadata-Version: 2.1", f"Name: {given.name}", f"Version: {given.version}"]
    return "\n".join([*lines, *(f"Requires-Dist: {each}" for each in given.requirements)]).encode()
