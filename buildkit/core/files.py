"""Read text as people save it, write files whole or not at all, and walk, link and remove trees.

Text is read within the limits on size and nesting that docs/reference/limits.md lists. This module
also finds buildkit's own data folders, and the time stamp that built files get.
"""

import codecs
import fcntl
import hashlib
import json
import os
import re
import shutil
import stat
import tomllib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from buildkit.core.errors import InputError

TEXT_BYTES = 32 << 20
INDEX_PAGE_BYTES = 256 << 20
NESTING = 100
"""Of tables and lists, of a marker's parentheses, and of files that include each other."""
REQUIREMENTS = 20_000
REQUIREMENT_CHARACTERS = 4096
REQUIREMENTS_FILE_LINES = 500_000
LINE_CHARACTERS = 256 << 10
"""Of a requirement with all its hashes."""

# tomllib needs quadratic time and memory for a dotted key, so a long one is found beforehand.
_KEY_PART = r"""(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+"""
_LONG_KEY = re.compile(rf"(?m)(?:^|[{{,])[ \t\[]*+(?:{_KEY_PART}){{{NESTING}}}")

_PACKAGE = Path(__file__).resolve().parent.parent

DEFAULT_EPOCH = 315532800
"""1980-01-01, the first day that a zip file can hold."""
_LAST_EPOCH = 4354819199  # and the last, in 2107


def exceeded(what: str | Path, limit: str) -> InputError:
    """Return the error for an input that has more than `limit`, such as "32 MiB"."""
    return InputError(
        f"{what} is beyond buildkit's limit of {limit}.",
        "Check that it is the right file, and that it is not damaged.",
    )


def read_limited(path: Path) -> bytes:
    """Return a text file's bytes. A pipe or a device states no size, so this counts as it reads."""
    content = bytearray()
    with path.open("rb") as file:
        while chunk := file.read(1 << 16):
            content += chunk
            if len(content) > TEXT_BYTES:
                raise exceeded(path, f"{TEXT_BYTES >> 20} MiB for a text file")
    return bytes(content)


def parse_json(text: str | bytes, where: str | Path) -> Any:
    """Parse JSON within the limit on nesting. Malformed text raises ValueError."""
    return _parse(lambda: json.loads(text), where)


def parse_toml(text: str, where: str | Path) -> dict[str, Any]:
    """Parse TOML within the limit on nesting. Malformed text raises ValueError."""
    if _LONG_KEY.search(text):
        raise too_deep(where)
    return dict(_parse(lambda: tomllib.loads(text), where))


def too_deep(what: str | Path) -> InputError:
    """Return the error for an input that is nested too deeply."""
    return exceeded(what, f"{NESTING} levels of nesting")


def _parse(parser: Callable[[], Any], where: str | Path) -> Any:
    try:
        level = [document := parser()]
    except RecursionError:
        raise too_deep(where) from None
    for _ in range(NESTING + 1):
        tables = [each.values() for each in level if isinstance(each, dict)]
        lists = [each for each in level if isinstance(each, list)]
        level = [inner for each in (*tables, *lists) for inner in each]
    if level:
        raise too_deep(where)
    return document


def decode_text(raw: bytes) -> str:
    """Decode UTF-8 or UTF-16, with or without a BOM, into text with plain newlines."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = raw.decode("utf-16", errors="replace")
    else:
        try:
            text = raw.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = raw.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    """Return the text of a user's file, or fail with a message that names it."""
    try:
        return decode_text(read_limited(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error


def expand_home(path: str | Path) -> Path:
    """Return the path with a leading `~` filled in, unless it is part of a file's name."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        if os.path.lexists(Path(path).parts[0]):
            return Path(path)
    raise InputError(
        f"Cannot tell which folder {Path(path).parts[0]} stands for in {path}.",
        "Write the full path. A bare ~ needs HOME to be set.",
    )


def file_digest(path: str | os.PathLike[str]) -> str:
    """Return the SHA-256 of a file's bytes."""
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        while chunk := file.read(1 << 18):  # hashlib.file_digest is slow for small files
            digest.update(chunk)
    return digest.hexdigest()


def output_folder(path: Path) -> Path:
    """Create the folder that results go to, so that a bad one is refused before the work.

    What a killed run left half made in it is removed.
    """
    fix = "Name a folder that you can write to with -o."
    try:
        path.mkdir(parents=True, exist_ok=True)
    except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
        raise InputError(f"Cannot use {path} for output: {error.strerror}.", fix) from error
    if not os.access(path, os.W_OK):
        raise InputError(f"Cannot write to {path}.", fix)
    remove_leftovers(path)
    return path.resolve()


@contextmanager
def work_in_progress(folder: Path) -> Iterator[Path]:
    """Yield an unused, hidden name in `folder`, for a file or a tree that is removed afterwards.

    A lock file beside it is held meanwhile. The kernel frees that lock if the process is killed,
    which is how `remove_leftovers` tells abandoned work from that of a running command.
    """
    lock = folder / f".buildkit-{os.urandom(8).hex()}.lock"
    try:
        with lock.open("x") as held:
            with suppress(OSError):  # some cluster file systems have no locks
                fcntl.flock(held, fcntl.LOCK_EX)
            try:
                yield lock.with_suffix(".part")
            finally:
                remove_tree(lock.with_suffix(".part"))
    finally:
        lock.unlink(missing_ok=True)


def remove_leftovers(folder: Path) -> None:
    """Remove the `work_in_progress` that killed processes have left in `folder`."""
    for lock in folder.glob(f".buildkit-{'[0-9a-f]' * 16}.lock"):
        with suppress(OSError), lock.open("r+") as held:  # it is in use, or another user's
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            remove_tree(lock.with_suffix(".part"))
            lock.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name that takes the place of `path` only if the block succeeds."""
    with work_in_progress(path.parent) as partial:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(path)


def write_if_changed(path: Path, text: str) -> None:
    """Write the file unless it has that text already. A new time stamp would make Ninja rebuild."""
    content = text.encode(errors="surrogateescape")
    if not path.is_file() or path.read_bytes() != content:
        with replacing(path) as partial:
            partial.write_bytes(content)


def write_script(path: Path, text: str) -> None:
    write_if_changed(path, text)
    path.chmod(0o755)


def walk_files(tree: Path, skip: Sequence[str] = ()) -> Iterator[Path]:
    """Yield the files and symbolic links below `tree`, in a fixed order, without following links.

    Folders that match a pattern in `skip`, such as ".git/objects", are not entered.
    """
    for parent, folders, names in os.walk(tree):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        folders[:] = sorted(it for it in folders if not any(map(Path(parent, it).match, skip)))
        yield from (Path(parent, name) for name in sorted([*names, *links]))


def scan_tree(tree: str | Path) -> Iterator[os.DirEntry[str]]:
    """Yield all that lies below `tree`, each folder before its contents, without following links.

    This is several times as fast as `rglob`, but in no fixed order.
    """
    for entry in list(os.scandir(tree)):
        yield entry
        if entry.is_dir(follow_symlinks=False):
            yield from scan_tree(entry.path)


def link_file(source: Path, destination: Path) -> None:
    """Give `source` a second name, in place of any file of that name. Never write into it."""
    destination.unlink(missing_ok=True)
    try:
        os.link(os.path.realpath(source) if source.is_symlink() else source, destination)
    except OSError:  # another file system, or another user's file
        shutil.copy2(source, destination)


def link_tree(source: Path, destination: Path) -> None:
    """Merge `source` into `destination`, with hard links where possible."""
    destination.mkdir(parents=True, exist_ok=True)
    for entry in list(os.scandir(source)):
        if entry.is_dir():
            link_tree(source / entry.name, destination / entry.name)
        elif not entry.is_symlink():
            try:
                os.link(entry, f"{destination}/{entry.name}")
            except OSError:
                link_file(source / entry.name, destination / entry.name)
        elif (source / entry.name).exists():
            link_file(source / entry.name, destination / entry.name)


def make_writable(tree: Path) -> None:
    """Give the owner full access to each folder. Builds leave read-only ones, as Go does."""
    if stat.S_ISDIR(mode := tree.lstat().st_mode):
        if ~mode & stat.S_IRWXU:
            tree.chmod(mode | stat.S_IRWXU)
        for entry in list(os.scandir(tree)):
            if entry.is_dir(follow_symlinks=False):
                make_writable(Path(entry))


def remove_tree(path: Path) -> None:
    """Remove a folder, file or link if it is there, whatever the permissions inside it."""
    if path.is_dir() and not path.is_symlink():
        make_writable(path)
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def inside(root: Path, path: str) -> Path:
    """Return where the target's absolute `path` lies in a copy of its root."""
    return root / path.lstrip("/")


def follow_inside(root: Path, path: Path) -> Path:
    """Follow a link in a copied root, where an absolute one means a file in that root."""
    for _ in range(40):  # the kernel's limit too
        if not path.is_symlink():
            break
        target = path.readlink()
        if target.is_absolute() and not target.is_relative_to(root):
            target = inside(root, str(target))
        path = path.parent / target
    return path


def text_if_readable(path: Path) -> str:
    """Return a file's stripped text, or "" if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def data_folder(name: Literal["profiles", "recipes", "toolchains"]) -> Path:
    """Return a folder of built-in data: inside the installed package, or beside a checkout's."""
    installed = _PACKAGE / "data" / name
    return installed if installed.is_dir() else _PACKAGE.parent / name


def source_date_epoch() -> int:
    """Return the time that built files record: SOURCE_DATE_EPOCH, or else 1980."""
    text = os.environ.get("SOURCE_DATE_EPOCH", "").strip() or str(DEFAULT_EPOCH)
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= _LAST_EPOCH):
        raise InputError(
            f"SOURCE_DATE_EPOCH is '{text}', which is not a time that a wheel can hold.",
            "Give it in seconds since 1970, as 'git log -1 --format=%ct' does, or unset it.",
        )
    return int(text)
