"""Check that a wheel's binaries work with the NumPy that is installed beside them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from buildkit.audit.dependencies import share_an_environment
from buildkit.audit.findings import Finding, finding
from buildkit.audit.selection import is_sample
from buildkit.binary.artifact import Artifact, Binary
from buildkit.binary.numpy_abi import NumpyAbi
from buildkit.binary.wheel import Wheel

# Releases to try a requirement on. One that allows some NumPy 2 allows one of these, or names it.
_NUMPY_2 = ("2.0.0", "2.0.2", "2.1.3", "2.2.6", "2.3.0", "2.99")
_OLD_BINDINGS = {"pybind11": "pybind11 before 2.12", "rust-numpy": "rust-numpy before 0.22"}


def allowed_numpy(binaries: Sequence[Binary]) -> str | None:
    """Return the NumPy releases that the binaries can work with, as a version specifier.

    It is empty if they use NumPy's ABI and show no limit, and None if they do not use it.
    """
    users = _users(binaries)
    if not users:
        return None
    oldest = max((abi.oldest for abi in users.values() if abi.oldest), key=_numbers, default=None)
    limits = [f">={oldest}"] if oldest else []
    return ",".join([*limits, "<2"] if _need_numpy_1(users) else limits)


def check_numpy(artifact: Artifact, inputs: Sequence[Artifact]) -> Iterator[Finding]:
    """Check a wheel against the NumPy among the inputs, or else those that pip may choose."""
    users, wheel = _users(artifact.binaries), artifact.wheel
    if not users or not wheel or _is_numpy(wheel):
        return
    versions = [
        each.wheel.name.release
        for each in inputs
        if each.wheel and _is_numpy(each.wheel) and share_an_environment(wheel, each.wheel)
    ]
    certain = _need_numpy_1(users)
    for path, abi in users.items():
        if versions:
            yield from _against(path, abi, versions, is_certain=path in certain)
    if certain and not versions and _allows_numpy_2(wheel):
        message = f"{_built_for(users[certain[0]])}, but the wheel lets pip install NumPy 2"
        yield finding("numpy-abi", certain[0], message, severity="note")


def _against(
    path: str, abi: NumpyAbi, versions: Sequence[str], *, is_certain: bool
) -> Iterator[Finding]:
    """Report a binary that suits none of the versions. A folder may offer several."""
    newest = max(versions, key=_numbers)
    if abi.oldest and _numbers(newest) < _numbers(abi.oldest):
        message = f"needs NumPy {abi.oldest} or later, and cannot work with NumPy {newest}"
        fix = f"require 'numpy>={abi.oldest}', or use an older release of this package"
        yield finding("numpy-abi", path, message, fix)
    elif abi.major == 1 and min(map(_numbers, versions)) >= (2,):
        verdict = "cannot work" if is_certain else "may not work"
        message = f"{_built_for(abi)}, and {verdict} with NumPy {newest}"
        yield finding("numpy-abi", path, message, severity="error" if is_certain else "note")


def _users(binaries: Sequence[Binary]) -> dict[str, NumpyAbi]:
    return {b.path: b.elf.numpy for b in binaries if b.elf.numpy and not is_sample(b.path)}


def _need_numpy_1(users: dict[str, NumpyAbi]) -> list[str]:
    """Return the binaries that are sure to break on NumPy 2.

    Old rust-numpy misreads fields that few calls use: tokenizers 0.15 fails only on arrays of
    strings. Old pybind11 and Cython are trusted in a wheel whose other binaries were built for
    NumPy 2. A module that is there in a build for each NumPy is chosen at run time.
    """
    ported = {_module_name(path) for path, abi in users.items() if abi.major == 2}
    breaking = ("C API",) if ported else ("C API", "Cython", "pybind11")
    return [
        path
        for path, abi in users.items()
        if abi.major == 1 and abi.binding in breaking and _module_name(path) not in ported
    ]


def _module_name(path: str) -> str:
    """Return the name that a module's builds share: `core_np` for core_np1.so and core_np2.so."""
    return path.rpartition("/")[2].partition(".")[0].rstrip("0123456789")


def _built_for(abi: NumpyAbi) -> str:
    return f"was built for NumPy 1 ({_OLD_BINDINGS.get(abi.binding, abi.binding)})"


def _is_numpy(wheel: Wheel) -> bool:
    return wheel.project == "numpy"


def _numbers(version: str) -> tuple[int, ...]:
    """Return the major and minor number, which is all that the ABI depends on."""
    return tuple(int(part) for part in version.split(".")[:2] if part.isdecimal())


def _allows_numpy_2(wheel: Wheel) -> bool:
    """Whether no requirement, under any marker, keeps NumPy 2 out."""
    from packaging.requirements import InvalidRequirement, Requirement  # slow, and seldom needed

    for line in wheel.metadata.requirements:
        with suppress(InvalidRequirement):
            if (
                line.lower().startswith("numpy")
                and (it := Requirement(line)).name.lower() == "numpy"
            ):
                named = [each.version for each in it.specifier if each.version.startswith("2.")]
                tried = (*_NUMPY_2, *(version.removesuffix(".*") for version in named))
                if not any(map(it.specifier.contains, tried)):
                    return False
    return True
