"""The private copy of the source that a build works in, and what it depends on."""

import filecmp
import os
import re
import shutil
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from hashlib import sha256
from pathlib import Path

from buildkit.builder.source.archives import unpack
from buildkit.builder.source.patches import apply_patch
from buildkit.builder.source.project import Project
from buildkit.core.context import Context
from buildkit.core.files import file_digest, read_text, remove_tree, write_if_changed
from buildkit.recipe.model import Patch

LIBRARY_REPORT = "buildkit-report.json"
_LITTER = {"__pycache__", "CMakeCache.txt", "CMakeFiles", ".tox", ".nox", ".mypy_cache"}
_GENERATED_MARKS = ("pyvenv.cfg", "CMakeCache.txt", "conda-meta")
_SOURCE_MARKS = ("CMakeLists.txt", "__init__.py", "pyproject.toml")
_SHARED_LIBRARY = re.compile(r".*\.so(\.\d+)*")
_HEADERS = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".ipp", ".tcc")


def prepare_tree(
    context: Context,
    origin: Path,
    tree: Path,
    *,
    staging: Path,
    find_project: Callable[[Path], Project],
    keep: Sequence[str],
    patches: Sequence[Patch],
    output: Path | None,
) -> Project:
    """Make `tree` a patched copy of the folder or archive. It must be alone in its own folder."""
    context.step("Preparing the source")
    if origin.is_dir():
        copy_source(context, origin, fresh := staging / "tree", output)
    else:
        fresh = unpack(origin, staging / "tree")
    for name in remove_prebuilt(fresh, keep):
        context.warn(f"Leaving out the prebuilt library {name}, which may be stale.")
    project = find_project(fresh)
    if project.backend and (project.folder / "pyproject.toml").is_file():
        _make_readable(project.folder / "pyproject.toml")
    for patch in patches:
        reason = f", since the target lacks {patch.when_lacking}" if patch.when_lacking else ""
        context.note(f"Applying {patch.file.name}{reason}.")
        apply_patch(context, patch.file, project.cmake_folder)
    (ready := staging / "ready").mkdir()
    fresh.rename(ready / tree.name)
    synchronize(ready, tree.parent)  # a backend may have left files beside the tree
    remove_tree(staging)
    return find_project(tree)


def copy_source(context: Context, source: Path, destination: Path, output: Path | None) -> None:
    """Git must find the copy as clean as the original, since versions are derived from that."""
    top = source.resolve()

    def copy_folder(folder: Path, to: Path) -> None:
        to.mkdir(parents=True)
        for entry in folder.iterdir():
            real = Path(os.path.realpath(entry))
            if entry.name in _LITTER or real == context.home or _is_result(real, output):
                continue
            if entry.is_symlink() and real.is_relative_to(top):
                (to / entry.name).symlink_to(_link_text(entry, real, top))
            elif entry.is_file():
                _copy_file(entry, to / entry.name)
            elif entry.is_dir() and _is_generated(entry):
                context.note(f"Leaving out {entry}, a build tree or an environment.")
            # Following a link to a folder above this one would never end.
            elif entry.is_dir() and not folder.resolve().is_relative_to(real):
                copy_folder(entry, to / entry.name)

    copy_folder(top, destination)


def remove_prebuilt(tree: Path, keep: Sequence[str]) -> list[str]:
    """Delete shared libraries, which backends would pack in place of the ones that we build."""
    removed = []
    for path in sorted(tree.rglob("*.so*")):
        name = path.relative_to(tree).as_posix()
        wanted = any(fnmatch(name, pattern) for pattern in keep)
        if _SHARED_LIBRARY.fullmatch(path.name) and not path.is_dir() and not wanted:
            path.unlink()
            removed.append(name)
    return removed


def synchronize(fresh: Path, tree: Path) -> None:
    """Make `tree` equal `fresh`, consuming it. Unchanged files keep their time for Ninja."""
    tree.mkdir(exist_ok=True)
    wanted = {entry.name: entry for entry in fresh.iterdir()}
    for old in tree.iterdir():
        if not _same(old, wanted.get(old.name)):
            remove_tree(old)
    for name, new in wanted.items():
        destination = tree / name
        if _is_folder(new):
            synchronize(new, destination)
        elif not destination.is_symlink() and not destination.exists():
            new.rename(destination)
            if not destination.is_symlink():
                destination.touch()  # an archive's dates may be older than our objects


def header_names_digest(tree: Path) -> str:
    """A new header can hide another, and neither Ninja nor ccache looks for one."""
    names = (
        os.path.relpath(Path(parent, name), tree)
        for parent, _, files in os.walk(tree)
        for name in files
        if name.lower().endswith(_HEADERS)
    )
    return sha256(os.fsencode("\0".join(sorted(names)))).hexdigest()[:12]


def content_digest(tree: Path) -> str:
    """Changes with any file's name, contents or execute bit."""
    digest = sha256()
    for parent, folders, names in os.walk(tree):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        # Git's objects never change, and its references tell which of them count.
        skipped = ("objects", "logs") if Path(parent).name == ".git" else ("__pycache__",)
        folders[:] = sorted(name for name in folders if name not in skipped)
        for path in sorted(Path(parent, name) for name in (*names, *links)):
            content = path.readlink() if path.is_symlink() else file_digest(path)
            executable = path.lstat().st_mode & 0o100
            digest.update(os.fsencode(f"{path.relative_to(tree)}\0{content}\0{executable}\0"))
    return digest.hexdigest()


def _make_readable(pyproject: Path) -> None:
    """Backends refuse a BOM, and any encoding but UTF-8."""
    text, raw = read_text(pyproject), pyproject.read_bytes()
    if text.encode() != raw.replace(b"\r\n", b"\n"):
        write_if_changed(pyproject, text)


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


def _copy_file(source: Path, copy: Path) -> None:
    if source.name == ".git":  # a submodule's or worktree's pointer, which may be relative
        repository = source.read_text("utf-8").removeprefix("gitdir:").strip()
        copy.write_text(f"gitdir: {source.parent / repository}\n", "utf-8")
    else:
        shutil.copyfile(source, copy)
        copy.chmod(source.stat().st_mode & 0o777 | 0o600)


def _is_generated(folder: Path) -> bool:
    """`cmake .` leaves a cache among real sources, so a mark alone does not decide it."""
    marked = any((folder / mark).exists() for mark in _GENERATED_MARKS)
    return marked and not any(
        next(folder.glob(f"{depth}{mark}"), None) for mark in _SOURCE_MARKS for depth in ("", "*/")
    )


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _same(old: Path, new: Path | None) -> bool:
    if new is None or (old.lstat().st_mode != new.lstat().st_mode and not _is_folder(old)):
        return False
    if old.is_symlink():
        return old.readlink() == new.readlink()
    return _is_folder(new) if old.is_dir() else filecmp.cmp(old, new, shallow=False)
