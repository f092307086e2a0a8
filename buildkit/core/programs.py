"""The build tools that are installed with buildkit."""

import shutil
import sys
from contextlib import suppress
from pathlib import Path

from buildkit.core.errors import UnavailableError

CONAN = (sys.executable, "-P", str(Path(__file__).with_name("conan_worker.py")))


def link_cmake_and_ninja(folder: Path) -> Path:
    """Links, because these two may share a folder with anything else that the user has."""
    import cmake
    import ninja

    (folder / "cmake").symlink_to(Path(cmake.CMAKE_BIN_DIR, "cmake"))
    (folder / "ninja").symlink_to(Path(ninja.BIN_DIR, "ninja"))
    return folder


def find_patchelf() -> Path:
    """The one installed with buildkit comes first: a distribution's may be the faulty 0.18."""
    from importlib import metadata

    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files("patchelf") or ():
            if file.name == "patchelf" and (program := Path(str(file.locate()))).is_file():
                return program
    if found := shutil.which("patchelf"):
        return Path(found)
    raise UnavailableError("patchelf is not installed.", "Run: pip install patchelf")
