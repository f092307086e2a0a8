"""Refusing a compiled wheel that lacks what was asked for: OpenMP, or code for the right GPUs."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from buildkit.binary import wheel_binaries
from buildkit.core.errors import BuildFailedError, CheckFailedError
from buildkit.targets.compute import Compute

_ENTRY_POINTS = ("GOMP_parallel", "__kmpc_fork_call")
_CMAKE_FALSE = {"", "0", "OFF", "NO", "N", "FALSE", "IGNORE", "NOTFOUND"}
_GPU_CURE = (
    "The project overrides CMAKE_CUDA_ARCHITECTURES. Pass its own option for that with -D, or "
    "remove its -gencode and -arch flags."
)


def only_wheel(folder: Path, log: Path) -> Path:
    if len(wheels := list(folder.glob("*.whl"))) != 1:
        raise BuildFailedError(
            f"Packaging left {len(wheels)} wheels, not one.", f"The full log is {log}"
        )
    return wheels[0]


def is_turned_off(option: str | None, defines: Mapping[str, str]) -> bool:
    if option:
        return defines.get(option, "ON").upper() in _CMAKE_FALSE
    return defines.get("CMAKE_DISABLE_FIND_PACKAGE_OpenMP", "").upper() not in _CMAKE_FALSE


def check_openmp(
    wheel: Path, build_folder: Path, option: str | None, defines: Mapping[str, str]
) -> None:
    if option and is_turned_off(option, defines):
        return
    if not option and not _sought_in_vain(build_folder):
        return
    for binary in wheel_binaries(wheel).values():
        if any(name.startswith(_ENTRY_POINTS) for name in (*binary.imports, *binary.exports)):
            return
    opt_out = f"{option}=OFF" if option else "CMAKE_DISABLE_FIND_PACKAGE_OpenMP=ON"
    raise BuildFailedError(
        "The project wants OpenMP, but was built without it, so it would use one core.",
        f"Use a compiler that has OpenMP, or accept that with -D {opt_out}.",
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
        raise CheckFailedError(
            "\n".join([f"The build ignored --compute {asked}:", *faults]), _GPU_CURE
        )


def _sought_in_vain(build_folder: Path) -> bool:
    cache = build_folder / "CMakeCache.txt"
    text = cache.read_text(errors="replace") if cache.is_file() else ""
    return bool(re.search(r"^OpenMP_C(XX)?_(FLAGS|LIB_NAMES):\w+=.*NOTFOUND$", text, re.MULTILINE))


def _differences(kind: str, built: Collection[str], asked: set[str]) -> list[str]:
    surplus, lacking = (
        [each for each in built if each not in asked],
        sorted(asked.difference(built)),
    )
    return [
        *([f"has {kind} for {' '.join(surplus)}, which nobody asked for"] if surplus else []),
        *([f"lacks {kind} for {' '.join(lacking)}"] if lacking else []),
    ]
