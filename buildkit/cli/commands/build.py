"""The commands `wheel` and `build`, which compile a project for a target."""

from typing import TYPE_CHECKING, Annotated

import typer

from buildkit.cli.builds import (
    BuildRequest,
    DryRunOption,
    describe_checks,
    run_builds,
    with_settings,
)
from buildkit.cli.options import DEFAULT_OUTPUT, Format, FormatOption, OutputOption

if TYPE_CHECKING:
    from buildkit.builder.outputs import BuiltWheel
    from buildkit.builder.outputs.library import BuiltLibrary
    from buildkit.java.jni_jar import BuiltJar

EXAMPLE = """
    buildkit wheel xgboost --profile manylinux_2_17
    buildkit wheel ./my-project --profile cluster.toml --python 3.12 -v
    buildkit build libxgboost --profile manylinux_2_17
    buildkit build libnd4j --profile manylinux_2_17 --jar
"""


@with_settings(without=["as_library", "jar"])
def wheel_command(
    request: BuildRequest,
    output: OutputOption = DEFAULT_OUTPUT,
    dry_run: DryRunOption = False,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Build a wheel for the target, audit it and test it there."""
    from buildkit.builder.outputs.wheel import WheelOutput

    run_builds(request, WheelOutput(), output, output_format, dry_run, "wheels", _wheel_lines)


def _wheel_lines(wheel: "BuiltWheel") -> list[str]:
    return [*describe_checks(wheel), f"sha256: {wheel.sha256}", *wheel.timing.describe()]


@with_settings(without=["as_library"])
def build_command(
    request: BuildRequest,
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

    request, library = request.with_changes(as_library=True), LibraryOutput(run_next)
    run_builds(request, library, output, output_format, dry_run, "libraries", _library_lines)


def _library_lines(library: "BuiltLibrary") -> list[str]:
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
