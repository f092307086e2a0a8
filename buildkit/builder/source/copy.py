"""Copying a project's folder as a build must see it, and telling whether it has changed."""

import json
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from buildkit.builder.source.prebuilt import BUILD_SCRIPT
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError
from buildkit.core.files import file_digest, remove_tree, text_if_readable, write_if_changed
from buildkit.core.limits import NESTING, too_deep
from buildkit.network.git import copy_repository, local_git, repository_state

LIBRARY_REPORT = "buildkit-report.json"
_RESULT_MARKS = ("wheelhouse.json", "incomplete/wheelhouse.json")
_UNFINISHED = re.compile(r"\.buildkit-.*|\..+\.\d+\.part")
_LITTER = {"__pycache__", "CMakeCache.txt", "CMakeFiles", ".tox", ".nox", ".mypy_cache"}
_GENERATED_MARKS = ("pyvenv.cfg", "CMakeCache.txt", "conda-meta")
_SOURCE_MARKS = ("CMakeLists.txt", "__init__.py", "pyproject.toml")
_SOURCE_SUFFIXES = (".py", ".pyx", ".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".rs", ".f90")
_SETUPTOOLS_FOLDER = re.compile(r"lib|(lib|temp|bdist)\.\w+-.+|scripts-3\.\d+")
# The inputs of tools that decide by dates what to generate again.
_GOES_BY_DATES = re.compile(r"(.*/)?((GNU)?[Mm]akefile(\.in)?|.*\.(mk|pyx|tp|i|y|l|proto))")
_CLOCK_STEP_NS = 2 * 10**9  # a file that is younger may change again and keep its times
_FORMAT = "2"


class _Item(NamedTuple):
    name: str
    kind: Literal["folder", "file", "link", "repository", "unreadable"]
    path: str
    """Where it is, or for a link, the text that its copy gets."""


def mirror(context: Context, source: Path, copy: Path, part: str = ".") -> None:
    """Make `copy` a new copy of `source`, with the dates and permissions that its files have.

    Results, caches and build trees are left out. With `part`, only that subfolder is copied, in
    its place in the repository.
    """
    remove_tree(copy)
    copy.mkdir(parents=True, mode=0o700)
    for name, kind, path in _items(context, source, part):
        if kind == "folder":
            (copy / name).mkdir(Path(path).stat().st_mode & 0o777 | 0o700)
        elif kind == "link":
            (copy / name).symlink_to(path)
        elif kind == "repository":
            copy_repository(Path(path), copy / name)
        elif kind == "unreadable":
            _stand_in(Path(path), copy / name)
        else:
            status = Path(path).stat()
            shutil.copyfile(path, copy / name)
            (copy / name).chmod(status.st_mode & 0o777 | 0o600)
            os.utime(copy / name, ns=(status.st_atime_ns, status.st_mtime_ns))


def survey(context: Context, source: Path, record: Path, part: str = ".") -> dict[str, str]:
    """Return a digest for each name that `mirror` would copy.

    `record` keeps the digests between runs, so that only the files that have changed are read.
    """
    known, settled, digests, dates = {}, {}, {}, {}
    with suppress(OSError, ValueError, KeyError, TypeError):
        known = json.loads(record.read_bytes())[_FORMAT]
    recently = time.time_ns() - _CLOCK_STEP_NS
    for name, kind, path in _items(context, source, part):
        if kind == "file":
            status = os.stat(path)  # noqa: PTH116  a Path for each file would double the time
            # No program can set the last of these times back, as tar and cp -p do the first.
            stamp = [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
            earlier, digest = known.get(name, (None, ""))
            if stamp != earlier:
                digest = f"{file_digest(Path(path))[:32]}{status.st_mode & 0o777:o}"
            if status.st_ctime_ns < recently:
                settled[name] = [stamp, digest]
            digests[name], dates[name] = digest, status.st_mtime_ns
        elif kind == "repository":
            digests[name] = repository_state(Path(path))
        else:
            digests[name] = path if kind == "link" else kind
    if settled != known:
        write_if_changed(record, json.dumps({_FORMAT: settled}))
    if any(map(_GOES_BY_DATES.fullmatch, dates)):
        digests[".git order of dates"] = fingerprint(sorted(dates, key=lambda it: (dates[it], it)))
    if part != ".":  # an edit anywhere in the repository shows in the version
        digests[".git edits"] = fingerprint(local_git(source, "ls-files", "-z", "--modified"))
    return digests


def _items(context: Context, source: Path, part: str) -> Iterator[_Item]:
    source = source.resolve()
    walker = _Walker(context, source / part)
    for above in reversed(Path(part).parents):
        prefix = f"{above}/" if above.parts else ""
        if prefix:
            yield _Item(str(above), "folder", str(source / above))
        for entry in list(os.scandir(source / above)):
            if entry.name in (".git", ".gitignore", ".gitattributes", ".gitmodules"):
                yield from walker.entry(entry, prefix + entry.name) or ()
    if part != ".":
        yield _Item(part, "folder", str(walker.top))
    yield from walker.folder(walker.top, "" if part == "." else f"{part}/") or ()


@dataclass(frozen=True)
class _Walker:
    """Lists the items in a folder. Its methods return None for what holds only our own files."""

    context: Context
    top: Path

    def folder(self, folder: Path, prefix: str) -> list[_Item] | None:
        if prefix.count("/") > NESTING:
            raise too_deep(self.top / prefix.partition("/")[0])
        entries = [each for each in os.scandir(folder) if each.name not in _LITTER]
        found = [self.entry(each, prefix + each.name) for each in entries]
        if found and all(items is None for items in found):
            return None
        return [item for items in found for item in items or ()]

    def entry(self, entry: os.DirEntry[str], name: str) -> list[_Item] | None:
        if _UNFINISHED.fullmatch(entry.name):
            return None
        if entry.name == ".git":
            return [_Item(name, "repository", entry.path)]
        if entry.is_file(follow_symlinks=False) and not name.endswith((".whl", ".json")):
            kind: Literal["file", "unreadable"]
            kind = "file" if os.access(entry, os.R_OK) else "unreadable"
            return [_Item(name, kind, entry.path)]
        return self._other(Path(entry), name)

    def _other(self, path: Path, name: str) -> list[_Item] | None:
        """A link, a folder, or a file that may be one of our own results."""
        real = Path(os.path.realpath(path))
        try:
            mode = real.stat().st_mode
        except OSError:  # a link that leads nowhere
            mode = 0
        is_readable = os.access(real, os.R_OK | (os.X_OK if stat.S_ISDIR(mode) else 0))
        if is_readable and (real == self.context.home or self._is_result(real)):
            return None
        if path.is_symlink() and real.is_relative_to(self.top):
            return [_Item(name, "link", _link_text(path, real, self.top))]
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            return []
        if not is_readable:
            return [_Item(name, "unreadable", str(path))]
        if stat.S_ISREG(mode):
            return [_Item(name, "file", str(path))]
        # Following a link to a folder above this one would never end.
        if _is_generated(path) or path.parent.resolve().is_relative_to(real):
            return []
        inner = self.folder(path, f"{name}/")
        if inner is None or (not inner and real in self.context.outputs):
            return None
        return [_Item(name, "folder", str(path)), *inner]

    def _is_result(self, path: Path) -> bool:
        """Tell whether this is an output folder with no source in it, or a wheel of ours."""
        if path.is_dir():
            if (path / LIBRARY_REPORT).is_file():
                return True
            is_ours = (path in self.context.outputs and not _is_named_by_project(path)) or any(
                os.path.exists(path / mark)  # noqa: PTH110  Path.exists fails on a closed folder
                for mark in _RESULT_MARKS
            )
            return is_ours and not _holds_source(path) and not _is_package(path.parent)
        stem = path.name.removesuffix(".whl").removesuffix(".report.json")
        pair = (path.parent / f"{stem}{suffix}" for suffix in (".whl", ".report.json"))
        is_output = path.parent in self.context.outputs
        return stem != path.name and (is_output or all(map(Path.exists, pair)))


def _stand_in(original: Path, copy: Path) -> None:
    """Stand in for what the user cannot read, which like pip we need only if the build does."""
    if local_git(original.parent, "ls-files", "-z", "--", original.name):
        raise InputError(
            f"Cannot read {original}, which is part of the repository.", "Correct its permissions."
        )
    if original.is_dir():
        copy.mkdir(0o700)
    else:
        copy.touch(0)


def _link_text(link: Path, real: Path, top: Path) -> str:
    text = str(link.readlink())
    climbs = Path(os.path.normpath(link.parent.relative_to(top) / text)).parts[:1] == ("..",)
    return os.path.relpath(real, link.parent) if climbs or text.startswith("/") else text


def _is_generated(folder: Path) -> bool:
    """Tell whether this is a build tree or an environment."""
    if (folder / "CACHEDIR.TAG").exists():  # Cargo's target folder, for one
        return True
    if folder.parent.name == "build" and _SETUPTOOLS_FOLDER.fullmatch(folder.name):
        # setuptools packs all that it finds there, even the files that the source has lost.
        return _may_use_setuptools(folder.parents[1])
    # `cmake .` leaves a cache among real sources, so a mark alone does not decide it.
    return any((folder / mark).exists() for mark in _GENERATED_MARKS) and not _has_project(folder)


def _may_use_setuptools(project: Path) -> bool:
    settings = text_if_readable(project / "pyproject.toml")
    by_default = bool(settings) and "build-backend" not in settings
    return by_default or "setuptools" in settings or (project / "setup.py").exists()


def _has_project(folder: Path) -> bool:
    return any(any(folder.glob(f"{depth}{mark}")) for mark in _SOURCE_MARKS for depth in ("", "*/"))


def _holds_source(folder: Path) -> bool:
    return _has_project(folder) or any(each.suffix in _SOURCE_SUFFIXES for each in folder.iterdir())


def _is_named_by_project(folder: Path) -> bool:
    """Tell whether a build file beside the folder names it, as one may a web front end's dist/."""
    name = re.compile(rf"(?m)^[^#\n]*(?<![\w.-]){re.escape(folder.name)}(?![\w-])")
    files = (it for it in folder.parent.iterdir() if BUILD_SCRIPT.fullmatch(it.name))
    return any(name.search(text_if_readable(it)) for it in (*files, folder.parent / "MANIFEST.in"))


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").exists()
