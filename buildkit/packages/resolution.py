"""The releases that satisfy a request, and their files."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urljoin

from packaging.requirements import InvalidRequirement, Requirement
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
from buildkit.packages.indexes import Indexes, as_url, filename_of
from buildkit.packages.request import Request
from buildkit.packages.uv import CONSTRAINTS, Uv
from buildkit.packages.view import Candidates, View

_DOWNLOADS_AT_ONCE = 6
_SOURCE = re.compile(r"-[fi]|--(find-links|(extra-)?index-url|no-index)")
_INCLUDE = re.compile(r"(?:-[cr]|--constraint|--requirement)[\s=]*(\S+)")


@contextmanager
def resolve(context: Context, request: Request, pins: Sequence[Input]) -> Iterator["Resolution"]:
    """The pins only constrain: they need be neither complete nor all of use."""
    with context.scratch() as scratch:
        indexes = Indexes(context, network.read_settings(), scratch)
        view = View(indexes, Candidates(indexes, request, pins, context.ledger), request.given)
        with relaying(view.answer) as relay:
            view.url = relay.url
            yield Resolution(Uv(context, request, indexes, view, relay, scratch))


class Resolution:
    def __init__(self, uv: Uv) -> None:
        self._uv, self._listing = uv, uv.scratch / "resolved.txt"
        self._constraints = list(_read_constraints(uv.context, uv.indexes.downloader))
        self._wanted = list(map(_parse, uv.request.requirements))
        self._compile()
        self._links: dict[str, Link] = {}
        self._versions: dict[str, Version] = {}
        self.uses_given = False
        for each in map(Requirement, read_text(self._listing).splitlines()):
            name = canonicalize_name(each.name)
            if any(given.name == name for given in uv.request.given):
                self.uses_given = True
            elif each.url:
                self._links[name] = uv.view.link(each.url)
            else:
                self._versions[name] = Version(next(iter(each.specifier)).version)
                self._links[name] = link = uv.view.offered[name][self._versions[name]].link
                if link.is_yanked:
                    uv.context.warn(f"{filename_of(link)} is used, though it has been yanked.")
        is_pinned = self._links.keys() <= uv.view.candidates.pins.keys()
        self.is_partial = uv.indexes.report_skipped(vouched=is_pinned)

    def fetch(self) -> dict[str, Path | None]:
        """Each project's file, the given wheels aside. A repository or a folder has none."""

        def fetch_one(link: Link) -> Path | None:
            is_folder = link.is_vcs or (link.is_file and link.file_path.is_dir())
            return None if is_folder else self._uv.indexes.fetch(link)

        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            return dict(zip(self._links, pool.map(fetch_one, self._links.values()), strict=True))

    def install(self, python: Path) -> None:
        """Into that Python's environment. An sdist is built on the way."""
        # Builds write no bytecode, so each would compile the backend again.
        options = ("--no-deps", "--no-sources", "--compile-bytecode", f"--python={python}")
        self._uv.run("pip", "install", *options, "-r", self._listing.name)

    def held_back(self) -> str:
        """A warning if some project's newest release has no wheel for the target."""
        request, view = self._uv.request, self._uv.view
        required = (it for name in self._versions for it in view.requirements(self._links[name]))
        limits = list(filter(request.applies, [*self._wanted, *self._constraints, *required]))
        older = [
            f"{name} {version} (not {newest})"
            for name, version in self._versions.items()
            if (newest := view.candidates.newest_unusable(name, version, limits))
        ]
        if not older:
            return ""
        return (
            f"Older releases are used, since the newest have no wheel for Python {request.python} "
            f"on {request.platforms[0]}: {', '.join(older)}. To use a newer one, build its wheel "
            "and pass it with --with."
        )

    def _compile(self) -> None:
        request, settings = self._uv.request, self._uv.indexes.downloader.settings
        for name, requirements in (("wanted.txt", self._wanted), (CONSTRAINTS, self._constraints)):
            lines = "".join(f"{self._uv.view.for_uv(str(each))}\n" for each in requirements)
            (self._uv.scratch / name).write_text(lines, "utf-8")
        options = ["--no-header", "--no-annotate", "--no-sources", f"--constraint={CONSTRAINTS}"]
        options += [f"--python={request.interpreter}", f"--output-file={self._listing}"]
        options += ["--prerelease=allow"] if settings.pip_flag("pre") else []
        if request.platforms:
            # For the markers. The view has chosen by the exact tags, of which uv knows only some.
            system = "unknown-linux-musl" if "musl" in request.platforms[0] else "manylinux_2_40"
            options += [f"--python-platform={request.arch}-{system}", "--only-binary=:all:"]
            options += [f"--python-version={request.python}.99"]
        self._uv.run("pip", "compile", *options, "wanted.txt")


def _parse(text: str, where: str = "") -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement as error:
        cure = "Write it like 'numpy>=2', or like 'name @ URL'."
        raise InputError(f"'{text}'{where} is not a requirement.", cure) from error


def _read_constraints(context: Context, downloader: Downloader) -> Iterator[Requirement]:
    """The user's for pip. Options among them are passed over, so uv asks no index but ours."""
    places = [as_url(each) for each in downloader.settings.pip_list("constraint")]
    for place in places:
        for line in _lines(downloader, place):
            where, text = f"in pip's constraints, {place},", os.path.expandvars(line)
            if included := _INCLUDE.match(text):
                places += {urljoin(place, included[1])}.difference(places)
            elif _SOURCE.match(line):
                context.warn(f"'{line}' {where} is ignored. Set it in pip.conf instead.")
            elif line and not line.startswith("-"):
                yield _parse(text.partition(" --")[0], f" {where}")


def _lines(downloader: Downloader, url: str) -> list[str]:
    if url.startswith("file:"):
        text = read_text(Link(url).file_path)
    else:
        text = decode_text(downloader.read("pip's constraints", url)[1])
    return [each.strip() for each in re.sub(r"(?m)(^|\s)#.*|\\\n", " ", text).splitlines()]
