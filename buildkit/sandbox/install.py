"""Choose what a sandbox installs: wheels that suit the target, and their dependencies."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from buildkit.audit.system_libraries import CXX_RUNTIME
from buildkit.binary.elf import read_elf_tables
from buildkit.binary.wheel import Wheel, read_wheel
from buildkit.core import cache, process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import CheckFailedError, InputError
from buildkit.core.files import file_digest, link_tree, read_text
from buildkit.core.ledger import Input
from buildkit.core.versions import allows_python, python_number, version_key
from buildkit.cuda.releases import NVIDIA_LIBRARY
from buildkit.index.cache import cached_packages
from buildkit.index.request import ResolveRequest, supported_tags
from buildkit.records.output_folder import WHEELHOUSE_RECORD, wheels_of_wheelhouse
from buildkit.sandbox.installed import Distribution, installed_files, unpack
from buildkit.sandbox.system import is_library
from buildkit.target.platforms import platform_tags
from buildkit.target.profile import Profile
from buildkit.toolchain.python import FIRST_FREE_THREADED, TargetPython, choose_python

if TYPE_CHECKING:
    from buildkit.index.install import Resolution

_PYTHON_MINORS = range(8, 21)
_HASHED_AT_ONCE = 4

_WHEEL_FILE = re.compile(r"((?!.*://).*\.whl)(\[[\w\s,.-]*\])?", re.IGNORECASE)
_OTHER_FILE = re.compile(r"[^@;]*\.(txt|in|tar\.gz)", re.IGNORECASE)
_PATCH_RELEASE = re.compile(r'"3\.\d+\.[1-9]')
_IN_WHEELHOUSES = (".whl", ".json", ".txt", ".toml", ".md", ".log")
BUILD_ONE = "Build one for this profile with 'buildkit wheel'."
_HELD_BACK = ".held-back.txt"


def choose_packages(
    requests: Iterable[str | Path | Wheel], profile: Profile, python: str | None
) -> tuple[str, list[Wheel], list[Requirement]]:
    """Return the Python, the wheels and the requirements to install for a user's `requests`.

    Fails if the target's pip would refuse one of the wheels.
    """
    wheels, requirements = split_requests(requests)
    version = python_for(wheels, profile, python)
    for refusal in filter(None, (platform_refusal(each, profile) for each in wheels)):
        raise CheckFailedError(refusal, BUILD_ONE)
    return version, wheels, requirements


def split_requests(requests: Iterable[str | Path | Wheel]) -> tuple[list[Wheel], list[Requirement]]:
    """Split what a user asks to install into wheel files and requirements.

    A wheelhouse stands for all of its wheels, except those of a project that is given separately.
    """
    wheels, requirements, from_wheelhouses = [], [], list[Wheel]()
    for request in requests:
        is_path = "/" in str(request)  # a bare name means the project, even beside its source
        if isinstance(request, Wheel):
            wheels.append(request)
        elif (gathered := wheels_of_wheelhouse(Path(request))) is not None:
            from_wheelhouses += as_whole_set(gathered)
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


def as_whole_set(files: Iterable[str | Path]) -> list[Wheel]:
    """Read the wheels of a finished set, without the requirements that the set does not meet.

    A lock file may have overridden or excluded those. Extras that no wheel asks for stay whole.
    What only some patch releases of Python need stays too, as the set may be for another.
    """
    wheels = [read_wheel(Path(each)) for each in files]
    versions = {each.project: each.version for each in wheels}
    always = [it for each in wheels for it in each.dependencies if "extra" not in str(it.marker)]
    asked = {(canonicalize_name(each.name), extra) for each in always for extra in each.extras}

    def is_set_aside(wheel: Wheel, requirement: Requirement) -> bool:
        if version := versions.get(canonicalize_name(requirement.name)):
            return not requirement.specifier.contains(version, prereleases=True)
        if canonicalize_name(requirement.name) == CXX_RUNTIME:  # which the sandbox supplies
            return False
        if _PATCH_RELEASE.search(str(requirement.marker)):
            return False
        extras = re.findall(r'extra == "(.*?)"', str(requirement.marker))
        return not extras or any((wheel.project, each) in asked for each in extras)

    return [it.without([*filter(partial(is_set_aside, it), it.dependencies)]) for it in wheels]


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


def choose_distributions(
    context: Context,
    wheels: Sequence[Wheel],
    requirements: Sequence[Requirement],
    python: TargetPython,
    platforms: Sequence[str],
    release: str = "",
) -> list[Distribution]:
    """Return the wheels with all that they and the requirements need, the first wheel last.

    `release` is the patch release of the Python that will run them, if it is known.
    """
    target = ResolveRequest("test", (), python.version, python.executable, tuple(platforms))
    target = replace(target, releases=(release,) if release else ())
    given: dict[str, Wheel] = {}
    for wheel in wheels:
        if wheel.project in given:
            raise InputError(f"Two of the wheels are {wheel.project}.", "Give only one of them.")
        given[wheel.project] = _without_unlinked_nvidia(context, wheel, target, python)
    describe = partial(Distribution.of, context, python=python.version)
    distributions = process.in_parallel(describe, reversed(wheels), _HASHED_AT_ONCE)
    target = replace(target, given=tuple(given.values()))
    if remote := target.beyond_given(requirements):
        entry = _fetch(context, replace(target, requirements=remote))
        distributions[:0] = (
            Distribution(each.name, each.digest, partial(link_tree, entry / each.name))
            for each in cache.inputs_of(entry) or ()
            if each.name not in given
        )
    return distributions


def _requirement(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement as error:
        fix = "Write it like dist/demo-1.0-py3-none-any.whl, or like 'numpy>=2'."
        raise InputError(f"'{text}' is neither a wheel file nor a requirement.", fix) from error


def _is_for_gpu(package: Requirement | Input) -> bool:
    return canonicalize_name(package.name).startswith("nvidia-")


def _without_unlinked_nvidia(
    context: Context, wheel: Wheel, target: ResolveRequest, python: TargetPython
) -> Wheel:
    """Drop a wheel's dependencies on NVIDIA's huge packages, unless it links them.

    The sandbox has no GPU, so nothing else could use them.
    """
    nvidia = [each for each in wheel.dependencies if _is_for_gpu(each) and target.applies(each)]
    if not nvidia:
        return wheel
    with installed_files(context, Distribution.of(context, wheel, python.version), python) as files:
        libraries = map(read_elf_tables, filter(is_library, files.rglob("*.so*")))
        if any(NVIDIA_LIBRARY.match(soname) for each in libraries for soname in each.needed):
            return wheel
    context.note(f"Leaving out {', '.join(each.name for each in nvidia)}: the sandbox has no GPU.")
    return wheel.without(nvidia)


def _fetch(context: Context, request: ResolveRequest) -> Path:
    """Return a cache folder with one unpacked prefix for each distribution of the request."""

    def fill(entry: Path, resolution: "Resolution") -> Iterator[Input]:
        for name, archive in resolution.fetch().items():
            assert archive  # only wheels are resolved for a target
            unpack(archive, entry / name, request.python)
            version = str(parse_wheel_filename(archive.name)[1])
            yield Input("python", request.group, name, version, file_digest(archive))
        if warning := resolution.held_back():
            (entry / _HELD_BACK).write_text(warning, "utf-8")

    key = fingerprint(list(request.requirements), list(request.platforms))
    entry = cached_packages(context, "sandbox", f"packages-{request.python}-{key}", request, fill)
    taken = ", ".join(f"{each.name} {each.version}" for each in cache.inputs_of(entry) or ())
    context.note(f"Using {taken}.")
    if (entry / _HELD_BACK).exists():
        context.warn(read_text(entry / _HELD_BACK))
    return entry
