"""Publish a native library as a folder, and then make its jar or run a next step such as Maven.

The jar of `--jar` is compiled, packed, audited and tested here, from the published folder.
"""

import fnmatch
import json
import os
import re
import shlex
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from buildkit.audit import ArtifactReport, Report, audit_paths
from buildkit.binary.read import read_artifact
from buildkit.builder.drivers.library import (
    LINKS,
    LOADER,
    fetch_java_side,
    module_name,
    nvidia_requirements,
)
from buildkit.builder.hooks import Build, NextStep, call_hook
from buildkit.builder.outputs import BuiltWheel
from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.runner import Runner
from buildkit.builder.source.tree import LIBRARY_REPORT as REPORT
from buildkit.core import process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import BuildFailedError, InputError, UnavailableError
from buildkit.core.files import file_digest, output_folder, remove_leftovers, replacing, walk_files
from buildkit.cuda.releases import cuda_library
from buildkit.java.jni_jar import BuiltJar, JavaClasses, javacpp_command, pack_jar
from buildkit.java.test import smoke_test_jar
from buildkit.records.output_folder import (
    ANY_CONTENT,
    OutputFolder,
    folder_for_target,
    read_report,
    write_report,
)
from buildkit.repair.wheel import unpack
from buildkit.sandbox.test import SmokeResult, raise_if_failed
from buildkit.toolchain.toolchain import get_toolchain

_FROM_METADATA = ("licenses", "sboms")


@dataclass(frozen=True)
class BuiltLibrary:
    """A native library that has passed its audit and its test."""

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
        """The next step, as a line for a shell."""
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
    """Unpacks the library from the wheel that has carried it through the pipeline."""

    run_next: bool = False

    def check(self, plan: Plan, folder: Path) -> None:
        if self.run_next:
            _check_next_step(plan)
        _earlier_files(_library_folder(plan, folder))

    def publish(
        self, context: Context, built: BuiltWheel, workspace: Workspace, folder: Path
    ) -> BuiltLibrary:
        plan = built.plan
        with context.lock(f"output-{fingerprint(folder)}"):
            destination = _library_folder(plan, folder)
            if output_folder(destination.parent) != folder:
                context.warn(
                    f"{folder / destination.name} is for another target, so this is {destination}."
                )
            jars = _earlier_jars(destination)
            files = _unpack_into(destination, built, workspace.empty("unpacked"), jars)
            library = _write_report(BuiltLibrary(destination, files, built, digests=jars))
        if not plan.recipe.hooks:
            return library
        build = _as_hooks_see(context, plan, workspace)
        library = _write_report(_with_next_step(build, workspace, library))
        if plan.settings.jar:
            jar = _make_jar(context, build, workspace, destination, jars.values())
            digests = {**library.digests, f"../{jar.path.name}": file_digest(jar.path)}
            library = _write_report(replace(library, jar=jar, digests=digests))
        if self.run_next and library.next_step:
            products = run_next_step(
                context, plan, workspace.tree, library.next_step, built.log, destination
            )
            files = (*library.files, *(each.path.name for each in products.artifacts))
            library = _write_report(replace(library, files=files, products=products))
        return library


def _library_folder(plan: Plan, folder: Path) -> Path:
    """Return the library's own folder inside the output folder."""
    name = "-".join([module_name(plan), *(["cuda"] if plan.cuda else []), *plan.features])
    return folder_for_target(plan.to_json(), folder, Path(name, REPORT)) / name


def _check_next_step(plan: Plan) -> None:
    """Fail if the recipe has no next step, or that step could not run here."""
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


def _write_report(library: BuiltLibrary) -> BuiltLibrary:
    """Write the library's report, and return the library with the digests of any new files."""
    new = (name for name in library.files if name not in library.digests)
    digests = {name: file_digest(library.path / name) for name in new}
    library = replace(library, digests={**library.digests, **digests})
    write_report(library.path / REPORT, library.to_json())
    return library


def _earlier_files(folder: Path) -> OutputFolder:
    """Return what the last build wrote there, or fail if the user has changed one of those."""
    remove_leftovers(folder)
    report = read_report(folder / REPORT)
    if not report and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(
            f"{folder} exists, and buildkit did not write it.", "Name another folder with -o."
        )
    digests = report.get("digests", {})
    written = {
        name: ANY_CONTENT if (folder / name).is_symlink() else digests.get(name, ANY_CONTENT)
        for name in report.get("files", ())
    }
    earlier = OutputFolder(folder, written)
    for name in written:
        earlier.check_replaceable(name)
    return earlier


def _earlier_jars(folder: Path) -> dict[str, str]:
    """Return the digests of the jars that earlier builds have put beside the folder."""
    digests = read_report(folder / REPORT).get("digests", {})
    return {name: digest for name, digest in digests.items() if name.startswith("../")}


def _unpack_into(
    folder: Path, built: BuiltWheel, tree: Path, jars: Mapping[str, str]
) -> tuple[str, ...]:
    """Replace the last build's files in `folder` with the wheel's, and return their names."""
    unpack(built.path, tree)
    package, earlier = tree / module_name(built.plan), _earlier_files(folder)
    for name, real in json.loads((package / LINKS).read_bytes()).items():
        (link := package / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(package / real, link.parent))
    for name in (LINKS, LOADER):
        (package / name).unlink()
    for part in (each for name in _FROM_METADATA for each in tree.glob(f"*.dist-info/{name}")):
        shutil.copytree(part, package / part.name, dirs_exist_ok=True)
    files = sorted(walk_files(package))
    names = tuple(str(file.relative_to(package)) for file in files)
    for name in names:
        earlier.check_replaceable(name)
    # Until all are in place, the report says only which files a later run may remove.
    ours = sorted({*names, *earlier.written})
    unfinished = {"plan": built.plan.to_json(), "files": ours, "digests": jars}
    write_report(output_folder(folder) / REPORT, unfinished)
    earlier.remove(earlier.written)
    for file in files:
        (copy := folder / file.relative_to(package)).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(file, copy)
    return names


def _as_hooks_see(context: Context, plan: Plan, workspace: Workspace) -> Build:
    """Return the build as a recipe's hooks are given it."""
    toolchain = get_toolchain(context, plan.profile, plan.compiler, plan.libc, plan.cuda)
    project = plan.find_project(workspace.tree, workspace.tree)
    return Build(plan, toolchain, project.cmake_folder, workspace.build)


def _with_next_step(build: Build, workspace: Workspace, library: BuiltLibrary) -> BuiltLibrary:
    """Ask the recipe's hook for the next step. The hook may add files to the folder."""
    plan, before = build.plan, set(walk_files(library.path))
    step: NextStep | None = call_hook(plan, "next_step", build, library.path)
    added = [
        str(it.relative_to(library.path)) for it in sorted({*walk_files(library.path)} - before)
    ]
    tree = local if (local := plan.source.local) and local.is_dir() else workspace.tree
    return replace(library, files=(*library.files, *added), next_step=step, tree=tree)


def run_next_step(
    context: Context, plan: Plan, tree: Path, step: NextStep, log: Path, folder: Path
) -> Report:
    """Run the step, audit what it has made, and copy that into `folder`.

    It runs in the caller's environment, which holds the settings of tools such as Maven.
    """
    context.step(name := f"Running {step.command[0]}", "running")
    for command in filter(None, (step.preparation, step.command)):
        Runner(context, log, {**os.environ, **step.variables}).run(name, command, tree)
    if not (made := sorted({file for each in step.products for file in tree.glob(each)})):
        raise BuildFailedError(f"{step.command[0]} made no files.", f"The full log is {log}")
    needed = _needed_by(made)
    provided = [
        *plan.provided,
        *(it for each in step.provided for it in fnmatch.filter(needed, each)),
    ]
    report = audit_paths(made, profile=plan.profile, provided=provided)
    cause = f"What {step.command[0]} made will not work on {plan.profile.name}:"
    report.raise_errors(cause, f"The files are in {tree}")
    for file in made:
        OutputFolder(folder).check_replaceable(file.name, file_digest(file))
    copies = [Path(shutil.copy(file, folder)) for file in made]
    return Report(tuple(replace(a, path=c) for a, c in zip(report.artifacts, copies, strict=True)))


def _make_jar(
    context: Context, build: Build, workspace: Workspace, library: Path, earlier: Collection[str]
) -> BuiltJar:
    """Make the jar of the `library` folder, and put it beside that once its audit and test pass.

    It replaces only a file with one of the `earlier` digests.
    """
    plan, work = build.plan, workspace.empty("jar")
    java = fetch_java_side(context, plan, build.source)
    jni = _compile_jni(context, build, java, library, work, workspace.log)

    context.step("Packing and auditing the jar")
    candidate = pack_jar(java, jni, library, work)
    audit = _audit(plan, candidate, java)
    test = _test(context, plan, candidate, java, workspace.log) if plan.test else None
    folder, jar = OutputFolder(library.parent), library.parent / candidate.name
    if folder.digest(jar.name) not in earlier:
        folder.check_replaceable(jar.name, file_digest(candidate))
    with replacing(jar) as unfinished:
        shutil.move(candidate, unfinished)
    target = re.sub(r"[^\w.-]", "-", plan.profile.name, flags=re.ASCII)
    ours = replace(java.native_artifact, classifier=f"{java.native_artifact.classifier}-{target}")
    return BuiltJar(jar, ours, java.presets, replace(audit, path=jar), test)


def _needed_by(files: Collection[Path]) -> set[str]:
    return {name for it in files for each in read_artifact(it).binaries for name in each.elf.needed}


def _compile_jni(
    context: Context, build: Build, java: JavaClasses, library: Path, work: Path, log: Path
) -> Path:
    """Have JavaCPP write and compile the JNI library, and return that."""
    context.step(step := "Compiling the JNI library")
    (linked := work / "library").symlink_to(library)  # the output folder's name may have a ':'
    compiler = build.write_jni_compiler(work / "c++")
    names = {context.home: "buildkit", work: ".", library.resolve(): "library"}
    prefix_map = names if build.toolchain.compilers.maps_paths else {}
    runner = Runner(context, log, process.clean_environment(TMPDIR=str(work)))
    runner.run(step, javacpp_command(java, linked, compiler, work, prefix_map), work)
    # Beside ours, JavaCPP may compile the library for its own classes.
    made = [each for each in work.glob("jni/*.so") if each.name != "libjnijavacpp.so"]
    if len(made) != 1:
        raise BuildFailedError(
            f"JavaCPP made no library of {java.bindings.java_class}.", f"The full log is {log}"
        )
    return made[0]


def _audit(plan: Plan, jar: Path, java: JavaClasses) -> ArtifactReport:
    """Audit the jar along with its class path, and fail if the jar itself has an error."""
    toolkit = list(filter(cuda_library, _needed_by([jar])))
    if plan.cuda:
        major = plan.cuda.release.version.partition(".")[0]
        toolkit += [f"libcudart.so.{major}", f"libcudart.so.{major}.0"]
    everything = audit_paths(
        [jar, *java.class_path], profile=plan.profile, provided=[*plan.provided, *toolkit]
    )
    report = Report(tuple(each for each in everything.artifacts if each.path == jar))
    report.raise_errors(f"The jar will not work on {plan.profile.name}:", f"It is {jar}")
    return report.artifacts[0]


def _test(context: Context, plan: Plan, jar: Path, java: JavaClasses, log: Path) -> SmokeResult:
    """Load the jar in a JVM on the target, and run the recipe's test. Fail if that does."""
    # CUDA's preset would open the whole toolkit, and the driver.
    class_path = [each for each in java.class_path if not (plan.cuda and each in java.preset_jars)]
    result = smoke_test_jar(
        jar,
        plan.profile,
        class_path=class_path,
        requirements=[*plan.requirements, *nvidia_requirements(plan)],
        python=plan.python,
        context=context,
    )
    result.log_to(context, log)
    raise_if_failed({"The jar's test": result}, f"It is {jar}", f"The full log is {log}")
    return result
