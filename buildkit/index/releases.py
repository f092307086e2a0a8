"""One project's releases as the target sees them: which to try first, and why others won't do."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import Enum
from functools import cache, cached_property

from packaging.specifiers import SpecifierSet
from packaging.tags import Tag
from packaging.version import Version

from buildkit.core.errors import UnavailableError
from buildkit.core.versions import allows_python, dotted
from buildkit.index.client import File, hashes_of
from buildkit.index.request import ResolveRequest, supported_tags
from buildkit.index.requirements import Line
from buildkit.network.settings import NetworkSettings
from buildkit.target.platforms import parse_tag

# How far behind the newest release one with a wheel may be, by date or else by MAJOR.MINOR.
_RECENT, _RECENT_SERIES = timedelta(days=2 * 365), 6
_MOST_REJECTED = 3  # each costs a download, and older wheels seldom do better


class Fix(Enum):
    """What the user can do about a requirement that cannot be met, in the order of showing."""

    OTHER_HASHES = (
        "Hashes that were made for another platform admit only its files: lock again for this "
        "one, or keep just the versions with --ignore-hashes."
    )
    MISSING_HASH = (
        "Once one requirement has a hash, all need one: add them, or pass --ignore-hashes."
    )
    OTHER_NUMPY = "Loosen what limits NumPy, or use a release that was built for that NumPy."
    OTHER_CUDA = (
        "Loosen the requirement, so that a release for another CUDA can be chosen, or upgrade the "
        "target's driver. --compute none says that no GPU is used."
    )
    UNKNOWN_PROJECT = "Check the names, and pip's index settings (pip config list)."
    NO_SDIST = (
        "If the source is in a repository, require 'NAME @ git+URL@REF'. Or try another --python "
        "or --profile."
    )
    FAILED_AUDIT = (
        "If the target has a library that a wheel needs, name it with --provided. --take NAME "
        "accepts a wheel whatever the audit finds."
    )
    OTHER_PYTHON = "--python chooses another Python."
    PATCH_RELEASE = "Give the target's patch release of Python in --python, such as 3.11.9."
    CONFLICT = "Loosen one of the requirements that conflict."
    UNKNOWN_VERSION = "Correct the version."


class Reason:
    """Why something cannot be had: a text, and the fixes that go with it.

    It is joined from texts, fixes and other reasons, and keeps the fixes of all its parts.
    """

    def __init__(self, *parts: "str | Fix | Reason") -> None:
        self.text: str = "".join(str(each) for each in parts if not isinstance(each, Fix))
        self.fixes: set[Fix] = {each for each in parts if isinstance(each, Fix)}
        self.fixes.update(*(each.fixes for each in parts if isinstance(each, Reason)))

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Policy:
    """Which of a project's files may be chosen, and which come first."""

    may_build: bool = False
    must_build: str = ""
    """The reason, if no published wheel will do."""
    newest: bool = False
    """Whether the newest release comes first even if it must be built, as in pip."""
    prefers_final: bool = False
    """Whether a final release comes first even if the requirement names a pre-release."""
    known_versions: Collection[str] = ()
    """If a build is needed, these come first."""
    backport_platforms: tuple[str, ...] = ()
    """A wheel with one of these tags is offered if its release has none for the target."""
    preferred: str = ""
    """The version to keep, unless a requirement forces another."""
    preferred_files: Collection[str] = ()
    """Names or SHA-256 digests of files that come before the others of their releases."""
    upgrade: bool = False
    """Whether it gets its newest release even if other projects' preferred ones must change."""
    ruled_out: Mapping[str, str] = field(default_factory=dict)
    """By version, why a release must not be chosen."""


class ProjectReleases:
    """The wheels and sdists of one project that the resolver may choose from.

    `lines` are the user's requirements and constraints that name it. A project that `is_direct` was
    given by its URL or path.
    """

    def __init__(
        self,
        name: str,
        files: Sequence[File],
        target: ResolveRequest,
        settings: NetworkSettings,
        policy: Policy,
        lines: Sequence[Line],
        has_hash: Callable[[File, Collection[str]], bool],
        *,
        is_direct: bool = False,
    ) -> None:
        self.name, self.policy, self.lines, self.is_direct = name, policy, lines, is_direct
        self.specifier = SpecifierSet(",".join(str(it.requirement.specifier) for it in lines))
        """The versions that the user allows."""
        self.preferred = Version(policy.preferred) if policy.preferred else None
        self.ruled_out = {Version(it): Reason(why) for it, why in policy.ruled_out.items()}
        self.files: dict[Version, list[File]] = defaultdict(list)
        for file in files:
            self.files[file.version].append(file)
        self._versions = sorted(self.files, reverse=True)
        self._target, self._rejected = target, dict[File, Reason]()
        self._must_build = "" if is_direct else policy.must_build
        self._may_build = is_direct or policy.may_build
        self._prefers_binary = settings.pip_flag("prefer-binary")
        is_fixed = is_direct or any(each.is_locked for each in lines)
        self._prereleases = is_fixed or settings.allows_prereleases(name)

        backports = policy.backport_platforms
        rank = _ranking(target.python, target.platforms)
        backport_rank = _ranking(target.python, backports) if backports else rank
        usable = [it for it in files if not it.tags or rank(it.tags) or backport_rank(it.tags)]
        usable = [each for each in usable if target.allows_python(each.link.requires_python)]
        if not is_fixed and (cut_off := settings.uploaded_prior_to(name)):
            usable = self._uploaded_before(cut_off, usable)
        self._compatible = [each for each in usable if each.tags]
        self.too_new = {each for each in self._compatible if not rank(each.tags)}
        """The wheels that the target can have only by a backport."""
        for hashes in filter(None, (each.hashes for each in lines)):
            pinned = (it for it in usable if self.specifier.contains(it.version, prereleases=True))
            usable = [each for each in pinned if has_hash(each, hashes)]

        def merit(file: File) -> tuple[object, ...]:
            tags = (rank(file.tags), backport_rank(file.tags), file.build)
            is_usual = file.name.endswith(".tar.gz")
            return self._is_preferred(file), not file.link.is_yanked, *tags, is_usual

        self._usable = sorted(usable, key=merit, reverse=True)
        self._choose_files()

    def candidates(self, specifier: SpecifierSet) -> list[File]:
        """Return the files to try, best first.

        After the preferred release come recent wheels, then recent sdists, then older wheels. Older
        sdists are left out: they seldom build, and each would have to be downloaded to be judged.
        """
        files = [self.offered[each] for each in self._matching(specifier, self.offered)]
        known = set(map(Version, self.policy.known_versions))

        def group(file: File) -> int | None:
            if file.version == self.preferred:
                return 0
            is_recent = self.is_near(file.version, files[0].version)
            if file.tags:
                return 1 if is_recent or self._prefers_binary else 4
            if not is_recent:
                return None
            if self.policy.newest and not self._prefers_binary:
                return 1
            return 2 if file.version in known else 3

        groups = [(number, each) for each in files if (number := group(each)) is not None]
        return [file for _, file in sorted(groups, key=lambda each: each[0])]

    def older_wheels(self, version: Version) -> Iterator[File]:
        """Yield the wheels of the releases before that one, newest first."""
        return (self.wheels[it] for it in self._versions if it < version and it in self.wheels)

    def reject(self, wheel: File, reason: Reason) -> None:
        """Withdraw a wheel that turned out to be unusable. Its release may still be built."""
        self._rejected[wheel] = reason
        self._choose_files()

    def set_ruled_out(self, reasons: Mapping[Version, Reason]) -> None:
        """Withdraw these releases with all their files, and offer any others again."""
        self.ruled_out = dict(reasons)
        self._choose_files()

    def is_recent(self, version: Version, specifier: SpecifierSet) -> bool:
        """Return whether the version may stand in for the newest release that could be had."""
        newest = max([version, *self._matching(specifier, self.offered)[:1]])
        if self.policy.newest:
            return version == newest
        return self.is_near(version, newest) or (self._prefers_binary and version in self.wheels)

    def is_near(self, version: Version, newest: Version) -> bool:
        """Return whether the version is at most two years, or six series, behind `newest`."""
        if (then := self._dates.get(version)) and (now := self._dates.get(newest)):
            return now - then <= _RECENT
        series = self._series
        return series[version.release[:2]] - series[newest.release[:2]] < _RECENT_SERIES

    def newest(self, specifier: SpecifierSet) -> Version | None:
        """Return the newest release for the target's Python, whether or not it can be had."""
        allowed = self._matching(specifier, self.files)
        return next((each for each in allowed if not self._why_other_python(each)), None)

    def newest_wheel(self, specifier: SpecifierSet) -> Version | None:
        return next(iter(self._matching(specifier, self.wheels)), None)

    def why_unavailable(self, specifier: SpecifierSet) -> Reason | None:
        """Return why no release that satisfies the specifier can be had, or None if one can."""
        if not self.files:
            return Reason("no index knows it", Fix.UNKNOWN_PROJECT)
        if self._matching(specifier, self.offered):
            return None
        if not (allowed := self._matching(specifier, self.files)):
            if self.is_direct:
                return Reason(f"the one that was given is {self._versions[0]}")
            if locked := [each for each in self.lines if each.links]:
                return Reason(f"{locked[0].where} has {locked[0].requirement}")
            if withheld := next(specifier.filter(self._versions, prereleases=True), None):
                why = self.why_withheld(withheld)
                return Reason(f"of {withheld}, ", why or "", Fix.UNKNOWN_VERSION)
            text = f"no release matches; the newest is {self._versions[0]}"
            return Reason(text, Fix.UNKNOWN_VERSION)
        if not (version := self.newest(specifier)):
            return Reason(f"{allowed[-1]} ", self._why_other_python(allowed[-1]) or "")
        which = f"of {len(allowed)} releases the newest is {version}, and " if allowed[1:] else ""
        reason = Reason(which, self.why_withheld(version) or "")
        for older, why in self._rejected.items():
            if older.version in allowed and older.version != version:
                return Reason(reason, f"; as for {older.version}, ", why)
        return reason

    def why_withheld(self, version: Version) -> Reason | None:
        """Return why the release is not among the candidates of a loose requirement, if so."""
        if version in self.ruled_out:
            return self.ruled_out[version]
        if why := self._why_other_python(version):
            return Reason("it ", why)
        if not (file := self.offered.get(version)):
            no_sdist = () if self.is_direct else (", and ", self._why_no_sdist(version))
            return Reason(self.why_no_wheel(version), *no_sdist)
        if file.link.is_yanked:
            return Reason("it has been yanked")
        if version.is_prerelease and version not in self._matching(self.specifier, self.files):
            return Reason("it is a pre-release")
        return None

    def why_no_wheel(self, version: Version) -> Reason:
        """Return why no published wheel of that version is taken."""
        if self._must_build:
            return Reason(self._must_build)
        if rejected := [why for each, why in self._rejected.items() if each.version == version]:
            return rejected[-1]
        if self._rejected and any(it.version == version and it.tags for it in self._usable):
            last_reason = list(self._rejected.values())[-1]
            return Reason(f"like {len(self._rejected)} others, ", last_reason)
        if any(each.version == version for each in self._compatible):
            text = "its wheel for this target has none of the given hashes"
            return Reason(text, Fix.OTHER_HASHES)
        return Reason(self.why_no_compatible_tag([it for it in self.files[version] if it.tags]))

    def why_no_compatible_tag(self, wheels: Sequence[File]) -> str:
        """Return why pip on the target would install none of these wheels."""
        python, tags = self._target.python, {tag for each in wheels for tag in each.tags}
        if not tags:
            return "it is published only as source"
        if not (own := next(filter(None, map(parse_tag, self._target.platforms)), None)):
            return f"it has no wheel for Python {python} on this machine"
        libc, arch, _ = own
        here = {
            tag: parsed[2]
            for tag in tags
            if (parsed := parse_tag(tag.platform)) and parsed[:2] == (libc, arch)
        }
        if not here and all(tag.platform != "any" for tag in tags):
            return f"it has no wheel for {libc} on {arch}"
        installable = supported_tags(python, [tag.platform for tag in here] or ["any"])
        if versions := [here[tag] for tag in here.keys() & installable]:
            return f"its wheels need {libc} {dotted(min(versions))}"
        return f"it has no wheel for Python {python}"

    def _why_no_sdist(self, version: Version) -> Reason:
        if all(each.tags for each in self.files[version]):
            return Reason("no source is published", Fix.NO_SDIST)
        if not self._may_build:
            return Reason("only wheels may be used")
        return Reason("its source has none of the given hashes", Fix.OTHER_HASHES)

    def _why_other_python(self, version: Version) -> Reason | None:
        limits = [each.link.requires_python for each in self.files[version]]
        if any(map(self._target.allows_python, limits)):
            return None
        return needs_python(self._target, limits[0] or "")

    def _choose_files(self) -> None:
        """Find each release's best wheel and sdist, among those that have not been withdrawn.

        Refused backports are counted apart, so that they never rule out the wheels that fit.
        """
        rejected = {each.name for each in self._rejected}  # on any server
        failures = Counter(each in self.too_new for each in self._rejected)
        self.wheels, self.sdists = dict[Version, File](), dict[Version, File]()
        for file in (each for each in self._usable if each.version not in self.ruled_out):
            if not file.tags:
                if self._may_build:
                    self.sdists.setdefault(file.version, file)
            elif not self._must_build and not (
                rejected
                and (file.name in rejected or failures[file in self.too_new] >= _MOST_REJECTED)
            ):
                self.wheels.setdefault(file.version, file)
        kept = {version: it for version, it in self.sdists.items() if self._is_preferred(it)}
        self.offered = self.sdists | self.wheels | kept
        """The file that the resolver may take for each version."""

    def _uploaded_before(self, cut_off: datetime, files: list[File]) -> list[File]:
        """Return the files that are old enough, and rule out the releases that have none."""

        def is_old(file: File) -> bool:
            if file.link.is_file or file.version == self.preferred:
                return True
            if not file.uploaded:
                raise UnavailableError(
                    f"{file.link.comes_from or file.link.url} does not tell when {file.name} was "
                    "uploaded, which 'uploaded-prior-to' needs.",
                    "Use an index that gives upload times, or remove that setting.",
                )
            return file.uploaded.astimezone() < cut_off

        old = list(filter(is_old, files))
        why = Reason(f"it was not uploaded prior to {cut_off:%Y-%m-%d}")
        self.ruled_out |= dict.fromkeys(
            {it.version for it in files} - {it.version for it in old}, why
        )
        return old

    def _is_preferred(self, file: File) -> bool:
        wanted = self.policy.preferred_files
        return file.version == self.preferred and (
            file.name in wanted or hashes_of(file.link).get("sha256") in wanted
        )

    def _matching(self, specifier: SpecifierSet, among: Collection[Version]) -> list[Version]:
        """Return the versions that match, newest first.

        A yanked one must be pinned or preferred. So must a pre-release, unless the user asks for
        such, or no final release matches.
        """
        is_pinned = any(it.operator in ("==", "===") and "*" not in it.version for it in specifier)
        versions = [
            each
            for each in specifier.filter(self._versions, prereleases=True)
            if is_pinned
            or each == self.preferred
            or not (self.offered.get(each) or self.files[each][0]).link.is_yanked
        ]
        is_named = self.specifier.prereleases and not self.policy.prefers_final
        wanted = is_named if self._prereleases is None else self._prereleases
        finals = (each for each in versions if not each.is_prerelease)
        if not wanted and (
            self._prereleases is False or any(not self._why_other_python(it) for it in finals)
        ):
            versions = [it for it in versions if not it.is_prerelease or it == self.preferred]
        return [each for each in versions if each in among]

    @cached_property
    def _series(self) -> dict[tuple[int, ...], int]:
        """Number each MAJOR.MINOR, from the newest."""
        series = dict.fromkeys(each.release[:2] for each in self._versions)
        return {each: number for number, each in enumerate(series)}

    @cached_property
    def _dates(self) -> dict[Version, datetime | None]:
        """When each release's first file was uploaded, if the index tells."""
        return {
            version: min(filter(None, (each.link.upload_time for each in files)), default=None)
            for version, files in self.files.items()
        }


def needs_python(target: ResolveRequest, requires_python: str) -> Reason:
    """Return why a release with that Requires-Python does not suit the target."""
    suits_some = target.releases[1:] and allows_python(
        requires_python, target.python, any_patch=True
    )
    fix = Fix.PATCH_RELEASE if suits_some else Fix.OTHER_PYTHON
    return Reason(f"needs Python {requires_python}", fix)


@cache
def _ranking(python: str, platforms: tuple[str, ...]) -> Callable[[frozenset[Tag]], int]:
    """Return a function that rates a wheel's tags: higher is better, and 0 is not installable."""
    ranks = {tag: rank for rank, tag in enumerate(reversed(supported_tags(python, platforms)), 1)}
    return cache(lambda tags: max((ranks.get(each, 0) for each in tags), default=0))
