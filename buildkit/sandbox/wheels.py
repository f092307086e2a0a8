"""Tell whether the target's pip accepts a wheel and with which Python, and install its files."""

import configparser
import warnings
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import installer
from installer.destinations import SchemeDictionaryDestination
from installer.exceptions import InstallerError
from installer.records import InvalidRecordEntry
from installer.sources import WheelFile

from buildkit.binary.wheel import Wheel, read_metadata
from buildkit.core.errors import CheckFailedError, InputError
from buildkit.core.versions import allows_python, python_number, version_key
from buildkit.index.request import supported_tags
from buildkit.sandbox.system import PREFIX, site_packages
from buildkit.target.platforms import platform_tags
from buildkit.target.profile import Profile
from buildkit.toolchain.python import FIRST_FREE_THREADED, choose_python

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
    try:
        # installer warns of the files that it skips.
        with warnings.catch_warnings(action="ignore"), WheelFile.open(wheel) as source:
            installer.install(source, destination, {"INSTALLER": b"buildkit\n"})
    except _DAMAGE as error:
        reason = str(error).partition("\n")[0].rstrip(".") or "its metadata is malformed"
        raise InputError(
            f"{wheel} is not a valid wheel: {reason}.", "Download or build it again."
        ) from error


def platform_refusal(wheel: Wheel, profile: Profile) -> str | None:
    """Return why the target's pip would refuse this wheel's tag, or None if it would not."""
    platforms = set(wheel.name.platforms)
    if platforms & {"any", *platform_tags(profile.libc.version, profile.arch, profile.libc.kind)}:
        return None
    return (
        f"pip on the target would refuse {wheel.path.name}: it is for "
        f"{' or '.join(sorted(platforms))}, and profile '{profile.name}' has {profile.libc.kind} "
        f"{profile.libc.version} on {profile.arch}."
    )


def check_platforms(wheels: Sequence[Wheel], profile: Profile) -> None:
    """Fail if the target's pip would refuse the tag of any of the wheels."""
    for wheel in wheels:
        if refusal := platform_refusal(wheel, profile):
            raise CheckFailedError(refusal, "Build one for this profile with 'buildkit wheel'.")


def python_for(wheels: Sequence[Wheel], profile: Profile, requested: str | None) -> str:
    """Return the Python asked for, or else the nearest to the profile's that all wheels allow."""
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
    limit = wheel.metadata.requires_python
    return f"{wheel.path.name} (Requires-Python {limit})" if limit else wheel.path.name


def _allows(wheel: Wheel, python: str) -> bool:
    """Whether that version of Python can install the wheel."""
    supported = set(map(str, supported_tags(python, wheel.name.platforms)))
    has_tag = not supported.isdisjoint(wheel.name.tags)
    return has_tag and allows_python(wheel.metadata.requires_python, python)
