"""Read a pylock.toml (PEP 751) as it stands."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.requirements import Requirement
from unearth import Link

from buildkit.core.errors import InputError
from buildkit.index.requirements import Line
from buildkit.index.uv_sources import with_subdirectory
from buildkit.wheelhouse.readers.reading import (
    Reading,
    check_known,
    display_path,
    reporting_malformed,
)

if TYPE_CHECKING:
    from packaging import pylock


def read_pylock(
    reading: Reading, path: Path, table: Mapping[str, Any], chosen: Sequence[str]
) -> None:
    """Add the packages whose markers hold on the target."""
    from packaging import pylock

    where = display_path(path)
    try:
        lock = pylock.Pylock.from_dict(table)
    except pylock.PylockValidationError as error:
        raise InputError(f"{where} is not a valid pylock.toml: {error}.", "Lock again.") from None
    reading.limit_python(where, str(lock.requires_python or ""))
    extras, groups = (set(map(str, each or ())) for each in (lock.extras, lock.dependency_groups))
    check_known(where, chosen, extras | groups)
    reading.check_environments(where, lock.environments or ())
    groups = groups.intersection(chosen).union(lock.default_groups or ())
    with reporting_malformed(where, "Lock again."):
        for package in lock.packages:
            if reading.target.holds(package.marker, extras.intersection(chosen), groups):
                reading.wanted.append(_line(package, path.parent, where))


def _line(package: "pylock.Package", folder: Path, where: str) -> Line:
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
        wanted = Requirement(f"{package.name} @ {with_subdirectory(url, direct.subdirectory)}")
        return Line(wanted, where, hashes, is_locked=True)
    links = tuple(Link(address(each), hashes=dict(each.hashes)) for each in files)
    pin = f"=={package.version}" if package.version else ""
    return Line(Requirement(package.name + pin), where, hashes, links=links, is_locked=True)
