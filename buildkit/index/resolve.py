"""Choose one release of each project, for a build, a test, a wheelhouse or a bundle.

`ProjectReleases` orders each project's files by the caller's `Policy`, and `Search` finds a set.
This module feeds the search, spares builds where it can, and explains the outcome.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from typing import Self

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version
from unearth import Link

from buildkit.binary.wheel import Metadata
from buildkit.core.errors import InputError
from buildkit.index.client import File
from buildkit.index.conflict import Conflict, describe_conflict, describe_line
from buildkit.index.finder import Finder, Prefetcher, is_tree
from buildkit.index.releases import Fix, Policy, ProjectReleases, Reason, needs_python
from buildkit.index.request import Need, ResolveRequest, follow
from buildkit.index.requirements import UNNAMED, Line, display_url, name_of, without_marker
from buildkit.index.search import Candidate, NoSolutionError, Search
from buildkit.network.settings import without_login

Chosen = dict[str, File]
"""The wheel or sdist of each project, by its name."""
Found = dict[str, Candidate]

_KEPT = "the earlier release is kept"
_parse = cache(Requirement)


class Resolver:
    """Resolves the `wanted` lines for a target. What cannot be met is collected in `problems`.

    Use it in a `with` block, during which it fetches in threads what it is likely to need.
    """

    def __init__(
        self,
        target: ResolveRequest,
        finder: Finder,
        policy: Callable[[str], Policy],
        wanted: Sequence[Line],
        constraints: Sequence[Line] = (),
    ) -> None:
        self._target, self._finder, self._policy = target, finder, policy
        self._work = Prefetcher()
        self._lines: dict[str, list[Line]] = defaultdict(list)
        self._urls: dict[str, str] = {}
        """The addresses that take the place of the index, whoever requires their projects."""
        self._in_use: dict[str, ProjectReleases] = {}
        self._left_out: set[str] = set()
        self.problems: list[Conflict] = []
        """The requirements that cannot be met. Each is left out, so that the next is found."""
        self.unbuilt: dict[Link, str] = {}
        """The sources that only a build can identify, and their names if those are known."""
        self.wanted = [
            self._by_name(replace(line, requirement=each))
            for line in wanted
            for each in (
                [line.requirement] if line.is_locked else target.in_effect([line.requirement])
            )
        ]
        self.roots = [each.requirement for each in self.wanted]
        self._locked = {name_of(each) for each in self.wanted if each.is_locked}
        for line in (it for it in (*self.wanted, *constraints) if target.applies(it.requirement)):
            self._lines[name := name_of(line)].append(line)
            if line.requirement.url:
                self._urls.setdefault(name, line.requirement.url)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._work.close()

    def resolve(self) -> Chosen:
        """Return the file to use for each project of the set."""
        follow(self.roots, self._note_required_urls)
        while True:
            try:
                found = self._search()
            except NoSolutionError as error:
                self._record(describe_conflict(error, self))
                continue
            for name in sorted(found):
                found = self._restore_pin(name, found)
            for name in sorted(_to_build(found)):
                found = self._avoid_build(name, found)
            chosen = self._adopt(found)
            if not self._note_unbuilt(chosen):
                return chosen

    def leave_out(self, name: str) -> None:
        """Ignore every requirement on the project, which the caller supplies."""
        self._left_out.add(name)

    def rule_out(self, name: str, reasons: Mapping[Version, str]) -> bool:
        """Withdraw these releases and return True, if any is new and some set still resolves."""
        releases = self.releases(name)
        if reasons.keys() <= (before := releases.ruled_out).keys():
            return False
        releases.set_ruled_out({it: Reason(why) for it, why in reasons.items()} | before)
        try:
            self._search()
        except NoSolutionError:
            releases.set_ruled_out(before)
            return False
        return True

    def constrain(self, name: str, allowed: SpecifierSet, reason: str) -> bool:
        """Rule out the project's releases that are not `allowed`."""
        others = (it for it in self.releases(name).files if not allowed.contains(it, True))
        return self.rule_out(name, dict.fromkeys(others, reason))

    def releases(self, name: str) -> ProjectReleases:
        """Return the releases among which the project's was chosen."""
        return self._in_use.get(name) or self.lookup(name)

    def metadata(self, name: str, file: File) -> Metadata:
        """Return the metadata of one of the project's files."""
        return self._metadata(self.releases(name), file)

    def requirements(self, name: str, file: File, extra: str = "") -> list[Requirement]:
        """Return the file's requirements that apply on the target."""
        return self._requirements(self.releases(name), file, extra)

    def needs(self, chosen: Chosen, roots: Iterable[Requirement]) -> list[Need]:
        """Return every requirement that `roots` lead to, with the project that has it.

        A locked project's are given by name alone, and only as far as the set has them.
        """

        def requirements_of(name: str, extra: str) -> list[Requirement]:
            found = self.requirements(name, chosen[name], extra) if name in chosen else []
            if name not in self._locked:
                return found
            return [_without_limit(each) for each in found if name_of(each) in chosen]

        return follow(roots, requirements_of)

    def limits(self, chosen: Chosen) -> dict[str, SpecifierSet]:
        """Return for each project the versions that the user and the rest of the set allow."""
        limits = {name: self.releases(name).specifier for name in chosen}
        for _, wanted in self.needs(chosen, self.roots):
            if (name := name_of(wanted)) in limits:
                limits[name] &= wanted.specifier
        return limits

    def why_not(self, name: str, version: Version, chosen: Chosen) -> str:
        """Return why a newer release, which the requirements allow, was not chosen."""
        releases, taken = self.releases(name), chosen[name]
        if withheld := releases.why_withheld(version):
            return withheld.text
        if taken.version == releases.preferred:
            return _KEPT
        if not (file := releases.offered[version]).tags:
            if taken.tags:
                return releases.why_no_wheel(version).text
            if str(taken.version) in releases.policy.known_versions:
                return "the recipe does not know it"
        wanted = self.dependencies(releases, file, "")
        if version in releases.ruled_out:  # by its metadata, which has only just been read
            return releases.ruled_out[version].text
        for each in wanted:
            if other := chosen.get(name_of(each)):
                is_met = each.specifier.contains(other.version, prereleases=True)
            else:
                is_met = bool(each.url or self.lookup(name_of(each)).newest_wheel(each.specifier))
            if not is_met:
                return f"it needs {each.name}{each.specifier}"
        return "it does not fit the rest of the set"

    def why(self, name: str, chosen: Chosen) -> list[str]:
        """Return lines that say who needs the project, and why no newer release was chosen."""
        releases = self.releases(name)
        demands = [(describe_line(it), it.requirement) for it in self._lines[name]]
        for by, wanted in dict.fromkeys(self.needs(chosen, self.roots)):
            if by not in ("", name) and name_of(wanted) == name:
                demands.append(
                    (f"{by} {chosen[by].version} needs {without_marker(wanted)}", wanted)
                )

        def reason(version: Version) -> str:
            limits = (text for text, it in demands if not it.specifier.contains(version, True))
            is_kept = chosen[name].version == releases.preferred
            if is_kept and not releases.why_withheld(version):
                return next(limits, f"{_KEPT} until --upgrade-package {name}")
            return next(limits, "") or self.why_not(name, version, chosen)

        lines = list(dict.fromkeys(text for text, _ in demands))
        newer = sorted((it for it in releases.files if it > chosen[name].version), reverse=True)
        newer = [it for it in newer if not it.is_prerelease or it == newer[0]]
        for text, group in groupby(newer, reason):
            first, *rest = group
            lines.append(f"not {f'{rest[-1]} to ' if rest else ''}{first}: {text}")
        return lines if newer else [*lines, "there is no newer release"]

    # What the search asks.

    def lookup(self, name: str, url: str | None = None) -> ProjectReleases:
        """Return the project's releases, or the one at `url`. The user's own address wins."""
        url = self._urls.get(name, url)

        def has_hash(file: File, hashes: Iterable[str]) -> bool:
            return is_tree(file.link) or self._finder.has_hash(file.link, set(hashes))

        def read() -> ProjectReleases:
            files = (
                filter(None, [self._identify(name, url)[1]]) if url else self._finder.files(name)
            )
            settings, lines = self._finder.indexes.downloader.settings, self._lines[name]
            return ProjectReleases(
                name,
                list(files),
                self._target,
                settings,
                self._policy(name),
                lines,
                has_hash,
                is_direct=bool(url),
            )

        return self._work.result(("releases", name, url), read)

    def dependencies(self, releases: ProjectReleases, file: File, extra: str) -> list[Requirement]:
        """Return the requirements to follow. A release that pip would refuse gets ruled out."""
        if releases.name in self._locked:
            return []
        if fault := self._fault(self._metadata(releases, file)):
            releases.set_ruled_out(releases.ruled_out | {file.version: fault})
            return []
        wanted = self._requirements(releases, file, extra)
        if extra:
            wanted = [it for it in wanted if it not in self._requirements(releases, file, "")]
        self._look_ahead(wanted)
        return list(filter(self._is_searched, wanted))

    def prefetch(self, releases: ProjectReleases, files: Iterable[File]) -> None:
        """Start fetching the metadata of these wheels."""
        for file in files:
            self._work.soon(file, partial(self._metadata, releases, file))

    # The rest.

    def _search(self, admits: Callable[[str, File], bool] = lambda name, file: True) -> Found:
        self._look_ahead(self.roots)
        return Search(self, admits).run(list(filter(self._is_searched, self.roots)))

    def _adopt(self, found: Found) -> Chosen:
        self._in_use = {name: each.releases for name, each in found.items()}
        return {name: found[name].file for name in sorted(found)}

    def _restore_pin(self, name: str, found: Found) -> Found:
        """Return a set with the project's preferred release, if older ones of others allow that."""
        if name not in found or found[name].version == (releases := found[name].releases).preferred:
            return found
        best = releases.candidates(releases.specifier)[0] if releases.preferred else None
        if not (best and best.version == releases.preferred):
            return found
        return self._vary(found, name, lambda file: file is best) or found

    def _avoid_build(self, name: str, found: Found) -> Found:
        """Return a set without the project's build, if nothing gets too old by that."""
        if name not in _to_build(found) or _is_settled(found[name]):
            return found
        releases = found[name].releases
        wheel = releases.newest_wheel(releases.specifier)
        if not (wheel and releases.is_recent(wheel, releases.specifier)) or releases.policy.newest:
            return found
        other = self._vary(found, name, lambda file: bool(file.tags))
        return other if other and self._too_old(other) <= self._too_old(found) else found

    def _vary(self, found: Found, name: str, wanted: Callable[[File], bool]) -> Found | None:
        """Return a set in which the project has a `wanted` file or is not needed, if there is one.

        The other projects keep their pins, need no further builds, and step back only a little.
        """

        def admits(project: str, file: File) -> bool:
            if project == name:
                return wanted(file)
            if not (now := found.get(project)) or file.version not in now.releases.files:
                return bool(file.tags)
            if _is_settled(now):
                return file is now.file
            is_no_new_build = bool(file.tags) or not now.file.tags
            is_near = now.releases.is_near(file.version, now.version)
            return (is_no_new_build and is_near) or file.version == now.releases.preferred

        with suppress(NoSolutionError):
            return self._search(admits)
        return None

    def _too_old(self, found: Found) -> set[str]:
        """Return the projects whose release lags too far behind the newest that is allowed."""
        limits = self.limits(self._adopt(found))
        return {n for n, it in found.items() if not it.releases.is_recent(it.version, limits[n])}

    def _metadata(self, releases: ProjectReleases, file: File) -> Metadata:
        read = partial(self._finder.metadata, file, releases.files.get(file.version, ()))
        return self._work.result(("metadata", file), read)

    def _requirements(self, releases: ProjectReleases, file: File, extra: str) -> list[Requirement]:
        def read() -> list[Requirement]:
            stated = []
            for text in self._metadata(releases, file).requirements:
                with suppress(InvalidRequirement):  # which `dependencies` reports
                    stated.append(_parse(text))
            return list(self._target.in_effect(stated, extra))

        return self._work.result(("requirements", file, extra), read)

    def _fault(self, metadata: Metadata) -> Reason | None:
        """Return why pip on the target would refuse a release with this metadata, if it would."""
        if not self._target.allows_python(metadata.requires_python):
            return Reason("it ", needs_python(self._target, metadata.requires_python))
        for text in metadata.requirements:
            try:
                _parse(text)
            except InvalidRequirement:
                return Reason(f"pip refuses its malformed requirement '{text}'")
        return None

    def _look_ahead(self, requirements: Iterable[Requirement]) -> None:
        """Start fetching the likeliest release of each project, and of all that those need."""

        def fetch(wanted: Requirement) -> None:
            releases = self.lookup(name := name_of(wanted))
            for file in releases.candidates(releases.specifier & wanted.specifier)[:1]:
                for extra in ("", *wanted.extras) if file.tags else ():
                    needed = self._requirements(releases, file, extra)
                    self._look_ahead(() if name in self._locked else needed)

        for each in requirements:
            if not (each.url or (name := name_of(each)) in self._urls or name in self._left_out):
                self._work.soon((name, *sorted(each.extras)), partial(fetch, each))

    def _is_searched(self, wanted: Requirement) -> bool:
        """Return whether the project takes part, as it does unless only a build can identify it."""
        url = self._urls.get(name := name_of(wanted), wanted.url)
        return name not in self._left_out and not (url and not self._identify(name, url)[1])

    def _identify(self, name: str, url: str) -> tuple[str, File | None]:
        """Return the name and the release at the address, or fail if it is not the project's."""
        without_login(url)  # which refuses a malformed address
        stated, file = self._work.result(url, partial(self._finder.identify, Link(url)))
        if stated and name not in (canonicalize_name(UNNAMED), canonicalize_name(stated)):
            cause = f"{display_url(url)} holds {stated}, and not {name}."
            raise InputError(cause, "Correct the name or the address.")
        return canonicalize_name(stated or name), file

    def _by_name(self, line: Line) -> Line:
        """Make a line's address its project's only release, and return the line without it."""
        if not (url := line.requirement.url):
            return line
        name, file = self._identify(name_of(line), url)
        if file and (other := self._urls.setdefault(name, url)) != url:
            both = f"{display_url(other)} and {display_url(url)}"
            raise InputError(f"Both {both} are {name}.", "Give only one of them.")
        if not file:
            self._add_unbuilt(name, Link(url), line)
        named = copy(line.requirement)
        named.name, named.url = name, None
        return replace(line, requirement=named)

    def _note_required_urls(self, name: str, extra: str) -> list[Requirement]:
        """Adopt the addresses that a project with an address requires, since it has no choice."""
        if name not in self._urls or name in self._locked:
            return []
        releases = self.lookup(name)
        wanted = [
            it
            for each in releases.files.values()
            for it in self._requirements(releases, each[0], extra)
        ]
        for each in wanted:
            if each.url:
                self._urls.setdefault(name_of(each), each.url)
        return wanted

    def _note_unbuilt(self, chosen: Chosen) -> bool:
        """Note the required sources that only a build can identify. Return whether any is new."""
        before = len(self._left_out)
        for _, wanted in self.needs(chosen, self.roots):
            url = self._urls.get(name := name_of(wanted), wanted.url)
            if url and name not in self._left_out and not self._is_searched(wanted):
                self._add_unbuilt(name, Link(url), Line(wanted, ""))
        return len(self._left_out) > before

    def _add_unbuilt(self, name: str, link: Link, line: Line) -> None:
        if line.hashes and not is_tree(link) and not self._finder.has_hash(link, line.hashes):
            text = f"{display_url(link.url)} has none of the given hashes"
            self._record(Conflict(name, [("", line.requirement)], text, Fix.OTHER_HASHES))
        else:
            self.unbuilt[link] = "" if name == canonicalize_name(UNNAMED) else name
            self._left_out.add(name)

    def _record(self, conflict: Conflict) -> None:
        self.problems.append(conflict)
        self._left_out.add(conflict.project)


def _is_settled(chosen: Candidate) -> bool:
    """Return whether the release is a pin that was kept, or an upgrade that was asked for."""
    return chosen.version == chosen.releases.preferred or chosen.releases.policy.upgrade


def _to_build(found: Found) -> set[str]:
    return {name for name, each in found.items() if not each.file.tags}


def _without_limit(wanted: Requirement) -> Requirement:
    bare = copy(wanted)
    bare.specifier, bare.url = SpecifierSet(), None
    return bare
