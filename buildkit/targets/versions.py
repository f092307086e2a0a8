"""Dotted versions."""

import re
from collections.abc import Iterable
from functools import lru_cache

Numbers = tuple[int, ...]

_DOTTED = re.compile(r"\d{1,4000}(\.\d{1,4000})*", re.ASCII)  # int() has a limit


@lru_cache(maxsize=1024)
def version_key(version: str) -> Numbers:
    """(2, 17) for "2.17", which so comes after 2.9, and nothing for a name such as "PRIVATE"."""
    return tuple(map(int, version.split("."))) if _DOTTED.fullmatch(version) else ()


def dotted(version: Numbers) -> str:
    return ".".join(map(str, version))


def newest_version(namespace: str, names: Iterable[str]) -> str | None:
    """The number of the newest in `names`, such as GLIBC_2.17, that belongs to `namespace`."""
    prefix = f"{namespace}_"
    found = (version_key(each.removeprefix(prefix)) for each in names if each.startswith(prefix))
    return dotted(max(found, default=())) or None
