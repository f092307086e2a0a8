"""`buildkit cache`: show, prune or verify the cache."""

import re
from enum import StrEnum
from typing import Annotated

import typer

from buildkit.cli.options import Format, FormatOption
from buildkit.cli.output import print_json, print_text
from buildkit.core.errors import InputError

EXAMPLE = "buildkit cache prune --max-size 20GB"


class Action(StrEnum):
    SHOW = "show"
    PRUNE = "prune"
    VERIFY = "verify"


_TOTALS = {Action.SHOW: "in all", Action.PRUNE: "freed", Action.VERIFY: "damaged, and removed"}


def command(
    action: Annotated[
        Action,
        typer.Argument(metavar="[ACTION]", case_sensitive=False, help="show, prune or verify."),
    ] = Action.SHOW,
    older_than: Annotated[
        float,
        typer.Option(metavar="DAYS", min=0, help="Prune only what has been unused this long."),
    ] = 0,
    max_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Prune the oldest first, down to a size such as 20GB."),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Prune toolchains, downloads and compiled files too.")
    ] = False,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Show, prune or verify the cache in BUILDKIT_HOME."""
    from buildkit.core.prune import cache_usage, prune_cache, verify_cache

    limit = None if max_size is None else _parse_size(max_size)
    if action is Action.PRUNE:
        entries = prune_cache(older_than, max_bytes=limit, everything=everything)
        if limit is not None and (left := sum(part.bytes for part in cache_usage())) > limit:
            kept = "in use or too recent" if everything else "in use, too recent, or left to --all"
            typer.echo(f"warning: {left / 1e6:.0f} MB remain, which are {kept}.", err=True)
    elif older_than or max_size or everything:
        raise InputError("These options are for pruning.", "Write: buildkit cache prune ...")
    else:
        entries = verify_cache() if action is Action.VERIFY else cache_usage()
    if output_format is Format.JSON:
        print_json(entries=[vars(entry) for entry in entries])
        return
    for entry in entries:
        print_text(f"{entry.bytes / 1e6:>8.0f} MB  {entry.path}")
    print_text(f"{sum(entry.bytes for entry in entries) / 1e6:>8.0f} MB  {_TOTALS[action]}")


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT])(I?)B?|0", text.strip().upper(), re.ASCII)
    if not match:
        raise InputError(f"'{text}' is not a size.", "Write it like 500MB, 20G or 1.5GiB.")
    if not match[2]:
        return 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("KMGT".index(match[2]) + 1))
