"""Give several targets the same releases, and describe their sets side by side.

Each target is first planned by itself. Where they differ, those that are free to choose are planned
again with the newest release that all can have. That never moves a pin, and never adds a build.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from textwrap import indent

from packaging.version import Version

from buildkit.core.errors import BuildkitError
from buildkit.wheelhouse.gather import Gatherer, builds_of
from buildkit.wheelhouse.record import Wheelhouse, Wheelhouses
from buildkit.wheelhouse.summary import describe

_MOST_TRIES = 3  # for one package, since each costs a plan
_MOST_RELEASES_BACK = 5  # from the oldest that some target has chosen by itself


class Aligner:
    """Moves targets to the same releases. It proposes each release only once."""

    def __init__(self, others: Mapping[str, Mapping[str, str]]) -> None:
        """`others` has the pinned versions of the lock's targets that are no part of this run."""
        self._others = others
        self._tried: dict[str, set[str]] = defaultdict(set)

    def align(self, targets: Mapping[str, Gatherer]) -> bool:
        """Plan the targets again until no more can be shared. Return whether any plan changed."""
        before = {name: each.house for name, each in targets.items()}
        while proposals := dict(self._proposals(targets)):
            if not _adopt(targets, proposals) and len(proposals) > 1:
                for package, proposal in proposals.items():  # one of them may spoil the rest
                    _adopt(targets, {package: proposal})
        return any(each.house is not before[name] for name, each in targets.items())

    def _proposals(self, targets: Mapping[str, Gatherer]) -> Iterator[tuple[str, tuple[str, str]]]:
        """Yield each package that differs, with a version for all and the reason for that one."""
        chosen = {**self._others, **{name: each.house.versions for name, each in targets.items()}}
        for package in sorted({name for each in targets.values() for name in each.house.versions}):
            current = {name: it[package] for name, it in chosen.items() if package in it}
            if len(set(current.values())) == 1 or len(self._tried[package]) >= _MOST_TRIES:
                continue
            possible = [
                _possible(targets[name], package, set(current.values()))
                for name in current
                if name in targets
            ]
            common = set.intersection(*possible) - self._tried[package]
            pinned = {version for name, version in current.items() if name not in targets}
            oldest = min(current, key=lambda name: Version(current[name]))
            older = (it for it in set.union(*possible) if Version(it) < Version(current[oldest]))
            common -= set(sorted(older, key=Version)[:-_MOST_RELEASES_BACK])
            if common := common & pinned or common:
                self._tried[package].add(version := max(common, key=Version))
                holder = next((name for name in current if current[name] == version), oldest)
                yield package, (version, f"the targets share one release, and {holder} limits it")


def _possible(target: Gatherer, package: str, chosen: set[str]) -> set[str]:
    """Return the versions that a target could take. `chosen` has those of all the targets."""
    version = target.house.versions[package]
    if target.preferred.get(package) == version or package not in target.with_wheels:
        return {version}
    may_build = chosen if package in builds_of(target.house) else set()
    return {version, *target.with_wheels[package], *may_build}


def _adopt(targets: Mapping[str, Gatherer], proposals: Mapping[str, tuple[str, str]]) -> bool:
    """Plan the targets with the proposed versions. Undo that, and return False, if it does harm."""
    before = [(each, each.house, each.shared) for each in targets.values()]
    with suppress(BuildkitError):
        for target, house, shared in before:
            target.shared, old = {**shared, **proposals}, house.versions
            if any(old.get(name, version) != version for name, (version, _) in proposals.items()):
                with target.using_indexes():
                    target.plan()
            new, pins = target.house.versions, old.items() & target.preferred.items()
            moves_a_pin = any(new.get(name, version) != version for name, version in pins)
            if moves_a_pin or builds_of(target.house) - builds_of(house):
                break
        else:
            return True
    for target, house, shared in before:
        target.house, target.shared = house, shared
    return False


def describe_one(house: Wheelhouse, shown_as: Path) -> str:
    """Return what --why asks, or else the set and what has changed in it."""
    if house.why:
        return "\n".join(house.why)
    return "\n\n".join(
        filter(None, [describe(house, shown_as), "\n".join(map(str, house.changes))])
    )


def describe_several(houses: Wheelhouses, output: Path) -> str:
    """Return each target's set, then how they differ, what has changed, and which have failed."""
    if answers := {name: each.why for name, each in houses.targets.items() if each.why}:
        alike = {
            why: [name for name in answers if answers[name] == why] for why in answers.values()
        }
        return "\n\n".join("\n  ".join([f"On {', '.join(alike[why])}:", *why]) for why in alike)
    blocks = [
        f"For {name}:\n{indent(describe(house, output / name), '  ')}"
        for name, house in houses.targets.items()
    ]
    if differences := houses.differences:
        rows = [["Package", *houses.targets]]
        rows += ([name, *(it or "-" for it in row.values())] for name, row in differences.items())
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        blocks.append("\n  ".join(["The targets differ in:", *lines]))
    elif len(houses.targets) > 1:
        blocks.append(f"All {len(houses.targets)} targets have the same releases.")
    changes = []
    for change in sorted({it for house in houses.targets.values() for it in house.changes}):
        where = [name for name, house in houses.targets.items() if change in house.changes]
        is_everywhere = len(where) == len(houses.targets)
        changes.append(str(change) if is_everywhere else f"{change} (on {', '.join(where)})")
    failed = (
        f"FAILED: {name}: {error.cause.splitlines()[0].rstrip(':')}"
        for name, error in houses.failures.items()
    )
    return "\n\n".join(filter(None, [*blocks, "\n".join(changes), "\n".join(failed)]))
