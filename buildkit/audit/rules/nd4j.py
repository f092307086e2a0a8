"""Check that a class path has a complete ND4J backend: classes, native libraries and settings."""

import posixpath
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from buildkit.audit import class_path
from buildkit.audit.class_path import ClassPath, Resource
from buildkit.audit.findings import Finding, Severity, finding, listing
from buildkit.audit.subject import Subject
from buildkit.audit.target import Target
from buildkit.binary.jar import parse_properties, parse_providers
from buildkit.binary.loader import Link
from buildkit.core.versions import version_key
from buildkit.cuda.releases import cuda_library, runtime_release, runtime_soname

Located = tuple[Resource, Finding]
"""A finding, with a file in the jar that it is reported for."""

_CUDA_REDIST = "org.bytedeco:cuda-platform-redist"
_MERGE = "add ServicesResourceTransformer to the <transformers> of maven-shade-plugin"
_KEEP_CLASSES = "turn <minimizeJar> off in maven-shade-plugin, and do not relocate org.nd4j"


def check_class_path(jars: ClassPath, profile: Target | None) -> dict[Path, list[Finding]]:
    """Return the findings for each jar."""
    platform = class_path.platform_name(profile.arch) if profile else None
    found = [*_javacpp_versions(jars)]
    for where, each in (*_classifiers(jars, platform), *_backend_files(jars)):
        if not jars.is_assembled:
            fix = f"audit it together with the rest of the class path; if that is all, {each.fix}"
            each = replace(each, severity="note", fix=fix)
        found.append((where, each))
    by_jar: dict[Path, list[Finding]] = defaultdict(list)
    for where, each in found:
        by_jar[where.jar.path].append(each)
    return by_jar


def is_covered_by(other: Finding, class_path_findings: Mapping[Path, list[Finding]]) -> bool:
    """Whether a finding from a general rule only repeats one of `check_class_path`.

    A missing-classifier finding already lists the systems whose libraries are there.
    """
    if other.rule != "wrong-system" or not re.search("org/(nd4j|bytedeco)/", other.file):
        return False
    rules = {each.rule for found in class_path_findings.values() for each in found}
    return "missing-classifier" in rules


def _javacpp_versions(jars: ClassPath) -> Iterator[Located]:
    """Report presets from another release of JavaCPP, which it only logs a warning for."""
    if not (version := jars.version_of("org.bytedeco", "javacpp")):
        return
    javacpp = version.partition("-")[0]
    for name, release, pom in jars.versions("org.bytedeco"):
        own = release.removesuffix("-SNAPSHOT").rpartition("-")[2]
        is_preset = own != release.removesuffix("-SNAPSHOT") and "-platform" not in name
        if own == javacpp or not (is_preset or name == "javacpp"):
            continue
        message = f"org.bytedeco:{name}:{release} is beside org.bytedeco:javacpp:{version}"
        fix = f"set org.bytedeco:javacpp to {own} in <dependencyManagement>"
        if is_preset:
            message += "; JavaCPP warns of that, but it stops no library from loading"
            fix = f"depend on {class_path.matching_preset(name, javacpp)}, or {fix}"
        yield pom, finding("javacpp-mismatch", pom.path, message, fix)


def _classifiers(jars: ClassPath, platform: str | None) -> Iterator[Located]:
    """Check that each backend, and the preset that it needs, has its native libraries."""
    for backend in class_path.BACKENDS:
        classes, natives = jars.find_class(backend.main_class), jars.natives(backend.jni)
        artifact = _coordinates(jars, backend)
        if moved := [each for each in natives if not each.name.startswith("org/nd4j/")]:
            message = "has been moved out of org/nd4j, but JNI binds to classes by their names"
            fix = "remove the <relocation> of org.nd4j from maven-shade-plugin"
            yield moved[0], finding("missing-classes", moved[0].path, message, fix)
            continue
        yield from _classes_with_natives(artifact, classes, natives, platform)
        if classes:  # other presets often come along unused, with no classifier
            version = jars.version_of("org.bytedeco", backend.preset)
            preset = ":".join(filter(None, ["org.bytedeco", backend.preset, version]))
            bindings = jars.preset_class(backend.preset)
            yield from _classes_with_natives(
                preset, bindings, jars.natives(backend.preset_jni), platform
            )
            yield from _same_package(jars, backend, natives)


def _classes_with_natives(
    artifact: str, classes: Resource | None, natives: Sequence[Resource], platform: str | None
) -> Iterator[Located]:
    """Report classes without their native libraries, and the reverse."""
    platforms = {posixpath.basename(posixpath.dirname(each.name)) for each in natives}
    if natives and not classes:
        message = f"is a native library of {artifact}, whose classes are not on the class path"
        fix = f"also depend on {artifact} with no <classifier>, and turn <minimizeJar> off"
        yield natives[0], finding("missing-classes", natives[0].path, message, fix)
    # An extension may follow the platform, as in linux-x86_64-avx2.
    elif classes and not any(not platform or f"{p}-".startswith(f"{platform}-") for p in platforms):
        message = f"the class path has the classes of {artifact}, but not its native libraries"
        if platforms:
            message += f" for {platform}: only for {listing(platforms)}"
        classifier = f"<classifier>{platform or 'linux-x86_64'}</classifier>"
        fix = f"also depend on {artifact} with {classifier}, and keep its folders when shading"
        yield classes, finding("missing-classifier", classes.path, message, fix)


def _same_package(
    jars: ClassPath, backend: class_path.Backend, natives: Sequence[Resource]
) -> Iterator[Located]:
    """Report native libraries that are not beside their class, where JavaCPP looks.

    ND4J has moved that class between releases.
    """
    named = (
        parse_properties(each.text).get("native.ops") for each in jars.texts(backend.properties)
    )
    bindings = next(filter(None, (jars.find_class(name) for name in named if name)), None)
    if not (bindings and natives):
        return
    package = posixpath.dirname(bindings.name)
    if not any(each.name.startswith(f"{package}/") for each in natives):
        message = f"is not under {package}, where its class is, so it is from another release"
        fix = f"give {_coordinates(jars, backend)} and its <classifier> the same <version>"
        yield natives[0], finding("missing-classifier", natives[0].path, message, fix, "warning")


def _backend_files(jars: ClassPath) -> Iterator[Located]:
    yield from _service(jars)
    for backend in class_path.BACKENDS:
        if main_class := jars.find_class(backend.main_class):
            yield from _properties(jars, backend, main_class)


def _coordinates(jars: ClassPath, backend: class_path.Backend) -> str:
    """Return the backend's Maven coordinates, as far as the jars show them."""
    for name, version, _ in jars.versions("org.nd4j"):
        if re.fullmatch(rf"{backend.artifact}(-[\d.]+)?", name):
            return f"org.nd4j:{name}:{version}"
    return f"org.nd4j:{backend.artifact}{'-VERSION' if backend is class_path.CUDA else ''}"


def _service(jars: ClassPath) -> Iterator[Located]:
    """Check the file in META-INF/services through which ND4J finds its backends."""
    files = jars.texts(class_path.SERVICE)
    listed = {name: file for file in files for name in parse_providers(file.text)}
    if absent := [name for name in listed if not jars.find_class(name)]:
        file = listed[absent[0]]
        message = f"names {listing(absent, 2)}, which is not on the class path"
        yield file, finding("backend-service", file.path, message, _KEEP_CLASSES)
    present = {
        b.main_class: found for b in class_path.BACKENDS if (found := jars.find_class(b.main_class))
    }
    for name, main_class in present.items():
        if not files:
            message = "is missing, so ND4J throws NoAvailableBackendException"
            fix = f"{_MERGE}, and do not exclude META-INF/services in its <filters>"
            yield main_class, finding("backend-service", class_path.SERVICE, message, fix)
        elif name not in listed:
            message = f"does not name {name}, so ND4J never uses that backend"
            yield files[0], finding("backend-service", files[0].path, message, _MERGE)
    if not present and not listed and (api := jars.find_class(class_path.API_CLASS)):
        message = "the class path has no backend, so ND4J throws NoAvailableBackendException"
        fix = "depend on org.nd4j:nd4j-native-platform or org.nd4j:nd4j-cuda-VERSION-platform"
        yield api, finding("backend-service", class_path.SERVICE, message, fix)


def _properties(
    jars: ClassPath, backend: class_path.Backend, main_class: Resource
) -> Iterator[Located]:
    artifact = _coordinates(jars, backend)
    if not (copies := jars.texts(backend.properties)):
        message = "is not at the root of the class path, so the backend cannot start"
        fix = f"do not exclude *.properties of {artifact} in the <filters> of maven-shade-plugin"
        yield main_class, finding("backend-properties", backend.properties, message, fix)
    problems = [(copy, list(_property_problems(jars, artifact, copy))) for copy in copies]
    # Which copy wins depends on the order of the class path, which a folder does not give.
    has_good_copy = any(not found for _, found in problems)
    for copy, found in problems:
        for message, fix in found:
            if has_good_copy:
                message += "; ND4J fails if this copy comes before the good one"
                fix = f"declare {artifact} first in <dependencies>, or filter this copy out"
            severity: Severity | None = "warning" if has_good_copy else None
            yield copy, finding("backend-properties", copy.path, message, fix, severity)


def _property_problems(jars: ClassPath, artifact: str, copy: Resource) -> Iterator[tuple[str, str]]:
    """Yield a message and a fix for missing keys, and for classes that are absent."""
    values = parse_properties(copy.text)
    keep = f"keep only the copy of {artifact}, with the <filters> of maven-shade-plugin"
    if lacking := [key for key in class_path.REQUIRED_KEYS if not values.get(key)]:
        yield f"does not set {listing(lacking)}, which is a NullPointerException at start-up", keep
    named = filter(None, map(values.get, class_path.CLASS_KEYS))
    if absent := [name for name in named if not jars.find_class(name)]:
        message = f"names classes that are not on the class path: {listing(absent, 3)}"
        yield message, f"{_KEEP_CLASSES}; if another jar has this file too, {keep}"


def shared_cuda_runtime(subject: Subject) -> Iterator[Finding]:
    """Report a missing shared CUDA runtime. ND4J opens it from Java, though libnd4j has its own."""
    jars, target = subject.class_path, subject.target
    bindings = [each for each in subject.native if each.name == f"lib{class_path.CUDA.jni}.so"]
    if not (bindings and jars.is_assembled):
        return
    if any(runtime_release(n) for jar in jars.jars for b in jar.binaries for n in b.elf.needed):
        return  # it is judged like any other needed library
    preset = (jars.version_of("org.bytedeco", "cuda") or "").partition("-")[0]
    built = (each.elf.cuda.toolkit for each in subject.native if each.elf.cuda)
    major, minor, *_ = (*version_key(preset or next(filter(None, built), "")), 0, 0)
    name = runtime_soname(major, minor)
    is_there = name in subject.provided or target.has_library(name)
    if major and not is_there and not jars.has_library(name, target.arch):
        message = (
            f"ND4J also opens {name} (the CUDA {major} runtime), which is in no jar and which "
            f"{target.name} does not promise"
        )
        file, fix = bindings[0].path, _redistributable(jars, name)
        yield finding("missing-library", file, message, fix, library=name, dependency=_CUDA_REDIST)


def with_jar_provider(missing: Finding, jars: ClassPath, link: Link) -> Finding:
    """Return a `missing-library` finding with the Maven artifact that has the library."""
    name, requester = link.name, link.requester
    if not class_path.UNPACKED_BY_JAVACPP.search(requester.path):
        return missing
    if name.startswith("libopenblas"):
        classifier = class_path.platform_name(requester.elf.machine)
        fix = f"depend on org.bytedeco:openblas with <classifier>{classifier}</classifier>"
        severity = missing.severity if jars.is_assembled else "note"
        return replace(missing, fix=fix, severity=severity, dependency="org.bytedeco:openblas")
    if cuda_library(name):
        missing = replace(missing, fix=_redistributable(jars, name), dependency=_CUDA_REDIST)
    if jars.is_optional(requester):
        message = f"{missing.message}; ND4J starts without it"
        return replace(missing, message=message, severity="note")
    return missing


def _redistributable(jars: ClassPath, name: str) -> str:
    """Return the fix for a CUDA library that no jar has."""
    version = jars.version_of("org.bytedeco", "cuda")
    which = f":{version}" if version else ", at the version of org.bytedeco:cuda"
    return (
        f"depend on {_CUDA_REDIST}{which}; "
        f"or, if the target has it, pass {shlex.join(['--provided', name])}"
    )
