"""The names that a shell offers. This runs at each press of Tab, so it parses no file."""

from collections.abc import Iterable
from pathlib import Path

from buildkit.core.data import data_folder


def complete_profile(incomplete: str) -> list[str]:
    return _with_files(incomplete, (each.stem for each in data_folder("profiles").glob("*.toml")))


def complete_source(incomplete: str) -> list[str]:
    recipes = data_folder("recipes").glob("*/recipe.toml")
    return _with_files(incomplete, (each.parent.name for each in recipes))


def _with_files(incomplete: str, names: Iterable[str]) -> list[str]:
    """A shell looks for files only when it is offered nothing, so an offer must include them."""
    if not (offered := {name for name in names if name.startswith(incomplete)}):
        return []
    files = (each for each in Path().glob(f"{incomplete}*") if not each.name.startswith("."))
    return sorted(offered | {each.name + "/" * each.is_dir() for each in files})
