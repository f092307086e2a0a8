"""Choose one release of each project, with as few builds as keep the set recent.

uv does the resolving, against a local index that this module serves. That index shows every
release as a pure wheel, so uv builds nothing, and takes the newest release that it is offered:

1. At first it is offered each project's wheels, and sdists only where no recent wheel exists.
2. If it fails, the projects that its message names get their sdists offered too. If there are no
   more, the problem is recorded and those projects are left out, to find any further problems.
3. If it picks a release that is too old, more sdists are offered, and it runs again.
4. Last, each planned build is dropped if the set resolves as well without it.
"""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from functools import cache
from io import BytesIO
from pathlib import Path
from textwrap import indent
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version
from unearth import Link

from buildkit.audit.system_libraries import CXX_RUNTIME
from buildkit.binary.wheel import Metadata
from buildkit.core.context import Context
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import read_text
from buildkit.core.process import in_parallel
from buildkit.index.client import DOWNLOADS_AT_ONCE, File
from buildkit.index.local_index import Candidates, page_entry, page_reply
from buildkit.index.requirements import UNNAMED
from buildkit.index.uv import conflict_reason, conflict_words, run_uv, target_options
from buildkit.network.relay import Relay, Reply, relaying
from buildkit.wheelhouse.releases import Fix, ProjectReleases, Reason
from buildkit.wheelhouse.request import WheelhouseRequest, name_of, recorded_address
from buildkit.wheelhouse.store import PackageFinder, is_tree

Chosen = dict[str, File]
"""The wheel or sdist of each project, by its name."""
Need = tuple[str, Requirement]
"""The name of a project, or "" for the user, and one of its requirements."""


@contextmanager
def open_resolver(
    context: Context,
    request: WheelhouseRequest,
    finder: PackageFinder,
    preferred: Mapping[str, str],
) -> Iterator["ReleaseResolver"]:
    """Yield a resolver that keeps each of the `preferred` versions, by name, where it can."""
    with context.scratch() as scratch:
        resolver = ReleaseResolver(context, request, finder, scratch)
        resolver.preferred = preferred
        with relaying(resolver.serve_index) as resolver.relay:
            yield resolver


class ReleaseResolver:
    """Resolves a request with uv. What cannot be met is collected in `problems`."""

    relay: Relay
    preferred: Mapping[str, str]

    def __init__(
        self, context: Context, request: WheelhouseRequest, finder: PackageFinder, scratch: Path
    ) -> None:
        self._context, self._request, self._finder, self._scratch = (
            context,
            request,
            finder,
            scratch,
        )
        self._candidates = Candidates(finder.indexes, request.target, (), context.ledger)
        newer = replace(request.target, platforms=request.backport_platforms)
        self._backports = (
            Candidates(finder.indexes, newer, (), context.ledger) if newer.platforms else None
        )
        self._projects: dict[str, ProjectReleases] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._demands: dict[str, set[tuple[str, SpecifierSet]]] = defaultdict(set)
        """Who wants which releases of a project, among all that uv has looked at."""
        self._direct: dict[str, Link] = {}
        self._left_out: set[str] = set()
        self.problems: list[Reason] = []
        """The requirements that cannot be met. Each is left out, so that the next is found."""
        self.unbuilt: dict[Link, str] = {}
        """The sources that only a build can identify, and their names if those are known."""
        self.added_constraints: dict[Requirement, str] = {}
        """The limits that `constrain` has added, each with its reason."""
        self._constraints = [each.requirement for each in request.constraints]
        self.roots = [self._register_url(each.requirement, each.hashes) for each in request.wanted]
        # No index has the C++ runtime, which a wheel that is already backported may require.
        self._left_out |= {CXX_RUNTIME} - set(map(name_of, self.roots))

    def releases(self, name: str) -> ProjectReleases:
        """Return a project's releases. The index is asked only the first time."""
        with self._locks[name]:
            if name not in self._projects:
                for each in self._constraints:
                    if each.url and name_of(each) == name:
                        self._register_url(each)
            if name not in self._projects:
                self._projects[name] = self._new_releases(name, self._finder.files(name))
        return self._projects[name]

    def resolve(self) -> Chosen:
        """Return the file to use for each project of the set."""
        chosen = self._solve()
        while self._register_required_urls(chosen) or self._allow_sdists(
            self._projects if self._too_old(chosen) else _to_build(chosen)
        ):
            chosen = self._solve()
        for name in sorted(_to_build(chosen)):
            chosen = self._avoid_build(name, chosen)
        return chosen

    def constrain(self, name: str, allowed: SpecifierSet, reason: str) -> bool:
        """Limit a project's releases from now on, and return True, if some set still resolves."""
        limit = Requirement(f"{name}{allowed}")
        if limit in self.added_constraints or self.releases(name).why_unavailable(
            allowed & self._request.specifier(name)
        ):
            return False
        offered_before = {each: set(each.allowed_sdists) for each in self._projects.values()}
        self.added_constraints[limit] = reason
        self._demands[name].add(("", allowed))
        while isinstance(outcome := self._run_uv(), str):
            if not self._allow_sdists_for_conflict(self._projects_in_conflict(outcome)):
                del self.added_constraints[limit]
                self._demands[name].discard(("", allowed))
                for releases, before in offered_before.items():
                    releases.allowed_sdists = before
                return False
        return True

    def metadata(self, name: str, file: File) -> Metadata:
        """Return the metadata of one of the project's files."""
        return self._finder.metadata(file, self.releases(name).files[file.version])

    def requirements(self, name: str, file: File, extra: str = "") -> list[Requirement]:
        """Return the file's requirements that apply on the target."""
        parsed = filter(None, map(_parsed, self.metadata(name, file).requirements))
        return [each for each in parsed if self._request.target.applies(each, extra)]

    def needs(self, chosen: Chosen, roots: Iterable[Requirement]) -> list[Need]:
        """Return every requirement that `roots` lead to, with the project that has it."""
        needs, seen = [("", each) for each in roots], set()
        for _, wanted in needs:  # which grow meanwhile
            for key in ((name_of(wanted), extra) for extra in ("", *sorted(wanted.extras))):
                if key[0] in chosen and key not in seen:
                    seen.add(key)
                    name, extra = key
                    needs += ((name, it) for it in self.requirements(name, chosen[name], extra))
        return needs

    def limits(self, chosen: Chosen) -> dict[str, SpecifierSet]:
        """Return for each project the versions that the user and the rest of the set allow."""
        limits = {name: self._request.specifier(name) for name in chosen}
        for _, wanted in self.needs(chosen, self.roots):
            if (name := name_of(wanted)) in limits:
                limits[name] &= wanted.specifier
        return limits

    def is_unavailable(self, wanted: Requirement) -> bool:
        """Return whether it is known to be unobtainable, without asking an index again."""
        releases = self._projects.get(name_of(wanted))
        return bool(releases and releases.why_unavailable(wanted.specifier))

    def serve_index(self, method: str, path: str, headers: Mapping[str, str]) -> Reply:
        """Answer a request of uv's. The paths are NAME/ and NAME/VERSION/WHEEL.metadata."""
        name, version, *_ = unquote(path).split("/")
        offered = self.releases(name).offered
        if version:
            return Reply(BytesIO(self._metadata_for_uv(name, offered[Version(version)]).encode()))
        entries = []
        for each, file in offered.items():
            wheel = f"{name.replace('-', '_')}-{each}-py3-none-any.whl"
            entries.append(page_entry(wheel, f"{each}/{wheel}") | {"yanked": file.link.is_yanked})
        return page_reply(name, entries)

    def _new_releases(
        self, name: str, files: list[File], hashes: Collection[str] = ()
    ) -> ProjectReleases:
        lists = [it for it in (hashes, *(line.hashes for line in self._request.lines(name))) if it]
        pin = self._request.specifier(name)

        def has_hash(file: File) -> bool:
            is_pinned = pin.contains(file.version, prereleases=True)
            checks = (is_pinned and self._finder.has_hash(file.link, each) for each in lists)
            return is_tree(file.link) or all(checks)

        candidates, is_direct = self._candidates, name in self._direct
        return ProjectReleases(
            self._request, name, files, candidates, self._backports, has_hash, is_direct=is_direct
        )

    def _register_url(self, wanted: Requirement, hashes: Collection[str] = ()) -> Requirement:
        """Make a requirement's URL its project's only release, and return it by name alone."""
        if not wanted.url:
            return wanted
        stated, file = self._finder.identify(link := Link(wanted.url))
        name = canonicalize_name(stated or wanted.name)
        if wanted.name != UNNAMED and name != name_of(wanted):
            cause = f"{recorded_address(link.url)} holds {stated}, and not {wanted.name}."
            raise InputError(cause, "Correct the name or the address.")
        if file and self._direct.setdefault(name, link) != link:
            both = f"{recorded_address(self._direct[name].url)} and {recorded_address(link.url)}"
            raise InputError(f"Both {both} are {name}.", "Give only one of them.")
        if file:
            self._projects[name] = self._new_releases(name, [file], hashes)
        elif hashes and not is_tree(link) and not self._finder.has_hash(link, hashes):
            text = f"{recorded_address(link.url)} has none of the given hashes"
            self._record_problem([name], Reason(text, Fix.OTHER_HASHES))
        else:
            self.unbuilt[link] = "" if name == name_of(Requirement(UNNAMED)) else name
            self._left_out.add(name)
        named = copy(wanted)
        named.name, named.url = name, None
        return named

    def _register_required_urls(self, chosen: Chosen) -> bool:
        """Register the URLs that the chosen releases require. Return whether any was new."""
        wanted = [each for _, each in self.needs(chosen, self.roots) if each.url]
        new = [each for each in wanted if name_of(each) not in {*self._direct, *self._left_out}]
        return bool(list(map(self._register_url, new)))

    def _metadata_for_uv(self, name: str, file: File) -> str:
        """Return a METADATA file with no URLs and no left-out projects, and note its demands."""
        stated = self.metadata(name, file)
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {file.version}"]
        lines += [f"Requires-Python: {stated.requires_python}"] if stated.requires_python else []
        for text in stated.requirements:
            if not (wanted := _parsed(text)):  # uv is more forgiving
                lines.append(f"Requires-Dist: {text}")
            elif (other := name_of(wanted)) not in self._left_out:
                if not wanted.url or other in self._direct:
                    (bare := copy(wanted)).url = None
                    lines.append(f"Requires-Dist: {bare}")
                if "extra" in str(wanted.marker) or self._request.target.applies(wanted):
                    self._demands[other].add((name, wanted.specifier))
        return "\n".join(lines)

    def _solve(self) -> Chosen:
        """Run uv until it succeeds, offering more sdists or leaving out what cannot be met."""
        while True:
            self._check_roots()
            if not isinstance(outcome := self._run_uv(), str):
                return outcome
            if not self._allow_sdists_for_conflict(involved := self._projects_in_conflict(outcome)):
                self._record_conflict(involved, outcome)

    def _projects_in_conflict(self, output: str) -> list[str]:
        """Return the projects that uv's account of a conflict names."""
        return sorted(self._projects.keys() & conflict_words(output) - self._left_out)

    def _allow_sdists_for_conflict(self, involved: list[str]) -> bool:
        """Offer more of their sdists, the likeliest first. Return whether there were any."""
        return self._allow_sdists(involved) or self._allow_sdists(involved, force=True)

    def _check_roots(self) -> None:
        """Record each of the user's requirements that fails by itself, which uv could not word."""
        roots = [each for each in self.roots if name_of(each) not in self._left_out]
        for wanted, releases in zip(roots, self._all_releases(roots), strict=True):
            if why := releases.why_unavailable(wanted.specifier):
                lines = self._request.lines(releases.name)
                where = ", ".join(each.where for each in lines if each.where)
                problem = Reason(f"{wanted}{where and f' ({where})'}: ", why)
                self._record_problem([releases.name], problem)

    def _all_releases(self, wanted: Iterable[Requirement]) -> list[ProjectReleases]:
        return in_parallel(self.releases, map(name_of, wanted), DOWNLOADS_AT_ONCE)

    def _record_conflict(self, involved: list[str], output: str) -> None:
        """Record why uv has failed: a project that nobody can have, or else a true conflict."""
        unmet = {
            name: {
                (by, specifier): why
                for by, specifier in self._demands[name]
                if (why := self.releases(name).why_unavailable(specifier))
            }
            for name in involved
        }
        if missing := [
            name for name, it in unmet.items() if it and it.keys() == self._demands[name]
        ]:
            for name in missing:
                by, specifier = max(unmet[name], key=str)
                why = unmet[name][by, specifier]
                self._record_problem([name], Reason(f"{name}{specifier}, which {by} needs: ", why))
            return
        if not (roots := [name for name in involved if name in map(name_of, self.roots)]):
            raise UnavailableError(f"Cannot resolve the requirements:\n{output}")
        notes = {
            f"{name}{specifier}: {why}": why.fixes
            for name, each in unmet.items()
            for (_, specifier), why in each.items()
        }
        shown = sorted(notes)[-3:]
        detail = indent("\n".join([conflict_reason(output), *shown]), "    ")
        text = f"no set of releases satisfies {', '.join(roots)}:\n{detail}"
        fixes = (fix for note in shown for fix in notes[note])
        self._record_problem(roots, Reason(text, Fix.CONFLICT, *fixes))

    def _record_problem(self, names: Iterable[str], problem: Reason) -> None:
        self.problems.append(problem)
        self._left_out.update(names)

    def _run_uv(self) -> Chosen | str:
        """Return the releases that uv chooses, or its account of why there are none."""
        roots = [each for each in self.roots if name_of(each) not in self._left_out]
        if not roots:
            return {}
        constraints = (*self._constraints, *self.added_constraints)
        limits = (f"{it.name}{it.specifier}" for it in constraints if it.specifier)
        for name, lines in (("wanted.txt", roots), ("constraints.txt", limits)):
            (self._scratch / name).write_text("".join(f"{each}\n" for each in lines), "utf-8")
        listing = self._scratch / "resolved.txt"
        # uv keeps to the versions that it finds in its output file.
        listing.write_text("".join(f"{n}=={v}\n" for n, v in self.preferred.items()), "utf-8")
        target = self._request.target
        options = ["--no-header", "--no-annotate", "--no-cache", *target_options(target)]
        options += [f"--python={target.interpreter}", f"--output-file={listing.name}"]
        options += ["--prerelease=allow"] if self._candidates.settings.pip_flag("pre") else []
        arguments = ("pip", "compile", *options, "--constraint=constraints.txt", "wanted.txt")
        result = run_uv(self._context, self.relay, self._scratch, *arguments)
        if self.relay.failure:
            raise self.relay.failure
        if not result.ok:
            return result.output.replace(self.relay.url, "")
        pins = (line.split("==") for line in read_text(listing).split())
        return {name: self.releases(name).offered[Version(version)] for name, version in pins}

    def _allow_sdists(self, names: Iterable[str], *, force: bool = False) -> bool:
        added = [
            self.releases(name).allow_sdists(
                [SpecifierSet(), *(specifier for _, specifier in self._demands[name])], force=force
            )
            for name in names
        ]
        return any(added)

    def _too_old(self, chosen: Chosen) -> set[str]:
        """Return the projects whose chosen release lags too far behind the newest allowed."""
        limits = self.limits(chosen)
        for each in (it for it in self.added_constraints if it.name in limits):
            limits[each.name] &= each.specifier
        return {
            name
            for name, limit in limits.items()
            if not self.releases(name).is_recent(chosen[name].version, limit)
        }

    def _avoid_build(self, name: str, chosen: Chosen) -> Chosen:
        """Return a set that takes the project's wheel, if no other release gets too old by it."""
        releases = self.releases(name)
        if name in _to_build(chosen) and releases.has_recent_wheel(self._request.specifier(name)):
            before, releases.allowed_sdists = releases.allowed_sdists, set()
            if not isinstance(other := self._run_uv(), str):
                is_cheaper = _to_build(other) < _to_build(chosen)
                if is_cheaper and self._too_old(other) <= self._too_old(chosen):
                    return other
            releases.allowed_sdists = before
        return chosen


def _to_build(chosen: Chosen) -> set[str]:
    return {name for name, file in chosen.items() if not file.tags}


@cache
def _parsed(text: str) -> Requirement | None:
    with suppress(InvalidRequirement):
        return Requirement(text)
    return None
