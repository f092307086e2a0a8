"""The entry point, and the one place where errors become messages and exit codes."""

import pkgutil
import signal
import sys
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from buildkit.cli import commands
from buildkit.cli.options import PlainCommand
from buildkit.cli.output import printable
from buildkit.core.errors import BuildkitError, from_os_error

_INTERRUPTED = 130

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,  # importing Rich would double the time that --help takes
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _name in (each.name for each in pkgutil.iter_modules(commands.__path__)):
    _module = import_module(f"{commands.__name__}.{_name}")
    _summary = (_module.command.__doc__ or "").partition("\n")[0]
    _example = getattr(_module, "EXAMPLE", "")
    app.command(_name, cls=PlainCommand, short_help=_summary, epilog=_example)(_module.command)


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


def main() -> None:
    # A CI runner's SIGTERM, or a closed terminal, must stop the children just as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        app(prog_name="buildkit")
    except BuildkitError as error:
        _fail(error)
    except OSError as error:
        _fail(from_os_error(error))
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def _fail(error: BuildkitError) -> NoReturn:
    typer.echo(f"error: {printable(str(error))}", err=True)
    sys.exit(error.exit_code)
