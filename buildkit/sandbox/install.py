"""Check that wheels suit the target, and install them in a sandbox with their dependencies."""

import configparser
import filecmp
import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import installer
from installer.destinations import SchemeDictionaryDestination
from installer.exceptions import InstallerError
from installer.records import InvalidRecordEntry
from installer.sources import WheelFile
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from buildkit.binary.elf import read_elf_tables
from buildkit.binary.wheel import Wheel, is_inert, is_stray, read_metadata, read_wheel, statements
from buildkit.core import cache
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import CheckFailedError, InputError
from buildkit.core.files import file_digest, link_tree, read_text
from buildkit.core.ledger import Input
from buildkit.core.versions import allows_python, python_number, version_key
from buildkit.cuda.releases import NVIDIA_LIBRARY
from buildkit.index.cache import cached_packages
from buildkit.index.request import ResolveRequest, supported_tags
from buildkit.records.output_folder import WHEELHOUSE_RECORD, wheels_of_wheelhouse
from buildkit.sandbox.system import PREFIX, is_library, site_packages
from buildkit.target.platforms import platform_tags
from buildkit.target.profile import Profile
from buildkit.toolchain.python import FIRST_FREE_THREADED, TargetPython, choose_python

if TYPE_CHECKING:
    from buildkit.index.uv import Resolution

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

_WHEEL_FILE = re.compile(r"((?!.*://).*\.whl)(\[[\w\s,.-]*\])?", re.IGNORECASE)
_OTHER_FILE = re.compile(r"[^@;]*\.(txt|in|tar\.gz)", re.IGNORECASE)
_IN_WHEELHOUSES = (".whl", ".json", ".txt", ".toml", ".md", ".log")
BUILD_ONE = "Build one for this profile with 'buildkit wheel'."
_HELD_BACK = ".held-back.txt"


def choose_packages(
    requests: Iterable[str | Path], profile: Profile, python: str | None
) -> tuple[str, list[Wheel], list[Requirement]]:
    """Return the Python, the wheels and the requirements to install for a user's `requests`.

    Fails if the target's pip would refuse one of the wheels.
    """
    wheels, requirements = split_requests(requests)
    version = python_for(wheels, profile, python)
    for refusal in filter(None, (platform_refusal(each, profile) for each in wheels)):
        raise CheckFailedError(refusal, BUILD_ONE)
    return version, wheels, requirements


def split_requests(requests: Iterable[str | Path]) -> tuple[list[Wheel], list[Requirement]]:
    """Split what a user asks to install into wheel files and requirements.

    A wheelhouse stands for all of its wheels, except those of a project that is given separately.
    """
    wheels, requirements, from_wheelhouses = [], [], list[Wheel]()
    for request in requests:
        is_path = "/" in str(request)  # a bare name means the project, even beside its source
        if (gathered := wheels_of_wheelhouse(Path(request))) is not None:
            from_wheelhouses += map(read_wheel, gathered)
        elif isinstance(request, Path):
            wheels.append(read_wheel(request))
        elif file := _WHEEL_FILE.fullmatch(request):
            wheels.append(read_wheel(Path(file[1])))
            requirements += [_requirement(wheels[-1].project + file[2])] if file[2] else []
        elif _OTHER_FILE.fullmatch(request.strip()) or (is_path and os.path.isfile(request)):  # noqa: PTH113
            raise InputError(
                f"'{request}' names a file that is not a wheel, and so no package.",
                "Give a requirements file with -r, or its wheelhouse with --with DIR. If a package "
                f"does have that name, write '{request}>=0'.",
            )
        elif os.path.isdir(request) and (is_path or _looks_like_wheelhouse(Path(request))):  # noqa: PTH112
            raise InputError(
                f"The folder {request} is no wheelhouse: it has no {WHEELHOUSE_RECORD}.",
                "Finish it with 'buildkit wheelhouse', or name the wheel files. For the index's "
                f"package of that name, write '{Path(request).name}>=0'.",
            )
        else:
            requirements.append(_requirement(request))
    named = {each.project for each in wheels}
    by_name = {each.project: each for each in from_wheelhouses if each.project not in named}
    return [*wheels, *by_name.values()], requirements


def _looks_like_wheelhouse(folder: Path) -> bool:
    """Whether it holds wheels, or no code or data at any depth, as after a failed run."""
    files = (each for each in folder.rglob("[!.]*") if not each.is_dir())
    return any(folder.glob("*.whl")) or all(each.suffix in _IN_WHEELHOUSES for each in files)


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


def dependencies_to_fetch(
    context: Context, dependencies: Sequence[str], *, may_link_cuda: bool
) -> list[list[Requirement]]:
    """Return each set of packages that the test of a wheel may need, before it is built."""
    declared = list(map(_requirement, dependencies))
    without_gpu = [each for each in declared if not _is_for_gpu(each)]
    if (pinned := context.ledger.pinned) is not None:  # then the lock file knows
        may_link_cuda &= any(pin.kind == "python" and _is_for_gpu(pin) for pin in pinned)
    return [without_gpu, declared] if may_link_cuda and without_gpu != declared else [without_gpu]


def install_packages(
    context: Context,
    prefix: Path,
    wheels: Sequence[Wheel],
    requirements: Sequence[Requirement],
    python: TargetPython,
    platforms: Sequence[str],
) -> list[Path]:
    """Install everything in `prefix`, and return the first wheel's files, relative to it."""
    target = ResolveRequest("test", (), python.version, python.executable, tuple(platforms))
    with context.scratch() as scratch:
        given: dict[str, Wheel] = {}
        for wheel in wheels:
            if wheel.project in given:
                raise InputError(
                    f"Two of the wheels are {wheel.project}.", "Give only one of them."
                )
            unpack(wheel.path, scratch / wheel.project, python.version)
            given[wheel.project] = _without_unlinked_nvidia(
                context, wheel, scratch / wheel.project, target
            )
        trees = [scratch / wheel.project for wheel in reversed(wheels)]
        if remote := sorted(set(_left_to_resolve(given, requirements, target))):
            request = replace(target, requirements=tuple(remote), given=tuple(given.values()))
            fetched = sorted(_fetch(context, request).iterdir())
            trees[:0] = (each for each in fetched if each.is_dir() and each.name not in given)
        _check_shared_files(trees, python.version)
        for tree in trees:
            link_tree(tree, prefix)
        first = [scratch / wheel.project for wheel in wheels[:1]]
        return sorted(f.relative_to(top) for top in first for f in top.rglob("*") if f.is_file())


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


def _check_shared_files(trees: Sequence[Path], python: str) -> None:
    """Refuse unpacked wheels that put different code or package data at one path.

    pip overwrites such a file in silence, and its order depends on how the set was asked for.
    """
    owners: dict[Path, Path] = {}
    for tree in trees:
        site = site_packages(tree, python)
        for file in sorted(each for each in site.rglob("*") if each.is_file()):
            name = file.relative_to(site)
            other = owners.setdefault(name, tree)
            if other == tree or is_stray(str(name), (other.name, tree.name)):
                continue
            if _conflict(file, site_packages(other, python) / name):
                raise CheckFailedError(
                    f"{other.name} and {tree.name} both install {name}, with different contents, "
                    "so what works depends on the order in which pip installs them.",
                    "Leave one of the two out.",
                )


def _conflict(one: Path, other: Path) -> bool:
    """Whether it matters which of two copies of a file is installed."""
    if filecmp.cmp(one, other, shallow=False):
        return False
    if one.suffix != ".py":
        return not is_inert(one.name, b"")
    sources = (one.read_bytes(), other.read_bytes())
    is_same_code = statements(sources[0]) == statements(sources[1])
    return not (is_same_code or all(is_inert(one.name, each) for each in sources))


def _requirement(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement as error:
        fix = "Write it like dist/demo-1.0-py3-none-any.whl, or like 'numpy>=2'."
        raise InputError(f"'{text}' is neither a wheel file nor a requirement.", fix) from error


def _is_for_gpu(package: Requirement | Input) -> bool:
    return canonicalize_name(package.name).startswith("nvidia-")


def _without_unlinked_nvidia(
    context: Context, wheel: Wheel, files: Path, target: ResolveRequest
) -> Wheel:
    """Drop a wheel's dependencies on NVIDIA's huge packages, unless its `files` link them.

    The sandbox has no GPU, so nothing else could use them.
    """
    nvidia = [each for each in wheel.dependencies if _is_for_gpu(each) and target.applies(each)]
    if not nvidia or any(
        NVIDIA_LIBRARY.match(soname)
        for library in filter(is_library, files.rglob("*"))
        for soname in read_elf_tables(library).needed
    ):
        return wheel
    context.note(f"Leaving out {', '.join(each.name for each in nvidia)}: the sandbox has no GPU.")
    return wheel.without(nvidia)


def _left_to_resolve(
    given: dict[str, Wheel], requirements: Sequence[Requirement], target: ResolveRequest
) -> Iterator[str]:
    """Yield the requirements that no given wheel satisfies, spelt as lock files have them."""
    wanted = [each for each in requirements if target.applies(each)]
    wanted += [it for wheel in given.values() for it in wheel.dependencies if target.applies(it)]
    for requirement in wanted:  # which grows meanwhile
        bare = copy(requirement)
        bare.marker, bare.name = None, canonicalize_name(bare.name)
        if not (wheel := given.get(bare.name)):
            yield str(bare)
        elif not bare.specifier.contains(wheel.version, prereleases=True):
            raise InputError(
                f"{wheel.path.name} does not satisfy the requirement {bare}.",
                "Give a wheel of that version, or leave it out.",
            )
        else:
            more = (it for x in bare.extras for it in wheel.dependencies if target.applies(it, x))
            wanted += [each for each in more if each not in wanted]


def _fetch(context: Context, request: ResolveRequest) -> Path:
    """Return a cache folder with one unpacked prefix for each distribution of the request."""

    def fill(entry: Path, resolution: "Resolution") -> Iterator[Input]:
        for name, archive in resolution.fetch().items():
            if not archive or archive.suffix != ".whl":
                raise InputError(f"{name} is not given as a wheel.", "Build it into one first.")
            unpack(archive, entry / name, request.python)
            version = str(parse_wheel_filename(archive.name)[1])
            yield Input("python", request.group, name, version, file_digest(archive))
        if warning := resolution.held_back():
            (entry / _HELD_BACK).write_text(warning, "utf-8")

    for each in map(Requirement, request.requirements):
        if each.url and not urlsplit(each.url).path.endswith(".whl"):
            raise InputError(f"{each.url} is not a wheel.", "Build it into one first.")
    key = fingerprint(list(request.requirements), list(request.platforms))
    entry = cached_packages(context, "sandbox", f"packages-{request.python}-{key}", request, fill)
    taken = ", ".join(f"{each.name} {each.version}" for each in cache.inputs_of(entry) or ())
    context.note(f"Using {taken}.")
    if (entry / _HELD_BACK).exists():
        context.warn(read_text(entry / _HELD_BACK))
    return entry
