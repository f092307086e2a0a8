"""Build native ML libraries for the machine they must run on, and show that they run there."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from buildkit.api import *  # noqa: F403


def __getattr__(name: str) -> object:
    """Import a public name on first use, with only the modules that it needs."""
    if name == "__all__":
        return sorted(_modules_by_name())
    if module := _modules_by_name().get(name):
        return globals().setdefault(name, getattr(import_module(module), name))
    if name.isalpha() and find_spec(f"{__name__}.{name}"):  # as in buildkit.explain.CAUSES
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module 'buildkit' has no attribute '{name}'")


def _modules_by_name() -> dict[str, str]:
    """Return the module of each public name. api.py is only read, as it imports all of them."""
    import ast
    from pathlib import Path

    statements = ast.parse(Path(__file__).with_name("api.py").read_bytes()).body
    imports = (each for each in statements if isinstance(each, ast.ImportFrom))
    return {alias.name: str(each.module) for each in imports for alias in each.names}
