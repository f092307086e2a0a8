"""Check that Python finds each extension module, and that the module suits its Python and NumPy."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress

from buildkit.audit.findings import Finding, finding, listing
from buildkit.audit.pythons import (
    STABLE_SUFFIXES,
    Python,
    format_ranges,
    pythons_exporting,
    pythons_installing,
)
from buildkit.audit.selection import is_sample
from buildkit.audit.subject import Subject, share_an_environment
from buildkit.audit.system_libraries import may_provide_beyond_libc
from buildkit.binary.artifact import Artifact, Binary
from buildkit.binary.facts import NumpyAbi
from buildkit.binary.loader import Load
from buildkit.binary.wheel import Wheel

_TAGGED = re.compile(r"\.(abi3t?|cpython-[^.]+|pypy[^.]+|graalpy[^.]+)\.so")
_MAKES_A_MODULE = frozenset({"PyModule_Create2", "PyModuleDef_Init"})
_PYTHON_NAME = ("Py", "_Py")
_DEBUG_ABI = re.compile(r"cp\d+t?d")

# Releases to try a requirement on. One that allows some NumPy 2 allows one of these, or names it.
_NUMPY_2 = ("2.0.0", "2.0.2", "2.1.3", "2.2.6", "2.3.0", "2.99")
_OLD_BINDINGS = {"pybind11": "pybind11 before 2.12", "rust-numpy": "rust-numpy before 0.22"}


def init_functions(subject: Subject) -> Iterator[Finding]:
    """Report extension modules that lack the init function for their file name.

    A file with no init function may be meant for ctypes, so it takes some sign that it is a module.
    """
    needed = {posixpath.basename(name) for each in subject.native for name in each.elf.needed}
    expected = {name for each in subject.native if _is_module(each) for name in _init_names(each)}
    for load in subject.loads:
        binary, elf = load.root, load.root.elf
        stem, suffix = _split(binary)
        is_tagged = _TAGGED.fullmatch(suffix)
        if not (is_tagged or suffix == ".so") or elf.kind != "library" or _has_init(load):
            continue
        strings = subject.artifact.python.strings
        if binary.name in needed or stem in strings or any(map(binary.is_named_by, strings)):
            continue
        wanted = _init_names(binary)[0]
        others = [name for name in elf.init_functions if is_tagged or name not in expected]
        if not is_tagged and stem.startswith("lib"):  # a library may hold modules to embed
            others = [name for name in others if name == f"PyInit_{stem[3:]}"]
        if others:
            message = f"exports {listing(others, 3)}, but Python looks for {wanted}"
            name = others[0].partition("_")[2] + suffix
            fix = f"rename the file to {name}, or rename the module in its source"
        elif elf.exports_starting_with(f"_Z{len(wanted)}{wanted}"):
            message = f"exports {wanted} under a C++ name, where Python does not find it"
            fix = "declare the function with PyMODINIT_FUNC"
        elif elf.imports & _MAKES_A_MODULE and (is_tagged or not stem.startswith("lib")):
            if elf.init_functions:
                continue
            message = f"makes a Python module, but does not export {wanted}"
            fix = "declare the function with PyMODINIT_FUNC, and keep it global in a version script"
        else:
            continue
        yield finding("init-function", binary.path, message, fix)


def module_suffixes(subject: Subject) -> Iterator[Finding]:
    """Report modules whose file names a Python that the artifact is for does not import.

    A module may come in several files, one for each Python.
    """
    target, wheel = subject.target, subject.artifact.wheel
    modules: dict[str, list[Binary]] = defaultdict(list)
    needed = {name for each in subject.native for name in each.elf.needed}
    for binary in filter(_is_module, subject.native):
        if needed.isdisjoint({binary.name, binary.elf.soname}) or _TAGGED.search(binary.name):
            modules[binary.path.removesuffix(_split(binary)[1])].append(binary)
    pythons = _pythons(subject) if modules else []
    for module, files in modules.items():
        suffixes = [_split(each)[1] for each in files]
        finders = [
            p for p in pythons if any(p.finds(s, target.arch, target.libc) for s in suffixes)
        ]
        if not (unable := [python for python in pythons if python not in finders]):
            continue
        whose = f"a wheel for {wheel.name.python}-{wheel.name.abi}" if wheel else target.name
        message = (
            f"is not a name that Python {format_ranges(unable)} imports, though {whose} is for that"
        )
        if not wheel:
            fix = f"install the package again, for Python {unable[0]}"
        elif len(pythons) == 1:
            name = posixpath.basename(module) + unable[0].suffix(target.arch, target.libc)
            fix = f"build it with the Python that the wheel is for, which names it {name}"
        else:
            fix = "build it for the limited API, as NAME.abi3.so, or tag the wheel for one Python"
        has_fallback = f"{module}.py" in subject.artifact.python_sources
        if has_fallback:
            message += f"; {posixpath.basename(module)}.py is imported in its place"
        # A wheel with a file for each of several Pythons has only fallen behind the newest.
        is_mild = has_fallback or min(len(finders), len(files)) > 1
        yield finding("module-suffix", files[0].path, message, fix, "warning" if is_mild else None)


def python_symbols(subject: Subject) -> Iterator[Finding]:
    """Report uses of Python's C API that a supported release, or the stable ABI, lacks.

    On import, Python binds every symbol of a module and of the libraries that it needs.
    """
    wheel = subject.artifact.wheel
    loads = [load for load in subject.loads if load.root.elf.is_extension_module]
    if not loads or (wheel and _DEBUG_ABI.match(wheel.name.abi)):
        return
    pythons, seen = _pythons(subject), set()
    for load in loads:
        suffix = _split(load.root)[1]
        if not (releases := _importing(subject, suffix, pythons)):
            continue
        is_stable = wheel and "abi3" in wheel.name.abi and suffix in (".so", *STABLE_SUFFIXES)
        for member in load.members:
            if (member, suffix) in seen:
                continue
            seen.add((member, suffix))
            names = {name for name in member.elf.required_imports if name.startswith(_PYTHON_NAME)}
            lacking = _lacking(subject, load, names, releases)
            if lacking:
                yield _lacking_finding(member, lacking, releases, bool(is_stable))
            if is_stable and wheel:
                yield from _unstable(member, names - lacking, wheel.name.python)


def _pythons(subject: Subject) -> list[Python]:
    if wheel := subject.artifact.wheel:
        return pythons_installing(wheel)
    return [subject.target.python] if subject.target.python else []


def _importing(subject: Subject, suffix: str, pythons: Sequence[Python]) -> list[Python]:
    """Return the known releases that would load a file with this suffix."""
    if not pythons and (named := Python.of_suffix(suffix)):
        pythons = [named]
    target = subject.target
    return [p for p in pythons if p.is_known and p.finds(suffix, target.arch, target.libc)]


def _lacking(subject: Subject, load: Load, names: Set[str], releases: list[Python]) -> set[str]:
    """Return the names that one of the releases lacks, and that no other library provides."""
    lacking = {name for release in releases for name in release.lacks(names)}
    outside = {link.name for link in load.links if not link.provider} if lacking else set()
    return {
        name
        for name in lacking
        if not any(name in other.elf.exports for other in (*load.members, *subject.native))
        # A name that no Python has may be another library's.
        and (pythons_exporting(name) or not may_provide_beyond_libc(outside, name, subject.target))
    }


def _lacking_finding(
    binary: Binary, names: Set[str], releases: list[Python], stable: bool
) -> Finding:
    without = [release for release in releases if release.lacks(names)]
    shown = (
        f"{name} (in {format_ranges(pythons_exporting(name)) or 'no Python 3.7 or later'})"
        for name in names
    )
    message = f"uses {listing(shown, 4)}, which Python {format_ranges(without)} does not have"
    fix = f"compile it with the headers of Python {without[0]}, from a source that supports that"
    if stable:
        fix = "define Py_LIMITED_API as the oldest Python in the wheel's tag, or raise that tag"
    return finding("python-abi", binary.path, message, fix)


def _unstable(binary: Binary, names: Set[str], tags: str) -> Iterator[Finding]:
    """Report symbols outside the stable ABI that the tags name.

    The module loads today, but nothing promises that they stay as they are.
    """
    import abi3info  # slow, and needed only for abi3 wheels

    oldest = min((int(minor) for minor in re.findall(r"cp3(\d{1,3})", tags)), default=0)
    stable = {
        symbol.name
        for table in (abi3info.FUNCTIONS, abi3info.DATAS)
        for symbol, entry in table.items()
        if entry.added.minor <= oldest
    }
    if beyond := [name for name in names - stable if pythons_exporting(name)]:
        message = f"uses {listing(beyond)}, which the stable ABI of Python 3.{oldest} lacks"
        yield finding("unstable-abi", binary.path, message)


def _split(binary: Binary) -> tuple[str, str]:
    """Return a file's name up to its first dot, and the rest."""
    stem, dot, rest = binary.name.partition(".")
    return stem, dot + rest


def _init_names(binary: Binary) -> tuple[str, str]:
    """Return the functions that Python looks up in this file. 3.15 added the second."""
    name = _split(binary)[0]
    if name == "__init__":
        name = posixpath.basename(binary.folder)
    name = f"_{name}" if name.isascii() else f"U_{name.encode('punycode').decode()}"
    name = name.replace("-", "_")
    return f"PyInit{name}", f"PyModExport{name}"


def _is_module(binary: Binary) -> bool:
    return not binary.elf.exports.isdisjoint(_init_names(binary))


def _has_init(load: Load) -> bool:
    """Whether a file, or one of its dependencies, has the init function. dlsym searches both."""
    names = _init_names(load.root)
    return any(not member.elf.exports.isdisjoint(names) for member in load.members)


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
    if not users or not wheel or wheel.project == "numpy":
        return
    versions = [
        each.wheel.name.release
        for each in inputs
        if each.wheel and each.wheel.project == "numpy" and share_an_environment(wheel, each.wheel)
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
