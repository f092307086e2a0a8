"""Testing any wheel with its recipe's smoke test, or with another of its suites."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from buildkit.core import documents
from buildkit.core.context import Context
from buildkit.core.documents import Line, Table
from buildkit.core.errors import InputError, suggest
from buildkit.recipe.catalog import recipe_for_distribution
from buildkit.recipe.model import Recipe, RecipeFile
from buildkit.sandbox import SmokeResult, run_smoke_test
from buildkit.targets.profile import ProfileRef

DEFAULT_SUITE = "smoke"
SUITES_FILE = "suites.toml"
SUITES_FORMAT = 1


class Suite(Table):
    script: RecipeFile
    requirements: tuple[Line, ...] = ()


class Suites(Table):
    """The file suites.toml, beside a recipe's smoke test."""

    format: Literal[1] = 1
    suites: dict[str, Suite]


def smoke_test(
    wheel: Path | str,
    profile: ProfileRef = "host",
    *,
    script: Path | None = None,
    suite: str = DEFAULT_SUITE,
    python: str | None = None,
    requirements: Sequence[str] = (),
    context: Context | None = None,
) -> SmokeResult:
    """Install a wheel in the target's sandbox, and run `script`, its recipe's test or an import.

    `suite` names another test of the recipe's, such as xgboost's `dask`.
    """
    wheel = Path(wheel)
    recipe = recipe_for_distribution(wheel.name.partition("-")[0])
    if suite.lower() != DEFAULT_SUITE:
        if script:
            raise InputError("Both a suite and a script were named.", "Leave one of them out.")
        chosen = _find_suite(recipe, suite, wheel)
        script, requirements = chosen.script, [*chosen.requirements, *requirements]
    elif script is None and recipe:
        script = recipe.smoke_test
    return run_smoke_test(
        wheel, profile, script=script, python=python, requirements=requirements, context=context
    )


def _find_suite(recipe: Recipe | None, name: str, wheel: Path) -> Suite:
    suites: dict[str, Suite] = {}
    if recipe and recipe.smoke_test and (file := recipe.smoke_test.with_name(SUITES_FILE)).exists():
        listed = documents.load(Suites, file, newest_format=SUITES_FORMAT).suites
        suites = {key.lower(): suite for key, suite in listed.items()}
    if name.lower() not in suites:
        raise InputError(
            f"There is no suite '{name}' for {wheel.name}.",
            f"{suggest(name, [DEFAULT_SUITE, *suites])} Or run your own test with --script.",
        )
    return suites[name.lower()]
