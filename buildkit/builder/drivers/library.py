"""The driver for a CMake project that has no Python package.

It packs the library into a wheel with a ctypes loader, so that the later steps can repair, audit
and test it as they do any other.
"""

import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from buildkit.audit.run import load_target
from buildkit.binary.elf import read_elf_tables
from buildkit.binary.loader import closure, find_library
from buildkit.builder.drivers import Compiled, Job, cmake
from buildkit.builder.hooks import call_hook
from buildkit.builder.plan import Plan
from buildkit.builder.runner import Runner
from buildkit.builder.source.project import Project
from buildkit.core.context import Context
from buildkit.core.errors import BuildFailedError, InputError
from buildkit.cuda.releases import GPU_DRIVER, cuda_library
from buildkit.java.jni_jar import Bindings, JavaClasses, fetch_classes
from buildkit.java.jvm import get_target_jdk
from buildkit.repair.wheel import pack_new
from buildkit.sandbox.system import is_library
from buildkit.toolchain.render import write_template

LOADER = "__init__.py"
LINKS = ".links.json"
"""Lists the symbolic links, which a wheel cannot hold, for the output to make again."""


def accepts(plan: Plan, project: Project) -> bool:
    return not project.backend


def build(job: Job, output: Path) -> Compiled:
    """Compile the library, and write the wheel that carries it into `output`."""
    context, plan, module = job.runner.context, job.plan, module_name(job.plan)
    if plan.settings.jar:  # first, so that a failed download costs no compile time
        aside = replace(context, ledger=context.ledger.aside())
        fetch_java_side(aside, plan, job.project.cmake_folder)
    if estimate := call_hook(plan, "estimate", plan):
        context.note(estimate)
    configured = cmake.configure(job)
    configured.compile(plan.recipe.cmake.targets)
    job.step("Packaging")
    (package := job.workspace.empty("library") / module).mkdir()
    _stage(job, configured.runner, package)
    if plan.as_library:
        call_hook(plan, "arrange", cmake.as_hooks_see(job), package)
    search = (*plan.library_dirs, *configured.library_folders, *job.environment.library_folders)
    origins = _make_loadable(plan, package, search)
    version, platform = plan.source.selection.version or "0", f"linux_{plan.profile.arch}"
    pack_new(package.parent, module, version, platform, nvidia_requirements(plan), output)
    copied = {f"{module}/{place}": origin for place, origin in origins.items()}
    return replace(configured.finish(output), copied=copied)


def module_name(plan: Plan) -> str:
    """Return the name of the library's package and of its output folder, such as libfoo."""
    library = plan.recipe.library
    name = re.sub(r"\W+", "_", (library and library.name) or plan.recipe.name).lower()
    return name if name.startswith("lib") else f"lib{name}"


def nvidia_requirements(plan: Plan) -> list[str]:
    """Return NVIDIA's wheels with the recipe's CUDA libraries. The plan is enough to tell them."""
    if not plan.cuda:
        return []
    major = int(plan.cuda.release.version.partition(".")[0])
    names = (each.removeprefix("lib").removesuffix("-dev") for each in plan.cuda.libraries)
    libraries = filter(None, (cuda_library(f"lib{name}.so") for name in names))
    return sorted({each.project(major) for each in libraries})


def bindings_of(plan: Plan, source: Path | None) -> Bindings:
    """Return the Java classes that the recipe names for `--jar`. Its hook may refuse the plan.

    `source` is None for a release that is not fetched yet.
    """
    bindings: Bindings | None = call_hook(plan, "bindings", plan, source)
    if not bindings:
        raise InputError(
            f"{plan.recipe.name} names no Java classes to make a jar for.",
            "Leave out --jar, or give its recipe the hook 'bindings'.",
        )
    return bindings


def fetch_java_side(context: Context, plan: Plan, source: Path) -> JavaClasses:
    """Fetch all that `--jar` needs: the classes, a JDK, and the target's JVM for the test."""
    bindings = bindings_of(plan, source)
    if plan.test:
        get_target_jdk(context, plan.profile, None)
    return fetch_classes(context, bindings, plan.profile.arch)


def _is_from_nvidia(plan: Plan, soname: str) -> bool:
    library = cuda_library(soname)
    return bool(library and any(map(library.is_installed_by, nvidia_requirements(plan))))


def _stage(job: Job, runner: Runner, folder: Path) -> None:
    """Copy into `folder` the files that the recipe names, or else what the project installs."""
    library = job.plan.recipe.library
    if not (library and library.files):
        install = ["cmake", "--install", str(job.workspace.build), f"--prefix={folder}"]
        runner.run(f"Installing {job.plan.recipe.name}", install)
        return
    for patterns, root, place in (
        (library.files, job.workspace.build, "lib"),
        (library.headers, job.project.cmake_folder, "include"),
    ):
        for pattern in patterns:
            if not (found := sorted(root.glob(pattern))):
                raise BuildFailedError(
                    f"The build left no {pattern} in {root}.", "Correct [library] in the recipe."
                )
            for path in found:
                (folder / place).mkdir(exist_ok=True)
                if path.is_dir():
                    shutil.copytree(path, folder / place / path.name)
                else:
                    shutil.copy(path, folder / place / path.name)


def _make_loadable(plan: Plan, package: Path, search: Sequence[Path]) -> dict[str, Path]:
    """Give the package a ctypes loader, and return where each library copied in came from."""
    links = _take_out_links(package)
    if not (own := _libraries_in(package)):
        raise BuildFailedError(
            f"The build of {plan.recipe.name} installed no shared library.",
            "Give it an install() rule, and try -D BUILD_SHARED_LIBS=ON.",
        )
    origins: dict[str, Path] = {}
    if plan.as_library:  # for a wheel, the repair bundles them under names of their own
        origins = _add_dependencies(plan, package, search)
        (package / LINKS).write_text(json.dumps(links))
    needed = sorted(
        {name for each in _libraries_in(package) for name in read_elf_tables(each).needed}
    )
    from_nvidia = [name for name in needed if _is_from_nvidia(plan, name)]
    outermost = [str(each.relative_to(package)) for each in own if each.name not in needed]
    loader = {"libraries": outermost, "from_nvidia": from_nvidia}
    write_template(package / LOADER, loader, template="loader.py")
    return origins


def _take_out_links(folder: Path) -> dict[str, str]:
    """Remove the symbolic links, and return the target of each. Libraries take their sonames."""
    links = {path: path.resolve() for path in sorted(folder.rglob("*")) if path.is_symlink()}
    for path in links:
        path.unlink()
    renamed = {}
    for link, real in links.items():
        if (
            real.is_file()
            and real.is_relative_to(folder)
            and read_elf_tables(real).soname == link.name
        ):
            renamed[real] = real.rename(link)
    names = {link: renamed.get(real, real) for link, real in links.items()} | renamed
    return {
        str(name.relative_to(folder)): str(real.relative_to(folder))
        for name, real in names.items()
        if name != real and real.is_relative_to(folder)
    }


def _libraries_in(folder: Path) -> list[Path]:
    return sorted(filter(is_library, folder.rglob("*")))


def _add_dependencies(plan: Plan, folder: Path, search: Sequence[Path]) -> dict[str, Path]:
    """Copy in the libraries that the target lacks, and return where each came from.

    They keep their sonames, by which other tools will look for them.
    """
    target, own = load_target(plan.profile), _libraries_in(folder)
    present = {*(each.name for each in own), *plan.provided}
    origins: dict[str, Path] = {}

    def is_supplied(name: str) -> bool:
        from_nvidia = _is_from_nvidia(plan, name) or GPU_DRIVER.fullmatch(name)
        return bool(name in present or target.has_library(name) or from_nvidia)

    def copy_beside(name: str, requester: Path) -> Path | None:
        if not (origin := find_library(name, search)):
            return None
        copy = Path(shutil.copy(origin, requester.with_name(name)))
        present.add(name)
        origins[str(copy.relative_to(folder))] = origin
        return copy

    closure(reversed(own), copy_beside, is_supplied)
    return origins
