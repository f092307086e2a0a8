"""Remove from the cache what must not stay there, since CI uploads it: secrets and scratch files.

A run removes its own when it ends. The next run removes those of one that was killed, and those
that an earlier release has kept.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from buildkit.core import cache
from buildkit.core.files import remove_tree, replacing, text_if_readable, walk_files

SCRATCH_PREFIX = "buildkit-scratch-"
KEYED = "*-" + "[0-9a-f]" * 12 + "*"
"""A glob for the names that have a `fingerprint` in them."""
LOGS = "logs/*-" + "[0-9]" * 8 + "-*.log"
PRIVATE_MARK = "source.private"
"""Lies in a workspace while that holds a copy of a user's folder, with its .env files and keys."""
_PRIVATE_MARKS = (PRIVATE_MARK, "source.json")  # 0.2 wrote the second beside such a copy
_SETTINGS_MARK = "settings.private"
"""Lies in a workspace while its build has values of -D, -C or --env that may be secrets."""
# Where build tools store their settings, perhaps encoded. The next build writes each again.
_STORED_SETTINGS = (
    *("build/CMakeCache.txt", "build/CMakeInit.txt", "build/.cmake", "build/.skbuild-info.json"),
    *("build/meson-info", "build/meson-logs", "build/meson-private"),
    *("toolchain/backend.cmake", "tmp", "watcher"),
)
# What may quote a setting, at any depth. Those that do not stay, to save the next build work.
_MAY_QUOTE_SETTINGS = re.compile(
    r"/(CMakeCache\.txt|CMakeInit\.txt|CMakeConfigureLog\.yaml|cache-v2-\w+\.json|flags\.make"
    r"|build\.ninja|compile_commands\.json|\.skbuild-info\.json|config\.(log|status))$"
    r"|/meson-(private|info|logs)/|^/home/"
)
_LOGINS_REMOVED = "locks/logins-removed"
_LOGIN = re.compile(rb"(https?://)[^/\s\"'\0*]+@|(https?://[^/\s\"'\0]+/t/)[^/\s\"'\0*]+")

LockIfFree = Callable[[str], AbstractContextManager[bool]]


@contextmanager
def cleaned_afterwards(workspace: Path, has_secret: Callable[[str], bool] | None) -> Iterator[None]:
    """Remove a user's files and secret settings from the workspace when the block ends.

    `has_secret` says whether a text quotes one of the build's secrets, and is None if it has none.
    """
    if has_secret:
        (workspace / _SETTINGS_MARK).touch()
    try:
        yield
    finally:
        _clean_workspace(workspace, has_secret)


def _clean_workspace(workspace: Path, has_secret: Callable[[str], bool] | None = None) -> None:
    """Remove what the workspace's marks call for. The compiled objects stay."""
    if any((workspace / mark).exists() for mark in _PRIVATE_MARKS):
        for name in ("source", *_PRIVATE_MARKS):
            remove_tree(workspace / name)
    if (workspace / _SETTINGS_MARK).exists():
        _remove_settings(workspace, has_secret)
        (workspace / _SETTINGS_MARK).unlink()


def _remove_settings(workspace: Path, has_secret: Callable[[str], bool] | None) -> None:
    """Remove the files that hold a secret. With no `has_secret`, as after a kill, all that may."""
    for name in _STORED_SETTINGS:
        remove_tree(workspace / name)
    for file in walk_files(workspace):
        suspect = _MAY_QUOTE_SETTINGS.search(f"/{file.relative_to(workspace)}") and file.is_file()
        if suspect and (has_secret is None or has_secret(text_if_readable(file))):
            with suppress(OSError):  # in a folder that the build has made read-only
                file.unlink()


def tidy_cache(home: Path, lock_if_free: LockIfFree) -> None:
    """Remove the leftovers that no process uses. What cannot be removed waits for a later run."""
    for scratch in home.glob(f"tmp/{SCRATCH_PREFIX}*"):
        with suppress(OSError):
            # An empty one may be so new that its owner has yet to lock it.
            if any(scratch.iterdir()) and cache.is_abandoned(scratch):
                remove_tree(scratch)
    for workspace in home.glob(f"builds/{KEYED}"):
        with suppress(OSError):
            if _is_unmarked_copy(workspace):
                (workspace / PRIVATE_MARK).touch()
            if any((workspace / mark).exists() for mark in (*_PRIVATE_MARKS, _SETTINGS_MARK)):
                with lock_if_free(f"builds-{workspace.name}") as free:
                    if free:
                        _clean_workspace(workspace)
    if not (home / _LOGINS_REMOVED).exists() and (home / "downloads").is_dir():
        with suppress(OSError), lock_if_free(_LOGINS_REMOVED.partition("/")[2]) as free:
            if free:
                _remove_logins(home)
                (home / _LOGINS_REMOVED).touch()


def _is_unmarked_copy(workspace: Path) -> bool:
    """Return whether the source may be a user's folder that buildkit 0.1 copied, with no mark."""
    known = (workspace / "source.digests", workspace / "source/tree/PKG-INFO")
    return (workspace / "source/tree").exists() and not any(map(Path.exists, known))


def _remove_logins(home: Path) -> None:
    """Remove the passwords of indexes, which buildkit 0.1 let pip and rattler store."""
    if cache.was_ever_used(pip := home / "downloads/pip") or any(pip.glob("http*")):
        remove_tree(pip)
    listings = home / "downloads/conda/repodata"
    if any(_LOGIN.search(_start_of(each)) for each in listings.rglob("*") if each.is_file()):
        remove_tree(listings)
    for file in (*home.glob(LOGS), *home.glob("downloads/conda/packages/*/info/repodata_*.json")):
        _hide_logins(file)
    for entry in home.glob(f"toolchains/{KEYED}"):
        records = [it for it in entry.glob("conda-meta/*.json") if _LOGIN.search(it.read_bytes())]
        if records:
            inputs, damage = cache.inputs_of(entry), cache.find_damaged_file(entry, contents=True)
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
