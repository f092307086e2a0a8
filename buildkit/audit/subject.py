"""What a rule is given: an artifact as the target's loader would see it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from buildkit.audit.dependencies import declared_by
from buildkit.audit.java.class_path import ClassPath
from buildkit.audit.targets import Target
from buildkit.binary import Artifact, Binary
from buildkit.binary.loader import Link, Load, load_all
from buildkit.core.data import data_folder


@dataclass(frozen=True)
class Subject:
    artifact: Artifact
    target: Target
    binaries: Sequence[Binary]
    """The part of the artifact that is meant for the target."""
    provided: frozenset[str] = frozenset()
    others: Sequence[Artifact] = ()
    """Everything that is audited along with it."""
    known_loads: Sequence[Load] | None = field(default=None, repr=False)
    """Spares the search when only the target's version differs from an earlier subject's."""
    class_path: ClassPath = field(default_factory=ClassPath, repr=False)

    @cached_property
    def native(self) -> list[Binary]:
        """The binaries for the target's processor and libc. Nothing more is said of the rest."""
        return [binary for binary in self.binaries if fits(binary, self.target)]

    @cached_property
    def loads(self) -> Sequence[Load]:
        if self.known_loads is not None:
            return self.known_loads
        return load_all(self.artifact, self.native, musl=self.target.libc == "musl")

    @cached_property
    def links(self) -> list[Link]:
        """Each outcome of each DT_NEEDED entry, once."""
        distinct = {(k.requester, k.name, k.provider): k for each in self.loads for k in each.links}
        return list(distinct.values())

    @cached_property
    def opened(self) -> set[Binary]:
        """The libraries that arrive through dlopen, and not only when a program starts."""
        loads = (each for each in self.loads if each.root.elf.kind == "library")
        return {member for each in loads for member in each.members}

    def comes_from_elsewhere(self, link: Link) -> bool:
        """Whether the user, a declared dependency, the JVM or JavaCPP supplies the library."""
        if self.artifact.kind == "jar" and self.class_path.preloads(link):
            return True
        wheel = self.artifact.wheel
        declared = wheel.requires | wheel.extras if wheel else ()
        return link.name in self.provided or declared_by(link, declared) is not None

    def command(self, name: str, *options: str) -> str:
        """A buildkit command on this artifact, to paste."""
        profile = ["--profile", self.target.profile] if self.target.profile else []
        return shlex.join(["buildkit", name, str(self.artifact.path), *profile, *options])

    def repair_or(self, otherwise: str) -> str:
        return self.command("repair") if self.artifact.wheel else otherwise

    @property
    def rebuild(self) -> str:
        target = self.target
        if not target.profile and not target.version:
            return f"rebuild for {target.name}"
        suffix = "" if target.arch == "x86_64" else f"-{target.arch}"
        if target.profile or _is_built_in(target.name + suffix):
            return f"rebuild with --profile {shlex.quote(target.profile or target.name + suffix)}"
        return f"rebuild with a --profile for {target.tag}"


def fits(binary: Binary, target: Target) -> bool:
    return binary.elf.machine == target.arch and binary.elf.libc in (None, target.libc)


def _is_built_in(profile: str) -> bool:
    return (data_folder("profiles") / f"{profile}.toml").is_file()
