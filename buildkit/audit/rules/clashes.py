"""Find clashes between the inputs: sonames, OpenMP runtimes, and files that wheels install."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

from buildkit.audit.findings import Finding, Severity, finding, listing
from buildkit.audit.subject import Subject, share_an_environment
from buildkit.binary.artifact import Artifact, Binary
from buildkit.binary.symbols import demangle
from buildkit.binary.wheel import (
    SITE_PACKAGES,
    Wheel,
    installed_location,
    is_inert,
    is_stray,
    statements,
)

_NAMED_BY_CONTENT = re.compile(r"-[0-9a-f]{8,}(?=[-.])")

_RUNTIME = re.compile(r"lib(gomp|omp|iomp5)(-[0-9a-f]+)*\.so[\d.]*")
_FATAL_PAIR = {"omp", "iomp5"}


@dataclass
class _LibraryCopy:
    """One artifact's copy of a bundled library."""

    artifact: Artifact
    library: Binary
    used: set[str] = field(default_factory=set)
    """The symbols that are taken from it."""

    @property
    def digest(self) -> object:
        wheel = self.artifact.wheel
        return wheel.contents[self.library.path] if wheel else self.library.elf.segments

    def may_meet(self, other: "_LibraryCopy") -> bool:
        """Whether both copies could be loaded into one process.

        An environment has one wheel of each project. Any other input is an environment by itself.
        """
        mine, theirs = self.artifact.wheel, other.artifact.wheel
        if mine and theirs:
            return mine.project != theirs.project
        return self.artifact is other.artifact and self.library is not other.library

    def differs_from(self, other: "_LibraryCopy") -> bool:
        if self.library.elf.exports != other.library.elf.exports:
            return True
        # Each repair edits its copy's rpath, but the hash in the name is that of the original.
        return not _NAMED_BY_CONTENT.search(self.library.name) and self.digest != other.digest


def soname_clashes(subjects: Sequence[Subject]) -> dict[Path, list[Finding]]:
    """Report different libraries of one soname, by artifact.

    The loader uses the first copy for every later need.
    """
    by_name: dict[tuple[str, str, str], dict[Binary, _LibraryCopy]] = defaultdict(dict)
    if len(subjects) == 1 and subjects[0].artifact.wheel:
        return {}
    for subject in subjects:
        for name, library, users in _loaded_into_python(subject):
            copies = by_name[subject.target.arch, subject.target.libc, name]
            copy = copies.setdefault(library, _LibraryCopy(subject.artifact, library))
            copy.used |= users & library.elf.exports
    findings = defaultdict(list)
    for (_, _, name), copies in by_name.items():
        for copy in copies.values():
            conflicting = [c for c in copies.values() if copy.may_meet(c) and copy.differs_from(c)]
            if conflicting:
                findings[copy.artifact.path].append(_clash(name, copy, conflicting))
    return findings


def _loaded_into_python(subject: Subject) -> Iterator[tuple[str, Binary, frozenset[str]]]:
    """Yield each bundled library that Python loads by name, with its user's imports."""
    own = set(subject.native)
    for load in subject.loads:
        elf = load.root.elf
        if elf.is_extension_module or (subject.artifact.wheel and elf.kind == "library"):
            for link in load.links:
                if link.provider and link.provider in own and "/" not in link.name:
                    yield link.name, link.provider, link.requester.elf.required_imports


def _clash(name: str, copy: _LibraryCopy, conflicting: Sequence[_LibraryCopy]) -> Finding:
    places = (r.artifact.path.name if r.artifact.wheel else r.library.folder for r in conflicting)
    message = f"differs from the {name} in {listing(places, 3)}; the first to load is used by all"
    if lost := {each for other in conflicting for each in copy.used - other.library.elf.exports}:
        message += f", and the other lacks {demangle(listing(lost, 3))}"
    return finding("soname-clash", copy.library.path, message)


def openmp_runtimes(subjects: Sequence[Subject]) -> dict[Path, list[Finding]]:
    """Report each artifact that needs an OpenMP runtime while another is needed too."""
    users: dict[tuple[str, str], dict[tuple[Path, str], str]] = defaultdict(dict)
    for subject in subjects:
        platform = users[subject.target.arch, subject.target.libc]
        for link in subject.links:
            if _RUNTIME.fullmatch(link.name):
                platform.setdefault((subject.artifact.path, link.name), link.requester.path)
    findings = defaultdict(list)
    for platform in users.values():
        for (artifact, runtime), file in platform.items():
            others = [(path, name) for path, name in platform if name != runtime]
            if not others:
                continue
            named = listing(f"{name} ({path.name})" for path, name in others)
            message = f"uses the OpenMP runtime {runtime}, beside {named}"
            severity: Severity | None = None
            if any({_family(runtime), _family(name)} == _FATAL_PAIR for _, name in others):
                message += "; Intel's and LLVM's runtimes abort or hang in one process"
                severity = "error"
            else:
                message += "; each starts its own threads"
            findings[artifact].append(finding("openmp-runtimes", file, message, None, severity))
    return findings


def _family(runtime: str) -> str:
    return re.split(r"[-.]", runtime.removeprefix("lib"))[0]


class _InstalledFile(NamedTuple):
    path: Path
    wheel: Wheel
    member: str


def file_clashes(artifacts: Sequence[Artifact]) -> dict[Path, list[Finding]]:
    """Report files that two wheels install differently. pip keeps the last one installed."""
    wheels = {each.path: each.wheel for each in artifacts if each.wheel}
    owners: dict[str, list[_InstalledFile]] = defaultdict(list)
    for path, wheel in wheels.items() if len(wheels) > 1 else ():
        for member in wheel.contents:
            owners[installed_location(member)].append(_InstalledFile(path, wheel, member))
    clashes: dict[tuple[Path, Path, Severity], list[str]] = defaultdict(list)
    for location, copies in owners.items():
        for mine, theirs in permutations(copies, 2):
            projects = [each.wheel.project for each in (mine, theirs)]
            if (
                _differ(mine, theirs)
                and share_an_environment(mine.wheel, theirs.wheel)
                and not is_stray(location.removeprefix(f"{SITE_PACKAGES}/"), projects)
            ):
                severity: Severity = "warning" if _is_inert(mine) and _is_inert(theirs) else "error"
                clashes[mine.path, theirs.path, severity].append(mine.member)
    findings = defaultdict(list)
    for (path, other, severity), (first, *more) in clashes.items():
        message = f"is also in {other.name} with other contents, and pip keeps the last installed"
        if more:
            message += f"; the same holds for {listing(more, 3)}"
        findings[path].append(finding("file-clash", first, message, severity=severity))
    return findings


def _differ(one: _InstalledFile, other: _InstalledFile) -> bool:
    mine, theirs = (copy.wheel.contents[copy.member] for copy in (one, other))
    if mine == theirs:
        return False
    first, second = (copy.wheel.short_sources.get(copy.member) for copy in (one, other))
    if first is not None and second is not None:
        return statements(first) != statements(second)
    # Each file is hashed as its RECORD says, so two hashes may not be comparable.
    is_comparable = mine.digest.partition("=")[0] == theirs.digest.partition("=")[0]
    return is_comparable or mine.size != theirs.size


def _is_inert(copy: _InstalledFile) -> bool:
    return is_inert(copy.member, copy.wheel.short_sources.get(copy.member, b""))
