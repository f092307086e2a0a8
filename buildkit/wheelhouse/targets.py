"""Give several targets the same releases.

Each target is first planned by itself. Where they differ, those that are free to choose are planned
again with the newest release that all can have. That never moves a pin, and never adds a build.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress

from packaging.version import Version

from buildkit.core.errors import BuildkitError
from buildkit.core.ledger import Upgrade
from buildkit.wheelhouse.gather import Gatherer
from buildkit.wheelhouse.record import Wheelhouse

_MOST_TRIES = 3  # for one package, since each costs a plan
_MOST_RELEASES_BACK = 5  # from the oldest that some target has chosen by itself


class Aligner:
    """Moves targets to the same releases. It proposes each release only once."""

    def __init__(self, locked: Mapping[str, Wheelhouse], upgrade: Upgrade) -> None:
        """A `locked` set stands for its target if that has failed, or is no part of this run."""
        self._locked = {
            target: {name: it for name, it in house.versions.items() if not upgrade.covers(name)}
            for target, house in locked.items()
        }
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
        chosen = {**self._locked, **{name: each.house.versions for name, each in targets.items()}}
        for package in sorted({name for each in targets.values() for name in each.house.versions}):
            current = {name: it[package] for name, it in chosen.items() if package in it}
            if len(set(current.values())) == 1 or len(self._tried[package]) >= _MOST_TRIES:
                continue
            if version := self._common_version(targets, package, current):
                self._tried[package].add(version)
                oldest = min(current, key=lambda name: Version(current[name]))
                holder = next((name for name in current if current[name] == version), oldest)
                yield package, (version, f"the targets share one release, and {holder} limits it")

    def _common_version(
        self, targets: Mapping[str, Gatherer], package: str, current: Mapping[str, str]
    ) -> str | None:
        """Return the best version for some target to move to. `current` has each target's own."""
        versions, movable = set(current.values()), current.keys() & targets.keys()
        possible = [_possible(targets[name], package, versions) for name in movable]
        oldest, newest = min(map(Version, versions)), max(map(Version, versions))
        older = sorted((it for it in set.union(*possible) if Version(it) < oldest), key=Version)
        common = {it for it in set.intersection(*possible) if Version(it) <= newest}
        common -= {*older[:-_MOST_RELEASES_BACK], *self._tried[package]}
        pinned = {current[name] for name in current.keys() - movable}
        best = max(common & pinned or common, key=Version, default=None)
        return best if any(current[name] != best for name in movable) else None


def _possible(target: Gatherer, package: str, chosen: set[str]) -> set[str]:
    """Return the versions that a target could take. `chosen` has those of all the targets.

    A yanked release will do only if some target has it already. An upgrade never ends below the
    release that it started from.
    """
    version = target.house.versions[package]
    if target.preferred.get(package) == version or package not in target.with_wheels:
        return {version}
    wheels = target.with_wheels[package]
    others = {it for it in wheels if it in chosen or (package, it) not in target.yanked}
    others |= chosen if package in target.house.builds else set()
    earlier = target.pins.locked.versions.get(package) if target.pins.locked else None
    if earlier and Version(earlier) <= Version(version):
        others = {each for each in others if Version(each) >= Version(earlier)}
    return {version, *others}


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
            if moves_a_pin or target.house.builds - house.builds:
                break
        else:
            return True
    for target, house, shared in before:
        target.house, target.shared = house, shared
    return False
