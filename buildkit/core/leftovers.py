"""Removing from the cache what must not stay there: copies of projects, scratch and logins.

A run removes its own when it ends. The next run removes those of one that was killed, and those
that an earlier release has kept.
"""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from buildkit.core import cache
from buildkit.core.files import remove_tree, replacing

SCRATCH_PREFIX = "buildkit-scratch-"
KEYED = "*-" + "[0-9a-f]" * 12 + "*"
LOGS = "logs/*-" + "[0-9]" * 8 + "-*.log"
PRIVATE_MARK = "source.private"
"""Lies in a workspace while that holds a copy of a user's folder, with its .env files and keys."""
_PRIVATE_MARKS = (PRIVATE_MARK, "source.json")  # 0.2 wrote the second beside such a copy
SETTINGS_MARK = "settings.private"
"""Lies in a workspace while its build has values of -D, -C or --env that may be secrets."""
# Where tools note their settings. Each is written again by the next build.
_NOTED_SETTINGS = (
    *("build/CMakeCache.txt", "build/CMakeInit.txt", "build/.cmake", "build/.skbuild-info.json"),
    *("build/meson-info", "build/meson-logs", "build/meson-private"),
    *("toolchain/backend.cmake", "tmp", "watcher", SETTINGS_MARK),
)
_LOGINS_REMOVED = "locks/logins-removed"
_LOGIN = re.compile(rb"(https?://)[^/\s\"'\0*]+@|(https?://[^/\s\"'\0]+/t/)[^/\s\"'\0*]+")

LockIfFree = Callable[[str], AbstractContextManager[bool]]


def discard_private_copy(workspace: Path) -> None:
    """Remove the workspace's copy of a user's folder, and what it has noted of secret settings."""
    if (workspace / SETTINGS_MARK).exists():
        for name in _NOTED_SETTINGS:
            remove_tree(workspace / name)
    if any((workspace / mark).exists() for mark in _PRIVATE_MARKS):
        for name in ("source", *_PRIVATE_MARKS):
            remove_tree(workspace / name)


def remove_leftovers(home: Path, lock_if_free: LockIfFree) -> None:
    """Remove what no running process uses. What cannot be removed waits for a later run."""
    for scratch in home.glob(f"tmp/{SCRATCH_PREFIX}*"):
        with suppress(OSError):
            # An empty one may be so new that its owner has yet to lock it.
            if any(scratch.iterdir()) and cache.is_abandoned(scratch):
                remove_tree(scratch)
    for workspace in home.glob(f"builds/{KEYED}"):
        with suppress(OSError):
            if _is_unmarked_copy(workspace):
                (workspace / PRIVATE_MARK).touch()
            if any((workspace / mark).exists() for mark in (*_PRIVATE_MARKS, SETTINGS_MARK)):
                with lock_if_free(f"builds-{workspace.name}") as free:
                    if free:
                        discard_private_copy(workspace)
    if not (home / _LOGINS_REMOVED).exists() and (home / "downloads").is_dir():
        with suppress(OSError), lock_if_free(_LOGINS_REMOVED.partition("/")[2]) as free:
            if free:
                _remove_logins(home)
                (home / _LOGINS_REMOVED).touch()


def _is_unmarked_copy(workspace: Path) -> bool:
    """0.1 left no mark, so any tree of its making that is no sdist may be a user's folder."""
    known = (workspace / "source.digests", workspace / "source/tree/PKG-INFO")
    return (workspace / "source/tree").exists() and not any(map(Path.exists, known))


def _remove_logins(home: Path) -> None:
    """0.1 let pip and rattler store the addresses of indexes, with their passwords."""
    if cache.was_held(pip := home / "downloads/pip") or any(pip.glob("http*")):
        remove_tree(pip)
    listings = home / "downloads/conda/repodata"
    if any(_LOGIN.search(_start_of(each)) for each in listings.rglob("*") if each.is_file()):
        remove_tree(listings)
    for file in (*home.glob(LOGS), *home.glob("downloads/conda/packages/*/info/repodata_*.json")):
        _hide_logins(file)
    for entry in home.glob(f"toolchains/{KEYED}"):
        records = [it for it in entry.glob("conda-meta/*.json") if _LOGIN.search(it.read_bytes())]
        if records:
            inputs, damage = cache.inputs_of(entry), cache.first_damage(entry, contents=True)
            for record in records:
                _hide_logins(record)
            if inputs is not None and not damage:
                cache.unseal(entry)
                cache.seal(entry, inputs)


def _start_of(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(1 << 16)


def _hide_logins(file: Path) -> None:
    content, count = _LOGIN.subn(
        lambda login: login[1] + b"****@" if login[1] else login[2] + b"****", file.read_bytes()
    )
    if count:
        with replacing(file) as partial:
            partial.write_bytes(content)
