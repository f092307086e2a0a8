"""The build tools that are installed with buildkit."""

import sys
from pathlib import Path

CONAN = (sys.executable, "-P", str(Path(__file__).with_name("conan_worker.py")))


def link_cmake_and_ninja(folder: Path) -> Path:
    """Links, because these two may share a folder with anything else that the user has."""
    import cmake
    import ninja

    (folder / "cmake").symlink_to(Path(cmake.CMAKE_BIN_DIR, "cmake"))
    (folder / "ninja").symlink_to(Path(ninja.BIN_DIR, "ninja"))
    return folder
