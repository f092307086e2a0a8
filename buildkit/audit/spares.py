"""Files that come along, but that nothing on the target is meant to load."""

import posixpath
import re
from collections.abc import Iterable, Sequence

from buildkit.audit.targets import Target
from buildkit.binary import Binary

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


def is_sample(path: str) -> bool:
    """Whether it lies among the inputs of tests, or among the images for other devices."""
    return bool(_SAMPLE.search(path))


def library_stems(paths: Iterable[str]) -> set[str]:
    """What the copies of a library for every system have in common: `z` for libz-arm64.1.dylib."""
    stems = (posixpath.basename(path).partition(".")[0] for path in paths)
    return {_neutral(stem).removeprefix("lib").rstrip("0123456789") for stem in stems}


def _neutral(path: str) -> str:
    return re.sub(r"[-_/.]+", "", _PLATFORM_WORD.sub("", path.lower()))
