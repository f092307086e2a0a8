from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from buildkit.cli import options
from buildkit.cli.commands.run import VersionOption, WithOption
from buildkit.cli.output import print_json, print_text

EXAMPLE = "buildkit test dist/xgboost-*.whl --profile manylinux_2_17"


def command(
    wheel: Annotated[Path, typer.Argument(metavar="WHEEL", help="The wheel file to test.")],
    profile: options.ProfileOption = options.DEFAULT_PROFILE,
    python: VersionOption = None,
    requirements: WithOption = None,
    script: Annotated[
        Path | None,
        typer.Option("--script", metavar="FILE", help="Run this Python file as the test."),
    ] = None,
    suite: Annotated[
        str, typer.Option("--suite", metavar="NAME", help="Another of the recipe's tests: dask.")
    ] = "smoke",
    output_format: options.FormatOption = options.Format.TEXT,
    offline: options.OfflineOption = False,
    require_sandbox: options.RequireSandboxOption = False,
) -> None:
    """Run a wheel's smoke test, or import it, on the target."""
    from buildkit.builder.smoke import smoke_test
    from buildkit.cli.progress import reporting_context
    from buildkit.core.errors import CheckFailedError
    from buildkit.explain import explain_text
    from buildkit.explain.text import format_findings

    with reporting_context(offline=offline, require_sandbox=require_sandbox) as context:
        result = smoke_test(
            wheel,
            profile,
            script=script,
            suite=suite,
            python=python,
            requirements=requirements or (),
            context=context,
        )
    findings = [] if result.passed else explain_text(result.output)
    if output_format is options.Format.JSON:
        print_json(wheel=wheel, **result.to_json(), findings=[asdict(each) for each in findings])
    else:
        explained = f"\n{format_findings(findings)}\n\n" if findings else ""
        print_text(f"{result.output.rstrip()}\n{explained}{result.summary}".lstrip("\n"))
    if not result.passed:
        raise typer.Exit(CheckFailedError.exit_code)
