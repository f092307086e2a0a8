"""Real javac, Maven and JavaCPP, for tiny generated JNI projects."""

import os
import subprocess
import zipfile
from hashlib import sha256

from filelock import FileLock
from platformdirs import user_cache_path

from buildkit import Context
from buildkit.java.jdk import QUICK_START, Coordinates, fetch_jars, find_maven, get_jdk
from tests.support.projects import write_tree

JAVACPP = Coordinates("org.bytedeco", "javacpp", "1.5.7")
OPENBLAS = Coordinates("org.bytedeco", "openblas", "0.3.19-1.5.7")
# Apart from the user's own, which must not get our stand-ins.
REPOSITORY = user_cache_path("buildkit-tests") / "maven"


def maven_environment():
    """The machine's Maven, or else conda-forge's, on PATH."""
    program, env = find_maven(Context())
    options = [env["MAVEN_OPTS"], f"-Dmaven.repo.local={REPOSITORY}"]
    return env | {"PATH": f"{program.parent}:{env['PATH']}", "MAVEN_OPTS": " ".join(options)}


def released(*wanted):
    return fetch_jars(Context(), wanted, "linux-x86_64")


def javac(folder, sources, class_path=()):
    """The class files, by their names in a jar."""
    write_tree(folder / "java", sources)
    command = [get_jdk(Context()).home / "bin/javac", *(f"-J{each}" for each in QUICK_START)]
    command += ["--release", "11", "-proc:none", "-d", folder / "classes"]
    command += ["-cp", os.pathsep.join(map(str, [*class_path, folder]))]
    subprocess.run([*command, *(folder / "java" / name for name in sources)], check=True)
    classes = (folder / "classes").rglob("*.class")
    return {str(each.relative_to(folder / "classes")): each.read_bytes() for each in classes}


def write_jar(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as jar:
        for name, content in files.items():
            jar.writestr(name, content)
    return path


def version_for(*contents):
    """Maven and buildkit keep jars by version, so it follows from what is in them."""
    return f"0.0-{sha256(repr(contents).encode()).hexdigest()[:8]}"


def publish(artifact, dependencies, make_files, repository=REPOSITORY):
    """Lay a jar and its pom into a Maven repository, unless they are there."""
    folder = repository.joinpath(*artifact.group.split("."), artifact.artifact, artifact.version)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (pom := (folder / artifact.file_name).with_suffix(".pom")).exists():
            write_jar(folder / artifact.file_name, make_files())
            pom.write_text(
                f"<project><modelVersion>4.0.0</modelVersion><groupId>{artifact.group}</groupId>"
                f"<artifactId>{artifact.artifact}</artifactId><version>{artifact.version}</version>"
                f"<dependencies>{''.join(each.as_dependency for each in dependencies)}"
                "</dependencies></project>"
            )
