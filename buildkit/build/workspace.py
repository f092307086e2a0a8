"""The folder in which one build lives on, so that the same command resumes it."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from buildkit.build import tree
from buildkit.build.download import fetch_sdist
from buildkit.build.plan import Plan
from buildkit.build.project import Project, find_project
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import BuildFailedError, InputError
from buildkit.core.files import read_text, write_if_changed


@dataclass(frozen=True)
class Workspace:
    folder: Path
    log: Path

    def empty(self, name: str) -> Path:
        """A subfolder with nothing left in it from an earlier run."""
        path = self.folder / name
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir()
        return path

    def build_folder(self, *configuration: object) -> Path:
        """CMake never forgets a setting, so it starts afresh when `configuration` changes."""
        stamp, key = self.folder / "configuration", fingerprint(*configuration)
        if not stamp.is_file() or stamp.read_text() != key:
            self.empty("build")
            write_if_changed(stamp, key)
        return self.folder / "build"


@contextmanager
def open_workspace(context: Context, plan: Plan) -> Iterator[Workspace]:
    """Hold the plan's workspace against other processes."""
    origin = plan.source.local or plan.source.selection.version
    key = fingerprint(origin, plan.profile.model_dump_json(exclude={"gpu"}), plan.python, plan.compiler)
    name = f"{plan.recipe.name}-{key}"
    with context.lock(f"builds-{name}"):
        folder = context.folder("builds", name)
        folder.touch()  # for pruning by age
        if not (folder / "build").exists():
            _check_space(folder, plan)
        started = time.strftime("%Y%m%d-%H%M%S")
        log = context.folder("logs") / f"{plan.recipe.name}-{started}-{os.getpid()}.log"
        yield Workspace(folder, log)


def prepare_source(context: Context, plan: Plan, workspace: Workspace, output: Path) -> Project:
    """Bring the workspace's copy of the source to its pristine, patched state."""
    recipe, selection = plan.recipe, plan.source.selection
    origin = plan.source.local or fetch_sdist(
        context, recipe.name, str(selection.version), selection.sha256
    )
    context.step("Preparing the source")
    staging = workspace.empty("staging")
    fresh = tree.stage(origin, staging / "tree", skip={output, context.home})
    for name in tree.remove_prebuilt(fresh, recipe.keep):
        context.warn(f"Leaving out the prebuilt library {name}, which may be stale.")
    for layout in recipe.layouts:
        # Backends refuse a BOM that buildkit itself accepts.
        if (pyproject := fresh / layout.project / "pyproject.toml").is_file():
            write_if_changed(pyproject, read_text(pyproject))
    project = find_project(fresh, recipe.layouts, origin)
    _check_project(plan, project)
    for patch in plan.patches:
        reason = f", since the target lacks {patch.when_lacking}" if patch.when_lacking else ""
        context.note(f"Applying {patch.file.name}{reason}.")
        tree.apply_patch(context, patch.file, project.cmake_folder)
    # One level down, since some backends look for libraries beside their source folder.
    sources = workspace.folder / "source"
    fresh.rename(workspace.empty("fresh") / "tree")
    tree.synchronize(workspace.folder / "fresh", sources)
    for leftover in (staging, workspace.folder / "fresh"):
        shutil.rmtree(leftover)
    return find_project(sources / "tree", recipe.layouts, origin)


def _check_project(plan: Plan, project: Project) -> None:
    name = plan.recipe.name
    if not project.drives_cmake and not plan.recipe.cmake.targets:
        raise InputError(
            f"{name} is built by {project.backend}, and without a recipe that names its CMake "
            "targets, only scikit-build-core projects can be built.",
            "Write a recipe.toml for it, and give that with --source.",
        )
    if not project.supports(plan.python):
        raise InputError(
            f"{name} needs Python {project.requires_python}, not {plan.python}.",
            "Choose such a version with --python.",
        )


def _check_space(folder: Path, plan: Plan) -> None:
    free, needed = shutil.disk_usage(folder).free >> 20, plan.recipe.needs.disk_mb
    if free < needed:
        raise BuildFailedError(
            f"The disk is too full: {plan.recipe.name} needs {needed} MB in {folder.parent}, "
            f"and {free} MB are free.",
            "Free some space ('buildkit cache prune'), or put BUILDKIT_HOME on another disk.",
        )
