from typing import Annotated

import typer

from buildkit.cli.options import Format, FormatOption, complete_profile
from buildkit.cli.output import print_json, print_settings, print_text

EXAMPLE = "buildkit profiles manylinux_2_28"


def command(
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
        print_json(profiles=[profile.model_dump(mode="json") for profile in profiles])
    elif name:
        print_settings(profiles[0].model_dump(mode="json"))
    else:
        for profile in profiles:
            print_text(f"{profile.name:<16} {profile.description}")
