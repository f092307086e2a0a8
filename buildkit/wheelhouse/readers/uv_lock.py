"""Read a uv.lock as it stands, and notice when it does not match its pyproject.toml files.

uv's exporter chooses the packages, since it knows the lock's forks and conflicts. Their files come
from the lock itself: the export as pylock.toml would download each file that has no hash.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from unearth import Link
from uv import find_uv_bin

from buildkit.core import process
from buildkit.core.errors import InputError
from buildkit.core.toml import read_toml
from buildkit.index.requirements import Line
from buildkit.index.uv_sources import Source, UvProject, git_url, with_subdirectory
from buildkit.network.settings import without_login
from buildkit.wheelhouse.readers.reading import (
    Reading,
    check_known,
    display_path,
    reporting_malformed,
    stale_lock,
)
from buildkit.wheelhouse.readers.uv_project import listed_requirements, unscoped

Table = Mapping[str, Any]
_Need = tuple[str, frozenset[str], SpecifierSet | str]
"""A requirement for comparing: its name, its extras, and its versions or its place."""

_FOLDERS = ("editable", "directory", "virtual")
_MANIFEST = {"overrides": "override-dependencies", "constraints": "constraint-dependencies"}


def read_uv_lock(
    reading: Reading, project: UvProject, chosen: Sequence[str], *, with_project: bool
) -> None:
    """Add what `uv sync --no-default-groups` installs for a project, with the `chosen` extras.

    A workspace's root that needs nothing itself stands for all of its members.
    """
    root, file = project.root, project.root.folder / "uv.lock"
    where, lock = display_path(file), read_toml(file)
    with reporting_malformed(where, "Write it again with: uv lock"):
        packages = lock["package"] if "version" in lock and "package" in lock else []
        reading.limit_python(where, lock.get("requires-python", ""))
        reading.check_environments(where, lock.get("supported-markers", ()))
        local = {place: each for each in packages if (place := _local_path(root, each))}
        if difference := next(_differences(reading, root, lock, local, chosen), ""):
            raise stale_lock(file, difference, "uv lock")
        own, names = local.get(project.folder, {}), lock.get("manifest", {}).get("members", ())
        is_whole = project is root and names and not own.get("dependencies")
        selected = [each for each in local.values() if each["name"] in names] if is_whole else [own]
        options = ["--all-packages"] if is_whole else [f"--package={own['name']}"] if own else []
        options += _choice_options(where, lock, selected, chosen)
        logins = dict(_repository_logins(reading, [root.folder, *local]))
        for start, marker, hashes in _export(root, where, options):
            if reading.target.holds(marker):
                line = _line(root, where, packages, local, start, hashes)
                if (url := line.requirement.url) and (login := logins.get(_repository(url))):
                    line.requirement.url = without_login(url).replace("://", f"://{login}@", 1)
                if with_project or line.requirement.url != project.folder.as_uri():
                    reading.wanted.append(line)


def _local_path(root: UvProject, package: Table) -> Path | None:
    source = package["source"]
    place = next((source[kind] for kind in (*_FOLDERS, "path") if kind in source), None)
    return (root.folder / place).resolve() if place else None


def _repository_logins(reading: Reading, folders: Iterable[Path]) -> Iterator[tuple[str, str]]:
    """Yield each repository that the projects name with a login, which uv keeps out of its lock."""
    for project in map(UvProject.in_folder, folders):
        pyproject = project.pyproject
        texts = chain(pyproject.dependencies or (), *pyproject.extras.values())
        urls = [each.url for each in project.sources(reading.target, None).values()]
        for url in (*urls, *(Requirement(each).url or "" for each in texts)):
            if url.startswith("git+http") and (login := urlsplit(url).netloc.rpartition("@")[0]):
                yield _repository(url), login


def _repository(url: str) -> str:
    """Return the address of a repository without its login, revision and subdirectory."""
    return re.split("[@#]", without_login(url))[0].rstrip("/").removesuffix(".git")


def _choice_options(
    where: str, lock: Table, projects: Sequence[Table], chosen: Sequence[str]
) -> list[str]:
    """Return uv's options for the extras and dependency groups in brackets."""
    extras, groups = set[str](), set(lock.get("manifest", {}).get("dependency-groups", ()))
    for project in projects:
        stated = project.get("metadata", {})
        extras.update(project.get("optional-dependencies", ()), stated.get("provides-extras", ()))
        groups.update(stated.get("requires-dev", ()))
    check_known(where, chosen, extras | groups)
    kinds = {"--extra": extras, "--group": groups}
    return [f"{option}={name}" for name in chosen for option in kinds if name in kinds[option]]


def _export(
    root: UvProject, where: str, options: Sequence[str]
) -> Iterator[tuple[str, str, frozenset[str]]]:
    """Yield each exported package's pin or place, its marker and its hashes."""
    alone = ("--frozen", "--offline", "--no-config", "--no-cache", "--color=never")
    plain = ("--no-header", "--no-annotate", "--no-editable", "--no-default-groups")
    argv = [find_uv_bin(), "export", *alone, *plain, *options]
    result = process.run(argv, env=process.clean_environment(UV_NO_PROGRESS="1"), cwd=root.folder)
    if not result.ok:
        raise InputError(
            f"uv cannot read {where}:\n{result.tail(8)}",
            "Correct that. A lock from a newer uv needs a newer uv in buildkit's environment.",
        )
    for text in result.output.replace("\\\n", "").splitlines():
        if not re.match(r"\s|$|warning:|hint:", text):
            requirement, *hashes = map(str.strip, text.split(" --hash="))
            start, _, marker = requirement.partition(" ; ")
            yield start, marker, frozenset(hashes)


def _line(
    root: UvProject,
    where: str,
    packages: Sequence[Table],
    local: Mapping[Path, Table],
    start: str,
    hashes: frozenset[str],
) -> Line:
    """Return an exported package as a line, with what the lock tells of it."""
    if not re.match(r"[\w.-]+(==| @ (?!file:))", start):
        place = start.rpartition(" @ ")[2]
        path = Link(place).file_path if place.startswith("file:") else root.folder / place
        package = local[path := path.resolve()]
        wanted = Requirement(f"{package['name']} @ {path.as_uri()}")
        return Line(wanted, where, hashes, is_locked=True)
    wanted = Requirement(start)
    if wanted.url:
        return Line(wanted, where, hashes, is_locked=True)
    links = (
        Link(
            file.get("url") or root.address(f"{package['source']['registry']}/{file['path']}"),
            hashes=dict([file["hash"].split(":")]) if "hash" in file else None,
        )
        for package in packages
        if "registry" in package["source"] and start == f"{package['name']}=={package['version']}"
        for file in filter(None, (*package.get("wheels", ()), package.get("sdist")))
        if not hashes or file.get("hash") in hashes
    )
    return Line(wanted, where, hashes, links=tuple(links), is_locked=True)


def _differences(
    reading: Reading,
    root: UvProject,
    lock: Table,
    local: Mapping[Path, Table],
    chosen: Collection[str],
) -> Iterator[str]:
    """Yield what the project files ask of the target, and the lock was not made for.

    `uv lock --check` cannot tell: it needs the network, the index settings that the lock was made
    with and a Python that suits it, and it may run the projects' code.
    """
    if not root.pyproject.data:
        return
    manifest = lock.get("manifest", {})
    for member in (root, *root.members):
        name = canonicalize_name(member.pyproject.name)
        if name and name != local.get(member.folder, {}).get("name"):
            yield f"it lacks the project {name}"
    for key, table_key in _MANIFEST.items():
        stated = map(Requirement, listed_requirements(root.pyproject, table_key, with_scoped=True))
        now = _stated(reading, stated, root.sources(reading.target, ()), ())
        yield from _changes(
            f"{table_key} of [tool.uv]", now, _locked(reading, unscoped(manifest.get(key, ())), ())
        )
    excluded = listed_requirements(root.pyproject, "exclude-dependencies", with_scoped=True)
    if set(map(canonicalize_name, excluded)) != set(unscoped(manifest.get("excludes", ()))):
        yield "exclude-dependencies of [tool.uv] has changed"
    projects: dict[Path, Table] = {root.folder: {}, **local}  # a root need not be a project
    for folder, package in projects.items():
        if folder.is_dir():
            stated = package.get("metadata", {})
            groups = (
                stated.get("requires-dev", {}) if package else manifest.get("dependency-groups", {})
            )
            is_member = not package or package["name"] in manifest.get("members", [package["name"]])
            project, used = UvProject.in_folder(folder), chosen if is_member else ()
            yield from _project_changes(reading, project, stated.get("requires-dist"), groups, used)


def _project_changes(
    reading: Reading,
    project: UvProject,
    locked: Sequence[Table] | None,
    locked_groups: Mapping[str, Sequence[Table]],
    chosen: Collection[str],
) -> Iterator[str]:
    """Yield how a project's requirements differ from those that the lock has recorded."""
    pyproject, where = project.pyproject, display_path(project.folder / "pyproject.toml")

    def changes(texts: Iterable[str], then: Sequence[Table] | None, *part: str) -> Iterator[str]:
        now = _stated(reading, map(Requirement, texts), project.sources(reading.target, part), part)
        return _changes(where, now, _locked(reading, then, part), canonicalize_name(pyproject.name))

    if (dependencies := pyproject.dependencies) is not None:
        yield from changes(dependencies, locked)
        for extra, texts in pyproject.extras.items():
            # Some versions of uv record an extra that names other extras as what those require.
            if not any(Requirement(each).name == pyproject.name for each in texts):
                yield from changes([*dependencies, *texts], locked, extra)
    for group in pyproject.group_names.intersection(chosen):
        legacy = listed_requirements(pyproject, "dev-dependencies") if group == "dev" else []
        texts = [*pyproject.group_requirements(group), *legacy]
        yield from changes(texts, locked_groups.get(group), group)


def _changes(where: str, now: set[_Need], then: set[_Need], own: str = "") -> Iterator[str]:
    if names := sorted({name for name, *_ in now ^ then} - {own}):
        yield f"what {where} asks of {', '.join(names)} has changed"


def _stated(
    reading: Reading,
    requirements: Iterable[Requirement],
    sources: Mapping[str, Source],
    extras: Collection[str],
) -> set[_Need]:
    """Return those of a pyproject.toml's requirements that apply to the target."""
    needs: set[_Need] = set()
    for wanted in (each for each in requirements if reading.target.holds(each.marker, extras)):
        source = sources.get(name := canonicalize_name(wanted.name))
        url = source.url if source else wanted.url
        own = frozenset(map(canonicalize_name, wanted.extras))
        needs.add((name, own, _place(url) if url else wanted.specifier))
        if source and source.index:
            needs.add((name, own, _place(source.index["url"])))
    return needs


def _locked(
    reading: Reading, entries: Sequence[Table] | None, extras: Collection[str]
) -> set[_Need]:
    """Return those of a lock's recorded requirements that apply to the target."""
    needs: set[_Need] = set()
    for entry in (
        each for each in entries or () if reading.target.holds(each.get("marker"), extras)
    ):
        name, own = entry["name"], frozenset(entry.get("extras", ()))
        url = next((entry[kind] for kind in (*_FOLDERS, "path") if kind in entry), None)
        if "url" in entry:
            url = with_subdirectory(entry["url"], entry.get("subdirectory"))
        if "git" in entry:
            query = dict(parse_qsl(urlsplit(entry["git"]).query))
            ref = query.get("rev") or query.get("tag") or query.get("branch")
            repository = re.split(r"[?#]", entry["git"])[0]
            url = with_subdirectory(git_url(repository, ref), query.get("subdirectory"))
        needs.add((name, own, _place(url) if url else SpecifierSet(entry.get("specifier", ""))))
        if "index" in entry:
            needs.add((name, own, _place(entry["index"])))
    return needs


def _place(url: str) -> str:
    """Return what every spelling of an address has in common. All local paths count as one."""
    parts = urlsplit(url)
    if parts.scheme in ("", "file"):
        return "a path"
    path = re.sub(r"\.git(?=/?@|/?$)|/(?=@|$)", "", unquote(parts.path))
    return (
        f"{parts.hostname}{path}#{dict(parse_qsl(parts.fragment)).get('subdirectory', '')}".lower()
    )
