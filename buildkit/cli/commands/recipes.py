from typing import Annotated

import typer

from buildkit.cli.options import Format, FormatOption, complete_source
from buildkit.cli.output import print_json, print_settings, print_text

EXAMPLE = "buildkit recipes xgboost"


def command(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="Or its folder.", autocompletion=complete_source),
    ] = None,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """List the built-in recipes, or show one in full."""
    from buildkit.recipe.catalog import list_recipes, load_recipe

    recipes = [load_recipe(name)] if name else list_recipes()
    tables = [recipe.model_dump(mode="json", exclude_unset=True) for recipe in recipes]
    if output_format is Format.JSON:
        print_json(recipes=tables)
    elif name:
        print_settings(tables[0])
    else:
        for recipe in recipes:
            print_text(f"{recipe.name:<10} {', '.join(recipe.versions):<15} {recipe.description}")
