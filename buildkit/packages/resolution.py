"""The releases that satisfy a request, and their files."""

import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from urllib.parse import urljoin, urlsplit
from urllib.request import url2pathname

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version
from unearth import Link

from buildkit.core import network
from buildkit.core.context import Context
from buildkit.core.download import Downloader
from buildkit.core.errors import InputError
from buildkit.core.files import decode_text, read_text
from buildkit.core.inputs import Input
from buildkit.core.relay import relaying
from buildkit.packages.indexes import Indexes, as_url
from buildkit.packages.request import Request
from buildkit.packages.uv import Uv
from buildkit.packages.view import Candidates, View

_DOWNLOADS_AT_ONCE = 6
_INCLUDE = re.compile(r"(?:-[cr]|--constraint|--requirement)[\s=]*(\S+)")


@contextmanager
def resolve(context: Context, request: Request, pins: Sequence[Input]) -> Iterator["Resolution"]:
    """The pins only constrain: they need be neither complete nor all of use."""
    with context.scratch() as scratch:
        indexes = Indexes(context, network.read_settings(), scratch)
        candidates = Candidates(indexes, request, pins, context.ledger)
        view = View(indexes, candidates, request.given)
        with relaying(view.answer) as relay:
            resolution = Resolution(Uv(context, request, indexes, relay, scratch), view, candidates)
            indexes.warn_of_skipped()
            yield resolution


class Resolution:
    def __init__(self, uv: Uv, view: View, candidates: Candidates) -> None:
        self._uv, self._view, self._candidates = uv, view, candidates
        self._listing = uv.scratch / "resolved.txt"
        self._constraints = _read_constraints(uv.indexes.downloader)
        self._wanted = list(map(_parse, uv.request.requirements))
        self._compile()
        chosen = map(Requirement, read_text(self._listing).splitlines())
        self._chosen = {str(canonicalize_name(each.name)): each for each in chosen}
        given = [self._chosen.pop(each.name, None) for each in uv.request.given]
        self.uses_given = any(given)
        self.is_partial = bool(uv.indexes.skipped)

    def fetch(self) -> dict[str, Path | None]:
        """Each project's file, the given wheels aside. A repository or a folder has none."""

        def fetch_one(name: str) -> Path | None:
            link = self._link(name)
            is_folder = link.is_vcs or (link.is_file and link.file_path.is_dir())
            return None if is_folder else self._uv.indexes.fetch(link)

        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            return dict(zip(self._chosen, pool.map(fetch_one, self._chosen), strict=True))

    def install(self, python: Path) -> None:
        """Into that Python's environment. An sdist is built on the way."""
        # Builds write no bytecode, so each would compile the backend again.
        options = ("--no-deps", "--no-sources", "--compile-bytecode", f"--python={python}")
        self._uv.run("pip", "install", *options, "-r", self._listing.name)

    def held_back(self) -> str:
        """A warning if some project's newest release has no wheel for the target."""
        request, older = self._uv.request, []
        limits = [*self._wanted, *self._constraints]
        limits += [it for name in self._taken() for it in self._view.requirements(self._link(name))]
        for name, version in self._taken().items():
            allowed = SpecifierSet()
            for limit in limits:
                if canonicalize_name(limit.name) == name and request.applies(limit):
                    allowed &= limit.specifier
            if newest := self._candidates.newest_unusable(name, version, allowed):
                older.append(f"{name} {version} (not {newest})")
        if not older:
            return ""
        return (
            f"Older releases are used, since the newest have no wheel for Python {request.python} "
            f"on {request.platforms[0]}: {', '.join(older)}. To use a newer one, build its wheel "
            "and pass it with --with."
        )

    def _compile(self) -> None:
        request, settings = self._uv.request, self._uv.indexes.downloader.settings
        wanted = self._write("wanted.txt", self._wanted)
        constraints = self._write("constraints.txt", self._constraints)
        options = [
            f"--python={request.interpreter}",
            "--no-header",
            "--no-annotate",
            "--no-sources",
        ]
        options += [f"--constraint={constraints.name}"]  # uv would split a path at its spaces
        options += ["--prerelease=allow"] if settings.pip_flag("pre") else []
        if request.platforms:
            # For the markers. The view has chosen by the exact tags, of which uv knows only some.
            system = "unknown-linux-musl" if "musl" in request.platforms[0] else "manylinux_2_40"
            options += [f"--python-platform={request.arch}-{system}", "--only-binary=:all:"]
            options += [f"--python-version={request.python}.99"]
        self._uv.run("pip", "compile", *options, f"--output-file={self._listing}", wanted.name)

    def _write(self, name: str, requirements: Iterable[Requirement]) -> Path:
        lines = []
        for requirement in map(copy, requirements):
            if (url := requirement.url) and url.startswith(("http://", "https://")):
                requirement.url = self._uv.relay.url + self._view.add(url)
            lines.append(f"{requirement}\n")
        (path := self._uv.scratch / name).write_text("".join(lines), "utf-8")
        return path

    def _taken(self) -> dict[str, Version]:
        exact = {name: each.specifier for name, each in self._chosen.items() if not each.url}
        return {name: Version(next(iter(each)).version) for name, each in exact.items()}

    def _link(self, name: str) -> Link:
        url, relay = self._chosen[name].url, self._uv.relay.url
        if not url:
            return self._view.offered[name][self._taken()[name]].link
        return self._view.link(url.removeprefix(relay)) if url.startswith(relay) else Link(url)


def _parse(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement as error:
        raise InputError(
            f"'{text}' is not a requirement.", "Write it like 'numpy>=2', or like 'name @ URL'."
        ) from error


def _read_constraints(downloader: Downloader) -> list[Requirement]:
    """The user's for pip. Options among them are passed over, so uv asks no index but ours."""
    found, places = [], [as_url(each) for each in downloader.settings.pip_list("constraint")]
    for place in places:
        for line in _lines(downloader, place):
            if included := _INCLUDE.match(line):
                places += {urljoin(place, included[1])}.difference(places)
            elif line and not line.startswith("-"):
                try:
                    found.append(Requirement(line.partition(" --")[0]))
                except InvalidRequirement as error:
                    raise InputError(
                        f"'{line}' in pip's constraints, {place}, is not a requirement.",
                        "Write it like 'numpy<2'.",
                    ) from error
    return found


def _lines(downloader: Downloader, url: str) -> list[str]:
    if url.startswith("file:"):
        text = read_text(Path(url2pathname(urlsplit(url).path)))
    else:
        text = decode_text(downloader.read("pip's constraints", url)[1])
    return [each.strip() for each in re.sub(r"(?m)(^|\s)#.*|\\\n", " ", text).splitlines()]
