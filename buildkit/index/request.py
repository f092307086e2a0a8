"""Describe what is asked of the resolver: the requirements, the Python and the platform."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.tags import Tag, compatible_tags, cpython_tags

from buildkit.binary.wheel import Wheel
from buildkit.core.redaction import redact
from buildkit.core.versions import abi_tag, late_release, python_number, version_key


@dataclass(frozen=True)
class ResolveRequest:
    """Requirements to resolve for one Python, on the target or on this machine."""

    purpose: str
    requirements: tuple[str, ...]
    python: str
    """The version, such as 3.12."""
    interpreter: Path
    """A Python of that version that runs here."""
    platforms: tuple[str, ...] = ()
    """The target's tags, best first. With none it is this machine, where sdists will do too."""
    given: tuple[Wheel, ...] = ()
    """Wheels that the user has. Each takes the place of every release of its project."""

    @property
    def group(self) -> str:
        return group_name(self.purpose, self.requirements)

    @property
    def arch(self) -> str:
        return re.sub(r"^.*linux(_\d+_\d+)?_", "", self.platforms[0])

    @property
    def markers(self) -> dict[str, str]:
        """The environment markers in which the target may differ from this machine."""
        return {
            "python_version": python_number(self.python),
            "python_full_version": late_release(self.python),
            "implementation_name": "cpython",
            "implementation_version": late_release(self.python),
            "platform_python_implementation": "CPython",
            "platform_machine": self.arch,
        }

    def applies(self, requirement: Requirement, extra: str = "") -> bool:
        """Tell whether the requirement's marker holds on the target."""
        target = self.markers | {"extra": extra}
        return requirement.marker is None or requirement.marker.evaluate(target)

    def __str__(self) -> str:
        where = f" on {self.platforms[0]}" if self.platforms else ""
        return f"{', '.join(self.requirements)} for Python {self.python}{where}"


def group_name(purpose: str, requirements: Sequence[str]) -> str:
    """Return the lock file's name for the packages that `requirements` resolve to."""
    return redact(f"{purpose}: {', '.join(requirements)}")


def supported_tags(python: str, platforms: Sequence[str]) -> list[Tag]:
    """Return the wheel tags that this CPython installs, best first.

    With no `platforms`, they are for this machine.
    """
    version, abi = version_key(python_number(python)), f"cp{python.replace('.', '')}"
    return [
        *cpython_tags(version, [abi_tag(python)], platforms or None),
        *compatible_tags(version, abi.removesuffix("t"), platforms or None),
    ]
