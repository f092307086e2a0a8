"""Who can supply a missing library of CUDA's, or of a JavaCPP preset?"""

import shlex
from collections.abc import Iterator
from dataclasses import replace

from buildkit.audit import nd4j
from buildkit.audit.cuda_libraries import cuda_library, runtime_release
from buildkit.audit.report import Finding, finding
from buildkit.audit.subject import Subject
from buildkit.binary import Binary
from buildkit.binary.loader import Link
from buildkit.targets.versions import version_key


def with_provider(missing: Finding, subject: Subject, link: Link) -> Finding:
    """A `missing-library` finding, with what is known of that library."""
    name, requester, jars = link.name, link.requester, subject.class_path
    from_maven = subject.artifact.kind == "jar" and nd4j.UNPACKED_BY_JAVACPP.search(requester.path)
    if from_maven and name.startswith("libopenblas"):
        classifier = nd4j.platform_name(requester.elf.machine)
        fix = f"depend on org.bytedeco:openblas with <classifier>{classifier}</classifier>"
        return replace(missing, fix=fix, severity=missing.severity if jars.is_assembled else "note")
    if not (library := cuda_library(name)):
        return missing
    major = _cuda_major(requester)
    message = missing.message.replace(name, f"{name} ({library.describe(major)})", 1)
    if not from_maven:
        ways = ["link with -cudart static"] if runtime_release(name) else []
        wheel = subject.artifact.wheel
        ways.append(f"depend on {library.project(major)}" if wheel else f"ship {name} with it")
        return replace(missing, message=message, fix=_or_provided(", or ".join(ways), name))
    missing = replace(missing, message=message, fix=_redistributable(subject, name))
    # The preset binds every library of CUDA, and each binding is loaded only when it is used.
    is_unused = (
        requester.name not in nd4j.CUDA_BINDINGS_IN_USE and "org/bytedeco/" in requester.path
    )
    if is_unused and requester.name.startswith("libjni") and jars.natives(nd4j.CUDA.jni):
        return replace(missing, message=f"{message}; ND4J starts without it", severity="note")
    return missing


def nd4j_runtime(subject: Subject) -> Iterator[Finding]:
    """ND4J calls the shared CUDA runtime from Java, even though libnd4j has its own linked in."""
    jars = subject.class_path
    bindings = [each for each in subject.native if each.name == f"lib{nd4j.CUDA.jni}.so"]
    if not (bindings and jars.is_assembled):
        return
    if any(runtime_release(n) for jar in jars.jars for b in jar.binaries for n in b.elf.needed):
        return  # it is judged like any other needed library
    preset = (jars.version_of("org.bytedeco", "cuda") or "").partition("-")[0]
    built = (each.elf.cuda.toolkit for each in subject.native if each.elf.cuda)
    major, minor, *_ = (*version_key(preset or next(filter(None, built), "")), 0, 0)
    name = f"libcudart.so.{major}{'' if major > 11 else '.0' if major == 11 else f'.{minor}'}"
    is_there = name in subject.provided or subject.target.has_library(name)
    if major and not is_there and not jars.holds(name, subject.target.arch):
        message = (
            f"ND4J also opens {name} (the CUDA {major} runtime), which is in no jar and which "
            f"{subject.target.name} does not promise"
        )
        yield finding("missing-library", bindings[0].path, message, _redistributable(subject, name))


def _cuda_major(binary: Binary) -> int | None:
    shown = [*map(runtime_release, binary.elf.needed), binary.elf.cuda and binary.elf.cuda.toolkit]
    return next((version_key(release)[0] for release in shown if isinstance(release, str)), None)


def _redistributable(subject: Subject, name: str) -> str:
    version = subject.class_path.version_of("org.bytedeco", "cuda")
    which = f":{version}" if version else ", at the version of org.bytedeco:cuda"
    return _or_provided(f"depend on org.bytedeco:cuda-platform-redist{which}", name)


def _or_provided(fix: str, name: str) -> str:
    return f"{fix}; or, if the target has it, pass {shlex.join(['--provided', name])}"
