"""Read where a project's [tool.uv] table places its packages.

A set follows that table. Where it cannot be followed, as in the test of one wheel, no index may
supply such a package, since anyone may publish one of the same name.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from buildkit.core.errors import InputError
from buildkit.core.pyproject import Pyproject
from buildkit.core.toml import read_toml
from buildkit.index.request import ResolveRequest
from buildkit.network.settings import BUILD_LIMITS, PACKAGE_INDEXES, read_settings, without_login


@dataclass(frozen=True)
class Source:
    """Where one package comes from: an address as pip writes it, or an entry of `index`.

    It has neither if it names an index or a member that does not exist.
    """

    description: str
    url: str = ""
    index: Mapping[str, Any] | None = None
    is_virtual: bool = False
    """Whether it is a folder with `package = false`, of which uv installs only the dependencies."""


@dataclass(frozen=True)
class UvProject:
    """A project as uv sees it, with the workspace that it may belong to."""

    pyproject: Pyproject
    folder: Path

    @classmethod
    def in_folder(cls, folder: Path) -> "UvProject":
        return cls(Pyproject.in_folder(folder), folder.resolve())

    @cached_property
    def table(self) -> Mapping[str, Any]:
        """Its [tool.uv] table, over which the settings of a uv.toml beside it win."""
        own = read_toml(file) if (file := self.folder / "uv.toml").is_file() else {}
        return {**self.pyproject.table("tool", "uv"), **own}

    @cached_property
    def members(self) -> list["UvProject"]:
        """The other projects of the workspace whose root this is."""
        return list(map(UvProject.in_folder, sorted(self._member_folders())))

    @cached_property
    def root(self) -> "UvProject":
        """The root of its workspace, or else the project itself."""
        for parent in self.folder.parents:
            with suppress(InputError, OSError):  # another project's file need not be readable
                if self.folder in (other := UvProject.in_folder(parent))._member_folders():
                    return other
        return self

    @property
    def indexes(self) -> list[dict[str, Any]]:
        """The entries of `index`, its own before its workspace's, each with an absolute URL."""
        return [
            {**entry, "url": each.address(entry["url"])}
            for each in ([self] if self.root is self else [self, self.root])
            for entry in each.table.get("index", ())
        ]

    def address(self, place: str) -> str:
        """Return a URL as it is, and a path, which starts at the project, as a file: URL."""
        return place if "://" in place else Path(os.path.normpath(self.folder / place)).as_uri()

    def sources(self, target: ResolveRequest, chosen: Collection[str] | None) -> dict[str, Source]:
        """Return each package's source for the target, by its name.

        `chosen` are the extras and dependency groups in use. If they are not known, all count.
        """
        if self.root.table.get("no-sources"):
            return {}
        ignored = set(map(canonicalize_name, self.root.table.get("no-sources-package", ())))
        choices = [chosen] if chosen is not None else [(), self.pyproject.extras]
        found = {}
        for project in (self.root, self):  # its own win
            for name, listed in project.table.get("sources", {}).items():
                for entry in listed if isinstance(listed, list) else [listed]:
                    only_for = canonicalize_name(entry.get("extra") or entry.get("group") or "")
                    is_chosen = not only_for or chosen is None or only_for in chosen
                    if is_chosen and any(target.holds(entry.get("marker"), it) for it in choices):
                        found[str(canonicalize_name(name))] = project._source(name, entry)
        return {name: source for name, source in found.items() if name not in ignored}

    def _source(self, name: str, entry: Mapping[str, Any]) -> Source:
        kinds = (
            f"{kind} = {entry[kind]}" for kind in ("index", "path", "git", "url") if kind in entry
        )
        description = f"{next(kinds, 'the workspace')}, in {self.pyproject}"
        if "index" in entry:
            named = (each for each in self.indexes if each.get("name") == entry["index"])
            return Source(description, index=next(named, None))
        if entry.get("workspace"):
            for member in (self.root, *self.root.members):
                if canonicalize_name(member.pyproject.name) == canonicalize_name(name):
                    return member._as_source(description, entry)
            return Source(f"{description}, which has no such member")
        if "path" in entry:
            folder = Path(os.path.normpath(self.folder / entry["path"]))
            with suppress(InputError):  # its backend reports that, if it is needed
                return UvProject(Pyproject.in_folder(folder), folder)._as_source(description, entry)
            return Source(description, folder.as_uri())
        ref = entry.get("rev") or entry.get("tag") or entry.get("branch")
        url = git_url(entry["git"], ref) if "git" in entry else entry["url"]
        return Source(description, with_subdirectory(url, entry.get("subdirectory")))

    def _as_source(self, description: str, entry: Mapping[str, Any]) -> Source:
        is_package = entry.get("package", self.table.get("package", True))
        return Source(description, self.folder.as_uri(), is_virtual=not is_package)

    def _member_folders(self) -> set[Path]:
        def matching(pattern: str) -> Iterable[Path]:
            is_glob = any(sign in pattern for sign in "*?[") and not pattern.startswith("/")
            return self.folder.glob(pattern) if is_glob else [self.folder / pattern]

        workspace = self.pyproject.table("tool", "uv", "workspace")
        members, excluded = (
            {each.resolve() for pattern in workspace.get(key, ()) for each in matching(pattern)}
            for key in ("members", "exclude")
        )
        return {
            it for it in members - excluded - {self.folder} if (it / "pyproject.toml").is_file()
        }


def git_url(repository: str, ref: str | None) -> str:
    """Return a repository's address as a requirement has it. It may be given as user@host:path."""
    repository = re.sub(r"^([\w.-]+@[\w.-]+):/?", r"ssh://\1/", repository.removeprefix("git+"))
    return f"git+{repository.replace(' ', '%20')}{f'@{ref}' if ref else ''}"


def with_subdirectory(url: str, subdirectory: str | None) -> str:
    return f"{url}#subdirectory={subdirectory}" if subdirectory else url


def check_from_index(
    names: Iterable[str], pyprojects: Iterable[Path], target: ResolveRequest
) -> None:
    """Fail if one of the projects places one of the packages `names`, from an index, elsewhere."""
    wanted = set(names)
    if found := [each for file in pyprojects for each in _misplaced(wanted, file, target)]:
        raise InputError(
            "[tool.uv.sources] cannot be followed here, and a package of the same name is not "
            "taken from an index:" + "".join(f"\n- {each}" for each in dict.fromkeys(found)),
            "For a set, add each package by its place, as ./folder or 'NAME @ URL', or give a "
            "uv.lock. For the test of one wheel, give the package's wheel with --with.",
        )


def _misplaced(names: Collection[str], pyproject: Path, target: ResolveRequest) -> Iterator[str]:
    """Yield those of the packages whose source the settings in force do not lead to."""
    try:
        sources = UvProject.in_folder(pyproject.parent).sources(target, None)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise InputError(f"{pyproject} has a malformed [tool.uv] table.", "Correct it.") from None
    for name in sorted(sources.keys() & names):
        if not _is_followed(name, source := sources[name]):
            yield f"{name}: {source.description}"


def _is_followed(name: str, source: Source) -> bool:
    # Only here, since a build with a warm cache should not wait for the HTTP client to load.
    from buildkit.index.client import index_urls

    settings = read_settings()
    if not source.index:
        return f"\n{name} @ " in f"\n{settings.pip.get(BUILD_LIMITS, '')}"
    asked = {without_login(each).rstrip("/") for each in index_urls(settings)}
    is_only_index = asked == {without_login(source.index["url"]).rstrip("/")}
    return is_only_index or name in settings.by_package(PACKAGE_INDEXES)
