"""Options that several commands share.

The names that a shell offers. This runs at each press of Tab, so it parses no file.

What every command shares: a plain --help, and the refusal of a repeated option.
"""

import re
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from buildkit.builder.settings import OPTIONS, RUN_OPTIONS
from buildkit.core.files import data_folder

# Typer's notation for a choice, as in <text|json>, and its notes, as in [default: 1; x>=1].
_CHOICE = re.compile(r" [<\[]([\w|]+)[>\]]$")
_NOTE = r"(?:required|[\d.<=]*x[<>]=[\d.]+)"
_NOTES = re.compile(rf"  \[{_NOTE}(?:; {_NOTE})*\]$|(?:; {_NOTE})+(?=\]$)")


def complete_profile(incomplete: str) -> list[str]:
    return _with_files(incomplete, (each.stem for each in data_folder("profiles").glob("*.toml")))


def complete_source(incomplete: str) -> list[str]:
    recipes = data_folder("recipes").glob("*/recipe.toml")
    return _with_files(incomplete, (each.parent.name for each in recipes))


def _with_files(incomplete: str, names: Iterable[str]) -> list[str]:
    """A shell looks for files only when it is offered nothing, so an offer must include them."""
    if not (offered := {name for name in names if name.startswith(incomplete)}):
        return []
    files = (each for each in Path().glob(f"{incomplete}*") if not each.name.startswith("."))
    return sorted(offered | {each.name + "/" * each.is_dir() for each in files})


class PlainCommand(TyperCommand):
    """The context and the formatter are Click's, which newer Typers keep in a private copy."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:  # which means that a shell is completing
            self._refuse_repeats(ctx, args)
        return super().parse_args(ctx, args)

    def _refuse_repeats(self, ctx: Any, args: list[str]) -> None:
        """Fail if an option that takes one value is given two, since Click keeps only the last."""
        single = [p for p in self.params if p.param_type_name == "option" and not p.multiple]
        for option in single:
            option.multiple = True  # for one parser, which then collects every value
        parser = self.make_parser(ctx)
        for option in single:
            option.multiple = False
        given = parser.parse_args(list(args))[0]
        for option in single:
            if len(set(given.get(str(option.name), ()))) > 1:
                # The values are left out, since one may hold a password.
                ctx.fail(
                    f"{'/'.join([*option.opts, *option.secondary_opts])} takes one value, but was "
                    "given different ones. Keep one, or run the command once for each."
                )

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (each for each in self.params if each.param_type_name == "argument")
        return ["[OPTIONS]", *(each.metavar or str(each.name).upper() for each in arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for each in self.get_params(ctx):
            if record := each.get_help_record(ctx):
                name, text = _CHOICE.sub(r" \1", record[0]), _NOTES.sub("", record[1])
                if each.param_type_name == "argument":
                    name = re.sub(r"[\[\]]", "", each.metavar or name)
                sections.setdefault(each.param_type_name, []).append((name, text))
        for kind, rows in sorted(sections.items()):
            with formatter.section(f"{kind.title()}s"):
                formatter.write_dl(rows)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        if lines := (self.epilog or "").strip().splitlines():
            with formatter.section("Examples" if lines[1:] else "Example"):
                formatter.write("".join(f"  {line.strip()}\n" for line in lines))


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


def _like_setting(name: str, **more: Any) -> Any:
    option = (OPTIONS | RUN_OPTIONS)[name]
    words = option.usage.split()
    metavar = None if option.is_switch else words.pop()
    return typer.Option(*words, metavar=metavar, help=option.help, **more)


DEFAULT_PROFILE = "host"
DEFAULT_OUTPUT = Path("dist")

ProfileOption = Annotated[str, _like_setting("profile", autocompletion=complete_profile)]
ComputeOption = Annotated[list[str] | None, _like_setting("compute")]
CudaOption = Annotated[str | None, _like_setting("cuda")]
OutputOption = Annotated[Path, _like_setting("output")]
FormatOption = Annotated[
    Format, typer.Option("--format", case_sensitive=False, help="How to print the result.")
]
OfflineOption = Annotated[bool, _like_setting("offline")]
RequireSandboxOption = Annotated[bool, _like_setting("require_sandbox")]


def joined(compute: list[str] | None) -> str | None:
    """--compute may be repeated."""
    return ",".join(compute) if compute else None
