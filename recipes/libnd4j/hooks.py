"""libnd4j's own spelling of GPU architectures, and its hand-over to Java."""

import mmap
import os
import re
import shutil
from pathlib import Path

from buildkit import Bindings, Build, InputError, NextStep, Plan
from buildkit.core.files import data_folder

_RELEASE = "1.0.0-M2.1"
_PUBLISHED_FOR_CUDA = {"1.0.0-M2.1": ("11.4", "11.6"), "1.0.0-M2": ("11.4", "11.6")}
_CPU_HOURS = {"cpu": (4, 8), "cuda": (2.5, 5), "unoptimised": (1, 1.5)}
_HEADER_FOLDERS = "array cnpy exceptions execution graph helpers indexing memory"
# What JavaCPP's presets load from their own jars, or from the target's CUDA toolkit.
_FROM_OTHER_JARS = ("libopenblas*", "libcu*")


def check(plan: Plan, source: Path) -> str | None:
    if _level(plan) not in ("0", "1", "2", "3"):
        raise InputError(f"OPTIMISATION={_level(plan)} is no level of gcc's.", "Give 0, 1, 2 or 3.")
    if not plan.cuda:
        return None
    _compute(plan, source)
    if plan.settings.jar or _cuda_for_maven(plan, source):
        return None
    return f"{_wrong_cuda(plan, _cuda_of_poms(source))} Java cannot use this build."


def estimate(plan: Plan) -> str:
    unoptimised = _level(plan) == "0" and not plan.cuda
    least, most = _CPU_HOURS["unoptimised" if unoptimised else _chip(plan)]
    capabilities = len(plan.cuda.compute) if plan.cuda else 1
    least, most = least / plan.jobs, most * capabilities / plan.jobs
    return (
        f"At -O{_level(plan)} with {plan.jobs} jobs, a first build of libnd4j may take "
        f"{least:.1f} to {most:.1f} hours. If it is interrupted, the same command carries on."
    )


def defines(build: Build) -> dict[str, str]:
    chosen = {}
    if build.plan.settings.tuning:
        chosen["BUILDKIT_TUNING"] = str(data_folder("toolchains") / "tuning-functions.cmake")
    if cuda := build.toolchain.cuda:
        chosen["COMPUTE"] = _compute(build.plan, build.source)
        chosen |= {"CUDNN_ROOT_DIR": str(cuda.root)} if "cudnn" in build.plan.features else {}
        chosen |= {"CMAKE_CUDA_STANDARD": "17"} if _is_newer(build.source) else {}
    return chosen


def _level(plan: Plan) -> str:
    return {**plan.defines, **plan.user_defines}["OPTIMISATION"]


def _chip(plan: Plan) -> str:
    return "cuda" if plan.cuda else "cpu"


def _is_newer(source: Path) -> bool:
    return (source / "cmake/CudaConfiguration.cmake").is_file()


def _compute(plan: Plan, source: Path) -> str:
    """The newer generation drops what it cannot read, and then silently builds for 8.6."""
    wanted, newer = plan.cuda.compute, _is_newer(source)
    if not newer and len(wanted) == 1 and not (wanted[0].ptx or wanted[0].variant):
        return wanted[0].digits  # one bare number bypasses CMake's list of known GPUs
    if odd := [each for each in wanted if each.variant or each.major > 9 or (newer and each.ptx)]:
        raise InputError(
            f"This libnd4j's COMPUTE cannot express {', '.join(map(str, odd))}.",
            "It takes capabilities up to 9.0 with no letter"
            + (" and no +PTX." if newer else ", or one later capability alone with no +PTX."),
        )
    return ";".join(map(str, wanted))


def arrange(build: Build, folder: Path) -> None:
    """The shape in which the JavaCPP plugin expects LIBND4J_HOME."""
    built = folder / "blasbuild" / _chip(build.plan)
    built.mkdir(parents=True)
    (folder / "lib").rename(built / "blas")
    shutil.copytree(build.source / "include", folder / "include", ignore=_not_headers)
    for headers in ("include", "flatbuffers-src/include"):
        if (build.folder / headers).is_dir():
            shutil.copytree(build.folder / headers, built / headers)
    for library in (built / "blas").iterdir():
        _blank_out(build.toolchain.ccache_folder.parent, library)


def _not_headers(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if name.endswith((".cpp", ".cu", ".in"))]


def _blank_out(cache: Path, library: Path) -> None:
    """The build also passes folders as text, which no prefix map reaches."""
    path = os.fsencode(f"{cache}/")
    with library.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        for start in [each.start() for each in re.finditer(re.escape(path), content)]:
            content[start : start + len(path)] = b"/buildkit"[: len(path) - 1].ljust(
                len(path), b"/"
            )


def bindings(plan: Plan, source: Path | None) -> Bindings:
    release, built = _release_of(source), f"blasbuild/{_chip(plan)}"
    module, java_class = "nd4j-native", "org.nd4j.linalg.cpu.nativecpu.bindings.Nd4jCpu"
    if plan.cuda:
        module = f"nd4j-cuda-{_published_cuda(plan, release)}"
        java_class = "org.nd4j.linalg.jcublas.bindings.Nd4jCuda"
    own = ("include", *(f"include/{name}" for name in _HEADER_FOLDERS.split()))
    return Bindings(
        f"org.nd4j:{module}:{release}",
        java_class,
        headers=(*own, f"{built}/include", f"{built}/flatbuffers-src/include"),
        libraries=f"{built}/blas",
        extension=_extension(plan),
        presets=("org.bytedeco:cuda" if plan.cuda else "org.bytedeco:openblas",),
    )


def _release_of(source: Path | None) -> str:
    """The poms of the recipe's own release say 1.0.0-SNAPSHOT."""
    if source is None:
        return _RELEASE
    top = re.sub(r"(?s)<!--.*?-->|<parent>.*?</parent>", "", _text(source.parent / "pom.xml"))
    stated = re.search(r"<version>\s*([\w.-]+)\s*<", top)
    if stated and not stated[1].endswith("SNAPSHOT"):
        return stated[1]
    if _is_newer(source):
        raise InputError(
            f"This tree is much newer than ND4J {_RELEASE}, and its poms name no release.",
            "Use --maven in place of --jar, to build its own Java classes too.",
        )
    return _RELEASE


def _published_cuda(plan: Plan, release: str) -> str:
    """For a release that is not known here, Maven will say whether there is such a module."""
    toolkit = plan.cuda.release.version
    published = _PUBLISHED_FOR_CUDA.get(release, (toolkit,))
    if _major(published[0]) != _major(toolkit):
        raise _refusal(plan, published[-1])
    return max((each for each in published if each <= toolkit), default=published[0])


def _major(cuda: str) -> str:
    return cuda.partition(".")[0]


def _wrong_cuda(plan: Plan, wanted: str) -> str:
    return (
        f"This ND4J's Java side loads the libraries of CUDA {_major(wanted)}, and the build would "
        f"use CUDA {plan.cuda.release.version}."
    )


def _refusal(plan: Plan, wanted: str) -> InputError:
    cure = f"Install CUDA {wanted}, or another {_major(wanted)}.x, and name it with --cuda PATH."
    return InputError(_wrong_cuda(plan, wanted), cure)


def _extension(plan: Plan) -> str:
    helpers_first = sorted(plan.features, key=lambda name: name.startswith("avx"))
    return "".join(f"-{name}" for name in helpers_first)


def _text(file: Path) -> str:
    return file.read_text("utf-8", errors="replace") if file.is_file() else ""


def _cuda_of_poms(source: Path) -> str:
    """The CUDA module is named for the toolkit that the poms were last set to."""
    poms = "".join(map(_text, sorted(source.parent.glob("nd4j/**/pom.xml"))))
    stated = re.search(r"<artifactId>nd4j-cuda-(\d+\.\d+)<", poms)
    return stated[1] if stated else ""


def _cuda_for_maven(plan: Plan, source: Path) -> str | None:
    """The version of the module that Maven can build for the plan's toolkit, if there is one."""
    toolkit, stated = plan.cuda.release.version, _cuda_of_poms(source)
    known = re.findall(r"\d+\.\d+", _text(source.parent / "change-cuda-versions.sh"))
    if toolkit in known or not stated:
        return toolkit
    return stated if _major(stated) == _major(toolkit) else None


def check_next_step(plan: Plan, source: Path | None) -> None:
    if plan.cuda and source is None:
        _published_cuda(plan, _RELEASE)
    elif plan.cuda and not _cuda_for_maven(plan, source):
        raise _refusal(plan, _cuda_of_poms(source))


def next_step(build: Build, home: Path) -> NextStep | None:
    plan, chip = build.plan, _chip(build.plan)
    module, preparation = "nd4j-native", ()
    if plan.cuda:
        if not (cuda := _cuda_for_maven(plan, build.source)):
            return None
        module = f"nd4j-cuda-{cuda}"
        if _cuda_of_poms(build.source) not in ("", cuda):
            preparation = ("bash", "change-cuda-versions.sh", cuda)
    properties = {
        "skipTests": "true",
        "libnd4jhome": home,
        "libnd4j.chip": chip,
        "libnd4j.compute": " ".join(map(str, plan.cuda.compute)) if plan.cuda else "",
        "libnd4j.buildthreads": plan.jobs,
        "libnd4j.helper": ",".join(name for name in plan.features if not name.startswith("avx")),
        "libnd4j.extension": "".join(name for name in plan.features if name.startswith("avx")),
        "libnd4j.cpu.compile.skip": "true",
        "libnd4j.cuda.compile.skip": "true",
        "javacpp.platform": "linux-x86_64",
        "javacpp.platform.extension": _extension(plan),
        # It names the sysroot too. JavaCPP would give the linker platform.sysroot as an input file.
        "javacpp.platform.compiler": build.write_jni_compiler(home / "jni-g++"),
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
