"""Search for one release of each project that satisfies all requirements, with resolvelib.

resolvelib decides one project after another, and steps back through the releases of the later one
when two conflict. That is wrong where the later one sets an upper limit, as numba does for NumPy:
its older releases have lower limits still, down to an ancient one with none. So when a conflict
shows that a project was decided too early, the search starts again and postpones that project.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from itertools import islice
from typing import Protocol

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from resolvelib import AbstractProvider, BaseReporter, Resolver
from resolvelib.resolvers import Criterion, ResolutionImpossible, ResolutionTooDeep
from resolvelib.structs import RequirementInformation, State

from buildkit.index.client import File
from buildkit.index.releases import ProjectReleases

Key = tuple[str, str]
"""A project's name, and one of its extras or ""."""

_MOST_ROUNDS = 10_000
_DEAD_ENDS_BEFORE_REORDERING = 10
_MOST_PREFETCHED = 16


class Catalog(Protocol):
    """What the search needs to know of projects."""

    def lookup(self, name: str, url: str | None = None) -> ProjectReleases:
        """Return the project's releases, or the one at `url`."""

    def dependencies(
        self, releases: ProjectReleases, file: File, extra: str
    ) -> Sequence[Requirement]:
        """Return the requirements to follow. A release with unusable metadata gets ruled out."""

    def prefetch(self, releases: ProjectReleases, files: Iterable[File]) -> None:
        """Start fetching the metadata of these files."""


@dataclass(eq=False)
class Candidate:
    """A release of a project, or one of that release's extras."""

    releases: ProjectReleases
    file: File
    extra: str

    @property
    def name(self) -> str:
        return self.releases.name

    @property
    def version(self) -> Version:
        return self.file.version

    @cached_property
    def own(self) -> "Demand":
        """The demand for just this release, by which resolvelib treats a decision as binding."""
        return Demand(self.name, exactly=self)


@dataclass(eq=False)
class Demand:
    """A requirement on a project or on one of its extras. It remembers what satisfies it."""

    name: str
    extra: str = ""
    requirement: Requirement | None = None
    exactly: Candidate | None = None
    verdicts: dict[Candidate, bool] = field(default_factory=dict)


Cause = RequirementInformation[Demand, Candidate]


class NoSolutionError(Exception):
    """No set of releases was found. `causes` are requirements on one project that conflict."""

    def __init__(self, causes: Iterable[Cause], *, gave_up: bool) -> None:
        self.causes, self.gave_up = list(causes), gave_up


class _RestartError(Exception):
    """The order of the projects has changed."""


class _Standing(IntEnum):
    """Of two releases that conflict, the one with the higher number gives way."""

    UPGRADED = 0
    KEPT = 1
    FREE = 2


class Search(AbstractProvider[Demand, Candidate, Key], BaseReporter[Demand, Candidate, Key]):
    """One search for a set, among the files that `admits` lets through."""

    def __init__(self, catalog: Catalog, admits: Callable[[str, File], bool]) -> None:
        self._catalog, self._admits = catalog, admits
        self._matches: dict[frozenset[Demand], list[Candidate]] = {}
        self._candidates: dict[tuple[ProjectReleases, Version, str], Candidate] = {}
        self._dependencies: dict[Candidate, list[Demand]] = {}
        # The order in which projects are decided.
        self._found: dict[str, int] = {}
        self._postponed: dict[str, int] = {}
        self._swapped: set[tuple[str, str]] = set()
        self._urgent: set[str] = set()
        self._criteria: Mapping[Key, Criterion[Demand, Candidate]] = {}
        # The candidates that were rejected in this round, and in each round that found none.
        self._rejections: list[tuple[Candidate, list[Cause]]] = []
        self._dead_ends: list[list[tuple[Candidate, list[Cause]]]] = []

    def run(self, roots: Sequence[Requirement]) -> dict[str, Candidate]:
        """Return the release of each project that `roots` lead to, or raise NoSolutionError."""
        demands = self._demands(roots)
        while True:
            self._dead_ends = []
            try:
                result = Resolver(self, self).resolve(demands, _MOST_ROUNDS + len(demands))
            except _RestartError:
                continue
            except ResolutionImpossible as error:
                raise NoSolutionError(self._conflict() or error.causes, gave_up=False) from None
            except ResolutionTooDeep:
                raise NoSolutionError(self._conflict(), gave_up=True) from None
            return {each.name: each for each in result.mapping.values()}

    # What resolvelib asks.

    def identify(self, requirement_or_candidate: Demand | Candidate) -> Key:
        return requirement_or_candidate.name, requirement_or_candidate.extra

    def get_preference(
        self,
        identifier: Key,
        resolutions: Mapping[Key, Candidate],
        candidates: Mapping[Key, Iterator[Candidate]],
        information: Mapping[Key, Iterator[Cause]],
        backtrack_causes: Sequence[Cause],
    ) -> tuple[bool, int, int, int, str]:
        name, extra = identifier
        best, *other = islice(candidates[name, ""], 2)
        standing = _standing(best) if other else -1  # no choice, so nothing to regret
        is_urgent = name in self._urgent
        return not is_urgent, self._postponed.get(name, 0), standing, self._found[name], extra

    def find_matches(
        self,
        identifier: Key,
        requirements: Mapping[Key, Iterator[Demand]],
        incompatibilities: Mapping[Key, Iterator[Candidate]],
    ) -> list[Candidate]:
        name, extra = identifier
        failed = set(incompatibilities[identifier])
        if extra:  # which must offer whatever its project may get
            likely = self._matching(name, requirements[name, ""])
            releases = likely[0].releases if likely else self._catalog.lookup(name)
            files = [*(each.file for each in likely), *releases.offered.values()]
            matches = list(dict.fromkeys(self._candidate(releases, it, extra) for it in files))
        else:
            matches = self._matching(name, requirements[identifier])
        return [it for it in matches if it not in failed and it.version in it.releases.offered]

    def is_satisfied_by(self, requirement: Demand, candidate: Candidate) -> bool:
        if (verdict := requirement.verdicts.get(candidate)) is None:
            if wanted := requirement.requirement:
                verdict = wanted.specifier.contains(candidate.version, prereleases=True) and (
                    not wanted.url
                    or self._catalog.lookup(candidate.name, wanted.url) is candidate.releases
                )
            else:
                verdict = not requirement.exactly or requirement.exactly is candidate
            requirement.verdicts[candidate] = verdict
        return verdict

    def get_dependencies(self, candidate: Candidate) -> Iterator[Demand]:
        releases, file = candidate.releases, candidate.file
        own = self._candidate(releases, file, "").own
        if candidate.extra:  # first, so that no metadata is read for the wrong release
            yield own
        if candidate not in self._dependencies:
            wanted = self._catalog.dependencies(releases, file, candidate.extra)
            self._dependencies[candidate] = self._demands(wanted)
        if not candidate.extra:  # which fails if the metadata has just ruled the release out
            yield own
        yield from self._dependencies[candidate]

    # What resolvelib reports.

    def starting_round(self, index: int) -> None:
        self._rejections = []

    def ending_round(self, index: int, state: State[Demand, Candidate, Key]) -> None:
        self._criteria = state.criteria

    def rejecting_candidate(
        self, criterion: Criterion[Demand, Candidate], candidate: Candidate
    ) -> None:
        causes = list(criterion.information)
        if candidate.extra and causes[-1].requirement.exactly:  # not its project's release
            return
        self._rejections.append((candidate, causes))
        own = [each.requirement for each in causes if each.parent is candidate]
        for rival, demand in self._rivals(candidate, causes):
            lead = _standing(rival) - _standing(candidate)
            if lead > 0 or (lead == 0 and (demand.exactly or self._wants_older(own, demand))):
                self._postpone([rival], candidate)
        self._check_step_back(candidate)
        # The longer the walk has been, the further it is likely to go.
        older = candidate.releases.older_wheels(candidate.version)
        count = min(len(self._rejections) - 1, _MOST_PREFETCHED)
        self._catalog.prefetch(candidate.releases, islice(older, count))

    def pinning(self, candidate: Candidate) -> None:
        if self._rejections:
            self._check_step_back(candidate)

    def resolving_conflicts(self, causes: Iterable[Cause]) -> None:
        """Note a project of which no release fits, and reorder the projects if that may help.

        resolvelib may try every combination of the decisions before a conflict. So if there are
        many dead ends, the projects in them are decided before all others.
        """
        self._dead_ends.append(self._rejections)
        self._postpone_all_rivals()
        if len(self._dead_ends) % _DEAD_ENDS_BEFORE_REORDERING == 0:
            involved = []
            for candidate, causes in (each for end in self._dead_ends for each in end[:1]):
                involved += [
                    candidate.name,
                    *(it.name for it, _ in self._rivals(candidate, causes)),
                ]
            for name in involved:  # which grows meanwhile
                criterion = self._criteria.get((name, ""))
                if (
                    parent := criterion and next(iter(criterion.iter_parent()))
                ) and parent.name not in involved:
                    involved.append(parent.name)
            if not self._urgent.issuperset(involved):
                self._urgent.update(involved)
                raise _RestartError

    # The rest.

    def _demands(self, requirements: Iterable[Requirement]) -> list[Demand]:
        demands = []
        for wanted in requirements:
            name = canonicalize_name(wanted.name)
            self._found.setdefault(name, len(self._found))
            extras = sorted(map(canonicalize_name, wanted.extras))
            demands += [Demand(name, requirement=wanted), *(Demand(name, it) for it in extras)]
        return demands

    def _candidate(self, releases: ProjectReleases, file: File, extra: str) -> Candidate:
        key = (releases, file.version, extra)
        return self._candidates.setdefault(key, Candidate(releases, file, extra))

    def _matching(self, name: str, demands: Iterable[Demand]) -> list[Candidate]:
        """Return the candidates that satisfy all the demands, best first."""
        if (whole := frozenset(demands)) not in self._matches:
            demands = whole
            if not (options := [each.exactly for each in demands if each.exactly][:1]):
                wanted = [each.requirement for each in demands if each.requirement]
                url = min(filter(None, (each.url for each in wanted)), default=None)
                releases = self._catalog.lookup(name, url)
                specifier = releases.specifier & ",".join({str(it.specifier) for it in wanted})
                files = (it for it in releases.candidates(specifier) if self._admits(name, it))
                options = [self._candidate(releases, each, "") for each in files]
                demands = [it for it in demands if it.requirement and it.requirement.url]
            self._matches[whole] = [
                each for each in options if all(self.is_satisfied_by(it, each) for it in demands)
            ]
        return self._matches[whole]

    def _rivals(self, candidate: Candidate, causes: list[Cause]) -> list[tuple[Candidate, Demand]]:
        """Return the earlier decisions that rule out the candidate, each with its demand."""
        own = [each.requirement for each in causes if each.parent is candidate]
        name = own[0].name
        if own[0].extra or not self._matching(name, own):
            return []
        others = [(it.parent, it.requirement) for it in causes if it.parent]
        others = [each for each in others if each[0].name != candidate.name]
        rivals = [each for each in others if not self._matching(name, [*own, each[1]])]
        # A project's own release is no cause if what others demand of it is one.
        return [each for each in rivals if not each[1].exactly] or rivals or others

    def _wants_older(self, own: list[Demand], other: Demand) -> bool:
        """Return whether all that `own` allows is older than the newest that `other` allows."""
        ours, theirs = (
            [it.version for it in self._matching(other.name, each)] for each in (own, [other])
        )
        return bool(ours and theirs) and max(ours) < max(theirs)

    def _check_step_back(self, candidate: Candidate) -> None:
        """Have the rivals give way if they lead to an old release, or one before the preferred."""
        releases, newest = candidate.releases, max(it.version for it, _ in self._rejections)
        is_downgrade = releases.preferred and candidate.version < releases.preferred <= newest
        if is_downgrade or not releases.is_near(candidate.version, newest):
            self._postpone_all_rivals(for_good=bool(is_downgrade))

    def _postpone_all_rivals(self, *, for_good: bool = False) -> None:
        """Postpone the rivals of this round's best candidate that has any.

        If it is `for_good`, no later conflict with them reverses that order.
        """
        for candidate, causes in self._rejections:
            if rivals := self._rivals(candidate, causes):
                if for_good:
                    self._swapped.update((candidate.name, rival.name) for rival, _ in rivals)
                self._postpone([rival for rival, _ in rivals], candidate)
                return

    def _postpone(self, rivals: Sequence[Candidate], candidate: Candidate) -> None:
        """Start again with the rivals after the candidate's project, unless that has been tried."""
        if new := sorted({(each.name, candidate.name) for each in rivals} - self._swapped):
            for pair in new:
                self._swapped.add(pair)
                self._postponed[pair[0]] = len(self._swapped)
            raise _RestartError

    def _conflict(self) -> list[Cause]:
        """Return the last dead end's conflict as it first arose, which is for newer releases."""
        conflicts = [causes for end in self._dead_ends for _, causes in end]
        last = [causes for end in self._dead_ends[-1:] for _, causes in end]
        projects = {causes[0].requirement.name for causes in last}
        related = [causes for causes in conflicts if causes[0].requirement.name in projects]
        for causes in related:
            stated = [each for each in causes if not each.requirement.exactly]
            matches = self._matching(causes[0].requirement.name, [it.requirement for it in stated])
            if not any(each.version in each.releases.offered for each in matches):
                return stated
        return related[0] if related else []


def _standing(candidate: Candidate) -> _Standing:
    if candidate.releases.policy.upgrade:
        return _Standing.UPGRADED
    return _Standing.KEPT if candidate.version == candidate.releases.preferred else _Standing.FREE
