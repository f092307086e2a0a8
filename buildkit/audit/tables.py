"""Read the data files that ship with the audit and explain.

tools/symbol_tables.py writes the tables of symbols, which are the text files in data/.
"""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

from buildkit.core.versions import Numbers, version_key

TOML_FORMAT = 1


def read_toml(package: str, file: str) -> dict[str, Any]:
    """Return the contents of a TOML file in one of buildkit's packages."""
    document = tomllib.loads(files(package).joinpath(file).read_text("utf-8"))
    if document.pop("format", None) != TOML_FORMAT:
        raise ValueError(f"{file} in {package} is not in format {TOML_FORMAT}")
    return document


def rows(file: str) -> list[list[str]]:
    """Return the words on each line of a table of symbols, without its comments."""
    text = files("buildkit.audit").joinpath("data", file).read_text("ascii")
    return [line.split() for line in text.splitlines() if line[:1] != "#"]


@cache
def versions_in(file: str) -> dict[str, Numbers]:
    """Return the version of each name, from a table whose rows start with a version."""
    return {name: version_key(version) for version, *names in rows(file) for name in names}
