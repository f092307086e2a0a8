"""The ways to compile a project. Each module here is a `Driver`, and is found by being here."""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Protocol, runtime_checkable

from buildkit.builder.env.prepare import Environment
from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.runner import Runner
from buildkit.builder.source.project import Project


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
    """The general one serves only if no other knows the project better."""
    drivers, general = all_drivers(), import_module(f"{__name__}.pep517")
    own = (each for each in drivers if each is not general and each.accepts(plan, project))
    return next(own, general)
