"""Python packages, fetched by pip so that the user's index settings apply."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import UnavailableError

_CONFIG_VARIABLES = ("HOME", "XDG_CONFIG_HOME", "XDG_CONFIG_DIRS")
# These would send an installation somewhere else, or refuse it.
_OVERRIDES = {"PIP_USER": "0", "PIP_REQUIRE_VIRTUALENV": "0", "PIP_REQUIRE_HASHES": "0"}


def run_pip(
    context: Context, arguments: Sequence[str | Path], *, python: Path | None = None
) -> process.Completed:
    """Run buildkit's pip, on behalf of `python` if given."""
    settings = {
        key: value
        for key, value in os.environ.items()
        if key in _CONFIG_VARIABLES or key.startswith("PIP_")
    }
    with context.scratch() as scratch:
        env = process.clean_environment(
            TMPDIR=str(scratch),
            PIP_CACHE_DIR=str(context.folder("downloads", "pip")),
            PIP_DISABLE_PIP_VERSION_CHECK="1",
            PIP_ROOT_USER_ACTION="ignore",
            PIP_NO_INPUT="1",
        )
        interpreter = ["--python", str(python)] if python else []
        return process.run(
            [sys.executable, "-P", "-m", "pip", *interpreter, *arguments],
            env=settings
            | env
            | _OVERRIDES
            | process.network_environment()
            | process.import_environment(),
        )


def install(
    context: Context, python: Path, requirements: Sequence[str], *options: str | Path
) -> None:
    """Install `requirements` for `python`, with further options of `pip install`."""
    context.require_network(", ".join(requirements))
    arguments = ["install", "--no-compile", "--no-warn-script-location", *options]
    result = run_pip(context, [*arguments, "--", *requirements], python=python)
    if not result.ok:
        raise UnavailableError(
            f"pip cannot install {', '.join(requirements)}:\n{result.tail(8)}",
            "Check the network and pip's index settings (pip config list).",
        )
