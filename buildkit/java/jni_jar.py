"""Make the jar of native libraries for Java classes that JavaCPP generated and Maven has.

Such a jar is published beside the classes under a classifier, such as linux-x86_64. It holds the
library, and a JNI library that joins that to the classes.
"""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from buildkit.audit import class_path as nd4j
from buildkit.audit.report import ArtifactReport, Report
from buildkit.binary.loader import closure, find_library
from buildkit.binary.read import read_artifact
from buildkit.binary.zips import open_zip
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import file_digest
from buildkit.cuda.releases import cuda_library
from buildkit.java.jdk import QUICK_START, Coordinates, Jdk, fetch_jars, find_fetched, get_jdk
from buildkit.java.repair import MANIFEST, write_jar
from buildkit.sandbox.test import SmokeResult

_BUILDER = "org.bytedeco.javacpp.tools.Builder"
_LEGAL = ("licenses", "sboms")


@dataclass(frozen=True)
class Bindings:
    """The released JavaCPP classes that call a library, as a recipe names them for `--jar`."""

    artifact: str
    """The jar that has them, as GROUP:ARTIFACT:VERSION."""
    java_class: str
    """The one whose annotations name the headers and the library."""
    headers: tuple[str, ...] = ("include",)
    """Folders in the library's output folder."""
    libraries: str = "lib"
    extension: str = ""
    """What follows the platform in the classifier, such as -avx2."""
    presets: tuple[str, ...] = ()
    """GROUP:ARTIFACT of the dependencies whose own native libraries it runs with."""


@dataclass(frozen=True)
class JavaClasses:
    """The classes that `Bindings` names, fetched with all that they need."""

    bindings: Bindings
    artifact: Coordinates
    platform: str
    presets: tuple[Coordinates, ...]
    """The classifier jars that go with ours."""
    class_path: tuple[Path, ...]
    jdk: Jdk

    @property
    def native_artifact(self) -> Coordinates:
        """The official jar of native libraries, in place of which ours is used."""
        return replace(self.artifact, classifier=self.platform + self.bindings.extension)

    @property
    def preset_jars(self) -> list[Path]:
        names = [f"{each.group}.{each.file_name}" for each in self.presets]
        return [jar for jar in self.class_path if jar.name in names]


@dataclass(frozen=True)
class BuiltJar:
    """The jar that `--jar` made, and the lines by which a Java project uses it."""

    path: Path
    artifact: Coordinates
    """With a classifier of its own, so that installing it leaves the official jar alone."""
    presets: tuple[Coordinates, ...]
    audit: ArtifactReport
    test: SmokeResult | None

    @property
    def install_command(self) -> str:
        """The command that puts it into the local Maven repository."""
        ours = self.artifact
        options = {"file": self.path, "groupId": ours.group, "artifactId": ours.artifact}
        options |= {"version": ours.version, "classifier": ours.classifier, "packaging": "jar"}
        words = (f"-D{key}={value}" for key, value in options.items())
        return shlex.join(["mvn", "install:install-file", *words, "-DgeneratePom=false"])

    @property
    def maven_dependencies(self) -> list[str]:
        """The <dependency> elements for a pom."""
        return [each.as_dependency for each in (self.artifact, self._classes, *self.presets)]

    @property
    def gradle_dependencies(self) -> list[str]:
        """The lines for Gradle, in Groovy or Kotlin. Ours comes first, and so wins."""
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


def fetch_classes(context: Context, bindings: Bindings, arch: str) -> JavaClasses:
    """Fetch a JDK, the classes, and their presets' native libraries for this processor."""
    platform = nd4j.platform_name(arch)
    artifact, jdk = replace(Coordinates.parse(bindings.artifact), alone=True), get_jdk(context)
    jars = fetch_jars(context, [artifact], platform)
    if not any(_has_class(jar, bindings.java_class) for jar in jars):
        raise InputError(
            f"{artifact} has no class {bindings.java_class}, so the recipe does not fit it.",
            "Build the recipe's own release, or leave out --jar.",
        )
    found = (find_fetched(jars, *name.split(":")) for name in bindings.presets)
    if presets := tuple(replace(each, classifier=platform) for each in found if each):
        jars = fetch_jars(context, [artifact, *presets], platform)
    return JavaClasses(bindings, artifact, platform, presets, tuple(jars), jdk)


def _has_class(jar: Path, name: str) -> bool:
    with open_zip(jar) as archive:
        return f"{name.replace('.', '/')}.class" in archive.members


def javacpp_command(
    java: JavaClasses, library: Path, compiler: Path, work: Path, prefix_map: Mapping[Path, str]
) -> list[str | Path]:
    """Return the command by which JavaCPP writes the JNI code and compiles it into `work`/jni.

    `library` is the folder of the built library. JavaCPP splits paths at ':', so it must have none.
    """
    bindings = java.bindings
    # A preset's jar has the headers and libraries that the classes inherit from it.
    presets = [
        "/".join(["", *it.group.split("."), it.artifact, java.platform]) for it in java.presets
    ]
    properties = {
        "compiler": compiler,
        "includepath": os.pathsep.join(str(library / each) for each in bindings.headers),
        "linkpath": library / bindings.libraries,
        "includeresource": os.pathsep.join(f"{each}/include/" for each in presets),
        "linkresource": os.pathsep.join(f"{each}/" for each in presets),
    }
    command: list[str | Path] = [java.jdk.home / "bin/java", *QUICK_START, f"-Duser.home={work}"]
    command += ["-cp", os.pathsep.join(map(str, java.class_path)), _BUILDER, "-d", work / "jni"]
    command += ["-properties", java.platform]
    command += [f"-Dplatform.{key}={value}" for key, value in properties.items() if value]
    for path, name in prefix_map.items():
        command += ["-Xcompiler", f"-ffile-prefix-map={path}={name}"]
    return [*command, bindings.java_class]


def pack_jar(java: JavaClasses, jni: Path, library: Path, work: Path) -> Path:
    """Write into `work` a jar of the JNI library, what it needs of `library`, and the licences."""
    official, folders = java.native_artifact, [library / java.bindings.libraries]
    # A process holds one library of each name, so what a preset's jar has is left to that.
    in_presets = {each.name for jar in java.preset_jars for each in read_artifact(jar).binaries}
    natives = closure(
        [jni],
        lambda name, _: find_library(name, folders),
        skip=lambda name: name in in_presets or cuda_library(name),
    )
    package = java.bindings.java_class.rpartition(".")[0].replace(".", "/")
    files = {f"{package}/{official.classifier}/{file.name}": file for file in natives}
    legal = (each for name in _LEGAL for each in (library / name).rglob("*") if each.is_file())
    files |= {f"META-INF/{each.relative_to(library)}": each for each in legal}
    (manifest := work / "manifest").write_text("Manifest-Version: 1.0\nCreated-By: buildkit\n")
    write_jar(jar := work / official.file_name, files | {MANIFEST: manifest})
    return jar
