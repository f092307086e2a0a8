"""A recipe's Python file, for what its data cannot say."""

import runpy
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from buildkit.builder.plan import Plan
from buildkit.core.errors import BuildkitError, InputError
from buildkit.toolchain.toolchain import Toolchain


@dataclass(frozen=True)
class Build:
    """What a hook is given."""

    plan: Plan
    toolchain: Toolchain
    source: Path
    """The CMake project, in the build's own copy of the tree."""
    folder: Path
    """CMake's build folder."""


@dataclass(frozen=True)
class NextStep:
    """The command that carries on from a built library, at the top of its source tree."""

    command: tuple[str, ...]
    variables: Mapping[str, str] = field(default_factory=dict)
    products: tuple[str, ...] = ()
    """Patterns of the files that it makes."""
    provided: tuple[str, ...] = ()
    """Patterns of the libraries that those get from elsewhere."""
    preparation: tuple[str, ...] = ()
    """A command to run first."""


def call_hook(plan: Plan, name: str, *arguments: object) -> Any:
    """None if the recipe has no such hook."""
    if not (file := plan.recipe.hooks):
        return None
    try:
        hook = runpy.run_path(str(file)).get(name)
        return hook(*arguments) if hook else None
    except (BuildkitError, OSError):
        raise
    except Exception as error:
        raise InputError(f"The hook {name} in {file} failed: {error!r}", "Correct it.") from error
