"""Find a recipe by name or path, choose one of its releases, and read its test suites."""

import os
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, Literal

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from buildkit.core import toml
from buildkit.core.errors import InputError, suggest
from buildkit.core.files import data_folder, expand_home, read_text
from buildkit.core.toml import Line, Table
from buildkit.core.versions import python_number
from buildkit.recipe.model import RECIPE_FORMAT, Recipe, RecipeFile

RECIPE_FILE = "recipe.toml"
SUITES_FILE = "suites.toml"
SUITES_FORMAT = 1


@dataclass(frozen=True)
class Selection:
    """A recipe with one release's overrides applied."""

    recipe: Recipe
    version: str | None = None
    sha256: str | None = None
    url: str | None = None


def known_recipes(own: Iterable[Path] = ()) -> dict[str, Path]:
    """Return the file of each recipe by its name: the user's own, and then the built-in ones.

    Each of `own` is a recipe's folder or file, or a folder of recipes' folders. The user's recipe
    takes the place of a built-in one with the same name.
    """
    found: dict[str, Path] = {}
    for file in (file for place in own for file in _recipes_at(expand_home(place))):
        name = canonicalize_name(_load(file).name)
        if found.setdefault(name, file) != file:
            raise InputError(
                f"Both {found[name]} and {file} are recipes for {name}.", "Leave one of them out."
            )
    for file in sorted(data_folder("recipes").glob(f"*/{RECIPE_FILE}")):
        found.setdefault(file.parent.name, file)
    return found


def list_recipes(own: Iterable[Path] = ()) -> list[Recipe]:
    """Return the built-in recipes, after the user's own at the places in `own`."""
    return [_load(file) for file in known_recipes(own).values()]


def load_recipe(recipe: str | Path) -> Recipe:
    """Load a built-in recipe by its name, or a user's by its folder or file."""
    return _load(recipe_file(str(recipe)))


def recipe_file(reference: str, own: Iterable[Path] = ()) -> Path:
    """Return the file of the recipe with that name or path, or fail with the nearest names."""
    if found := find_recipe_file(reference, own):
        return found
    raise InputError(f"Unknown recipe '{reference}'.", suggest(reference, known_recipes(own)))


def find_recipe_file(reference: str, own: Iterable[Path] = ()) -> Path | None:
    """Return the file of the recipe with that name, library name or path, if there is one."""
    known = known_recipes(own)
    if named := known.get(canonicalize_name(reference)):
        return named
    path = expand_home(reference)
    if not path.exists() and reference.lower().startswith("lib"):
        for file in known.values():
            if (library := _load(file).library) and library.name == reference.lower():
                return file
    return _recipe_in(path)


def recipe_for_distribution(name: str, own: Iterable[Path] = ()) -> Recipe | None:
    """Return the recipe that has this distribution as its name or as an alias, if any does."""
    return next(iter(recipes_for_distributions([name], own)), None)


def recipes_for_distributions(names: Iterable[str], own: Iterable[Path] = ()) -> list[Recipe]:
    """Return the recipes that have one of these distributions as their name or as an alias."""
    wanted = set(map(canonicalize_name, names))
    return [
        recipe
        for recipe in list_recipes(own)
        if wanted.intersection(map(canonicalize_name, (recipe.name, *recipe.aliases)))
    ]


def _load(file: Path) -> Recipe:
    """Read a recipe. A built-in one is read only once, since a plan asks for each package's."""
    return (_read_once if file.parent.parent == data_folder("recipes") else _read)(file)


def _read(file: Path) -> Recipe:
    return toml.load(Recipe, file, newest_format=RECIPE_FORMAT)


_read_once = cache(_read)


def _recipe_in(path: Path) -> Path | None:
    """Return the recipe's file, given that file or its folder. Its name may be in any case."""
    candidates = path.iterdir() if path.is_dir() else [path]
    return next((each.absolute() for each in candidates if each.name.lower() == RECIPE_FILE), None)


def _recipes_at(place: Path) -> list[Path]:
    """Return the recipe at that place, or else those in its subfolders. Fail if there is none."""
    files = [_recipe_in(place)] if _recipe_in(place) else map(_recipe_in, sorted(place.glob("*/")))
    if not (found := [file.parent.resolve() / file.name for file in files if file]):
        raise InputError(
            f"There is no recipe at {place}.",
            f"Name a folder that holds a {RECIPE_FILE}, or a folder of such folders.",
        )
    return found


def select_release(recipe: Recipe, version: str | None, python: str) -> Selection:
    """Return the release asked for, or else the newest known one that supports `python`."""
    known = sorted(recipe.versions, key=Version, reverse=True)
    number = python_number(python)
    usable = [each for each in known if number in SpecifierSet(recipe.versions[each].python)]
    if version is None:
        if not known:
            raise InputError(
                f"The recipe {recipe.name} lists no versions.",
                f"Name one ({recipe.name}==1.0), or give the source with --source.",
            )
        if not usable:
            ranges = ", ".join(f"{each} needs {recipe.versions[each].python}" for each in known)
            raise InputError(
                f"No known release of {recipe.name} supports Python {python}: {ranges}.",
                "Choose such a version with --python.",
            )
        version = usable[0]
    pinned = next((each for each in known if Version(each) == Version(version)), None)
    if pinned is None:
        # The closest older release is the best guess at how an unknown one builds.
        older = [each for each in known if Version(each) < Version(version)]
        nearest = older[:1] or known[-1:]
        if nearest and recipe.versions[nearest[0]].url:
            raise InputError(
                f"The recipe {recipe.name} has no address for {version}, only {', '.join(known)}.",
                "Leave out the version, and give that release's archive or tree with --source.",
            )
        like = toml.overlay(recipe, recipe.versions[nearest[0]]) if nearest else recipe
        return Selection(like, version)
    release = recipe.versions[pinned]
    if pinned not in usable:
        other = f", or build {recipe.name}=={usable[0]}" if usable else ""
        raise InputError(
            f"{recipe.name} {pinned} needs Python {release.python}, not {python}.",
            f"Choose such a version with --python{other}.",
        )
    return Selection(toml.overlay(recipe, release), pinned, release.sha256, release.url)


class Suite(Table):
    """A test beside the recipe's smoke test, which `buildkit test --suite` runs."""

    script: RecipeFile
    requirements: tuple[Line, ...] = ()


class Suites(Table):
    """The file suites.toml, which lies beside the recipe's smoke test."""

    format: Literal[1] = 1
    suites: dict[str, Suite]


def suites_of(recipe: Recipe | None) -> dict[str, Suite]:
    """Return the recipe's test suites, by their names in lower case."""
    file = recipe.smoke_test.with_name(SUITES_FILE) if recipe and recipe.smoke_test else None
    if not (file and file.exists()):
        return {}
    listed = toml.load(Suites, file, newest_format=SUITES_FORMAT).suites
    return {name.lower(): suite for name, suite in listed.items()}


def known_about(table: str, distribution: str) -> list[Any]:
    """Return each entry of a table in checks/packages.toml whose key matches a normalised name."""
    entries = _package_tables()[table].items()
    return [value for key, value in entries if fnmatchcase(distribution, key)]


def check_not_known_to_fail(distribution: str, version: str, libc: str) -> None:
    """Fail if the published source of this release is known not to build for that kind of libc."""
    for fault in known_about("cannot_build", distribution):
        is_affected = SpecifierSet(fault.get("versions", "")).contains(version, prereleases=True)
        is_excused = "unless_set" in fault and os.environ.get(fault["unless_set"])
        if is_affected and fault.get("libc", libc) == libc and not is_excused:
            raise InputError(f"Its build is known to fail: {fault['cause']}.", fault["fix"])


@cache
def _package_tables() -> dict[str, Any]:
    return tomllib.loads(read_text(data_folder("recipes") / "checks/packages.toml"))
