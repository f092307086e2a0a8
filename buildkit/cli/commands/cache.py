from enum import StrEnum
from typing import Annotated

import typer

from buildkit.cli.options import Format, FormatOption
from buildkit.cli.output import print_json, print_text


class Action(StrEnum):
    SHOW = "show"
    PRUNE = "prune"


def command(
    action: Annotated[Action, typer.Argument(case_sensitive=False)] = Action.SHOW,
    older_than: Annotated[
        float,
        typer.Option(metavar="DAYS", min=0, help="Prune only what has been unused this long."),
    ] = 0,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Show the sizes in BUILDKIT_HOME, or prune its build trees."""
    from buildkit.build.cache import cache_usage, prune_cache

    entries = prune_cache(older_than) if action is Action.PRUNE else cache_usage()
    if output_format is Format.JSON:
        print_json(entries=[vars(entry) for entry in entries])
        return
    for entry in entries:
        print_text(f"{entry.bytes / 1e6:>8.0f} MB  {entry.path}")
    total = sum(entry.bytes for entry in entries)
    print_text(f"{total / 1e6:>8.0f} MB  {'freed' if action is Action.PRUNE else 'in all'}")
