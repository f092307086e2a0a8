"""Read a wheel: its name, metadata and RECORD, where its files go, and which ones wheels may share.

The audit starts here, so the slow parts of `packaging` are imported only where they are used.
"""

import ast
import csv
import io
import posixpath
import re
import warnings
from base64 import urlsafe_b64encode
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from buildkit.binary.zips import Zip, open_zip
from buildkit.core.errors import InputError
from buildkit.core.files import decode_text, file_digest
from buildkit.core.ledger import Input

if TYPE_CHECKING:
    from packaging.requirements import Requirement
    from packaging.version import Version

SITE_PACKAGES = "lib/python/site-packages"
GIVEN = "given as a file"
"""In a lock file, the group of the wheels that the user named."""

_FILE_NAME = re.compile(r"([^-]+)-([^-]+(?:-\d[^-]*)?)-([^-]+)-([^-]+)-([^-]+)\.whl", re.IGNORECASE)
_DATA_FILE = re.compile(r"[^/]+\.data/(purelib|platlib|scripts|data)/(.+)", re.DOTALL)
_WHEEL_FILE = re.compile(r"[^/]++(?<=\.dist-info)/WHEEL")
_HEADER = re.compile(r"^([\w-]+):(.*(?:\n[ \t].*)*)", re.MULTILINE)
_SCHEME = {"scripts": "bin/", "data": ""}
_MAX_METADATA_BYTES = 256 << 20
_REBUILD = "Build it again with a wheel builder."

# What projects pack by accident, and what no program reads.
_STRAY_FOLDER = re.compile(
    r"(tests?|docs?|examples?|samples?|benchmarks?|licen[cs]es?|share/(doc|man)|\.github)/",
    re.IGNORECASE,
)
_STRAY_FILE = re.compile(
    r"(readme|licen[cs]e|copying|copyright|notice|authors|change(s|log)|history|news|contributing"
    r"|code_of_conduct|security|third.?party)[\w-]*(\.(md|rst|txt|html|apache2?|bsd|mit|lesser))?"
    r"|py\.typed|\.DS_Store|\.git\w+|.+\.cpython-\d+[\w.-]*\.pyc",
    re.IGNORECASE,
)
_STRAY_AT_TOP = re.compile(
    r"pyproject\.toml|setup\.(py|cfg)|(__init__|conftest|noxfile)\.py|tox\.ini|MANIFEST\.in|Makefile"
    r"|requirements[\w-]*\.txt|Cargo\.toml|rust-toolchain(\.toml)?|\w+\.lock|.+\.(md|rst)"
)
_FOR_BUILDING = (".h", ".hpp", ".cuh", ".inl", ".cmake", ".pxd", ".pyi")
_NAMESPACE_CODE = re.compile(
    r"\b(extend_path|declare_namespace)\b"
    r"|^(import (pkgutil|pkg_resources)|from __future__ .*|pass|'.*'|\".*\")$"  # or a docstring
)


@dataclass(frozen=True)
class WheelName:
    """The parts of a wheel's file name, as they are spelt there."""

    project: str
    version: str
    """With the build number, if any."""
    python: str
    abi: str
    platforms: tuple[str, ...]

    @classmethod
    def of(cls, path: Path) -> "WheelName":
        """Parse the name of the file at `path`, or fail if it is no wheel's."""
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
        """Each PYTHON-ABI-PLATFORM tag that the name stands for."""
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
    """A file's digest (`sha256=...`) and size, as RECORD writes them. Either may be empty."""

    digest: str
    size: str


@dataclass(frozen=True, eq=False)
class Wheel:
    """A wheel file. Only one from `read_wheel` is sure to have a valid version and requirements."""

    path: Path
    name: WheelName
    dist_info: str
    metadata: Metadata
    tags: tuple[str, ...]
    """Those in the WHEEL file, which should be those of the name."""
    record: dict[str, Checksum] | None = field(repr=False)
    """None if RECORD is missing or is not a table."""
    contents: dict[str, Checksum] = field(default_factory=dict, repr=False)
    """What the archive holds, hashed the way that RECORD says. Only `read_artifact` fills it."""
    short_sources: dict[str, bytes] = field(default_factory=dict, repr=False)
    """Likewise, the text of each short __init__.py and top-level module. Wheels often share one."""

    @property
    def project(self) -> str:
        """The normalised name of its project."""
        return normalised(self.name.project)

    @property
    def version(self) -> "Version":
        from packaging.version import Version

        return Version(self.name.release)

    @cached_property
    def sha256(self) -> str:
        return file_digest(self.path)

    @cached_property
    def dependencies(self) -> "tuple[Requirement, ...]":
        """Its requirements, parsed."""
        from packaging.requirements import Requirement

        return tuple(map(Requirement, self.metadata.requirements))

    @cached_property
    def requires(self) -> frozenset[str]:
        """The normalised names of the projects that it requires without any extra."""
        return self._required_projects(by_extra=False)

    @cached_property
    def extras(self) -> frozenset[str]:
        """The normalised names of the projects that only an extra requires."""
        return self._required_projects(by_extra=True) - self.requires

    @property
    def resolver_metadata(self) -> str:
        """A METADATA file with only what a resolver needs: the name, version and requirements."""
        lines = ["Metadata-Version: 2.1", f"Name: {self.project}", f"Version: {self.version}"]
        return "\n".join([*lines, *(f"Requires-Dist: {each}" for each in self.dependencies)])

    def without(self, unwanted: "Collection[Requirement]") -> "Wheel":
        """Return the same wheel, as if it lacked some of its `dependencies`."""
        if not unwanted:
            return self
        kept = tuple(str(each) for each in self.dependencies if each not in unwanted)
        return replace(self, metadata=replace(self.metadata, requirements=kept))

    def as_input(self) -> Input:
        """Return how a lock file pins this wheel when the user has named it."""
        return Input("python", GIVEN, self.project, str(self.version), self.sha256)

    def _required_projects(self, *, by_extra: bool) -> frozenset[str]:
        projects = frozenset(
            normalised(re.split(r"[^\w.-]", line)[0])
            for line in self.metadata.requirements
            if bool(re.search(r"\bextra\b", line.partition(";")[2])) == by_extra
        )
        return projects - {self.project}  # an extra may name its own project


def read_wheel(path: Path) -> Wheel:
    """Read a wheel that is to be installed. Fail if pip would refuse its name or its metadata."""
    from packaging.specifiers import SpecifierSet
    from packaging.utils import InvalidWheelFilename, parse_wheel_filename

    if not path.is_file():
        raise InputError(f"There is no wheel file {path}.", "Check the path.")
    try:
        parse_wheel_filename(path.name)
    except InvalidWheelFilename as error:
        raise InputError(
            f"{path} is not named like a wheel.",
            "Give a file with its original name, such as demo-1.0-py3-none-any.whl.",
        ) from error
    with open_zip(path) as archive:
        wheel = wheel_in(path, archive)
        _metadata_in(archive, wheel.dist_info)
    try:
        SpecifierSet(wheel.metadata.requires_python)
        wheel.dependencies  # noqa: B018  # which parses them
    except (ValueError, RecursionError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"{path} is not a valid wheel: {reason}.", "Download or build it again."
        ) from error
    return wheel


def wheel_in(path: Path, archive: Zip) -> Wheel:
    """Read a wheel from its open archive. Wrong metadata is kept, for the audit to report."""
    name, dist_info = WheelName.of(path), _dist_info(archive)
    metadata = parse_metadata(_read(archive, f"{dist_info}/METADATA"))
    tags = _headers(_read(archive, f"{dist_info}/WHEEL")).get("tag", ())
    record = _parse_record(decode_text(_read(archive, f"{dist_info}/RECORD")))
    return Wheel(path, name, dist_info, metadata, tuple(map(str.lower, tags)), record)


def read_metadata(wheel: Path) -> bytes:
    """Return a wheel's METADATA file. Fail if the archive is damaged or cannot be installed."""
    with open_zip(wheel) as archive:
        return _metadata_in(archive, _dist_info(archive))


def _metadata_in(archive: Zip, dist_info: str) -> bytes:
    if raw := _read(archive, f"{dist_info}/METADATA"):
        return raw
    raise InputError(f"{archive.label} is not a wheel: it has no METADATA.", _REBUILD)


def parse_metadata(raw: bytes) -> Metadata:
    """Parse a METADATA or PKG-INFO file."""
    headers = _headers(raw)
    name, version, python = (
        headers.get(k, [""])[0] for k in ("name", "version", "requires-python")
    )
    return Metadata(name, version, python, tuple(headers.get("requires-dist", ())))


def installed_location(member: str) -> str:
    """Return where an installer puts a file, relative to the environment's prefix."""
    if match := _DATA_FILE.fullmatch(member):
        return _SCHEME.get(match[1], f"{SITE_PACKAGES}/") + match[2]
    return f"{SITE_PACKAGES}/{member}"


def normalised(project: str) -> str:
    """Return a project's name in the form of PEP 503."""
    return re.sub(r"[-_.]+", "-", project).lower()


def record_digest(algorithm: str, digest: bytes) -> str:
    """Return a digest as RECORD writes it."""
    return f"{algorithm}={urlsafe_b64encode(digest).decode().rstrip('=')}"


def _dist_info(archive: Zip) -> str:
    """Return the name of the .dist-info folder. Fail if the archive cannot be installed."""
    found = list(filter(_WHEEL_FILE.fullmatch, archive.members))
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
    """Parse email-style headers. Importing packaging.metadata would slow the audit by a third."""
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


def statements(source: bytes) -> list[str]:
    """Return what a module does, apart from declaring a namespace package."""
    try:
        with warnings.catch_warnings(action="ignore"):
            body = ast.parse(source).body
        code = [ast.unparse(each) for each in body]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return [repr(source)]
    return [each for each in code if not _NAMESPACE_CODE.search(each)]


def is_inert(name: str, source: bytes) -> bool:
    """Whether importing packages never depends on a file: a header, a type stub or a launcher.

    NVIDIA's wheels for two CUDA releases share headers, and jupyter 1.0 shares jupyter.py.
    """
    if name.endswith(_FOR_BUILDING):
        return True
    rest = [each for each in statements(source) if not each.startswith("__version__ =")]
    return len(rest) == 1 and rest[0].startswith("if __name__ == '__main__':")


def is_stray(name: str, projects: Collection[str]) -> bool:
    """Whether the wheels of `projects` packed this file of site-packages by accident."""
    if folder := _STRAY_FOLDER.match(name):
        return folder[1] not in projects
    is_stray_at_top = "/" not in name and _STRAY_AT_TOP.fullmatch(name)
    return bool(is_stray_at_top or _STRAY_FILE.fullmatch(posixpath.basename(name)))
