"""What programs rely on, as data: the API's names and arguments, and the commands' options."""

import dataclasses
import inspect
from typing import get_args

import typer.main

import buildkit
from buildkit.cli.app import app


def describe_api():
    return {name: _describe(getattr(buildkit, name)) for name in buildkit.__all__}


def describe_commands():
    return {
        name: {
            option if each.param_type_name == "option" else "(argument)": _kind(each)
            for each in command.params
            for option in each.opts
        }
        for name, command in typer.main.get_command(app).commands.items()
    }


def attributes_of(kind):
    fields = (
        [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    own = (vars(base) for base in kind.__mro__ if base.__module__.startswith("buildkit"))
    names = {*fields, *getattr(kind, "model_fields", ()), *(name for each in own for name in each)}
    return sorted(name for name in names if not name.startswith(("_", "model_")))


def _kind(option):
    if getattr(option, "is_flag", False):
        return "flag"
    return "required" if option.required else "repeatable" if option.multiple else "value"


def _describe(thing):
    if inspect.isclass(thing):
        return {"attributes": attributes_of(thing)}
    positional, keywords = [], []
    for each in inspect.signature(thing).parameters.values():
        if each.kind is each.VAR_KEYWORD:
            keywords += get_args(each.annotation)[0].__annotations__
        else:
            (keywords if each.kind is each.KEYWORD_ONLY else positional).append(each.name)
    return {"positional": positional, "keywords": sorted(keywords)}
