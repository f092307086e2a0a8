"""Read what a jar puts on the class path: its classes, resources and settings files."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from buildkit.binary.zips import Zip, open_zip

_CLASS_FOLDER = re.compile(r"^(?:(?:BOOT|WEB)-INF/classes/|META-INF/versions/\d+/)")
# Service providers, settings at the root of the class path, and Maven's record of each artifact.
_SETTINGS_FILE = re.compile(
    r"META-INF/services/[^/]+|[^/]+\.properties|META-INF/maven/[^/]+/[^/]+/pom\.properties"
)
_LONGEST_TEXT = 1 << 16
# The class is all before the last part. Within a part, _0 to _3 are escapes, and __ ends the name.
_JNI_FUNCTION = re.compile(r"Java_((?:[^_]|_(?!_[^01]|_$))+)_(?![0-3])(?:[^_]|_[01])+(?:__.*)?")
_JNI_ESCAPE = re.compile(r"_(?:0([0-9a-f]{4})|(1))?")
_PROPERTY = re.compile(r"([^=:\s]+)\s*[=:]?\s*(.*)")


@dataclass(frozen=True)
class JavaFacts:
    """What a class loader would find in a jar, and in those nested in it as for Spring Boot."""

    resources: dict[str, str] = field(default_factory=dict)
    """The path in the input of each name that a class loader would find."""
    texts: list[tuple[str, str, str]] = field(default_factory=list)
    """The name, path and text of each copy of a settings file."""

    def add(self, archive: Zip, prefix: str) -> None:
        """Add the members of a jar, whose paths in the input start with `prefix`."""
        for member in archive.members:
            name = _CLASS_FOLDER.sub("", member)
            self.resources.setdefault(name, prefix + member)
            if _SETTINGS_FILE.fullmatch(name):
                start = next(archive.chunks(member), b"")[:_LONGEST_TEXT]
                self.texts.append((name, prefix + member, start.decode("latin-1")))


def jni_classes(exports: Iterable[str]) -> Iterator[str]:
    """Yield the outermost class of each native method among a library's exports."""

    def unescaped(escape: re.Match[str]) -> str:
        return chr(int(escape[1], 16)) if escape[1] else "_" if escape[2] else "."

    for symbol in sorted(exports):
        if match := _JNI_FUNCTION.fullmatch(symbol):
            yield _JNI_ESCAPE.sub(unescaped, match[1]).partition("$")[0]


def has_constant(jar: Path, texts: Iterable[str]) -> bool:
    """Whether some class holds one of these as a whole string, in its code or an annotation."""
    entries = [b"\1" + len(raw).to_bytes(2, "big") + raw for raw in map(str.encode, texts)]
    with open_zip(jar) as archive:
        classes = (archive.read(name) for name in archive.members if name.endswith(".class"))
        return any(entry in content for content in classes for entry in entries)


def parse_properties(text: str) -> dict[str, str]:
    """Parse a .properties file, but for escapes, which class names and versions do not need."""
    return {m[1]: m[2].strip() for line in _logical_lines(text) if (m := _PROPERTY.match(line))}


def parse_providers(text: str) -> list[str]:
    """Return the classes that a file under META-INF/services lists."""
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
