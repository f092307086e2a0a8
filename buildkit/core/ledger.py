"""Record each input of a build as it is fetched, and refuse those that the lock does not pin.

This is the drift check for buildkit.lock, wheelhouse.json and bundle.json alike.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from buildkit.core.errors import InputError, suggest

Kind = Literal[
    "source", "recipe", "patch", "profile", "conda", "conan", "maven", "python", "crate", "library"
]


@dataclass(frozen=True, order=True)
class Input:
    """One thing that went into a build, such as a source archive or a conda package."""

    kind: Kind
    group: str
    """What was asked for: a toolchain, a list of requirements, a recipe."""
    name: str
    version: str
    digest: str
    """A SHA-256, or for Conan the recipe's revision, and for a crate from git its commit."""

    def __str__(self) -> str:
        return " ".join(filter(None, (self.name, self.version, f"({self.digest[:12]})")))


@dataclass(frozen=True)
class Upgrade:
    """The pins that --upgrade and --upgrade-package give up. It is false if there are none."""

    everything: bool = False
    packages: Collection[str] = ()

    def covers(self, name: str) -> bool:
        """Return whether the package of that name is to get its newest release."""
        from packaging.utils import canonicalize_name  # slow to import

        return self.everything or canonicalize_name(name) in map(canonicalize_name, self.packages)

    def check_names(self, known: Collection[str]) -> None:
        """Fail if --upgrade-package names none of the `known` packages."""
        for name in self.packages:
            if not any(map(Upgrade(packages=[name]).covers, known)):
                cause = f"--upgrade-package names {name}, which is not among the packages."
                raise InputError(cause, suggest(name, known))

    def __bool__(self) -> bool:
        return self.everything or bool(self.packages)


@dataclass
class Ledger:
    """The inputs that a run has used, and the pins that it is held to."""

    pinned: frozenset[Input] | None = None
    """None if there is no lock, and then anything may be used."""
    relock: str = ""
    """The command that accepts a change."""
    upgrade: str = ""
    """The command that keeps every pin, and adds what is missing."""
    relocking: bool = False
    """Whether new pins are being written. The old ones are then kept only where they still fit."""
    warn: Callable[[str], None] = lambda message: None
    used: set[Input] = field(default_factory=set)
    entries: set[Path] = field(default_factory=set)
    """The cache entries that were handed out."""
    pyproject: Path | None = None
    """That of the user's own project, whose [tool.uv.sources] limits what an index may supply."""
    newer: Upgrade = Upgrade()
    """The inputs that get their newest releases, whatever the pins and the cache hold."""

    @property
    def is_frozen(self) -> bool:
        """Whether a lock is in force that accepts nothing new."""
        return self.pinned is not None and not self.relocking

    def omits(self, kind: Kind, group: str) -> bool:
        """Return whether a lock describes a build that went without this optional input."""
        return self.is_frozen and not self.has_pins(kind, group)

    def aside(self) -> "Ledger":
        """Return an empty ledger with the same pins, for work that the report must not list."""
        return replace(self, used=set(), entries=set())

    def wants_newer(self, kind: Kind, group: str) -> bool:
        """Return whether the group must be resolved again, since an upgrade concerns it."""
        pins = self._in_group(kind, group) or self._for_same_purpose(group)
        return self.newer.everything or any(self.newer.covers(pin.name) for pin in pins)

    def has_pins(self, kind: Kind, group: str) -> bool:
        return bool(self._in_group(kind, group))

    def pins(self, kind: Kind, group: str) -> list[Input]:
        """Return the group's pins, which are none without a lock. Fail if a lock lacks them."""
        if not (pins := self._in_group(kind, group)) and self.is_frozen:
            raise self.lack(f"the {kind} input '{group}'")
        if not pins and kind == "python":
            pins = self._for_same_purpose(group)
        return [pin for pin in pins if not self.newer.covers(pin.name)]

    def record(self, inputs: Iterable[Input]) -> None:
        """Note that the inputs are used, or fail if the lock pins others."""
        for each in sorted(inputs):
            if self.pinned is not None and each not in (pins := self.pins(each.kind, each.group)):
                rivals = [pin for pin in pins if pin.name == each.name]
                if self.relocking:
                    rivals = [pin for pin in rivals if _is_replaced_download(pin, each)]
                if pinned := ", ".join(map(str, rivals)):
                    raise self.drift(f"the {each.kind} input is {each}; it has {pinned}")
                if not self.relocking:
                    raise self.lack(f"the {each.kind} input {each}")
            self.used.add(each)

    def record_built_in(self, inputs: Iterable[Input], detail: str = "") -> None:
        """Note files that ship with buildkit, and only warn if they differ from their pins."""
        for each in sorted(inputs):
            if self.pinned is not None and each not in self.pinned:
                owner = f" of {each.group}" if each.kind in ("recipe", "patch") else ""
                self._accept_with_warning([each], f"{each.kind} input {each.name}{owner}{detail}")
            self.used.add(each)

    def carry_over(self, group: str) -> None:
        """Let requirements that ship with buildkit keep the pins of their earlier spelling."""
        if not self._in_group("python", group) and (pins := self._for_same_purpose(group)):
            self._accept_with_warning(pins, f"list of requirements '{group}'")

    def drift(self, difference: str) -> InputError:
        """Return the error for an input that differs from its pin."""
        return InputError(
            f"The lock file does not match: {difference}.",
            f"Undo the change, or accept it with: {self.relock}",
        )

    def lack(self, needed: str) -> InputError:
        """Return the error for an input that has no pin."""
        return InputError(
            f"The lock file does not match: the build needs {needed}, which is not in it.",
            f"Add it, keeping every pin, with: {self.upgrade}",
        )

    def _accept_with_warning(self, inputs: Iterable[Input], what: str) -> None:
        self.pinned = frozenset([*(self.pinned or ()), *inputs])
        if not self.relocking:
            self.warn(
                f"buildkit's own {what} has changed since the lock file was written, so the "
                f"result may differ. Pin it with: {self.upgrade}"
            )

    def _in_group(self, kind: Kind, group: str) -> list[Input]:
        return sorted(pin for pin in self.pinned or () if (pin.kind, pin.group) == (kind, group))

    def _for_same_purpose(self, group: str) -> list[Input]:
        """Return the pins of every list for the same purpose (the test, say) as `group`'s."""
        purpose = group.partition(": ")[0]
        alike = {
            pin.name: replace(pin, group=group)
            for pin in sorted(self.pinned or ())
            if pin.kind == "python" and pin.group.startswith(f"{purpose}: ")
        }
        return sorted(alike.values())


def _is_replaced_download(pin: Input, found: Input) -> bool:
    """Return whether a server gives other bytes for the pinned release, as no edit explains."""
    is_own_wheel = pin.kind == "python" and ": " not in pin.group  # which no requirement names
    is_download = pin.kind in ("conda", "maven", "crate", "python") and not is_own_wheel
    return is_download and pin.version == found.version
