"""Choose the targets that an artifact is audited against, and the binaries meant for each.

Test data, and other platforms' copies of a library, are left out.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from buildkit.audit.class_path import binaries_for, is_for_linux
from buildkit.audit.target import Target, standard_target
from buildkit.binary.artifact import Artifact, Binary
from buildkit.core.versions import Numbers
from buildkit.target.platforms import TAG_FAMILIES, LibcKind, parse_tag

_SAMPLE = re.compile(
    r"(^|/)(test(s|ing)?/(.+/)?(data|resources|samples)|test[-_]?(data|files)|fixtures|firmwares?)/",
    re.IGNORECASE,
)
_PLATFORM_WORD = re.compile(
    r"(?<![a-z\d])(x86[-_]64|amd64|x64|x86|i[3-6]86|aarch_?64|arm(64|v\d\w?|hf|el)?|ppc(64(le)?)?"
    r"|s390x|riscv64|loongarch64|universal2?|32|64|linux(32|64)?|gnu|glibc|musl|alpine|android"
    r"|darwin|mac(osx?)?|osx|win(dows|32|64)?)(?![a-z\d])"
)

Part = tuple[Target, Sequence[Binary]]
"""A target, and the binaries of an artifact that are meant for it."""


def select(
    artifact: Artifact, profile: Target | None, others: Sequence[Artifact] = ()
) -> list[Part]:
    """Return each target for an artifact, with its binaries.

    The target is the profile, or else comes from a wheel's tags, or else from the binaries.
    """
    binaries = without_unused(artifact.binaries)
    if profile and artifact.kind == "jar":
        chosen = without_unused(binaries_for(artifact, profile, others))
        foreign = _only_for_other_platforms(artifact, profile, others)
        return [(profile, list(dict.fromkeys(chosen + foreign)))]
    if profile:
        return [(profile, without_unused(binaries, profile))]
    if artifact.wheel and (claimed := _targets_of_tags(artifact.wheel.name.platforms, binaries)):
        return [(target, without_unused(binaries, target)) for target in claimed]
    parts = by_platform(binaries)
    if artifact.kind == "jar" and parts:
        # Python's modules are used together, so some one platform must have them all.
        target, part = min(parts, key=lambda each: len(_modules_lacking(artifact, each[0])))
        lacking = _modules_lacking(artifact, target)
        return [(t, [*part, *lacking] if t is target else each) for t, each in parts]
    return parts


def without_unused(binaries: Sequence[Binary], target: Target | None = None) -> list[Binary]:
    """Leave out test data, and other platforms' copies of a binary that the target has."""
    needed = {name for binary in binaries for name in binary.elf.needed}
    kept = [
        binary
        for binary in binaries
        if not is_sample(binary.path) or binary.elf.is_extension_module or binary.name in needed
    ]
    if target is None or all(map(target.fits, kept)):
        return kept
    available = {_without_platform(binary.path) for binary in kept if target.fits(binary)}
    return [
        each for each in kept if target.fits(each) or _without_platform(each.path) not in available
    ]


def _modules_lacking(archive: Artifact, target: Target) -> list[Binary]:
    """Return the extension modules that an archive has only for other platforms."""
    modules = [each for each in archive.binaries if each.elf.is_extension_module]
    available = {_without_platform(module_path(each.path)) for each in modules if target.fits(each)}
    return [
        each
        for each in modules
        if _without_platform(module_path(each.path)) not in available
        # Python passes over a module that is named for another platform, and takes its source.
        and not (
            "-linux-" in each.name and f"{module_path(each.path)}.py" in archive.python_sources
        )
    ]


def module_path(path: str) -> str:
    """Return a file's path without its suffixes: `a/core` for a/core.abi3.so."""
    folder, name = posixpath.split(path)
    return posixpath.join(folder, name.partition(".")[0])


def is_sample(path: str) -> bool:
    """Whether a file lies among test data, or among firmware for other devices."""
    return bool(_SAMPLE.search(path))


def library_stems(paths: Iterable[str]) -> set[str]:
    """Return the names that a library has on every system: `z` for libz-arm64.1.dylib."""
    stems = (posixpath.basename(path).partition(".")[0] for path in paths)
    return {_without_platform(stem).removeprefix("lib").rstrip("0123456789") for stem in stems}


def _without_platform(path: str) -> str:
    """Return a path without words such as x86_64 or musl, and without separators."""
    return re.sub(r"[-_/.]+", "", _PLATFORM_WORD.sub("", path.lower()))


def _only_for_other_platforms(
    archive: Artifact, target: Target, others: Sequence[Artifact]
) -> list[Binary]:
    """Return what a zip or a jar has only for other processors, or for another libc."""
    # Where a jar has some Python too, that does not load the libraries.
    is_python = archive.path.suffix.lower() == ".zip" and bool(archive.python_sources)

    def names(binaries: Iterable[Binary]) -> set[str]:
        """A copy may lie anywhere on a class path, but a Python package seeks it by its path."""
        if is_python:
            return {_without_platform(module_path(each.path)) for each in binaries}
        return library_stems(each.path for each in binaries)

    available = names(b for each in (archive, *others) for b in each.binaries if target.fits(b))
    # The binaries of one folder go together: a copy of one excuses the helpers beside it.
    folders: dict[str, list[Binary]] = defaultdict(list)
    for each in without_unused(archive.binaries):
        if is_for_linux(each) and not (target.fits(each) or each.elf.is_extension_module):
            folders[each.folder].append(each)
    libraries = [
        b for group in folders.values() if available.isdisjoint(names(group)) for b in group
    ]
    # Of a library's many copies, one for the right processor shows best what is wrong.
    near = {each.name for each in libraries if each.elf.machine == target.arch}
    nearest = [b for b in libraries if b.elf.machine == target.arch or b.name not in near]
    return _modules_lacking(archive, target) + nearest


def by_platform(binaries: Sequence[Binary]) -> list[Part]:
    """Group binaries by processor and libc, each group with the newest target of its kind."""
    parts: list[Part] = []
    for machine in sorted({binary.elf.machine for binary in binaries}):
        built = [b for b in binaries if b.elf.machine == machine and b.elf.libc != "other"]
        for libc in _libcs(built):
            target = standard_target(libc, machine)
            if part := [binary for binary in built if target.fits(binary)]:
                parts.append((target, part))
    return parts


def _targets_of_tags(tags: Sequence[str], binaries: Sequence[Binary]) -> list[Target]:
    """Return a target for each libc and processor in a wheel's platform tags.

    Only the oldest version counts, since what loads there loads on the later ones.
    """
    oldest: dict[tuple[LibcKind, str], Numbers] = {}
    plain = []
    for libc, arch, version in filter(None, map(parse_tag, tags)):
        if libc:
            oldest[libc, arch] = min(version, oldest.get((libc, arch), version))
        else:
            target = standard_target(_libcs(binaries)[0], arch)
            plain.append(replace(target, name=target.tag, is_fully_known=False))
    claimed = [standard_target(libc, arch, version) for (libc, arch), version in oldest.items()]
    return claimed + [t for t in plain if all(t.arch != other.arch for other in claimed)]


def _libcs(binaries: Sequence[Binary]) -> list[LibcKind]:
    used = {binary.elf.libc for binary in binaries}
    return [libc for libc in TAG_FAMILIES if libc in used] or ["glibc"]
