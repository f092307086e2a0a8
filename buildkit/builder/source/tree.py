"""The private copy of the source that a build works in, and what it depends on."""

import filecmp
import os
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from buildkit.builder.source.archives import unpack
from buildkit.builder.source.mirror import LIBRARY_REPORT as LIBRARY_REPORT
from buildkit.builder.source.mirror import mirror
from buildkit.builder.source.patches import apply_patch
from buildkit.builder.source.project import Project
from buildkit.core.context import Context, fingerprint
from buildkit.core.files import (
    file_digest,
    read_text,
    remove_tree,
    text_if_readable,
    write_if_changed,
)
from buildkit.recipe.model import Patch

_SHARED_LIBRARY = re.compile(r".*\.so(\.\d+)*")
_HEADERS = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".ipp", ".tcc")
_CODE = (*_HEADERS, ".c", ".cc", ".cpp", ".cxx", ".cu", ".py", ".pyi", ".pyx", ".md", ".rst")


class Digests(NamedTuple):
    """Of a folder as it was last copied. An archive is known by its checksum instead."""

    whole: str = ""
    without_code: str = ""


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
        fresh, prebuilt = tree, _copy_folder(context, origin, tree, keep, output)
    else:
        prebuilt = remove_prebuilt(fresh := unpack(origin, staging / "tree"), keep)
    for name in prebuilt:
        context.warn(f"Leaving out the prebuilt library {name}, which may be stale.")
    project = find_project(fresh)
    if project.backend and (project.folder / "pyproject.toml").is_file():
        _make_readable(project.folder / "pyproject.toml")
    for patch in patches:
        reason = f", since the target lacks {patch.when_lacking}" if patch.when_lacking else ""
        context.note(f"Applying {patch.file.name}{reason}.")
        apply_patch(context, patch.file, project.cmake_folder)
    if fresh != tree:
        tree.parent.mkdir(exist_ok=True)
        synchronize(fresh, tree)
    for stray in set(tree.parent.iterdir()) - {tree}:  # a backend may have left it there
        remove_tree(stray)
    remove_tree(staging)
    return find_project(tree)


def _copy_folder(
    context: Context, origin: Path, tree: Path, keep: Sequence[str], output: Path | None
) -> list[str]:
    """Returns the prebuilt libraries, which it leaves out."""
    prebuilt = []

    def unwanted(name: str) -> bool:
        if found := _is_prebuilt(name, keep):
            prebuilt.append(name)
        return found

    record = tree.parent.with_suffix(".json")
    files = sorted(mirror(context, origin, tree, record, output=output, unwanted=unwanted).items())
    others = [each for each in files if not (each[0].endswith(_CODE) or each[0][:4] == ".git")]
    write_if_changed(_digests_file(tree), f"{fingerprint(files)} {fingerprint(others)}")
    return sorted(prebuilt)


def copied_digests(tree: Path) -> Digests:
    return Digests(*text_if_readable(_digests_file(tree)).split())


def _digests_file(tree: Path) -> Path:
    return tree.parent.with_suffix(".digests")


def remove_prebuilt(tree: Path, keep: Sequence[str]) -> list[str]:
    files = (path for path in sorted(tree.rglob("*.so*")) if not path.is_dir())
    names = (path.relative_to(tree).as_posix() for path in files)
    removed = [name for name in names if _is_prebuilt(name, keep)]
    for name in removed:
        (tree / name).unlink()
    return removed


def _is_prebuilt(name: str, keep: Sequence[str]) -> bool:
    """Backends would pack a shared library in place of the one that we build."""
    is_library = ".so" in name and _SHARED_LIBRARY.fullmatch(name)
    return bool(is_library) and not any(fnmatch(name, pattern) for pattern in keep)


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


def header_names_digest(*folders: Path) -> str:
    """A new header can hide another, and neither Ninja nor ccache looks for one."""
    names = (
        f"{parent.removeprefix(str(folder))}/{name}"[1:]
        for folder in folders
        for parent, _, files in os.walk(folder)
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


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _same(old: Path, new: Path | None) -> bool:
    if new is None or (old.lstat().st_mode != new.lstat().st_mode and not _is_folder(old)):
        return False
    if old.is_symlink():
        return old.readlink() == new.readlink()
    return _is_folder(new) if old.is_dir() else filecmp.cmp(old, new, shallow=False)
