"""Showing a profile or a recipe as dotted keys."""

import json
from collections.abc import Mapping

from buildkit.cli.output import print_text


def print_settings(table: Mapping[str, object], prefix: str = "") -> None:
    for key, value in table.items():
        name = prefix + (key if key.isidentifier() else json.dumps(key))
        if isinstance(value, Mapping):
            print_settings(value, f"{name}.")
        elif value is not None:
            print_text(f"{name} = {json.dumps(value, ensure_ascii=False)}")
