"""What goes into a build, noted as it is fetched and held to a lock file's pins."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from buildkit.core.errors import InputError

Kind = Literal["source", "recipe", "patch", "profile", "conda", "conan", "python"]


@dataclass(frozen=True, order=True)
class Input:
    kind: Kind
    group: str
    """What was asked for: a toolchain, a list of requirements, a recipe."""
    name: str
    version: str
    digest: str
    """A SHA-256, or for Conan the recipe's revision."""

    def __str__(self) -> str:
        return " ".join(filter(None, (self.name, self.version, f"({self.digest[:12]})")))


@dataclass
class Ledger:
    pinned: frozenset[Input] | None = None
    """With none, anything may be used."""
    relock: str = ""
    """The command that brings the lock file up to date."""
    used: set[Input] = field(default_factory=set)
    entries: set[Path] = field(default_factory=set)
    """The cache entries that were handed out."""

    def pins(self, kind: Kind, group: str) -> list[Input]:
        """What the lock file says that `group` holds; nothing if there is no lock."""
        pins = sorted(
            each for each in self.pinned or () if (each.kind, each.group) == (kind, group)
        )
        if self.pinned is not None and not pins:
            raise self.drift(f"the build needs the {kind} input '{group}', which is not in it")
        return pins

    def record(self, inputs: Iterable[Input]) -> None:
        for each in sorted(inputs):
            pins = self.pins(each.kind, each.group)
            if pins and each not in pins:
                pinned = ", ".join(str(pin) for pin in pins if pin.name == each.name)
                raise self.drift(f"the {each.kind} input is {each}; it has {pinned or 'none such'}")
            self.used.add(each)

    def drift(self, difference: str) -> InputError:
        return InputError(
            f"The lock file does not match: {difference}.",
            f"Undo the change, or accept it with: {self.relock}",
        )
