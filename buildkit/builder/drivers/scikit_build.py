"""Build with scikit-build-core, which runs CMake itself."""

from pathlib import Path

from buildkit.builder.drivers import Compiled, Job, cmake
from buildkit.builder.plan import Plan
from buildkit.builder.runner import backend_of, with_settings
from buildkit.builder.source.project import Project


def accepts(plan: Plan, project: Project) -> bool:
    return project.drives_cmake


def build(job: Job, output: Path) -> Compiled:
    configured = cmake.configure(job)
    settings = {f"cmake.define.{key}": value for key, value in configured.defines.items()}
    # It treats this setting as a format string.
    settings["build-dir"] = str(job.workspace.build).replace("{", "{{").replace("}", "}}")
    job.runner.context.step(step := f"Compiling {job.plan.recipe.name}", "compiling")
    python = job.environment.venv.python
    with backend_of(job.project.folder, python, configured.runner, step) as backend:
        backend.build("wheel", output, with_settings(settings, job.plan.config_settings))
    return configured.finish(output)
