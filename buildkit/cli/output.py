"""Writing results to standard output."""

import json
import re
from collections.abc import Mapping

import typer

from buildkit.core.redaction import redact

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that a file's name cannot drive the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def print_text(text: str) -> None:
    typer.echo(printable(redact(text)))


def print_json(**fields: object) -> None:
    typer.echo(redact(json.dumps({"schema": 1, **fields}, indent=2, default=str)))


def print_settings(table: Mapping[str, object], prefix: str = "") -> None:
    """Show a profile or a recipe as dotted keys."""
    for key, value in table.items():
        name = prefix + (key if key.isidentifier() else json.dumps(key))
        if isinstance(value, Mapping):
            print_settings(value, f"{name}.")
        elif value is not None:
            print_text(f"{name} = {json.dumps(value, ensure_ascii=False)}")
