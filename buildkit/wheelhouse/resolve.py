"""Choosing one release of each project, with as few builds as keep the set recent.

uv takes the newest release that it is offered. So it is offered wheels, and a project's sources
only once those prove needed. It sees every release as a pure wheel, and so builds nothing.
"""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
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

from buildkit.binary.wheel import Metadata
from buildkit.core.context import Context
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import read_text
from buildkit.core.process import in_parallel
from buildkit.index.client import DOWNLOADS_AT_ONCE, File
from buildkit.index.requirements import UNNAMED
from buildkit.index.uv import explanation, run_uv, target_options, words_of_conflict
from buildkit.index.view import Candidates, page_entry, page_reply
from buildkit.network.relay import Relay, Reply, relaying
from buildkit.wheelhouse.releases import Releases
from buildkit.wheelhouse.request import Order, name_of, place_of
from buildkit.wheelhouse.store import Supply, is_tree

Chosen = dict[str, File]
Need = tuple[str, Requirement]
"""A project, or nothing for the user, and what it requires."""


@contextmanager
def open_resolver(
    context: Context, order: Order, supply: Supply, preferred: Mapping[str, str]
) -> Iterator["Resolver"]:
    """Yield a resolver that keeps each of the `preferred` versions, by name, where it can."""
    with context.scratch() as scratch:
        resolver = Resolver(context, order, supply, scratch)
        resolver.preferred = preferred
        with relaying(resolver.answer) as resolver.relay:
            yield resolver


class Resolver:
    relay: Relay
    preferred: Mapping[str, str]

    def __init__(self, context: Context, order: Order, supply: Supply, scratch: Path) -> None:
        self._context, self._order, self._supply, self._scratch = context, order, supply, scratch
        self._candidates = Candidates(supply.indexes, order.target, (), context.ledger)
        self._projects: dict[str, Releases] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._asked: dict[str, set[tuple[str, SpecifierSet]]] = defaultdict(set)
        """Who wants which releases of a project, among all that uv has looked at."""
        self._direct: dict[str, Link] = {}
        self._left_out: set[str] = set()
        self.problems: list[str] = []
        """Each is set aside, so that the next can be found."""
        self.unbuilt: dict[Link, str] = {}
        """The sources that only a build can identify, and their names if those are known."""
        self.held: dict[Requirement, str] = {}
        """The limits that `hold` has added, each with its reason."""
        self._constraints = [each.requirement for each in order.constraints]
        self.roots = [self._named(each.requirement, each.hashes) for each in order.wanted]

    def releases(self, name: str) -> Releases:
        with self._locks[name]:
            if name not in self._projects:
                for each in self._constraints:
                    if each.url and name_of(each) == name:
                        self._named(each)
            if name not in self._projects:
                self._projects[name] = self._releases(name, self._supply.files(name))
        return self._projects[name]

    def resolve(self) -> Chosen:
        chosen = self._solve()
        while self._follow_addresses(chosen) or self._widen(
            self._projects if self._stale(chosen) else _built(chosen)
        ):
            chosen = self._solve()
        for name in sorted(_built(chosen)):
            chosen = self._without_building(name, chosen)
        return chosen

    def hold(self, name: str, allowed: SpecifierSet, reason: str) -> bool:
        """Limit a project's releases from now on, and return True, if some set still resolves."""
        limit = Requirement(f"{name}{allowed}")
        if limit in self.held or self.releases(name).refusal(allowed & self._order.specifier(name)):
            return False
        opened = {each: set(each.opened) for each in self._projects.values()}
        self.held[limit] = reason
        self._asked[name].add(("", allowed))
        while isinstance(outcome := self._compile(), str):
            if not self._widen_for(self._blamed(outcome)):
                del self.held[limit]
                self._asked[name].discard(("", allowed))
                for releases, before in opened.items():
                    releases.opened = before
                return False
        return True

    def metadata(self, name: str, file: File) -> Metadata:
        return self._supply.metadata(file, self.releases(name).files[file.version])

    def requirements(self, name: str, file: File, extra: str = "") -> list[Requirement]:
        """Those that hold on the target."""
        parsed = filter(None, map(_parsed, self.metadata(name, file).requirements))
        return [each for each in parsed if self._order.target.applies(each, extra)]

    def needs(self, chosen: Chosen, roots: Iterable[Requirement]) -> list[Need]:
        """Every requirement that `roots` lead to."""
        needs, seen = [("", each) for each in roots], set()
        for _, wanted in needs:  # which grow meanwhile
            for key in ((name_of(wanted), extra) for extra in ("", *sorted(wanted.extras))):
                if key[0] in chosen and key not in seen:
                    seen.add(key)
                    name, extra = key
                    needs += ((name, it) for it in self.requirements(name, chosen[name], extra))
        return needs

    def limits(self, chosen: Chosen) -> dict[str, SpecifierSet]:
        """For each project, all that the user and the rest of the set allow."""
        limits = {name: self._order.specifier(name) for name in chosen}
        for _, wanted in self.needs(chosen, self.roots):
            if (name := name_of(wanted)) in limits:
                limits[name] &= wanted.specifier
        return limits

    def is_unavailable(self, wanted: Requirement) -> bool:
        """As far as is known, without asking an index anything new."""
        releases = self._projects.get(name_of(wanted))
        return bool(releases and releases.refusal(wanted.specifier))

    def answer(self, method: str, path: str, headers: Mapping[str, str]) -> Reply:
        """The index that uv sees. Its paths are NAME/ and NAME/VERSION/WHEEL.metadata."""
        name, version, *_ = unquote(path).split("/")
        offered = self.releases(name).offered
        if version:
            return Reply(BytesIO(self._metadata_for_uv(name, offered[Version(version)]).encode()))
        entries = []
        for each, file in offered.items():
            wheel = f"{name.replace('-', '_')}-{each}-py3-none-any.whl"
            entries.append(page_entry(wheel, f"{each}/{wheel}") | {"yanked": file.link.is_yanked})
        return page_reply(name, entries)

    def _releases(self, name: str, files: list[File], hashes: Collection[str] = ()) -> Releases:
        lists = [it for it in (hashes, *(line.hashes for line in self._order.lines(name))) if it]
        pin = self._order.specifier(name)

        def has_hash(file: File) -> bool:
            is_pinned = pin.contains(file.version, prereleases=True)
            checks = (is_pinned and self._supply.has_hash(file.link, each) for each in lists)
            return is_tree(file.link) or all(checks)

        is_direct = name in self._direct
        return Releases(self._order, name, files, self._candidates, has_hash, is_direct=is_direct)

    def _named(self, wanted: Requirement, hashes: Collection[str] = ()) -> Requirement:
        """What has an address becomes its project's only release, and is then wanted by name."""
        if not wanted.url:
            return wanted
        stated, file = self._supply.identify(link := Link(wanted.url))
        name = canonicalize_name(stated or wanted.name)
        if wanted.name != UNNAMED and name != name_of(wanted):
            cause = f"{place_of(link.url)} holds {stated}, and not {wanted.name}."
            raise InputError(cause, "Correct the name or the address.")
        if file and self._direct.setdefault(name, link) != link:
            both = f"{place_of(self._direct[name].url)} and {place_of(link.url)}"
            raise InputError(f"Both {both} are {name}.", "Give only one of them.")
        if file:
            self._projects[name] = self._releases(name, [file], hashes)
        elif hashes and not is_tree(link) and not self._supply.has_hash(link, hashes):
            self._set_aside([name], f"{place_of(link.url)} has none of the given hashes")
        else:
            self.unbuilt[link] = "" if name == name_of(Requirement(UNNAMED)) else name
            self._left_out.add(name)
        named = copy(wanted)
        named.name, named.url = name, None
        return named

    def _follow_addresses(self, chosen: Chosen) -> bool:
        """Those among the chosen releases' requirements. Returns whether any was new."""
        wanted = [each for _, each in self.needs(chosen, self.roots) if each.url]
        new = [each for each in wanted if name_of(each) not in {*self._direct, *self._left_out}]
        return bool(list(map(self._named, new)))

    def _metadata_for_uv(self, name: str, file: File) -> str:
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
                if "extra" in str(wanted.marker) or self._order.target.applies(wanted):
                    self._asked[other].add((name, wanted.specifier))
        return "\n".join(lines)

    def _solve(self) -> Chosen:
        while True:
            self._check_roots()
            if not isinstance(outcome := self._compile(), str):
                return outcome
            if not self._widen_for(blamed := self._blamed(outcome)):
                self._set_failure_aside(blamed, outcome)

    def _blamed(self, said: str) -> list[str]:
        """Return the projects that uv's account of a conflict names."""
        return sorted(self._projects.keys() & words_of_conflict(said) - self._left_out)

    def _widen_for(self, blamed: list[str]) -> bool:
        """Offer more of their sources, the likeliest first. Returns whether there were any."""
        return self._widen(blamed) or self._widen(blamed, insist=True)

    def _check_roots(self) -> None:
        """What fails by itself is told in our words, which uv's could not be."""
        roots = [each for each in self.roots if name_of(each) not in self._left_out]
        for wanted, releases in zip(roots, self._all_releases(roots), strict=True):
            if refusal := releases.refusal(wanted.specifier):
                lines = self._order.lines(releases.name)
                where = ", ".join(each.where for each in lines if each.where)
                self._set_aside([releases.name], f"{wanted}{where and f' ({where})'}: {refusal}")

    def _all_releases(self, wanted: Iterable[Requirement]) -> list[Releases]:
        return in_parallel(self.releases, map(name_of, wanted), DOWNLOADS_AT_ONCE)

    def _set_failure_aside(self, blamed: list[str], said: str) -> None:
        refusals = {
            name: {(by, it): self.releases(name).refusal(it) for by, it in self._asked[name]}
            for name in blamed
        }
        if missing := [name for name, each in refusals.items() if each and all(each.values())]:
            for name in missing:
                by, specifier = max(refusals[name], key=str)
                why = refusals[name][by, specifier]
                self._set_aside([name], f"{name}{specifier}, which {by} needs: {why}")
            return
        if not (roots := [name for name in blamed if name in map(name_of, self.roots)]):
            raise UnavailableError(f"Cannot resolve the requirements:\n{said}")
        notes = {
            f"{name}{specifier}: {why}"
            for name, each in refusals.items()
            for (_, specifier), why in each.items()
            if why
        }
        detail = indent("\n".join([explanation(said), *sorted(notes)[-3:]]), "    ")
        self._set_aside(roots, f"no set of releases satisfies {', '.join(roots)}:\n{detail}")

    def _set_aside(self, names: Iterable[str], problem: str) -> None:
        self.problems.append(problem)
        self._left_out.update(names)

    def _compile(self) -> Chosen | str:
        """The releases, or uv's account of why there are none."""
        roots = [each for each in self.roots if name_of(each) not in self._left_out]
        if not roots:
            return {}
        constraints = (*self._constraints, *self.held)
        limits = (f"{it.name}{it.specifier}" for it in constraints if it.specifier)
        for name, lines in (("wanted.txt", roots), ("constraints.txt", limits)):
            (self._scratch / name).write_text("".join(f"{each}\n" for each in lines), "utf-8")
        listing = self._scratch / "resolved.txt"
        # uv keeps to the versions that it finds in its output file.
        listing.write_text("".join(f"{n}=={v}\n" for n, v in self.preferred.items()), "utf-8")
        target = self._order.target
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

    def _widen(self, names: Iterable[str], *, insist: bool = False) -> bool:
        widened = [
            self.releases(name).widen(
                [SpecifierSet(), *(specifier for _, specifier in self._asked[name])], insist=insist
            )
            for name in names
        ]
        return any(widened)

    def _stale(self, chosen: Chosen) -> set[str]:
        limits = self.limits(chosen)
        for each in (it for it in self.held if it.name in limits):
            limits[each.name] &= each.specifier
        return {
            name
            for name, limit in limits.items()
            if not self.releases(name).is_recent(chosen[name].version, limit)
        }

    def _without_building(self, name: str, chosen: Chosen) -> Chosen:
        """A build stays only if doing without it fails, or makes some other release too old."""
        releases = self.releases(name)
        if name in _built(chosen) and releases.has_recent_wheel(self._order.specifier(name)):
            opened, releases.opened = releases.opened, set()
            if not isinstance(other := self._compile(), str):
                is_cheaper = _built(other) < _built(chosen)
                if is_cheaper and self._stale(other) <= self._stale(chosen):
                    return other
            releases.opened = opened
        return chosen


def _built(chosen: Chosen) -> set[str]:
    return {name for name, file in chosen.items() if not file.tags}


@cache
def _parsed(text: str) -> Requirement | None:
    with suppress(InvalidRequirement):
        return Requirement(text)
    return None
