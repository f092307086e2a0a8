from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from buildkit.cli.commands.audit import ProvidedOption
from buildkit.cli.options import (
    DEFAULT_OUTPUT,
    DEFAULT_PROFILE,
    Format,
    FormatOption,
    OfflineOption,
    OutputOption,
    ProfileOption,
)
from buildkit.cli.output import print_json, print_text
from buildkit.cli.progress import reporting_context
from buildkit.core.errors import InputError

if TYPE_CHECKING:
    from buildkit.build.pipeline import BuiltWheel
    from buildkit.build.plan import Plan


def command(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A recipe (xgboost, xgboost==3.2.0, a recipe's folder), a project or an sdist.",
        ),
    ],
    profile: ProfileOption = DEFAULT_PROFILE,
    output: OutputOption = DEFAULT_OUTPUT,
    tree: Annotated[
        Path | None,
        typer.Option("--source", metavar="PATH", help="A local tree or sdist for the recipe."),
    ] = None,
    pythons: Annotated[
        list[str] | None,
        typer.Option("--python", metavar="VERSION", help="Build for this Python. Repeatable."),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option("-j", "--jobs", metavar="N", help="Default: what CPU and memory allow."),
    ] = None,
    defines: Annotated[
        list[str] | None,
        typer.Option("-D", metavar="KEY=VALUE", help="Set a CMake variable. Repeatable."),
    ] = None,
    library_dirs: Annotated[
        list[Path] | None,
        typer.Option("-L", metavar="DIR", help="Find libraries to bundle here too. Repeatable."),
    ] = None,
    provided: ProvidedOption = None,
    requirements: Annotated[
        list[str] | None,
        typer.Option("--with", metavar="WHEEL|REQ", help="Install this for the test. Repeatable."),
    ] = None,
    no_test: Annotated[bool, typer.Option("--no-test", help="Audit, but do not run it.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and stop.")] = False,
    offline: OfflineOption = False,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Build a wheel for the target, repair and audit it, and test it on the target's libc."""
    from buildkit.build.pipeline import run_plan
    from buildkit.build.plan import plan_wheel

    versions: list[str | None] = [*dict.fromkeys(pythons or ())] or [None]
    built: list[BuiltWheel] = []
    try:
        with reporting_context(offline=offline) as context:
            plans = [
                plan_wheel(
                    source,
                    profile,
                    tree=tree,
                    python=python,
                    jobs=jobs,
                    defines=dict(map(_parse_define, defines or ())),
                    test=not no_test,
                    library_dirs=library_dirs or (),
                    provided=provided or (),
                    requirements=requirements or (),
                    context=context,
                )
                for python in versions
            ]
            for plan in () if dry_run else plans:
                built.append(run_plan(plan, output, context=context))
    finally:  # wheels for earlier Pythons are there even if a later one fails
        if built and output_format is Format.JSON:
            print_json(wheels=[wheel.to_json() for wheel in built])
        elif built:
            print_text("\n\n".join(map(_describe, built)))
    if dry_run and output_format is Format.JSON:
        print_json(plans=[plan.to_json() for plan in plans])
    elif dry_run:
        print_text("\n\n".join(map(_describe_plan, plans)))


def _parse_define(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"-D {text} has no value.", f"Write -D {text}=VALUE.")
    return key.partition(":")[0], value  # CMake's KEY:TYPE=VALUE is accepted too


def _describe_plan(plan: "Plan") -> str:
    fields = plan.to_json()
    fields["defines"] = [f"{key}={value}" for key, value in fields["defines"].items()]
    fields["test"] = "in the target's sandbox" if plan.test else "skipped"
    return "\n".join(
        f"{key + ':':<10}{', '.join(value) if isinstance(value, list) else value}"
        for key, value in fields.items()
        if value
    )


def _describe(wheel: "BuiltWheel") -> str:
    lines = [str(wheel.path), f"  audit: passed for {wheel.plan.profile.name}"]
    for artifact in wheel.audit.artifacts:
        lines += [
            f"    {finding.severity}: {finding.file}: {finding.message}"
            for finding in artifact.findings
        ]
    lines.append(f"  test: {wheel.test.summary if wheel.test else 'not run (--no-test)'}")
    return "\n".join(lines)
