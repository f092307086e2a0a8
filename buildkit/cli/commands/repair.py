from pathlib import Path
from typing import Annotated, Any

import typer

from buildkit.cli import options
from buildkit.cli.commands.audit import ProvidedOption, TargetOption
from buildkit.cli.commands.test import ClassPathOption
from buildkit.cli.output import print_json, print_text

EXAMPLE = "buildkit repair lightgbm-*.whl --profile manylinux_2_28 -o dist"


def command(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A wheel or jar. It is left as it is.")
    ],
    profile: TargetOption = None,
    compute: options.ComputeOption = None,
    library_dirs: Annotated[
        list[Path] | None,
        typer.Option(
            "-L",
            "--library-dir",
            metavar="DIR",
            exists=True,
            file_okay=False,
            help="Where to find libraries to bundle, in place of this machine's. Repeatable.",
        ),
    ] = None,
    provided: ProvidedOption = None,
    class_path: ClassPathOption = None,
    output: options.OutputOption = options.DEFAULT_OUTPUT,
    output_format: options.FormatOption = options.Format.TEXT,
) -> None:
    """Bundle a wheel's or jar's libraries, and fix its rpaths."""
    from buildkit.audit.report import escape_unprintable, format_text
    from buildkit.core.errors import InputError
    from buildkit.java.repair import is_jar, repair_jar
    from buildkit.repair.plan import host_library_dirs
    from buildkit.repair.wheel import repair_wheel

    how: dict[str, Any] = {
        "profile": profile,
        "library_dirs": library_dirs or host_library_dirs(),
        "provided": provided or (),
        "compute": options.joined(compute),
    }
    if is_jar(file):
        jar = repair_jar(file, output, class_path=class_path or (), **how)
        written, report, changes = {"jar": jar.jar}, jar.report, jar.changes
    elif class_path:
        raise InputError(f"{file} is no jar.", "Leave out --class-path.")
    else:
        wheel = repair_wheel(file, output, **how)
        written, report, changes = {"wheel": wheel.wheel}, wheel.report, wheel.changes
    if output_format is options.Format.JSON:
        print_json(**report.to_json(), **written, changes=changes)
    else:
        print_text(format_text(report))
        for change in changes:
            print_text(f"  Changed {escape_unprintable(change)}")
