"""Manage one entry of the cache: seal it, check it, mark it as in use, and relocate it.

An entry is relocated when its home has moved to another path, as when CI restores a cache.
"""

import atexit
import fcntl
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import BinaryIO

from buildkit.core.files import file_digest, replacing, scan_tree, write_if_changed
from buildkit.core.ledger import Input
from buildkit.core.process import check_interrupt, in_parallel

CONDA_DOWNLOADS_LOCK = "downloads-conda"
INSTALLED = "installed"
"""The folder of installed wheels and of trees made of them. Each is held only while borrowed."""
_COMPLETE, _INPUTS, _FILES = ".complete", ".inputs.json", ".files.json"
_READERS = 4
_held: dict[Path, BinaryIO] = {}

_AN_ENTRY = rb"(?=/\w+/[^/\0\n]+-[0-9a-f]{12})"  # what follows the home in an entry's path
# conda leaves room after the paths that a program uses. Those without it are only for debuggers.
_PADDED = rb"[^\0]*\0{32,}"
_SHEBANG = re.compile(rb"#!/[^\n]*/bin/(?=[\w.-]+\n)")
_LONGEST_SHEBANG = 127


@atexit.register
def _release() -> None:
    """Close the lock files, or Python would give a ResourceWarning for each."""
    for lock in _held.values():
        lock.close()


def is_complete(entry: Path) -> bool:
    return all((entry / name).is_file() for name in (_COMPLETE, _INPUTS, _FILES))


def seal(entry: Path, inputs: Iterable[Input]) -> None:
    """Record what a newly filled entry holds. The marker comes last, and alone makes it trusted."""
    unseal(entry)  # its files may be links to another entry's, that one's seal among them
    # What is installed is quick to make again, so `cache verify` drops it and needs no hashes.
    is_installed = entry.parent.name == INSTALLED
    files = {
        file.path.removeprefix(f"{entry}/"): (
            file.stat().st_size,
            "" if is_installed else file_digest(file),
        )
        for file in scan_tree(entry)
        if file.is_file(follow_symlinks=False) and (is_installed or not file.name.endswith(".pyc"))
    }
    (entry / _FILES).write_text(json.dumps(files))
    (entry / _INPUTS).write_text(json.dumps(sorted(map(astuple, inputs))))
    (entry / _COMPLETE).touch()


def unseal(entry: Path) -> None:
    for name in (_COMPLETE, _INPUTS, _FILES):
        (entry / name).unlink(missing_ok=True)


def inputs_of(entry: Path) -> list[Input] | None:
    """Return the downloads that the entry was made of, or None unless it is complete."""
    try:
        listed = [Input(*fields) for fields in json.loads((entry / _INPUTS).read_bytes())]
    except (OSError, ValueError, TypeError):
        return None
    return listed if is_complete(entry) else None


def find_damaged_file(entry: Path, *, contents: bool) -> Path | None:
    """Return a file that is missing or has another size, or with `contents`, other bytes."""
    try:
        files = json.loads((entry / _FILES).read_bytes())
    except (OSError, ValueError):
        return entry / _FILES

    def first_damaged(names: Iterable[str]) -> Path | None:
        for name in names:
            path = f"{entry}/{name}"  # a Path for each would take longer than the check
            size, digest = files[name]
            if contents:
                check_interrupt()
            try:
                if os.lstat(path).st_size != size or (
                    contents and digest and file_digest(path) != digest
                ):
                    return Path(path)
            except OSError:
                return Path(path)
        return None

    if not contents:
        return first_damaged(files)
    by_size = sorted(files, key=files.get)
    shares = [by_size[start::_READERS] for start in range(_READERS)]
    return next(filter(None, in_parallel(first_damaged, shares, _READERS)), None)


def hold(entry: Path) -> None:
    """Keep the entry from being pruned for as long as this process lives."""
    lock = _use_lock(entry)
    if entry.parent.name != INSTALLED and (lock not in _held or not lock.exists()):
        _held[lock] = lock.open("ab")
        fcntl.flock(_held[lock], fcntl.LOCK_SH)
    if entry.is_dir():
        os.utime(entry)  # for pruning by age


@contextmanager
def borrowing(entry: Path) -> Iterator[None]:
    """Keep the entry from being pruned until the block ends."""
    with _use_lock(entry).open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield


@contextmanager
def unused(entry: Path) -> Iterator[bool]:
    """Yield whether no process holds the entry. If so, none can until the block ends."""
    with _use_lock(entry).open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True


def was_ever_used(entry: Path) -> bool:
    """Return whether buildkit has ever used the entry."""
    return _use_lock(entry).exists()


@contextmanager
def occupying(folder: Path, mode: int = fcntl.LOCK_SH) -> Iterator[None]:
    """Mark a temporary folder as in use until the block or the process ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


def is_abandoned(folder: Path) -> bool:
    """Return whether no process is `occupying` the temporary folder."""
    try:
        with occupying(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return True
    except OSError:
        return False


def _use_lock(entry: Path) -> Path:
    return entry.with_name(f".{entry.name}.in-use")


def record_home(entry: Path) -> None:
    """Record the home to which the paths inside the entry refer."""
    write_if_changed(_home_file(entry), str(entry.parents[1]))


def is_relocated(entry: Path) -> bool:
    """Return whether the paths inside the entry lead to it, if only through a link."""
    if entry.is_symlink():  # another home's, whose files are not ours to rewrite
        return True
    try:
        return entry.samefile(_recorded_home(entry) / entry.parent.name / entry.name)
    except OSError:
        return False


def relocate(entry: Path) -> None:
    """Rewrite the paths inside a complete entry for its present home.

    One that is damaged, or whose earlier home is unknown, is unsealed so that it is filled again.
    """
    if is_relocated(entry):
        return
    if not _home_file(entry).exists():
        unseal(entry)
        return
    old, new = _recorded_home(entry), entry.parents[1]
    files = [each for each in entry.rglob("*") if _mentions(each, old)]
    if files:
        inputs, damage = inputs_of(entry), find_damaged_file(entry, contents=True)
        unseal(entry)
        if damage:
            return
        for file in files:
            _rewrite(file, bytes(old), bytes(new))
        seal(entry, inputs or ())
    record_home(entry)


def _home_file(entry: Path) -> Path:
    """Return where the home is recorded: beside the entry, whose files may go into a result."""
    return entry.with_name(f".{entry.name}.home")


def _recorded_home(entry: Path) -> Path:
    return Path(os.fsdecode(_home_file(entry).read_bytes()))


def _mentions(path: Path, home: Path) -> bool:
    if path.is_symlink():
        return path.readlink().is_relative_to(home)
    return path.is_file() and path.suffix != ".pyc" and bytes(home) in path.read_bytes()


def _rewrite(file: Path, old: bytes, new: bytes) -> None:
    """Replace the old home with the new in a link, a text, or a binary's padded strings."""

    def moved(text: bytes) -> bytes:
        return re.sub(re.escape(old) + _AN_ENTRY, lambda _: new, text)

    def padded(string: re.Match[bytes]) -> bytes:
        text, room = moved(string[0].rstrip(b"\0")), len(string[0])
        return text.ljust(room, b"\0") if len(text) < room else string[0]

    if file.is_symlink():
        target = moved(bytes(file.readlink()))
        file.unlink()
        file.symlink_to(os.fsdecode(target))
        return
    if b"\0" in (content := file.read_bytes()):
        content = re.sub(re.escape(old) + _PADDED, padded, content)
    else:
        content = _with_usable_shebang(moved(content))
    with replacing(file) as partial:  # never in place: it may be a hard link
        partial.write_bytes(content)
        partial.chmod(file.stat().st_mode)


def _with_usable_shebang(script: bytes) -> bytes:
    """Name the interpreter through PATH if the kernel would cut it at a space or for length."""
    start = _SHEBANG.match(script)
    if start and (b" " in start[0] or script.index(b"\n") > _LONGEST_SHEBANG):
        return b"#!/usr/bin/env " + script[start.end() :]
    return script
