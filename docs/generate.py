"""Write the generated parts of the manual. This file itself produces reference/commands.md."""

from dataclasses import fields
from pathlib import Path

import generate_api
import generate_rules
import typer.main

from buildkit.builder.settings import Settings
from buildkit.cli.app import app

PAGE = Path(__file__).parent / "reference/commands.md"
BUILD_COMMANDS = ("wheel", "build", "lock", "fetch", "worker")
FIELDS = {each.name: each for each in fields(Settings)}

INTRODUCTION = """\
<!-- Written by docs/generate.py. Change the commands' own help, and run that script. -->

# Commands

`buildkit COMMAND --help` prints the same descriptions. [Formats](formats.md) has the exit codes and
the JSON fields, and the [Python API](python.md) has a function for each command."""

SETTINGS_INTRODUCTION = """\
## Build settings

`wheel`, `build`, `lock`, `fetch` and `worker` share these. The last column has the keyword for
[`build_wheel` and its relatives](python.md#functions). In Python, `offline`, `require_sandbox` and
`verbose` belong to the [context](python.md#the-context) instead."""


def pages():
    """Return the current text of each page that is wholly or partly generated."""
    return {PAGE: render(), **generate_rules.pages(), **generate_api.pages()}


def render():
    group = typer.main.get_command(app)
    commands = group.commands
    shared = shared_parameters(commands)
    parts = [
        INTRODUCTION,
        table(
            ["Command", "What it does"],
            [[f"[`{name}`](#{name})", each.short_help] for name, each in commands.items()],
        ),
        "These options stand alone. With completion, the shell also offers profiles and recipes.",
        table(["Option", "Meaning"], [row(each)[:2] for each in group.params]),
        SETTINGS_INTRODUCTION,
        table(
            ["Argument or option", "Meaning", "Default", "In Python"],
            [setting_row(shared[name], FIELDS.get(name)) for name in shared],
        ),
    ]
    for name, command in commands.items():
        parts += describe(command, shared if name in BUILD_COMMANDS else {})
    return "\n\n".join(parts) + "\n"


def shared_parameters(commands):
    """The fields of `Settings`, and the other options that all the build commands have alike."""
    lists = [commands[name].params for name in BUILD_COMMANDS]
    return {
        each.name: each
        for parameters in reversed(lists)
        for each in parameters
        if each.name in FIELDS or all(row(each) in map(row, other) for other in lists)
    }


def describe(command, shared):
    arguments = [each.metavar for each in command.params if each.param_type_name == "argument"]
    yield f"## {command.name}"
    yield command.help
    yield f"    {' '.join(['buildkit', command.name, '[OPTIONS]', *arguments])}"
    if command.epilog:
        yield "For example:"
        yield "\n".join(f"    {line.strip()}" for line in command.epilog.strip().splitlines())
    common = list(map(row, shared.values()))
    if shared:
        taken = {each.name for each in command.params}
        lacking = [f"`{each.opts[-1]}`" for name, each in shared.items() if name not in taken]
        exceptions = f", except for {' and '.join(lacking)}" if lacking else ""
        yield f"It takes the [build settings](#build-settings){exceptions}. It also takes:"
    own = [each for each in map(row, command.params) if each not in common]
    yield table(["Argument or option", "Meaning", "Default"], own)


def row(parameter):
    names = ", ".join(parameter.opts) if parameter.param_type_name == "option" else ""
    usage = f"{names} {metavar(parameter)}".strip()
    return [f"`{usage}`", parameter.help or "", default(parameter)]


def metavar(parameter):
    if parameter.metavar or getattr(parameter, "is_flag", False):
        return parameter.metavar or ""
    return "|".join(type(parameter.default))  # the choices of an enumeration


def default(parameter):
    if parameter.required:
        return "Required"
    if parameter.envvar:
        return f"`${parameter.envvar}`"
    is_unset = parameter.default is None or parameter.default is False
    return "" if is_unset else f"`{parameter.default}`"


def setting_row(parameter, field):
    usage, meaning, stated = row(parameter)
    if field is None:
        return [usage, meaning, stated, ""]
    if isinstance(field.default, bool):
        return [usage, meaning, stated, f"`{field.name}={not field.default}`"]
    if isinstance(field.default, str):
        stated = f"`{field.default}`"
    return [usage, meaning, stated, f"`{field.name}`"]


def table(header, rows):
    cells = ([cell.replace("|", r"\|") for cell in each] for each in (header, *rows))
    first, *rest = (f"| {' | '.join(each)} |" for each in cells)
    return "\n".join([first, "|---" * len(header) + "|", *rest])


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, "utf-8")
