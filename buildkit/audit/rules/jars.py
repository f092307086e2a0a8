"""Does the class path hold each native library with its classes, from one JavaCPP?"""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from buildkit.audit import nd4j
from buildkit.audit.class_path import ClassPath, Resource
from buildkit.audit.report import Finding, finding, listing
from buildkit.audit.rules.backends import Located, backend_files, coordinates
from buildkit.audit.targets import Target
from buildkit.binary.java import parse_properties


def check_class_path(jars: ClassPath, profile: Target | None) -> dict[Path, list[Finding]]:
    """The findings for each jar."""
    platform = nd4j.platform_name(profile.arch) if profile else None
    found = [*_javacpp_versions(jars)]
    for where, each in (*_classifiers(jars, platform), *backend_files(jars)):
        if not jars.is_assembled:
            fix = f"audit it together with the rest of the class path; if that is all, {each.fix}"
            each = replace(each, severity="note", fix=fix)
        found.append((where, each))
    by_jar: dict[Path, list[Finding]] = defaultdict(list)
    for where, each in found:
        by_jar[where.jar.path].append(each)
    return by_jar


def _javacpp_versions(jars: ClassPath) -> Iterator[Located]:
    """The comparison that JavaCPP makes, of which it only logs a warning."""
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
            fix = f"depend on {nd4j.matching_preset(name, javacpp)}, or {fix}"
        yield pom, finding("javacpp-mismatch", pom.path, message, fix)


def _classifiers(jars: ClassPath, platform: str | None) -> Iterator[Located]:
    for backend in nd4j.BACKENDS:
        classes, natives = jars.find_class(backend.main_class), jars.natives(backend.jni)
        artifact = coordinates(jars, backend)
        if moved := [each for each in natives if not each.name.startswith("org/nd4j/")]:
            message = "has been moved out of org/nd4j, but JNI binds to classes by their names"
            fix = "remove the <relocation> of org.nd4j from maven-shade-plugin"
            yield moved[0], finding("missing-classes", moved[0].path, message, fix)
            continue
        yield from _paired(artifact, classes, natives, platform)
        if classes:  # other presets often come along unused, with no classifier
            version = jars.version_of("org.bytedeco", backend.preset)
            preset = ":".join(filter(None, ["org.bytedeco", backend.preset, version]))
            bindings = jars.preset_class(backend.preset)
            yield from _paired(preset, bindings, jars.natives(backend.preset_jni), platform)
            yield from _same_package(jars, backend, natives)


def _paired(
    artifact: str, classes: Resource | None, natives: Sequence[Resource], platform: str | None
) -> Iterator[Located]:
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
    jars: ClassPath, backend: nd4j.Backend, natives: Sequence[Resource]
) -> Iterator[Located]:
    """JavaCPP looks beside the class, and ND4J has moved that between releases."""
    named = (
        parse_properties(each.text).get("native.ops") for each in jars.texts(backend.properties)
    )
    bindings = next(filter(None, (jars.find_class(name) for name in named if name)), None)
    if not (bindings and natives):
        return
    package = posixpath.dirname(bindings.name)
    if not any(each.name.startswith(f"{package}/") for each in natives):
        message = f"is not under {package}, where its class is, so it is from another release"
        fix = f"give {coordinates(jars, backend)} and its <classifier> the same <version>"
        yield natives[0], finding("missing-classifier", natives[0].path, message, fix, "warning")
