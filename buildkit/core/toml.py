"""Read TOML files into typed models. Errors name the file, the line and the nearest valid key."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from buildkit.core.errors import InputError, suggest
from buildkit.core.files import expand_home, parse_toml, read_text

_KEY_PART = re.compile(r""""([^"]*)"|'([^']*)'|([\w-]+)""")
_HEADER = re.compile(r"\s*(\[\[?)([^\]=]+)\]")


def _normalize(key: str) -> str:
    return key.lower().replace("-", "_")


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _one_line(value: str) -> str:
    if re.search(r"[\x00-\x1f\x7f]", value):
        raise ValueError("must not hold line breaks or other control characters")
    return value


def _relative_to_file(path: Path, info: ValidationInfo) -> Path:
    _one_line(str(path))
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return folder / expand_home(path)


AnyCase = BeforeValidator(_lower)
Line = Annotated[str, AfterValidator(_one_line)]
LocalPath = Annotated[Path, AfterValidator(_relative_to_file)]


class Table(BaseModel):
    """A TOML table. Keys may be in any letter case, with dashes or underscores."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        table: dict[str, Any] = {}
        for key, value in data.items():
            name = _normalize(key)
            if name not in cls.model_fields:
                details = {"key": key, "fix": suggest(name, cls.model_fields)}
                raise PydanticCustomError("bad_key", "unknown key", details)
            if name in table:
                details = {"key": key, "fix": "Keep one of the two."}
                raise PydanticCustomError("bad_key", "repeated key", details)
            table[name] = value
        return table


T = TypeVar("T", bound=Table)


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file, however it was saved. Invalid TOML raises InputError."""
    try:
        return parse_toml(read_text(path), path)
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}.", "Correct that line.") from error


def load(model: type[T], path: Path, *, newest_format: int) -> T:
    """Read a file into `model`. Relative paths in it start at the file's folder."""
    data = read_toml(path)
    stated = next((value for key, value in data.items() if _normalize(key) == "format"), 1)
    if isinstance(stated, int) and stated > newest_format:
        raise InputError(
            f"{locate(path, ['format'])}: format {stated} is newer than this buildkit reads.",
            "Upgrade buildkit.",
        )
    try:
        return model.model_validate(data, context={"folder": path.absolute().parent})
    except ValidationError as error:
        raise _as_input_error(error.errors()[0], path) from None


def overlay(base: T, changes: Table) -> T:
    """Return `base` with every key that `changes` states. Tables merge; other values replace."""
    update: dict[str, Any] = {}
    for name in changes.model_fields_set & type(base).model_fields.keys():
        old, new = getattr(base, name), getattr(changes, name)
        if isinstance(old, Table) and isinstance(new, Table):
            new = overlay(old, new)
        elif isinstance(old, dict) and isinstance(new, dict):
            new = old | new
        update[name] = new
    return base.model_copy(update=update)


def locate(path: Path, key: Sequence[str | int]) -> str:
    """Return `file:line` of a key, or else of the nearest table around it."""
    wanted = [_normalize(part) for part in key if isinstance(part, str)]
    skip = next((part for part in key if isinstance(part, int)), 0)
    best, best_depth = str(path), 0
    table: list[str] = []
    entries: dict[tuple[str, ...], int] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if header := _HEADER.match(line):
            here = table = _key_parts(header[2])
            if header[1] == "[[":
                entries[tuple(table)] = entries.get(tuple(table), -1) + 1
        elif "=" in line and not line.lstrip().startswith("#"):
            here = table + _key_parts(line.partition("=")[0])
        else:
            continue
        in_other_entry = entries.get(tuple(table), skip) != skip
        depth = min(len(here), len(wanted))
        if here[:depth] == wanted[:depth] and depth > best_depth and not in_other_entry:
            best, best_depth = f"{path}:{number}", depth
    return best


def _key_parts(dotted: str) -> list[str]:
    return [_normalize("".join(groups)) for groups in _KEY_PART.findall(dotted)]


def _as_input_error(error: ErrorDetails, path: Path) -> InputError:
    details = error.get("ctx", {})
    key = [*error["loc"], details["key"]] if error["type"] == "bad_key" else [*error["loc"]]
    name = ".".join(part for part in key if isinstance(part, str) and part != "[key]")
    where = locate(path, key)
    if error["type"] == "bad_key":
        return InputError(f"{where}: {error['msg']} '{name}'.", details["fix"])
    if error["type"] == "missing":
        return InputError(f"{where}: the key '{name}' is missing.", "Add it.")
    if error["type"] == "literal_error" and (choices := re.findall(r"'(.*?)'", error["msg"])):
        value = str(error["input"])
        return InputError(f"{where}: '{name}' cannot be '{value}'.", suggest(value, choices))
    reason = error["msg"].removeprefix("Value error, ").replace("a valid tuple", "a list")
    reason = re.sub(r"a valid dictionary.*", "a table", reason)
    return InputError(f"{where}: bad value for '{name}': {reason}.", "Correct that line.")
