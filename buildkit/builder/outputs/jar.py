"""The last step of a library's output with `--jar`: compile, pack, audit and test its jar."""

import re
import shutil
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from buildkit.audit import ArtifactReport, Report, audit_paths
from buildkit.binary.read import read_artifact
from buildkit.builder.drivers.library import fetch_java_side, nvidia_requirements
from buildkit.builder.hooks import Build
from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.runner import Runner
from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import BuildFailedError
from buildkit.core.files import file_digest, replacing
from buildkit.cuda.libraries import cuda_library
from buildkit.java.jni_jar import BuiltJar, JavaClasses, javacpp_command, pack_jar
from buildkit.java.test import smoke_test_jar
from buildkit.records.output_folder import OutputFolder
from buildkit.sandbox.test import SmokeResult, raise_if_failed


def make_jar(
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
