"""Read a Poetry project: its poetry.lock, or else its own tables of dependencies and sources."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from poetry.core.constraints.version import Version, parse_constraint
from poetry.core.factory import Factory

from buildkit.core.errors import InputError
from buildkit.core.files import read_text
from buildkit.core.pyproject import Pyproject
from buildkit.core.toml import read_toml
from buildkit.core.versions import version_key
from buildkit.index.requirements import Line
from buildkit.index.uv_sources import git_url, with_subdirectory
from buildkit.network.settings import FIRST_INDEXES, PACKAGE_INDEXES, read_settings
from buildkit.wheelhouse.readers.reading import (
    Reading,
    check_known,
    display_path,
    index_address,
    reporting_malformed,
    stale_lock,
)

Table = Mapping[str, Any]

_NEWEST_LOCK = 2
_NEVER_LOCKED = ("pip", "setuptools", "wheel")  # before Poetry 1.2
_OLD_HASHED_KEYS = ("dependencies", "dev-dependencies", "source", "extras")
_HASHED_PROJECT_KEYS = ("requires-python", "dependencies", "optional-dependencies")


class PoetryProject:
    """The [tool.poetry] table of a pyproject.toml, as it applies to the target."""

    def __init__(self, reading: Reading, pyproject: Pyproject, folder: Path) -> None:
        self._reading, self._pyproject, self._folder = reading, pyproject, folder
        self._table = pyproject.table("tool", "poetry")
        self._where = display_path(folder / "pyproject.toml")
        groups = {name: it.get("dependencies", {}) for name, it in self._tables("group").items()}
        if legacy := self._table.get("dev-dependencies"):
            groups["dev"] = {**legacy, **groups.get("dev", {})}
        self._groups = groups

    @property
    def choices(self) -> set[str]:
        """The names of its extras and dependency groups."""
        return {*self._tables("extras"), *self._groups}

    @property
    def lists_dependencies(self) -> bool:
        return "dependencies" in self._table

    def limit_python(self) -> None:
        if python := self._table.get("dependencies", {}).get("python"):
            self._reading.limit_python(self._where, *_specifiers(python))

    def requirements(
        self, chosen: Collection[str], standard: Collection[str]
    ) -> Iterator[Requirement]:
        """Yield what its own tables require, with the `chosen` extras and groups.

        If [project] lists the dependencies, the main table only narrows those `standard` ones.
        """
        main = list(self._applying(self._table.get("dependencies", {}), chosen))
        if "dependencies" in self._pyproject.table("project"):
            main = [(name, entry) for name, entry in main if name in standard]
        listed = (it for name, it in self._tables("extras").items() if name in chosen)
        in_extras = {canonicalize_name(Requirement(it).name) for each in listed for it in each}
        for name, entry in (*main, *self._group_entries(chosen)):
            if entry.get("optional") and name not in (*in_extras, *standard):
                continue
            extras, versions = ",".join(entry.get("extras", ())), entry.get("version", "*")
            yield Requirement(f"{name}[{extras}]{_specifiers(versions)[-1]}")

    def follow_sources(self, chosen: Collection[str]) -> None:
        """Note the folder, repository or index that each dependency comes from."""
        reading, main = self._reading, self._applying(self._table.get("dependencies", {}), chosen)
        for name, entry in (*main, *self._group_entries(chosen)):
            if url := self._address(entry):
                reading.add_source(name, url, self._where)
            elif source := entry.get("source"):
                reading.set_option(PACKAGE_INDEXES, f"{name}={self._index(source)}")
            if entry.get("allow-prereleases"):
                reading.set_option("all-releases", name)

    def follow_indexes(self) -> None:
        """Note the indexes for any package. A primary one takes the place of the default index."""
        primary, supplemental = list[str](), list[str]()
        for source in self._table.get("source", ()):
            priority = source.get("priority", "secondary" if source.get("secondary") else "primary")
            if priority != "explicit":
                is_last = priority in ("supplemental", "secondary")
                (supplemental if is_last else primary).append(self._index(source["name"]))
        if supplemental:
            self._reading.set_option(FIRST_INDEXES, *(primary or [index_address(None)]))
        if last := supplemental or primary:
            self._reading.set_option("index-url", last[0])
            self._reading.set_option("extra-index-url", *last[1:])

    def read_lock(self, chosen: Sequence[str], roots: Iterable[Requirement]) -> None:
        """Add the locked packages that the target needs, with the `chosen` extras and groups.

        `roots` are the project's requirements, from which an older lock must be walked.
        """
        file = self._folder / "poetry.lock"
        where, lock = display_path(file), read_toml(file)
        with reporting_malformed(where, "Write it again with: poetry lock"):
            metadata, packages = lock["metadata"], lock.get("package", [])
            if int(str(metadata.get("lock-version", "1")).partition(".")[0]) > _NEWEST_LOCK:
                raise InputError(f"{where} has a newer format than buildkit reads.", "Export it.")
            if self._pyproject.data and metadata["content-hash"] != self._content_hash(
                file, metadata
            ):
                raise stale_lock(file, f"{self._where} has other dependencies", "poetry lock")
            self._reading.limit_python(where, *_specifiers(metadata["python-versions"]))
            if all("groups" in each for each in packages):
                groups = {canonicalize_name(it) for each in packages for it in each["groups"]}
                known = {*groups, *map(canonicalize_name, lock.get("extras", ()))}
                check_known(where, () if self._pyproject.data else chosen, known)
                needed = [each for each in packages if self._is_needed(each, chosen)]
            elif self._pyproject.data:
                needed = self._walk(file, packages, roots)
            else:
                fix = "Put that beside it, or lock again with Poetry 2."
                raise InputError(f"{where} cannot be read without its pyproject.toml.", fix)
            hashes = {str(canonicalize_name(k)): it for k, it in metadata.get("files", {}).items()}
            self._reading.wanted += (self._line(where, each, hashes) for each in needed)

    def _tables(self, key: str) -> dict[str, Any]:
        return {canonicalize_name(name): it for name, it in self._table.get(key, {}).items()}

    def _group_entries(self, chosen: Collection[str]) -> Iterator[tuple[str, Table]]:
        """Yield the name and the table of each dependency of those groups, and of included ones."""
        names, groups = list(chosen), self._tables("group")
        for name in names:  # which grows meanwhile
            included = map(canonicalize_name, groups.get(name, {}).get("include-groups", ()))
            names += [each for each in included if each not in names]
            yield from self._applying(self._groups.get(name, {}), chosen)

    def _applying(self, table: Table, extras: Collection[str]) -> Iterator[tuple[str, Table]]:
        """Yield those entries of a table of dependencies that are for the target."""
        for name, listed in table.items():
            for stated in listed if isinstance(listed, list) else [listed]:
                entry = stated if isinstance(stated, dict) else {"version": stated}
                limits = {
                    key: entry[key] for key in ("python", "platform", "markers") if key in entry
                }
                marker = Factory.create_dependency(name, limits).marker
                applies = not marker.is_empty() and self._reading.target.holds(str(marker), extras)
                if applies and name.lower() != "python":
                    yield canonicalize_name(name), entry

    def _address(self, entry: Table) -> str:
        """Return the URL of a dependency that comes from no index, or else nothing."""
        if "git" in entry:
            url = git_url(entry["git"], entry.get("rev") or entry.get("tag") or entry.get("branch"))
        elif path := entry.get("path") or entry.get("file"):
            url = Path(os.path.normpath(self._folder / path)).as_uri()
        else:
            url = entry.get("url", "")
        return url and with_subdirectory(url, entry.get("subdirectory"))

    def _index(self, name: str) -> str:
        """Return the address of one of the project's named sources."""
        urls = {"pypi": None} | {
            it["name"].lower(): it.get("url") for it in self._table.get("source", ())
        }
        if name.lower() not in urls:
            raise InputError(
                f"{self._where} names the source '{name}', and does not define it.", "Add it."
            )
        return index_address(urls[name.lower()], f"POETRY_HTTP_BASIC_{name}")

    def _content_hash(self, lock: Path, metadata: Table) -> str:
        """Return the content-hash that the version of Poetry which wrote the lock would compute."""
        if named := re.match(r"#.*Poetry (\d+\.\d+)", read_text(lock)):
            writer = version_key(named[1])
        else:
            writer = (2, 3) if metadata.get("lock-version") == "2.1" else (1, 0)
        stated, table = self._pyproject.table("project"), self._table
        project = {key: stated[key] for key in _HASHED_PROJECT_KEYS if key in stated}
        standard = {
            "project": writer >= (2, 0) and project,
            "dependency-groups": writer >= (2, 3) and self._pyproject.table("dependency-groups"),
        }
        own = {key: table[key] for key in (*_OLD_HASHED_KEYS, "group") if key in table}
        content: Table = dict.fromkeys(_OLD_HASHED_KEYS) | own
        if present := {key: value for key, value in standard.items() if value}:
            content = present | {"tool": {"poetry": own}}
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    def _is_needed(self, package: Table, chosen: Collection[str]) -> bool:
        """Return whether the target needs a package of a lock that has groups and markers."""
        markers = package.get("markers")
        return any(
            self._reading.target.holds(
                markers.get(group) if isinstance(markers, dict) else markers, chosen
            )
            for group in package["groups"]
            if group == "main" or canonicalize_name(group) in chosen
        )

    def _walk(
        self, file: Path, packages: Sequence[Table], roots: Iterable[Requirement]
    ) -> list[Table]:
        """Return the packages that `roots` lead to in a lock of Poetry 1, which has no markers."""
        pending: list[tuple[str, Table]] = [
            (canonicalize_name(it.name), {"version": str(it.specifier), "extras": it.extras})
            for it in roots
            if self._reading.target.holds(it.marker)
        ]
        limits: dict[str, list[Any]] = {}
        needed: dict[str, Table] = {}
        seen, own = set(), self._table.get("name") or self._pyproject.name
        for name, entry in pending:  # which grows meanwhile
            limits.setdefault(name, []).append(parse_constraint(entry.get("version") or "*"))
            named = [each for each in packages if canonicalize_name(each["name"]) == name]
            if not named and name in (*_NEVER_LOCKED, canonicalize_name(own)):
                continue
            if not (package := self._best(named, limits[name])):
                raise stale_lock(file, f"it has no {name} for this target", "poetry lock")
            needed[name] = package
            extras = frozenset(map(canonicalize_name, entry.get("extras", ())))
            if (key := (name, package["version"], extras)) not in seen:
                seen.add(key)
                pending += self._dependencies(package, extras)
        return list(needed.values())

    def _best(self, forks: Sequence[Table], limits: Sequence[Any]) -> Table | None:
        """Return the newest of a project's locked releases that suits the limits and the Python."""
        python = Version.parse(self._reading.target.releases[-1])
        fitting = (
            each
            for each in forks
            if all(limit.allows(Version.parse(each["version"])) for limit in limits)
            and (not forks[1:] or parse_constraint(each["python-versions"]).allows(python))
        )
        return max(fitting, key=lambda each: Version.parse(each["version"]), default=None)

    def _dependencies(self, package: Table, extras: Collection[str]) -> Iterator[tuple[str, Table]]:
        listed = (
            it
            for name, it in package.get("extras", {}).items()
            if canonicalize_name(name) in extras
        )
        optional = {
            canonicalize_name(it.replace("[", " ").split()[0]) for each in listed for it in each
        }
        for name, entry in self._applying(package.get("dependencies", {}), extras):
            if not entry.get("optional") or name in optional:
                yield name, entry

    def _line(self, where: str, package: Table, old_hashes: Table) -> Line:
        name, version = canonicalize_name(package["name"]), package["version"]
        files, source = package.get("files") or old_hashes.get(name, ()), package.get("source", {})
        hashes = frozenset(each["hash"].lower() for each in files)
        if (kind := source.get("type", "legacy")) == "legacy":
            if source:
                url = index_address(source["url"], f"POETRY_HTTP_BASIC_{source.get('reference')}")
                self._reading.set_option(PACKAGE_INDEXES, f"{name}={url}")
            elif self._table.get("source") and not read_settings().pip_flag("no-index"):
                # It is from the public index, whose place the project's sources may have taken.
                self._reading.set_option(PACKAGE_INDEXES, f"{name}={index_address(None)}")
            return Line(Requirement(f"{name}=={version}"), where, hashes, is_locked=True)
        key = {"directory": "path"}.get(kind, kind)
        ref = source.get("resolved_reference") or source.get("reference")
        url = self._address(
            {key: source["url"], "rev": ref, "subdirectory": source.get("subdirectory")}
        )
        return Line(Requirement(f"{name} @ {url}"), where, hashes, is_locked=True)


def _specifiers(constraint: str) -> list[str]:
    """Return a constraint such as "^1.2 || ^3" as standard specifiers, the lowest first."""
    alternatives = parse_constraint(constraint).flatten() if "|" in constraint else [constraint]
    dependencies = (Factory.create_dependency("any", str(each)) for each in alternatives)
    return [str(Requirement(each.base_pep_508_name).specifier) for each in dependencies]
