"""Cache entries that were made in a home at another path, as when CI restores a cache."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from buildkit.core import cache
from buildkit.core.files import replacing, write_if_changed

_AN_ENTRY = rb"(?=/\w+/[^/\0\n]+-[0-9a-f]{12})"  # what follows the home in an entry's path
# conda leaves room after the paths that a program uses. Those without it are only for debuggers.
_PADDED = rb"[^\0]*\0{32,}"
_SHEBANG = re.compile(rb"#!/[^\n]*/bin/(?=[\w.-]+\n)")
_LONGEST_SHEBANG = 127


def note_place(entry: Path) -> None:
    write_if_changed(_note(entry), str(entry.parents[1]))


def is_settled(entry: Path) -> bool:
    """Whether the paths in it are known to lead to it, if only through a link."""
    if entry.is_symlink():  # another home's, whose files are not ours to rewrite
        return True
    try:
        home = Path(os.fsdecode(_note(entry).read_bytes()))
        return entry.samefile(home / entry.parent.name / entry.name)
    except OSError:
        return False


def settle(entry: Path) -> None:
    """Rewrite the paths in a complete entry. A damaged one is unsealed, to be filled again."""
    if is_settled(entry):
        return
    old, new = _earlier_home(entry), entry.parents[1]
    files = [] if old == new else [each for each in entry.rglob("*") if _mentions(each, old)]
    if files:
        inputs, damage = cache.inputs_of(entry), cache.first_damage(entry, contents=True)
        cache.unseal(entry)
        if damage:
            return
        for file in files:
            _rewrite(file, bytes(old), bytes(new))
        cache.seal(entry, inputs or ())
    note_place(entry)


def _note(entry: Path) -> Path:
    """Beside the entry, whose own files may be copied into a result."""
    return entry.with_name(f".{entry.name}.home")


def _earlier_home(entry: Path) -> Path:
    with suppress(OSError):
        return Path(os.fsdecode(_note(entry).read_bytes()))
    # buildkit 0.1 left no note, but a venv names its Python, and conda its download.
    with suppress(OSError, IndexError):
        settings = os.fsdecode((entry / "pyvenv.cfg").read_bytes())
        return Path(re.findall(r"^home = (.*)", settings, re.MULTILINE)[0]).parents[2]
    with suppress(OSError, ValueError, LookupError):
        record = json.loads(min(entry.glob("conda-meta/*.json")).read_bytes())
        return Path(record["extracted_package_dir"]).parents[3]
    return entry.parents[1]


def _mentions(path: Path, home: Path) -> bool:
    if path.is_symlink():
        return path.readlink().is_relative_to(home)
    return path.is_file() and path.suffix != ".pyc" and bytes(home) in path.read_bytes()


def _rewrite(file: Path, old: bytes, new: bytes) -> None:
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
        content = _runnable(moved(content))
    with replacing(file) as partial:  # never in place: it may be a hard link
        partial.write_bytes(content)
        partial.chmod(file.stat().st_mode)


def _runnable(script: bytes) -> bytes:
    """The kernel cuts an interpreter's path at a space, or if it is long. PATH has it too."""
    start = _SHEBANG.match(script)
    if start and (b" " in start[0] or script.index(b"\n") > _LONGEST_SHEBANG):
        return b"#!/usr/bin/env " + script[start.end() :]
    return script
