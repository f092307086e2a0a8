"""Assembling folders from files that already exist, without copying where possible."""

import os
import shutil
from pathlib import Path


def link_file(source: Path, destination: Path) -> None:
    """Give `source` a second name, in place of any file of that name. Never write into it."""
    destination.unlink(missing_ok=True)
    try:
        os.link(os.path.realpath(source) if source.is_symlink() else source, destination)
    except OSError:  # another file system, or another user's file
        shutil.copy2(source, destination)


def link_tree(source: Path, destination: Path) -> None:
    """Merge `source` into `destination`."""
    destination.mkdir(parents=True, exist_ok=True)
    for entry in source.iterdir():
        if entry.is_dir():
            link_tree(entry, destination / entry.name)
        elif entry.exists():
            link_file(entry, destination / entry.name)


def inside(root: Path, path: str) -> Path:
    """Where the target's absolute `path` lies in a copy of its root."""
    return root / path.lstrip("/")
