"""Which files two wheels may both install with no harm, though their copies differ."""

import ast
import posixpath
import re
import warnings
from collections.abc import Collection

# What projects pack by accident, and what no program reads.
_STRAY_FOLDER = re.compile(
    r"(tests?|docs?|examples?|samples?|benchmarks?|licen[cs]es?|share/(doc|man)|\.github)/",
    re.IGNORECASE,
)
_STRAY_FILE = re.compile(
    r"(readme|licen[cs]e|copying|copyright|notice|authors|change(s|log)|history|news|contributing"
    r"|code_of_conduct|security|third.?party)[\w-]*(\.(md|rst|txt|html|apache2?|bsd|mit|lesser))?"
    r"|py\.typed|\.DS_Store|\.git\w+|.+\.cpython-\d+[\w.-]*\.pyc",
    re.IGNORECASE,
)
_STRAY_AT_TOP = re.compile(
    r"pyproject\.toml|setup\.(py|cfg)|(__init__|conftest|noxfile)\.py|tox\.ini|MANIFEST\.in|Makefile"
    r"|requirements[\w-]*\.txt|Cargo\.toml|rust-toolchain(\.toml)?|\w+\.lock|.+\.(md|rst)"
)
_FOR_BUILDING = (".h", ".hpp", ".cuh", ".inl", ".cmake", ".pxd", ".pyi")
_NAMESPACE_CODE = re.compile(
    r"\b(extend_path|declare_namespace)\b"
    r"|^(import (pkgutil|pkg_resources)|from __future__ .*|pass|'.*'|\".*\")$"  # or a docstring
)


def statements(source: bytes) -> list[str]:
    """Return what a module does, apart from declaring a namespace package."""
    try:
        with warnings.catch_warnings(action="ignore"):
            body = ast.parse(source).body
        code = [ast.unparse(each) for each in body]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return [repr(source)]
    return [each for each in code if not _NAMESPACE_CODE.search(each)]


def is_inert(name: str, source: bytes) -> bool:
    """Whether importing packages never depends on a file: a header, a type stub or a launcher.

    NVIDIA's wheels for two CUDA releases share headers, and jupyter 1.0 shares jupyter.py.
    """
    if name.endswith(_FOR_BUILDING):
        return True
    rest = [each for each in statements(source) if not each.startswith("__version__ =")]
    return len(rest) == 1 and rest[0].startswith("if __name__ == '__main__':")


def is_stray(name: str, projects: Collection[str]) -> bool:
    """Whether the wheels of `projects` packed this file of site-packages by accident."""
    if folder := _STRAY_FOLDER.match(name):
        return folder[1] not in projects
    is_stray_at_top = "/" not in name and _STRAY_AT_TOP.fullmatch(name)
    return bool(is_stray_at_top or _STRAY_FILE.fullmatch(posixpath.basename(name)))
