"""One project's releases as the target sees them: which have a wheel, and why others have none."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime, timedelta
from functools import cached_property

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from buildkit.core.versions import dotted
from buildkit.index.client import File
from buildkit.index.request import supported_tags
from buildkit.index.view import Candidates
from buildkit.recipe.catalog import recipe_for_distribution
from buildkit.recipe.model import Recipe
from buildkit.target.platforms import parse_tag
from buildkit.wheelhouse.request import Order

# How far behind the newest release one with a wheel may be, by date or else by MAJOR.MINOR.
_RECENT, _RECENT_SERIES = timedelta(days=2 * 365), 6
_MOST_REJECTED = 3  # each costs a download, and older wheels seldom do better


class Releases:
    def __init__(
        self,
        order: Order,
        name: str,
        files: Sequence[File],
        candidates: Candidates,
        has_hash: Callable[[File], bool],
        *,
        is_direct: bool = False,
    ) -> None:
        self.name, self.is_direct = name, is_direct
        self._order, self._candidates = order, candidates
        self.files: dict[Version, list[File]] = defaultdict(list)
        for file in files:
            self.files[file.version].append(file)
        self._fitting = candidates.usable(list(files), name)
        self._admitted = list(filter(has_hash, self._fitting))
        self._rejected: dict[str, tuple[Version, str]] = {}
        self.must_build = "" if is_direct else self._why_build()
        """The reason, if no published wheel will do."""
        self._may_build = is_direct or candidates.format_option(name) != "only-binary"
        sources = [each for each in files if not each.tags and candidates.suits_python(each)]
        sources.sort(key=lambda each: not each.link.url_without_fragment.endswith(".tar.gz"))
        sources = list(filter(has_hash, sources)) if self._may_build else []
        self.sources = {each.version: each for each in reversed(sources)}
        self.opened: set[Version] = set()
        """The sources that the resolver may take. The rest are withheld until they prove needed."""
        self.wheels = self._best_wheels()
        self.widen([order.specifier(name)])

    @cached_property
    def recipe(self) -> Recipe | None:
        return recipe_for_distribution(self.name)

    @property
    def offered(self) -> dict[Version, File]:
        return {version: self.sources[version] for version in self.opened} | self.wheels

    def reject(self, wheel: File, reason: str) -> None:
        self._rejected[wheel.link.url] = wheel.version, reason
        self.wheels = self._best_wheels()
        self.widen([self._order.specifier(self.name)])

    def widen(self, specifiers: Iterable[SpecifierSet], *, insist: bool = False) -> bool:
        """Offer recent sources for what no recent wheel satisfies. Returns whether any were new."""
        before = len(self.opened)
        for specifier in (each & self._order.specifier(self.name) for each in specifiers):
            if insist or not self.has_recent_wheel(specifier):
                allowed = self._allowed(specifier, self.sources)
                recent = {each for each in allowed if self._is_near(each, allowed[0])}
                known = recent & set(map(Version, self.recipe.versions if self.recipe else ()))
                self.opened |= recent if insist or self._order.choices.newest else known or recent
        return len(self.opened) > before

    def has_recent_wheel(self, specifier: SpecifierSet) -> bool:
        newest = self._allowed(specifier, self.wheels)[:1]
        return any(self.is_recent(each, specifier) for each in newest)

    def is_recent(self, version: Version, specifier: SpecifierSet) -> bool:
        """Whether it may stand in for the newest release that could be had."""
        newest = max([version, *self._allowed(specifier, {*self.wheels, *self.sources})])
        if self._order.choices.newest:
            return version == newest
        prefers_binary = self._candidates.settings.pip_flag("prefer-binary")
        return self._is_near(version, newest) or (prefers_binary and version in self.wheels)

    def newest(self, specifier: SpecifierSet) -> Version | None:
        """For the target's Python, whether or not it can be had."""
        allowed = self._allowed(specifier, self.files)
        return next((it for it in allowed if self._suits_python(it)), None)

    def newest_wheel(self, specifier: SpecifierSet) -> Version | None:
        return next(iter(self._allowed(specifier, self.wheels)), None)

    def lack_of_wheel(self, version: Version) -> str:
        rejected = [why for each, why in self._rejected.values() if each == version]
        if self.must_build or rejected:
            return self.must_build or rejected[-1]
        if any(each.version == version for each in self._admitted):
            return f"like {len(self._rejected)} others, {list(self._rejected.values())[-1][1]}"
        if any(each.version == version for each in self._fitting):
            return "its wheel for this target has none of the given hashes"
        return self._lack_of_tag([each for each in self.files[version] if each.tags])

    def lack_of_source(self, version: Version) -> str:
        if all(each.tags for each in self.files[version]):
            return "no source is published"
        if not self._may_build:
            return "--only-binary forbids building it"
        return "its source has none of the given hashes"

    def refusal(self, specifier: SpecifierSet) -> str:
        """Why nothing that satisfies it can be had, if that is so."""
        if not self.files:
            return "no index knows it"
        if not (allowed := self._allowed(specifier, self.files)):
            if self.is_direct:
                return f"the one that was given is {min(self.files)}"
            if locked := [each for each in self._order.lines(self.name) if each.links]:
                return f"{locked[0].where} has {locked[0].requirement}"
            return f"no release matches; the newest is {max(self.files)}"
        if self._allowed(specifier, {*self.wheels, *self.sources}):
            return ""
        if not (version := self.newest(specifier)):
            needed = self.files[allowed[-1]][0].link.requires_python
            return f"{allowed[-1]} needs Python {needed}"
        which = f"of {len(allowed)} releases the newest is {version}, and " if allowed[1:] else ""
        source = "" if self.is_direct else f", and {self.lack_of_source(version)}"
        rejected = (it for it in self._rejected.values() if it[0] in allowed and it[0] != version)
        older = next((f"; as for {each}, {why}" for each, why in rejected), "")
        return f"{which}{self.lack_of_wheel(version)}{source}{older}"

    def _best_wheels(self) -> dict[Version, File]:
        if self.must_build or len(self._rejected) >= _MOST_REJECTED:
            return {}
        rejected = {each.rpartition("/")[2] for each in self._rejected}  # on any server
        good = (it for it in self._admitted if it.link.url.rpartition("/")[2] not in rejected)
        return {each.version: each for each in reversed(list(good))}

    def _why_build(self) -> str:
        choices, profile = self._order.choices, self._order.profile
        if self.name in choices.build:
            return "--build names it"
        if self.name in choices.take:
            return ""
        if self._candidates.format_option(self.name) == "no-binary":
            return "--no-binary names it"
        if not (recipe := self.recipe):
            return ""
        if choices.compute and profile.gpu.compute and recipe.cuda:
            return f"--compute asks for its GPU code for {', '.join(profile.gpu.compute)}"
        needs = (patch.when_lacking for patch in recipe.patches)
        if lacking := [each for each in needs if each and profile.limits.lacks(each)]:
            return f"its published wheels need {' and '.join(lacking)}, which {profile.name} lacks"
        return ""

    def _lack_of_tag(self, wheels: Sequence[File]) -> str:
        profile, python = self._order.profile, self._order.target.python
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

    def _allowed(self, specifier: SpecifierSet, among: Collection[Version]) -> list[Version]:
        """The newest first. A yanked release counts only if it is pinned."""
        is_pinned = any(it.operator in ("==", "===") and "*" not in it.version for it in specifier)
        pre = self._candidates.settings.pip_flag("pre") or None
        allowed = specifier.filter(
            (it for it in self.files if is_pinned or not self.files[it][0].link.is_yanked), pre
        )
        return sorted((each for each in allowed if each in among), reverse=True)

    def _suits_python(self, version: Version) -> bool:
        return any(map(self._candidates.suits_python, self.files[version]))

    def _is_near(self, version: Version, newest: Version) -> bool:
        if (then := self._date(version)) and (now := self._date(newest)):
            return now - then <= _RECENT
        between = {each.release[:2] for each in self.files if version <= each <= newest}
        return len(between) <= _RECENT_SERIES

    def _date(self, version: Version) -> datetime | None:
        times = (each.link.upload_time for each in self.files[version])
        return min(filter(None, times), default=None)
