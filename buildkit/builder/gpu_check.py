"""Refusing a build that compiled for other GPUs than those asked for."""

from collections.abc import Collection, Sequence
from pathlib import Path

from buildkit.binary import wheel_binaries
from buildkit.core.errors import CheckFailedError
from buildkit.targets.compute import Compute

_CURE = (
    "The project overrides CMAKE_CUDA_ARCHITECTURES. Pass its own option for that with -D, or "
    "remove its -gencode and -arch flags."
)


def check_gpu_code(wheel: Path, compute: Sequence[Compute], *, required: bool) -> None:
    """`required` is false where the profile only says that the target has these GPUs."""
    found = {name: each.cuda for name, each in wheel_binaries(wheel).items() if each.cuda}
    if required and not found:
        raise CheckFailedError(
            "GPU code was asked for, and the build made none.",
            "Turn on the project's own option for CUDA with -D, or pass --compute none.",
        )
    sass = {f"sm_{each.digits}" for each in compute}
    ptx = {f"sm_{each.digits}" for each in compute if each.ptx}
    faults = [
        f"{name} {fault}"
        for name, code in found.items()
        for fault in (
            *_differences("machine code", code.sass, sass),
            *_differences("PTX", code.ptx, ptx),
        )
    ]
    if faults:
        asked = ", ".join(map(str, compute))
        raise CheckFailedError("\n".join([f"The build ignored --compute {asked}:", *faults]), _CURE)


def _differences(kind: str, built: Collection[str], asked: set[str]) -> list[str]:
    surplus, lacking = (
        [each for each in built if each not in asked],
        sorted(asked.difference(built)),
    )
    return [
        *([f"has {kind} for {' '.join(surplus)}, which nobody asked for"] if surplus else []),
        *([f"lacks {kind} for {' '.join(lacking)}"] if lacking else []),
    ]
