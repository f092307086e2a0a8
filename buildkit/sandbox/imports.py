"""Write the script of the import test, which is the default test, and read what it prints.

The script, guest/imports.py, imports extension modules, loads plain libraries, and runs each
package's check from recipes/checks.
"""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import Literal

from packaging.utils import canonicalize_name

from buildkit.binary.elf import read_elf_tables
from buildkit.binary.facts import ElfFacts
from buildkit.core.files import data_folder, inside, read_text
from buildkit.core.process import Completed
from buildkit.cuda.releases import NVIDIA_LIBRARY
from buildkit.recipe.catalog import known_about
from buildkit.sandbox.guest.imports import RECORD, ImportPlan
from buildkit.sandbox.sandbox import Sandbox
from buildkit.sandbox.system import is_library, site_packages
from buildkit.target.host import is_cpu_variant
from buildkit.target.policy import target_policy

_FINDER = "find_library"
_OPENERS = ("CDLL", "PyDLL", "LoadLibrary", "dlopen", _FINDER)
_SONAME = re.compile(r"(?:.*/)?(lib[\w+.-]+?)\.so[.\d]*")
_OTHER_SYSTEM = re.compile(r"(?i)(?<![a-z])(win(32|dows)?|nt|cygwin|darwin|mac_?os|osx)(?![a-z])")
# Parts of libc, the libraries of Windows and macOS, and those of a GPU, which the sandbox lacks.
_NOT_REPORTED = re.compile(
    r"lib(c|m|dl|rt|pthread|util|(lib)?c\..*|msvc.*|\w+32|ntdll|objc|proc|[A-Z][a-z]\w+"
    r"|(amd|hip|roc|ze_).*)"
)

_MAKES_MODULE = frozenset({"PyModule_Create2", "PyModuleDef_Init"})
_LINKER_SCRIPT = re.compile(rb"[^\0]*\b(INPUT|GROUP) *\([^\0]*|[\w./+-]+\.so[.\d]*\n?")
_LONGEST_LINKER_SCRIPT = 4096
_EXTRA_REQUIREMENT = re.compile(r"([\w.-]+).*\bextra *==")
# What wheels install beside their package by mistake.
STRAY = re.compile(r"tests?|testing|docs?|examples?|benchmarks?|scripts|tools|setup|conftest")
_LAST_STEP = re.compile(r"(?m)^(import|load|check) \S+\n\Z")
_RECORDS = re.compile(rf"{RECORD}(null|{{.*}})\r?\n")


@dataclass(frozen=True)
class PackageResult:
    """What the import test did with one wheel."""

    name: str
    status: Literal["computed", "imported", "failed"]
    gaps: Sequence[str] = ()
    """A sentence for each thing that the test leaves unproved."""


def import_script(sandbox: Sandbox, files: Sequence[Path] | None = None) -> str:
    """Return a script that tests what `files` hold: by default, the sandbox's first wheel.

    They are relative to the prefix, and include the METADATA of each wheel that they come from.
    """
    files = sandbox.wheel_files if files is None else files
    site, wanted, wheels = site_packages(Path(), sandbox.python), set(files), []
    for folder in (it.parent for it in files if it.name == "METADATA" and it.parents[1] == site):
        distribution = PathDistribution(sandbox.prefix / folder)
        own = sandbox.files_of(folder.name)
        listed = sorted(each for each in own if each in wanted or each.parent == Path("bin"))
        wheels.append(_plan_imports(sandbox, distribution, listed))
    worker = read_text(Path(__file__).parent / "guest/imports.py")
    return f"{worker}\n\nmain({wheels!a})\n"


def read_outcome(finished: Completed) -> tuple[Completed, tuple[PackageResult, ...]]:
    """Return a run of the script without its lines of JSON, and what those say of each wheel.

    The run has failed unless it reached its end: a package may stop it early, with exit code 0.
    """
    records = [json.loads(each) for each in _RECORDS.findall(finished.output)]
    packages = tuple({it["name"]: PackageResult(**it) for it in records if it}.values())
    text, has_ended = _RECORDS.sub("", finished.output), None in records
    if not has_ended and _LAST_STEP.search(text):
        text += "The test's process ended here, before the test was over.\n"
    passed = has_ended and all(each.status != "failed" for each in packages)
    return Completed(finished.returncode or int(not passed), text, finished.timed_out), packages


def describe_results(packages: Sequence[PackageResult]) -> str:
    """Say which packages computed, which were only imported, and what is left unproved."""
    sentences = []
    for status, label in (("computed", "Computed and verified"), ("imported", "Only imported")):
        if names := sorted(each.name for each in packages if each.status == status):
            sentences.append(f"{label}: {', '.join(names)}.")
    return " ".join([*sentences, *(gap for each in packages for gap in each.gaps)])


def _plan_imports(
    sandbox: Sandbox, distribution: PathDistribution, files: Sequence[Path]
) -> ImportPlan:
    """Decide what to try of one wheel's files, and in which way."""
    name = canonicalize_name(distribution.name)
    site, prefix = site_packages(Path(), sandbox.python), sandbox.prefix_inside
    importable = {file: file.relative_to(site) for file in files if file.is_relative_to(site)}
    paths = {file: sandbox.prefix / file for file in files}
    binaries = {file: read_elf_tables(path) for file, path in paths.items() if _is_loadable(path)}
    # A library that another one needs may be loadable only through that one's rpath.
    needed = {soname for facts in binaries.values() for soname in facts.needed}
    extensions: dict[str, list[str]] = {}
    libraries, gaps = [], []
    for file, facts in binaries.items():
        # Merely loading a build for a newer CPU can crash. Its package chooses among them.
        if is_cpu_variant(str(importable.get(file, file)), above=sandbox.cpu_level or "x86-64"):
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
    for library, file in _missing_ctypes_libraries(sandbox, used).items():
        gaps.append(f"{file} opens the library {library}, which the target does not promise.")
    # A program that embeds Python may have a module of its own name, which exists only inside it.
    scripts = (file for file in files if file.parent == Path("bin"))
    programs = [it.name for it in scripts if read_elf_tables(paths[it]).kind == "program"]
    return ImportPlan(
        name=name,
        packages=packages if packages or extensions or libraries else modules,
        extensions=extensions,
        libraries=libraries,
        sources=[str(prefix / file) for file in sources],
        optional=[*_modules_of_extras(distribution), "tkinter"],  # distributions package it apart
        unavailable=[*_promised_but_absent(sandbox), *programs],
        check=_check_for(name),
        gaps=gaps,
    )


def _is_stray(parts: Sequence[str], distribution: str) -> bool:
    """Whether a module's path leads through tests or the like, which its wheel is not named for."""
    own = distribution.split("-")
    return any(STRAY.fullmatch(each.lstrip("_")) and each not in own for each in parts)


def _check_for(distribution: str) -> str:
    """Return the source of a distribution's check, or nothing if it has none."""
    name = next(iter(known_about("checks", distribution)), distribution)
    script = data_folder("recipes") / "checks" / f"{name}.py"
    return read_text(script) if script.is_file() else ""


def _modules_of_extras(distribution: PathDistribution) -> list[str]:
    """Return the modules of the other packages that a wheel's extras require, in lower case."""
    matches = filter(None, map(_EXTRA_REQUIREMENT.match, distribution.requires or ()))
    names = {canonicalize_name(it[1]) for it in matches} - {canonicalize_name(distribution.name)}
    known = (module for name in names for each in known_about("modules", name) for module in each)
    return sorted({each.lower().replace("-", "_") for each in (*names, *known)})


def _promised_but_absent(sandbox: Sandbox) -> list[str]:
    """Return the libraries that the target has and the sandbox lacks, such as OpenGL."""
    if sandbox.profile.libc.kind != "glibc":
        return []
    libdir = inside(sandbox.system.root, sandbox.system.libdir)
    promised = sorted(target_policy(sandbox.profile).libraries_with_python)
    return [it for it in promised if not (libdir / it).exists()]


def _is_loadable(path: Path) -> bool:
    """Whether it is a library, and not a linker script or a symlink that was packed as text."""
    if not is_library(path):
        return False
    return path.stat().st_size >= _LONGEST_LINKER_SCRIPT or not _LINKER_SCRIPT.fullmatch(
        path.read_bytes()
    )


def _is_extension(file: Path, name: str, facts: ElfFacts, *, is_needed: bool) -> bool:
    """Whether it is meant as an extension module, even with a misnamed or hidden init function."""
    if f"PyInit_{name.rpartition('.')[2]}" in facts.exports:
        return file.suffix == ".so"
    is_plain = file.name.startswith("lib") and file.name.count(".") == 1
    if is_needed or is_plain or file.suffix != ".so":
        return False
    return bool(facts.imports & _MAKES_MODULE) or any("PyInit" in each for each in facts.exports)


def _module_name(file: Path) -> str | None:
    """Return the name that a file in site-packages is imported by, if it has one."""
    parts = [*file.parent.parts, file.name.partition(".")[0]]
    if parts[-1] == "__init__":
        parts.pop()
    # mypyc names a module after a checksum, which may begin with a digit.
    return ".".join(parts) if all(f"_{part}".isidentifier() for part in parts) else None


def _outermost_modules(files: Iterable[Path]) -> list[str]:
    """Return the top-level modules and packages, and for a namespace package, the ones in it."""
    sources = [file for file in files if file.suffix == ".py" and file.stem != "__main__"]
    names = {name for file in sources if (name := _module_name(file)) and not name[0].isdigit()}
    return sorted(
        name
        for name in names
        if not any(name.rsplit(".", depth + 1)[0] in names for depth in range(name.count(".")))
    )


def _missing_ctypes_libraries(sandbox: Sandbox, modules: Iterable[Path]) -> dict[str, Path]:
    """Return each library that `modules` open by name and the target lacks, with its module.

    No binary names such a library, and importing a package often does not open it yet. The modules'
    paths are relative to site-packages.
    """
    site = site_packages(sandbox.prefix, sandbox.python)
    opened = {
        library: module
        for module in modules
        if not _OTHER_SYSTEM.search(str(module))
        for library in _ctypes_libraries((site / module).read_bytes())
        if not (_NOT_REPORTED.fullmatch(library) or NVIDIA_LIBRARY.match(library))
    }
    if not opened:
        return {}
    libdir = inside(sandbox.system.root, sandbox.system.libdir)
    present = [each.name for each in (*libdir.iterdir(), *site.rglob("lib*.so*"))]
    present += sorted(target_policy(sandbox.profile).libraries_with_python)
    return {
        library: module
        for library, module in opened.items()
        if not any(re.match(rf"{re.escape(library)}[._-]", each) for each in present)
    }


def _ctypes_libraries(source: bytes) -> set[str]:
    """Return names such as libzbar, for the calls whose argument is a literal or a constant."""
    if not any(each.encode() in source for each in _OPENERS):
        return set()
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(_nodes_for_linux(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return set()
    assigned = {ast.unparse(it.targets[0]): it.value for it in nodes if isinstance(it, ast.Assign)}
    libraries = set()
    for call in (each for each in nodes if isinstance(each, ast.Call) and each.args):
        function = ast.unparse(call.func)
        if not function.endswith(_OPENERS):
            continue
        argument = assigned.get(ast.unparse(call.args[0]), call.args[0])
        if isinstance(argument, ast.Constant) and isinstance(name := argument.value, str):
            is_bare = function.endswith(_FINDER) and not re.search(r"/|\.(so|dll|dylib)", name)
            if match := _SONAME.fullmatch(f"lib{name.removeprefix('lib')}.so" if is_bare else name):
                libraries.add(match[1])
    return libraries


def _nodes_for_linux(node: ast.AST) -> Iterator[ast.AST]:
    """Walk a tree, but not the branches that test for Windows or macOS."""
    yield node
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If) and _OTHER_SYSTEM.search(test := ast.unparse(node.test)):
        children = [*(node.body if re.search(r"!=|\bnot\b|linux", test) else node.orelse)]
    for child in children:
        yield from _nodes_for_linux(child)
