"""The ways to compile a project. Each module here is a `Driver`, and is found by being here."""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Protocol, runtime_checkable

from buildkit.builder.env.prepare import Environment
from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.runner import Runner, backend_of, with_settings
from buildkit.builder.settings import ConfigSettings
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

    def step(self, verb: str) -> str:
        """Announce a step such as "Compiling xgboost", and return that title for its errors."""
        self.runner.context.step(title := f"{verb} {self.plan.recipe.name}", verb.lower())
        return title

    def call_backend(
        self, runner: Runner, step: str, output: Path, settings: ConfigSettings
    ) -> None:
        """Have the project's backend build the wheel, with `settings` beneath the user's."""
        with backend_of(self.project.folder, self.environment.venv.python, runner, step) as backend:
            backend.build("wheel", output, with_settings(settings, self.plan.config_settings))


@dataclass(frozen=True)
class Compiled:
    """What the repair must know of a driver's wheel."""

    library_folders: Sequence[Path] = ()
    """Where it found shared libraries, beyond those of the environment."""
    copied: Mapping[str, Path] = field(default_factory=dict)
    """Other people's libraries that are already in the wheel, and where each came from."""


@runtime_checkable
class Driver(Protocol):
    """The functions that each module here has."""

    def accepts(self, plan: Plan, project: Project) -> bool:
        """Return whether it builds this project. No other driver may accept the same one."""

    def build(self, job: Job, output: Path) -> Compiled:
        """Leave one wheel, still unrepaired, in the empty folder `output`."""


def all_drivers() -> list[Driver]:
    """Return every module in this package."""
    return [import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]


def choose_driver(plan: Plan, project: Project) -> Driver:
    """Return the one driver that accepts the project, or else the general one, pep517."""
    general: Driver = import_module(f"{__name__}.pep517")
    accepting = [it for it in all_drivers() if it is not general and it.accepts(plan, project)]
    if len(accepting) > 1:  # a fault in buildkit, which no order of the files should hide
        raise RuntimeError(f"Several drivers accept {project.folder}: {accepting}")
    return accepting[0] if accepting else general


def tools_of(driver: Driver) -> Sequence[str]:
    """Return the conda-forge programs that the driver needs on PATH, which it lists in `TOOLS`."""
    return getattr(driver, "TOOLS", ())
