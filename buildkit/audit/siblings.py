"""The other inputs that are installed with a wheel, because it requires them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from buildkit.audit.targets import Target
from buildkit.binary import Artifact
from buildkit.binary.wheel import WheelFacts, normalised


@dataclass(frozen=True)
class Siblings:
    wheels: dict[str, Artifact] = field(default_factory=dict)
    """By project, with those that they require in turn."""

    @classmethod
    def of(cls, artifact: Artifact, inputs: Sequence[Artifact], target: Target) -> "Siblings":
        offered = [
            (normalised(e.wheel.name.project), e) for e in inputs if e.wheel and e is not artifact
        ]
        found: dict[str, Artifact] = {}
        pending = [artifact]
        while pending and (wheel := pending.pop().wheel):
            for project, other in offered:
                is_wanted = project in wheel.requires and project not in found
                if is_wanted and _suits(other, wheel, target):
                    found[project] = other
                    pending.append(other)
        return cls(found)

    def rule_out(self, project: str, library: str) -> bool:
        """Whether all that a project brings is here, and none of it is the library."""
        brought, pending = set(), [project]
        while pending:
            if (name := pending.pop()) in brought:
                continue
            brought.add(name)
            sibling = self.wheels.get(name)
            if not (sibling and sibling.wheel) or sibling.named(library):
                return False
            pending += sibling.wheel.requires
        return True


def share_an_environment(one: WheelFacts, other: WheelFacts) -> bool:
    """Whether the wheels are of different projects, and tagged for one Python and platform."""
    if normalised(one.name.project) == normalised(other.name.project):
        return False
    if len({one.name.abi, other.name.abi} - {"none", "abi3"}) > 1:
        return False
    mine, theirs = _systems(one), _systems(other)
    return "any" in mine | theirs or not mine.isdisjoint(theirs)


def _systems(wheel: WheelFacts) -> set[str]:
    """Return its platform tags without their versions. A plain Linux tag suits either libc."""
    tags = {re.sub(r"(?<=linux)(\d+|_\d+_\d+)", "", tag) for tag in wheel.name.platforms}
    return tags | {libc + t for t in tags if t.startswith("linux") for libc in ("many", "musl")}


def _suits(other: Artifact, requirer: WheelFacts, target: Target) -> bool:
    """A folder may hold a project's wheels for several platforms, Pythons and releases."""
    from packaging.requirements import InvalidRequirement, Requirement  # slow, and seldom needed
    from packaging.version import InvalidVersion, Version

    if not other.wheel or (other.binaries and not any(map(target.fits, other.binaries))):
        return False
    name, abis = other.wheel.name, {other.wheel.name.abi, requirer.name.abi}
    if len(abis - {"none", "abi3"}) > 1:
        return False
    with suppress(InvalidRequirement, InvalidVersion):
        version = Version(name.release)
        return any(
            each.specifier.contains(version, prereleases=True)
            for each in map(Requirement, requirer.requirements)
            if normalised(each.name) == normalised(name.project)
        )
    return True
