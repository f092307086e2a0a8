"""Remove the compiled files that an earlier build has left in a source, and keep a vendor's.

A backend would pack a leftover library in place of a new one, or skip the step that makes it. A
vendor's library cannot be made again, so it must stay.
"""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path

from buildkit.core.files import remove_tree, text_if_readable, walk_files
from buildkit.network.git import local_git

BUILD_SCRIPT = re.compile(
    r"CMakeLists.*\.txt|(GNU)?[Mm]akefile.*|meson\.build|SCons\w+|configure|(Cargo|pyproject)\.toml"
    r"|setup\.cfg|\w*(setup|build)\w*\.(py|rs)|.*\.(cmake|mk|sh)"
)
_COMPILED = re.compile(r".*\.(so(\.\d+)*|a|o)")
_EXTENSION_MODULE = re.compile(r".*\.(cpython-[^.]+|abi3)\.so")
SOURCE_SUFFIXES = (
    *(".c", ".cc", ".cpp", ".cxx", ".cu", ".s"),
    *(".pyx", ".i", ".rs", ".go", ".f", ".f90"),
)
_LINKS_A_LIBRARY = re.compile(
    r"-shared\b|link_shared|create_static_lib|\b(ar|AR)\)? |add_library|\bcdylib\b"
)
_FUNCTION = re.compile(r"\b(?!main\b)(\w{3,})\s*\([^;(){}]*\)[^;(){}=]{0,40}\{")
# How each tool names a library that it makes: by its <file>, by its <stem>, or by a <name> that
# may lack the "lib". A module gets no such prefix, and is often named after the library it wraps.
_DECLARATIONS = (
    r"(?i:(?<!python_)(?<!python3_)add_\w*library)\s*\(\s*\"?<name>[\s\")]"
    r"(?![^)]*\b(?:IMPORTED|INTERFACE)\b)",
    r"(?i:add_\w*module|python3?_add_library)\s*\(\s*\"?<stem>[\s\")]",
    r"OUTPUT_NAME\s+\"?<name>[\s\")]",
    r"(?<!find_)(?:library|shared_module)\(\s*'<name>'|extension_module\(\s*'<stem>'",
    r"Extension\(\s*(?:name\s*=\s*)?[\"'](?:\w+\.)*<stem>[\"']",
    r"(?m:^(?:\S*/)?<file>[.\d]*\s*:(?!=))",
    r"-o[\"',\s]+(?:\S*/)?<file>",
)
_LONG_AGO = 315_619_200  # 1980, since a zip file can hold nothing older


def remove_prebuilt(tree: Path, keep: Sequence[str]) -> list[str]:
    """Remove the compiled files that the build makes again, and return the libraries' names.

    The others become the oldest files, so that any rule for them that we have missed still runs.
    Those that match a pattern in `keep` are left alone.
    """
    source, removed = _SourceTree(tree), []
    for file in source.files:
        if not _COMPILED.fullmatch(file.name) or file.is_dir():
            continue
        name = str(file.relative_to(tree))
        if any(fnmatch(name, pattern) for pattern in keep):
            continue
        if source.would_build(file):
            removed.append(name)
        else:
            os.utime(file, (_LONG_AGO, _LONG_AGO), follow_symlinks=False)
    for name in removed:
        (tree / name).unlink()
    # setuptools goes on packing the files that an earlier build has listed.
    for listing in (each for each in source.files if each.match("*.egg-info/SOURCES.txt")):
        if source.tracked and not source.is_distributed(listing):
            remove_tree(listing)
    return sorted(name for name in removed if not name.endswith(".o"))


class _SourceTree:
    """What a tree's build scripts and sources say. Each is read only when a question needs it."""

    def __init__(self, tree: Path) -> None:
        self.tree = tree
        self.files = list(walk_files(tree))

    def is_distributed(self, file: Path) -> bool:
        """Tell whether the file is there on purpose: in an sdist, or tracked by git."""
        return (self.tree / "PKG-INFO").exists() or str(file.relative_to(self.tree)) in self.tracked

    def would_build(self, file: Path) -> bool:
        """Tell whether building this tree would produce the compiled file."""
        stem = file.name.partition(".")[0]
        if not self.sources:
            return False
        if file.suffix == ".o":
            return any(each.stem == stem for each in self.sources)
        if self._declares(stem, ".a" if file.suffix == ".a" else ".so"):
            return True
        if _EXTENSION_MODULE.fullmatch(file.name):
            has_source = any(each.stem.strip("_") == stem.strip("_") for each in self.sources)
            return has_source or not self.is_distributed(file) or self._defines_code_of(file)
        return bool(_LINKS_A_LIBRARY.search(self.scripts)) and self._defines_code_of(file)

    def _declares(self, stem: str, suffix: str) -> bool:
        """Tell whether a build script declares a library of this name."""
        name = f"(?:lib)?{re.escape(stem.removeprefix('lib'))}"
        pattern = "|".join(_DECLARATIONS).replace("<file>", re.escape(stem + suffix))
        pattern = pattern.replace("<stem>", re.escape(stem)).replace("<name>", name)
        return bool(re.search(pattern, self.scripts))

    def _defines_code_of(self, library: Path) -> bool:
        """Tell whether the sources define a function that the library names."""
        content = library.read_bytes() if os.access(library, os.R_OK) else b""
        names = re.findall(rb"\0([A-Za-z_]\w+)(?=\0)", content)
        return any(name.decode() in self.functions for name in names)

    @cached_property
    def tracked(self) -> set[str]:
        has_git = (self.tree / ".git").exists()
        return set(local_git(self.tree, "ls-files", "-z")) if has_git else set()

    @cached_property
    def sources(self) -> list[Path]:
        return [each for each in self.files if each.suffix.lower() in SOURCE_SUFFIXES]

    @cached_property
    def scripts(self) -> str:
        found = (each for each in self.files if BUILD_SCRIPT.fullmatch(each.name))
        return "\n".join(map(text_if_readable, found))

    @cached_property
    def functions(self) -> set[str]:
        return {name for each in self.sources for name in _FUNCTION.findall(text_if_readable(each))}
