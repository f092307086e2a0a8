"""A recipe's further tests: the file suites.toml, beside its smoke test."""

from typing import Literal

from buildkit.core import documents
from buildkit.core.documents import Line, Table
from buildkit.recipe.model import Recipe, RecipeFile

SUITES_FILE = "suites.toml"
SUITES_FORMAT = 1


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
    listed = documents.load(Suites, file, newest_format=SUITES_FORMAT).suites
    return {name.lower(): suite for name, suite in listed.items()}
