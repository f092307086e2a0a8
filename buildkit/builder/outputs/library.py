"""A native library in a folder of its own, and the step that follows it, such as Maven."""

import fnmatch
import json
import os
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from buildkit.audit import Report, audit_paths
from buildkit.binary import read_artifact
from buildkit.builder.drivers.library import LINKS, LOADER, module_name
from buildkit.builder.hooks import Build, NextStep, call_hook
from buildkit.builder.outputs import (
    BuiltWheel,
    check_replaceable,
    folder_for,
    read_report,
    write_report,
)
from buildkit.builder.outputs.jar import BuiltJar, make_jar
from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.runner import Runner
from buildkit.builder.source.tree import LIBRARY_REPORT as REPORT
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import BuildFailedError, InputError, UnavailableError
from buildkit.core.files import file_digest, output_folder, remove_leftovers, replacing
from buildkit.repair.wheel import unpack
from buildkit.toolchain.toolchain import get_toolchain

_FROM_METADATA = ("licenses", "sboms")


@dataclass(frozen=True)
class BuiltLibrary:
    path: Path
    """The folder that holds it."""
    files: tuple[str, ...]
    build: BuiltWheel
    """Its plan, audit, test and times. The wheel that carried it through them is not delivered."""
    next_step: NextStep | None = None
    tree: Path | None = None
    """Where to run the next step: the user's own tree, or else the copy in the cache."""
    products: Report | None = None
    """The audit of what the next step made, if it was run."""
    jar: BuiltJar | None = None
    digests: Mapping[str, str] = field(default_factory=dict)
    """The SHA-256 of each file as written, and of the jars beside the folder, to tell an edit."""

    @property
    def next_command(self) -> str | None:
        if not (step := self.next_step):
            return None
        command = ("env", *map("=".join, step.variables.items()), *step.command)
        commands = filter(None, (("cd", str(self.tree)), step.preparation, command))
        return " && ".join(map(shlex.join, commands))

    def to_json(self) -> dict[str, Any]:
        fields = self.build.to_json()
        del fields["sha256"]
        return fields | {
            "path": str(self.path),
            "report": str(self.path / REPORT),
            "audit": fields["audit"] | {"path": str(self.path)},
            "files": list(self.files),
            "digests": dict(self.digests),
            "next_command": self.next_command,
            "products": self.products.to_json()["artifacts"] if self.products else [],
            "jar": self.jar.to_json() if self.jar else None,
        }


@dataclass(frozen=True)
class LibraryOutput:
    run_next: bool = False

    def check(self, plan: Plan, folder: Path) -> None:
        if self.run_next:
            _check_next_step(plan)
        _earlier_files(_home(plan, folder))

    def publish(
        self, context: Context, built: BuiltWheel, workspace: Workspace, folder: Path
    ) -> BuiltLibrary:
        plan = built.plan
        with context.lock(f"output-{fingerprint(folder)}"):
            home = _home(plan, folder)
            if output_folder(home.parent) != folder:
                context.warn(f"{folder / home.name} is for another target, so this is {home}.")
            jars = _earlier_jars(home)
            files = _unpack_into(home, built, workspace.empty("unpacked"), jars)
            library = _with_report(BuiltLibrary(home, files, built, digests=jars))
        if not plan.recipe.hooks:
            return library
        build = _as_hooks_see(context, plan, workspace)
        library = _with_report(_with_next_step(build, workspace, library))
        if plan.settings.jar:
            jar = make_jar(context, build, workspace, home, jars.values())
            digests = {**library.digests, f"../{jar.path.name}": file_digest(jar.path)}
            library = _with_report(replace(library, jar=jar, digests=digests))
        if self.run_next and library.next_step:
            products = run_next_step(
                context, plan, workspace.tree, library.next_step, built.log, home
            )
            files = (*library.files, *(each.path.name for each in products.artifacts))
            library = _with_report(replace(library, files=files, products=products))
        return library


def _home(plan: Plan, folder: Path) -> Path:
    name = "-".join([module_name(plan), *(["cuda"] if plan.cuda else []), *plan.features])
    return folder_for(plan, folder, Path(name, REPORT)) / name


def _check_next_step(plan: Plan) -> None:
    if not (plan.recipe.hooks and plan.recipe.library):
        raise InputError(f"{plan.recipe.name} has no next step to run.", "Leave the option out.")
    for program in plan.recipe.library.next_programs:
        if not shutil.which(program):
            raise UnavailableError(
                f"The step after the build needs {program}, which is not on PATH.",
                "Install it, or leave the option out and run the printed command elsewhere.",
            )
    if (local := plan.source.local) is None:
        call_hook(plan, "check_next_step", plan, None)
    elif local.is_dir():
        call_hook(plan, "check_next_step", plan, plan.find_project(local, local).cmake_folder)


def _with_report(library: BuiltLibrary) -> BuiltLibrary:
    new = (name for name in library.files if name not in library.digests)
    digests = {name: file_digest(library.path / name) for name in new}
    library = replace(library, digests={**library.digests, **digests})
    with replacing(library.path / REPORT) as report:
        write_report(report, library.to_json())
    return library


def _earlier_files(folder: Path) -> list[Path]:
    """Return what the last build wrote there, or fail if the user has changed one of those."""
    remove_leftovers(folder)
    report = read_report(folder / REPORT)
    if not report and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(
            f"{folder} exists, and buildkit did not write it.", "Name another folder with -o."
        )
    names, digests = report.get("files", ()), report.get("digests", {})
    for name in digests.keys() & names:
        if not (folder / name).is_symlink():
            check_replaceable(folder / name, [digests[name]])
    listed = (folder / name for name in names)
    return [each for each in listed if each.parent.resolve().is_relative_to(folder)]


def _earlier_jars(folder: Path) -> dict[str, str]:
    """Return the digests of the jars that earlier builds have put beside the folder."""
    report = read_report(folder / REPORT)
    jars = {name: it for name, it in report.get("digests", {}).items() if name.startswith("../")}
    if jar := report.get("jar"):
        jars[f"../{Path(jar['path']).name}"] = jar["sha256"]
    return jars


def _unpack_into(
    folder: Path, built: BuiltWheel, tree: Path, jars: Mapping[str, str]
) -> tuple[str, ...]:
    unpack(built.path, tree)
    package, earlier = tree / module_name(built.plan), _earlier_files(folder)
    for name, real in json.loads((package / LINKS).read_bytes()).items():
        (link := package / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(package / real, link.parent))
    for name in (LINKS, LOADER):
        (package / name).unlink()
    for part in (each for name in _FROM_METADATA for each in tree.glob(f"*.dist-info/{name}")):
        shutil.copytree(part, package / part.name, dirs_exist_ok=True)
    files = _files_in(package)
    taken = {folder / file.relative_to(package) for file in files}.intersection(_files_in(folder))
    if foreign := sorted(taken.difference(earlier)):
        raise InputError(
            f"{foreign[0]} would be replaced, and buildkit did not write it.", "Move it away."
        )
    names = tuple(str(file.relative_to(package)) for file in files)
    # Until all are in place, the report says only which files a later run may remove.
    ours = sorted({*names, *(str(file.relative_to(folder)) for file in earlier)})
    with replacing(output_folder(folder) / REPORT) as report:
        write_report(report, {"plan": built.plan.to_json(), "files": ours, "digests": jars})
    for file in earlier:
        file.unlink(missing_ok=True)
    for file in files:
        (copy := folder / file.relative_to(package)).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(file, copy)
    return names


def _files_in(folder: Path) -> list[Path]:
    return sorted(each for each in folder.rglob("*") if each.is_symlink() or each.is_file())


def _as_hooks_see(context: Context, plan: Plan, workspace: Workspace) -> Build:
    toolchain = get_toolchain(context, plan.profile, plan.compiler, plan.libc, plan.cuda)
    project = plan.find_project(workspace.tree, workspace.tree)
    return Build(plan, toolchain, project.cmake_folder, workspace.build)


def _with_next_step(build: Build, workspace: Workspace, library: BuiltLibrary) -> BuiltLibrary:
    plan, before = build.plan, set(_files_in(library.path))
    step: NextStep | None = call_hook(plan, "next_step", build, library.path)
    added = (
        str(each.relative_to(library.path))
        for each in _files_in(library.path)
        if each not in before
    )
    tree = local if (local := plan.source.local) and local.is_dir() else workspace.tree
    return replace(library, files=(*library.files, *added), next_step=step, tree=tree)


def run_next_step(
    context: Context, plan: Plan, tree: Path, step: NextStep, log: Path, folder: Path
) -> Report:
    """In the caller's environment, which holds the settings of tools such as Maven."""
    context.step(name := f"Running {step.command[0]}", "running")
    for command in filter(None, (step.preparation, step.command)):
        Runner(context, log, {**os.environ, **step.variables}).run(name, command, tree)
    if not (made := sorted({file for each in step.products for file in tree.glob(each)})):
        raise BuildFailedError(f"{step.command[0]} made no files.", f"The full log is {log}")
    needed = {n for file in made for each in read_artifact(file).binaries for n in each.elf.needed}
    provided = [
        *plan.provided,
        *(n for each in step.provided for n in fnmatch.filter(needed, each)),
    ]
    report = audit_paths(made, profile=plan.profile, provided=provided)
    cause = f"What {step.command[0]} made will not work on {plan.profile.name}:"
    report.raise_errors(cause, f"The files are in {tree}")
    for file in made:
        check_replaceable(folder / file.name, [file_digest(file)])
    copies = [Path(shutil.copy(file, folder)) for file in made]
    return Report(tuple(replace(a, path=c) for a, c in zip(report.artifacts, copies, strict=True)))
