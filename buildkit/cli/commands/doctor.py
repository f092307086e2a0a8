"""`buildkit doctor`: check an installed environment or a Dask cluster."""

import shutil
from typing import Annotated

import typer

from buildkit.cli.options import Format, FormatOption
from buildkit.cli.output import print_json, print_text
from buildkit.core.errors import CheckFailedError, InputError

EXAMPLE = "buildkit doctor --python .venv/bin/python"


def _not_empty(python: str | None) -> str | None:
    """Refuse an empty --python, so that an unset shell variable does not mean the default."""
    if python == "":
        raise InputError("--python is empty.", "Name a Python executable, or leave it out.")
    return python


DaskOption = Annotated[
    str | None,
    typer.Option("--dask", metavar="ADDRESS|FILE", help="A Dask scheduler, or its scheduler file."),
]
PythonOption = Annotated[
    str | None,
    typer.Option("--python", metavar="EXE", help="Default: python3 on PATH.", callback=_not_empty),
]
TimeoutOption = Annotated[
    int,
    typer.Option("--timeout", metavar="SECONDS", min=1, max=86400, help="Limit for each machine."),
]


def command(
    python: PythonOption = None,
    dask: DaskOption = None,
    packages: Annotated[
        list[str] | None,
        typer.Option(
            "--package",
            metavar="NAME|FILE",
            help="Also examine this distribution, or use this doctor.toml. Repeatable.",
        ),
    ] = None,
    timeout: TimeoutOption = 60,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Check an environment or a Dask cluster, changing nothing."""
    from buildkit.doctor import examine_cluster, examine_environment
    from buildkit.doctor.report import format_examination

    python = python or shutil.which("python3")
    if dask is None:
        result = examine_environment(python, packages=packages or (), timeout=timeout)
    else:
        result = examine_cluster(dask, python=python, packages=packages or (), timeout=timeout)
    if output_format is Format.JSON:
        print_json(**result.to_json())
    else:
        print_text(format_examination(result, strict=strict))
    if not result.passes(strict=strict):
        raise typer.Exit(CheckFailedError.exit_code)
