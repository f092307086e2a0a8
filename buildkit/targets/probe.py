"""Describing a machine as a profile. One shell script does it, wherever it runs."""

import json
import os
import tomllib
from importlib.resources import files
from pathlib import Path

from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import InputError, UnavailableError
from buildkit.targets.profile import Profile

_WARNING = "probe: "


def probe_script() -> str:
    """The POSIX shell script that prints the profile of the machine that it runs on."""
    return files("buildkit.targets").joinpath("probe.sh").read_text("utf-8")


def probe_machine(
    python: Path | str | None = None, *, timeout: float = 60.0, context: Context | None = None
) -> Profile:
    """The profile of this machine, with `python` or else the first Python 3 on PATH."""
    argv = ["/bin/sh", "-c", probe_script(), "probe", python or ""]
    finished = process.run(argv, env=os.environ, timeout=timeout)
    if finished.timed_out:
        raise UnavailableError(
            f"The probe did not end within {timeout:g} seconds.",
            "See whether nvidia-smi hangs, or raise --timeout.",
        )
    return parse_probe(finished, context or Context())


def parse_probe(finished: process.Completed, context: Context, node: str = "") -> Profile:
    """The profile in the script's output. Its warnings go to `context`."""
    lines = finished.output.splitlines()
    warnings = [line.removeprefix(_WARNING) for line in lines if line.startswith(_WARNING)]
    if finished.returncode == InputError.exit_code and warnings:
        raise InputError(f"{warnings[-1]}.", "Name a Python executable with --python.")
    if not finished.ok:
        raise UnavailableError(
            f"The probe failed: {warnings[-1] if warnings else finished.tail(5)}.",
            "Write the profile by hand; 'buildkit profiles NAME' shows its keys.",
        )
    for warning in warnings:
        context.warn(f"{node}: {warning}" if node else warning)
    # A broken LD_PRELOAD or locale makes every program that the script starts complain.
    settings = (
        line for line in lines if line[:1] == "[" or line.partition(" = ")[0].isidentifier()
    )
    return Profile.model_validate(tomllib.loads("\n".join(settings)))


def format_profile(profile: Profile) -> str:
    """The keys that a profile states, as a TOML file."""
    stated = profile.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    tables = {name: stated.pop(name) for name in list(stated) if isinstance(stated[name], dict)}
    blocks = [
        _lines(stated),
        *(f"[{name}]\n{_lines(keys)}" for name, keys in tables.items() if keys),
    ]
    return "\n".join(blocks)


def _lines(keys: dict[str, object]) -> str:
    """As probe.sh prints them, with each list on one line, which tomli-w would not keep."""
    return "".join(f"{key} = {json.dumps(keys[key], ensure_ascii=False)}\n" for key in keys)
