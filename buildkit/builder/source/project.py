"""Find the project in a source tree, and read its name, build backend and requirements."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from buildkit.binary.wheel import parse_metadata
from buildkit.builder.source.archives import read_top_file
from buildkit.builder.source.prebuilt import BUILD_SCRIPT
from buildkit.core.errors import InputError
from buildkit.core.files import read_limited, text_if_readable
from buildkit.core.pyproject import Pyproject
from buildkit.core.versions import allows_python
from buildkit.network.git import local_git
from buildkit.recipe.model import Layout, Recipe

# What pip takes for a project that names none.
_DEFAULT_BACKEND = "setuptools.build_meta:__legacy__"
_DEFAULT_REQUIRES = ["setuptools>=40.8.0"]
_REFERS_TO_PARENT = re.compile(
    r"""(?m)^[^#\n]*((^|["'(/=\s]|-[IL])\.\.["'/)]|\bworkspace *= *true|\bpardir\b"""
    r"|\.parent\.parent\b|\.parents\[[1-9]|dirname\(\s*[\w.]*dirname\()"
)


@dataclass(frozen=True)
class Project:
    """Where a project lies in its source tree, and how it is built."""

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
        return allows_python(self.requires_python, python, any_patch=True)


def find_project(tree: Path, recipe: Recipe, python: str, shown_as: object) -> Project:
    """Return the Python project in `tree`, by the first of the recipe's layouts that fits."""
    by_cmake = bool(recipe.cmake.targets)
    for layout in recipe.layouts:
        folder = tree / layout.project
        if not any((folder / name).is_file() for name in ("pyproject.toml", "setup.py")):
            continue
        pyproject = Pyproject.in_folder(folder)
        system = pyproject.table("build-system")
        project = Project(
            folder=folder,
            cmake_folder=tree / layout.cmake,
            backend=str(system.get("build-backend", _DEFAULT_BACKEND)),
            requires=tuple(
                pyproject.strings("build-system", "requires") if system else _DEFAULT_REQUIRES
            ),
            requires_python=pyproject.requires_python,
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
    """Return the CMake project in `tree`, ignoring any Python project beside it."""
    for folder in (tree / layout.cmake for layout in layouts):
        if (folder / "CMakeLists.txt").is_file():
            return Project(folder, folder, backend="", requires=(), requires_python="")
    expected = " or ".join(str(PurePosixPath(each.cmake, "CMakeLists.txt")) for each in layouts)
    raise InputError(
        f"{shown_as} does not hold {expected}.", "Name the top folder of a CMake project."
    )


def enclosing_tree(folder: Path) -> Path:
    """Return the folder to copy: the project's own, or one above if its build reaches outside."""
    repository = _repository_of(folder)
    home = Path(os.path.expanduser("~"))  # noqa: PTH111  Path.home() fails for a user with none
    if repository not in (folder, home) and _refers_to_parent(folder):
        return repository
    settings = Pyproject.in_folder(folder).table("tool", "scikit-build", "cmake")
    cmake = str(settings.get("source-dir", "."))
    if Path(cmake).is_absolute():
        return folder
    return Path(os.path.commonpath([folder, (folder / cmake).resolve()]))


def tracking_repository(folder: Path) -> Path:
    """Return the top of the git repository that tracks files in the folder, or else the folder."""
    repository = _repository_of(folder)
    is_tracked = repository != folder and folder.is_dir() and local_git(folder, "ls-files", "-z")
    return repository if is_tracked else folder


def stated_identity(project: Project) -> tuple[str, str] | None:
    """Return the name and version of the project's wheel, or None if only the backend knows."""
    stated = Pyproject.in_folder(project.folder) if project.backend else Pyproject({}, None)
    name, version = published_identity(project.folder) or (stated.name, stated.version)
    with suppress(InvalidName, InvalidVersion):
        return canonicalize_name(name, validate=True), str(Version(version))
    return None


def stated_dependencies(project: Project) -> list[str] | None:
    """Return what the project's wheel will require, or None if only the backend knows."""
    if not project.backend:
        return []
    if (dependencies := Pyproject.in_folder(project.folder).dependencies) is not None:
        return dependencies
    return list(parse_metadata(_pkg_info(project.folder)).requirements) or None


def published_identity(source: Path) -> tuple[str, str] | None:
    """Return the name and version in the PKG-INFO of an sdist, packed or unpacked."""
    found = parse_metadata(_pkg_info(source))
    return (found.name, found.version) if found.name and found.version else None


def _pkg_info(source: Path) -> bytes:
    if not source.is_dir():
        return read_top_file(source, "PKG-INFO")
    path = source / "PKG-INFO"
    return read_limited(path) if path.is_file() else b""


def _repository_of(folder: Path) -> Path:
    return next((it for it in (folder, *folder.parents) if (it / ".git").exists()), folder)


def _refers_to_parent(folder: Path) -> bool:
    """Tell whether one of the folder's build scripts names a path above it."""
    scripts = (each for each in folder.glob("*") if BUILD_SCRIPT.fullmatch(each.name))
    return any(_REFERS_TO_PARENT.search(text_if_readable(each)) for each in scripts)
