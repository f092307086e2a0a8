"""What a Python project says about itself."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from email.parser import BytesHeaderParser
from pathlib import Path, PurePosixPath
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from buildkit.builder.unpack import read_top_file
from buildkit.core.documents import locate, read_toml
from buildkit.core.errors import InputError
from buildkit.recipe.model import Layout, Recipe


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

    @property
    def conanfile(self) -> Path | None:
        paths = (self.folder / name for name in ("conanfile.py", "conanfile.txt"))
        return next((path for path in paths if path.is_file()), None)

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
        system = _table(pyproject, "build-system")
        project = Project(
            folder=tree / layout.project,
            cmake_folder=tree / layout.cmake,
            backend=str(system.get("build-backend", "setuptools.build_meta")),
            requires=_requirements(pyproject, system.get("requires", [])),
            requires_python=str(_table(pyproject, "project").get("requires-python", "")),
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


def find_library_project(tree: Path, layouts: Sequence[Layout], shown_as: object) -> Project:
    """The CMake project alone, whatever Python project lies beside it."""
    for folder in (tree / layout.cmake for layout in layouts):
        if (folder / "CMakeLists.txt").is_file():
            return Project(folder, folder, backend="", requires=(), requires_python="")
    expected = " or ".join(str(PurePosixPath(each.cmake, "CMakeLists.txt")) for each in layouts)
    raise InputError(
        f"{shown_as} does not hold {expected}.", "Name the top folder of a CMake project."
    )


def check_project(project: Project, recipe: Recipe, python: str) -> None:
    if project.backend and not project.drives_cmake and not recipe.cmake.targets:
        raise InputError(
            f"{recipe.name} is built by {project.backend}, and without a recipe that names its "
            "CMake targets, only scikit-build-core projects can be built.",
            "Write a recipe.toml for it, and give the project with --source.",
        )
    if not project.supports(python):
        raise InputError(
            f"{recipe.name} needs Python {project.requires_python}, not {python}.",
            "Choose such a version with --python.",
        )


def enclosing_tree(folder: Path) -> Path:
    """The folder to copy: the project's own, or one above if its CMake project lies outside."""
    pyproject = folder / "pyproject.toml"
    if not pyproject.is_file():
        return folder
    cmake = _table(pyproject, "tool", "scikit-build", "cmake").get("source-dir", ".")
    if Path(str(cmake)).is_absolute():
        return folder
    return Path(os.path.commonpath([folder, (folder / str(cmake)).resolve()]))


def stated_name(folder: Path) -> str:
    pyproject = folder / "pyproject.toml"
    return str(_table(pyproject, "project").get("name", "")) if pyproject.is_file() else ""


def stated_identity(project: Project) -> tuple[str, str] | None:
    """The name and version of its wheel, or None if only the backend can tell."""
    table = _table(project.folder / "pyproject.toml", "project") if project.backend else {}
    name, version = published_identity(project.folder) or (table.get("name"), table.get("version"))
    with suppress(InvalidName, InvalidVersion):
        return canonicalize_name(str(name or ""), validate=True), str(Version(str(version)))
    return None


def stated_dependencies(project: Project) -> list[str] | None:
    """What its wheel will require, or None if only the backend can tell."""
    if not project.backend:
        return []
    table = _table(project.folder / "pyproject.toml", "project")
    if table and "dependencies" not in table.get("dynamic", ()):
        return list(map(str, table.get("dependencies", ())))
    return dependencies_in(_pkg_info(project.folder)) or None


def dependencies_in(metadata: bytes) -> list[str]:
    return list(map(str, BytesHeaderParser().parsebytes(metadata).get_all("Requires-Dist", ())))


def _table(pyproject: Path, *keys: str) -> dict[str, Any]:
    table = read_toml(pyproject)
    for key in keys:
        if not isinstance(table := table.get(key, {}), dict):
            raise InputError(
                f"{locate(pyproject, keys)}: '{key}' must be a table.", "Correct that line."
            )
    return table


def _requirements(pyproject: Path, stated: object) -> tuple[str, ...]:
    if not isinstance(stated, list):
        where = locate(pyproject, ["build-system", "requires"])
        raise InputError(f"{where}: 'requires' must be a list.", "Correct that line.")
    return tuple(map(str, stated))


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
