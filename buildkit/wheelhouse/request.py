"""What the user asks of a wheelhouse, read and checked."""

import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from unearth import Link

from buildkit.builder.digests import profile_digest
from buildkit.builder.settings import conceal
from buildkit.core.context import fingerprint
from buildkit.core.errors import InputError
from buildkit.core.files import file_digest
from buildkit.core.redaction import redact
from buildkit.index import Request
from buildkit.index.client import as_url
from buildkit.index.requirements import (
    SOURCE_OPTIONS,
    UNNAMED,
    Line,
    Requirements,
    parse_requirement,
    pips_constraints,
)
from buildkit.network import settings as network
from buildkit.network.authentication import without_login
from buildkit.target.load import is_built_in
from buildkit.target.platforms import platform_tags
from buildkit.target.profile import Profile
from buildkit.wheelhouse.project_files import check_uv_sources, read_file
from buildkit.wheelhouse.record import Package

_SHAPING = ("pre", "prefer-binary", "no-binary", "only-binary")
_LIKE_A_LIST = (".txt", ".in", ".toml", ".lock")


@dataclass(frozen=True)
class Choices:
    """The options that bear on which wheels the set gets."""

    compute: str | None = None
    newest: bool = False
    build: Collection[str] = ()
    take: Collection[str] = ()
    provided: Sequence[str] = ()
    ignore_hashes: bool = False


@dataclass(frozen=True)
class Order:
    profile: Profile
    target: Request
    choices: Choices
    wanted: tuple[Line, ...]
    """Only those whose markers hold on the target, and so without them."""
    constraints: tuple[Line, ...]
    pip: dict[str, str]
    """pip's settings, with the options in the files laid over them."""
    needs_hashes: bool

    def lines(self, name: str) -> list[Line]:
        return [each for each in (*self.wanted, *self.constraints) if name_of(each) == name]

    def specifier(self, name: str) -> SpecifierSet:
        return SpecifierSet(",".join(str(each.requirement.specifier) for each in self.lines(name)))

    def vouches_for(self, package: Package) -> bool:
        return package.action == "take" and package.name in self.choices.take

    def check_uv_sources(
        self, packages: Sequence[Package] = (), checkouts: Sequence[Path] = ()
    ) -> None:
        """Fail if an index would supply what [tool.uv.sources] places elsewhere."""
        check_uv_sources((*self.wanted, *self.constraints), packages, self.target, checkouts)

    def pinned(self, versions: Mapping[str, str]) -> "Order":
        pins = (Line(Requirement(f"{name}=={each}"), "") for name, each in versions.items())
        return replace(self, constraints=(*self.constraints, *pins))

    @property
    def sources(self) -> dict[str, str]:
        """The settings that builds follow too, as they do under pip."""
        return {key: self.pip[key] for key in (*SOURCE_OPTIONS, "trusted-host") if key in self.pip}

    def terms(self) -> tuple[str, ...]:
        """Equal on two machines if the same is asked, however the files are laid out."""
        return tuple(sorted(set(map(without_secrets, self._terms()))))

    def indexes(self) -> str:
        """Changes with the places that are asked, and with the files in a local one."""
        places = [self.pip.get(option, "").split() for option in SOURCE_OPTIONS]
        links = (Link(as_url(each)) for each in self.pip.get("find-links", "").split())
        folders = [it.file_path for it in links if it.is_file and it.file_path.is_dir()]
        files = [(it.name, it.stat().st_size) for top in folders for it in top.glob("*-*.*")]
        addresses = [[redact(without_login(url)) for url in each] for each in places]
        # A term shows ${NAME} and not its value, which may choose another file.
        urls = (each.requirement.url or "" for each in (*self.wanted, *self.constraints))
        filled = [without_login(url).partition("?")[0] for url in urls if "${" in redact(url)]
        addresses += [filled] if filled else []
        return fingerprint(addresses, sorted(files))

    def _terms(self) -> Iterator[str]:
        profile, choices = self.profile, self.choices
        own = "" if is_built_in(profile) else f" ({profile_digest(profile)[:12]})"
        yield f"--profile {profile.name}{own}"
        yield f"--python {self.target.python}"
        yield from [f"--compute {','.join(profile.gpu.compute)}"] if choices.compute else ()
        yield from ["--newest"] if choices.newest else ()
        for option in ("build", "take", "provided"):
            yield from (f"--{option} {each}" for each in getattr(choices, option))
        yield from (f"pip's {key} = {self.pip[key]}" for key in _SHAPING if key in self.pip)
        yield from ["--require-hashes"] if self.needs_hashes else ()
        yield from map(_term, self.wanted)
        yield from (f"the constraint {_term(each)}" for each in self.constraints)


def read_order(
    profile: Profile,
    python: str,
    choices: Choices,
    requirements: Sequence[str | Path],
    files: Sequence[str | Path],
    constraint_files: Sequence[str | Path] = (),
) -> Order:
    platforms = tuple(platform_tags(profile.libc.version, profile.arch, profile.libc.kind))
    target = Request("wheelhouse", (), python, Path(sys.executable), platforms)
    found, settings = Requirements(), network.read_settings()
    found.wanted += (Line(_argument(each), "") for each in requirements)
    for file in files:
        read_file(found, file, target)
    for file in constraint_files:
        found.read(as_url(str(file)), as_constraints=True)
    if not found.wanted:
        cause = f"{files[0]} holds no requirement." if files else "No requirement was given."
        raise InputError(cause, "Name some packages, or a file that lists them with -r.")
    found.constraints += pips_constraints(settings).constraints

    def settled(lines: Sequence[Line]) -> Iterator[Line]:
        for line in (each for each in lines if target.applies(each.requirement)):
            (bare := copy(line.requirement)).marker = None
            hashes = frozenset() if choices.ignore_hashes else line.hashes
            yield replace(line, requirement=bare, hashes=hashes)

    build, take = (set(map(canonicalize_name, each)) for each in (choices.build, choices.take))
    if both := sorted(build & take):
        raise InputError(f"Both --build and --take name {both[0]}.", "Leave one of them out.")
    wanted, constraints = tuple(settled(found.wanted)), tuple(settled(found.constraints))
    if not wanted:
        raise InputError(
            f"No requirement applies to {profile.name} with Python {python}, so the set would be "
            f"empty. Each has a marker that rules it out, such as: "
            f"{found.wanted[0].requirement.marker}",
            "Choose another --python or --profile, or export the requirements for this target.",
        )
    is_demanded = any(each.name == "require-hashes" for each in found.options)
    has_hashes = any(each.hashes for each in wanted)
    order = Order(
        profile,
        target,
        replace(choices, build=build, take=take),
        wanted,
        constraints,
        found.laid_over(settings.pip),
        needs_hashes=has_hashes or (is_demanded and not choices.ignore_hashes),
    )
    order.check_uv_sources()
    return order


def name_of(wanted: Line | Requirement) -> str:
    return canonicalize_name((wanted.requirement if isinstance(wanted, Line) else wanted).name)


def place_of(url: str) -> str:
    """How a record names an address. A path starts here, as it will in another checkout."""
    if not (link := Link(url)).is_file or link.is_vcs:
        return redact(url)
    return os.path.relpath(link.file_path / (link.subdirectory or ""))


def without_secrets(term: str) -> str:
    """Return a term of a request as it may be stored: with no login, token or value of -C."""
    start, *settings = term.split(" -C ")
    return " -C ".join([redact(start), *map(concealed_setting, settings)])


def concealed_setting(setting: str) -> str:
    """Return KEY=VALUE with its value hidden, unless that is plainly harmless."""
    key, sign, value = setting.partition("=")
    return key + sign + conceal(value)


def _argument(given: str | Path) -> Requirement:
    if str(given).lower().endswith(_LIKE_A_LIST) and os.path.isfile(given):  # noqa: PTH113
        raise InputError(f"{given} is a file, and no package.", f"Write -r {given}")
    return parse_requirement(str(given.absolute()) if isinstance(given, Path) else given)


def _term(line: Line) -> str:
    wanted = line.requirement
    extras = ",".join(sorted(map(canonicalize_name, wanted.extras)))
    name = "" if wanted.name == UNNAMED else name_of(line)
    words = [f"{name}{extras and f'[{extras}]'}{wanted.specifier}"]
    if wanted.url:
        words += ["@" if name else "", place_of(wanted.url)]
        if (link := Link(wanted.url)).is_file and link.file_path.is_file():
            words += [f"({file_digest(link.file_path)[:12]})"]
    words += [f"(hashes {fingerprint(sorted(line.hashes))})"] if line.hashes else []
    words += (f"-C {concealed_setting(each)}" for each in line.config_settings)
    return " ".join(filter(None, words))
