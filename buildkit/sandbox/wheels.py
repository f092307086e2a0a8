"""Reading a wheel, telling whether the target's pip accepts it, and installing its files."""

import configparser
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import installer
from installer.destinations import SchemeDictionaryDestination
from installer.exceptions import InstallerError
from installer.records import InvalidRecordEntry
from installer.sources import WheelFile
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.tags import Tag
from packaging.utils import InvalidWheelFilename, NormalizedName, parse_wheel_filename
from packaging.version import Version

from buildkit.binary.wheel import parse_metadata, read_metadata
from buildkit.core.errors import CheckFailedError, InputError
from buildkit.core.files import file_digest
from buildkit.core.ledger import Input
from buildkit.core.versions import late_release, python_number, version_key
from buildkit.index.request import supported_tags
from buildkit.sandbox.system import PREFIX, site_packages
from buildkit.target.platforms import platform_tags
from buildkit.target.profile import Profile
from buildkit.toolchain.python import FIRST_FREE_THREADED, choose_python

GIVEN = "given as a file"
# installer asserts on some malformed metadata, and zipfile has no common base for its errors.
_DAMAGE = (
    AssertionError,
    EOFError,
    FileExistsError,
    InstallerError,
    InvalidRecordEntry,
    KeyError,
    NotADirectoryError,
    RuntimeError,
    ValueError,
    configparser.Error,
    zipfile.BadZipFile,
    zlib.error,
)
_PYTHON_MINORS = range(8, 21)


@dataclass(frozen=True)
class Wheel:
    path: Path
    name: NormalizedName
    version: Version
    tags: frozenset[Tag]
    requires_python: SpecifierSet
    requirements: tuple[Requirement, ...]

    def as_input(self) -> Input:
        return Input("python", GIVEN, self.name, str(self.version), file_digest(self.path))


def read_wheel(path: Path) -> Wheel:
    if not path.is_file():
        raise InputError(f"There is no wheel file {path}.", "Check the path.")
    try:
        name, version, _, tags = parse_wheel_filename(path.name)
    except InvalidWheelFilename as error:
        raise InputError(
            f"{path} is not named like a wheel.",
            "Give a file with its original name, such as demo-1.0-py3-none-any.whl.",
        ) from error
    metadata = parse_metadata(read_metadata(path))
    with _naming_damage(path):
        requires_python = SpecifierSet(metadata.requires_python)
        requirements = tuple(map(Requirement, metadata.requirements))
    return Wheel(path, name, version, tags, requires_python, requirements)


def unpack(wheel: Path, prefix: Path, python: str) -> None:
    """Lay the wheel's files out under `prefix` as pip would in that Python's own."""
    packages = str(site_packages(prefix, python))
    schemes = {
        "purelib": packages,
        "platlib": packages,
        "scripts": str(prefix / "bin"),
        "headers": str(prefix / "include"),
        "data": str(prefix),
    }
    destination = SchemeDictionaryDestination(schemes, f"{PREFIX}/bin/python", "posix")
    read_metadata(wheel)  # for its checks, which installer lacks
    with _naming_damage(wheel), WheelFile.open(wheel) as source:
        installer.install(source, destination, {"INSTALLER": b"buildkit\n"})


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # installer's, of files that it skips
            yield
    except _DAMAGE as error:
        reason = str(error).partition("\n")[0].rstrip(".") or "its metadata is malformed"
        raise InputError(
            f"{path} is not a valid wheel: {reason}.", "Download or build it again."
        ) from error


def platform_refusal(wheel: Wheel, profile: Profile) -> str | None:
    """Why the target's pip would not install this wheel, if it would not."""
    platforms = {tag.platform for tag in wheel.tags}
    if platforms & {"any", *platform_tags(profile.libc.version, profile.arch, profile.libc.kind)}:
        return None
    return (
        f"pip on the target would refuse {wheel.path.name}: it is for "
        f"{' or '.join(sorted(platforms))}, and profile '{profile.name}' has {profile.libc.kind} "
        f"{profile.libc.version} on {profile.arch}."
    )


def check_platforms(wheels: Sequence[Wheel], profile: Profile) -> None:
    for wheel in wheels:
        if refusal := platform_refusal(wheel, profile):
            raise CheckFailedError(refusal, "Build one for this profile with 'buildkit wheel'.")


def python_for(wheels: Sequence[Wheel], profile: Profile, requested: str | None) -> str:
    """The version asked for, or else the one nearest the profile's that every wheel allows."""
    preferred = choose_python(profile, requested)
    if all(_allows(wheel, preferred) for wheel in wheels):
        return preferred
    minor, first = (version_key(python_number(it))[1] for it in (preferred, FIRST_FREE_THREADED))
    minors = sorted(_PYTHON_MINORS, key=lambda n: (abs(n - minor), -n))
    known = [*(f"3.{n}" for n in minors), *(f"3.{n}t" for n in minors if n >= first)]
    allowed = [each for each in known if all(_allows(wheel, each) for wheel in wheels)]
    if not allowed:
        raise InputError(
            f"No CPython from 3.{_PYTHON_MINORS[0]} on can install "
            f"{' and '.join(map(_described, wheels))}.",
            "Use wheels that are built for one and the same version of CPython.",
        )
    if requested:
        refusing = next(wheel for wheel in wheels if not _allows(wheel, preferred))
        raise InputError(
            f"Python {preferred} cannot install {_described(refusing)}.",
            f"Use --python {allowed[0]}, or leave the option out.",
        )
    return allowed[0]


def _described(wheel: Wheel) -> str:
    limit = f" (Requires-Python {wheel.requires_python})" if wheel.requires_python else ""
    return wheel.path.name + limit


def _allows(wheel: Wheel, python: str) -> bool:
    supported = set(supported_tags(python, [tag.platform for tag in wheel.tags]))
    # The sandbox has a late patch release of each version, which ">=3.11.4" accepts.
    return bool(supported & wheel.tags) and late_release(python) in wheel.requires_python
