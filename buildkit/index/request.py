"""What is asked of the resolver."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.tags import Tag, compatible_tags, cpython_tags

from buildkit.core.redaction import redact
from buildkit.core.versions import abi_tag, late_release, python_number, version_key


@dataclass(frozen=True)
class Given:
    """A wheel that the user has. It takes the place of every release of that name."""

    name: str
    version: str
    requirements: tuple[Requirement, ...]

    def __str__(self) -> str:
        """As a METADATA file."""
        lines = ["Metadata-Version: 2.1", f"Name: {self.name}", f"Version: {self.version}"]
        return "\n".join([*lines, *(f"Requires-Dist: {each}" for each in self.requirements)])


@dataclass(frozen=True)
class Request:
    purpose: str
    requirements: tuple[str, ...]
    python: str
    """The version, such as 3.12."""
    interpreter: Path
    """A Python of that version that runs here."""
    platforms: tuple[str, ...] = ()
    """The target's tags, best first. With none it is this machine, where sdists serve too."""
    given: tuple[Given, ...] = ()

    @property
    def group(self) -> str:
        return group_name(self.purpose, self.requirements)

    @property
    def arch(self) -> str:
        return re.sub(r"^.*linux(_\d+_\d+)?_", "", self.platforms[0])

    @property
    def markers(self) -> dict[str, str]:
        """Those in which the target may differ from this machine."""
        return {
            "python_version": python_number(self.python),
            "python_full_version": late_release(self.python),
            "implementation_name": "cpython",
            "implementation_version": late_release(self.python),
            "platform_python_implementation": "CPython",
            "platform_machine": self.arch,
        }

    def applies(self, requirement: Requirement, extra: str = "") -> bool:
        """Whether its marker holds on the target."""
        target = self.markers | {"extra": extra}
        return requirement.marker is None or requirement.marker.evaluate(target)

    def __str__(self) -> str:
        where = f" on {self.platforms[0]}" if self.platforms else ""
        return f"{', '.join(self.requirements)} for Python {self.python}{where}"


def group_name(purpose: str, requirements: Sequence[str]) -> str:
    """What a lock file calls the packages that `requirements` resolve to."""
    return redact(f"{purpose}: {', '.join(requirements)}")


def supported_tags(python: str, platforms: Sequence[str]) -> list[Tag]:
    """What CPython of that version installs, best first. No platforms means this machine's."""
    version, abi = version_key(python_number(python)), f"cp{python.replace('.', '')}"
    return [
        *cpython_tags(version, [abi_tag(python)], platforms or None),
        *compatible_tags(version, abi.removesuffix("t"), platforms or None),
    ]
