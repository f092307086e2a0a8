"""Reading a wheel's metadata and installing its files, without running any of it."""

import configparser
import warnings
import zipfile
import zlib
from collections.abc import Iterator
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
from buildkit.core.errors import InputError
from buildkit.core.files import file_digest
from buildkit.core.inputs import Input
from buildkit.sandbox.interpreter import PREFIX, site_packages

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
