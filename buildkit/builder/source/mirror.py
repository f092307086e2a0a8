"""Keeping a copy of the user's folder equal to it, without reading files that have not changed."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from buildkit.core.context import Context, fingerprint
from buildkit.core.files import file_digest, remove_tree, text_if_readable, write_if_changed

LIBRARY_REPORT = "buildkit-report.json"
_LITTER = {"__pycache__", "CMakeCache.txt", "CMakeFiles", ".tox", ".nox", ".mypy_cache"}
_GENERATED_MARKS = ("pyvenv.cfg", "CMakeCache.txt", "conda-meta")
_SOURCE_MARKS = ("CMakeLists.txt", "__init__.py", "pyproject.toml")
# What tells a version, in a repository that a worktree or a submodule points to.
_GIT_STATE = ("HEAD", "index", "config", "packed-refs", "shallow", "refs/**/*", "reftable/*")
_CLOCK_STEP_NS = 2 * 10**9  # a file that is younger may change again and keep its times
_FORMAT = 1

Stamp = list[int]


def mirror(
    context: Context,
    source: Path,
    copy: Path,
    record: Path,
    *,
    output: Path | None = None,
    unwanted: Callable[[str], bool] = lambda name: False,
) -> dict[str, str]:
    """Make `copy` equal `source`, and return a digest for each name in it.

    Unchanged files keep their time. Git must find the copy as clean as the original, since
    versions are derived from that. `record` keeps what is known of the files between runs.
    """
    known = {}
    with suppress(OSError, ValueError, KeyError, TypeError):
        known = json.loads(record.read_bytes())[str(_FORMAT)]
    run = _Mirror(context, source.resolve(), output, unwanted, known, {}, time.time_ns())
    digests = dict(run.folder(run.top, copy, ""))
    if run.files != known:
        write_if_changed(record, json.dumps({_FORMAT: run.files}))
    return digests


@dataclass(frozen=True)
class _Mirror:
    context: Context
    top: Path
    output: Path | None
    unwanted: Callable[[str], bool]
    known: dict[str, tuple[Stamp, Stamp, str]]
    """For each file: the stamps of the original and of the copy, and the digest of both."""
    files: dict[str, list[Stamp | str]]
    started: int

    def folder(self, source: Path, copy: Path, prefix: str) -> Iterator[tuple[str, str]]:
        if copy.is_symlink() or not copy.is_dir():
            remove_tree(copy)
            copy.mkdir(parents=True)
        left = {entry.name: entry for entry in os.scandir(copy)}
        for entry in list(os.scandir(source)):
            name = prefix + entry.name
            if entry.name in _LITTER or (not _is_folder(entry) and self.unwanted(name)):
                continue
            if entry.is_file(follow_symlinks=False) and not entry.name.endswith((".whl", ".json")):
                found = [(name, self._file(entry, copy, name, left.get(entry.name)))]
            else:
                found = list(self._other(entry, copy, name, left.get(entry.name)))
            if found:
                left.pop(entry.name, None)
            yield from found
        for entry in left.values():
            remove_tree(Path(entry))

    def _other(
        self, entry: os.DirEntry[str], folder: Path, name: str, old: os.DirEntry[str] | None
    ) -> Iterator[tuple[str, str]]:
        """A link, a folder, or a file that may be one of our own results."""
        path, copy, real = Path(entry), folder / entry.name, Path(os.path.realpath(entry))
        if real == self.context.home or _is_result(real, self.output):
            return
        if entry.is_symlink() and real.is_relative_to(self.top):
            text = _link_text(path, real, self.top)
            if not (copy.is_symlink() and os.readlink(copy) == text):  # noqa: PTH115
                remove_tree(copy)
                copy.symlink_to(text)
            yield name, text
        elif path.is_file():
            yield name, self._file(entry, folder, name, old)
        elif path.is_dir() and _is_generated(path):
            self.context.note(f"Leaving out {path}, a build tree or an environment.")
        # Following a link to a folder above this one would never end.
        elif path.is_dir() and not path.parent.resolve().is_relative_to(real):
            yield f"{name}/", ""
            yield from self.folder(path, copy, f"{name}/")

    def _file(
        self, entry: os.DirEntry[str], folder: Path, name: str, old: os.DirEntry[str] | None
    ) -> str:
        if entry.name == ".git":
            return _point_to_repository(Path(entry), folder / entry.name)
        status = entry.stat()
        stamp, copied = _stamp(status), _stamp(old.stat(follow_symlinks=False)) if old else []
        was, was_copied, digest = self.known.get(name, ([], [], ""))
        if stamp != was or copied != was_copied:
            mode, earlier = status.st_mode & 0o777 | 0o600, digest
            digest = f"{file_digest(Path(entry))[:32]}{mode:o}"
            if digest != earlier or copied != was_copied:
                remove_tree(copy := folder / entry.name)
                shutil.copyfile(entry, copy)
                copy.chmod(mode)
                copied = _stamp(copy.stat())
        is_settled = status.st_ctime_ns < self.started - _CLOCK_STEP_NS
        self.files[name] = [stamp if is_settled else [], copied, digest]
        return digest


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112


def _stamp(status: os.stat_result) -> Stamp:
    """No program can set the last of these times back, as tar and cp -p do the first."""
    return [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]


def _point_to_repository(pointer: Path, copy: Path) -> str:
    """A submodule's or worktree's pointer may be relative, and its tags lie outside the tree."""
    own = pointer.parent / pointer.read_text("utf-8").removeprefix("gitdir:").strip()
    remove_tree(copy)
    copy.write_text(f"gitdir: {own}\n", "utf-8")
    folders = dict.fromkeys((own, own / text_if_readable(own / "commondir")))
    files = (each for folder in folders for name in _GIT_STATE for each in folder.glob(name))
    return fingerprint([(str(each), file_digest(each)) for each in sorted(files) if each.is_file()])


def _is_result(file: Path, output: Path | None) -> bool:
    """A wheel in the output folder, or anywhere a wheel or library of ours, and its report."""
    if (file / LIBRARY_REPORT).is_file():
        return True
    stem = file.name.removesuffix(".whl").removesuffix(".report.json")
    pair = (file.parent / f"{stem}{suffix}" for suffix in (".whl", ".report.json"))
    return stem != file.name and (file.parent == output or all(map(Path.exists, pair)))


def _link_text(link: Path, real: Path, top: Path) -> str:
    text = str(link.readlink())
    climbs = Path(os.path.normpath(link.parent.relative_to(top) / text)).parts[:1] == ("..",)
    return os.path.relpath(real, link.parent) if climbs or text.startswith("/") else text


def _is_generated(folder: Path) -> bool:
    """`cmake .` leaves a cache among real sources, so a mark alone does not decide it."""
    if (folder / "CACHEDIR.TAG").exists():  # Cargo's target folder, for one
        return True
    marked = any((folder / mark).exists() for mark in _GENERATED_MARKS)
    return marked and not any(
        next(folder.glob(f"{depth}{mark}"), None) for mark in _SOURCE_MARKS for depth in ("", "*/")
    )
