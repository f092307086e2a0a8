"""One project's releases as the target sees them: which have a wheel, and why others don't."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime, timedelta
from enum import Enum
from functools import cached_property

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from buildkit.core.versions import dotted
from buildkit.index.client import File, filename_of
from buildkit.index.local_index import Candidates
from buildkit.index.request import supported_tags
from buildkit.recipe.model import Recipe
from buildkit.target.platforms import parse_tag
from buildkit.wheelhouse.request import WheelhouseRequest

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


class ProjectReleases:
    """The wheels and sdists of one project that the resolver may choose from.

    At first only wheels are offered, unless none is recent. `allow_sdists` adds sources, and
    `reject` withdraws a wheel. A wheel for a newer glibc is offered if `backports` admits it and
    its release has no other. A project that `is_direct` was given by its URL or path.
    """

    def __init__(
        self,
        request: WheelhouseRequest,
        name: str,
        files: Sequence[File],
        candidates: Candidates,
        backports: Candidates | None,
        has_hash: Callable[[File], bool],
        *,
        is_direct: bool = False,
    ) -> None:
        self.name, self.is_direct = name, is_direct
        self._request, self._candidates = request, candidates
        self.files: dict[Version, list[File]] = defaultdict(list)
        for file in files:
            self.files[file.version].append(file)
        self._compatible = candidates.usable(list(files), name)
        # --take asks for a wheel as it is, which pip refuses if its tag is too new.
        newer = (
            backports.usable(list(files), name) if backports and name not in request.take else []
        )
        self.too_new = {each for each in newer if each not in self._compatible}
        """The wheels that the target can have only by a backport."""
        self._compatible += (each for each in newer if each in self.too_new)
        self._with_hash = list(filter(has_hash, self._compatible))
        self._rejected: dict[File, Reason] = {}
        self.must_build = "" if is_direct else self._why_must_build()
        """The reason, if no published wheel will do."""
        self._may_build = is_direct or candidates.format_option(name) != "only-binary"
        sdists = [each for each in files if not each.tags and candidates.suits_python(each)]
        sdists.sort(key=lambda each: not each.link.url_without_fragment.endswith(".tar.gz"))
        sdists = list(filter(has_hash, sdists)) if self._may_build else []
        self.sdists = {each.version: each for each in reversed(sdists)}
        self.allowed_sdists: set[Version] = set()
        """The sdists that the resolver may take. The rest are withheld until one is needed."""
        self.wheels = self._best_wheels()
        self.allow_sdists([request.specifier(name)])

    @cached_property
    def recipe(self) -> Recipe | None:
        return self._request.recipe_for(self.name)

    @property
    def offered(self) -> dict[Version, File]:
        """The file that the resolver may take for each version: its wheel, or else its sdist."""
        return {version: self.sdists[version] for version in self.allowed_sdists} | self.wheels

    def reject(self, wheel: File, reason: Reason) -> None:
        """Withdraw a wheel that turned out to be unusable, and offer sdists if need be."""
        self._rejected[wheel] = reason
        self.wheels = self._best_wheels()
        self.allow_sdists([self._request.specifier(self.name)])

    def allow_sdists(self, specifiers: Iterable[SpecifierSet], *, force: bool = False) -> bool:
        """Offer recent sdists for each specifier that no recent wheel satisfies.

        Returns whether any were new. Versions that the recipe knows are preferred. With `force`,
        all recent sdists are offered, whatever wheels there are.
        """
        before = len(self.allowed_sdists)
        for specifier in (each & self._request.specifier(self.name) for each in specifiers):
            if force or not self.has_recent_wheel(specifier):
                allowed = self._matching(specifier, self.sdists)
                recent = {each for each in allowed if self._is_near(each, allowed[0])}
                known = recent & set(map(Version, self.recipe.versions if self.recipe else ()))
                self.allowed_sdists |= (
                    recent if force or self._request.settings.newest else known or recent
                )
        return len(self.allowed_sdists) > before

    def has_recent_wheel(self, specifier: SpecifierSet) -> bool:
        newest = self._matching(specifier, self.wheels)[:1]
        return any(self.is_recent(each, specifier) for each in newest)

    def is_recent(self, version: Version, specifier: SpecifierSet) -> bool:
        """Return whether the version may stand in for the newest release that could be had."""
        newest = max([version, *self._matching(specifier, {*self.wheels, *self.sdists})])
        if self._request.settings.newest:
            return version == newest
        prefers_binary = self._candidates.settings.pip_flag("prefer-binary")
        return self._is_near(version, newest) or (prefers_binary and version in self.wheels)

    def newest(self, specifier: SpecifierSet) -> Version | None:
        """Return the newest release for the target's Python, whether or not it can be had."""
        allowed = self._matching(specifier, self.files)
        return next((it for it in allowed if self._suits_python(it)), None)

    def newest_wheel(self, specifier: SpecifierSet) -> Version | None:
        return next(iter(self._matching(specifier, self.wheels)), None)

    def why_no_wheel(self, version: Version) -> Reason:
        """Return why no published wheel of that version is taken."""
        if self.must_build:
            return Reason(self.must_build)
        if rejected := [why for each, why in self._rejected.items() if each.version == version]:
            return rejected[-1]
        if any(each.version == version for each in self._with_hash):
            last_reason = list(self._rejected.values())[-1]
            return Reason(f"like {len(self._rejected)} others, ", last_reason)
        if any(each.version == version for each in self._compatible):
            text = "its wheel for this target has none of the given hashes"
            return Reason(text, Fix.OTHER_HASHES)
        return Reason(self.why_no_compatible_tag([it for it in self.files[version] if it.tags]))

    def why_no_sdist(self, version: Version) -> Reason:
        """Return why that version cannot be built."""
        if all(each.tags for each in self.files[version]):
            return Reason("no source is published", Fix.NO_SDIST)
        if not self._may_build:
            return Reason("--only-binary forbids building it")
        return Reason("its source has none of the given hashes", Fix.OTHER_HASHES)

    def why_unavailable(self, specifier: SpecifierSet) -> Reason | None:
        """Return why no release that satisfies the specifier can be had, or None if one can."""
        if not self.files:
            return Reason("no index knows it", Fix.UNKNOWN_PROJECT)
        if not (allowed := self._matching(specifier, self.files)):
            if self.is_direct:
                return Reason(f"the one that was given is {min(self.files)}")
            if locked := [each for each in self._request.lines(self.name) if each.links]:
                return Reason(f"{locked[0].where} has {locked[0].requirement}")
            text = f"no release matches; the newest is {max(self.files)}"
            return Reason(text, Fix.UNKNOWN_VERSION)
        if self._matching(specifier, {*self.wheels, *self.sdists}):
            return None
        if not (version := self.newest(specifier)):
            needed = self.files[allowed[-1]][0].link.requires_python
            return Reason(f"{allowed[-1]} needs Python {needed}", Fix.OTHER_PYTHON)
        which = f"of {len(allowed)} releases the newest is {version}, and " if allowed[1:] else ""
        reason = Reason(which, self.why_no_wheel(version))
        if not self.is_direct:
            reason = Reason(reason, ", and ", self.why_no_sdist(version))
        for older, why in self._rejected.items():
            if older.version in allowed and older.version != version:
                return Reason(reason, f"; as for {older.version}, ", why)
        return reason

    def _best_wheels(self) -> dict[Version, File]:
        """Return each version's best wheel among those that have not been rejected.

        Refused backports are counted apart, so that they never rule out the wheels that fit.
        """
        if self.must_build:
            return {}
        rejected = {filename_of(each.link) for each in self._rejected}  # on any server
        failures = Counter(each in self.too_new for each in self._rejected)
        return {
            each.version: each
            for each in reversed(self._with_hash)
            if filename_of(each.link) not in rejected
            and failures[each in self.too_new] < _MOST_REJECTED
        }

    def _why_must_build(self) -> str:
        """Return why no published wheel of any version will do, or nothing."""
        request, profile = self._request, self._request.profile
        if self.name in request.build:
            return "--build names it"
        if self.name in request.take:
            return ""
        if self._candidates.format_option(self.name) == "no-binary":
            return "--no-binary names it"
        if not (recipe := self.recipe):
            return ""
        if request.settings.compute and profile.gpu.compute and recipe.cuda:
            return f"--compute asks for its GPU code for {', '.join(profile.gpu.compute)}"
        needs = (patch.when_lacking for patch in recipe.patches)
        if lacking := [each for each in needs if each and profile.limits.lacks(each)]:
            return f"its published wheels need {' and '.join(lacking)}, which {profile.name} lacks"
        return ""

    def why_no_compatible_tag(self, wheels: Sequence[File]) -> str:
        """Return why pip on the target would install none of these wheels."""
        profile, python = self._request.profile, self._request.target.python
        tags = {tag for each in wheels for tag in each.tags}
        if not tags:
            return "it is published only as source"
        here = {
            tag: parsed[2]
            for tag in tags
            if (parsed := parse_tag(tag.platform))
            and parsed[:2] == (profile.libc.kind, profile.arch)
        }
        if not here and all(tag.platform != "any" for tag in tags):
            return f"it has no wheel for {profile.libc.kind} on {profile.arch}"
        installable = supported_tags(python, [tag.platform for tag in here] or ["any"])
        if versions := [here[tag] for tag in here.keys() & installable]:
            return f"its wheels need {profile.libc.kind} {dotted(min(versions))}"
        return f"it has no wheel for Python {python}"

    def _matching(self, specifier: SpecifierSet, among: Collection[Version]) -> list[Version]:
        """Return the versions that match, newest first. A yanked one must be pinned."""
        is_pinned = any(it.operator in ("==", "===") and "*" not in it.version for it in specifier)
        pre = self._candidates.settings.pip_flag("pre") or None
        allowed = specifier.filter(
            (it for it in self.files if is_pinned or not self.files[it][0].link.is_yanked), pre
        )
        return sorted((each for each in allowed if each in among), reverse=True)

    def _suits_python(self, version: Version) -> bool:
        return any(map(self._candidates.suits_python, self.files[version]))

    def _is_near(self, version: Version, newest: Version) -> bool:
        """Return whether the version is at most two years, or six series, behind `newest`."""
        if (then := self._date(version)) and (now := self._date(newest)):
            return now - then <= _RECENT
        between = {each.release[:2] for each in self.files if version <= each <= newest}
        return len(between) <= _RECENT_SERIES

    def _date(self, version: Version) -> datetime | None:
        times = (each.link.upload_time for each in self.files[version])
        return min(filter(None, times), default=None)
