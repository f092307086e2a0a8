"""Build native ML libraries for the machine they must run on, and show that they run there."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from buildkit.api import *  # noqa: F403


def __getattr__(name: str) -> object:
    """Load the public names on first use, so that the command line starts quickly."""
    if name == "__all__" or not name.startswith("_"):
        from importlib.util import find_spec

        if find_spec(f"{__name__}.{name}") is None:
            return getattr(import_module(f"{__name__}.api"), name)
    raise AttributeError(f"module 'buildkit' has no attribute '{name}'")
