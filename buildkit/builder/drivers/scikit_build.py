"""Build with scikit-build-core, which runs CMake itself."""

from pathlib import Path

from buildkit.builder.drivers import Compiled, Job, cmake
from buildkit.builder.plan import Plan
from buildkit.builder.source.project import Project


def accepts(plan: Plan, project: Project) -> bool:
    return project.drives_cmake


def build(job: Job, output: Path) -> Compiled:
    configured = cmake.configure(job)
    settings = {f"cmake.define.{key}": value for key, value in configured.defines.items()}
    # It treats this setting as a format string.
    settings["build-dir"] = str(job.workspace.build).replace("{", "{{").replace("}", "}}")
    job.call_backend(configured.runner, job.step("Compiling"), output, settings)
    return configured.finish(output)
