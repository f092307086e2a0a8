"""The test for a wheel that has none of its own: import its modules and load its libraries."""

from collections.abc import Iterable
from pathlib import Path

from buildkit.binary.elf import facts_of
from buildkit.sandbox.environment import Sandbox
from buildkit.sandbox.interpreter import site_packages
from buildkit.sandbox.libraries import is_library

_SCRIPT = """\
import ctypes, importlib, sys, traceback

modules, libraries = {modules!a}, {libraries!a}
if not modules and not libraries:
    sys.exit("The wheel has nothing to import or load. Give a test of your own with --script.")
failed = False
for verb, load, names in (
    ("import", importlib.import_module, modules), ("load", ctypes.CDLL, libraries)
):
    for name in names:
        print(verb, name)
        try:
            load(name)
        except (Exception, SystemExit):
            traceback.print_exc()
            failed = True
sys.exit(failed or None)
"""


def import_script(sandbox: Sandbox) -> str:
    """A script that tries everything in the sandbox's first wheel, and reports every failure."""
    site = site_packages(Path(), sandbox.python)
    importable = [file for file in sandbox.wheel_files if file.is_relative_to(site)]
    binaries = {
        file: facts_of(sandbox.prefix / file)
        for file in sandbox.wheel_files
        if is_library(sandbox.prefix / file)
    }
    extensions = {
        file: name
        for file, facts in binaries.items()
        if file.is_relative_to(site)
        and (name := _module_name(file.relative_to(site)))
        and f"PyInit_{name.rpartition('.')[2]}" in facts.exports
    }
    # A library that another one needs may be loadable only through that one's rpath.
    needed = {soname for facts in binaries.values() for soname in facts.needed}
    libraries = [file for file in binaries if file not in extensions and file.name not in needed]
    packages = _outermost_modules(file.relative_to(site) for file in importable)
    return _SCRIPT.format(
        modules=list(dict.fromkeys([*packages, *extensions.values()])),
        libraries=[str(sandbox.prefix_inside / file) for file in libraries],
    )


def _module_name(file: Path) -> str | None:
    parts = [*file.parent.parts, file.name.partition(".")[0]]
    if parts[-1] == "__init__":
        parts.pop()
    return ".".join(parts) if all(part.isidentifier() for part in parts) else None


def _outermost_modules(files: Iterable[Path]) -> list[str]:
    """Top-level modules and packages; for a namespace package, the ones in it."""
    sources = [file for file in files if file.suffix == ".py" and file.stem != "__main__"]
    names = {name for file in sources if (name := _module_name(file))}
    return sorted(
        name
        for name in names
        if not any(name.rsplit(".", depth + 1)[0] in names for depth in range(name.count(".")))
    )
