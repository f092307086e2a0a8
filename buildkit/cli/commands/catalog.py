"""The commands that show profiles and recipes, and render a profile's toolchain files."""

from typing import Annotated

import typer

from buildkit.cli.options import (
    DEFAULT_OUTPUT,
    DEFAULT_PROFILE,
    ComputeOption,
    CudaOption,
    Format,
    FormatOption,
    OfflineOption,
    OutputOption,
    ProfileOption,
    complete_profile,
    complete_source,
    joined,
)
from buildkit.cli.output import print_json, print_settings, print_text, reporting_context

EXAMPLE = """
    buildkit profiles manylinux_2_28
    buildkit recipes xgboost
    buildkit render --profile manylinux_2_17 -o toolchain
"""


def profiles_command(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="Or its file.", autocompletion=complete_profile),
    ] = None,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """List the built-in profiles, or show one in full."""
    from buildkit.target.load import list_profiles, load_profile

    profiles = [load_profile(name)] if name else list_profiles()
    if output_format is Format.JSON:
        print_json(profiles=profiles)
    elif name:
        print_settings(profiles[0].model_dump(mode="json"))
    else:
        for profile in profiles:
            print_text(f"{profile.name:<16} {profile.description}")


def recipes_command(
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


def render_command(
    profile: ProfileOption = DEFAULT_PROFILE,
    output: OutputOption = DEFAULT_OUTPUT,
    compute: ComputeOption = None,
    cuda: CudaOption = None,
    offline: OfflineOption = False,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Write toolchain files for CMake, Conan, Meson and the shell."""
    from buildkit.toolchain.render import render_toolchain

    with reporting_context(offline=offline) as context:
        files = vars(
            render_toolchain(profile, output, compute=joined(compute), cuda=cuda, context=context)
        )
    if output_format is Format.JSON:
        print_json(files=files)
    else:
        print_text("\n".join(map(str, files.values())))
