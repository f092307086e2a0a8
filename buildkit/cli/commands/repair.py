from pathlib import Path
from typing import Annotated

import typer

from buildkit.cli import options
from buildkit.cli.commands.audit import ProvidedOption, TargetOption
from buildkit.cli.output import print_json, print_text

EXAMPLE = "buildkit repair lightgbm-*.whl --profile manylinux_2_28 -o dist"


def command(
    wheel: Annotated[Path, typer.Argument(metavar="WHEEL", help="It is left unchanged.")],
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
    output: options.OutputOption = options.DEFAULT_OUTPUT,
    output_format: options.FormatOption = options.Format.TEXT,
) -> None:
    """Bundle a wheel's libraries, and mend its rpaths and tag."""
    from buildkit.audit.formats.text import as_text, format_text
    from buildkit.repair import repair_wheel
    from buildkit.repair.bundling import host_library_dirs

    repaired = repair_wheel(
        wheel,
        output,
        profile=profile,
        library_dirs=library_dirs or host_library_dirs(),
        provided=provided or (),
        compute=options.joined(compute),
    )
    if output_format is options.Format.JSON:
        print_json(**repaired.report.to_json(), wheel=repaired.wheel, changes=repaired.changes)
    else:
        print_text(format_text(repaired.report))
        for change in repaired.changes:
            print_text(f"  Changed {as_text(change)}")
