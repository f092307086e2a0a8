"""What a Python project says about itself."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from buildkit.binary.wheel import parse_metadata
from buildkit.builder.source.archives import read_top_file
from buildkit.builder.source.prebuilt import BUILD_SCRIPT
from buildkit.core.errors import InputError
from buildkit.core.files import text_if_readable
from buildkit.core.limits import read_limited
from buildkit.core.toml import locate, read_toml
from buildkit.index.sdists import allows_python
from buildkit.network.git import local_git
from buildkit.recipe.model import Layout, Recipe

# What pip takes for a project that names none.
_DEFAULT_BACKEND = "setuptools.build_meta:__legacy__"
_DEFAULT_REQUIRES = ["setuptools>=40.8.0"]
_UPWARD = re.compile(
    r"""(?m)^[^#\n]*((^|["'(/=\s]|-[IL])\.\.["'/)]|\bworkspace *= *true|\bpardir\b"""
    r"|\.parent\.parent\b|\.parents\[[1-9]|dirname\(\s*[\w.]*dirname\()"
)


@dataclass(frozen=True)
class Project:
    folder: Path
    cmake_folder: Path
    backend: str
    """Empty for a CMake project that is built as a library."""
    requires: tuple[str, ...]
    requires_python: str

    @property
    def drives_cmake(self) -> bool:
        return self.backend.startswith("scikit_build_core.build")

    @property
    def has_cmake(self) -> bool:
        return (self.cmake_folder / "CMakeLists.txt").is_file()

    @property
    def conanfile(self) -> Path | None:
        paths = (self.folder / name for name in ("conanfile.py", "conanfile.txt"))
        return next((path for path in paths if path.is_file()), None)

    def supports(self, python: str) -> bool:
        return allows_python(self.requires_python, python)


def find_project(tree: Path, recipe: Recipe, python: str, shown_as: object) -> Project:
    """The project in `tree`, by the first of the recipe's layouts that fits."""
    by_cmake = bool(recipe.cmake.targets)
    for layout in recipe.layouts:
        pyproject = tree / layout.project / "pyproject.toml"
        if not (pyproject.is_file() or pyproject.with_name("setup.py").is_file()):
            continue
        system = _table(pyproject, "build-system")
        project = Project(
            folder=tree / layout.project,
            cmake_folder=tree / layout.cmake,
            backend=str(system.get("build-backend", _DEFAULT_BACKEND)),
            requires=_requirements(
                pyproject, system.get("requires", [] if system else _DEFAULT_REQUIRES)
            ),
            requires_python=str(_table(pyproject, "project").get("requires-python", "")),
        )
        if by_cmake and not (project.drives_cmake or project.has_cmake):
            continue
        if not project.supports(python):
            raise InputError(
                f"{recipe.name} needs Python {project.requires_python}, not {python}.",
                "Choose such a version with --python.",
            )
        return project
    expected = " or ".join(
        f"{PurePosixPath(each.project, 'pyproject.toml')} "
        + (f"with {PurePosixPath(each.cmake, 'CMakeLists.txt')}" if by_cmake else "or setup.py")
        for each in recipe.layouts
    )
    raise InputError(
        f"{shown_as} does not hold {expected}.",
        "Name the top folder of a Python project, or its sdist.",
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


def enclosing_tree(folder: Path) -> Path:
    """The folder to copy: the project's own, or one above if its build reaches outside."""
    pyproject = folder / "pyproject.toml"
    repository = _repository_of(folder)
    home = Path(os.path.expanduser("~"))  # noqa: PTH111  Path.home() fails for a user with none
    if repository not in (folder, home) and _refers_upward(folder):
        return repository
    if not pyproject.is_file():
        return folder
    cmake = _table(pyproject, "tool", "scikit-build", "cmake").get("source-dir", ".")
    if Path(str(cmake)).is_absolute():
        return folder
    return Path(os.path.commonpath([folder, (folder / str(cmake)).resolve()]))


def tracking_repository(folder: Path) -> Path:
    """Return the top of the git repository that tracks files in the folder, or else the folder."""
    repository = _repository_of(folder)
    is_tracked = repository != folder and folder.is_dir() and local_git(folder, "ls-files", "-z")
    return repository if is_tracked else folder


def _repository_of(folder: Path) -> Path:
    return next((it for it in (folder, *folder.parents) if (it / ".git").exists()), folder)


def _refers_upward(folder: Path) -> bool:
    scripts = (each for each in folder.glob("*") if BUILD_SCRIPT.fullmatch(each.name))
    return any(_UPWARD.search(text_if_readable(each)) for each in scripts)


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
    return list(parse_metadata(_pkg_info(project.folder)).requirements) or None


def _table(pyproject: Path, *keys: str) -> dict[str, Any]:
    table = read_toml(pyproject) if pyproject.is_file() else {}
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
    found = parse_metadata(_pkg_info(source))
    return (found.name, found.version) if found.name and found.version else None


def _pkg_info(source: Path) -> bytes:
    if not source.is_dir():
        return read_top_file(source, "PKG-INFO")
    path = source / "PKG-INFO"
    return read_limited(path) if path.is_file() else b""
