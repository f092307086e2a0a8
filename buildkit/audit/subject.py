"""The input of every rule: one artifact, as the loader of one target would see it.

That includes the libraries that a wheel gets from the projects that it requires. If a required
wheel is among the audit's inputs, its contents tell which those are. Otherwise its name has to.
"""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from buildkit.audit.class_path import ClassPath, is_from_backport
from buildkit.audit.findings import library_table
from buildkit.audit.system_libraries import (
    CXX_RUNTIME,
    CXX_RUNTIME_FOLDER,
    CXX_RUNTIME_PACKAGE,
    LIBSTDCXX,
)
from buildkit.audit.target import Target
from buildkit.binary.artifact import Artifact, Binary
from buildkit.binary.loader import Link, Load, load, load_all
from buildkit.binary.wheel import SITE_PACKAGES, Wheel, normalised
from buildkit.core.files import data_folder
from buildkit.core.versions import Numbers
from buildkit.cuda.releases import TOOLKIT_LIBRARIES, cuda_library
from buildkit.target.platforms import policies, tag_name

_EXTRA_MARKER = re.compile(r"""\bextra *== *['"]([^'"]+)""")
_NAME_AND_EXTRAS = re.compile(r"([\w.-]+) *(?:\[(.*?)\])?")
_CUDA_SUFFIX = re.compile(r"-cu\d+$")


@dataclass(frozen=True)
class Subject:
    """An artifact and a target, with the libraries that the loader would find there."""

    artifact: Artifact
    target: Target
    binaries: Sequence[Binary]
    """The part of the artifact that is meant for the target."""
    provided: frozenset[str] = frozenset()
    others: Sequence[Artifact] = ()
    """Everything that is audited along with it."""
    known_loads: Sequence[Load] | None = field(default=None, repr=False)
    """The value of `loads`, if the caller already knows it."""
    class_path: ClassPath = field(default_factory=ClassPath, repr=False)

    @cached_property
    def native(self) -> list[Binary]:
        """The binaries for the target's processor and libc. Most rules check only these."""
        return [binary for binary in self.binaries if self.target.fits(binary)]

    @cached_property
    def siblings(self) -> "Siblings":
        return Siblings.of(self.artifact, self.others, self.target)

    def at(self, location: str) -> Binary | None:
        """Return the binary at a location, once the artifact and its siblings are installed."""
        installed = (self.artifact, *self.siblings.wheels.values())
        return next(filter(None, (each.at(location) for each in installed)), None)

    def owns(self, binary: Binary) -> bool:
        """Whether a binary is this artifact's. A sibling's is audited with that wheel."""
        return binary not in self._of_siblings

    @cached_property
    def _of_siblings(self) -> set[Binary]:
        return {binary for each in self.siblings.wheels.values() for binary in each.binaries}

    @cached_property
    def loads(self) -> Sequence[Load]:
        """For each entry point, the libraries that the loader would bring in."""
        if self.known_loads is not None:
            return self.known_loads
        at = self.at if self.siblings.wheels else self.artifact.at
        loads = load_all(self.native, at, musl=self.target.libc == "musl")
        # A backport's libraries need no rpath: LD_LIBRARY_PATH offers a jar's, and Python has
        # loaded the C++ runtime that is installed in a folder.
        offered = {
            each.name: load(each, at, musl=False)
            for each in self.native
            if is_from_backport(each) or each.folder.endswith(f"/{CXX_RUNTIME_PACKAGE}")
        }
        return [
            _with_offered(each, offered) if offered and each.root.elf.kind == "library" else each
            for each in loads
        ]

    @cached_property
    def links(self) -> list[Link]:
        """Each outcome of each DT_NEEDED entry, once."""
        distinct = {(k.requester, k.name, k.provider): k for each in self.loads for k in each.links}
        return [link for link in distinct.values() if self.owns(link.requester)]

    @cached_property
    def opened(self) -> set[Binary]:
        """The libraries that arrive through dlopen, and not only when a program starts."""
        loads = (each for each in self.loads if each.root.elf.kind == "library")
        return {member for each in loads for member in each.members}

    @cached_property
    def on_cxx_runtime(self) -> set[Binary]:
        """The binaries whose libstdc++ is that of a backport, if its wheel is not among the inputs.

        The first binary of a load to ask for libstdc++ decides which copy they all get.
        """
        wheel = self.artifact.wheel
        if not wheel or CXX_RUNTIME not in wheel.requires - self.siblings.wheels.keys():
            return set()
        users = set(self.native)
        for each in self.loads:
            first = next((link for link in each.links if link.name == LIBSTDCXX), None)
            if first and CXX_RUNTIME_FOLDER not in first.searched:
                users.difference_update(each.members)
        return users

    def comes_from_elsewhere(self, link: Link) -> bool:
        """Whether the user, a dependency, an allowed library, the JVM or JavaCPP supplies it."""
        if self.artifact.kind == "jar" and self.class_path.preloads(link):
            return True
        if link.name in self.provided or self._comes_with_an_allowed_library(link):
            return True
        if link.name == LIBSTDCXX and link.requester in self.on_cxx_runtime:
            return True
        if not (wheel := self.artifact.wheel):
            return False
        projects = wheel.requires | wheel.extras
        declared = (p for p in projects if not self.siblings.rule_out(p, link.name))
        return declared_by(link, set(declared)) is not None

    def _comes_with_an_allowed_library(self, link: Link) -> bool:
        """Whether the binary also needs an allowed library that always brings this one."""
        bringers = self.target.libraries_bringing(link.name)
        loads = (each for each in self.loads if bringers and link.requester in each.members)
        return any(k.name in bringers and not k.provider for each in loads for k in each.links)

    def command(self, name: str) -> str:
        """Return a buildkit command for this artifact, quoted for the shell."""
        profile = ["--profile", self.target.profile] if self.target.profile else []
        return shlex.join(["buildkit", name, _as_argument(self.artifact.path), *profile])

    def repair_or(self, otherwise: str, *, with_toolchain: bool = False) -> str:
        """Return the command that repairs a wheel, or `otherwise` for other artifacts.

        `with_toolchain` adds a profile, since repair takes compiler runtimes from its toolchain.
        """
        if not self.artifact.wheel:
            return otherwise
        profile = self.target.profile or (self._nearest_profile if with_toolchain else None)
        return repair_command(self.artifact.path, profile, self.provided)

    @property
    def _nearest_profile(self) -> str | None:
        """The oldest built-in profile whose libc is no older than the tag's."""
        target = self.target
        versions = (policy.libc_version for policy in policies(target.libc, target.arch))
        names = (self._profile_for(v) for v in versions if target.version and v >= target.version)
        return next(filter(_is_built_in, names), None)

    def _profile_for(self, version: Numbers) -> str:
        suffix = "" if self.target.arch == "x86_64" else f"-{self.target.arch}"
        return tag_name(self.target.libc, version) + suffix

    @property
    def backport(self) -> str | None:
        """The command that backports a wheel or a jar to this target, if a profile names that."""
        profile = self.target.profile or self._profile_for(self.target.version)
        if self.artifact.kind in ("wheel", "jar") and (
            self.target.profile or _is_built_in(profile)
        ):
            return repair_command(self.artifact.path, profile, self.provided)
        return None

    @property
    def rebuild(self) -> str:
        """The fix that says how to rebuild for this target."""
        target = self.target
        if not target.profile and not target.version:
            return f"rebuild for {target.name}"
        if target.profile or _is_built_in(self._profile_for(target.version)):
            profile = target.profile or self._profile_for(target.version)
            return f"rebuild with --profile {shlex.quote(profile)}"
        return f"rebuild with a --profile for {target.tag}"


def _with_offered(original: Load, offered: Mapping[str, Load]) -> Load:
    """Return a load whose open needs are met by the `offered` libraries of those names."""
    members, links = list(original.members), []
    for link in original.links:
        if not link.provider and (library := offered.get(link.name)):
            members += library.members
            links += [replace(link, provider=library.root), *library.links]
        else:
            links.append(link)
    return Load(original.root, tuple(dict.fromkeys(members)), tuple(dict.fromkeys(links)))


def repair_command(wheel: Path, profile: str | None, provided: Iterable[str] = ()) -> str:
    """Return the command that repairs a wheel, quoted for the shell.

    Repair writes into dist/ and refuses to replace its input, so a wheel there gets `-o`.
    """
    options = ["--profile", profile] if profile else []
    options += [word for name in sorted(provided) for word in ("--provided", name)]
    if wheel.resolve().parent == Path("dist").resolve():
        options += ["-o", "repaired"]
    return shlex.join(["buildkit", "repair", _as_argument(wheel), *options])


def _as_argument(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)


def _is_built_in(profile: str) -> bool:
    return (data_folder("profiles") / f"{profile}.toml").is_file()


def declared_by(link: Link, projects: Collection[str]) -> str | None:
    """Return the one of `projects` that installs a needed library, if any does."""
    # torch has an OpenMP runtime, but only its own extensions can count on finding it loaded.
    if "torch" in projects and link.name == "libgomp.so.1":
        extends_torch = any(name.startswith("libtorch") for name in link.requester.elf.needed)
        return "torch" if extends_torch else None
    unknown = (p for p in projects if p != CXX_RUNTIME)  # that one has libstdc++ alone
    installing = (p for p in unknown if _installs(p, link.name) or _is_searched(p, link))
    return min(installing, default=None)


def _installs(project: str, library: str) -> bool:
    """Whether a project's name suggests that it installs a library."""
    if project.startswith("nvidia-") and (cuda := cuda_library(library)):
        return cuda.is_installed_by(project)
    stem = library.removeprefix("lib").partition(".so")[0]
    for pattern, libraries in library_table("libraries_of").items():
        stems = libraries.format(toolkit=TOOLKIT_LIBRARIES).split()
        if fnmatchcase(project, pattern) and any(fnmatchcase(stem, each) for each in stems):
            return True
    bare = _CUDA_SUFFIX.sub("", project)
    if bare.startswith("nvidia-"):  # nvidia-nvshmem has libnvshmem_host
        return stem.lower().startswith(bare.rpartition("-")[2])
    if project in library_table("bindings"):
        return False
    return f"{normalised(stem)}-".startswith(f"{bare.removeprefix('lib')}-")


def _is_searched(project: str, link: Link) -> bool:
    """Whether the rpath leads into the project's own folder, such as `$ORIGIN/../torch/lib`."""
    if project.startswith("nvidia-"):
        return False  # they all share one folder, so only their names tell them apart
    inside = (f.removeprefix(f"{SITE_PACKAGES}/") for f in link.searched)
    tops = {normalised(folder.partition("/")[0].removesuffix(".libs")) for folder in inside}
    return _CUDA_SUFFIX.sub("", project) in tops


@dataclass(frozen=True)
class Siblings:
    """The other inputs that are installed with a wheel, because it requires them."""

    wheels: dict[str, Artifact] = field(default_factory=dict)
    """By project, with those that they require in turn."""

    @classmethod
    def of(cls, artifact: Artifact, inputs: Sequence[Artifact], target: Target) -> "Siblings":
        offered = [(e.wheel.project, e) for e in inputs if e.wheel and e is not artifact]
        found: dict[str, Artifact] = {}
        installed = [(artifact.wheel, "")] if artifact.wheel else []
        for wheel, extra in installed:  # which grow meanwhile
            wanted = _requirements_of(wheel, extra)
            for project, other in offered:
                is_wanted = project in wanted and found.get(project, other) is other
                if is_wanted and other.wheel and _satisfies(other, wheel, target):
                    found[project] = other
                    parts = [(other.wheel, each) for each in ("", *wanted[project])]
                    installed += [each for each in parts if each not in installed]
        return cls(found)

    def rule_out(self, project: str, library: str) -> bool:
        """Whether a project and all that it requires are here, and none has the library."""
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


def _requirements_of(wheel: Wheel, extra: str) -> dict[str, list[str]]:
    """Return the projects that a wheel or its extra requires, each with the extras asked of it."""
    wanted: dict[str, list[str]] = {}
    for line in wheel.metadata.requirements:
        is_for = set(map(normalised, _EXTRA_MARKER.findall(line))) or {""}
        if extra in is_for and (named := _NAME_AND_EXTRAS.match(line)):
            extras = map(normalised, (named[2] or "").replace(",", " ").split())
            wanted.setdefault(normalised(named[1]), []).extend(extras)
    wanted.pop(wheel.project, None)
    return wanted


def share_an_environment(one: Wheel, other: Wheel) -> bool:
    """Whether the wheels are of different projects, and tagged for one Python and platform."""
    if one.project == other.project or not _share_an_abi(one, other):
        return False
    mine, theirs = _systems(one), _systems(other)
    return "any" in mine | theirs or not mine.isdisjoint(theirs)


def _share_an_abi(one: Wheel, other: Wheel) -> bool:
    return len({one.name.abi, other.name.abi} - {"none", "abi3"}) <= 1


def _systems(wheel: Wheel) -> set[str]:
    """Return its platform tags without their versions. A plain Linux tag suits either libc."""
    tags = {re.sub(r"(?<=linux)(\d+|_\d+_\d+)", "", tag) for tag in wheel.name.platforms}
    return tags | {libc + t for t in tags if t.startswith("linux") for libc in ("many", "musl")}


def _satisfies(other: Artifact, requirer: Wheel, target: Target) -> bool:
    """Whether a wheel is the platform, Python and release that `requirer` asks for.

    A folder may hold several wheels of one project.
    """
    if not other.wheel or (other.binaries and not any(map(target.fits, other.binaries))):
        return False
    if not _share_an_abi(other.wheel, requirer):
        return False
    with suppress(ValueError):  # a malformed version or requirement rules nothing out
        version = other.wheel.version
        return any(
            each.specifier.contains(version, prereleases=True)
            for each in requirer.dependencies
            if normalised(each.name) == other.wheel.project
        )
    return True
