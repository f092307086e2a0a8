"""Telling a wheel's extension modules from its plain libraries, to try each in its own way."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from buildkit.binary.elf import facts_of
from buildkit.binary.facts import ElfFacts
from buildkit.core.files import inside, read_text
from buildkit.sandbox.environment import Sandbox
from buildkit.sandbox.interpreter import site_packages
from buildkit.sandbox.libraries import is_library
from buildkit.sandbox.system import promised_runtime
from buildkit.targets.cpus import is_variant

_MAKES_MODULE = frozenset({"PyModule_Create2", "PyModuleDef_Init"})
_FOR_LINKERS = re.compile(rb"[^\0]*\b(INPUT|GROUP) *\([^\0]*|[\w./+-]+\.so[.\d]*\n?")
_LONGEST_SCRIPT = 4096
_OPTIONAL = re.compile(r"(?m)^Requires-Dist: *([\w.-]+).*extra ==")
_CALL = """

contents = Contents({sources!a}, {tops!a}, {extras!a}, {unavailable!a})
main({packages!a}, {extensions!a}, {libraries!a}, contents)
"""


def import_script(sandbox: Sandbox, files: Sequence[Path] | None = None) -> str:
    """Imports and loads what `files` hold: by default, those of the sandbox's first wheel."""
    files = sandbox.wheel_files if files is None else files
    site, prefix = site_packages(Path(), sandbox.python), sandbox.prefix_inside
    importable = {file: file.relative_to(site) for file in files if file.is_relative_to(site)}
    paths = {file: sandbox.prefix / file for file in files}
    binaries = {file: facts_of(path) for file, path in paths.items() if _is_loadable(path)}
    # A library that another one needs may be loadable only through that one's rpath.
    needed = {soname for facts in binaries.values() for soname in facts.needed}
    extensions: dict[str, list[str]] = {}
    libraries, remarks = [], ""
    for file, facts in binaries.items():
        # Merely loading a build for a newer CPU can crash. Its package chooses among them.
        if is_variant(str(importable.get(file, file)), above=sandbox.cpu_level or "x86-64"):
            remarks += f"\nprint({f'{file.name} is named for a newer CPU, and is left out.'!a})"
            continue
        name = _module_name(importable[file]) if file in importable else None
        if name and _is_extension(file, name, facts, is_needed=file.name in needed):
            extensions.setdefault(name, []).append(str(prefix / file))
        elif file.name not in needed:
            libraries.append(str(prefix / file))
    metadata = (paths[file] for file in importable if file.match("*.dist-info/METADATA"))
    optional = (name for each in metadata for name in _OPTIONAL.findall(read_text(each)))
    worker = read_text(Path(__file__).with_name("imports_worker.py")) + remarks
    return worker + _CALL.format(
        packages=_outermost_modules(importable.values()),
        extensions=extensions,
        libraries=libraries,
        sources=[str(prefix / file) for file in importable if file.suffix == ".py"],
        tops=sorted({file.parts[0].partition(".")[0] for file in importable.values()}),
        extras=sorted({name.lower().replace("-", "_") for name in optional}),
        unavailable=_promised_but_absent(sandbox),
    )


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
