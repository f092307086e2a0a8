"""Read and check what is asked of a wheelhouse: the requirements, their files and the options."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from unearth import Link

from buildkit.core.context import fingerprint
from buildkit.core.errors import InputError
from buildkit.core.files import file_digest
from buildkit.core.redaction import conceal, redact
from buildkit.index import requirements
from buildkit.index.client import as_url, filename_of
from buildkit.index.request import ResolveRequest
from buildkit.index.requirements import SOURCE_OPTIONS, UNNAMED, Line, Requirements
from buildkit.index.uv_sources import check_from_index, check_indexes_known
from buildkit.network import settings as network
from buildkit.network.settings import without_login
from buildkit.recipe.catalog import known_recipes, load_recipe, recipe_for_distribution
from buildkit.recipe.model import Recipe
from buildkit.records.lockfile import profile_digest, recipe_digest
from buildkit.target.load import is_built_in
from buildkit.target.platforms import backport_tags, platform_tags
from buildkit.target.profile import Profile
from buildkit.wheelhouse.project_files import read_requirements_file
from buildkit.wheelhouse.record import Package
from buildkit.wheelhouse.settings import WheelhouseSettings

RELOCK = "the same command without --locked"
NO_BACKPORT = "--no-backport"
_PIP_SETTINGS_IN_REQUEST = ("pre", "prefer-binary", "no-binary", "only-binary")
_REQUIREMENT_FILE_SUFFIXES = (".txt", ".in", ".toml", ".lock")


@dataclass(frozen=True)
class WheelhouseRequest:
    """The settings of a wheelhouse, with the profile loaded and the requirement files read."""

    settings: WheelhouseSettings
    profile: Profile
    target: ResolveRequest
    """The target's Python and platform tags, against which markers and wheels are matched."""
    build: frozenset[str]
    take: frozenset[str]
    """The normalised names in --build and in --take."""
    own_recipes: Sequence[Path]
    """The places that --recipe names."""
    wanted: tuple[Line, ...]
    """The requirements whose markers hold on the target, without those markers."""
    constraints: tuple[Line, ...]
    pip: dict[str, str]
    """pip's settings, with the options in the files laid over them."""
    needs_hashes: bool
    overrides: tuple[Line, ...] = ()
    """Each takes the place of every requirement that names its project, the user's own too."""
    excluded: frozenset[str] = frozenset()
    """The projects that are left out, whoever requires them."""

    @property
    def backport_platforms(self) -> tuple[str, ...]:
        """The platform tags of the wheels that may be backported, the nearest glibc first."""
        libc, arch = self.profile.libc, self.profile.arch
        is_allowed = self.settings.backport and libc.kind == "glibc"
        return backport_tags(libc.version, arch) if is_allowed else ()

    @property
    def all_lines(self) -> tuple[Line, ...]:
        return (*self.wanted, *self.constraints)

    def lines(self, name: str) -> list[Line]:
        """Return the user's requirements and constraints that name the project."""
        return [each for each in self.all_lines if name_of(each) == name]

    def specifier(self, name: str) -> SpecifierSet:
        """Return the versions of the project that all the user's lines allow."""
        return SpecifierSet(",".join(str(each.requirement.specifier) for each in self.lines(name)))

    def recipe_for(self, name: str) -> Recipe | None:
        return recipe_for_distribution(name, self.own_recipes)

    def has_own_recipe(self, name: str) -> bool:
        """Return whether the project's recipe is the user's, and not a built-in one."""
        return bool(self.own_recipes) and self.recipe_for(name) != recipe_for_distribution(name)

    def accepts_unchecked(self, package: Package) -> bool:
        """Return whether --take exempts the package's wheel from the audit and the test."""
        return package.action == "take" and package.name in self.take

    def check_uv_sources(
        self, packages: Sequence[Package] = (), checkouts: Sequence[Path] = ()
    ) -> None:
        """Fail if an index would supply a package that [tool.uv.sources] places elsewhere.

        `packages` is the plan, if there is one yet. The tables that count are those of each
        pyproject.toml that was read, of each local project, and of the `checkouts` of repositories.
        """
        lines, target = self.all_lines, self.target
        exact = (each for each in lines if each.requirement.url or each.hashes)
        given = {canonicalize_name(each.requirement.name) for each in exact}
        links = [Link(each.requirement.url) for each in lines if each.requirement.url]
        files = set(map(filename_of, links))
        names = [
            each.name for each in packages if each.origin.file and each.origin.file not in files
        ]
        if not packages and canonicalize_name(UNNAMED) not in given:
            names = [canonicalize_name(each.requirement.name) for each in lines if each.pyproject]
        folders = [Path(each.origin.address) for each in packages if not each.origin.file]
        folders += checkouts
        read = [each.pyproject for each in lines if each.pyproject]
        built = [each / "pyproject.toml" for each in folders if os.path.isdir(each)]  # noqa: PTH112
        chosen = {name for each in lines for name in each.chosen}
        check_from_index(set(names) - given, read, target, chosen)
        check_from_index(set(names) - given, built, target)  # with any of their extras
        if set(names) - given:
            check_indexes_known([*read, *built])

    def pinned(self, versions: Mapping[str, str]) -> "WheelhouseRequest":
        """Return the request with a constraint for each of these versions, by name."""
        pins = (Line(Requirement(f"{name}=={each}"), "") for name, each in versions.items())
        return replace(self, constraints=(*self.constraints, *pins))

    @property
    def index_settings(self) -> dict[str, str]:
        """pip's settings for indexes, which the builds follow too, as they do under pip."""
        return {key: self.pip[key] for key in (*SOURCE_OPTIONS, "trusted-host") if key in self.pip}

    def terms(self) -> tuple[str, ...]:
        """Return each requirement and option that shapes the set, as its record lists them.

        They are equal on two machines if the same is asked, however the files are laid out.
        """
        return tuple(sorted(set(map(without_secrets, self._terms()))))

    def index_fingerprint(self) -> str:
        """Return a hash of the indexes that are asked, and of the files in a local one."""
        places = [self.pip.get(option, "").split() for option in SOURCE_OPTIONS]
        links = (Link(as_url(each)) for each in self.pip.get("find-links", "").split())
        folders = [it.file_path for it in links if it.is_file and it.file_path.is_dir()]
        files = [(it.name, it.stat().st_size) for top in folders for it in top.glob("*-*.*")]
        addresses = [[redact(without_login(url)) for url in each] for each in places]
        # A term shows ${NAME} and not its value, which may choose another file.
        urls = (each.requirement.url or "" for each in self.all_lines)
        filled = [without_login(url).partition("?")[0] for url in urls if "${" in redact(url)]
        addresses += [filled] if filled else []
        return fingerprint(addresses, sorted(files))

    def _terms(self) -> Iterator[str]:
        profile, settings = self.profile, self.settings
        own = "" if is_built_in(profile) else f" ({profile_digest(profile)[:12]})"
        yield f"--profile {profile.name}{own}"
        yield f"--python {self.target.python}"
        yield from [f"--compute {','.join(profile.gpu.compute)}"] if settings.compute else ()
        yield from ["--newest"] if settings.newest else ()
        yield from () if settings.backport else [NO_BACKPORT]
        yield from (f"--build {each}" for each in self.build)
        yield from (f"--take {each}" for each in self.take)
        yield from (f"--provided {each}" for each in settings.provided)
        for file in set(known_recipes(self.own_recipes).values()) - set(known_recipes().values()):
            recipe = load_recipe(file)
            patches = [f"{each.file.name} {each.when_lacking}" for each in recipe.patches]
            yield f"--recipe {recipe.name} ({recipe_digest(recipe, patches)[:12]})"
        yield from (
            f"pip's {key} = {self.pip[key]}" for key in _PIP_SETTINGS_IN_REQUEST if key in self.pip
        )
        yield from ["--require-hashes"] if self.needs_hashes else ()
        yield from map(_term, self.wanted)
        yield from (f"the constraint {_term(each)}" for each in self.constraints)


def read_request(
    settings: WheelhouseSettings, profile: Profile, python: str, own_recipes: Sequence[Path]
) -> WheelhouseRequest:
    """Read the requirements that apply to the target, and fail if there are none."""
    platforms = tuple(platform_tags(profile.libc.version, profile.arch, profile.libc.kind))
    target = ResolveRequest("wheelhouse", (), python, Path(sys.executable), platforms)
    found, machine, files = Requirements(), network.read_settings(), settings.requirement_files
    found.wanted += (Line(_parse_argument(each), "") for each in settings.requirements)
    for file in files:
        read_requirements_file(found, file, target)
    for file in settings.constraint_files:
        found.read(as_url(str(file)), as_constraints=True)
    if not found.wanted:
        cause = f"{files[0]} holds no requirement." if files else "No requirement was given."
        raise InputError(cause, "Name some packages, or a file that lists them with -r.")
    found.constraints += requirements.pip_constraints(machine).constraints

    def for_target(lines: Sequence[Line]) -> Iterator[Line]:
        for line in (each for each in lines if target.applies(each.requirement)):
            (bare := copy(line.requirement)).marker = None
            hashes = frozenset() if settings.ignore_hashes else line.hashes
            yield replace(line, requirement=bare, hashes=hashes)

    build, take = (frozenset(map(canonicalize_name, it)) for it in (settings.build, settings.take))
    if both := sorted(build & take):
        raise InputError(f"Both --build and --take name {both[0]}.", "Leave one of them out.")
    wanted, constraints = tuple(for_target(found.wanted)), tuple(for_target(found.constraints))
    if not wanted:
        raise InputError(
            f"No requirement applies to {profile.name} with Python {python}, so the set would be "
            f"empty. Each has a marker that rules it out, such as: "
            f"{found.wanted[0].requirement.marker}",
            "Choose another --python or --profile, or export the requirements for this target.",
        )
    is_demanded = any(each.name == "require-hashes" for each in found.options)
    has_hashes = any(each.hashes for each in wanted)
    request = WheelhouseRequest(
        settings,
        profile,
        target,
        build,
        take,
        own_recipes,
        wanted,
        constraints,
        found.merge_pip_settings(machine.pip),
        needs_hashes=has_hashes or (is_demanded and not settings.ignore_hashes),
    )
    request.check_uv_sources()
    return request


def name_of(wanted: Line | Requirement) -> str:
    """Return the normalised name of the required project."""
    return canonicalize_name((wanted.requirement if isinstance(wanted, Line) else wanted).name)


def recorded_address(url: str) -> str:
    """Return a URL as a record has it: without its login, or as a relative path."""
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


def _parse_argument(given: str | Path) -> Requirement:
    if str(given).lower().endswith(_REQUIREMENT_FILE_SUFFIXES) and os.path.isfile(given):  # noqa: PTH113
        raise InputError(f"{given} is a file, and no package.", f"Write -r {given}")
    return requirements.parse_requirement(
        str(given.absolute()) if isinstance(given, Path) else given
    )


def _term(line: Line) -> str:
    """Return a requirement as a term of the request, with a hash of any local file."""
    wanted = line.requirement
    extras = ",".join(sorted(map(canonicalize_name, wanted.extras)))
    name = "" if wanted.name == UNNAMED else name_of(line)
    words = [f"{name}{extras and f'[{extras}]'}{wanted.specifier}"]
    if wanted.url:
        words += ["@" if name else "", recorded_address(wanted.url)]
        if (link := Link(wanted.url)).is_file and link.file_path.is_file():
            words += [f"({file_digest(link.file_path)[:12]})"]
    words += [f"(hashes {fingerprint(sorted(line.hashes))})"] if line.hashes else []
    words += (f"-C {concealed_setting(each)}" for each in line.config_settings)
    return " ".join(filter(None, words))
