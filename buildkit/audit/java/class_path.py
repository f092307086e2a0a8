"""All the jars of one audit, as one JVM would see them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from buildkit.audit.java import nd4j
from buildkit.binary import Artifact, Binary
from buildkit.binary.java import parse_properties
from buildkit.binary.loader import Link

_POM = re.compile(r"META-INF/maven/([^/]+)/([^/]+)/pom\.properties")


@dataclass(frozen=True)
class Resource:
    name: str
    jar: Artifact
    path: str
    text: str = ""


class ClassPath:
    def __init__(self, artifacts: Iterable[Artifact] = ()) -> None:
        self.jars = [artifact for artifact in artifacts if artifact.kind == "jar"]

    def find_class(self, name: str) -> Resource | None:
        file = f"{name.replace('.', '/')}.class"
        holders = (jar for jar in self.jars if file in jar.java.resources)
        return next((Resource(file, jar, jar.java.resources[file]) for jar in holders), None)

    def texts(self, name: str) -> list[Resource]:
        return [each for each in self._texts if each.name == name]

    def natives(self, library: str) -> list[Resource]:
        """The JNI libraries whose name fits a pattern, for every system."""
        pattern = re.compile(rf".*/(?:lib)?{library}\.(?:so|dll|dylib)")
        return [each for each in self._relevant if pattern.fullmatch(each.name)]

    def preset_class(self, preset: str) -> Resource | None:
        pattern = re.compile(rf"org/bytedeco/(?:{preset}/.*|javacpp/{preset})\.class")
        return next((each for each in self._relevant if pattern.fullmatch(each.name)), None)

    def versions(self, group: str) -> list[tuple[str, str, Resource]]:
        """The name and version of each Maven artifact in a group, and the file that says so."""
        return [
            (match[2], version, each)
            for each in self._texts
            if (match := _POM.fullmatch(each.name)) and match[1] == group
            if (version := parse_properties(each.text).get("version"))
        ]

    def version_of(self, group: str, artifact: str) -> str | None:
        return next(
            (version for name, version, _ in self.versions(group) if name == artifact), None
        )

    @cached_property
    def is_assembled(self) -> bool:
        """False for one published jar, or classifier jars alone, which lack the rest by design."""
        classes = [
            self.find_class(nd4j.LOADER_CLASS) or self.version_of("org.bytedeco", "javacpp"),
            self.find_class(nd4j.API_CLASS),
            *(self.find_class(backend.main_class) for backend in nd4j.BACKENDS),
            *(self.preset_class(backend.preset) for backend in nd4j.BACKENDS),
        ]
        has_natives = any(self.natives(backend.jni) for backend in nd4j.BACKENDS)
        return sum(map(bool, classes)) + has_natives > 1

    def preloads(self, link: Link) -> bool:
        """Whether the JVM has the library, or JavaCPP loads it first from whichever jar has it."""
        requester = link.requester
        if link.name == "libjvm.so":
            return True
        if not nd4j.UNPACKED_BY_JAVACPP.search(requester.path):
            return False
        return any(
            self.holds(name, requester.elf.machine)
            for name in (link.name, nd4j.LINKED_BY_JAVACPP.get(link.name, link.name))
        )

    def is_spare(self, library: Binary) -> bool:
        """Whether it is a preset's binding that ND4J brings along, and starts without."""
        return "org/bytedeco/" in library.path and any(
            re.fullmatch(backend.spare, library.name) and self.natives(backend.jni)
            for backend in nd4j.BACKENDS
        )

    def holds(self, library: str, machine: str) -> bool:
        return (library, machine) in self._libraries

    @cached_property
    def _libraries(self) -> set[tuple[str, str]]:
        return {
            (name, binary.elf.machine)
            for jar in self.jars
            for binary in jar.binaries
            if nd4j.UNPACKED_BY_JAVACPP.search(binary.path) and binary.elf.libc != "other"
            for name in (binary.name, binary.elf.soname or binary.name)
        }

    @cached_property
    def _texts(self) -> list[Resource]:
        return [
            Resource(n, jar, path, text) for jar in self.jars for n, path, text in jar.java.texts
        ]

    @cached_property
    def _relevant(self) -> list[Resource]:
        return [
            Resource(name, jar, path)
            for jar in self.jars
            for name, path in jar.java.resources.items()
            if "jni" in name or name.startswith("org/bytedeco/")
        ]
