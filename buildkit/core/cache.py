"""An entry of the cache: whether it is complete, what is in it, and whether it is in use."""

import atexit
import fcntl
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import BinaryIO

from buildkit.core.files import file_digest
from buildkit.core.inputs import Input

_COMPLETE, _INPUTS, _FILES = ".complete", ".inputs.json", ".files.json"
_held: dict[Path, BinaryIO] = {}


@atexit.register
def _release() -> None:
    """Or Python would warn of each, where warnings are on."""
    for lock in _held.values():
        lock.close()


def is_complete(entry: Path) -> bool:
    return all((entry / name).is_file() for name in (_COMPLETE, _INPUTS, _FILES))


def seal(entry: Path, inputs: Iterable[Input]) -> None:
    """Note what a newly filled entry holds. The marker comes last, and alone makes it trusted."""
    files = {
        str(path.relative_to(entry)): (path.stat().st_size, file_digest(path))
        for path in entry.rglob("*")
        if path.is_file() and not path.is_symlink() and path.suffix != ".pyc"
    }
    (entry / _FILES).write_text(json.dumps(files))
    (entry / _INPUTS).write_text(json.dumps(sorted(map(astuple, inputs))))
    (entry / _COMPLETE).touch()


def unseal(entry: Path) -> None:
    for name in (_COMPLETE, _INPUTS, _FILES):
        (entry / name).unlink(missing_ok=True)


def inputs_of(entry: Path) -> list[Input] | None:
    """The downloads that the entry was made of; None unless it is complete."""
    try:
        listed = [Input(*fields) for fields in json.loads((entry / _INPUTS).read_bytes())]
    except (OSError, ValueError, TypeError):
        return None
    return listed if is_complete(entry) else None


def first_damage(entry: Path, *, contents: bool) -> Path | None:
    """A file that is missing or has another size, or with `contents`, other bytes."""
    try:
        files = json.loads((entry / _FILES).read_bytes())
    except (OSError, ValueError):
        return entry / _FILES
    for name, (size, digest) in files.items():
        path: Path = entry / name
        try:
            if path.stat().st_size != size or (contents and file_digest(path) != digest):
                return path
        except OSError:
            return path
    return None


def hold(entry: Path) -> None:
    """Keep the entry from being pruned for as long as this process lives."""
    lock = _use_lock(entry)
    if lock not in _held or not lock.exists():
        _held[lock] = lock.open("ab")
        fcntl.flock(_held[lock], fcntl.LOCK_SH)
    if entry.is_dir():
        os.utime(entry)  # for pruning by age


@contextmanager
def unused(entry: Path) -> Iterator[bool]:
    """Whether no process holds the entry. If so, none can until the block ends."""
    with _use_lock(entry).open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True


def was_held(entry: Path) -> bool:
    """Whether buildkit has ever used it."""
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
    try:
        with occupying(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return True
    except OSError:
        return False


def _use_lock(entry: Path) -> Path:
    return entry.with_name(f".{entry.name}.in-use")
