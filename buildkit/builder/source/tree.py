"""Make the private copy of the source that a build works in, and tell when the source changes."""

import json
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Literal, NamedTuple

from buildkit.builder.source.archives import unpack
from buildkit.builder.source.patches import apply_patch
from buildkit.builder.source.prebuilt import BUILD_SCRIPT, remove_prebuilt
from buildkit.builder.source.project import Project
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError
from buildkit.core.files import (
    NESTING,
    file_digest,
    read_text,
    remove_tree,
    text_if_readable,
    too_deep,
    walk_files,
    write_if_changed,
)
from buildkit.core.leftovers import PRIVATE_MARK
from buildkit.network.git import copy_repository, hide_omissions, local_git, repository_state
from buildkit.recipe.model import Patch

LIBRARY_REPORT = "buildkit-report.json"
_RESULT_MARKS = ("wheelhouse.json", "incomplete/wheelhouse.json")
_UNFINISHED = re.compile(r"\.buildkit-.*|\..+\.\d+\.part")
_CACHES = {"__pycache__", "CMakeCache.txt", "CMakeFiles", ".tox", ".nox", ".mypy_cache"}
_GENERATED_MARKS = ("pyvenv.cfg", "CMakeCache.txt", "conda-meta")
_SOURCE_MARKS = ("CMakeLists.txt", "__init__.py", "pyproject.toml")
_CODE_SUFFIXES = (".py", ".pyx", ".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".rs", ".f90")
_SETUPTOOLS_FOLDER = re.compile(r"lib|(lib|temp|bdist)\.\w+-.+|scripts-3\.\d+")
# The inputs of tools that decide by dates what to generate again.
_DEPENDS_ON_DATES = re.compile(r"(.*/)?((GNU)?[Mm]akefile(\.in)?|.*\.(mk|pyx|tp|i|y|l|proto))")
_CLOCK_STEP_NS = 2 * 10**9  # a file that is younger may change again and keep its times
_FORMAT = "2"
_HEADERS = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".ipp", ".tcc")
_CODE_AND_DOCUMENTS = (
    *(*_HEADERS, ".c", ".cc", ".cpp", ".cxx", ".cu", ".rs"),
    *(".py", ".pyi", ".pyx", ".md", ".rst"),
)
_SECOND_NS = 10**9


class SourceDigests(NamedTuple):
    """The digests of a source folder. An archive has none, and is known by its checksum."""

    whole: str = ""
    without_code: str = ""
    """Leaves out source files, documents and git's state, and so covers the build scripts."""


def prepare_tree(
    context: Context,
    origin: Path,
    tree: Path,
    *,
    staging: Path,
    find_project: Callable[[Path], Project],
    keep: Sequence[str],
    patches: Sequence[Patch],
    output: Path | None = None,
    part: str = ".",
) -> Project:
    """Make `tree` a new, patched copy of the folder or archive `origin`, and return its project.

    Everything else in the folder around `tree` is removed.
    """
    context.step("Preparing the source", "preparing")
    context = context.writing_to(output) if output else context
    started = time.time_ns()
    remove_tree(tree.parent)  # a backend may have left files beside the tree
    _digests_file(tree).touch()
    tree.parent.mkdir(0o700)
    if origin.is_dir():
        if not origin.is_relative_to(context.home / "downloads"):
            tree.parent.with_name(PRIVATE_MARK).touch()
        copy_folder(context, origin, tree, part)
        record_digests(context, origin, tree, part)  # afterwards, so that no edit goes unseen
    else:
        unpack(origin, staging / "tree").rename(tree)
    remove_tree(staging)
    for name in remove_prebuilt(tree, keep):
        context.note(f"Leaving out the prebuilt {name}, which the build makes again.")
    if origin.is_dir():
        hide_omissions(origin, tree)
    project = find_project(tree)
    if project.backend and (project.folder / "pyproject.toml").is_file():
        _rewrite_as_utf8(project.folder / "pyproject.toml")
    for patch in patches:
        reason = f", since the target lacks {patch.when_lacking}" if patch.when_lacking else ""
        context.note(f"Applying {patch.file.name}{reason}.")
        apply_patch(context, patch.file, project.cmake_folder)
    _backdate_newer(tree, started)
    return find_project(tree)


def record_digests(context: Context, origin: Path, tree: Path, part: str) -> None:
    """Store the digests of the folder `origin` beside its copy `tree`, without copying it."""
    files = sorted(file_digests(context, origin, tree.parent.with_suffix(".files"), part).items())
    others = [
        (name, digest)
        for name, digest in files
        if not (name.endswith(_CODE_AND_DOCUMENTS) or name.startswith(".git"))
    ]
    write_if_changed(_digests_file(tree), f"{fingerprint(files)} {fingerprint(others)}")


def recorded_digests(tree: Path) -> SourceDigests:
    """Return what `record_digests` last stored for the copy `tree`."""
    return SourceDigests(*text_if_readable(_digests_file(tree)).split())


def copy_folder(context: Context, source: Path, copy: Path, part: str = ".") -> None:
    """Make `copy` a new copy of `source`, with the dates and permissions that its files have.

    Results, caches and build trees are left out. With `part`, only that subfolder is copied, in
    its place in the repository.
    """
    remove_tree(copy)
    copy.mkdir(parents=True, mode=0o700)
    for name, kind, path in _list_items(context, source, part):
        if kind == "folder":
            (copy / name).mkdir(Path(path).stat().st_mode & 0o777 | 0o700)
        elif kind == "link":
            (copy / name).symlink_to(path)
        elif kind == "repository":
            copy_repository(Path(path), copy / name)
        elif kind == "unreadable":
            _write_placeholder(Path(path), copy / name)
        else:
            status = Path(path).stat()
            shutil.copyfile(path, copy / name)
            (copy / name).chmod(status.st_mode & 0o777 | 0o600)
            os.utime(copy / name, ns=(status.st_atime_ns, status.st_mtime_ns))


def file_digests(context: Context, source: Path, record: Path, part: str = ".") -> dict[str, str]:
    """Return a digest for each name that `copy_folder` would copy.

    `record` keeps the digests between runs, so that only the files that have changed are read.
    """
    known, stable, digests, dates = {}, {}, {}, {}
    with suppress(OSError, ValueError, KeyError, TypeError):
        known = json.loads(record.read_bytes())[_FORMAT]
    recently = time.time_ns() - _CLOCK_STEP_NS
    for name, kind, path in _list_items(context, source, part):
        if kind == "file":
            status = os.stat(path)  # noqa: PTH116  a Path for each file would double the time
            # No program can set the last of these times back, as tar and cp -p do the first.
            stamp = [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
            earlier, digest = known.get(name, (None, ""))
            if stamp != earlier:
                digest = f"{file_digest(Path(path))[:32]}{status.st_mode & 0o777:o}"
            if status.st_ctime_ns < recently:
                stable[name] = [stamp, digest]
            digests[name], dates[name] = digest, status.st_mtime_ns
        elif kind == "repository":
            digests[name] = repository_state(Path(path))
        else:
            digests[name] = path if kind == "link" else kind
    if stable != known:
        write_if_changed(record, json.dumps({_FORMAT: stable}))
    if any(map(_DEPENDS_ON_DATES.fullmatch, dates)):
        digests[".git order of dates"] = fingerprint(sorted(dates, key=lambda it: (dates[it], it)))
    if part != ".":  # an edit anywhere in the repository shows in the version
        digests[".git edits"] = fingerprint(local_git(source, "ls-files", "-z", "--modified"))
    return digests


def header_names_digest(*folders: Path) -> str:
    """Return a digest of the names of all headers in the folders.

    A new header can hide another on the include path, and neither Ninja nor ccache notices.
    """
    names = (
        str(file.relative_to(folder))
        for folder in folders
        for file in walk_files(folder)
        if file.name.lower().endswith(_HEADERS)
    )
    return sha256(os.fsencode("\0".join(sorted(names)))).hexdigest()[:12]


def content_digest(tree: Path) -> str:
    """Return a digest that changes with any file's name, contents or execute bit."""
    digest = sha256()
    # Git's objects never change, and its references tell which of them count.
    for path in walk_files(tree, skip=("__pycache__", ".git/objects", ".git/logs")):
        content = path.readlink() if path.is_symlink() else file_digest(path)
        executable = path.lstat().st_mode & 0o100
        digest.update(os.fsencode(f"{path.relative_to(tree)}\0{content}\0{executable}\0"))
    return digest.hexdigest()


def _rewrite_as_utf8(pyproject: Path) -> None:
    """Save the file as plain UTF-8, since backends refuse a BOM and other encodings."""
    text, raw = read_text(pyproject), pyproject.read_bytes()
    if text.encode() != raw.replace(b"\r\n", b"\n"):
        write_if_changed(pyproject, text)


def _backdate_newer(tree: Path, moment: int) -> None:
    """Date the files that are newer than `moment` just after all the others, in the same order.

    Ninja would compile a patched file again for each Python, and loop on one from the future.
    """
    files = (each for each in walk_files(tree, skip=[".git"]) if not each.is_symlink())
    dates = {file: file.stat().st_mtime_ns for file in files}
    newer = sorted({date for date in dates.values() if date > moment})
    base = max((date for date in dates.values() if date <= moment), default=moment // 2)
    step = min(_SECOND_NS, (moment - base) // (len(newer) + 1))
    backdated = {date: base + step * rank for rank, date in enumerate(newer, 1)}
    for file, date in dates.items():
        if date in backdated:
            os.utime(file, ns=(backdated[date],) * 2)


def _digests_file(tree: Path) -> Path:
    return tree.parent.with_suffix(".digests")


class _Item(NamedTuple):
    """One entry of a source folder, and how it is copied."""

    name: str
    kind: Literal["folder", "file", "link", "repository", "unreadable"]
    path: str
    """Where it is, or for a link, the text that its copy gets."""


def _list_items(context: Context, source: Path, part: str) -> Iterator[_Item]:
    """Yield the items of the subfolder `part`, and git's files in the folders above it."""
    source = source.resolve()
    walker = _SourceWalker(context, source / part)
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
class _SourceWalker:
    """Lists the items that belong to a source folder.

    Its methods return None for buildkit's own results, and for a folder that holds nothing else.
    Such a folder is left out, so that it does not count as a change to the source.
    """

    context: Context
    top: Path

    def folder(self, folder: Path, prefix: str) -> list[_Item] | None:
        if prefix.count("/") > NESTING:
            raise too_deep(self.top / prefix.partition("/")[0])
        entries = [each for each in os.scandir(folder) if each.name not in _CACHES]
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
        """List a link, a folder, or a file that may be one of buildkit's results."""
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
            is_ours = (path in self.context.outputs and not _is_named_by_build_script(path)) or any(
                os.path.exists(path / mark)  # noqa: PTH110  Path.exists fails on a closed folder
                for mark in _RESULT_MARKS
            )
            return is_ours and not (_holds_source(path) or (path.parent / "__init__.py").exists())
        stem = path.name.removesuffix(".whl").removesuffix(".report.json")
        pair = (path.parent / f"{stem}{suffix}" for suffix in (".whl", ".report.json"))
        is_output = path.parent in self.context.outputs
        return stem != path.name and (is_output or all(map(Path.exists, pair)))


def _write_placeholder(original: Path, copy: Path) -> None:
    """Write an empty placeholder for what the user cannot read, unless git tracks it.

    As with pip, the build then fails only if it needs that file.
    """
    if local_git(original.parent, "ls-files", "-z", "--", original.name):
        raise InputError(
            f"Cannot read {original}, which is part of the repository.", "Correct its permissions."
        )
    if original.is_dir():
        copy.mkdir(0o700)
    else:
        copy.touch(0)


def _link_text(link: Path, real: Path, top: Path) -> str:
    """Return the target for a link's copy, which must lead into the copy and not the original."""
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
    # Any mention counts, as in a hook of another backend, and the file need not be valid TOML.
    text = text_if_readable(project / "pyproject.toml")
    by_default = bool(text) and "build-backend" not in text
    return by_default or "setuptools" in text or (project / "setup.py").exists()


def _has_project(folder: Path) -> bool:
    return any(any(folder.glob(f"{depth}{mark}")) for mark in _SOURCE_MARKS for depth in ("", "*/"))


def _holds_source(folder: Path) -> bool:
    return _has_project(folder) or any(each.suffix in _CODE_SUFFIXES for each in folder.iterdir())


def _is_named_by_build_script(folder: Path) -> bool:
    """Tell whether a build file beside the folder names it, as one may a web front end's dist/."""
    name = re.compile(rf"(?m)^[^#\n]*(?<![\w.-]){re.escape(folder.name)}(?![\w-])")
    files = (it for it in folder.parent.iterdir() if BUILD_SCRIPT.fullmatch(it.name))
    return any(name.search(text_if_readable(it)) for it in (*files, folder.parent / "MANIFEST.in"))
