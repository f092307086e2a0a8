"""Find every copy of a package's native library, and try to load each."""

from __future__ import annotations

import ast
import ctypes
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from buildkit.doctor.agent.disk import Disk, is_file, real
from buildkit.doctor.agent.installers import prefixes, unique
from buildkit.doctor.agent.isolation import isolated
from buildkit.doctor.agent.loader import Loader

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


def search_order(folder: Path, library: dict[str, Any], seconds: float) -> list[Path]:
    """Return the copies that the package would try. Its releases differ, so it is asked."""
    paths = None
    if library["finder"]:
        file, functions = folder / library["finder"]["file"], library["finder"]["functions"]
        paths, _ = isolated(lambda: _ask_finder(file, functions), seconds)
    if paths is None:
        paths = [folder / each / library["file"] for each in library["folders"]]
    return unique(filter(is_file, map(Path, paths)))


def find_copies(module: str, name: str, disk: Disk, loader: Loader) -> dict[Path, str]:
    """Return each copy, with the kind of place where it lies."""
    is_copy = re.compile(re.escape(name) + r"(\.\d+)*").fullmatch
    found: dict[Path, str] = {}
    for place, files in _places(module, disk, loader):
        for file in files:
            if is_copy(file.name) and is_file(file):
                found.setdefault(real(file), place)
    return found


def load(copy: Path, version_function: str | None, seconds: float) -> dict[str, Any]:
    """Load a copy in a child process, and return its version or how it failed."""

    def attempt() -> str | None:
        library = ctypes.CDLL(str(copy))
        if not version_function or not hasattr(library, version_function):
            return None
        parts = [ctypes.c_int() for _ in range(3)]
        library[version_function](*map(ctypes.byref, parts))
        return ".".join(str(part.value) for part in parts)

    version, failure = isolated(attempt, seconds)
    return {"reported_version": version, "failure": failure}


def _places(module: str, disk: Disk, loader: Loader) -> Iterator[tuple[str, list[Path]]]:
    for folder in unique(map(Path, sys.path)):
        yield "sys.path", disk.entries(folder)
        if folder / module in disk.entries(folder):
            yield "sys.path", disk.below(folder / module)
    for prefix in prefixes():
        if (prefix / "conda-meta") in disk.entries(prefix):
            place = "the conda prefix"
        else:
            place = "sys.prefix" if prefix == real(Path(sys.prefix)) else "sys.base_prefix"
        # Old releases installed their library as a data file, in a folder named after them.
        for name in ("lib", "lib64", "bin", module):
            yield place, disk.entries(prefix / name)
    for folder in loader.library_path:
        yield "LD_LIBRARY_PATH", disk.entries(folder)
    yield "ld.so.cache", loader.cached


def _ask_finder(file: Path, functions: list[str]) -> list[str]:
    """Call the package's finder. Only its file's definitions are run: an import takes seconds."""
    tree = ast.parse(file.read_bytes())
    tree.body = [
        statement
        for statement in tree.body
        if isinstance(statement, _DEFINITIONS)
        or not any(isinstance(node, ast.Call) for node in ast.walk(statement))
    ]
    namespace: dict[str, Any] = {"__file__": str(file), "__name__": file.stem}
    exec(compile(tree, str(file), "exec"), namespace)
    finder = next(namespace[name] for name in functions if name in namespace)
    try:
        return [str(path) for path in finder()]
    except NameError:
        raise  # it needs something that was left out
    except Exception:
        return []  # its way of saying that there is no copy
