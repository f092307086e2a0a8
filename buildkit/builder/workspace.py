"""The folder in which one build lives on, so that the same command resumes it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from buildkit.builder import tree
from buildkit.builder.copying import copy_source
from buildkit.builder.patches import apply_patch
from buildkit.builder.plan import Plan
from buildkit.builder.project import Project, check_project
from buildkit.builder.unpack import unpack
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import BuildFailedError
from buildkit.core.files import make_writable, read_text, remove_tree, write_if_changed


@dataclass(frozen=True)
class Workspace:
    folder: Path
    log: Path
    afresh: bool = False
    """Take nothing that an earlier build has compiled."""

    @property
    def tree(self) -> Path:
        # One level down, since some backends look for libraries beside their source folder.
        return self.folder / "source/tree"

    @property
    def build(self) -> Path:
        return self.folder / "build"

    @property
    def tools(self) -> Path:
        """Programs that were built for this machine, in a cross build."""
        return self.folder / "tools"

    def empty(self, name: str) -> Path:
        """A subfolder with nothing left in it from an earlier run."""
        path = self.folder / name
        remove_tree(path)
        path.mkdir()
        return path

    def prepare_build(self, *, everything: object, settings: object) -> None:
        """CMake never forgets a setting, so it starts afresh when one may have changed.

        A change in `everything` empties the folder. Objects and fetched content survive a change
        in `settings`, or in the project's own CMake files.
        """
        with self._changed("configuration", fingerprint(everything)) as changed:
            if changed or not self.build.is_dir():
                self.empty(self.build.name)
        digest = fingerprint(settings, tree.settings_digest(self.tree))
        with self._changed("settings", digest) as changed:
            if changed:
                (self.build / "CMakeCache.txt").unlink(missing_ok=True)

    @contextmanager
    def _changed(self, name: str, value: str) -> Iterator[bool]:
        stamp = self.folder / name
        yield not stamp.is_file() or stamp.read_text() != value
        write_if_changed(stamp, value)


@contextmanager
def open_workspace(context: Context, plan: Plan, *, afresh: str = "") -> Iterator[Workspace]:
    """Hold the plan's workspace against other processes. Every Python uses the same one.

    `afresh` names another one, which starts empty.
    """
    origin = plan.source.local or plan.source.selection.version
    target = plan.profile.model_dump_json(exclude_defaults=True)
    key = fingerprint(origin, target, plan.compiler, *plan.variant)
    name = "-".join(filter(None, (plan.recipe.name, key, afresh)))
    with context.lock(f"builds-{name}"):
        if afresh:
            remove_tree(context.home / "builds" / name)
        folder = context.folder("builds", name)
        folder.touch()  # for pruning by age
        if not (folder / "build").exists():
            _check_space(folder, plan)
        yield Workspace(folder, context.new_log(plan.recipe.name), bool(afresh))


def prepare_source(
    context: Context, plan: Plan, workspace: Workspace, origin: Path, output: Path | None
) -> Project:
    """Bring the workspace's copy of the source to its pristine, patched state."""
    recipe = plan.recipe
    context.step("Preparing the source")
    make_writable(workspace.folder)
    staging = workspace.empty("staging")
    if origin.is_dir():
        copy_source(context, origin, fresh := staging / "tree", output)
    else:
        fresh = unpack(origin, staging / "tree")
    for name in tree.remove_prebuilt(fresh, recipe.keep):
        context.warn(f"Leaving out the prebuilt library {name}, which may be stale.")
    project = plan.find_project(fresh, origin)
    check_project(project, recipe, plan.python)
    if project.backend:
        _make_readable(project.folder / "pyproject.toml")
    for patch in plan.patches:
        reason = f", since the target lacks {patch.when_lacking}" if patch.when_lacking else ""
        context.note(f"Applying {patch.file.name}{reason}.")
        apply_patch(context, patch.file, project.cmake_folder)
    fresh.rename(workspace.empty("fresh") / "tree")
    tree.synchronize(workspace.folder / "fresh", workspace.tree.parent)
    for leftover in (staging, workspace.folder / "fresh"):
        remove_tree(leftover)
    return plan.find_project(workspace.tree, origin)


def _make_readable(pyproject: Path) -> None:
    """Backends refuse a BOM, and any encoding but UTF-8."""
    text, raw = read_text(pyproject), pyproject.read_bytes()
    if text.encode() != raw.replace(b"\r\n", b"\n"):
        write_if_changed(pyproject, text)


def _check_space(folder: Path, plan: Plan) -> None:
    free, needed = shutil.disk_usage(folder).free >> 20, plan.recipe.needs.disk_mb
    if free < needed:
        raise BuildFailedError(
            f"The disk is too full: {plan.recipe.name} needs {needed} MB in {folder.parent}, "
            f"and {free} MB are free.",
            "Free some space ('buildkit cache prune'), or put BUILDKIT_HOME on another disk.",
        )
