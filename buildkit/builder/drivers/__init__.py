"""The ways to compile a project. Each module here is a `Driver`, and is found by being here."""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Protocol, runtime_checkable

from buildkit.builder.environment import Environment
from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.runner import Runner
from buildkit.builder.source.project import Project
from buildkit.core.errors import InputError


@dataclass(frozen=True)
class Job:
    """One project, ready to compile."""

    plan: Plan
    workspace: Workspace
    project: Project
    environment: Environment
    runner: Runner
    """The environment's, with the compiler cache and any workers."""


@dataclass(frozen=True)
class Compiled:
    library_folders: Sequence[Path] = ()
    """Where it found shared libraries, beyond those of the environment."""
    copied: Mapping[str, Path] = field(default_factory=dict)
    """Other people's libraries that are already in the wheel, and where each came from."""


@runtime_checkable
class Driver(Protocol):
    def accepts(self, plan: Plan, project: Project) -> bool: ...

    def build(self, job: Job, output: Path) -> Compiled:
        """Leave one wheel, still unrepaired, in the empty folder `output`."""


def all_drivers() -> list[Driver]:
    return [import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]


def choose_driver(plan: Plan, project: Project) -> Driver:
    for driver in all_drivers():
        if driver.accepts(plan, project):
            return driver
    raise InputError(
        f"{plan.recipe.name} is built by {project.backend}, and without a recipe that names its "
        "CMake targets, only scikit-build-core projects can be built.",
        "For a CMake project, write a recipe.toml, and give the project with --source.",
    )
