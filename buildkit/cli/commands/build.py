from typing import TYPE_CHECKING, Annotated

import typer

from buildkit.cli.builds import DryRunOption, Request, describe_checks, run_builds, with_settings
from buildkit.cli.options import DEFAULT_OUTPUT, Format, FormatOption, OutputOption

if TYPE_CHECKING:
    from buildkit.builder.outputs.jar import BuiltJar
    from buildkit.builder.outputs.library import BuiltLibrary

EXAMPLE = """
    buildkit build libxgboost --profile manylinux_2_17
    buildkit build libnd4j --profile manylinux_2_17 --jar
"""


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
        lines += [f"made and audited: {each.path}" for each in library.products.artifacts]
    elif library.next_command and not library.jar:
        lines.append(f"next: {library.next_command}")
    return lines + (_jar_lines(library.jar) if library.jar else [])


def _jar_lines(jar: "BuiltJar") -> list[str]:
    return [
        f"jar: {jar.path}",
        *(f"  {each.severity}: {each.file}: {each.message}" for each in jar.audit.findings),
        f"  test: {jar.test.summary if jar.test else 'not run (--no-test)'}",
        "For Maven, run:",
        f"  {jar.install_command}",
        f"and put these in place of every dependency on {jar.artifact.artifact} or its -platform:",
        *(f"  {each}" for each in jar.maven_dependencies),
        "Or, for Gradle:",
        *(f"  {each}" for each in jar.gradle_dependencies),
    ]
