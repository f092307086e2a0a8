"""Turn a failed search into a conflict: the requirements that no release meets, also in words."""

from collections.abc import Sequence
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from buildkit.index.releases import Fix, ProjectReleases, Reason
from buildkit.index.request import Need
from buildkit.index.requirements import Line, without_marker
from buildkit.index.search import Candidate, Catalog, NoSolutionError


class Conflict(Reason):
    """Requirements on one project that no release meets. There may be just one."""

    def __init__(self, project: str, needs: Sequence[Need], *parts: str | Fix | Reason) -> None:
        super().__init__(*parts)
        self.project, self.needs = project, tuple(needs)


class _Limit(NamedTuple):
    text: str
    requirement: Requirement
    by: Candidate | None = None


def describe_conflict(error: NoSolutionError, catalog: Catalog) -> Conflict:
    """Return the one requirement that fails by itself, or else the fewest that clash."""
    stated = [(by, each.requirement) for each, by in error.causes if each.requirement]
    url = next(filter(None, (wanted.url for _, wanted in stated)), None)
    releases = catalog.lookup(name := error.causes[0].requirement.name, url)
    limits = [_Limit(describe_line(each), each.requirement) for each in releases.lines]
    limits += (
        _Limit(f"{by.name} {by.version} needs {without_marker(it)}", it, by)
        for by, it in stated
        if by
    )

    for by, wanted in stated:
        whole = wanted.specifier & releases.specifier
        if why := releases.why_unavailable(whole if _exists(releases, whole) else wanted.specifier):
            places = ", ".join(each.where for each in releases.lines if each.where)
            who = f", which {by.name} needs" if by else places and f" ({places})"
            return Conflict(
                name, [(by.name if by else "", wanted)], f"{without_marker(wanted)}{who}: ", why
            )

    limits = [each for each in limits if each.requirement.specifier or each.requirement.url]
    for limit in limits[::-1]:
        if releases.why_unavailable(_merged(rest := [it for it in limits if it is not limit])):
            limits = rest
    lines, whole = [each.text for each in limits], _merged(limits)
    if _exists(releases, whole) and (why := releases.why_unavailable(whole)):
        lines.append(f"for {name}{whole}, {why}")
    decided = [each.exactly for each, _ in error.causes if each.exactly]
    lines += (f"the rest of the set needs {name} {each.version}" for each in decided[:1])
    parents = [each.by.releases for each in limits if each.by]
    if others := ", ".join(it.name for it in parents if it.candidates(it.specifier)[1:]):
        outcome = "The search gave up on the" if error.gave_up else "No set was found with"
        lines.append(f"{outcome} other releases of {others}.")
    needs = [(each.by.name if each.by else "", each.requirement) for each in limits]
    text = "\n    ".join([f"the requirements on {name} conflict:", *lines])
    return Conflict(name, needs, text, Fix.CONFLICT, *(why.fixes if why else ()))


def describe_line(line: Line) -> str:
    """Return a user's requirement or constraint with its place."""
    return f"{line.where or 'the request'} has {without_marker(line.requirement)}"


def _merged(limits: Sequence[_Limit]) -> SpecifierSet:
    return SpecifierSet(",".join(str(each.requirement.specifier) for each in limits))


def _exists(releases: ProjectReleases, specifier: SpecifierSet) -> bool:
    """Return whether any release matches, usable or not."""
    return any(specifier.filter(releases.files, prereleases=True))
