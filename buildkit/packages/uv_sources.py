"""Refusing an index's namesake of a package that a project's [tool.uv] places elsewhere.

buildkit does not follow that table, and anyone may publish a package of the same name.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.utils import canonicalize_name

from buildkit.core.documents import read_toml
from buildkit.core.errors import InputError
from buildkit.core.logins import without_login
from buildkit.core.network import read_settings
from buildkit.packages.request import Request

_KINDS = ("path", "git", "url", "index")


def check_from_index(names: Iterable[str], pyprojects: Iterable[Path], target: Request) -> None:
    """Fail if one of the projects places one of the packages `names` elsewhere for the target."""
    wanted, found = set(names), list[str]()
    for pyproject in dict.fromkeys(pyprojects):
        try:
            places = dict(_places(pyproject, target))
        except (AttributeError, LookupError, TypeError, ValueError):
            raise InputError(
                f"{pyproject} has a malformed [tool.uv] table.", "Correct it."
            ) from None
        found += (f"{name}: {places[name]}" for name in sorted(wanted & places.keys()))
    if found:
        raise InputError(
            "\n- ".join(
                [
                    "buildkit does not follow [tool.uv.sources], and does not take a package of "
                    "the same name from an index:",
                    *dict.fromkeys(found),
                ]
            ),
            "For a set, give it the lock from: uv export --format pylock.toml -o pylock.toml\n"
            "Or add each package by its place, as ./folder or 'NAME @ URL'. For the test of one "
            "wheel, give the package's wheel with --with.",
        )


def _places(pyproject: Path, target: Request) -> Iterator[tuple[str, str]]:
    """Yield each package's name and source. A project's own come last, and so win."""
    markers = target.markers if target.platforms else {"python_version": target.python.rstrip("t")}
    files = [*_workspace_root(pyproject), pyproject]
    tables = {file: _uv_table(file) for file in files}
    indexes = {it.get("name"): it["url"] for uv in tables.values() for it in uv.get("index", ())}
    for file, table in tables.items():
        for name, listed in table.get("sources", {}).items():
            for source in listed if isinstance(listed, list) else [listed]:
                if "marker" in source and not Marker(source["marker"]).evaluate(markers):
                    continue
                if "index" not in source or not _is_only_index(indexes.get(source["index"], "")):
                    stated = (f"{kind} = {source[kind]}" for kind in _KINDS if kind in source)
                    yield canonicalize_name(name), f"{next(stated, 'workspace')}, in {file}"


def _uv_table(pyproject: Path) -> Mapping[str, Any]:
    return dict(read_toml(pyproject).get("tool", {}).get("uv", {})) if pyproject.is_file() else {}


def _workspace_root(pyproject: Path) -> Iterator[Path]:
    """Yield the pyproject.toml of the project's workspace, if it is a member of one."""
    folder = pyproject.parent.resolve()
    for parent in folder.parents:
        with suppress(InputError, OSError):  # another project's file, which need not be readable
            workspace = _uv_table(root := parent / "pyproject.toml").get("workspace", {})
            members, excluded = (
                {it.resolve() for glob in workspace.get(key, ()) for it in _matching(parent, glob)}
                for key in ("members", "exclude")
            )
            if folder in members - excluded:
                yield root
                return


def _matching(folder: Path, pattern: str) -> Iterable[Path]:
    is_glob = any(sign in pattern for sign in "*?[") and not pattern.startswith("/")
    return folder.glob(pattern) if is_glob else [folder / pattern]


def _is_only_index(url: str) -> bool:
    """Whether pip's settings name that index and no other, so that no namesake can come."""
    from buildkit.packages.indexes import index_urls

    used = {without_login(each).rstrip("/") for each in index_urls(read_settings())}
    return used == {without_login(url).rstrip("/")}
