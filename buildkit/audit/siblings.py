"""The other inputs that are installed with a wheel, because it requires them."""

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
        version = Version(name.version.partition("-")[0])
        return any(
            each.specifier.contains(version, prereleases=True)
            for each in map(Requirement, requirer.requirements)
            if normalised(each.name) == normalised(name.project)
        )
    return True
