"""Describe what is asked of the resolver: the requirements, the Python and the platform."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path

from packaging.markers import Marker, UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import Requirement
from packaging.tags import Tag, compatible_tags, cpython_tags
from packaging.utils import canonicalize_name

from buildkit.binary.wheel import Wheel
from buildkit.core import process
from buildkit.core.errors import InputError
from buildkit.core.redaction import redact
from buildkit.core.versions import (
    abi_tag,
    allowed_releases,
    late_release,
    python_number,
    version_key,
)

Need = tuple[str, Requirement]
"""The name of a project, or "" for the user, and one of its requirements."""

_PATCH_MARKERS = ("python_full_version", "implementation_version")
_EXTRA_TEST = re.compile(r"""extra *([=!]=) *["']([^"']*)["']""")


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
    releases: tuple[str, ...] = ()
    """The patch releases that the target may have. With none, it is a late one."""
    overrides: tuple[Requirement, ...] = ()
    """As in uv, these replace every requirement on their projects."""
    excluded: frozenset[str] = frozenset()
    """Projects that are left out, whoever requires them. Their names are normalised."""
    run: Callable[..., process.Completed] = field(default=process.run, compare=False, repr=False)
    """Runs the backend of a release that has no wheel. It takes a command, `env` and `cwd`."""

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
            **dict.fromkeys(_PATCH_MARKERS, self._releases[-1]),
            "implementation_name": "cpython",
            "platform_python_implementation": "CPython",
            **({"platform_machine": self.arch} if self.platforms else {}),
        }

    def applies(self, requirement: Requirement, extra: str = "") -> bool:
        """Tell whether the requirement's marker holds on any patch release of the target."""
        marker = requirement.marker
        return not marker or self._evaluate(marker, requirement, {"extra": extra})

    def holds(
        self,
        marker: Marker | str | None,
        extras: Collection[str] = (),
        groups: Collection[str] = (),
    ) -> bool:
        """Tell the same of a project's or a lock's marker, with several extras in use at once."""

        def as_membership(test: re.Match[str]) -> str:
            return f"'{test[2]}' {'in' if test[1] == '==' else 'not in'} extras"

        if not marker:
            return True
        chosen = {"extras": frozenset(extras), "dependency_groups": frozenset(groups)}
        return self._evaluate(Marker(_EXTRA_TEST.sub(as_membership, str(marker))), marker, chosen)

    def _evaluate(
        self, marker: Marker, stated_as: object, chosen: Mapping[str, str | frozenset[str]]
    ) -> bool:
        tests_patch = any(each in str(marker) for each in _PATCH_MARKERS)
        releases = self._releases if tests_patch else self._releases[:1]
        patches = (dict.fromkeys(_PATCH_MARKERS, each) for each in releases)
        try:
            return any(marker.evaluate({**self.markers, **each, **chosen}) for each in patches)
        except (UndefinedComparison, UndefinedEnvironmentName):
            cause = f"This marker compares what cannot be compared: {stated_as}"
            raise InputError(cause, "Correct it, or rule out the release that has it.") from None

    def allows_python(self, requires_python: str | None) -> bool:
        """Tell whether a Requires-Python accepts every patch release of the target."""
        return allowed_releases(requires_python, self._releases) == self._releases

    def in_effect(self, stated: Iterable[Requirement], extra: str = "") -> Iterator[Requirement]:
        """Yield the requirements that hold on the target, after overrides and exclusions."""
        for each in stated:
            if (name := canonicalize_name(each.name)) in self.excluded:
                continue
            if overrides := [it for it in self.overrides if canonicalize_name(it.name) == name]:
                # As in uv, only an extra is left of the marker that is overridden.
                extras = [it for test, it in _EXTRA_TEST.findall(str(each.marker)) if test == "=="]
                if not extras or canonicalize_name(extra) in extras:
                    yield from filter(self.applies, overrides)
            elif self.applies(each, extra):
                yield each

    def beyond_given(self, requirements: Sequence[Requirement]) -> tuple[str, ...]:
        """Return what they and the given wheels need from an index, as lock files spell it."""
        given = {each.project: each for each in self.given}
        roots = [*self.in_effect(requirements), *map(Requirement, given)]
        remote = set()
        for _, wanted in follow(
            roots, lambda it, x: self.in_effect(given[it].dependencies if it in given else (), x)
        ):
            bare = copy(wanted)
            bare.marker, bare.name = None, canonicalize_name(bare.name)
            if not (wheel := given.get(bare.name)):
                remote.add(str(bare))
            elif not bare.specifier.contains(wheel.version, prereleases=True):
                raise InputError(
                    f"{wheel.path.name} does not satisfy the requirement {bare}.",
                    "Give a wheel of that version, or leave it out.",
                )
        return tuple(sorted(remote))

    @property
    def _releases(self) -> tuple[str, ...]:
        return self.releases or (late_release(self.python),)

    def __str__(self) -> str:
        where = f" on {self.platforms[0]}" if self.platforms else ""
        return f"{', '.join(self.requirements)} for Python {self.python}{where}"


def follow(
    roots: Iterable[Requirement], requirements_of: Callable[[str, str], Iterable[Requirement]]
) -> list[Need]:
    """Return every requirement that `roots` lead to. The function takes a name and an extra."""
    needs, seen = [("", each) for each in roots], set()
    for _, wanted in needs:  # which grow meanwhile
        name = canonicalize_name(wanted.name)
        for extra in ("", *sorted(wanted.extras)):
            if (name, extra) not in seen:
                seen.add((name, extra))
                needs += ((name, each) for each in requirements_of(name, extra))
    return needs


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
