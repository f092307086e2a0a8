"""Finding recipes, and choosing a release.

A recipe's further tests: the file suites.toml, beside its smoke test.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from buildkit.core import toml
from buildkit.core.errors import InputError, suggest
from buildkit.core.files import data_folder, expand_home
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


def built_in_recipes() -> dict[str, Path]:
    files = sorted(data_folder("recipes").glob(f"*/{RECIPE_FILE}"))
    return {path.parent.name: path for path in files}


def list_recipes() -> list[Recipe]:
    """The built-in recipes."""
    return [load_recipe(name) for name in built_in_recipes()]


def load_recipe(recipe: str | Path) -> Recipe:
    """A built-in recipe by name, or a user's by its folder or file."""
    return toml.load(Recipe, recipe_file(str(recipe)), newest_format=RECIPE_FORMAT)


def recipe_file(reference: str) -> Path:
    if found := find_recipe_file(reference):
        return found
    raise InputError(f"Unknown recipe '{reference}'.", suggest(reference, built_in_recipes()))


def find_recipe_file(reference: str) -> Path | None:
    if built_in := built_in_recipes().get(canonicalize_name(reference)):
        return built_in
    path = expand_home(reference)
    if not path.exists() and reference.lower().startswith("lib"):
        for file in built_in_recipes().values():
            if (library := load_recipe(file).library) and library.name == reference.lower():
                return file
    candidates = path.iterdir() if path.is_dir() else [path]
    return next((each.absolute() for each in candidates if each.name.lower() == RECIPE_FILE), None)


def recipe_for_distribution(name: str) -> Recipe | None:
    return next(iter(recipes_for_distributions([name])), None)


def recipes_for_distributions(names: Iterable[str]) -> list[Recipe]:
    wanted = set(map(canonicalize_name, names))
    return [
        recipe
        for recipe in list_recipes()
        if wanted.intersection(map(canonicalize_name, (recipe.name, *recipe.aliases)))
    ]


def select_release(recipe: Recipe, version: str | None, python: str) -> Selection:
    """The release asked for, or else the newest known one that supports `python`."""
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
    script: RecipeFile
    requirements: tuple[Line, ...] = ()


class Suites(Table):
    format: Literal[1] = 1
    suites: dict[str, Suite]


def suites_of(recipe: Recipe | None) -> dict[str, Suite]:
    """By their names in lower case."""
    file = recipe.smoke_test.with_name(SUITES_FILE) if recipe and recipe.smoke_test else None
    if not (file and file.exists()):
        return {}
    listed = toml.load(Suites, file, newest_format=SUITES_FORMAT).suites
    return {name.lower(): suite for name, suite in listed.items()}
