"""Limit the size and nesting of text inputs. docs/reference/limits.md lists the limits."""

import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from buildkit.core.errors import InputError

TEXT_BYTES = 32 << 20
INDEX_PAGE_BYTES = 256 << 20
NESTING = 100
"""Of tables and lists, of a marker's parentheses, and of files that include each other."""
REQUIREMENTS = 20_000
REQUIREMENT_CHARACTERS = 4096
REQUIREMENTS_FILE_LINES = 500_000
LINE_CHARACTERS = 256 << 10
"""Of a requirement with all its hashes."""

# tomllib needs quadratic time and memory for a dotted key, so a long one is found beforehand.
_KEY_PART = r"""(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+"""
_LONG_KEY = re.compile(rf"(?m)(?:^|[{{,])[ \t\[]*+(?:{_KEY_PART}){{{NESTING}}}")


def exceeded(what: str | Path, limit: str) -> InputError:
    """Return the error for an input that has more than `limit`, such as "32 MiB"."""
    return InputError(
        f"{what} is beyond buildkit's limit of {limit}.",
        "Check that it is the right file, and that it is not damaged.",
    )


def read_limited(path: Path) -> bytes:
    """Return a text file's bytes. A pipe or a device states no size, so this counts as it reads."""
    content = bytearray()
    with path.open("rb") as file:
        while chunk := file.read(1 << 16):
            content += chunk
            if len(content) > TEXT_BYTES:
                raise exceeded(path, f"{TEXT_BYTES >> 20} MiB for a text file")
    return bytes(content)


def parse_json(text: str | bytes, where: str | Path) -> Any:
    """Parse JSON within the limit on nesting. Malformed text raises ValueError."""
    return _parse(lambda: json.loads(text), where)


def parse_toml(text: str, where: str | Path) -> dict[str, Any]:
    """Parse TOML within the limit on nesting. Malformed text raises ValueError."""
    if _LONG_KEY.search(text):
        raise too_deep(where)
    return dict(_parse(lambda: tomllib.loads(text), where))


def too_deep(what: str | Path) -> InputError:
    """Return the error for an input that is nested too deeply."""
    return exceeded(what, f"{NESTING} levels of nesting")


def _parse(parser: Callable[[], Any], where: str | Path) -> Any:
    try:
        level = [document := parser()]
    except RecursionError:
        raise too_deep(where) from None
    for _ in range(NESTING + 1):
        tables = [each.values() for each in level if isinstance(each, dict)]
        lists = [each for each in level if isinstance(each, list)]
        level = [inner for each in (*tables, *lists) for inner in each]
    if level:
        raise too_deep(where)
    return document
