"""What BUILDKIT_HOME holds, and clearing out the parts that only grow."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from buildkit.core.context import Context

_SECONDS_A_DAY = 86400


@dataclass(frozen=True)
class CacheEntry:
    path: Path
    bytes: int


def cache_usage(context: Context | None = None) -> list[CacheEntry]:
    """Each part of the cache. A file with several hard links counts once."""
    home = (context or Context()).home
    seen: set[int] = set()
    parts = sorted(home.iterdir()) if home.is_dir() else []
    return [CacheEntry(part, _size(part, seen)) for part in parts]


def prune_cache(older_than_days: float = 0, context: Context | None = None) -> list[CacheEntry]:
    """Delete the build trees that are not in use and were last used that long ago.

    Toolchains stay, since rendered files point at them, and so does the compiler cache.
    """
    context = context or Context()
    removed = []
    for folder in sorted(context.home.glob("builds/*")):
        with context.lock_if_free(f"builds-{folder.name}") as free:
            if free and time.time() - folder.stat().st_mtime >= older_than_days * _SECONDS_A_DAY:
                removed.append(CacheEntry(folder, _size(folder, set())))
                # First, so that a half-deleted tree is never taken for a configured one.
                (folder / "configuration").unlink(missing_ok=True)
                shutil.rmtree(folder)
    return removed


def _size(folder: Path, seen: set[int]) -> int:
    total = 0
    for status in _statuses(folder):
        if status.st_ino not in seen:
            seen.add(status.st_ino)
            total += status.st_blocks * 512
    return total


def _statuses(folder: Path) -> Iterator[os.stat_result]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # a running build deletes files as we go
                yield Path(parent, name).lstat()
