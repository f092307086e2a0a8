"""The commands that run something in the target's sandbox: `test` and `run`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from buildkit.cli import options
from buildkit.cli.output import PlainLines, print_json, print_text, reporting_context

EXAMPLE = """
    buildkit test dist/xgboost-*.whl --profile manylinux_2_17
    buildkit test app.jar --class-path 'lib/*' --profile manylinux_2_17
    buildkit run --profile occlum --with numpy -- python train.py
"""

WithOption = Annotated[
    list[str] | None,
    typer.Option("--with", metavar="WHEEL|REQ", help="Install this too. Repeatable."),
]
RequirementsOption = Annotated[
    list[str] | None,
    typer.Option(
        "-r",
        "--requirement",
        metavar="FILE",
        help="A requirements file, pylock.toml or pyproject.toml. Repeatable.",
    ),
]
VersionOption = Annotated[
    str | None, typer.Option("--python", metavar="VERSION", help="Default: what the wheels allow.")
]
ClassPathOption = Annotated[
    list[str] | None,
    typer.Option(
        "--class-path",
        "--classpath",
        metavar="PATH",
        help="For a jar, the jars that it runs with, as java takes them. Repeatable.",
    ),
]


def test_command(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="A wheel, or one or more jars.")
    ],
    profile: options.ProfileOption = options.DEFAULT_PROFILE,
    python: VersionOption = None,
    requirements: WithOption = None,
    requirement_files: RequirementsOption = None,
    script: Annotated[
        Path | None,
        typer.Option("--script", metavar="FILE", help="Run this Python or Java file as the test."),
    ] = None,
    suite: Annotated[
        str, typer.Option("--suite", metavar="NAME", help="Another of the recipe's tests: dask.")
    ] = "smoke",
    recipes: Annotated[
        list[Path] | None,
        typer.Option("--recipe", metavar="DIR", help="Your own recipe, with tests. Repeatable."),
    ] = None,
    class_path: ClassPathOption = None,
    java: Annotated[
        str | None,
        typer.Option("--java", metavar="VERSION|PATH", help="For a jar, the JVM. Default: 21."),
    ] = None,
    output_format: options.FormatOption = options.Format.TEXT,
    offline: options.OfflineOption = False,
    require_sandbox: options.RequireSandboxOption = False,
) -> None:
    """Test a wheel or a jar on the target's libc."""
    from buildkit.builder.test import smoke_test
    from buildkit.core.errors import CheckFailedError
    from buildkit.explain import explain_text
    from buildkit.explain.match import format_findings
    from buildkit.java.repair import is_jar

    file, *others = files
    with reporting_context(offline=offline, require_sandbox=require_sandbox) as reporting:
        context = replace(reporting, recipes=recipes or ())
        wanted = requirements or []
        if requirement_files:
            from buildkit.wheelhouse.pipeline import wheels_for

            own = [] if is_jar(file) else [file]
            wheels, python = wheels_for(
                requirement_files,
                profile,
                requirements=[*own, *wanted],
                python=python,
                context=context,
            )
            wanted = list(map(str, wheels[len(own) :]))
        result = smoke_test(
            file,
            profile,
            script=script,
            suite=suite,
            python=python,
            requirements=wanted,
            class_path=[*others, *(class_path or ())],
            java=java,
            context=context,
        )
    findings = [] if result.passed else explain_text(result.output)
    if output_format is options.Format.JSON:
        tested = {"jar" if is_jar(file) else "wheel": file}
        print_json(**tested, **result.to_json(), findings=[each.to_json() for each in findings])
    else:
        explained = f"\n{format_findings(findings)}\n\n" if findings else ""
        print_text(f"{result.output.rstrip()}\n{explained}{result.summary}".lstrip("\n"))
    if not result.passed:
        raise typer.Exit(CheckFailedError.exit_code)


def run_command(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- CMD...", help="The command, such as: python train.py"),
    ] = None,
    profile: options.ProfileOption = options.DEFAULT_PROFILE,
    requirements: WithOption = None,
    files: RequirementsOption = None,
    python: VersionOption = None,
    offline: options.OfflineOption = False,
    require_sandbox: options.RequireSandboxOption = False,
) -> None:
    """Run a command from this folder in the target's sandbox."""
    from buildkit.core.context import Context
    from buildkit.sandbox.commands import run_in_sandbox

    # A progress bar would keep drawing over the command's own output.
    context = Context(listener=PlainLines(), offline=offline, require_sandbox=require_sandbox)
    wanted: Sequence[str | Path] = requirements or ()
    if files and arguments:
        from buildkit.wheelhouse.pipeline import wheels_for

        wanted, python = wheels_for(
            files, profile, requirements=wanted, python=python, context=context
        )
    exit_code = run_in_sandbox(
        arguments or (), profile, requirements=wanted, python=python, context=context
    )
    raise typer.Exit(exit_code)
