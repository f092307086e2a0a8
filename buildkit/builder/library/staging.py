"""Collecting what CMake built into one folder, and making that folder stand alone."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from buildkit.audit.auditing import load_target
from buildkit.audit.dependencies import GPU_DRIVER
from buildkit.builder.backends import Job
from buildkit.builder.library.nvidia import is_from_nvidia
from buildkit.builder.plan import Plan
from buildkit.core.errors import BuildFailedError
from buildkit.sandbox.libraries import facts_of, is_library

LIBRARY_FOLDER = "lib"


def stage(job: Job, folder: Path) -> None:
    """The files that the recipe names, or else what the project installs."""
    library = job.recipe.library
    if not (library and library.files):
        install = ["cmake", "--install", str(job.build_folder), f"--prefix={folder}"]
        job.runner.run(f"Installing {job.recipe.name}", install)
        return
    for patterns, root, place in (
        (library.files, job.build_folder, LIBRARY_FOLDER),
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


def take_out_links(folder: Path) -> dict[str, str]:
    """A wheel holds no links. Each library takes its soname; the other names are returned."""
    links = {path: path.resolve() for path in sorted(folder.rglob("*")) if path.is_symlink()}
    for path in links:
        path.unlink()
    renamed = {}
    for link, real in links.items():
        if real.is_file() and real.is_relative_to(folder) and facts_of(real).soname == link.name:
            renamed[real] = real.rename(link)
    names = {link: renamed.get(real, real) for link, real in links.items()} | renamed
    return {
        str(name.relative_to(folder)): str(real.relative_to(folder))
        for name, real in names.items()
        if name != real and real.is_relative_to(folder)
    }


def libraries_in(folder: Path) -> list[Path]:
    return sorted(filter(is_library, folder.rglob("*")))


def add_dependencies(plan: Plan, folder: Path, search: Sequence[Path]) -> dict[str, Path]:
    """Copy in what the target lacks, under the names by which other tools will look for it."""
    target, pending = load_target(plan.profile), libraries_in(folder)
    present = {*(each.name for each in pending), *plan.provided}
    origins: dict[str, Path] = {}
    while pending:
        library = pending.pop()
        for name in facts_of(library).needed:
            from_nvidia = is_from_nvidia(plan, name) or GPU_DRIVER.fullmatch(name)
            if name in present or target.has_library(name) or from_nvidia:
                continue
            if origin := next((each / name for each in search if (each / name).is_file()), None):
                pending.append(Path(shutil.copy(origin, library.with_name(name))))
                present.add(name)
                origins[str(pending[-1].relative_to(folder))] = origin
    return origins
