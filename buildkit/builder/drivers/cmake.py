"""Run CMake for the targets that a recipe names. Other drivers configure CMake here too."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from buildkit.builder.cache.tuning import write_tuning
from buildkit.builder.drivers import Compiled, Job
from buildkit.builder.hooks import Build, call_hook
from buildkit.builder.plan import Plan
from buildkit.builder.runner import Runner
from buildkit.builder.source.project import Project
from buildkit.builder.verify import check_openmp
from buildkit.core.errors import BuildFailedError, UnavailableError
from buildkit.core.files import read_text, write_script

# Rpaths inside the build folder are relative, so Conan's libraries are reached through it.
_CONAN_LINK = "buildkit-conan"


def accepts(plan: Plan, project: Project) -> bool:
    return bool(project.backend and plan.recipe.cmake.targets) and not project.drives_cmake


def build(job: Job, output: Path) -> Compiled:
    configured = configure(job)
    configured.compile(job.plan.recipe.cmake.targets)
    _package(job, configured.runner, output)
    return configured.finish(output)


@dataclass(frozen=True)
class Configured:
    """A CMake build whose folder is ready, and whose variables are settled."""

    job: Job
    defines: Mapping[str, str]
    runner: Runner
    library_folders: Sequence[Path]
    """Those of the prefixes that the recipe or the user has named."""

    def compile(self, targets: Sequence[str]) -> None:
        """Run CMake's configure and build steps."""
        job, run, folder = self.job, self.runner.run, self.job.workspace.build
        defines = {"CMAKE_BUILD_TYPE": "Release", **self.defines}
        options = [f"-D{key}={value}" for key, value in defines.items()]
        source = job.project.cmake_folder
        run(job.step("Configuring"), ["cmake", "-S", source, "-B", folder, *options])
        run(job.step("Compiling"), ["cmake", "--build", folder, "--target", *(targets or ["all"])])

    def finish(self, output: Path) -> Compiled:
        """Check that the wheel in `output` has OpenMP, and return what the repair must know."""
        option = self.job.plan.recipe.cmake.openmp_option
        for wheel in output.glob("*.whl"):
            check_openmp(wheel, self.job.workspace.build, option, self.defines)
        return Compiled(self.library_folders)


def configure(job: Job) -> Configured:
    """Ready the build folder, and settle every variable that CMake gets."""
    chosen = _chosen_defines(job)
    defines = _all_defines(job, chosen)
    return Configured(job, defines, _with_programs(job), named_library_folders(chosen))


def named_prefixes(defines: Mapping[str, str]) -> list[Path]:
    """Return the folders that CMAKE_PREFIX_PATH lists."""
    return [Path(each) for each in defines.get("CMAKE_PREFIX_PATH", "").split(";") if each]


def named_library_folders(defines: Mapping[str, str]) -> list[Path]:
    """Return the folders in which those prefixes may have libraries."""
    return [prefix / name for prefix in named_prefixes(defines) for name in ("lib", "lib64")]


def as_hooks_see(job: Job) -> Build:
    """Return the build as a recipe's hooks are given it."""
    return Build(job.plan, job.environment.toolchain, job.project.cmake_folder, job.workspace.build)


def _chosen_defines(job: Job) -> dict[str, str]:
    """Return the recipe's variables with their placeholders filled in, and then the user's."""
    plan, libraries, cuda = job.plan, job.environment.libraries, job.environment.toolchain.cuda
    places = {
        "recipe": plan.source.recipe_folder or job.project.folder,
        "tools": job.workspace.tools,
    }
    places |= {"libraries": libraries} if libraries else {}
    places |= {"cuda": cuda.target} if cuda else {}
    chosen = {key: _expand(value, places) for key, value in plan.defines.items()}
    return {**chosen, **(call_hook(plan, "defines", as_hooks_see(job)) or {}), **plan.user_defines}


def _all_defines(job: Job, chosen: Mapping[str, str]) -> dict[str, str]:
    """Return the chosen variables, with those for the toolchain, Python, Conan and tuning."""
    context, environment, prefixes = job.runner.context, job.environment, named_prefixes(chosen)
    defines = {
        "CMAKE_TOOLCHAIN_FILE": str(environment.files.cmake_toolchain),
        # CMake leaves room for the build's rpath, so its length would shape the installed file.
        "CMAKE_BUILD_RPATH_USE_ORIGIN": "ON",
        "FETCHCONTENT_UPDATES_DISCONNECTED": "ON" if context.offline else "OFF",
        **environment.venv.cmake_defines(),
    }
    if conan := environment.dependencies.cmake_prefix:
        (link := job.workspace.build / _CONAN_LINK).unlink(missing_ok=True)
        link.symlink_to(job.workspace.folder / "conan")
        prefixes.append(link / conan)
        # Conan writes config files, which CMake's own Find modules would otherwise hide.
        defines["CMAKE_FIND_PACKAGE_PREFER_CONFIG"] = "ON"
    prefixes += filter(None, (environment.libraries, environment.venv.site_packages))
    defines |= {**chosen, "CMAKE_PREFIX_PATH": ";".join(map(str, prefixes))}
    if job.plan.tuning:
        defines["CMAKE_PROJECT_INCLUDE"] = str(write_tuning(context, job.plan, job.workspace))
    return defines


def _with_programs(job: Job) -> Runner:
    """Put the programs that the project expects in its build folder there."""
    runner, programs = job.runner, job.plan.recipe.cmake.programs
    recipe = job.plan.source.recipe_folder
    for place, name in programs.items():
        (destination := job.workspace.build / place).parent.mkdir(parents=True, exist_ok=True)
        destination.unlink(missing_ok=True)
        if recipe and (recipe / name).is_file():
            write_script(destination, read_text(recipe / name))
        elif program := shutil.which(name, path=runner.env["PATH"]):
            destination.symlink_to(program)
        else:
            raise UnavailableError(
                f"The recipe needs the program {name}, and nothing supplies it.",
                "Add its package to 'tools' under [needs], or to 'tool_requires' under [conan].",
            )
    return runner.with_path(job.workspace.build / "bin") if programs else runner


def _package(job: Job, runner: Runner, output: Path) -> None:
    """Hand what CMake has built to the project's backend, or to the recipe's command."""
    step, package, folder = job.step("Packaging"), job.plan.recipe.package, job.project.folder
    python = job.environment.venv.python
    for built, place in package.files.items():
        if not (job.workspace.build / built).is_file():
            raise BuildFailedError(
                f"The build did not produce {built}.", "Correct [package.files] in the recipe."
            )
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(job.workspace.build / built, folder / place)
    if package.command:
        places = {"python": python, "build": job.workspace.build, "output": output}
        runner.run(step, [_expand(part, places) for part in package.command], folder)
    else:
        job.call_backend(runner, step, output, {})


def _expand(text: str, places: Mapping[str, Path]) -> str:
    """Fill in a recipe's `{name}` placeholders, and leave other braces alone."""
    for name, path in places.items():
        text = text.replace(f"{{{name}}}", str(path))
    return text
