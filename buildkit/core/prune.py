"""Measure the cache in BUILDKIT_HOME, prune it, and find damage in it."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from buildkit.core import cache
from buildkit.core.context import Context
from buildkit.core.errors import BuildkitError, UnavailableError
from buildkit.core.files import make_writable, remove_tree, walk_files
from buildkit.core.leftovers import KEYED, LOGS, SCRATCH_PREFIX

_SECONDS_A_DAY = 86400
# BUILDKIT_HOME may be a folder with other things in it, so every pattern fits only our names.
_SEALED = tuple(
    f"{kind}/{KEYED}" for kind in ("toolchains", "environments", "sandbox", "downloads")
)
_TOOLS = f"tools/{KEYED}"
_INSTALLED = f"{cache.INSTALLED}/{KEYED}"
_WORK = (f"builds/{KEYED}", _TOOLS, _INSTALLED, LOGS, f"tmp/{SCRATCH_PREFIX}*")
# What --offline needs, what rendered files point at, and what takes long to compile again.
_COSTLY = (*_SEALED, f"conan-projects/{KEYED}", "downloads/sdists/*.sdist")
_DOWNLOADS = ("cargo", "conda", "pip", "runtimes", "wheels")
_TOOLS_CACHES = (*(f"downloads/{name}" for name in _DOWNLOADS), "conan/p", "ccache")
# ccache dates each by its last use, and does without any that are gone.
_COMPILED_FILES = "ccache/[0-9a-f]/[0-9a-f]/**/" + "?" * 20 + "*"


@dataclass(frozen=True)
class CacheEntry:
    """A part of the cache, with its size or the space that removing it has freed."""

    path: Path
    bytes: int


def cache_usage(context: Context | None = None) -> list[CacheEntry]:
    """Return the size of each part of the cache. A file with several hard links counts once."""
    seen: set[int] = set()
    return [CacheEntry(part, _size(part, seen)) for part in _find(context or Context(), "*")]


def prune_cache(
    older_than_days: float = 0,
    context: Context | None = None,
    *,
    max_bytes: int | None = None,
    everything: bool = False,
) -> list[CacheEntry]:
    """Delete what no process is using and was last used that long ago, the oldest first.

    That means build trees, installed packages and logs, and with `everything` then toolchains,
    downloads and compiled files too. With `max_bytes` it stops once the cache is that small, and
    trims the compiler cache to get there.
    """
    context = context or Context()
    compiled, costly = context.home / "ccache", []
    if everything:
        costly += _find(context, *_COSTLY)
        costly += filter(cache.was_ever_used, _find(context, *_TOOLS_CACHES))
    if max_bytes is not None and cache.was_ever_used(compiled):
        costly += _find(context, _COMPILED_FILES)
    candidates = sorted(_find(context, *_WORK), key=_idle_days, reverse=True)
    candidates += sorted(
        costly, key=lambda path: (path != compiled, _idle_days(path)), reverse=True
    )
    size = 0 if max_bytes is None else sum(part.bytes for part in cache_usage(context))
    removed: Counter[Path] = Counter()
    for path in candidates:
        if max_bytes is not None and size <= max_bytes:
            break
        entry = compiled if path.is_relative_to(compiled) else path
        with _if_unused(context, entry) as free:
            if free and path.exists() and _idle_days(path) >= older_than_days:
                removed[entry] += (freed := _delete(path))
                size -= freed
    return [CacheEntry(*each) for each in removed.items()]


def keep_latest(context: Context, pattern: str, count: int) -> None:
    """Delete the entries that match a glob, but for the `count` latest and those in use."""
    _remove_unused(sorted(_find(context, pattern), key=_idle_days)[count:])


def expire(context: Context, pattern: str, days: float) -> None:
    """Delete the entries that match a glob, and that nothing has used for so many days."""
    _remove_unused(each for each in _find(context, pattern) if _idle_days(each) > days)


def _remove_unused(entries: Iterable[Path]) -> None:
    for entry in entries:
        with cache.unused(entry) as free:
            if free:
                cache.unseal(entry)
                remove_tree(entry)


def verify_cache(context: Context | None = None) -> list[CacheEntry]:
    """Read every fetched file, and delete the damaged entries so that they are fetched again.

    Installed packages are dropped unread, and are installed again from the files that were checked.
    """
    context = context or Context()
    removed = []
    for entry in _find(context, *_SEALED, _TOOLS):
        if cache.is_complete(entry) and cache.find_damaged_file(entry, contents=True):
            with cache.unused(entry) as free:
                if not free:
                    raise UnavailableError(
                        f"The cache entry {entry} is damaged, and in use.",
                        "Run this again when the other buildkit process has ended.",
                    )
                removed.append(CacheEntry(entry, _delete(entry)))
    if removed:  # toolchains are hard links into these, so they have the same damage
        with context.lock(cache.CONDA_DOWNLOADS_LOCK):
            remove_tree(context.home / "downloads/conda/packages")
    keep_latest(context, _INSTALLED, 0)
    return removed


def check_cache_intact(context: Context, *, contents: bool) -> None:
    """Fail if an entry that this context has used is damaged. `contents` reads every file."""
    for entry in sorted(context.ledger.entries):
        if file := cache.find_damaged_file(entry, contents=contents):
            raise UnavailableError(
                f"The cache entry {entry} is damaged: {file.relative_to(entry)} has changed.",
                "Run 'buildkit cache verify', which removes it, and then this command again.",
            )


@contextmanager
def report_corrupt_cache(context: Context) -> Iterator[None]:
    """If the block fails and an entry that it used is damaged, report that instead.

    A damaged toolchain fails in ways that nobody would trace to the cache.
    """
    try:
        yield
    except BuildkitError:
        check_cache_intact(context, contents=False)
        raise


def _find(context: Context, *patterns: str) -> list[Path]:
    found = (path for pattern in patterns for path in sorted(context.home.glob(pattern)))
    return [path for path in found if not path.name.startswith(".")]


def _idle_days(path: Path) -> float:
    try:
        return max(0, time.time() - path.stat().st_mtime) / _SECONDS_A_DAY
    except FileNotFoundError:
        return 0


def _if_unused(context: Context, path: Path) -> AbstractContextManager[bool]:
    if path.parent == context.home / "builds":
        return context.lock_if_free(f"builds-{path.name}")
    if path.parent == context.home / "logs":  # a running build writes more often than that
        return nullcontext(_idle_days(path) > 1)
    if path.parent == context.home / "tmp":  # a new one may not be locked yet
        return nullcontext(_idle_days(path) > 0.001 and cache.is_abandoned(path))
    return cache.unused(path)


def _delete(path: Path) -> int:
    """Delete a file or tree, and return the bytes freed. Only a last hard link frees any."""
    # First, so that a half-deleted folder is never trusted.
    if path.is_dir():
        make_writable(path)
        cache.unseal(path)
    freed = 0
    for file in [path] if path.is_file() or path.is_symlink() else walk_files(path):
        if file != path / "ccache.conf":  # the user's
            status = file.lstat()
            freed += status.st_blocks * 512 if status.st_nlink == 1 else 0
            file.unlink()
    if path.is_dir() and not (path / "ccache.conf").exists():
        remove_tree(path)
    return freed


def _size(folder: Path, seen: set[int]) -> int:
    """Return the disk space of the files that are not yet `seen`, and add their inodes to that."""
    if folder.is_file() or folder.is_symlink():
        files: Iterable[str] = [str(folder)]
    else:  # as strings, since a Path for each would take most of the time
        files = (f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names)
    total = 0
    for file in files:
        with suppress(FileNotFoundError):  # a running build deletes files as we go
            if (status := os.lstat(file)).st_ino not in seen:
                seen.add(status.st_ino)
                total += status.st_blocks * 512
    return total
