"""The tables of symbols in data/, which tools/symbol_tables.py writes."""

from functools import cache
from importlib.resources import files

from buildkit.core.versions import Numbers, version_key


def rows(file: str) -> list[list[str]]:
    text = files("buildkit.audit").joinpath("data", file).read_text("ascii")
    return [line.split() for line in text.splitlines() if line[:1] != "#"]


@cache
def versions_in(file: str) -> dict[str, Numbers]:
    """For a table whose rows start with the version that their names share."""
    return {name: version_key(version) for version, *names in rows(file) for name in names}
