"""Read requirements files as pip reads them."""

import os
import re
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn
from urllib.parse import parse_qs, urljoin

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from unearth import Link
from unearth.utils import is_archive_file

from buildkit.core import files
from buildkit.core.errors import InputError
from buildkit.core.files import decode_text, read_text
from buildkit.core.redaction import RELEASE, hide, hide_tokens
from buildkit.index.client import VARIABLE, as_url
from buildkit.network import settings as network
from buildkit.network.download import Downloader
from buildkit.network.settings import (
    BUILD_LIMITS,
    FIRST_INDEXES,
    PACKAGE_DATES,
    PACKAGE_INDEXES,
    user_path,
    without_login,
)

UNNAMED = "unnamed.project"
"""Stands for the name of a project that is given only by its path or address."""
SOURCE_OPTIONS = ("index-url", "extra-index-url", "find-links", "no-index")

_RIVALS = {"no-binary": "only-binary", "all-releases": "only-final"}
_RIVALS |= {second: first for first, second in _RIVALS.items()}
_LISTS = ("extra-index-url", "find-links", "trusted-host", *_RIVALS)
_ADDED_UP = (*_LISTS, FIRST_INDEXES, PACKAGE_INDEXES, PACKAGE_DATES)
_SWITCHES = ("no-index", "pre", "prefer-binary", "require-hashes", "no-require-hashes")
_OTHER_LISTS = (
    *("-r --requirement", "-c --constraint"),
    *("-C --config-settings", "--hash", "--use-feature"),
)
_SHORT = {"index-url": "-i", "find-links": "-f"}
_COMMENT = re.compile(r"(^|\s)#.*")
_ADDRESS_PART = re.compile(r"""[^/@:=?#&;"']+""")
_HASH = re.compile(r"sha(256|384|512):[0-9a-f]+")
_PATH_OR_URL = re.compile(
    r"(?:(?P<name>[\w.-]+)\s*(?P<early>\[[^\]]*\])?\s*@\s*)?"
    r"(?P<place>.+?)(?P<late>\[[\w\s,.-]*\])?(?P<marker>\s*;\s*\(*\s*['\"a-z].*[<>=n].*)?"
)


@dataclass(frozen=True)
class Line:
    """One requirement, with its options and the place where it was stated."""

    requirement: Requirement
    where: str
    """Such as requirements.txt:3, or nothing for the command line."""
    hashes: frozenset[str] = frozenset()
    """Each as ALGORITHM:DIGEST."""
    config_settings: tuple[str, ...] = ()
    links: tuple[Link, ...] = ()
    """Files that a lock names, beside those of the indexes."""
    is_locked: bool = False
    """Whether a lock lists it. It is then taken as it stands, and its dependencies are not read."""


def name_of(wanted: Line | Requirement) -> str:
    """Return the normalised name of the required project."""
    return canonicalize_name((wanted.requirement if isinstance(wanted, Line) else wanted).name)


def without_marker(wanted: Requirement) -> Requirement:
    """Return a copy of the requirement that applies everywhere."""
    (bare := copy(wanted)).marker = None
    return bare


@dataclass(frozen=True)
class Option:
    """An option for pip in a requirements file, such as --index-url."""

    name: str
    value: str
    text: str
    """The whole line, with its variables not filled in."""
    where: str


@dataclass
class Requirements:
    """The requirements, constraints and options of all the files that were read."""

    wanted: list[Line] = field(default_factory=list)
    constraints: list[Line] = field(default_factory=list)
    options: list[Option] = field(default_factory=list)
    _read: set[tuple[str, bool]] = field(default_factory=set)

    def read(self, url: str, *, as_constraints: bool = False, depth: int = 0) -> None:
        """Add what a file holds, and the files that it names."""
        if (url, as_constraints) in self._read:
            return
        self._read.add((url, as_constraints))
        if depth > files.NESTING:
            raise files.too_deep(f"The chain of -r and -c that leads to {display_url(url)}")
        lines = logical_lines(_read_url(url), display_url(url))
        self.read_lines(lines, url, as_constraints=as_constraints, depth=depth)

    def read_lines(
        self,
        lines: Iterable[tuple[str, str]],
        url: str,
        *,
        as_constraints: bool = False,
        depth: int = 0,
    ) -> None:
        """Add lines, each given as its place and its text, of the file at `url`."""
        for where, text in lines:
            with expanding_variables(text) as filled:
                options = self._add(filled, text, where, url, as_constraints=as_constraints)
                included = [
                    (_included_url(url, it, where), as_constraints) for it in options.requirement
                ]
                included += [(_included_url(url, it, where), True) for it in options.constraint]
            if len(self.wanted) + len(self.constraints) + len(self.options) > files.REQUIREMENTS:
                raise files.exceeded(where, f"{files.REQUIREMENTS:,} requirements")
            for other, constrains in included:
                self.read(other, as_constraints=constrains, depth=depth + 1)

    def _add(
        self, filled: str, text: str, where: str, url: str, *, as_constraints: bool
    ) -> Namespace:
        """Add one line's requirement, or its options for pip. Returns the options that count."""
        start, options = _split(filled, where)
        if start := options.editable or start:
            requirement = parse_requirement(start, where, beside=url)
            hashes, settings = _hashes(options.hash, where), tuple(options.config_settings)
            lines = self.constraints if as_constraints else self.wanted
            lines.append(Line(requirement, where, hashes, settings))
            return Namespace(requirement=(), constraint=())
        if options.hash:
            fix = "End the line before it with a backslash."
            raise InputError(f"{where}: --hash belongs to no requirement.", fix)
        self.options += (Option(*each, text, where) for each in _pip_options(options, url))
        return options

    def merge_pip_settings(self, pip: Mapping[str, str]) -> dict[str, str]:
        """Return pip's settings as the files' options change them."""
        settings = dict(pip)
        for each in self.options:
            if each.name == "index-url":
                settings["extra-index-url"] = ""
            if (rival := _RIVALS.get(each.name)) in settings:  # the later of the two wins
                named = set(map(canonicalize_name, each.value.split(",")))
                others = map(canonicalize_name, re.findall(r"[^\s,]+", settings[rival]))
                settings[rival] = " ".join(it for it in others if not named & {it, ":all:"})
            is_added = each.name in _ADDED_UP and each.value != ":none:"
            earlier = settings.get(each.name, "") if is_added else ""
            settings[each.name] = f"{earlier} {each.value}".strip()
        return settings


@contextmanager
def expanding_variables(text: str) -> Iterator[str]:
    """Yield the text with each ${NAME} replaced by the variable's value, unless that is empty.

    From then on `redact` puts the name back in every address. So does an error in the block.
    """
    for word in text.split() if VARIABLE.search(text) else ():
        if re.search(r"(?<!file)://", _expand(word)):
            _hide_variables(word)
    try:
        yield _expand(text)
    except InputError as error:
        cause = error.cause
        for variable in VARIABLE.finditer(text):
            value = rf"(?<![^\W_]){re.escape(_expand(variable[0]))}(?![^\W_])"
            cause = re.sub(value, variable[0], cause)
        raise InputError(cause, error.cure) from None


def _expand(text: str) -> str:
    return VARIABLE.sub(lambda match: os.environ.get(match[1]) or match[0], text)


def _hide_variables(address: str) -> None:
    """Hide each value and the part of the address around it. Logins and queries always are."""
    public = re.sub(r"(?<=://)[^/]*@|\?.*", "", address)
    for part in [*_ADDRESS_PART.findall(public), *(it[0] for it in VARIABLE.finditer(public))]:
        if (value := _expand(part)) != part:
            hide_tokens(value)  # a whole address, whose token may come back in another path
            hide(RELEASE.sub("", re.sub(r"^[\w+]+://([^/]*@)?|\?.*", "", value)), part)


def pip_constraints(settings: network.NetworkSettings, *, for_build: bool = False) -> Requirements:
    """Return the constraints that the user has set for every run of pip.

    Those `for_build` are the build constraints, which take the place of the others if set.
    """
    found = Requirements()
    for_builds = settings.pip_list("build-constraint") if for_build else []
    for place in for_builds or settings.pip_list("constraint"):
        found.read(as_url(place), as_constraints=True)
    for text in settings.pip.get(BUILD_LIMITS, "").splitlines() if for_build else ():
        found.constraints.append(Line(Requirement(text), "the build constraints"))
    found.constraints[:] = (replace(each, hashes=frozenset()) for each in found.constraints)
    return found


def parse_requirement(text: str, where: str = "", *, beside: str = "") -> Requirement:
    """Parse a requirement, a path or a URL. `where` is its place, for errors.

    A path becomes a file: URL. It starts at the working folder, or else at the folder of the
    requirements file whose URL is `beside`.
    """
    if len(text := text.strip()) > files.REQUIREMENT_CHARACTERS:
        limit = f"{files.REQUIREMENT_CHARACTERS:,} characters for a requirement"
        raise files.exceeded(where or "An argument", limit)
    if text.count("(") > files.NESTING:
        raise files.too_deep(where or "An argument")
    parts = _PATH_OR_URL.fullmatch(_with_path_quoted(text, beside))
    with suppress(InvalidRequirement):
        if not (parts and _is_path_or_url(parts["place"], is_named=bool(parts["name"]))):
            return Requirement(text)
        url = _to_url(parts["place"], where, beside)
        egg = parse_qs(url.partition("#")[2]).get("egg", [UNNAMED])[0]
        named = Requirement(f"{parts['name'] or egg}{parts['early'] or parts['late'] or ''}")
        extras = f"[{','.join(named.extras)}]" if named.extras else ""
        return Requirement(f"{named.name}{extras} @ {url} {parts['marker'] or ''}".strip())
    fix = "Write it like 'numpy>=2', like 'name @ URL', or as a path such as ./project."
    raise InputError(f"{where}{where and ': '}'{text}' is not a requirement.", fix)


def display_url(url: str) -> str:
    """Return a URL for messages: a local file as its path, relative to the working folder."""
    if not url.startswith("file:"):
        return url
    path = Link(url).file_path
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _is_path_or_url(text: str, *, is_named: bool) -> bool:
    return is_named or "/" in text or text.startswith(".") or is_archive_file(text)


def _with_path_quoted(text: str, beside: str) -> str:
    """Turn a path into an address if it exists and holds a sign that could end it: # ; or [."""
    name, rest = re.findall(r"(?s)^([\w.-]+\s*(?:\[[^\]]*\])?\s*@\s*)?(.*)", text)[0]
    ends = [match.start() for match in re.finditer(r"\s*[#;\[]|\Z", rest)]
    for end in reversed(ends[1:]):
        is_path = _is_path_or_url(rest[:end], is_named=bool(name))
        if is_path and (found := _find(rest[:end], beside)):
            return f"{name}{found.resolve().as_uri()}{rest[end:]}"
    return text


def _find(path: str, beside: str) -> Path | None:
    folders = [Path.cwd(), *([Link(beside).file_path.parent] if beside.startswith("file:") else [])]
    candidates = (user_path(path) if path.startswith("~") else each / path for each in folders)
    return next(filter(os.path.exists, candidates), None)


def _to_url(place: str, where: str, beside: str) -> str:
    if re.match(r"[\w+]+://", place):
        without_login(place)  # which refuses a malformed address
        return place.replace(" ", "%20")
    path, sign, fragment = place.removeprefix("file:").partition("#")
    if not (found := _find(path, beside)):
        raise InputError(f"{where}{where and ': '}{path} does not exist.", "Check the path.")
    return found.resolve().as_uri() + sign + fragment


def _read_url(url: str) -> str:
    if url.startswith("file:"):
        return read_text(Link(url).file_path)
    return decode_text(Downloader(network.read_settings()).read("requirements", url)[1])


def logical_lines(text: str, file: str) -> Iterator[tuple[str, str]]:
    """Yield each line's place and text, without comments and joined at a final backslash."""
    if text.count("\n") > files.REQUIREMENTS_FILE_LINES:
        raise files.exceeded(file, f"{files.REQUIREMENTS_FILE_LINES:,} lines")
    first, parts = 0, list[str]()
    for number, line in enumerate([*text.split("\n"), ""], 1):
        first = first if parts else number
        line = _COMMENT.sub("", line).rstrip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if len(whole := "".join(parts)) > files.LINE_CHARACTERS:
                limit = f"{files.LINE_CHARACTERS:,} characters for a line"
                raise files.exceeded(f"{file}:{first}", limit)
            if whole := " ".join(whole.split()):
                yield f"{file}:{first}", whole
            parts = []


class _OptionParser(ArgumentParser):
    """Parses the options on a line of a requirements file, and raises ValueError for others."""

    def __init__(self) -> None:
        super().__init__(add_help=False)
        for name in ("index-url", *_LISTS):
            flags = filter(None, (_SHORT.get(name), f"--{name}"))
            self.add_argument(*flags, dest=name, action="append", default=[])
        for name in _SWITCHES:
            self.add_argument(f"--{name}", dest=name, action="append_const", const="1", default=[])
        for names in _OTHER_LISTS:
            self.add_argument(*names.split(), action="append", default=[])
        self.add_argument("-e", "--editable")

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


_OPTION_PARSER = _OptionParser()


def _split(text: str, where: str) -> tuple[str, Namespace]:
    """Split a line into its requirement, which may be empty, and its options."""
    # A marker may follow -e PATH, and its quotes are not the shell's.
    text = re.sub(r"""^(?:-e|--editable)[ =](?=[^"'].*;)""", "", text)
    start, rest = re.findall(r"^(.*?)((?:^|\s)-.*)?$", text)[0]
    try:
        return start, _OPTION_PARSER.parse_args(shlex.split(rest))
    except ValueError as error:
        fix = "Correct that line. It may hold only the options that pip takes in such a file."
        raise InputError(f"{where}: {error}.", fix) from None


def _hashes(texts: list[str], where: str) -> frozenset[str]:
    for text in texts:
        if not _HASH.fullmatch(text.lower()):
            raise InputError(f"{where}: '{text}' is not a hash.", "Write it as sha256:DIGEST.")
    return frozenset(map(str.lower, texts))


def _pip_options(options: Namespace, url: str) -> Iterator[tuple[str, str]]:
    for name in ("index-url", *_LISTS, *_SWITCHES):
        for value in getattr(options, name):
            if name in SOURCE_OPTIONS and name not in _SWITCHES and "://" not in value:
                near = Link(url).file_path.parent / value if url.startswith("file:") else None
                value = as_url(str(near) if near and near.exists() else value)
            hide_tokens(value)
            yield name, value


def _included_url(url: str, name: str, where: str) -> str:
    if "://" in name or not url.startswith("file:"):
        return urljoin(url, name)
    path = Link(url).file_path.parent / name
    if not path.is_file():
        fix = "Check the path, which starts at the folder of that file."
        raise InputError(f"{where}: there is no file {name}.", fix)
    return path.resolve().as_uri()
