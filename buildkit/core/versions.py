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


def is_free_threaded(python: str) -> bool:
    return python.endswith("t")


def python_number(python: str) -> str:
    """3.14 for both 3.14 and the free-threaded 3.14t."""
    return python.removesuffix("t")


def abi_tag(python: str) -> str:
    is_old = version_key(python_number(python)) < (3, 8)
    return f"cp{python.replace('.', '')}{'m' if is_old else ''}"


def late_release(python: str) -> str:
    """Stands for the patch release that will be used, which ">=3.11.4" accepts."""
    return f"{python_number(python)}.99"
