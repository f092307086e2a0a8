"""Read [tool.buildkit] of a project's pyproject.toml, whose keys are the long options."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from buildkit.builder.settings import (
    ONE_BUILD_EACH,
    OPTIONS,
    PACKAGE_OPTIONS,
    RUN_OPTIONS,
    Settings,
)
from buildkit.builder.source.archives import read_top_file
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import decode_text, expand_home, parse_toml
from buildkit.core.options import Option, given_settings
from buildkit.core.pyproject import Pyproject

if TYPE_CHECKING:
    from buildkit.builder.source.resolve import Source

BUILD_AND_TEST = frozenset(
    {"defines", "config_settings", "environment", "native_libraries", "tuning"}
    | {"test_command", "requirements"}
)
"""All that a downloaded project may set. The rest says where things go and come from."""

_OPTIONS = OPTIONS | RUN_OPTIONS
_COMMAND_TABLES = ("bundle", "wheelhouse", "package")
_NOT_IN_TABLES = ("dry_run", "why")
_CIBUILDWHEEL_KEYS = {"test-requires": "with", "environment": "env"}
_NAMES_A_SERVER = re.compile(
    r"(?i)(PIP|UV|CONDA|CONAN|S?CCACHE|DISTCC|BUILDKIT|RUSTUP|CARGO_(REGISTR\w+|SOURCE|HTTP|NET))_"
    r"|GIT_(CONFIG|SSH|SSL)|\w+_PROXY$"
)


def pyproject_of(source: "Source") -> Pyproject:
    """Return the pyproject.toml of a project that has no recipe, from its folder or its sdist."""
    folder, name = source.project_folder, source.selection.recipe.name
    if folder:
        return replace(Pyproject.in_folder(folder), downloaded_as="" if source.local else name)
    pyproject = Pyproject({}, None, downloaded_as=name)
    if sdist := source.local or source.fetched:
        with suppress(ValueError):  # invalid TOML is reported once the sdist is unpacked
            text = decode_text(read_top_file(sdist, "pyproject.toml"))
            return replace(pyproject, data=parse_toml(text, str(pyproject)))
    return pyproject


def project_options(folder: Path) -> dict[str, Any]:
    """Return the options that the user's own project sets, except those in `BUILD_AND_TEST`.

    They count as if they were given on the command line.
    """
    pyproject = Pyproject.in_folder(folder)
    stated = (_read_setting(pyproject, key) for key in _own_keys(pyproject))
    return {name: value for name, value in stated if name not in BUILD_AND_TEST}


def command_options(folder: Path, command: str, options: Mapping[str, Option]) -> dict[str, Any]:
    """Return the values in a project's [tool.buildkit.COMMAND], as parsed options would be."""
    project_options(folder)  # which refuses a misspelt table
    pyproject = Pyproject.in_folder(folder)
    options = {name: option for name, option in options.items() if name not in _NOT_IN_TABLES}
    keys = pyproject.table("tool", "buildkit", command)
    return dict(_read_setting(pyproject, key, options, command) for key in keys)


def package_settings(folder: Path) -> dict[str, dict[str, Any]]:
    """Return the `Settings` fields in each [tool.buildkit.package.NAME], by the normalised name."""
    project_options(folder)  # which refuses a misspelt table
    pyproject, found = Pyproject.in_folder(folder), dict[str, dict[str, Any]]()
    for package in pyproject.table("tool", "buildkit", "package"):
        where, normalised = ("tool", "buildkit", "package", package), canonicalize_name(package)
        if normalised in found:
            raise pyproject.error(where, f"a second table for {normalised}.", "Merge the two.")
        keys = pyproject.table(*where)
        parsed = dict(_read_setting(pyproject, key, PACKAGE_OPTIONS, *where[2:]) for key in keys)
        found[normalised] = given_settings(Settings, parsed)
    return found


def _own_keys(pyproject: Pyproject) -> list[str]:
    return [key for key in pyproject.table("tool", "buildkit") if key not in _COMMAND_TABLES]


def with_project_settings(context: Context, settings: Settings, pyproject: Pyproject) -> Settings:
    """Return the settings, completed with those of the project that are in `BUILD_AND_TEST`.

    What the user has set wins: a list as a whole, and a table key by key.
    """
    changes: dict[str, Any] = {}
    for key in _own_keys(pyproject):
        try:
            name, value = _read_setting(pyproject, key)
        except InputError as error:
            if not pyproject.downloaded_as:
                raise
            context.warn(f"{error.cause} It is ignored.")  # perhaps it is for a later buildkit
            continue
        if name not in BUILD_AND_TEST:
            _warn_if_downloaded(context, pyproject, f"'{key}'")
        elif isinstance(value, bool):
            changes[name] = getattr(settings, name) and not value
        else:
            value = collect(value) if (collect := OPTIONS[name].collect) else value
            value, given = allowed_part(context, pyproject, name, value), getattr(settings, name)
            changes[name] = (
                {**value, **(given or {})} if isinstance(value, dict) else given or value
            )
    return replace(settings, **changes)


def allowed_part(context: Context, pyproject: Pyproject, name: str, value: Any) -> Any:
    """Return a setting's value without the servers and files that a downloaded project names."""
    if not pyproject.downloaded_as or name not in ("environment", "requirements"):
        return value
    is_forbidden = _NAMES_A_SERVER.match if name == "environment" else _is_not_from_index
    for each in filter(is_forbidden, value):
        _warn_if_downloaded(context, pyproject, f"'{each}'")
    kept = [each for each in value if not is_forbidden(each)]
    return {key: value[key] for key in kept} if name == "environment" else tuple(kept)


def key_value_pairs(table: Mapping[str, Any]) -> Iterator[str]:
    """Yield a table's entries as KEY=VALUE.

    TOML makes tables of a dotted key, and a list stands for a repeated key.
    """
    for key, value in table.items():
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, dict):
                yield from (f"{key}.{inner}" for inner in key_value_pairs(each))
            else:
                yield f"{key}={str(each).lower() if isinstance(each, bool) else each}"


def _is_not_from_index(requirement: str) -> bool:
    with suppress(InvalidRequirement):
        return bool(Requirement(requirement).url) or requirement.lower().endswith(".whl")
    return True


def _warn_if_downloaded(context: Context, pyproject: Pyproject, what: str) -> None:
    if pyproject.downloaded_as:
        context.warn(
            f"{pyproject} sets {what}, which is ignored: a downloaded project may say "
            "only how it is built and tested."
        )


def _read_setting(
    pyproject: Pyproject, key: str, options: Mapping[str, Option] = _OPTIONS, *subtable: str
) -> tuple[str, Any]:
    """Return the name of the key's setting, and its value as the command line would give it.

    The key is in [tool.buildkit] or in its `subtable`, whose keys are those `options`.
    """
    heading = ("tool", "buildkit", *subtable)
    table, where = pyproject.table(*heading), (*heading, key)
    flags = ((flag, name) for name, option in options.items() for flag in option.usage.split())
    keys = {flag[2:]: name for flag, name in flags if flag.startswith("--")}
    if not (name := keys.get(_normalize(key))):
        known = [*keys, *_CIBUILDWHEEL_KEYS, *(() if subtable else _COMMAND_TABLES)]
        nearest = get_close_matches(_normalize(key), known, n=1)
        fix = "Its keys are the long options of 'buildkit wheel', except --dry-run and --format."
        if subtable:
            fix = f"Its keys are: {', '.join(keys)}."
        is_elsewhere = subtable and any(f"--{key}" in it.usage.split() for it in _OPTIONS.values())
        if nearest and not is_elsewhere:
            fix = f"Did you mean '{_CIBUILDWHEEL_KEYS.get(nearest[0], nearest[0])}'?"
        raise pyproject.error(where, f"unknown key '{key}' in [{'.'.join(heading)}].", fix)
    if sum(keys.get(_normalize(each)) == name for each in table) > 1:
        raise pyproject.error(where, f"repeated key '{key}'.", "Keep one of the two.")
    option, value = options[name], table[key]
    repeatable = bool(option.collect) or (name in ONE_BUILD_EACH and not subtable)
    takes_pairs = option.usage.endswith("KEY=VALUE")
    if takes_pairs and isinstance(value, dict):
        value = list(key_value_pairs(value))
    values = value if repeatable and isinstance(value, list) else [value]
    kind = bool if option.is_switch else option.kind if option.kind in (int, float) else str
    values = [float(each) if (kind, type(each)) == (float, int) else each for each in values]
    if any(type(each) is not kind or (takes_pairs and "=" not in str(each)) for each in values):
        expected = {
            bool: "true or false",
            int: "a whole number",
            float: "a number",
            str: "a string in quotes",
        }[kind]
        expected = "a table, or a list of KEY=VALUE" if takes_pairs else expected
        more = ", or a list of them" if repeatable and not takes_pairs else ""
        raise pyproject.error(where, f"'{key}' must be {expected}{more}.")
    if pyproject.path and not pyproject.downloaded_as and (option.kind is Path or not subtable):
        values = [_resolve_path(pyproject.path.parent, option, each) for each in values]
    return name, values if repeatable else values[0]


def _resolve_path(folder: Path, option: Option, value: Any) -> Any:
    """Make a path start at the project's folder, wherever the command runs."""
    if option.kind is Path:
        return folder / expand_home(value)
    may_be_path = re.search(r"FILE|PATH|WHEEL", option.usage)
    if may_be_path and re.fullmatch(r"(?i)[^@:;]*(/[^@:;]*|\.toml|\.whl)", str(value)):
        return str(folder / expand_home(value))
    return value


def _normalize(key: str) -> str:
    return key.lower().replace("_", "-")
