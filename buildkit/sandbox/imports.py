"""The default test of installed wheels: writing its script, and reading what that printed.

The script imports extension modules, loads plain libraries, and runs each package's check.
"""

import json
import os
import re
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import Any, Literal

from packaging.utils import canonicalize_name

from buildkit.binary.elf import facts_of
from buildkit.binary.facts import ElfFacts
from buildkit.core.data import data_folder
from buildkit.core.files import inside, read_text
from buildkit.sandbox.ctypes_libraries import absent_libraries
from buildkit.sandbox.environment import Sandbox
from buildkit.sandbox.imports_worker import RECORD, Contents
from buildkit.sandbox.interpreter import site_packages
from buildkit.sandbox.libraries import is_library
from buildkit.sandbox.system import promised_runtime
from buildkit.targets.cpus import is_variant

_MAKES_MODULE = frozenset({"PyModule_Create2", "PyModuleDef_Init"})
_FOR_LINKERS = re.compile(rb"[^\0]*\b(INPUT|GROUP) *\([^\0]*|[\w./+-]+\.so[.\d]*\n?")
_LONGEST_SCRIPT = 4096
_OPTIONAL = re.compile(r"([\w.-]+).*\bextra *==")
# What wheels install beside their package by mistake.
STRAY = re.compile(r"tests?|testing|docs?|examples?|benchmarks?|scripts|tools|setup|conftest")
_LAST_STEP = re.compile(r"(?m)^(import|load|check) \S+\n\Z")
_RECORDS = re.compile(rf"{RECORD}(null|{{.*}})\r?\n")


@dataclass(frozen=True)
class PackageResult:
    name: str
    status: Literal["computed", "imported", "failed"]
    gaps: Sequence[str] = ()
    """A sentence for each thing that the test leaves unproved."""


@dataclass(frozen=True)
class Outcome:
    passed: bool
    """Whether the script reached its end with no failure, whatever its exit code says."""
    output: str
    """What it printed for people."""
    packages: tuple[PackageResult, ...]


def import_script(sandbox: Sandbox, files: Sequence[Path] | None = None) -> str:
    """Return a script that tests what `files` hold: by default, the sandbox's first wheel.

    They are relative to the prefix, and include the METADATA of each wheel that they come from.
    """
    files = sandbox.wheel_files if files is None else files
    site, wheels = site_packages(Path(), sandbox.python), []
    for folder in (it.parent for it in files if it.name == "METADATA" and it.parents[1] == site):
        distribution = PathDistribution(sandbox.prefix / folder)
        listed = {Path(os.path.normpath(site / each)) for each in distribution.files or ()}
        wheels.append(_contents(sandbox, distribution, sorted(listed.intersection(files))))
    worker = read_text(Path(__file__).with_name("imports_worker.py"))
    return f"{worker}\n\nmain({wheels!a})\n"


def read_outcome(output: str) -> Outcome:
    """Read what the script printed. A package may have ended it early, with exit code 0."""
    records = [json.loads(each) for each in _RECORDS.findall(output)]
    packages = tuple({it["name"]: PackageResult(**it) for it in records if it}.values())
    text, has_ended = _RECORDS.sub("", output), None in records
    if not has_ended and _LAST_STEP.search(text):
        text += "The test's process ended here, before the test was over.\n"
    return Outcome(has_ended and all(it.status != "failed" for it in packages), text, packages)


def describe_results(packages: Sequence[PackageResult]) -> str:
    """Say which packages computed, which were only imported, and what is left unproved."""
    sentences = []
    for status, label in (("computed", "Computed and verified"), ("imported", "Only imported")):
        if names := sorted(each.name for each in packages if each.status == status):
            sentences.append(f"{label}: {', '.join(names)}.")
    return " ".join([*sentences, *(gap for each in packages for gap in each.gaps)])


def _contents(sandbox: Sandbox, distribution: PathDistribution, files: Sequence[Path]) -> Contents:
    """Decide what to try of one wheel's files, and in which way."""
    name = canonicalize_name(distribution.name)
    site, prefix = site_packages(Path(), sandbox.python), sandbox.prefix_inside
    importable = {file: file.relative_to(site) for file in files if file.is_relative_to(site)}
    paths = {file: sandbox.prefix / file for file in files}
    binaries = {file: facts_of(path) for file, path in paths.items() if _is_loadable(path)}
    # A library that another one needs may be loadable only through that one's rpath.
    needed = {soname for facts in binaries.values() for soname in facts.needed}
    extensions: dict[str, list[str]] = {}
    libraries, gaps = [], []
    for file, facts in binaries.items():
        # Merely loading a build for a newer CPU can crash. Its package chooses among them.
        if is_variant(str(importable.get(file, file)), above=sandbox.cpu_level or "x86-64"):
            gaps.append(f"{file.name} is named for a newer CPU, and is left out.")
            continue
        module = _module_name(importable[file]) if file in importable else None
        if module and _is_extension(file, module, facts, is_needed=file.name in needed):
            extensions.setdefault(module, []).append(str(prefix / file))
        elif file.name not in needed:
            libraries.append(str(prefix / file))
    modules = _outermost_modules(importable.values())
    packages = [each for each in modules if not _is_stray(each.split("."), name)]
    sources = [file for file in importable if file.suffix == ".py"]
    used = [importable[it] for it in sources if not _is_stray(importable[it].parent.parts, name)]
    for library, file in absent_libraries(sandbox, used).items():
        gaps.append(f"{file} opens the library {library}, which the target does not promise.")
    return Contents(
        name=name,
        packages=packages if packages or extensions or libraries else modules,
        extensions=extensions,
        libraries=libraries,
        sources=[str(prefix / file) for file in sources],
        optional=_modules_of_extras(distribution),
        unavailable=_promised_but_absent(sandbox),
        check=_check_for(name),
        gaps=gaps,
    )


def _is_stray(parts: Sequence[str], distribution: str) -> bool:
    """Whether a module's path leads through tests or the like, which its wheel is not named for."""
    own = distribution.split("-")
    return any(STRAY.fullmatch(each.lstrip("_")) and each not in own for each in parts)


@cache
def _tables() -> dict[str, Any]:
    return tomllib.loads(read_text(data_folder("recipes") / "checks/packages.toml"))


def _look_up(table: str, distribution: str) -> list[Any]:
    """Return each entry of a table in packages.toml whose key matches a distribution's name."""
    return [value for key, value in _tables()[table].items() if fnmatchcase(distribution, key)]


def _check_for(distribution: str) -> str:
    """Return the source of a distribution's check, or nothing if it has none."""
    name = next(iter(_look_up("checks", distribution)), distribution)
    script = data_folder("recipes") / "checks" / f"{name}.py"
    return read_text(script) if script.is_file() else ""


def _modules_of_extras(distribution: PathDistribution) -> list[str]:
    """Return the modules of the other packages that a wheel's extras require, in lower case."""
    matches = filter(None, map(_OPTIONAL.match, distribution.requires or ()))
    names = {canonicalize_name(it[1]) for it in matches} - {canonicalize_name(distribution.name)}
    known = (module for name in names for each in _look_up("modules", name) for module in each)
    return sorted({each.lower().replace("-", "_") for each in (*names, *known)})


def _promised_but_absent(sandbox: Sandbox) -> list[str]:
    """Libraries such as X11, which manylinux promises, or modules that Alpine's Python has."""
    if sandbox.profile.libc.kind != "glibc":
        return ["_ssl", "_sqlite3", "_bz2", "_lzma"]
    libdir = inside(sandbox.system.root, sandbox.system.libdir)
    return [it for it in promised_runtime(sandbox.profile).sonames if not (libdir / it).exists()]


def _is_loadable(path: Path) -> bool:
    """Not a linker's script, or a link that was packed as text. Only linkers look at those."""
    if not is_library(path):
        return False
    return path.stat().st_size >= _LONGEST_SCRIPT or not _FOR_LINKERS.fullmatch(path.read_bytes())


def _is_extension(file: Path, name: str, facts: ElfFacts, *, is_needed: bool) -> bool:
    """Whether it is meant as one. Its init function may be misnamed, mangled or hidden."""
    if f"PyInit_{name.rpartition('.')[2]}" in facts.exports:
        return file.suffix == ".so"
    is_plain = file.name.startswith("lib") and file.name.count(".") == 1
    if is_needed or is_plain or file.suffix != ".so":
        return False
    return bool(facts.imports & _MAKES_MODULE) or any("PyInit" in each for each in facts.exports)


def _module_name(file: Path) -> str | None:
    parts = [*file.parent.parts, file.name.partition(".")[0]]
    if parts[-1] == "__init__":
        parts.pop()
    # mypyc names a module after a checksum, which may begin with a digit.
    return ".".join(parts) if all(f"_{part}".isidentifier() for part in parts) else None


def _outermost_modules(files: Iterable[Path]) -> list[str]:
    """Top-level modules and packages; for a namespace package, the ones in it."""
    sources = [file for file in files if file.suffix == ".py" and file.stem != "__main__"]
    names = {name for file in sources if (name := _module_name(file)) and not name[0].isdigit()}
    return sorted(
        name
        for name in names
        if not any(name.rsplit(".", depth + 1)[0] in names for depth in range(name.count(".")))
    )
