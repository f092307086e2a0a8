"""The packages that a wheel needs, resolved for the target and kept in the cache."""

import re
from collections.abc import Iterable, Sequence
from importlib.metadata import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename

from buildkit.core import pip
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import file_digest, link_tree
from buildkit.core.inputs import Input
from buildkit.sandbox.libraries import facts_of, is_library
from buildkit.sandbox.wheels import Wheel, read_wheel, unpack
from buildkit.toolchain.pythons import TargetPython

_CUDA_LIBRARY = re.compile(r"lib(cu(da|blas|dnn|fft|file|pti|rand|solver|sparse)|nccl|nv)")


def split_requests(requests: Iterable[str | Path]) -> tuple[list[Wheel], list[Requirement]]:
    """Tell the wheel files that a user asks for from the requirements."""
    wheels, requirements = [], []
    for request in requests:
        if isinstance(request, Path) or (request.endswith(".whl") and "://" not in request):
            wheels.append(read_wheel(Path(request)))
            continue
        try:
            requirements.append(Requirement(request))
        except InvalidRequirement as error:
            raise InputError(
                f"'{request}' is neither a wheel file nor a requirement.",
                "Write it like dist/demo-1.0-py3-none-any.whl, or like 'numpy>=2'.",
            ) from error
    return wheels, requirements


def install_packages(
    context: Context,
    prefix: Path,
    wheels: Sequence[Wheel],
    requirements: Sequence[Requirement],
    python: TargetPython,
    platforms: Sequence[str],
) -> list[Path]:
    """Install everything in `prefix`. Returns the first wheel's files, relative to it."""
    arch = re.sub(r"^.*linux(_\d+_\d+)?_", "", platforms[0])
    wanted = [each for each in requirements if _applies(each, python.version, arch)]
    with context.scratch() as scratch:
        for wheel in wheels:
            if (scratch / wheel.name).exists():
                raise InputError(f"Two of the wheels are {wheel.name}.", "Give only one of them.")
            unpack(wheel.path, scratch / wheel.name, python.version)
            wanted += _dependencies(context, wheel, scratch / wheel.name, python.version, arch)
        if remote := _not_among(wheels, wanted):
            for package in sorted(_fetch(context, remote, python, platforms).iterdir()):
                if package.is_dir() and not (scratch / package.name).exists():
                    link_tree(package, prefix)
        for wheel in reversed(wheels):
            link_tree(scratch / wheel.name, prefix)
        first = [scratch / wheel.name for wheel in wheels[:1]]
        return sorted(f.relative_to(top) for top in first for f in top.rglob("*") if f.is_file())


def is_for_gpu(requirement: Requirement) -> bool:
    return canonicalize_name(requirement.name).startswith("nvidia-")


def _applies(requirement: Requirement, python: str, arch: str) -> bool:
    target = {
        "python_version": python,
        "python_full_version": f"{python}.99",
        "implementation_name": "cpython",
        "platform_python_implementation": "CPython",
        "platform_machine": arch,
        "extra": "",
    }
    return requirement.marker is None or requirement.marker.evaluate(target)


def _dependencies(
    context: Context, wheel: Wheel, files: Path, python: str, arch: str
) -> list[Requirement]:
    """The sandbox has no GPU, so NVIDIA's huge packages matter only if they are linked."""
    wanted = [each for each in wheel.requirements if _applies(each, python, arch)]
    nvidia = list(filter(is_for_gpu, wanted))
    if not nvidia or any(
        _CUDA_LIBRARY.match(soname)
        for library in filter(is_library, files.rglob("*"))
        for soname in facts_of(library).needed
    ):
        return wanted
    context.note(f"Leaving out {', '.join(each.name for each in nvidia)}: the sandbox has no GPU.")
    return [each for each in wanted if each not in nvidia]


def _not_among(wheels: Sequence[Wheel], requirements: Sequence[Requirement]) -> list[str]:
    """What must come from an index, written without markers."""
    given = {wheel.name: wheel for wheel in wheels}
    remote = set()
    for requirement in requirements:
        bare = Requirement(str(requirement))
        bare.marker, bare.name = None, canonicalize_name(bare.name)
        if not (wheel := given.get(canonicalize_name(bare.name))):
            remote.add(str(bare))
        elif not bare.specifier.contains(wheel.version, prereleases=True):
            raise InputError(
                f"{wheel.path.name} does not satisfy the requirement {bare}.",
                "Give a wheel of that version, or leave it out.",
            )
    return sorted(remote)


def _fetch(
    context: Context, requirements: Sequence[str], python: TargetPython, platforms: Sequence[str]
) -> Path:
    """A cache folder with one unpacked prefix for each distribution."""
    listed = ", ".join(requirements)
    group = pip.group_name("test", requirements)

    def fill(entry: Path, pins: Sequence[Input]) -> list[Input]:
        context.require_network(f"{listed} for Python {python.version} on {platforms[0]}")
        context.step(f"Fetching {listed} for the target")
        options = ["--only-binary=:all:", f"--python-version={python.version}.99"]
        options += [f"--platform={platform}" for platform in platforms]
        # pip judges markers by the Python that it runs on, so run it on the target's if it can.
        supported = python.version in SpecifierSet(metadata("pip")["Requires-Python"])
        inputs = []
        with context.scratch() as scratch:
            downloads = scratch / "downloads"
            options += pip.asking_for(requirements, pins, scratch)
            result = pip.run_pip(
                context,
                ["download", "--quiet", "--dest", downloads, *options],
                python=python.executable if supported else None,
            )
            if not result.ok:
                pip.refuse_other_files(context, result)
                raise UnavailableError(
                    f"pip finds no wheels of {listed} for Python {python.version} on "
                    f"{platforms[0]}:\n{result.tail(8)}",
                    "Check the network and pip's index settings. If a package has no wheel for "
                    "this target, build one and pass it with --with.",
                )
            for archive in downloads.iterdir():
                if archive.suffix != ".whl":
                    raise InputError(f"{archive.name} is not a wheel.", "Build it into one first.")
                name, version, *_ = parse_wheel_filename(archive.name)
                unpack(archive, entry / name, python.version)
                inputs.append(Input("python", group, name, str(version), file_digest(archive)))
        return inputs

    key = fingerprint(requirements, platforms)
    return context.pinned("sandbox", f"packages-{python.version}-{key}", ("python", group), fill)
