"""Read doctor.toml, the file in a recipe's folder that tells doctor about one library."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidName, canonicalize_name
from pydantic import AfterValidator

from buildkit.core import toml
from buildkit.core.errors import InputError
from buildkit.core.files import data_folder
from buildkit.core.toml import AnyCase, Line, Table

CHECKLIST_FILE = "doctor.toml"
CHECKLIST_FORMAT = 1

Name = Annotated[str, AfterValidator(lambda name: canonicalize_name(name, validate=True))]
Specifier = Annotated[str, AfterValidator(lambda value: str(SpecifierSet(value)))]


class Finder(Table):
    """The package's own function that lists the paths that it tries."""

    file: Line
    functions: tuple[Line, ...]
    """Its names in different releases."""


class Library(Table):
    """The native library that the package loads with ctypes."""

    file: Line
    folders: tuple[Line, ...] = (".",)
    """Where the package looks, from its own folder. A `finder` that works replaces them."""
    finder: Finder | None = None
    tries_next: bool = False
    """If the loader refuses one copy, the package goes on to the next."""
    version_function: Line | None = None
    """A C function that takes pointers to the major, minor and patch numbers."""
    checks_patch: Specifier | None = None
    """The package's releases that refuse even a library of another patch release."""


class Conflict(Table):
    """Releases of the library that do not work with releases of another package."""

    versions: Specifier
    others: tuple[Name, ...]
    other_versions: Specifier
    problem: Line
    fix: Line
    source: Line
    reproduced: tuple[Line, ...] = ()
    """The pairs on which the failure was seen. With none, it is only reported."""


class Checklist(Table):
    """The contents of one doctor.toml."""

    format: Literal[1] = 1
    name: Name
    module: Line | None = None
    """By default, the distribution's top-level package."""
    aliases: tuple[Name, ...] = ()
    """Other distributions that install the same module."""
    conda: tuple[Annotated[Line, AnyCase], ...] = ()
    """The conda packages that hold the module or the library, if they have other names."""
    library: Library | None = None
    conflicts: tuple[Conflict, ...] = ()


def load_checklists(packages: Sequence[str | Path] = ()) -> tuple[list[Checklist], set[str]]:
    """Return the built-in checklists with those for `packages`, and the names of the latter.

    Each of `packages` is a distribution's name, a doctor.toml, or a folder that holds one.
    """
    files = sorted(data_folder("recipes").glob(f"*/{CHECKLIST_FILE}"))
    known = {each.name: each for each in map(_load, files)}
    named = [_checklist_for(package, list(known.values())) for package in packages]
    known.update((each.name, each) for each in named)
    return list(known.values()), {each.name for each in named}


def _checklist_for(package: str | Path, built_in: Sequence[Checklist]) -> Checklist:
    if isinstance(package, Path) or os.sep in package or package.lower().endswith(".toml"):
        path = Path(os.path.expanduser(package))  # noqa: PTH111 (pathlib raises for an unknown user)
        files = path.iterdir() if path.is_dir() else ()
        named = (file for file in files if file.name.lower() == CHECKLIST_FILE)
        return _load(next(named, path / CHECKLIST_FILE if path.is_dir() else path))
    try:
        name = canonicalize_name(package, validate=True)
    except InvalidName as error:
        raise InputError(
            f"'{package}' is not the name of a package.",
            f"Give a name as pip lists it, with no version, or the path of a {CHECKLIST_FILE}.",
        ) from error
    matching = (each for each in built_in if name in (each.name, *each.aliases))
    return next(matching, Checklist(name=name))


def _load(path: Path) -> Checklist:
    checklist = toml.load(Checklist, path, newest_format=CHECKLIST_FORMAT)
    if checklist.library and not checklist.module:
        return checklist.model_copy(update={"module": checklist.name.replace("-", "_")})
    return checklist
