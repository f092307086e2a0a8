"""Would two different libraries of one name meet in a process? This looks across all the inputs."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from buildkit.audit.report import Finding, finding, listing
from buildkit.audit.subject import Subject
from buildkit.binary import Artifact, Binary
from buildkit.binary.demangling import demangle
from buildkit.binary.wheel import normalised

_NAMED_BY_CONTENT = re.compile(r"-[0-9a-f]{8,}(?=[-.])")


@dataclass
class _Copy:
    artifact: Artifact
    library: Binary
    used: set[str] = field(default_factory=set)
    """The symbols that are taken from it."""

    @property
    def digest(self) -> object:
        wheel = self.artifact.wheel
        return wheel.contents[self.library.path] if wheel else self.library.elf.segments

    def may_meet(self, other: "_Copy") -> bool:
        """An environment has one wheel of a project. Any other input is one by itself."""
        mine, theirs = self.artifact.wheel, other.artifact.wheel
        if mine and theirs:
            return normalised(mine.name.project) != normalised(theirs.name.project)
        return self.artifact is other.artifact and self.library is not other.library

    def differs_from(self, other: "_Copy") -> bool:
        if self.library.elf.exports != other.library.elf.exports:
            return True
        # Each repair edits its copy's rpath, but the hash in the name is that of the original.
        return not _NAMED_BY_CONTENT.search(self.library.name) and self.digest != other.digest


def soname_clashes(subjects: Sequence[Subject]) -> dict[Path, list[Finding]]:
    """The findings for each artifact. The loader takes the first copy for every later need."""
    by_name: dict[tuple[str, str, str], dict[Binary, _Copy]] = defaultdict(dict)
    if len(subjects) == 1 and subjects[0].artifact.wheel:
        return {}
    for subject in subjects:
        for name, library, users in _in_python(subject):
            copies = by_name[subject.target.arch, subject.target.libc, name]
            copy = copies.setdefault(library, _Copy(subject.artifact, library))
            copy.used |= users & library.elf.exports
    findings = defaultdict(list)
    for (_, _, name), copies in by_name.items():
        for copy in copies.values():
            rivals = [c for c in copies.values() if copy.may_meet(c) and copy.differs_from(c)]
            if rivals:
                findings[copy.artifact.path].append(_clash(name, copy, rivals))
    return findings


def _in_python(subject: Subject) -> Iterator[tuple[str, Binary, frozenset[str]]]:
    """Each bundled library that Python's process takes by name, and the imports of its user."""
    own = set(subject.native)
    for load in subject.loads:
        elf = load.root.elf
        if elf.is_extension_module or (subject.artifact.wheel and elf.kind == "library"):
            for link in load.links:
                if link.provider and link.provider in own and "/" not in link.name:
                    yield link.name, link.provider, link.requester.elf.required_imports


def _clash(name: str, copy: _Copy, rivals: Sequence[_Copy]) -> Finding:
    places = (r.artifact.path.name if r.artifact.wheel else r.library.folder for r in rivals)
    message = f"differs from the {name} in {listing(places, 3)}; the first to load serves all"
    if lost := {each for rival in rivals for each in copy.used - rival.library.elf.exports}:
        message += f", and the other lacks {demangle(listing(lost, 3))}"
    return finding("soname-clash", copy.library.path, message)
