"""libnd4j's own spelling of GPU architectures, and its hand-over to Maven."""

import re
import shlex
import shutil
from pathlib import Path

from buildkit import Build, InputError, NextStep, Plan

# What JavaCPP's presets load from their own jars, or from the target's CUDA toolkit.
_FROM_OTHER_JARS = ("libopenblas*", "libcu*")


def check(plan: Plan, source: Path) -> str | None:
    if not plan.cuda:
        return None
    _compute(plan, source)
    if stated := _other_cuda_in_poms(plan, source):
        return (
            f"The poms are for CUDA {stated}, and this builds for {plan.cuda.release.version}. "
            "Maven will need a change-cuda-versions.sh that knows that version; or else give the "
            "toolkit of the poms with --cuda PATH."
        )
    return None


def defines(build: Build) -> dict[str, str]:
    if not (cuda := build.toolchain.cuda):
        return {}
    cudnn = {"CUDNN_ROOT_DIR": str(cuda.root)} if "cudnn" in build.plan.features else {}
    return {"COMPUTE": _compute(build.plan, build.source), **cudnn}


def _compute(plan: Plan, source: Path) -> str:
    """The newer generation drops what it cannot read, and then silently builds for 8.6."""
    wanted, newer = plan.cuda.compute, (source / "cmake/CudaConfiguration.cmake").is_file()
    if not newer and len(wanted) == 1 and not (wanted[0].ptx or wanted[0].variant):
        return wanted[0].digits  # one bare number bypasses CMake's list of known GPUs
    if odd := [each for each in wanted if each.variant or each.major > 9 or (newer and each.ptx)]:
        raise InputError(
            f"This libnd4j's COMPUTE cannot express {', '.join(map(str, odd))}.",
            "It takes capabilities up to 9.0 with no letter"
            + (" and no +PTX." if newer else ", or one later capability alone with no +PTX."),
        )
    return ";".join(map(str, wanted))


def _other_cuda_in_poms(plan: Plan, source: Path) -> str | None:
    """The CUDA module is named for the toolkit that the poms were last set to."""
    poms = (pom.read_text(errors="replace") for pom in source.parent.glob("nd4j/**/pom.xml"))
    stated = re.search(r"<artifactId>nd4j-cuda-(\d+\.\d+)<", "".join(poms))
    return stated[1] if stated and stated[1] != plan.cuda.release.version else None


def _chip(build: Build) -> str:
    return "cuda" if build.plan.cuda else "cpu"


def arrange(build: Build, folder: Path) -> None:
    """The shape in which the JavaCPP plugin expects LIBND4J_HOME."""
    built = folder / "blasbuild" / _chip(build)
    built.mkdir(parents=True)
    (folder / "lib").rename(built / "blas")
    shutil.copytree(build.source / "include", folder / "include", ignore=_not_headers)
    for headers in ("include", "flatbuffers-src/include"):
        if (build.folder / headers).is_dir():
            shutil.copytree(build.folder / headers, built / headers)


def _not_headers(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if name.endswith((".cpp", ".cu", ".in"))]


def next_step(build: Build, home: Path) -> NextStep:
    plan, toolchain, chip = build.plan, build.toolchain, _chip(build)
    helpers = [name for name in plan.features if not name.startswith("avx")]
    extensions = [name for name in plan.features if name.startswith("avx")]
    module, preparation = "nd4j-native", ()
    if plan.cuda:
        module = f"nd4j-cuda-{plan.cuda.release.version}"
        if _other_cuda_in_poms(plan, build.source):
            preparation = ("bash", "change-cuda-versions.sh", plan.cuda.release.version)
    properties = {
        "skipTests": "true",
        "libnd4jhome": home,
        "libnd4j.chip": chip,
        "libnd4j.compute": " ".join(map(str, plan.cuda.compute)) if plan.cuda else "",
        "libnd4j.buildthreads": plan.jobs,
        "libnd4j.helper": ",".join(helpers),
        "libnd4j.extension": "".join(extensions),
        "libnd4j.cpu.compile.skip": "true",
        "libnd4j.cuda.compile.skip": "true",
        "javacpp.platform": "linux-x86_64",
        "javacpp.platform.extension": "".join(f"-{name}" for name in (*helpers, *extensions)),
        "javacpp.platform.compiler": _jni_compiler(build, home),
        "javacpp.platform.sysroot": toolchain.sysroot.root,
    }
    command = (
        # No `clean`, which deletes a native build, and no `install` before the audit.
        *("mvn", "package", f"-P{chip}", "--projects", f":{module},:{module}-preset"),
        *("--also-make", "--resume-from", ":nd4j"),
        *(f"-D{key}={value}" for key, value in properties.items() if value),
    )
    variables = {"LIBND4J_HOME": str(home)}
    jars = (f"nd4j/**/target/{module}-*.jar",)
    return NextStep(command, variables, jars, _FROM_OTHER_JARS, preparation)


def _jni_compiler(build: Build, home: Path) -> Path:
    """JavaCPP ignores CMake's toolchain, and the machine's g++ would bring its glibc back."""
    toolchain, script = build.toolchain, home / "jni-g++"
    compilers = toolchain.unguarded or toolchain.compilers
    command = [str(compilers.cxx), *toolchain.cuda_host_flags, *toolchain.link_flags]
    if toolchain.cuda:
        command += [f"-I{toolchain.cuda.target / 'include'}"]
    script.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n', "utf-8")
    script.chmod(0o755)
    return script
