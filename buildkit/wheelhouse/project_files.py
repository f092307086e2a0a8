"""Read an application's requirements from a requirements file, pylock.toml or pyproject.toml."""

import os
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from unearth import Link

from buildkit.core.errors import InputError, suggest
from buildkit.core.files import expand_home, read_text
from buildkit.core.pyproject import Pyproject
from buildkit.core.toml import read_toml
from buildkit.core.versions import allows_python
from buildkit.index.request import ResolveRequest
from buildkit.index.requirements import (
    Line,
    Option,
    Requirements,
    display_url,
    expanding_variables,
    parse_requirement,
)
from buildkit.wheelhouse.output import HEADER

if TYPE_CHECKING:
    from packaging import pylock

_EXPORT_COMMANDS = {
    "uv.lock": "uv export --format pylock.toml -o pylock.toml",
    "pdm.lock": "pdm export -o requirements.txt",
    "poetry.lock": "poetry export -o requirements.txt",
    "pipfile": "pipenv requirements > requirements.txt",
    "pipfile.lock": "pipenv requirements > requirements.txt",
}


def read_requirements_file(found: Requirements, place: str | Path, target: ResolveRequest) -> None:
    """Add to `found` what a requirements file, a pylock.toml or a pyproject.toml[EXTRAS] holds."""
    before = len(found.wanted)
    _read_any(found, place, target)
    lines = [each for each in found.wanted[before:] if target.applies(each.requirement)]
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


def _read_any(found: Requirements, place: str | Path, target: ResolveRequest) -> None:
    if "://" in str(place):
        return found.read(str(place))
    name, extras = re.findall(r"(?s)^(.*?)(?:\[([\w\s,.-]*)\])?\Z", str(place))[0]
    path = expand_home(name).absolute()
    path = path / "pyproject.toml" if path.is_dir() else path
    if export := _EXPORT_COMMANDS.get(path.name.lower()):
        fix = f"Write one with: {export}"
        raise InputError(f"{place} is neither a requirements file nor a pylock.toml.", fix)
    chosen: list[str] = list(map(canonicalize_name, re.findall(r"[\w.-]+", extras)))
    if path.suffix.lower() == ".toml":
        if "lock-version" in (table := read_toml(path)):
            found.wanted += _read_pylock(path, table, chosen, target)
        else:
            found.wanted += _read_pyproject(path, table, chosen, target)
    elif chosen:
        raise InputError(f"{name} has no extras to choose from.", "Leave out the brackets.")
    elif path.is_file() and read_text(path).startswith(HEADER):
        found.read(path.as_uri())  # a wheelhouse's own, whose hashes are of the wheels beside it
        for option, value in (("no-index", "1"), ("find-links", path.parent.as_uri())):
            found.options.append(Option(option, value, "", name))
    else:
        found.read(path.as_uri())
    return None


def _read_pyproject(
    path: Path, table: Mapping[str, Any], chosen: Sequence[str], target: ResolveRequest
) -> list[Line]:
    """Return a project's dependencies, and those of the `chosen` extras and dependency groups."""
    where, pyproject = display_url(path.as_uri()), Pyproject(table, path)
    try:
        _check_python(where, SpecifierSet(pyproject.requires_python), target)
    except InvalidSpecifier as error:
        raise pyproject.error(["project", "requires-python"], f"{error}.") from None
    if pyproject.dependencies is None and (pyproject.table("project") or not chosen):
        raise InputError(
            f"{where} does not list its dependencies under [project].",
            "Give the project's folder as a requirement, without -r. It is then built, and joins "
            "the set.",
        )
    extras, groups = pyproject.extras, pyproject.group_names
    extras_read, groups_read = set[str](), set[str]()

    def selected(names: Iterable[str]) -> Iterator[str]:
        for name in map(canonicalize_name, names):
            _check_known(where, name, extras.keys() | groups)
            if name in groups:
                yield from pyproject.group_requirements(name, groups_read)
            if name in extras and name not in extras_read:
                extras_read.add(name)
                yield from extras[name]

    pending, requirements = deque([*(pyproject.dependencies or ()), *selected(chosen)]), []
    while pending:
        with expanding_variables(pending.popleft()) as text:
            wanted = parse_requirement(text, where)
        if canonicalize_name(wanted.name) != canonicalize_name(pyproject.name):
            requirements.append(wanted)
        elif target.applies(wanted):  # one extra names others
            pending += selected(sorted(wanted.extras))
    read = frozenset(extras_read | groups_read)
    return [Line(each, where, pyproject=path, chosen=read) for each in requirements]


def _read_pylock(
    path: Path, table: Mapping[str, Any], chosen: Sequence[str], target: ResolveRequest
) -> Iterator[Line]:
    """Yield the packages of a pylock.toml whose markers hold on the target."""
    from packaging import pylock

    where = display_url(path.as_uri())
    try:
        lock = pylock.Pylock.from_dict(table)
    except pylock.PylockValidationError as error:
        raise InputError(f"{where} is not a valid pylock.toml: {error}.", "Lock again.") from None
    _check_python(where, lock.requires_python, target)
    extras, groups = (set(map(str, each or ())) for each in (lock.extras, lock.dependency_groups))
    for name in chosen:
        _check_known(where, name, extras | groups)
    markers: dict[str, Any] = target.markers | {
        "extras": extras.intersection(chosen),
        "dependency_groups": groups.intersection(chosen).union(lock.default_groups or ()),
    }
    if lock.environments and not any(it.evaluate(markers, "lock_file") for it in lock.environments):
        raise InputError(
            f"{where} is only for: {', or '.join(map(str, lock.environments))}.",
            f"Lock again for Linux on {target.arch} with Python {target.python}.",
        )
    for package in lock.packages:
        if not package.marker or package.marker.evaluate(markers, "lock_file"):
            yield _pylock_line(package, path.parent, where)


def _pylock_line(package: "pylock.Package", folder: Path, where: str) -> Line:
    def address(file: Any) -> str:
        local = file.path and Path(os.path.normpath(folder / file.path)).as_uri()
        return str(local or file.url)

    files = [each for each in (*(package.wheels or ()), package.sdist, package.archive) if each]
    hashes = frozenset(
        f"{kind}:{digest}".lower() for each in files for kind, digest in each.hashes.items()
    )
    if direct := package.vcs or package.directory or package.archive:
        url = address(direct)
        if vcs := package.vcs:
            url = f"{vcs.type}+{url.removeprefix(f'{vcs.type}+')}@{vcs.commit_id}"
        url += f"#subdirectory={direct.subdirectory}" if direct.subdirectory else ""
        return Line(Requirement(f"{package.name} @ {url}"), where, hashes)
    links = tuple(Link(address(each), hashes=dict(each.hashes)) for each in files)
    pin = f"=={package.version}" if package.version else ""
    return Line(Requirement(package.name + pin), where, hashes, links=links)


def _check_known(where: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        fix = suggest(name, known) if known else "Leave out the brackets."
        raise InputError(f"{where} has no extra or dependency group '{name}'.", fix)


def _check_python(where: str, allowed: SpecifierSet | None, target: ResolveRequest) -> None:
    if not allows_python(str(allowed or ""), target.python):
        raise InputError(
            f"{where} needs Python {allowed}, not {target.python}.",
            "Choose such a version with --python.",
        )
