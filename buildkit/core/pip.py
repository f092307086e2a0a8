"""Python packages, fetched by pip so that the user's index settings apply."""

import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from buildkit.core import entries, process
from buildkit.core.context import Context
from buildkit.core.errors import UnavailableError
from buildkit.core.inputs import Input
from buildkit.core.redaction import redact

_OTHER_FILE = re.compile(r"DO NOT MATCH THE HASHES.*\n\s+(\S+)")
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
    entries.hold(cache := context.folder("downloads", "pip"))
    with context.scratch() as scratch:
        env = process.clean_environment(
            TMPDIR=str(scratch),
            PIP_CACHE_DIR=str(cache),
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


def group_name(purpose: str, requirements: Sequence[str]) -> str:
    """What a lock file calls the packages that `requirements` resolve to."""
    return redact(f"{purpose}: {', '.join(requirements)}")


def asking_for(requirements: Sequence[str], pins: Sequence[Input], scratch: Path) -> list[str]:
    """pip's arguments for `requirements`, or for exactly `pins` if there are any."""
    if not pins:
        return ["--", *requirements]
    lines = [f"{pin.name}=={pin.version} --hash=sha256:{pin.digest}\n" for pin in pins]
    (listing := scratch / "pins.txt").write_text("".join(lines), "utf-8")
    return ["--require-hashes", "--no-deps", f"--requirement={listing}"]


def refuse_other_files(context: Context, failed: process.Completed) -> None:
    if context.ledger.pinned and (found := _OTHER_FILE.search(failed.output)):
        raise context.ledger.drift(f"the index has no file of {found[1]} with the pinned hash")


def install(
    context: Context, python: Path, requirements: Sequence[str], group: str, pins: Sequence[Input]
) -> list[Input]:
    """Install `requirements` for `python`, and tell which files that took."""
    context.require_network(", ".join(requirements))
    with context.scratch() as scratch:
        report = scratch / "report.json"
        arguments = ["install", "--no-compile", "--no-warn-script-location", f"--report={report}"]
        arguments += asking_for(requirements, pins, scratch)
        result = run_pip(context, arguments, python=python)
        if not result.ok:
            refuse_other_files(context, result)
            raise UnavailableError(
                f"pip cannot install {', '.join(requirements)}:\n{result.tail(8)}",
                "Check the network and pip's index settings (pip config list).",
            )
        installed = json.loads(report.read_bytes())["install"]
    return [
        Input(
            "python",
            group,
            canonicalize_name(each["metadata"]["name"]),
            each["metadata"]["version"],
            each["download_info"].get("archive_info", {}).get("hashes", {}).get("sha256", ""),
        )
        for each in installed
    ]
