"""The commands that show profiles, recipes and the cache, and render a toolchain's files."""

import re
from enum import StrEnum
from typing import Annotated

import typer

from buildkit.cli import options
from buildkit.cli.options import Format, FormatOption, complete_profile, complete_source, option
from buildkit.cli.output import format_settings, print_result, reporting_context
from buildkit.core.errors import InputError

EXAMPLES = """
    buildkit profiles manylinux_2_28
    buildkit recipes xgboost
    buildkit render --profile manylinux_2_17 -o toolchain
    buildkit cache prune --max-size 20GB
"""


def profiles_command(
    name: Annotated[
        str | None, option("[NAME]", "Or its file.", autocompletion=complete_profile)
    ] = None,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """List the built-in profiles, or show one in full."""
    from buildkit.target.load import list_profiles, load_profile

    profiles = [load_profile(name)] if name else list_profiles()
    if name:
        lines = format_settings(profiles[0].model_dump(mode="json"))
    else:
        lines = (f"{each.name:<16} {each.description}" for each in profiles)
    print_result(output_format, "\n".join(lines), profiles=profiles)


def recipes_command(
    name: Annotated[
        str | None, option("[NAME]", "Or its folder.", autocompletion=complete_source)
    ] = None,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """List the built-in recipes, or show one in full."""
    from buildkit.recipe.catalog import list_recipes, load_recipe

    recipes = [load_recipe(name)] if name else list_recipes()
    tables = [recipe.model_dump(mode="json", exclude_unset=True) for recipe in recipes]
    rows = (f"{it.name:<10} {', '.join(it.versions):<15} {it.description}" for it in recipes)
    lines = format_settings(tables[0]) if name else rows
    print_result(output_format, "\n".join(lines), recipes=tables)


def render_command(
    profile: options.ProfileOption = options.DEFAULT_PROFILE,
    output: options.OutputOption = options.DEFAULT_OUTPUT,
    compute: options.ComputeOption = None,
    cuda: options.CudaOption = None,
    offline: options.OfflineOption = False,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Write toolchain files for CMake, Conan, Meson and the shell."""
    from buildkit.toolchain.render import render_toolchain

    gpus = options.joined(compute)
    with reporting_context(offline=offline) as context:
        files = vars(render_toolchain(profile, output, compute=gpus, cuda=cuda, context=context))
    print_result(output_format, "\n".join(map(str, files.values())), files=files)


class Action(StrEnum):
    SHOW = "show"
    PRUNE = "prune"
    VERIFY = "verify"


_TOTALS = {Action.SHOW: "in all", Action.PRUNE: "freed", Action.VERIFY: "damaged, and removed"}


def cache_command(
    action: Annotated[
        Action, option("[ACTION]", "show, prune or verify.", case_sensitive=False)
    ] = Action.SHOW,
    older_than: Annotated[
        float, option("--older-than DAYS", "Prune only what has been unused this long.", min=0)
    ] = 0,
    max_size: Annotated[
        str | None,
        option("--max-size SIZE", "Prune the oldest first, down to a size such as 20GB."),
    ] = None,
    everything: Annotated[
        bool, option("--all", "Prune toolchains, downloads and compiled files too.")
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
    lines = [f"{entry.bytes / 1e6:>8.0f} MB  {entry.path}" for entry in entries]
    lines.append(f"{sum(entry.bytes for entry in entries) / 1e6:>8.0f} MB  {_TOTALS[action]}")
    print_result(output_format, "\n".join(lines), entries=list(map(vars, entries)))


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT])(I?)B?|0", text.strip().upper(), re.ASCII)
    if not match:
        raise InputError(f"'{text}' is not a size.", "Write it like 500MB, 20G or 1.5GiB.")
    if not match[2]:
        return 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("KMGT".index(match[2]) + 1))
