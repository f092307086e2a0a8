"""Get a JDK, compile small Java programs with it, and fetch jars with Maven.

The JDK comes from conda-forge or is installed. Maven runs as a program, so settings.xml applies.
"""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from buildkit.core import process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import data_folder, expand_home, file_digest, read_text, text_if_readable
from buildkit.core.ledger import Input, Ledger
from buildkit.core.redaction import redact
from buildkit.network import conda, settings

DEFAULT_JAVA = 21
OLDEST_JAVA = 8
QUICK_START = ("-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData")
"""Options for a JVM that lives a few seconds."""

_COORDINATES = re.compile(r"(\w[\w.-]*):(\w[\w.-]*):(\w[\w.+-]*)(?::(\w[\w.-]*))?", re.ASCII)
_COPY = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"
_POM = """\
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>buildkit</groupId><artifactId>class-path</artifactId><version>1</version>
  <dependencies>{}</dependencies>
</project>
"""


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


@dataclass(frozen=True)
class Coordinates:
    """Maven's name for a jar. No part has a character that is syntax to XML or to a shell."""

    group: str
    artifact: str
    version: str
    classifier: str | None = None
    alone: bool = False
    """Without the classifier jar of its own that its pom may bring."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := _COORDINATES.fullmatch(text)):
            raise InputError(
                f"'{text}' does not name a jar.", "Write GROUP:ARTIFACT:VERSION[:CLASSIFIER]."
            )
        return cls(match[1], match[2], match[3], match[4])

    def __str__(self) -> str:
        return ":".join(filter(None, (self.group, self.artifact, self.version, self.classifier)))

    @property
    def file_name(self) -> str:
        return "-".join(filter(None, (self.artifact, self.version, self.classifier))) + ".jar"

    @property
    def as_dependency(self) -> str:
        """The <dependency> element for a pom."""
        parts = {"groupId": self.group, "artifactId": self.artifact, "version": self.version}
        parts |= {"classifier": self.classifier} if self.classifier else {}
        if self.alone:
            itself = _elements(groupId=self.group, artifactId=self.artifact)
            parts["exclusions"] = _elements(exclusion=itself)
        return _elements(dependency=_elements(**parts))


def _elements(**parts: str) -> str:
    return "".join(f"<{tag}>{text}</{tag}>" for tag, text in parts.items())


def fetch_jars(context: Context, wanted: Sequence[Coordinates], platform: str) -> list[Path]:
    """Fetch jars and all that they need to run. Each file's name starts with its group and a dot.

    Of JavaCPP's native libraries, only those for `platform` are fetched.
    """
    group, wanted = " ".join(map(str, wanted)), list(wanted)

    def fill(entry: Path, pins: Sequence[Input]) -> list[Input]:
        context.require_network(group)
        context.step(f"Fetching {group} with Maven", phase="fetching")
        options = [f"-DoutputDirectory={entry}", f"-Djavacpp.platform={platform}"]
        options += ["-DincludeScope=runtime", "-Dmdep.prependGroupId=true"]
        with context.scratch() as project:
            dependencies = "".join(each.as_dependency for each in wanted)
            (project / "pom.xml").write_text(_POM.format(dependencies))
            program, env = find_maven(context)
            result = process.run([program, "-B", "-q", *options, _COPY], env=env, cwd=project)
        if not result.ok:
            errors = re.findall(r"\[ERROR\] (.*\S)", result.output)[:1] or [result.tail(5)]
            raise UnavailableError(
                f"Maven cannot get {group}:\n{redact(errors[0])}",
                "Check that it is published, and the mirrors and proxies in ~/.m2/settings.xml.",
            )
        return [
            Input("maven", group, jar.name, "", file_digest(jar)) for jar in entry.glob("*.jar")
        ]

    name = f"maven-{wanted[0].artifact}-{fingerprint(wanted, platform)}"
    return sorted(context.pinned("downloads", name, ("maven", group), fill).glob("*.jar"))


def find_fetched(jars: Sequence[Path], group: str, artifact: str) -> Coordinates | None:
    """Return the coordinates, with the version that Maven chose, of one of the fetched `jars`."""
    name = re.compile(rf"{re.escape(group)}\.{re.escape(artifact)}-(\d.*)\.jar")
    versions = [match[1] for jar in jars if (match := name.fullmatch(jar.name))]
    # Any longer one ends in a classifier.
    return Coordinates(group, artifact, min(versions, key=len)) if versions else None


def find_maven(context: Context) -> tuple[Path, dict[str, str]]:
    """Return the mvn program, and the environment to run it in.

    The user's own comes first, since it may have the settings and certificates of their company.
    """
    env = dict(os.environ)
    options = [*QUICK_START]
    if found := shutil.which("mvn"):
        program = Path(found)
    else:
        unpinned = replace(context, ledger=Ledger())  # only what it fetches shapes a result
        jdk = get_jdk(unpinned)
        program, env["JAVA_HOME"] = Path(str(jdk.prefix), "bin/mvn"), str(jdk.home)
        env["PATH"] = os.pathsep.join(filter(None, (env.get("PATH"), process.SYSTEM_PATH)))
        # mvn splits its options at spaces, which the cache's path may have.
        store = f'"-Djavax.net.ssl.trustStore={_trust_store(unpinned)}"'
        env["JDK_JAVA_OPTIONS"] = f"{store} {env.get('JDK_JAVA_OPTIONS', '')}"
    return program, env | {"MAVEN_OPTS": env.get("MAVEN_OPTS") or " ".join(options)}


def _trust_store(context: Context) -> Path:
    """Return a Java key store with the certificate authorities that buildkit trusts."""
    bundle = settings.environment(context)["SSL_CERT_FILE"]

    def fill(entry: Path) -> None:
        java, classes = get_jdk(context).home / "bin/java", own_program(context, "TrustStore")
        result = process.run([java, "-cp", classes, "TrustStore", bundle, entry / "cacerts"])
        if not result.ok:
            raise UnavailableError(
                f"Java cannot read the trusted certificates:\n{result.tail(3)}",
                "Install Maven, and buildkit will use that.",
            )

    return context.cached("tools", f"java-certificates-{Path(bundle).stem}", fill) / "cacerts"
