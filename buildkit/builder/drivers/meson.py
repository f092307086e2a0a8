"""Build with meson-python, which runs Meson with the profile's machine file."""

from pathlib import Path

from buildkit.builder.drivers import Compiled, Job, pep517
from buildkit.builder.plan import Plan
from buildkit.builder.settings import ConfigSettings
from buildkit.builder.source.project import Project
from buildkit.toolchain.render import meson_option, write_template

TOOLS = ("pkg-config",)  # not every machine has it


def accepts(plan: Plan, project: Project) -> bool:
    return project.backend == "mesonpy" and pep517.accepts(plan, project)


def build(job: Job, output: Path) -> Compiled:
    environment = job.environment
    machine, option = environment.files.meson_machine, meson_option(environment.toolchain)
    # A cross build takes a program such as numpy-config only if a machine file names it.
    tools = {each.name: each for each in sorted(environment.venv.python.parent.glob("*-config"))}
    values = {
        "binaries": {"python": environment.venv.python, **tools},
        "prefixes": pep517.prefixes(job),
    }
    own = write_template(machine.with_name("meson-project.ini"), values)
    settings: ConfigSettings = {
        "setup-args": [f"{option}={machine}", f"{option}={own}"],
        "compile-args": [f"-j{job.plan.jobs}"],
        # Meson keeps its first options and findings, so it starts afresh; ccache has the objects.
        "build-dir": str(job.workspace.empty(job.workspace.build.name)),
    }
    return pep517.run_backend(job, job.runner, output, settings)
