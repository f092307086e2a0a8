"""The private copy of the source that a build works in."""

import filecmp
import re
import shutil
from collections.abc import Collection, Sequence
from fnmatch import fnmatch
from pathlib import Path

from buildkit.build.unpack import unpack
from buildkit.core import conda, process
from buildkit.core.context import Context
from buildkit.core.errors import BuildFailedError
from buildkit.core.files import read_text

_SHARED_LIBRARY = re.compile(r".*\.so(\.\d+)*")
_LEFTOVERS = {"__pycache__", "CMakeCache.txt", "CMakeFiles", ".tox", ".nox", ".mypy_cache"}
_LEFTOVER_MARKS = ("pyvenv.cfg", "CMakeCache.txt", "conda-meta")


def stage(source: Path, folder: Path, *, skip: Collection[Path] = ()) -> Path:
    """Copy or unpack `source` into the new `folder`, and return the top of the tree."""
    if not source.is_dir():
        return unpack(source, folder)
    _copy(source.resolve(), folder, source.resolve(), skip)
    return folder


def _copy(source: Path, destination: Path, top: Path, skip: Collection[Path]) -> None:
    destination.mkdir(parents=True)
    for entry in source.iterdir():
        copy, real = destination / entry.name, entry.resolve()
        if entry.name in _LEFTOVERS or real in skip:
            continue
        if entry.is_symlink() and real.is_relative_to(top):
            depth = len(source.relative_to(top).parts) if source.is_relative_to(top) else 0
            copy.symlink_to(Path(*[".."] * depth, real.relative_to(top)))
        elif entry.is_file():
            shutil.copyfile(entry, copy)
            copy.chmod(entry.stat().st_mode & 0o777 | 0o600)
        elif entry.is_dir() and not _is_leftover(entry) and not _is_above(real, source):
            _copy(entry, copy, top, skip)


def _is_leftover(folder: Path) -> bool:
    return any((folder / mark).exists() for mark in _LEFTOVER_MARKS)


def _is_above(folder: Path, other: Path) -> bool:
    """Following a link to such a folder would never end."""
    return other.resolve().is_relative_to(folder)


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


def apply_patch(context: Context, patch: Path, folder: Path) -> None:
    program = conda.program(context, "patch")
    with context.scratch() as scratch:
        text = scratch / "patch"
        text.write_text(read_text(patch), "utf-8")
        options = ["--strip=1", "--forward", "--batch", "--fuzz=0", "--no-backup-if-mismatch"]
        result = process.run([program, *options, "--reject-file=-", "--input", text], cwd=folder)
    if not result.ok:
        raise BuildFailedError(
            f"The patch {patch} does not apply to this source:\n{result.tail(6)}",
            "Build a version that the recipe lists, or update the patch in a copy of the recipe.",
        )


def synchronize(fresh: Path, tree: Path) -> None:
    """Make `tree` equal `fresh`, consuming it. Unchanged files keep their time for Ninja."""
    tree.mkdir(exist_ok=True)
    wanted = {entry.name: entry for entry in fresh.iterdir()}
    for old in tree.iterdir():
        if not _same(old, wanted.get(old.name)):
            if _is_folder(old):
                shutil.rmtree(old)
            else:
                old.unlink()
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
