"""What a jar puts on the class path."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from buildkit.binary.zips import Zip

_CLASS_FOLDER = re.compile(r"^(?:(?:BOOT|WEB)-INF/classes/|META-INF/versions/\d+/)")
_WORTH_READING = re.compile(
    r"META-INF/services/org\.nd4j\.[^/]+|nd4j-[^/]+\.properties"
    r"|META-INF/maven/org\.(?:bytedeco|nd4j)/[^/]+/pom\.properties"
)
_LONGEST_TEXT = 1 << 16
_PROPERTY = re.compile(r"([^=:\s]+)\s*[=:]?\s*(.*)")


@dataclass(frozen=True)
class JavaFacts:
    resources: Mapping[str, str] = field(default_factory=dict)
    """The path in the input of each name that a class loader would find."""
    texts: tuple[tuple[str, str, str], ...] = ()
    """The name, path and text of each copy of ND4J's and JavaCPP's settings."""


class JavaReader:
    """Gathers a jar and those nested in it, as Spring Boot and servlet containers do."""

    def __init__(self) -> None:
        self._resources: dict[str, str] = {}
        self._texts: list[tuple[str, str, str]] = []

    def add(self, archive: Zip, prefix: str) -> None:
        for member in archive.members:
            name = _CLASS_FOLDER.sub("", member)
            self._resources.setdefault(name, prefix + member)
            if _WORTH_READING.fullmatch(name):
                start = next(archive.chunks(member), b"")[:_LONGEST_TEXT]
                self._texts.append((name, prefix + member, start.decode("latin-1")))

    def facts(self) -> JavaFacts:
        return JavaFacts(self._resources, tuple(self._texts))


def parse_properties(text: str) -> dict[str, str]:
    """A .properties file, but for escapes, which class names and versions do not need."""
    return {m[1]: m[2].strip() for line in _logical_lines(text) if (m := _PROPERTY.match(line))}


def parse_providers(text: str) -> list[str]:
    """The classes in a file under META-INF/services."""
    return [name for line in text.splitlines() if (name := line.partition("#")[0].strip())]


def _logical_lines(text: str) -> Iterator[str]:
    pending = ""
    for line in map(str.lstrip, re.split(r"\r\n?|\n", text)):
        if pending or not line.startswith(("#", "!")):
            pending += line.removesuffix("\\")
            if not line.endswith("\\"):
                yield pending
                pending = ""
    yield pending
