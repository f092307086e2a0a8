"""Work out which libraries a wheel gets from the projects that it requires.

If a required wheel is among the audit's inputs, its contents tell. Otherwise its name has to.
"""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from buildkit.audit.target import Target
from buildkit.binary.artifact import Artifact
from buildkit.binary.loader import Link
from buildkit.binary.wheel import SITE_PACKAGES, Wheel, normalised
from buildkit.cuda.releases import TOOLKIT_LIBRARIES, cuda_library

# For projects whose libraries are not named after them: the names between "lib" and ".so".
_LIBRARIES_OF = {
    "cuda-toolkit": f"{TOOLKIT_LIBRARIES} npp* nvjpeg nvvm",
    "intel-cmplr-lib-rt": "imf intlc irc irng svml",
    "intel-openmp": "iomp5",
    "pyarrow": "arrow* parquet",
    "tensorflow*": "tensorflow*",
    "torch": f"torch* c10* caffe2* shm {TOOLKIT_LIBRARIES} cudnn* nccl",
}
# These wrap the C library of the same name, but do not install it for others.
_BINDINGS = frozenset({"blosc", "lmdb", "lz4", "snappy", "uv", "xxhash", "zmq", "zstd"})
_CUDA_SUFFIX = re.compile(r"-cu\d+$")


def declared_by(link: Link, projects: Collection[str]) -> str | None:
    """Return the one of `projects` that installs a needed library, if any does."""
    # torch has an OpenMP runtime, but only its own extensions can count on finding it loaded.
    if "torch" in projects and link.name == "libgomp.so.1":
        extends_torch = any(name.startswith("libtorch") for name in link.requester.elf.needed)
        return "torch" if extends_torch else None
    installing = (p for p in projects if _installs(p, link.name) or _is_searched(p, link))
    return min(installing, default=None)


def _installs(project: str, library: str) -> bool:
    """Whether a project's name suggests that it installs a library."""
    if project.startswith("nvidia-") and (cuda := cuda_library(library)):
        return cuda.is_installed_by(project)
    stem = library.removeprefix("lib").partition(".so")[0]
    for pattern, libraries in _LIBRARIES_OF.items():
        if fnmatchcase(project, pattern) and any(fnmatchcase(stem, p) for p in libraries.split()):
            return True
    bare = _CUDA_SUFFIX.sub("", project)
    if bare.startswith("nvidia-"):  # nvidia-nvshmem has libnvshmem_host
        return stem.lower().startswith(bare.rpartition("-")[2])
    if project in _BINDINGS:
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
        pending = [artifact]
        while pending and (wheel := pending.pop().wheel):
            for project, other in offered:
                is_wanted = project in wheel.requires and project not in found
                if is_wanted and _satisfies(other, wheel, target):
                    found[project] = other
                    pending.append(other)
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
