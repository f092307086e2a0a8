"""Copying a user's source folder, without what earlier builds left in it."""

import os
import shutil
from pathlib import Path

from buildkit.core.context import Context

LIBRARY_REPORT = "buildkit-report.json"
_LITTER = {"__pycache__", "CMakeCache.txt", "CMakeFiles", ".tox", ".nox", ".mypy_cache"}
_GENERATED_MARKS = ("pyvenv.cfg", "CMakeCache.txt", "conda-meta")
_SOURCE_MARKS = ("CMakeLists.txt", "__init__.py", "pyproject.toml")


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
