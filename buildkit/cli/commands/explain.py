import sys
from typing import Annotated

import typer

from buildkit.cli.options import Format, FormatOption
from buildkit.cli.output import print_json, print_text
from buildkit.core.errors import CheckFailedError, InputError

EXAMPLE = "buildkit explain traceback.txt"


def command(
    log: Annotated[
        str, typer.Argument(metavar="FILE", help="A traceback or log; - is standard input.")
    ],
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Give the cause and the fix of the errors in a log."""
    from buildkit.explain import explain_file
    from buildkit.explain.match import format_findings

    if log == "-" and not sys.stdin:
        raise InputError("Standard input is closed.", "Name a file that holds the error.")
    findings = explain_file(sys.stdin.buffer if log == "-" else log)
    if output_format is Format.JSON:
        print_json(findings=[each.to_json() for each in findings])
    else:
        print_text(format_findings(findings) or "No error that buildkit knows is in this text.")
    failing = ("error", "warning") if strict else ("error",)
    if any(each.severity in failing for each in findings):
        raise typer.Exit(CheckFailedError.exit_code)
