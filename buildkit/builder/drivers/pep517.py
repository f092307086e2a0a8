"""Build with any backend, such as setuptools. The environment tells it about the target."""

from pathlib import Path

from buildkit.builder.drivers import Compiled, Job
from buildkit.builder.drivers.cmake import named_library_folders, named_prefixes
from buildkit.builder.env.prepare import is_cmake_build
from buildkit.builder.plan import Plan
from buildkit.builder.runner import Runner
from buildkit.builder.settings import ConfigSettings
from buildkit.builder.source.project import Project
from buildkit.toolchain.render import write_template

# What CPython's own builds give to extension modules. Some rely on signed integers wrapping.
_AS_CPYTHON = "-O3 -DNDEBUG -fno-strict-overflow"


def accepts(plan: Plan, project: Project) -> bool:
    return not is_cmake_build(plan, project)


def build(job: Job, output: Path) -> Compiled:
    env = job.runner.env
    flags = {key: f"{_AS_CPYTHON} {env.get(key, '')}".strip() for key in ("CFLAGS", "CXXFLAGS")}
    return run_backend(job, job.runner.with_env(flags), output, {})


def run_backend(job: Job, runner: Runner, output: Path, settings: ConfigSettings) -> Compiled:
    """Call a backend that may run CMake or make by itself, and tell those about the target."""
    jobs = dict.fromkeys(("MAX_JOBS", "NPY_NUM_BUILD_JOBS"), str(job.plan.jobs))
    cmake = {"CMAKE_TOOLCHAIN_FILE": str(_cmake_toolchain(job))}
    runner = runner.with_env({**jobs, **runner.env, **cmake})
    job.call_backend(runner, job.step("Compiling"), output, settings)
    return Compiled(named_library_folders(job.plan.user_defines))


def prefixes(job: Job) -> list[Path]:
    """Return the prefixes in which CMake and Meson are to look for packages."""
    own = (job.environment.libraries, job.environment.venv.site_packages)
    return [*named_prefixes(job.plan.user_defines), *filter(None, own)]


def _cmake_toolchain(job: Job) -> Path:
    """Write a toolchain file that also has our variables, for a backend that runs CMake."""
    plan, environment = job.plan, job.environment
    defines = environment.venv.cmake_defines()
    defines |= {key.upper(): defines[key] for key in defines if key.startswith("Python_")}  # older
    defines |= {**plan.defines, **plan.user_defines}
    defines.pop("CMAKE_PREFIX_PATH", None)
    values = {"defines": defines, "prefixes": prefixes(job), "files": environment.files}
    return write_template(environment.files.cmake_toolchain.with_name("backend.cmake"), values)
