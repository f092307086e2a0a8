"""Build with any backend, such as setuptools. The environment tells it about the target."""

from pathlib import Path

from buildkit.builder.drivers import Compiled, Job
from buildkit.builder.env.prepare import is_cmake_build
from buildkit.builder.plan import Plan
from buildkit.builder.runner import Runner, backend_of, with_settings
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
    """Have the project's backend build the wheel, with `settings` beneath the user's."""
    jobs = dict.fromkeys(("MAX_JOBS", "NPY_NUM_BUILD_JOBS"), str(job.plan.jobs))
    cmake = {"CMAKE_TOOLCHAIN_FILE": str(_cmake_toolchain(job))}
    runner = runner.with_env({**jobs, **runner.env, **cmake})
    runner.context.step(step := f"Compiling {job.plan.recipe.name}", "compiling")
    with backend_of(job.project.folder, job.environment.venv.python, runner, step) as backend:
        backend.build("wheel", output, with_settings(settings, job.plan.config_settings))
    return Compiled([prefix / "lib" for prefix in _named_prefixes(job.plan)])


def prefixes(job: Job) -> list[Path]:
    """Return the prefixes in which CMake and Meson are to look for packages."""
    own = (job.environment.libraries, job.environment.venv.site_packages)
    return [*_named_prefixes(job.plan), *filter(None, own)]


def _cmake_toolchain(job: Job) -> Path:
    """Write a toolchain file that also has our variables, for a backend that runs CMake."""
    plan, environment = job.plan, job.environment
    defines = environment.venv.cmake_defines()
    defines |= {key.upper(): defines[key] for key in defines if key.startswith("Python_")}  # older
    defines |= {**plan.defines, **plan.user_defines}
    defines.pop("CMAKE_PREFIX_PATH", None)
    values = {"defines": defines, "prefixes": prefixes(job), "files": environment.files}
    return write_template(environment.files.cmake_toolchain.with_name("backend.cmake"), values)


def _named_prefixes(plan: Plan) -> list[Path]:
    named = plan.user_defines.get("CMAKE_PREFIX_PATH", "")
    return [Path(each) for each in named.split(";") if each]
