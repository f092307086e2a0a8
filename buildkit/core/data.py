"""The built-in profiles, recipes and templates."""

from pathlib import Path
from typing import Literal

_PACKAGE = Path(__file__).resolve().parent.parent


def data_folder(name: Literal["profiles", "recipes", "toolchains"]) -> Path:
    """They ship inside the installed package, and lie beside it in a checkout."""
    installed = _PACKAGE / "data" / name
    return installed if installed.is_dir() else _PACKAGE.parent / name
