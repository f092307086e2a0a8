"""Turn results into JSON, and read and write the JSON files that carry a format version.

buildkit.lock is TOML, and `lockfile` reads it. This module is on the audit's path, so it imports
nothing heavy.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from buildkit.core.errors import InputError
from buildkit.core.files import parse_json, read_text
from buildkit.core.redaction import redact

T = TypeVar("T")


class JsonModel:
    """A base for dataclasses that gives them `to_json`."""

    JSON_FIELDS: ClassVar[tuple[str, ...]] = ()
    """The attributes to show, in order, if not all the dataclass's fields.

    Properties may be among them. A dotted path such as "plan.profile" is shown as "profile".
    """

    def to_json(self) -> dict[str, Any]:
        """Return the object as `--format json` prints it."""
        return _object_to_json(self)


def json_fields(model: type[Any]) -> dict[str, str]:
    """Return the keys of a dataclass's JSON, in order, each with the attribute that it shows."""
    paths = getattr(model, "JSON_FIELDS", ()) or [each.name for each in fields(model)]
    return {path.rpartition(".")[2]: path for path in paths}


def to_json(value: Any) -> Any:
    """Convert dataclasses, pydantic models, tuples and paths, at any depth, to JSON's own types."""
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, list | tuple):
        return [to_json(each) for each in value]
    if isinstance(value, Mapping):
        return {key: to_json(each) for key, each in value.items()}
    if hasattr(value, "to_json"):
        return value.to_json()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    return _object_to_json(value) if is_dataclass(value) else value


def _object_to_json(value: object) -> dict[str, Any]:
    return {key: to_json(attrgetter(path)(value)) for key, path in json_fields(type(value)).items()}


class NewerFormatError(InputError):
    """A later release of buildkit wrote the file."""


@dataclass(frozen=True)
class RecordFormat:
    """One kind of JSON file. Its `schema` key holds the version of its format."""

    description: str
    """For the message about another file, such as "the record of a bundle"."""
    command: str
    """The command that writes it."""
    version: int = 1
    indent: int = 1

    def read(self, path: Path, parse: Callable[[dict[str, Any]], T]) -> T:
        """Return what `parse` makes of the file's object, or fail if it is newer or malformed.

        `parse` may trust the object's shape: any error from a wrong key, type or value is reported
        as a malformed file.
        """
        try:
            stored = parse_json(read_text(path), path)
            if stored["schema"] > self.version:
                raise NewerFormatError(
                    f"{path} is newer than this buildkit reads.", "Upgrade buildkit."
                )
            return parse(stored)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise InputError(
                f"{path} is not {self.description}.",
                f"Use one that 'buildkit {self.command}' wrote, or move it away.",
            ) from None

    def dumps(self, content: Mapping[str, Any]) -> str:
        """Return the file's text, with no login or token in any address."""
        return redact(json.dumps({"schema": self.version, **content}, indent=self.indent)) + "\n"


REPORT = RecordFormat("the report of a build", "wheel")
WHEELHOUSE = RecordFormat("the record of a wheelhouse", "wheelhouse")
WHEELHOUSES = replace(WHEELHOUSE, version=2)
"""The wheelhouse.json of several targets. One target's keeps version 1, which any release reads."""
BUNDLE = RecordFormat("the record of a bundle", "bundle", indent=2)


def buildkit_version() -> str:
    from importlib import metadata

    return metadata.version("buildkit-ml")
