"""The settings in a project's pyproject.toml: [tool.buildkit], whose keys are the long options."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from buildkit.builder.settings import ONE_BUILD_EACH, OPTIONS, RUN_OPTIONS, Option, Settings
from buildkit.builder.source.archives import read_top_file
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import decode_text, expand_home
from buildkit.core.limits import parse_toml
from buildkit.core.toml import locate, read_toml

BUILD_AND_TEST = frozenset(
    {"defines", "config_settings", "environment", "native_libraries", "tuning"}
    | {"test_command", "requirements"}
)
"""All that a downloaded project may set. The rest says where things go and come from."""

_OPTIONS = OPTIONS | RUN_OPTIONS
_KEYS = {
    flag.removeprefix("--"): name
    for name, option in _OPTIONS.items()
    for flag in option.usage.split()
    if flag.startswith("--")
}
_ELSEWHERE = {"test-requires": "with", "environment": "env"}  # cibuildwheel's names
_NAMES_A_SERVER = re.compile(
    r"(?i)(PIP|UV|CONDA|CONAN|S?CCACHE|DISTCC|BUILDKIT|RUSTUP|CARGO_(REGISTR\w+|SOURCE|HTTP|NET))_"
    r"|GIT_(CONFIG|SSH|SSL)|\w+_PROXY$"
)


@dataclass(frozen=True)
class Pyproject:
    data: Mapping[str, Any]
    shown_as: str
    folder: Path | None
    """None if it is in an archive."""
    is_own: bool = False
    """A downloaded one is not the user's to correct, and has less say."""

    @classmethod
    def of_own(cls, folder: Path) -> "Pyproject":
        file = folder / "pyproject.toml"
        return cls(read_toml(file) if file.is_file() else {}, str(file), folder, is_own=True)

    @classmethod
    def of_downloaded(cls, origin: Path, name: str) -> "Pyproject":
        """`origin` is a folder or an sdist."""
        shown_as, data = f"The pyproject.toml of {name}", {}
        if origin.is_dir():
            return cls(cls.of_own(origin).data, shown_as, origin)
        with suppress(ValueError):  # it is reported once it is unpacked
            data = parse_toml(decode_text(read_top_file(origin, "pyproject.toml")), shown_as)
        return cls(data, shown_as, None)

    def table(self, *keys: str) -> Mapping[str, Any]:
        table = self.data
        for key in keys:
            if not isinstance(table := table.get(key, {}), dict):
                raise self.error(keys, f"'{key}' must be a table.")
        return table

    def error(
        self, keys: Sequence[str], fault: str, cure: str = "Correct that line."
    ) -> InputError:
        where = locate(Path(self.shown_as), keys) if self.is_own else self.shown_as
        return InputError(f"{where}: {fault}", cure)


def options_in(folder: Path) -> dict[str, Any]:
    """What the user's own project sets beyond `BUILD_AND_TEST`, as if from the command line."""
    pyproject = Pyproject.of_own(folder)
    stated = (_read(pyproject, key) for key in pyproject.table("tool", "buildkit"))
    return {name: value for name, value in stated if name not in BUILD_AND_TEST}


def with_own_settings(context: Context, settings: Settings, pyproject: Pyproject) -> Settings:
    """What the user has set wins: a list as a whole, and a table key by key."""
    changes: dict[str, Any] = {}
    for key in pyproject.table("tool", "buildkit"):
        try:
            name, value = _read(pyproject, key)
        except InputError as error:
            if pyproject.is_own:
                raise
            context.warn(f"{error.cause} It is ignored.")  # perhaps it is for a later buildkit
            continue
        if name not in BUILD_AND_TEST:
            _warn_if_downloaded(context, pyproject, f"'{key}'")
        elif isinstance(value, bool):
            changes[name] = getattr(settings, name) and not value
        else:
            value = collect(value) if (collect := OPTIONS[name].collect) else value
            value, given = permitted(context, pyproject, name, value), getattr(settings, name)
            changes[name] = (
                {**value, **(given or {})} if isinstance(value, dict) else given or value
            )
    return replace(settings, **changes)


def permitted(context: Context, pyproject: Pyproject, name: str, value: Any) -> Any:
    """The value of a setting, without the servers and files that a downloaded project names."""
    if pyproject.is_own or name not in ("environment", "requirements"):
        return value
    is_barred = _NAMES_A_SERVER.match if name == "environment" else _is_not_from_index
    for each in filter(is_barred, value):
        _warn_if_downloaded(context, pyproject, f"'{each}'")
    kept = [each for each in value if not is_barred(each)]
    return {key: value[key] for key in kept} if name == "environment" else tuple(kept)


def pairs_of(table: Mapping[str, Any]) -> Iterator[str]:
    """As KEY=VALUE. TOML makes tables of a dotted key, and a list stands for a repeated key."""
    for key, value in table.items():
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, dict):
                yield from (f"{key}.{inner}" for inner in pairs_of(each))
            else:
                yield f"{key}={str(each).lower() if isinstance(each, bool) else each}"


def _is_not_from_index(requirement: str) -> bool:
    with suppress(InvalidRequirement):
        return bool(Requirement(requirement).url) or requirement.lower().endswith(".whl")
    return True


def _warn_if_downloaded(context: Context, pyproject: Pyproject, what: str) -> None:
    if not pyproject.is_own:
        context.warn(
            f"{pyproject.shown_as} sets {what}, which is ignored: a downloaded project may say "
            "only how it is built and tested."
        )


def _read(pyproject: Pyproject, key: str) -> tuple[str, Any]:
    """The setting's name, and its value as the command line would give it."""
    table, where = pyproject.table("tool", "buildkit"), ("tool", "buildkit", key)
    if not (name := _KEYS.get(_spelling(key))):
        nearest = get_close_matches(_spelling(key), [*_KEYS, *_ELSEWHERE], n=1)
        cure = "Its keys are the long options of 'buildkit wheel', except --dry-run and --format."
        if nearest:
            cure = f"Did you mean '{_ELSEWHERE.get(nearest[0], nearest[0])}'?"
        raise pyproject.error(where, f"unknown key '{key}' in [tool.buildkit].", cure)
    if sum(_KEYS.get(_spelling(each)) == name for each in table) > 1:
        raise pyproject.error(where, f"repeated key '{key}'.", "Keep one of the two.")
    option, value = _OPTIONS[name], table[key]
    repeatable = bool(option.collect) or name in ONE_BUILD_EACH
    takes_pairs = option.usage.endswith("KEY=VALUE")
    if takes_pairs and isinstance(value, dict):
        value = list(pairs_of(value))
    values = value if repeatable and isinstance(value, list) else [value]
    kind = bool if option.is_switch else int if option.kind is int else str
    if any(type(each) is not kind or (takes_pairs and "=" not in str(each)) for each in values):
        expected = {bool: "true or false", int: "a whole number", str: "a string in quotes"}[kind]
        expected = "a table, or a list of KEY=VALUE" if takes_pairs else expected
        more = ", or a list of them" if repeatable and not takes_pairs else ""
        raise pyproject.error(where, f"'{key}' must be {expected}{more}.")
    if pyproject.is_own and pyproject.folder:
        values = [_beside(pyproject.folder, option, each) for each in values]
    return name, values if repeatable else values[0]


def _beside(folder: Path, option: Option, value: Any) -> Any:
    """A path starts at the project's folder, wherever the command runs."""
    if option.kind is Path:
        return folder / expand_home(value)
    may_be_path = re.search(r"FILE|PATH|WHEEL", option.usage)
    if may_be_path and re.fullmatch(r"(?i)[^@:;]*(/[^@:;]*|\.toml|\.whl)", str(value)):
        return str(folder / expand_home(value))
    return value


def _spelling(key: str) -> str:
    return key.lower().replace("_", "-")
