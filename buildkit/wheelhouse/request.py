"""Read and check what is asked of a wheelhouse: the requirements, their files and the options."""

import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version
from unearth import Link

from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError
from buildkit.core.files import file_digest
from buildkit.core.pyproject import Pyproject
from buildkit.core.redaction import conceal, redact
from buildkit.core.versions import patch_releases, without_patch
from buildkit.index import requirements
from buildkit.index.client import as_url, filename_of
from buildkit.index.request import ResolveRequest
from buildkit.index.requirements import SOURCE_OPTIONS, UNNAMED, Line, name_of, without_marker
from buildkit.index.uv_sources import check_from_index
from buildkit.network import settings as network
from buildkit.network.settings import (
    BUILD_LIMITS,
    FIRST_INDEXES,
    PACKAGE_DATES,
    PACKAGE_INDEXES,
    SHIPPED,
    without_login,
)
from buildkit.recipe.catalog import known_recipes, load_recipe, recipe_for_distribution
from buildkit.recipe.model import Recipe
from buildkit.records.lockfile import profile_digest, recipe_digest
from buildkit.target.load import is_built_in
from buildkit.target.platforms import backport_tags, platform_tags
from buildkit.target.profile import Profile
from buildkit.toolchain.python import choose_python
from buildkit.wheelhouse.readers.project_files import (
    follow_local_projects,
    read_requirements_file,
    stated_python,
)
from buildkit.wheelhouse.readers.reading import Reading
from buildkit.wheelhouse.record import Package
from buildkit.wheelhouse.settings import WheelhouseSettings

RELOCK = "the same command without --locked"
NO_BACKPORT = "--no-backport"
_PIP_SETTINGS_IN_REQUEST = (
    "pre",
    "prefer-binary",
    "no-binary",
    "only-binary",
    "all-releases",
    "only-final",
)
_PROJECT_INDEXES = (FIRST_INDEXES, PACKAGE_INDEXES)
_CUT_OFFS = ("uploaded-prior-to", PACKAGE_DATES)
_READING_RECIPES = threading.Lock()
_COMPILED_WHEEL = re.compile(r"(?<!-none-any)\.whl($|[#?])")
_REQUIREMENT_FILE_SUFFIXES = (".txt", ".in", ".toml", ".lock", ".yml", ".yaml")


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
    python: str
    """As it was asked for: 3.12, or with a patch release, 3.11.2."""
    overrides: tuple[Line, ...]
    """Each takes the place of every requirement that names its project, the user's own too."""
    excluded: frozenset[str]
    """The projects that are left out, whoever requires them."""
    sources: Mapping[str, Line]
    """The addresses that projects' tables give packages."""
    build_constraints: tuple[Requirement, ...]
    followed: frozenset[Path]
    """The pyproject.toml files whose tables have been read."""
    unfollowed: frozenset[Path]
    """Those of them with a source that leads nowhere."""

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
        with _READING_RECIPES:  # or each of the resolver's threads would read them all
            return recipe_for_distribution(name, self.own_recipes)

    def has_own_recipe(self, name: str) -> bool:
        """Return whether the project's recipe is the user's, and not a built-in one."""
        return bool(self.own_recipes) and self.recipe_for(name) != recipe_for_distribution(name)

    def accepts_unchecked(self, package: Package) -> bool:
        """Return whether --take exempts the package's wheel from the audit and the test."""
        return package.action == "take" and package.name in self.take

    def check_uv_sources(self, packages: Sequence[Package], checkouts: Sequence[Path] = ()) -> None:
        """Fail if an index would supply a package that [tool.uv.sources] places elsewhere.

        That can happen for a source that leads nowhere, and for tables that could not be read
        beforehand: those of the `checkouts` of repositories, and of a folder that only another
        package's metadata names.
        """
        given = {
            name_of(it) for it in self.all_lines if it.requirement.url or it.hashes or it.is_locked
        }
        files = {filename_of(Link(url)) for it in self.all_lines if (url := it.requirement.url)}
        names = {it.name for it in packages if it.origin.file and it.origin.file not in files}
        folders = [Path(each.origin.address) for each in packages if not each.origin.file]
        tables = {
            each.resolve() / "pyproject.toml"
            for each in (*folders, *checkouts)
            if os.path.isdir(each)  # noqa: PTH112
        }
        with network.overriding(self.index_settings):
            check_from_index(
                names - given, sorted(tables - self.followed | self.unfollowed), self.target
            )

    def building(self, package: Package, others: Sequence[Package]) -> AbstractContextManager[None]:
        """Return a block in which the package is built against the releases that it will run with.

        `others` is the whole set. The project's build constraints hold in the block too.
        """
        urls = {name: line.requirement.url for name, line in self.sources.items()}
        urls |= {name_of(it): it.requirement.url for it in self.all_lines if it.requirement.url}
        # A compiled wheel is for the target, so a build here must get that release from an index.
        placed = {name: url for name, url in urls.items() if not _COMPILED_WHEEL.search(url or "")}
        shipped = {it.name: f"{it.name}=={it.version}" for it in _needed_by(package, others)}
        shipped |= {name: f"{name} @ {url}" for name, url in placed.items() if name != package.name}
        limits = map(str, self.build_constraints)
        return network.overriding(
            {SHIPPED: "\n".join(shipped.values()), BUILD_LIMITS: "\n".join(limits)}
        )

    def was_built_for_another(self, package: Package, others: Sequence[Package]) -> bool:
        """Return whether it was built against another release of something that it runs with."""
        shipped = {each.name: Version(each.version) for each in _needed_by(package, others)}
        return not self.settings.is_locked and any(
            Version(each.version) != shipped[each.name]
            for each in package.inputs
            if each.kind == "python" and each.group.startswith("build:") and each.name in shipped
        )

    @property
    def index_settings(self) -> dict[str, str]:
        """pip's settings for indexes, which the builds follow too, as they do under pip."""
        keys = (*SOURCE_OPTIONS, *_PROJECT_INDEXES, *_CUT_OFFS, "trusted-host")
        return {key: self.pip[key] for key in keys if key in self.pip}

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
        for key in (each for each in (*_PROJECT_INDEXES, *_CUT_OFFS) if each in self.pip):
            addresses.append([redact(re.sub(r"(?<=://)[^/ ]*@", "", self.pip[key]))])
        return fingerprint(addresses, sorted(files))

    def _terms(self) -> Iterator[str]:
        profile, settings = self.profile, self.settings
        own = "" if is_built_in(profile) else f" ({profile_digest(profile)[:12]})"
        yield f"--profile {profile.name}{own}"
        yield f"--python {self.python}"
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
        yield from (f"the override {_term(each)}" for each in self.overrides)
        yield from (f"the exclusion {each}" for each in self.excluded)
        yield from (f"--build-constraint {_term(Line(it, ''))}" for it in self.build_constraints)
        named = self.pip.get(PACKAGE_INDEXES, "").split()
        yield from (f"an index of its own for {each.partition('=')[0]}" for each in named)
        yield from settings.package_terms()


def target_python(
    settings: WheelhouseSettings, profile: Profile, recorded: str | None = None
) -> str:
    """Return the target's Python, such as 3.12, or 3.11.2 if its patch release is known.

    It is that of --python, or else of an environment.yml, the `recorded` one, or the profile's.
    """
    asked = settings.python or stated_python(settings.requirement_files) or recorded
    python = choose_python(profile, asked)
    known = (each.lower() for each in (asked, profile.python.version) if each)
    return next((it for it in known if it != python and without_patch(it) == python), python)


def read_request(
    settings: WheelhouseSettings,
    profile: Profile,
    python: str,
    own_recipes: Sequence[Path],
    context: Context | None = None,
) -> WheelhouseRequest:
    """Read the requirements that apply to the target, and fail if there are none.

    `python` may name a patch release. If it does not, the set is for every one.
    """
    platforms = tuple(platform_tags(profile.libc.version, profile.arch, profile.libc.kind))
    target = ResolveRequest(
        "wheelhouse", (), without_patch(python), Path(sys.executable), platforms
    )
    target = replace(target, releases=patch_releases(python))
    found, machine = _read_all(context or Context(), settings, target), network.read_settings()
    found.constraints += requirements.pip_constraints(machine).constraints
    if machine.pip_list("build-constraint"):
        for_builds = requirements.pip_constraints(machine, for_build=True).constraints
        found.build_constraints += (each.requirement for each in for_builds)
    target = found.target

    def for_target(lines: Sequence[Line]) -> Iterator[Line]:
        for line in (each for each in lines if target.applies(each.requirement)):
            hashes = frozenset() if settings.ignore_hashes else line.hashes
            yield replace(line, requirement=without_marker(line.requirement), hashes=hashes)

    build, take = (frozenset(map(canonicalize_name, it)) for it in (settings.build, settings.take))
    if both := sorted(build & take):
        raise InputError(f"Both --build and --take name {both[0]}.", "Leave one of them out.")
    wanted, constraints = list(for_target(found.wanted)), list(for_target(found.constraints))
    locked = _locked_lines(wanted, target)
    # What a lock or the user has placed stays there, whatever a project's table says.
    fixed = {*locked, *map(_placed_name, (*wanted, *constraints))}
    sources = {name: line for name, line in found.sources.items() if name not in fixed}
    overrides = [
        locked.get(name_of(each)) or _from_source(each, sources)
        for each in for_target(found.overrides)
    ]
    # As in uv, an override whose marker is false leaves its project out.
    excluded = found.excluded | set(map(name_of, found.overrides)) - set(map(name_of, overrides))
    excluded -= locked.keys()
    wanted = [_from_source(each, sources) for each in wanted if name_of(each) not in excluded]
    if not all(each.is_locked for each in wanted):  # so some dependencies are resolved
        constraints += (line for name, line in sources.items() if name not in map(name_of, wanted))
    if not wanted:
        marker = found.wanted[0].requirement.marker
        why = f"has a marker that rules it out, such as: {marker}" if marker else "is excluded."
        raise InputError(
            f"No requirement applies to {profile.name} with Python {python}, so the set would be "
            f"empty. Each {why}",
            "Choose another --python or --profile, or export the requirements for this target.",
        )
    options = {each.name for each in found.options}
    is_demanded = "require-hashes" in options and not settings.ignore_hashes
    has_hashes = any(each.hashes for each in wanted) and "no-require-hashes" not in options
    return WheelhouseRequest(
        settings,
        profile,
        target,
        build,
        take,
        own_recipes,
        tuple(wanted),
        tuple(constraints),
        found.merge_pip_settings(machine.pip),
        needs_hashes=has_hashes or is_demanded,
        python=python,
        overrides=tuple(overrides),
        excluded=frozenset(excluded),
        sources=sources,
        build_constraints=tuple(found.build_constraints),
        followed=frozenset(each.resolve() for each in found.projects),
        unfollowed=frozenset(found.unfollowed),
    )


def _read_all(context: Context, settings: WheelhouseSettings, target: ResolveRequest) -> Reading:
    """Return what the arguments and the files ask, and fail if that is nothing."""
    found, files = Reading(context=context, target=target), settings.requirement_files
    found.wanted += (Line(_parse_argument(each), "") for each in settings.requirements)
    for file in files:
        read_requirements_file(found, file)
    for file in settings.constraint_files:
        found.read(as_url(str(file)), as_constraints=True)
    if not found.wanted:
        cause = f"{files[0]} holds no requirement." if files else "No requirement was given."
        raise InputError(cause, "Name some packages, or a file that lists them with -r.")
    follow_local_projects(found)
    return found


def _locked_lines(wanted: Sequence[Line], target: ResolveRequest) -> dict[str, Line]:
    """Return the lines from locks by name, and fail if two differ for one project."""
    locked: dict[str, Line] = {}
    for line in (each for each in wanted if each.is_locked):
        if (first := locked.setdefault(name_of(line), line)).requirement != line.requirement:
            raise InputError(
                f"For Python {target.python}, {first.where} has {first.requirement}, and "
                f"{line.where} has {line.requirement}.",
                f"If they are for different patch releases, name the target's, as --python "
                f"{target.releases[0]}. Otherwise give one lock, without extras that conflict.",
            )
    return locked


def _placed_name(line: Line) -> str:
    """Return the project's name if the line gives its address, as far as no build is needed."""
    if not (url := line.requirement.url) or line.requirement.name != UNNAMED:
        return name_of(line) if url else ""
    if (link := Link(url)).is_file and not link.is_vcs and link.file_path.is_dir():
        with suppress(InputError):  # its backend reports that
            return canonicalize_name(Pyproject.in_folder(link.file_path).name)
    return canonicalize_name(re.split(r"-\d", filename_of(link))[0])


def _from_source(line: Line, sources: Mapping[str, Line]) -> Line:
    """Return the requirement with the address that a project's table gives it, if any."""
    if not (source := sources.get(name_of(line))) or line.hashes or line.requirement.url:
        return line
    placed = copy(source.requirement)
    placed.extras = line.requirement.extras
    return replace(line, requirement=placed)


def _needed_by(package: Package, others: Sequence[Package]) -> list[Package]:
    """Return what it requires, directly or not. If only its build can tell, that may be any."""
    found = package.dependencies(others) if package.version else others
    return [each for each in found if each.version and each.name != package.name]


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
        address = recorded_address(wanted.url)
        if local := re.fullmatch(r"git\+file://(/[^@#]*)(.*)", address):
            address = f"git+{os.path.relpath(unquote(local[1]))}{local[2]}"
        words += ["@" if name else "", address]
        if (link := Link(wanted.url)).is_file and link.file_path.is_file():
            words += [f"({file_digest(link.file_path)[:12]})"]
    words += [f"(hashes {fingerprint(sorted(line.hashes))})"] if line.hashes else []
    words += (f"-C {concealed_setting(each)}" for each in line.config_settings)
    return " ".join(filter(None, words))
