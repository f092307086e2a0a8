"""Compiling a project and packing its wheel, in one of two ways."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import build

from buildkit.builder.project import Project, dependencies_in
from buildkit.builder.runner import Runner
from buildkit.core.errors import BuildFailedError, BuildkitError, InputError
from buildkit.recipe.model import Recipe


@dataclass(frozen=True)
class Job:
    """One project, ready to compile."""

    recipe: Recipe
    project: Project
    runner: Runner
    python: Path
    defines: Mapping[str, str]
    build_folder: Path


def make_wheel(job: Job, output: Path) -> Path:
    """Build the wheel, still unrepaired, into the empty folder `output`."""
    if job.project.drives_cmake:
        _with_scikit_build_core(job, output)
    else:
        run_cmake(job, job.recipe.cmake.targets)
        _package(job, output)
    wheels = list(output.glob("*.whl"))
    if len(wheels) != 1:
        raise BuildFailedError(
            f"Packaging left {len(wheels)} wheels, not one.", f"The full log is {job.runner.log}"
        )
    return wheels[0]


def dynamic_requirements(runner: Runner, project: Project, python: Path) -> set[str]:
    """What the backend asks for beyond pyproject.toml, such as a plugin or a newer CMake."""
    with _Backend(runner, project, python, "Reading the build requirements") as backend:
        return backend.get_requires_for_build("wheel")


def dynamic_dependencies(runner: Runner, project: Project, python: Path, folder: Path) -> list[str]:
    """What the wheel will require, as the backend tells it."""
    with _Backend(runner, project, python, "Reading the dependencies") as backend:
        return dependencies_in(Path(backend.metadata_path(folder), "METADATA").read_bytes())


def _with_scikit_build_core(job: Job, output: Path) -> None:
    job.runner.context.step(step := f"Compiling {job.recipe.name}")
    settings = {f"cmake.define.{key}": value for key, value in job.defines.items()}
    with _Backend(job.runner, job.project, job.python, step) as backend:
        backend.build("wheel", output, settings | {"build-dir": _literal(job.build_folder)})


def run_cmake(job: Job, targets: Sequence[str]) -> None:
    runner, folder = job.runner, job.build_folder
    runner.context.step(step := f"Configuring {job.recipe.name}")
    defines = {"CMAKE_BUILD_TYPE": "Release", **job.defines}
    options = [f"-D{key}={value}" for key, value in defines.items()]
    runner.run(step, ["cmake", "-S", job.project.cmake_folder, "-B", folder, *options])
    runner.context.step(step := f"Compiling {job.recipe.name}")
    runner.run(step, ["cmake", "--build", folder, "--target", *(targets or ["all"])])


def _package(job: Job, output: Path) -> None:
    job.runner.context.step(step := f"Packaging {job.recipe.name}")
    package = job.recipe.package
    for built, place in package.files.items():
        if not (job.build_folder / built).is_file():
            raise BuildFailedError(
                f"The build did not produce {built}.", "Correct [package.files] in the recipe."
            )
        destination = job.project.folder / place
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(job.build_folder / built, destination)
    if not package.command:
        with _Backend(job.runner, job.project, job.python, step) as backend:
            backend.build("wheel", output)
        return
    places = {"python": job.python, "build": job.build_folder, "output": output}
    job.runner.run(step, [expand(part, places) for part in package.command], job.project.folder)


def expand(text: str, places: Mapping[str, Path]) -> str:
    """Fill in a recipe's `{name}` placeholders, and leave other braces alone."""
    for name, path in places.items():
        text = text.replace(f"{{{name}}}", str(path))
    return text


def _literal(path: Path) -> str:
    """scikit-build-core treats this setting as a format string."""
    return str(path).replace("{", "{{").replace("}", "}}")


class _Backend:
    """A project's PEP 517 backend, run through our runner and failing with our errors."""

    def __init__(self, runner: Runner, project: Project, python: Path, step: str) -> None:
        self._runner, self._project, self._python, self._step = runner, project, python, step

    def __enter__(self) -> build.ProjectBuilder:
        try:
            return build.ProjectBuilder(self._project.folder, str(self._python), self._run)
        except build.BuildException as error:
            raise InputError(str(error), "Correct the project's pyproject.toml.") from error

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, build.BuildBackendException):
            if isinstance(error.exception, BuildkitError | OSError):
                raise error.exception from None
            raise BuildFailedError(
                f"{self._step} failed: {error}", f"The full log is {self._runner.log}"
            ) from error

    def _run(
        self,
        cmd: Sequence[str],
        cwd: str | None = None,
        extra_environ: Mapping[str, str] | None = None,
    ) -> None:
        self._runner.with_env(extra_environ or {}).run(self._step, cmd, self._project.folder)
