"""The options that commands share, and the making of options from a settings class."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import fields
from enum import StrEnum
from functools import wraps
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any

import typer

from buildkit.builder.settings import OPTIONS, RUN_OPTIONS, UPGRADE, UPGRADE_PACKAGE
from buildkit.core.options import Option, given_settings, options_of

CommandFunction = Callable[..., None]


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


def with_options_of(
    settings_class: type[Any],
    project_defaults: Callable[[Collection[str]], Mapping[str, Any]] = lambda given: {},
) -> Callable[[CommandFunction], CommandFunction]:
    """Put a settings class's options in the place of a command's first parameter, its instance.

    `project_defaults` is told which options were given, and returns values for the others.
    """
    options = options_of(settings_class)
    defaults = {each.name: each.default for each in fields(settings_class)}
    derived = [parameter_for(name, each, defaults[name]) for name, each in options.items()]

    def decorate(command: CommandFunction) -> CommandFunction:
        @wraps(command)
        def run(invocation: typer.Context, **values: Any) -> None:
            parsed = {name: values.pop(name) for name in options}
            sources = {name: invocation.get_parameter_source(name) for name in options}
            given = {
                name: parsed[name] for name, it in sources.items() if it and it.name != "DEFAULT"
            }
            stated = {**project_defaults(given), **given}
            command(settings_class(**given_settings(settings_class, stated)), **values)

        return with_parameters(run, [keyword_parameter("invocation", typer.Context), *derived])

    return decorate


def parameter_for(
    name: str, setting: Option, default: object = None, *, repeatable: bool = False
) -> inspect.Parameter:
    """Return the parameter from which Typer makes that option."""
    repeatable = repeatable or bool(setting.collect)
    described = _describe(name, setting, repeatable=repeatable)
    if setting.is_switch:
        return keyword_parameter(name, Annotated[bool, described], False)
    kind: Any = GenericAlias(list, setting.kind) if repeatable else setting.kind
    shown_default = None if repeatable else default
    return keyword_parameter(name, Annotated[kind | None, described], shown_default)


def keyword_parameter(
    name: str, annotation: object, default: object = inspect.Parameter.empty
) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=default, annotation=annotation)


def with_parameters(
    wrapper: CommandFunction, derived: Sequence[inspect.Parameter]
) -> CommandFunction:
    """Show Typer the `derived` parameters in place of the wrapped command's first one."""
    _, *own = inspect.signature(wrapper).parameters.values()
    parameters = [*derived, *(each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in own)]
    vars(wrapper)["__signature__"] = inspect.Signature(parameters)
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper


def option(usage: str, help: str, **details: Any) -> Any:
    """Return Typer's option for a usage such as "-j --jobs N", or its argument for "FILE..."."""
    flags = usage.split()
    metavar = None if flags[-1].startswith("-") else flags.pop()
    if not flags:
        return typer.Argument(metavar=metavar, help=help, **details)
    return typer.Option(*flags, metavar=metavar, help=help, **details)


def _describe(name: str, setting: Option, *, repeatable: bool = False) -> Any:
    is_noted = repeatable and setting.usage.startswith("-")
    return option(
        setting.usage,
        setting.help + (" Repeatable." if is_noted else ""),
        min=setting.minimum,
        envvar=setting.variable,
        autocompletion=complete_profile if name == "profile" else None,
    )


def complete_profile(incomplete: str) -> list[str]:
    """Return the names for a shell to offer. This runs at each Tab, so it parses no file."""
    from buildkit.core.files import data_folder

    return _with_files(incomplete, (each.stem for each in data_folder("profiles").glob("*.toml")))


def complete_source(incomplete: str) -> list[str]:
    """Return the recipes and files for a shell to offer."""
    from buildkit.core.files import data_folder

    recipes = data_folder("recipes").glob("*/recipe.toml")
    return _with_files(incomplete, (each.parent.name for each in recipes))


def _with_files(incomplete: str, names: Iterable[str]) -> list[str]:
    """Return the matching names and files. A shell adds files only if it is offered nothing."""
    if not (offered := {name for name in names if name.startswith(incomplete)}):
        return []
    files = (each for each in Path().glob(f"{incomplete}*") if not each.name.startswith("."))
    return sorted(offered | {each.name + "/" * each.is_dir() for each in files})


def joined(compute: list[str] | None) -> str | None:
    """Return the values of a repeated --compute as one list with commas."""
    return ",".join(compute) if compute else None


def _shared(name: str) -> Any:
    return _describe(name, (OPTIONS | RUN_OPTIONS)[name])


DEFAULT_PROFILE = "host"
DEFAULT_OUTPUT = Path("dist")

ProfileOption = Annotated[str, _shared("profile")]
ComputeOption = Annotated[list[str] | None, _shared("compute")]
CudaOption = Annotated[str | None, _shared("cuda")]
OutputOption = Annotated[Path, _shared("output")]
FormatOption = Annotated[
    Format, option("--format", "How to print the result.", case_sensitive=False)
]
ClassPathOption = Annotated[
    list[str] | None,
    option(
        "--class-path --classpath PATH",
        "For a jar, the jars that it runs with, as java takes them. Repeatable.",
    ),
]
UpgradeOption = Annotated[bool, _describe("upgrade", UPGRADE)]
UpgradePackageOption = Annotated[
    list[str] | None, _describe("upgrade_packages", UPGRADE_PACKAGE, repeatable=True)
]
OfflineOption = Annotated[bool, _shared("offline")]
RequireSandboxOption = Annotated[bool, _shared("require_sandbox")]
VerboseOption = Annotated[bool, _shared("verbose")]
