"""Read an application's requirements from whichever file it keeps them in."""

import os
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from unearth import Link

from buildkit.core.errors import InputError
from buildkit.core.files import expand_home, read_text
from buildkit.core.pyproject import Pyproject
from buildkit.core.toml import read_toml
from buildkit.index.requirements import Line, expanding_variables, parse_requirement
from buildkit.index.uv_sources import UvProject
from buildkit.wheelhouse.output import HEADER
from buildkit.wheelhouse.readers import uv_project
from buildkit.wheelhouse.readers.conda_environment import EnvironmentFile
from buildkit.wheelhouse.readers.pylock import read_pylock
from buildkit.wheelhouse.readers.reading import (
    Reading,
    check_known,
    display_path,
    reporting_malformed,
)
from buildkit.wheelhouse.readers.uv_lock import read_uv_lock

if TYPE_CHECKING:
    from buildkit.wheelhouse.readers.poetry import PoetryProject

_LOCKS = ("uv.lock", "poetry.lock")
_YAML = (".yml", ".yaml")
_EXPORT_COMMANDS = {
    "pdm.lock": "pdm export -o requirements.txt",
    "pipfile": "pipenv requirements > requirements.txt",
    "pipfile.lock": "pipenv requirements > requirements.txt",
}


def stated_python(places: Iterable[str | Path]) -> str | None:
    """Return the Python that an environment.yml among the files pins, if one does."""
    paths = (expand_home(str(each)).absolute() for each in places if "://" not in str(each))
    pinned = (EnvironmentFile(each).python for each in paths if each.suffix.lower() in _YAML)
    return next(filter(None, pinned), None)


def read_requirements_file(reading: Reading, place: str | Path) -> None:
    """Add what a file holds. Extras and dependency groups follow its name, in brackets."""
    before = len(reading.wanted)
    _read_any(reading, place)
    lines = [each for each in reading.wanted[before:] if reading.target.applies(each.requirement)]
    missing = [
        f"{each.where}: {each.requirement.name} @ {link.file_path}"
        for each in lines
        if (link := Link(each.requirement.url or "")).is_file
        and not (link.is_vcs or os.path.exists(link.file_path))  # noqa: PTH110
    ]
    if missing:
        raise InputError(
            "\n- ".join(["These requirements name a path that does not exist:", *missing]),
            "Correct the paths. In a conda environment 'pip freeze' writes those of conda's build "
            "machines, so use: pip list --format=freeze",
        )


def follow_local_projects(reading: Reading) -> None:
    """Follow the sources of each project in a folder that is required, directly or by another.

    As in uv, a dependency's own indexes do not count: only those of a folder that the user gives.
    """
    projects = set(map(display_path, reading.projects))
    pending = [(each, each.where not in projects) for each in reading.wanted if not each.is_locked]
    for line, is_given in pending:  # which grows meanwhile
        wanted, name = line.requirement, canonicalize_name(line.requirement.name)
        source = reading.sources.get(name)
        link = Link(wanted.url or (source.requirement.url if source else None) or "")
        if not (link.is_file and reading.target.applies(wanted)) or link.is_vcs:
            continue
        if is_virtual := name in reading.virtual and not wanted.url:
            reading.excluded.add(name)
        file = link.file_path / (link.subdirectory or "") / "pyproject.toml"
        extras = set(map(canonicalize_name, wanted.extras))
        if file.is_file() and not (file in reading.projects and extras <= reading.projects[file]):
            with suppress(_UnreadableError):  # its backend says better what is wrong with it
                needed = _Project(reading, file).follow_as_dependency(extras, with_indexes=is_given)
                pending += ((each, False) for each in needed)
                if is_virtual:
                    reading.wanted += needed


def _read_any(reading: Reading, place: str | Path) -> None:
    if "://" in str(place):
        return reading.read(str(place))
    name, extras = re.findall(r"(?s)^(.*?)(?:\[([\w\s,.-]*)\])?\Z", str(place))[0]
    path = expand_home(name).absolute()
    path = path / "pyproject.toml" if path.is_dir() else path
    if export := _EXPORT_COMMANDS.get(path.name.lower()):
        raise InputError(f"buildkit does not read {place}.", f"Export it with: {export}")
    chosen: list[str] = list(map(canonicalize_name, re.findall(r"[\w.-]+", extras)))
    if path.name in _LOCKS:
        read_toml(path)  # fails if it is not there
        _Project(reading, path.with_name("pyproject.toml")).read(chosen, path.name)
    elif path.suffix.lower() == ".toml":
        if "lock-version" in (table := read_toml(path)):
            read_pylock(reading, path, table, chosen)
        else:
            _Project(reading, path).read(chosen)
    elif chosen:
        raise InputError(f"{name} has no extras to choose from.", "Leave out the brackets.")
    elif path.suffix.lower() in _YAML:
        EnvironmentFile(path).add_to(reading)
    else:
        before = len(reading.wanted)
        reading.read(path.as_uri())
        if read_text(path).startswith(HEADER):  # a wheelhouse's, with the wheels beside it
            reading.wanted[before:] = [
                replace(it, is_locked=True) for it in reading.wanted[before:]
            ]
            reading.set_option("no-index", "1")
            reading.set_option("find-links", path.parent.as_uri())
    return None


class _UnreadableError(InputError):
    """A dependency's pyproject.toml is malformed."""


class _Project:
    """A pyproject.toml, with what uv and Poetry add to it."""

    def __init__(self, reading: Reading, file: Path) -> None:
        self._reading, self._file, self._where = reading, file, display_path(file)
        self._pyproject = Pyproject.read(file)
        self._uv = UvProject(self._pyproject, file.parent.resolve())

    def read(self, chosen: Sequence[str], named_lock: str = "") -> None:
        """Add the project's dependencies, at the releases of its lock if it has one."""
        reading, pyproject = self._reading, self._pyproject
        with reporting_malformed(self._where):
            lock = named_lock or self._lock_name()
            poetry = self._poetry(is_sure=lock == "poetry.lock") if lock != "uv.lock" else None
            self._limit_python(poetry)
            if pyproject.data and lock != "uv.lock":
                known = {*pyproject.extras, *pyproject.group_names, *self._legacy_groups()}
                check_known(self._where, chosen, known.union(poetry.choices if poetry else ()))
            wanted, in_use = self._requirements(chosen, poetry)
            self._follow_sources(in_use, poetry)
            self._follow_indexes(poetry)
            uv_project.follow_settings(reading, self._uv, is_locked=bool(lock))
            if lock == "uv.lock":
                read_uv_lock(reading, self._uv, chosen, with_project=bool(named_lock))
            elif lock and poetry:
                poetry.read_lock(sorted(in_use), wanted)
            else:
                reading.wanted += (Line(each, self._where) for each in wanted)
                if pyproject.dependencies is None and not (poetry and poetry.lists_dependencies):
                    self._read_members(is_optional=bool(chosen) and not pyproject.table("project"))

    def follow_as_dependency(
        self, extras: Collection[str], *, with_indexes: bool = False
    ) -> list[Line]:
        """Follow the project's sources, and return what it is known to require."""
        with reporting_malformed(self._where):
            poetry = self._poetry()
            try:
                wanted, in_use = self._requirements(extras, poetry)
            except InputError as error:
                raise _UnreadableError(error.cause) from None
            self._follow_sources({*in_use, *extras}, poetry)
            if with_indexes:
                self._follow_indexes(poetry)
            return [Line(each, self._where) for each in wanted]

    def _lock_name(self) -> str:
        """Return the name of the project's lock, or nothing. With two, its tables decide."""
        if self._file.name != "pyproject.toml":
            return ""
        has_uv = (self._uv.root.folder / "uv.lock").is_file()
        is_poetrys = self._pyproject.table("tool", "poetry") and not self._uv.root.table
        if self._file.with_name("poetry.lock").is_file() and (is_poetrys or not has_uv):
            return "poetry.lock"
        return "uv.lock" if has_uv else ""

    def _poetry(self, *, is_sure: bool = False) -> "PoetryProject | None":
        if not (is_sure or self._pyproject.table("tool", "poetry")):
            return None
        from buildkit.wheelhouse.readers.poetry import PoetryProject  # slow to import

        return PoetryProject(self._reading, self._pyproject, self._file.parent)

    def _limit_python(self, poetry: "PoetryProject | None") -> None:
        try:
            allowed = SpecifierSet(self._pyproject.requires_python)
        except InvalidSpecifier as error:
            raise self._pyproject.error(["project", "requires-python"], f"{error}.") from None
        self._reading.limit_python(self._where, str(allowed))
        if poetry:
            poetry.limit_python()

    def _legacy_groups(self) -> dict[str, list[str]]:
        texts = uv_project.listed_requirements(self._pyproject, "dev-dependencies")
        return {"dev": texts} if texts else {}

    def _requirements(
        self, chosen: Collection[str], poetry: "PoetryProject | None"
    ) -> tuple[list[Requirement], set[str]]:
        """Return the project's requirements, and the extras and groups that `chosen` leads to."""
        pyproject, extras = self._pyproject, self._pyproject.extras
        in_use, groups_read = set[str](), set[str]()

        def selected(names: Iterable[str]) -> Iterator[str]:
            for name in sorted(set(map(canonicalize_name, names)) - in_use):
                in_use.add(name)
                if name in pyproject.group_names:
                    yield from pyproject.group_requirements(name, groups_read)
                yield from (*extras.get(name, ()), *self._legacy_groups().get(name, ()))

        pending, requirements = deque([*(pyproject.dependencies or ()), *selected(chosen)]), []
        while pending:
            text = pending.popleft().replace("${PROJECT_ROOT}", self._uv.folder.as_uri()[8:])
            with expanding_variables(text) as filled:
                wanted = parse_requirement(filled, self._where, beside=self._file.as_uri())
            if canonicalize_name(wanted.name) != canonicalize_name(pyproject.name):
                requirements.append(wanted)
            elif self._reading.target.applies(wanted):  # one extra names others
                pending += selected(wanted.extras)
        in_use |= groups_read
        if poetry:
            applying = filter(self._reading.target.applies, requirements)
            standard = {canonicalize_name(each.name) for each in applying}
            requirements += poetry.requirements(in_use, standard)
        return requirements, in_use

    def _follow_indexes(self, poetry: "PoetryProject | None") -> None:
        uv_project.follow_indexes(self._reading, self._uv)
        if poetry:
            poetry.follow_indexes()

    def _follow_sources(self, in_use: Collection[str], poetry: "PoetryProject | None") -> None:
        self._reading.projects.setdefault(self._file, set()).update(in_use)
        uv_project.follow_sources(self._reading, self._uv, in_use)
        if poetry:
            poetry.follow_sources(in_use)

    def _read_members(self, *, is_optional: bool) -> None:
        """Add the members of a workspace whose root is no project, and fail for any other file."""
        members = [] if self._pyproject.table("project") else self._uv.members
        if not (members or is_optional):
            raise InputError(
                f"{self._where} does not list its dependencies under [project].",
                "Give the project's folder as a requirement, without -r. It is then built, and "
                "joins the set.",
            )
        for member in members:
            name, has_backend = member.pyproject.name, member.pyproject.table("build-system")
            if member.table.get("package", has_backend):
                self._reading.wanted.append(Line(Requirement(name), self._where))
            else:  # uv installs only its dependencies
                project = _Project(self._reading, member.folder / "pyproject.toml")
                self._reading.wanted += project.follow_as_dependency(())
