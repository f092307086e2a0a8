import gc
import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from buildkit.cli.options import ComputeOption, complete_profile, joined
from buildkit.cli.output import print_json, print_text
from buildkit.core.errors import CheckFailedError

EXAMPLE = "buildkit audit dist/*.whl --profile manylinux_2_17"


class ReportFormat(StrEnum):
    TEXT = "text"
    JSON = "json"
    SARIF = "sarif"


TargetOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME|FILE", help="Default: the wheel's tags.", autocompletion=complete_profile
    ),
]
ProvidedOption = Annotated[
    list[str] | None,
    typer.Option("--provided", metavar="SONAME", help="A library that the target has. Repeatable."),
]


def command(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Wheels, jars, folders or ELF files.")
    ],
    profile: TargetOption = None,
    compute: ComputeOption = None,
    python: Annotated[
        str | None,
        typer.Option("--python", metavar="VERSION", help="With --profile, in place of its Python."),
    ] = None,
    provided: ProvidedOption = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option("--ignore", metavar="RULE", help="Drop a rule's findings. Repeatable."),
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    tree: Annotated[bool, typer.Option("--tree", help="Show the dependency graph.")] = False,
    output_format: Annotated[
        ReportFormat,
        typer.Option("--format", case_sensitive=False, help="How to print the report."),
    ] = ReportFormat.TEXT,
) -> None:
    """Say if binaries will load on the target, running nothing."""
    from buildkit.audit import audit_paths
    from buildkit.audit.report import format_text

    gc.freeze()  # spares the collector all that was imported, during the audit and at exit
    report = audit_paths(
        paths,
        profile=profile,
        provided=provided or (),
        ignore=ignore or (),
        compute=joined(compute),
        python=python,
    )
    if output_format is ReportFormat.JSON:
        print_json(**report.to_json())
    elif output_format is ReportFormat.SARIF:
        from buildkit.audit.report import format_sarif

        typer.echo(json.dumps(format_sarif(report), indent=2))
    else:
        print_text(format_text(report, strict=strict, tree=tree))
    if not all(artifact.passes(strict=strict) for artifact in report.artifacts):
        raise typer.Exit(CheckFailedError.exit_code)
