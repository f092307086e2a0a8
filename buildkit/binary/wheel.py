"""A wheel's name, metadata and installed layout."""

import csv
import io
import re
from base64 import urlsafe_b64encode
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from buildkit.binary.zips import Zip, open_zip
from buildkit.core.errors import InputError
from buildkit.core.files import decode_text

SITE_PACKAGES = "lib/python/site-packages"

_FILE_NAME = re.compile(r"([^-]+)-([^-]+(?:-\d[^-]*)?)-([^-]+)-([^-]+)-([^-]+)\.whl", re.IGNORECASE)
_DATA_FILE = re.compile(r"[^/]+\.data/(purelib|platlib|scripts|data)/(.+)", re.DOTALL)
_HEADER = re.compile(r"^([\w-]+):(.*(?:\n[ \t].*)*)", re.MULTILINE)
_SCHEME = {"scripts": "bin/", "data": ""}
_MAX_METADATA_BYTES = 256 << 20
_REBUILD = "Build it again with a wheel builder."


@dataclass(frozen=True)
class WheelName:
    project: str
    version: str
    """With the build number, if any."""
    python: str
    abi: str
    platforms: tuple[str, ...]

    @classmethod
    def of(cls, path: Path) -> "WheelName":
        if not (match := _FILE_NAME.fullmatch(path.name)):
            raise InputError(
                f"{path} is not named like a wheel, so it has no tags.",
                "Restore its name: NAME-VERSION-PYTHON-ABI-PLATFORM.whl.",
            )
        project, version, python, abi, platforms = match.groups()
        return cls(project, version, python, abi, tuple(platforms.lower().split(".")))

    @property
    def release(self) -> str:
        """The version without the build number."""
        return self.version.partition("-")[0]

    @property
    def tags(self) -> list[str]:
        return [
            f"{python}-{abi}-{platform}".lower()
            for python in self.python.split(".")
            for abi in self.abi.split(".")
            for platform in self.platforms
        ]

    def __str__(self) -> str:
        return (
            f"{self.project}-{self.version}-{self.python}-{self.abi}-{'.'.join(self.platforms)}.whl"
        )


@dataclass(frozen=True)
class Metadata:
    """What a METADATA or PKG-INFO file states, unchecked. An absent field is empty."""

    name: str
    version: str
    requires_python: str
    requirements: tuple[str, ...]


@dataclass(frozen=True)
class Checksum:
    """As RECORD writes them: `sha256=...` and a number, or nothing."""

    digest: str
    size: str


@dataclass(frozen=True)
class WheelFacts:
    name: WheelName
    dist_info: str
    tags: tuple[str, ...]
    """Those in the WHEEL file."""
    requires: frozenset[str]
    """The normalised names of the declared dependencies."""
    extras: frozenset[str]
    """Those that only an extra brings."""
    record: dict[str, Checksum] | None
    """None if RECORD is missing or is not a table."""
    contents: dict[str, Checksum] = field(default_factory=dict)
    """What the archive holds, hashed the way that RECORD says."""
    requirements: tuple[str, ...] = ()
    """As METADATA has them, with their versions and markers."""
    requires_python: str = ""
    stated_name: str = ""
    """The project's name in METADATA, which should be that of the file's name."""
    stated_version: str = ""
    short_sources: dict[str, bytes] = field(default_factory=dict)
    """The text of each short __init__.py and top-level module, which wheels often share."""


def read_wheel_facts(path: Path, archive: Zip) -> WheelFacts:
    name = WheelName.of(path)
    dist_info = _dist_info(archive)
    requires: set[str] = set()
    extras: set[str] = set()
    metadata = parse_metadata(_read(archive, f"{dist_info}/METADATA"))
    for line in metadata.requirements:
        project = normalised(re.split(r"[^\w.-]", line)[0])
        if project != normalised(name.project):  # an extra may name its own project
            (extras if re.search(r"\bextra\b", line.partition(";")[2]) else requires).add(project)
    return WheelFacts(
        name=name,
        dist_info=dist_info,
        tags=tuple(
            tag.lower() for tag in _headers(_read(archive, f"{dist_info}/WHEEL")).get("tag", ())
        ),
        requires=frozenset(requires),
        extras=frozenset(extras - requires),
        record=_parse_record(decode_text(_read(archive, f"{dist_info}/RECORD"))),
        requirements=metadata.requirements,
        requires_python=metadata.requires_python,
        stated_name=metadata.name,
        stated_version=metadata.version,
    )


def read_metadata(wheel: Path) -> bytes:
    """Its METADATA file, once the archive has passed every check of the audit's reader."""
    with open_zip(wheel) as archive:
        if raw := _read(archive, f"{_dist_info(archive)}/METADATA"):
            return raw
    raise InputError(f"{wheel} is not a wheel: it has no METADATA.", _REBUILD)


def parse_metadata(raw: bytes) -> Metadata:
    headers = _headers(raw)
    name, version, python = (
        headers.get(k, [""])[0] for k in ("name", "version", "requires-python")
    )
    return Metadata(name, version, python, tuple(headers.get("requires-dist", ())))


def installed_location(member: str) -> str:
    """Where an installer puts a file, from the environment's prefix."""
    if match := _DATA_FILE.fullmatch(member):
        return _SCHEME.get(match[1], f"{SITE_PACKAGES}/") + match[2]
    return f"{SITE_PACKAGES}/{member}"


def normalised(project: str) -> str:
    return re.sub(r"[-_.]+", "-", project).lower()


def record_digest(algorithm: str, digest: bytes) -> str:
    return f"{algorithm}={urlsafe_b64encode(digest).decode().rstrip('=')}"


def _dist_info(archive: Zip) -> str:
    """The folder of metadata, in an archive that can be installed as a wheel."""
    found = [m for m in archive.members if re.fullmatch(r"[^/]+\.dist-info/WHEEL", m)]
    if len(found) != 1:
        raise InputError(
            f"{archive.label} is not a wheel: it has {len(found)} .dist-info/WHEEL files, not one.",
            _REBUILD,
        )
    # In this order, what lies in a folder directly follows a file of the folder's name.
    names = sorted(name.replace("/", "\0") for name in archive.members)
    for name, following in pairwise(names):
        if following.startswith(f"{name}\0"):
            file = name.replace("\0", "/")
            raise InputError(
                f"{archive.label} cannot be installed: the file {file!r} clashes with a folder.",
                "Pack it again.",
            )
    return found[0].partition("/")[0]


def _read(archive: Zip, member: str) -> bytes:
    if member not in archive.members:
        return b""
    if archive.members[member].file_size > _MAX_METADATA_BYTES:
        limit = _MAX_METADATA_BYTES >> 20
        raise InputError(f"{archive.label}: {member} has over {limit} MiB.", _REBUILD)
    return archive.read(member)


def _headers(raw: bytes) -> dict[str, list[str]]:
    """By hand, since importing packaging.metadata would add a third to the audit's start."""
    headers: dict[str, list[str]] = {}
    for key, value in _HEADER.findall(decode_text(raw).partition("\n\n")[0]):
        headers.setdefault(key.lower(), []).append(value.replace("\n", "").strip())
    return headers


def _parse_record(text: str) -> dict[str, Checksum] | None:
    try:
        rows = [row for row in csv.reader(io.StringIO(text)) if row]
        return {path: Checksum(digest.rstrip("="), size) for path, digest, size in rows} or None
    except (csv.Error, ValueError):
        return None
