from typing import TYPE_CHECKING, Annotated

import typer

from buildkit.cli.building import DryRunOption, describe_checks, run_builds
from buildkit.cli.options import DEFAULT_OUTPUT, Format, FormatOption, OutputOption
from buildkit.cli.planning import Request, with_settings

if TYPE_CHECKING:
    from buildkit.builder.outputs.library import BuiltLibrary

EXAMPLE = "buildkit build libxgboost --profile manylinux_2_17"


@with_settings(without=["as_library"])
def command(
    request: Request,
    output: OutputOption = DEFAULT_OUTPUT,
    run_next: Annotated[
        bool,
        typer.Option("--run-next", "--maven", help="Also run the step that follows, such as mvn."),
    ] = False,
    dry_run: DryRunOption = False,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Build, audit and test a native library with no wheel."""
    from buildkit.builder.outputs.library import LibraryOutput

    request, library = request.but(as_library=True), LibraryOutput(run_next)
    run_builds(request, library, output, output_format, dry_run, "libraries", _lines)


def _lines(library: "BuiltLibrary") -> list[str]:
    lines = [*describe_checks(library.build), *library.build.timing.describe()]
    if library.products:
        return lines + [f"made and audited: {each.path}" for each in library.products.artifacts]
    return lines + ([f"next: {library.next_command}"] if library.next_command else [])
