"""Refusing a build that lost OpenMP on the way, and would run on one core."""

import re
from collections.abc import Mapping
from pathlib import Path

from buildkit.binary import wheel_binaries
from buildkit.core.errors import BuildFailedError

_ENTRY_POINTS = ("GOMP_parallel", "__kmpc_fork_call")
_CMAKE_FALSE = {"", "0", "OFF", "NO", "N", "FALSE", "IGNORE", "NOTFOUND"}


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


def _sought_in_vain(build_folder: Path) -> bool:
    cache = build_folder / "CMakeCache.txt"
    text = cache.read_text(errors="replace") if cache.is_file() else ""
    return bool(re.search(r"^OpenMP_C(XX)?_(FLAGS|LIB_NAMES):\w+=.*NOTFOUND$", text, re.MULTILINE))
