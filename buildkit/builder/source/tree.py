"""The private copy of the source that a build works in, and what it depends on."""

import os
import time
from collections.abc import Callable, Sequence
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from buildkit.builder.source.archives import unpack
from buildkit.builder.source.copy import LIBRARY_REPORT as LIBRARY_REPORT
from buildkit.builder.source.copy import mirror, survey
from buildkit.builder.source.patches import apply_patch
from buildkit.builder.source.prebuilt import remove_prebuilt
from buildkit.builder.source.project import Project
from buildkit.core.context import Context, fingerprint
from buildkit.core.files import (
    file_digest,
    read_text,
    remove_tree,
    text_if_readable,
    write_if_changed,
)
from buildkit.core.leftovers import PRIVATE_MARK
from buildkit.network.git import hide_omissions
from buildkit.recipe.model import Patch

_HEADERS = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".ipp", ".tcc")
_CODE = (*_HEADERS, ".c", ".cc", ".cpp", ".cxx", ".cu", ".py", ".pyi", ".pyx", ".md", ".rst")
_SECOND_NS = 10**9


class Digests(NamedTuple):
    """Of a folder as it was last surveyed. An archive is known by its checksum instead."""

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
    output: Path | None = None,
    part: str = ".",
) -> Project:
    """Make `tree` a new, patched copy of the folder or archive, alone in its own folder."""
    context.step("Preparing the source")
    context = context.writing_to(output) if output else context
    started = time.time_ns()
    remove_tree(tree.parent)  # a backend may have left files beside the tree
    _digests_file(tree).touch()
    tree.parent.mkdir(0o700)
    if origin.is_dir():
        if not origin.is_relative_to(context.home / "downloads"):
            tree.parent.with_name(PRIVATE_MARK).touch()
        mirror(context, origin, tree, part)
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
        _make_readable(project.folder / "pyproject.toml")
    for patch in patches:
        reason = f", since the target lacks {patch.when_lacking}" if patch.when_lacking else ""
        context.note(f"Applying {patch.file.name}{reason}.")
        apply_patch(context, patch.file, project.cmake_folder)
    _backdate_newer(tree, started)
    return find_project(tree)


def record_digests(context: Context, origin: Path, tree: Path, part: str) -> None:
    """Note the digests of the folder that `tree` is a copy of, without copying it."""
    files = sorted(survey(context, origin, tree.parent.with_suffix(".files"), part).items())
    others = [each for each in files if not (each[0].endswith(_CODE) or each[0][:4] == ".git")]
    write_if_changed(_digests_file(tree), f"{fingerprint(files)} {fingerprint(others)}")


def recorded_digests(tree: Path) -> Digests:
    return Digests(*text_if_readable(_digests_file(tree)).split())


def _digests_file(tree: Path) -> Path:
    return tree.parent.with_suffix(".digests")


def _backdate_newer(tree: Path, moment: int) -> None:
    """Date the files that are newer than `moment` just after all the others, in the same order.

    Ninja would compile a patched file again for each Python, and loop on one from the future.
    """
    dates: dict[Path, int] = {}
    for parent, folders, names in os.walk(tree):
        folders[:] = set(folders) - {".git"}
        files = (each for name in names if not (each := Path(parent, name)).is_symlink())
        dates |= {file: file.stat().st_mtime_ns for file in files}
    newer = sorted({date for date in dates.values() if date > moment})
    base = max((date for date in dates.values() if date <= moment), default=moment // 2)
    step = min(_SECOND_NS, (moment - base) // (len(newer) + 1))
    backdated = {date: base + step * rank for rank, date in enumerate(newer, 1)}
    for file, date in dates.items():
        if date in backdated:
            os.utime(file, ns=(backdated[date],) * 2)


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
