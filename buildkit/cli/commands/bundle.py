from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from buildkit.cli import options
from buildkit.cli.commands.run import RequirementsOption, VersionOption, WithOption
from buildkit.cli.output import print_json, print_text
from buildkit.cli.progress import reporting_context

if TYPE_CHECKING:
    from buildkit.enclave import Bundle

EXAMPLE = """
    buildkit bundle -r requirements.txt --script train.py --include data
    buildkit bundle dist/catboost-*.whl --script train.py
"""


def command(
    wheels: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[WHEEL...]", help="Wheels to install, or a wheelhouse."),
    ] = None,
    files: RequirementsOption = None,
    profile: options.ProfileOption = "occlum",
    output: options.OutputOption = options.DEFAULT_OUTPUT,
    script: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The application. Default: the recipe's smoke test."),
    ] = None,
    includes: Annotated[
        list[Path] | None,
        typer.Option("--include", metavar="PATH", help="Copy this into /app. Repeatable."),
    ] = None,
    requirements: WithOption = None,
    python: VersionOption = None,
    threads: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The cap for OpenMP and OpenBLAS.")
    ] = None,
    headroom: Annotated[
        float, typer.Option(metavar="FACTOR", help="The limits, over the measured peak.")
    ] = 2,
    memory: Annotated[
        int | None, typer.Option(metavar="MB", min=1, help="Use this memory limit instead.")
    ] = None,
    like: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use exactly what this bundle.json pins.")
    ] = None,
    upgrade: Annotated[
        bool, typer.Option("--upgrade", help="With --like: keep every pin, and add what it lacks.")
    ] = False,
    run: Annotated[
        bool, typer.Option("--run", help="Build and run the enclave with the installed Occlum.")
    ] = False,
    offline: options.OfflineOption = False,
    require_sandbox: options.RequireSandboxOption = False,
    output_format: options.FormatOption = options.Format.TEXT,
) -> None:
    """Stage wheels and a script for an Occlum image."""
    from buildkit.enclave import bundle_wheels, occlum_is_installed, run_instance
    from buildkit.enclave.instance import require_occlum

    if run:
        require_occlum()
    with reporting_context(offline=offline, require_sandbox=require_sandbox) as context:
        bundle = bundle_wheels(
            wheels or (),
            profile,
            output=output,
            script=script,
            includes=includes or (),
            requirements=requirements or (),
            requirement_files=files or (),
            python=python,
            threads=threads,
            headroom=headroom,
            memory_mb=memory,
            like=like,
            upgrade=upgrade,
            context=context,
        )
        if occlum_is_installed() and not run:
            context.note("Occlum is installed here: add --run to build and run the enclave.")
    if output_format is options.Format.JSON:
        print_json(**bundle.to_json())
    else:
        print_text(_describe(bundle))
    if run:
        with reporting_context() as context:
            raise typer.Exit(run_instance(bundle, context=context))


def _describe(bundle: "Bundle") -> str:
    peak, limits = bundle.peak, bundle.resources
    warnings = sum(len(artifact.warnings) for artifact in bundle.audit.artifacts)
    return (
        f"{bundle.folder}\n"
        f"  audit: passed, with {warnings} warnings in bundle.json\n"
        f"  test: {bundle.test_summary}\n"
        f"  peak: {peak.mapped_mb} MB mapped, {peak.threads} threads\n"
        f"  limits: {limits.memory_mb} MB, {limits.threads} threads, headroom {bundle.headroom:g}\n"
        f"  start: occlum run {' '.join(bundle.command)}"
    )
