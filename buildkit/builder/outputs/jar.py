"""A classifier jar: a built library, and the JNI library that joins it to released Java classes."""

import os
import re
import shlex
import shutil
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import indent
from typing import Any

from buildkit.audit import ArtifactReport, Report, audit_paths
from buildkit.binary import read_artifact
from buildkit.binary.elf import facts_of
from buildkit.builder.bindings import JavaSide, fetch_java_side
from buildkit.builder.drivers.library import nvidia_requirements
from buildkit.builder.hooks import Build
from buildkit.builder.outputs import check_replaceable
from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.runner import Runner
from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import BuildFailedError, CheckFailedError
from buildkit.core.files import file_digest, replacing
from buildkit.cuda.libraries import cuda_library
from buildkit.explain.failures import known_cures
from buildkit.java.jar_files import MANIFEST, write_jar
from buildkit.java.jdk import QUICK_START
from buildkit.java.maven import Coordinates
from buildkit.java.test import smoke_test_jar
from buildkit.sandbox import SmokeResult

_BUILDER = "org.bytedeco.javacpp.tools.Builder"
_LEGAL = ("licenses", "sboms")


@dataclass(frozen=True)
class BuiltJar:
    path: Path
    artifact: Coordinates
    """With a classifier of its own, so that installing it leaves the official jar alone."""
    presets: tuple[Coordinates, ...]
    audit: ArtifactReport
    test: SmokeResult | None

    @property
    def install_command(self) -> str:
        ours = self.artifact
        options = {"file": self.path, "groupId": ours.group, "artifactId": ours.artifact}
        options |= {"version": ours.version, "classifier": ours.classifier, "packaging": "jar"}
        words = (f"-D{key}={value}" for key, value in options.items())
        return shlex.join(["mvn", "install:install-file", *words, "-DgeneratePom=false"])

    @property
    def maven_dependencies(self) -> list[str]:
        return [each.as_dependency for each in (self.artifact, self._classes, *self.presets)]

    @property
    def gradle_dependencies(self) -> list[str]:
        """In the spelling that Groovy and Kotlin share. Ours comes first, and so wins."""
        file = re.sub(r'[\\"$]', r"\\\g<0>", str(self.path))
        presets = (f'runtimeOnly("{each}")' for each in self.presets)
        return [f'implementation(files("{file}"))', f'implementation("{self._classes}")', *presets]

    @property
    def _classes(self) -> Coordinates:
        return replace(self.artifact, classifier=None)

    def to_json(self) -> dict[str, Any]:
        return {
            "path": str(self.path),
            "sha256": file_digest(self.path),
            "audit": Report((self.audit,)).to_json()["artifacts"][0],
            "test": self.test.to_json() if self.test else None,
            "install_command": self.install_command,
            "maven": self.maven_dependencies,
            "gradle": self.gradle_dependencies,
        }


def make_jar(
    context: Context, build: Build, workspace: Workspace, library: Path, earlier: Collection[str]
) -> BuiltJar:
    """Make the jar of the `library` folder, and put it beside that once its audit and test pass.

    It replaces only a file with one of the `earlier` digests.
    """
    plan, work = build.plan, workspace.empty("jar")
    java = fetch_java_side(context, plan, build.source)
    official = replace(java.artifact, classifier=java.platform + java.bindings.extension)
    jni = _compile_jni(context, build, java, library, work, workspace.log)

    context.step("Packing and auditing the jar")
    package = java.bindings.java_class.rpartition(".")[0].replace(".", "/")
    natives = _with_dependencies(jni, library / java.bindings.libraries, java)
    files = {f"{package}/{official.classifier}/{name}": file for name, file in natives.items()}
    legal = (each for name in _LEGAL for each in (library / name).rglob("*") if each.is_file())
    files |= {f"META-INF/{each.relative_to(library)}": each for each in legal}
    (manifest := work / "manifest").write_text("Manifest-Version: 1.0\nCreated-By: buildkit\n")
    write_jar(candidate := work / official.file_name, files | {MANIFEST: manifest})

    audit = _audit(plan, candidate, java)
    test = _test(context, plan, candidate, java, workspace.log) if plan.test else None
    check_replaceable(jar := library.parent / candidate.name, [*earlier, file_digest(candidate)])
    with replacing(jar) as unfinished:
        shutil.move(candidate, unfinished)
    target = re.sub(r"[^\w.-]", "-", plan.profile.name, flags=re.ASCII)
    ours = replace(official, classifier=f"{official.classifier}-{target}")
    return BuiltJar(jar, ours, java.presets, replace(audit, path=jar), test)


def _compile_jni(
    context: Context, build: Build, java: JavaSide, library: Path, work: Path, log: Path
) -> Path:
    """The classes are generated already, so JavaCPP only writes their C++ and compiles it."""
    context.step(step := "Compiling the JNI library")
    bindings = java.bindings
    # Through a link, since JavaCPP splits paths at ':' and the output folder may have any name.
    (linked := work / "library").symlink_to(library)
    names = {context.home: "buildkit", work: ".", library.resolve(): "library"}
    # A preset's jar has the headers and libraries that the classes inherit from it.
    presets = [
        "/".join(["", *it.group.split("."), it.artifact, java.platform]) for it in java.presets
    ]
    maps = [f"-ffile-prefix-map={path}={name}" for path, name in names.items()]
    properties = {
        "compiler": build.write_jni_compiler(work / "c++"),
        "includepath": os.pathsep.join(str(linked / each) for each in bindings.headers),
        "linkpath": linked / bindings.libraries,
        "includeresource": os.pathsep.join(f"{each}/include/" for each in presets),
        "linkresource": os.pathsep.join(f"{each}/" for each in presets),
    }
    command: list[str | Path] = [java.jdk.home / "bin/java", *QUICK_START, f"-Duser.home={work}"]
    command += ["-cp", os.pathsep.join(map(str, java.class_path)), _BUILDER, "-d", work / "jni"]
    command += ["-properties", java.platform]
    command += [f"-Dplatform.{key}={value}" for key, value in properties.items() if value]
    if build.toolchain.compilers.maps_paths:
        command += [word for flag in maps for word in ("-Xcompiler", flag)]
    runner = Runner(context, log, process.clean_environment(TMPDIR=str(work)))
    runner.run(step, [*command, bindings.java_class], work)
    # Beside ours, JavaCPP may compile the library for its own classes.
    made = [each for each in work.glob("jni/*.so") if each.name != "libjnijavacpp.so"]
    if len(made) != 1:
        raise BuildFailedError(
            f"JavaCPP made no library of {bindings.java_class}.", f"The full log is {log}"
        )
    return made[0]


def _with_dependencies(jni: Path, folder: Path, java: JavaSide) -> dict[str, Path]:
    """A process holds one library of each name, so what a preset's jar has is left to that."""
    elsewhere = {each.name for jar in _presets(java) for each in read_artifact(jar).binaries}
    found, pending = {jni.name: jni}, [jni]
    while pending:
        for name in facts_of(pending.pop()).needed:
            is_ours = name not in elsewhere and not cuda_library(name)
            if is_ours and name not in found and (folder / name).is_file():
                pending.append(found.setdefault(name, folder / name))
    return found


def _presets(java: JavaSide) -> list[Path]:
    names = [f"{each.group}.{each.file_name}" for each in java.presets]
    return [jar for jar in java.class_path if jar.name in names]


def _audit(plan: Plan, jar: Path, java: JavaSide) -> ArtifactReport:
    """Along with its class path, but the verdict is on this jar."""
    needed = {name for each in read_artifact(jar).binaries for name in each.elf.needed}
    toolkit = list(filter(cuda_library, needed))
    if plan.cuda:
        major = plan.cuda.release.version.partition(".")[0]
        toolkit += [f"libcudart.so.{major}", f"libcudart.so.{major}.0"]
    everything = audit_paths(
        [jar, *java.class_path], profile=plan.profile, provided=[*plan.provided, *toolkit]
    )
    report = Report(tuple(each for each in everything.artifacts if each.path == jar))
    report.raise_errors(f"The jar will not work on {plan.profile.name}:", f"It is {jar}")
    return report.artifacts[0]


def _test(context: Context, plan: Plan, jar: Path, java: JavaSide, log: Path) -> SmokeResult:
    # CUDA's preset would open the whole toolkit, and the driver.
    class_path = [each for each in java.class_path if not (plan.cuda and each in _presets(java))]
    result = smoke_test_jar(
        jar,
        plan.profile,
        class_path=class_path,
        requirements=[*plan.requirements, *nvidia_requirements(plan)],
        python=plan.python,
        context=context,
    )
    with log.open("a", encoding="utf-8") as file:
        file.write(f"{result.output}\n{result.summary}\n")
    context.output(result.output)
    if not result.passed:
        ending = indent("\n".join(result.output.strip().splitlines()[-20:]), "    ")
        raise CheckFailedError(
            f"The jar failed its test:\n{ending}\n{result.summary}",
            "\n".join([*known_cures(result.output), f"It is {jar}", f"The full log is {log}"]),
        )
    return result
