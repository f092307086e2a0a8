"""Files that come along, but that nothing on the target is meant to load."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from buildkit.audit.targets import Target
from buildkit.binary import Artifact, Binary

_SAMPLE = re.compile(
    r"(^|/)(test(s|ing)?/(.+/)?(data|resources|samples)|test[-_]?(data|files)|fixtures|firmwares?)/",
    re.IGNORECASE,
)
_PLATFORM_WORD = re.compile(
    r"(?<![a-z\d])(x86[-_]64|amd64|x64|x86|i[3-6]86|aarch_?64|arm(64|v\d\w?|hf|el)?|ppc(64(le)?)?"
    r"|s390x|riscv64|loongarch64|universal2?|32|64|linux(32|64)?|gnu|glibc|musl|alpine|android"
    r"|darwin|mac(osx?)?|osx|win(dows|32|64)?)(?![a-z\d])"
)


def without_spares(binaries: Sequence[Binary], target: Target | None = None) -> list[Binary]:
    """Leave out samples, and other platforms' copies of what the target has a copy of."""
    needed = {name for binary in binaries for name in binary.elf.needed}
    kept = [
        binary
        for binary in binaries
        if not is_sample(binary.path) or binary.elf.is_extension_module or binary.name in needed
    ]
    if target is None or all(map(target.fits, kept)):
        return kept
    served = {_neutral(binary.path) for binary in kept if target.fits(binary)}
    return [each for each in kept if target.fits(each) or _neutral(each.path) not in served]


def modules_lacking(archive: Artifact, target: Target) -> list[Binary]:
    """Return the extension modules that an archive has only for other platforms."""
    modules = [each for each in archive.binaries if each.elf.is_extension_module]
    served = {_neutral(module_path(each.path)) for each in modules if target.fits(each)}
    return [
        each
        for each in modules
        if _neutral(module_path(each.path)) not in served
        # Python passes over a module that is named for another platform, and takes its source.
        and not (
            "-linux-" in each.name and f"{module_path(each.path)}.py" in archive.python_sources
        )
    ]


def libraries_lacking(
    candidates: Iterable[Binary], target: Target, inputs: Sequence[Artifact], *, by_path: bool
) -> list[Binary]:
    """Return the candidates of which no input has a copy for the target.

    The binaries of one folder go together: a copy of one excuses the helpers beside it. A copy
    may lie anywhere, as on a class path, unless it is sought `by_path`, as in a Python package.
    """

    def names(binaries: Iterable[Binary]) -> set[str]:
        paths = [each.path for each in binaries]
        return {_neutral(module_path(p)) for p in paths} if by_path else library_stems(paths)

    served = names(b for each in inputs for b in each.binaries if target.fits(b))
    folders: dict[str, list[Binary]] = defaultdict(list)
    for binary in candidates:
        folders[binary.folder].append(binary)
    return [b for group in folders.values() if served.isdisjoint(names(group)) for b in group]


def module_path(path: str) -> str:
    """Return a file's path without its suffixes: `a/core` for a/core.abi3.so."""
    folder, name = posixpath.split(path)
    return posixpath.join(folder, name.partition(".")[0])


def is_sample(path: str) -> bool:
    """Whether it lies among the inputs of tests, or among the images for other devices."""
    return bool(_SAMPLE.search(path))


def library_stems(paths: Iterable[str]) -> set[str]:
    """What the copies of a library for every system have in common: `z` for libz-arm64.1.dylib."""
    stems = (posixpath.basename(path).partition(".")[0] for path in paths)
    return {_neutral(stem).removeprefix("lib").rstrip("0123456789") for stem in stems}


def _neutral(path: str) -> str:
    return re.sub(r"[-_/.]+", "", _PLATFORM_WORD.sub("", path.lower()))
