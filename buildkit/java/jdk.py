"""A JDK from conda-forge or one that is installed, and the compiling of small Java programs."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from buildkit.core import process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError
from buildkit.core.files import data_folder, expand_home, read_text, text_if_readable
from buildkit.network import conda

DEFAULT_JAVA = 21
OLDEST_JAVA = 8
QUICK_START = ("-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData")
"""Options for a JVM that lives a few seconds."""


@dataclass(frozen=True)
class Jdk:
    """A JDK or JRE on this machine."""

    home: Path
    version: int
    prefix: Path | None = None
    """The conda environment around it, which has the libraries that it needs."""


def get_jdk(context: Context, wanted: str | Path | None = None, arch: str = "x86_64") -> Jdk:
    """Return the JDK of the major version `wanted`, fetching it, or the one in that folder."""
    if not re.fullmatch(r"\d+", version := str(wanted or DEFAULT_JAVA)):
        return _installed(expand_home(version).resolve())
    if int(version) < OLDEST_JAVA:
        raise InputError(f"Java {version} is too old.", f"Name {OLDEST_JAVA} or a later version.")
    # Maven is small, and an environment of its own would hold a second JDK.
    maven = ["maven"] if (int(version), arch) == (DEFAULT_JAVA, "x86_64") else []
    prefix = conda.environment(
        context, f"java-{version}", [f"openjdk={version}", *maven], arch=arch
    )
    home = prefix / "lib/jvm"
    return Jdk(home if home.is_dir() else prefix, int(version), prefix)


def _installed(home: Path) -> Jdk:
    stated = re.search(r'JAVA_VERSION="(?:1\.)?(\d+)', text_if_readable(home / "release"))
    if not (stated and (home / "bin/java").is_file()):
        raise InputError(
            f"{home} is neither a version of Java nor a folder with bin/java and a file 'release'.",
            f"Write --java {DEFAULT_JAVA}, or name what JAVA_HOME names on the target.",
        )
    return Jdk(home, int(stated[1]))


def compile_java(
    context: Context, source: Path, class_path: Sequence[Path], version: int, folder: Path
) -> process.Completed:
    """Compile a source file into `folder`, for a JVM of that version."""
    jdk = get_jdk(context, str(max(version, DEFAULT_JAVA)))
    options = [*(f"-J{option}" for option in QUICK_START), "--release", str(version)]
    options += ["-Xlint:-options", "-proc:none", "-encoding", "UTF-8"]
    search = os.pathsep.join(map(str, [*class_path, folder]))
    return process.run([jdk.home / "bin/javac", *options, "-cp", search, "-d", folder, source])


def own_program(context: Context, name: str) -> Path:
    """Compile one of the programs in toolchains/java, and return its folder of classes."""
    source = data_folder("toolchains") / "java" / f"{name}.java"

    def fill(entry: Path) -> None:
        result = compile_java(context, source, (), OLDEST_JAVA, entry)
        if not result.ok:
            raise InputError(
                f"javac fails on {source}:\n{result.tail()}", "Install buildkit again."
            )

    get_jdk(context)  # so that the ledger has the same inputs whether or not this is cached
    return context.cached("tools", f"java-{name}-{fingerprint(read_text(source))}", fill)
