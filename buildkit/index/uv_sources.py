"""Refuse to take a package from an index if a project's [tool.uv] gives it another source.

buildkit does not follow that table, and anyone may publish a package of the same name.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.utils import canonicalize_name

from buildkit.core.errors import InputError
from buildkit.core.pyproject import Pyproject
from buildkit.index.request import ResolveRequest
from buildkit.network.settings import read_settings, without_login

_KINDS = ("path", "git", "url", "index")
_EXPORT = "uv export --format pylock.toml -o pylock.toml"


def check_from_index(
    names: Iterable[str],
    pyprojects: Iterable[Path],
    target: ResolveRequest,
    chosen: Collection[str] | None = None,
) -> None:
    """Fail if one of the projects places one of the packages `names` elsewhere for the target.

    `chosen` are the extras and dependency groups in use. If they are not known, all count.
    """
    wanted, found = set(names), list[str]()
    for pyproject in dict.fromkeys(pyprojects):
        with _reporting_malformed(pyproject):
            sources = dict(_sources(pyproject, target, chosen))
        found += (f"{name}: {sources[name]}" for name in sorted(wanted & sources.keys()))
    if found:
        raise InputError(
            "buildkit does not follow [tool.uv.sources], and does not take a package of the same "
            "name from an index:" + "".join(f"\n- {each}" for each in dict.fromkeys(found)),
            f"For a set, give the lock from: {_EXPORT}\n"
            "Or add each package by its place, as ./folder or 'NAME @ URL'. For the test of one "
            "wheel, give the package's wheel with --with.",
        )


def check_indexes_known(pyprojects: Iterable[Path]) -> None:
    """Fail if a project gets its packages from an index that pip's settings do not name."""
    from buildkit.index.client import public_index

    known = _pips_indexes()
    for pyproject in dict.fromkeys(pyprojects) if known else ():
        with _reporting_malformed(pyproject):
            urls = list[str]()
            for table in map(_uv_table, (*_workspace_root(pyproject), pyproject)):
                urls += (it["url"] for it in table.get("index", ()) if not it.get("explicit"))
                urls += filter(None, [table.get("index-url"), *table.get("extra-index-url", ())])
            usable = {*known, _normalize_url(public_index())}
            unknown = [each for each in urls if _normalize_url(each) not in usable]
        if unknown:
            raise InputError(
                f"{pyproject} uses the index {unknown[0]} of [tool.uv], which buildkit does not "
                "follow. Another index may have a stranger's package of the same name.",
                f"Name it in PIP_INDEX_URL or PIP_EXTRA_INDEX_URL, or use the lock of: {_EXPORT}",
            )


@contextmanager
def _reporting_malformed(pyproject: Path) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise InputError(f"{pyproject} has a malformed [tool.uv] table.", "Correct it.") from None


def _sources(
    pyproject: Path, target: ResolveRequest, chosen: Collection[str] | None
) -> Iterator[tuple[str, str]]:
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
                only_for = source.get("extra") or source.get("group")
                if only_for and chosen is not None and canonicalize_name(only_for) not in chosen:
                    continue
                index = indexes.get(source["index"]) if "index" in source else None
                is_only_index = index and _pips_indexes() == {_normalize_url(index)}
                if not is_only_index:
                    stated = (f"{kind} = {source[kind]}" for kind in _KINDS if kind in source)
                    yield canonicalize_name(name), f"{next(stated, 'workspace')}, in {file}"


def _uv_table(pyproject: Path) -> Mapping[str, Any]:
    return Pyproject.read(pyproject).table("tool", "uv")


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


def _pips_indexes() -> set[str]:
    # Only here, since a build with a warm cache should not wait for the HTTP client to load.
    from buildkit.index.client import index_urls

    return set(map(_normalize_url, index_urls(read_settings())))


def _normalize_url(url: str) -> str:
    return without_login(url).rstrip("/")
