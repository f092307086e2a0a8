"""Compare and format dotted versions, such as those of glibc, its symbols and Python."""

import re
from collections.abc import Iterable
from functools import lru_cache

Numbers = tuple[int, ...]

_DOTTED = re.compile(r"\d{1,4000}(\.\d{1,4000})*", re.ASCII)  # int() has a limit
_PATCHES = (*range(40), 99)  # no CPython has had more than 25


@lru_cache(maxsize=1024)
def version_key(version: str) -> Numbers:
    """Return a version as numbers that sort: (2, 17) for "2.17", and () for "PRIVATE"."""
    return tuple(map(int, version.split("."))) if _DOTTED.fullmatch(version) else ()


def dotted(version: Numbers) -> str:
    """Return "2.17" for (2, 17)."""
    return ".".join(map(str, version))


def newest_version(namespace: str, names: Iterable[str]) -> str | None:
    """Return the number of the newest name in a namespace: "2.17" for GLIBC_2.17."""
    prefix = f"{namespace}_"
    found = (version_key(each.removeprefix(prefix)) for each in names if each.startswith(prefix))
    return dotted(max(found, default=())) or None


def is_free_threaded(python: str) -> bool:
    return python.endswith("t")


def python_number(python: str) -> str:
    """Return "3.14" for both 3.14 and the free-threaded 3.14t."""
    return python.removesuffix("t")


def abi_tag(python: str) -> str:
    """Return the ABI tag of a Python's wheels, such as cp312, cp314t or cp37m."""
    is_old = version_key(python_number(python)) < (3, 8)
    return f"cp{python.replace('.', '')}{'m' if is_old else ''}"


def late_release(python: str) -> str:
    """Return a patch release so late that a limit such as ">=3.11.4" accepts it."""
    return f"{python_number(python)}.99"


def without_patch(python: str) -> str:
    """Return "3.11" for 3.11.2, and "3.14t" for 3.14.1t."""
    return re.sub(r"^(\d+\.\d+)\.\d+", r"\1", python)


def patch_releases(python: str) -> tuple[str, ...]:
    """Return the releases that a version may stand for: 3.11.2 alone, or for 3.11 each 3.11.N."""
    number = python_number(python)
    return (number,) if number.count(".") > 1 else tuple(f"{number}.{each}" for each in _PATCHES)


@lru_cache(maxsize=1024)
def allowed_releases(requires_python: str | None, releases: tuple[str, ...]) -> tuple[str, ...]:
    """Return those of Python's releases that a Requires-Python specifier accepts.

    As in pip, a malformed specifier accepts them all.
    """
    from packaging.specifiers import InvalidSpecifier, SpecifierSet  # slow, and seldom needed

    try:
        return tuple(SpecifierSet(requires_python or "").filter(releases))
    except InvalidSpecifier:
        return releases


def allows_python(requires_python: str | None, python: str, *, any_patch: bool = False) -> bool:
    """Return whether a Requires-Python specifier accepts a version such as 3.12.

    That means a late patch release, as buildkit runs; with `any_patch`, any one is enough.
    """
    releases = patch_releases(python) if any_patch else (late_release(python),)
    return bool(allowed_releases(requires_python, releases))
