"""Declare a command's settings once, as the fields of a dataclass.

`cli/options.py` derives the command's options from such a class, and `takes_fields_of` derives the
arguments of the API's function. `--help` reads this module, so it imports nothing heavy.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import wraps
from typing import Any, ParamSpec, TypeVar, get_type_hints

from buildkit.core.errors import InputError

P = ParamSpec("P")
Arguments = TypeVar("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Option:
    """How a setting is written on the command line."""

    usage: str
    """Its flags, and its metavariable unless it is a switch: "-j --jobs N".

    A positional argument has only the metavariable: "[WHEEL...]".
    """
    help: str
    _: KW_ONLY
    kind: type = str
    """The type of one value."""
    collect: Callable[[list[Any]], object] | None = None
    """Makes the setting from the values of an option that may be repeated."""
    minimum: int | None = None
    variable: str | None = None
    """An environment variable that gives its default. Such a value may hold a password."""

    @property
    def is_switch(self) -> bool:
        return self.usage.split()[-1].startswith("-")


def setting(default: object, usage: str, help: str, **details: Any) -> Any:
    """Return a dataclass field that is also an option. `details` are further fields of `Option`."""
    option = Option(usage, help, **details)
    may_be_secret = option.variable or usage.endswith("KEY=VALUE")
    return field(default=default, metadata={"option": option}, repr=not may_be_secret)


def setting_like(option: Option, default: object = None, **changes: Any) -> Any:
    """Return a dataclass field for an option that another command has too."""
    return setting(default, **vars(replace(option, **changes)))


def options_of(settings_class: type[Any]) -> dict[str, Option]:
    """Return the options of a settings class, by the names of their fields."""
    return {each.name: each.metadata["option"] for each in fields(settings_class) if each.metadata}


def given_settings(settings_class: type[Any], parsed: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values for a settings class's fields, from its options' parsed values."""
    options = options_of(settings_class)
    given: dict[str, Any] = {}
    for name, value in parsed.items():
        if value is True:  # a switch turns its setting from the default
            given[name] = not getattr(settings_class, name)
        elif value is not None and value is not False and value != []:
            given[name] = collect(value) if (collect := options[name].collect) else value
    return given


def split_pairs(option: str, texts: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield the key and the value of each KEY=VALUE that was given with `option`."""
    for text in texts:
        key, sign, value = text.partition("=")
        if not sign:
            raise InputError(f"{option} {text} has no value.", f"Write {option} {text}=VALUE.")
        yield key, value


def takes_fields_of(
    settings_class: Callable[P, Arguments], **forward_references: object
) -> Callable[[Callable[[Arguments], Result]], Callable[P, Result]]:
    """Let a function of one dataclass take that class's fields, for type checkers too.

    `forward_references` are the types that the class names in quotes to keep its imports light.
    """

    def decorate(function: Callable[[Arguments], Result]) -> Callable[P, Result]:
        @wraps(function)
        def call(*positional: P.args, **keywords: P.kwargs) -> Result:
            return function(settings_class(*positional, **keywords))

        returned = inspect.signature(function).return_annotation
        signature = inspect.signature(settings_class).replace(return_annotation=returned)
        vars(call)["__signature__"] = signature
        hints = get_type_hints(settings_class.__init__, localns=forward_references)
        call.__annotations__ = hints | {"return": returned}
        return call

    return decorate
