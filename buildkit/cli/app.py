"""The commands as one program, and the one place where errors become messages and exit codes."""

import re
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from buildkit.cli.commands import application, build, catalog, check
from buildkit.cli.output import print_error
from buildkit.core.errors import BuildkitError, from_os_error

# Typer's notation for a choice, as in <text|json>, and its notes, as in [default: 1; x>=1].
_CHOICE = re.compile(r" [<\[]([\w|]+)[>\]]$")
_NOTE = r"(?:required|[\d.<=]*x[<>]=[\d.]+)"
_NOTES = re.compile(rf"  \[{_NOTE}(?:; {_NOTE})*\]$|(?:; {_NOTE})+(?=\]$)")


class PlainCommand(TyperCommand):
    """A command with a plain --help, which refuses an option that is given twice.

    The context and the formatter are untyped: they are Click's, of which Typer has a private copy.
    """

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


app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,  # importing Rich would double the time that --help takes
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _add_commands() -> None:
    """Register each function NAME_command, with its lines of its module's `EXAMPLES`."""
    for module in (application, build, catalog, check):
        lines = module.EXAMPLES.strip().splitlines()
        for key, function in vars(module).items():
            if (name := key.removesuffix("_command")) != key:
                example = "\n".join(line for line in lines if line.split()[1] == name)
                summary = function.__doc__.partition("\n")[0]
                app.command(name, cls=PlainCommand, short_help=summary, epilog=example)(function)
    app.registered_commands.sort(key=lambda each: str(each.name))


_add_commands()


def _show_version(context: typer.Context, wanted: bool) -> None:
    if wanted and not context.resilient_parsing:  # which means that a shell is completing
        from importlib.metadata import version

        typer.echo(f"buildkit {version('buildkit-ml')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Build native ML libraries for the machine they must run on, and show that they run there."""


def run() -> None:
    """Run the command that `sys.argv` names, and exit with its code."""
    if arguments := sys.argv[1:]:  # a shell that is completing passes none, and may need any option
        _drop_unused_options(arguments)
    try:
        app(prog_name="buildkit")
    except (BuildkitError, OSError) as raised:
        error = from_os_error(raised) if isinstance(raised, OSError) else raised
        print_error(error)
        sys.exit(error.exit_code)


def _drop_unused_options(arguments: list[str]) -> None:
    """Leave only the name and the summary of each command that the arguments do not name.

    Typer would build the options of all the commands, which is a large part of the start-up time.
    """
    for each in app.registered_commands:
        if each.name not in arguments:
            each.callback = lambda: None
