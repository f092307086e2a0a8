"""Which jar can supply a library that ND4J or a JavaCPP preset lacks?"""

import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from buildkit.audit.cuda_libraries import cuda_library, runtime_release
from buildkit.audit.java import nd4j
from buildkit.audit.java.class_path import ClassPath
from buildkit.audit.report import Finding, finding
from buildkit.audit.targets import Target
from buildkit.binary import Binary
from buildkit.binary.loader import Link
from buildkit.targets.versions import version_key


def with_jar_provider(missing: Finding, jars: ClassPath, link: Link) -> Finding:
    """A jar's `missing-library` finding, with the dependency that would bring the library."""
    name, requester = link.name, link.requester
    if not nd4j.UNPACKED_BY_JAVACPP.search(requester.path):
        return missing
    if name.startswith("libopenblas"):
        classifier = nd4j.platform_name(requester.elf.machine)
        fix = f"depend on org.bytedeco:openblas with <classifier>{classifier}</classifier>"
        return replace(missing, fix=fix, severity=missing.severity if jars.is_assembled else "note")
    if cuda_library(name):
        missing = replace(missing, fix=_redistributable(jars, name))
    if jars.is_spare(requester):
        message = f"{missing.message}; ND4J starts without it"
        return replace(missing, message=message, severity="note")
    return missing


def opened_from_java(
    jars: ClassPath, target: Target, binaries: Sequence[Binary], provided: Collection[str]
) -> Iterator[Finding]:
    """ND4J calls the shared CUDA runtime from Java, even though libnd4j has its own linked in."""
    bindings = [each for each in binaries if each.name == f"lib{nd4j.CUDA.jni}.so"]
    if not (bindings and jars.is_assembled):
        return
    if any(runtime_release(n) for jar in jars.jars for b in jar.binaries for n in b.elf.needed):
        return  # it is judged like any other needed library
    preset = (jars.version_of("org.bytedeco", "cuda") or "").partition("-")[0]
    built = (each.elf.cuda.toolkit for each in binaries if each.elf.cuda)
    major, minor, *_ = (*version_key(preset or next(filter(None, built), "")), 0, 0)
    name = f"libcudart.so.{major}{'' if major > 11 else '.0' if major == 11 else f'.{minor}'}"
    is_there = name in provided or target.has_library(name)
    if major and not is_there and not jars.holds(name, target.arch):
        message = (
            f"ND4J also opens {name} (the CUDA {major} runtime), which is in no jar and which "
            f"{target.name} does not promise"
        )
        yield finding("missing-library", bindings[0].path, message, _redistributable(jars, name))


def _redistributable(jars: ClassPath, name: str) -> str:
    version = jars.version_of("org.bytedeco", "cuda")
    which = f":{version}" if version else ", at the version of org.bytedeco:cuda"
    return (
        f"depend on org.bytedeco:cuda-platform-redist{which}; "
        f"or, if the target has it, pass {shlex.join(['--provided', name])}"
    )
