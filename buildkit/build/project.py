"""What a Python project says about itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from email.parser import BytesHeaderParser
from pathlib import Path, PurePosixPath

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from buildkit.build.recipe import Layout
from buildkit.build.unpack import read_top_file
from buildkit.core.documents import read_toml
from buildkit.core.errors import InputError


@dataclass(frozen=True)
class Project:
    folder: Path
    cmake_folder: Path
    backend: str
    requires: tuple[str, ...]
    requires_python: str

    @property
    def drives_cmake(self) -> bool:
        return self.backend.startswith("scikit_build_core.build")

    def supports(self, python: str) -> bool:
        try:
            allowed = SpecifierSet(self.requires_python)
        except InvalidSpecifier:
            return True  # the backend reports this better
        return f"{python}.0" in allowed or f"{python}.99" in allowed


def find_project(tree: Path, layouts: Sequence[Layout], shown_as: object) -> Project:
    """The project in `tree`, by the first of a recipe's layouts that fits."""
    for layout in layouts:
        pyproject = tree / layout.project / "pyproject.toml"
        if not pyproject.is_file():
            continue
        data = read_toml(pyproject)
        system = data.get("build-system", {})
        project = Project(
            folder=tree / layout.project,
            cmake_folder=tree / layout.cmake,
            backend=str(system.get("build-backend", "setuptools.build_meta")),
            requires=tuple(map(str, system.get("requires", ()))),
            requires_python=str(data.get("project", {}).get("requires-python", "")),
        )
        if project.drives_cmake or (project.cmake_folder / "CMakeLists.txt").is_file():
            return project
    expected = " or ".join(
        f"{PurePosixPath(each.project, 'pyproject.toml')} with "
        f"{PurePosixPath(each.cmake, 'CMakeLists.txt')}"
        for each in layouts
    )
    raise InputError(
        f"{shown_as} does not hold {expected}.",
        "Name the top folder of a CMake-based Python project, or its sdist.",
    )


def published_identity(source: Path) -> tuple[str, str] | None:
    """The name and version in the PKG-INFO of an sdist, packed or unpacked."""
    headers = BytesHeaderParser().parsebytes(_pkg_info(source))
    name, version = headers["Name"], headers["Version"]
    return (str(name).strip(), str(version).strip()) if name and version else None


def _pkg_info(source: Path) -> bytes:
    if not source.is_dir():
        return read_top_file(source, "PKG-INFO")
    path = source / "PKG-INFO"
    return path.read_bytes() if path.is_file() else b""
