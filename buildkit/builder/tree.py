"""The private copy of the source that a build works in."""

import filecmp
import os
import re
from collections.abc import Sequence
from fnmatch import fnmatch
from hashlib import sha256
from pathlib import Path

from buildkit.core.files import file_digest, remove_tree

_SHARED_LIBRARY = re.compile(r".*\.so(\.\d+)*")
_HEADERS = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".ipp", ".tcc")
_SETTINGS = ("pyproject.toml", "CMakeLists.txt", "*.cmake")


def settings_digest(tree: Path) -> str:
    """Changes with any file that could give a CMake variable another default."""
    digest = sha256()
    for path in sorted(tree.rglob("*")):
        if any(fnmatch(path.name, pattern) for pattern in _SETTINGS) and path.is_file():
            digest.update(path.read_bytes())
    return digest.hexdigest()


def header_names_digest(tree: Path) -> str:
    """A new header can hide another, and neither Ninja nor ccache looks for one."""
    names = (
        os.path.relpath(Path(parent, name), tree)
        for parent, _, files in os.walk(tree)
        for name in files
        if name.lower().endswith(_HEADERS)
    )
    return sha256(os.fsencode("\0".join(sorted(names)))).hexdigest()[:12]


def content_digest(tree: Path) -> str:
    """Changes with any file's name, contents or execute bit."""
    digest = sha256()
    for parent, folders, names in os.walk(tree):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        # Git's objects never change, and its references tell which of them count.
        skipped = ("objects", "logs") if Path(parent).name == ".git" else ("__pycache__",)
        folders[:] = sorted(name for name in folders if name not in skipped)
        for path in sorted(Path(parent, name) for name in (*names, *links)):
            content = path.readlink() if path.is_symlink() else file_digest(path)
            executable = path.lstat().st_mode & 0o100
            digest.update(os.fsencode(f"{path.relative_to(tree)}\0{content}\0{executable}\0"))
    return digest.hexdigest()


def remove_prebuilt(tree: Path, keep: Sequence[str]) -> list[str]:
    """Delete shared libraries, which backends would pack in place of the ones that we build."""
    removed = []
    for path in sorted(tree.rglob("*.so*")):
        name = path.relative_to(tree).as_posix()
        wanted = any(fnmatch(name, pattern) for pattern in keep)
        if _SHARED_LIBRARY.fullmatch(path.name) and not path.is_dir() and not wanted:
            path.unlink()
            removed.append(name)
    return removed


def synchronize(fresh: Path, tree: Path) -> None:
    """Make `tree` equal `fresh`, consuming it. Unchanged files keep their time for Ninja."""
    tree.mkdir(exist_ok=True)
    wanted = {entry.name: entry for entry in fresh.iterdir()}
    for old in tree.iterdir():
        if not _same(old, wanted.get(old.name)):
            remove_tree(old)
    for name, new in wanted.items():
        destination = tree / name
        if _is_folder(new):
            synchronize(new, destination)
        elif not destination.is_symlink() and not destination.exists():
            new.rename(destination)
            if not destination.is_symlink():
                destination.touch()  # an archive's dates may be older than our objects


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _same(old: Path, new: Path | None) -> bool:
    if new is None or (old.lstat().st_mode != new.lstat().st_mode and not _is_folder(old)):
        return False
    if old.is_symlink():
        return old.readlink() == new.readlink()
    return _is_folder(new) if old.is_dir() else filecmp.cmp(old, new, shallow=False)
