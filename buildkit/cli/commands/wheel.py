from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from buildkit.cli import planning
from buildkit.cli.commands.audit import ProvidedOption
from buildkit.cli.describing import describe_checks, describe_plan
from buildkit.cli.options import (
    DEFAULT_OUTPUT,
    ComputeOption,
    CudaOption,
    Format,
    FormatOption,
    OfflineOption,
    OutputOption,
    RequireSandboxOption,
    joined,
)
from buildkit.cli.output import print_json, print_text, printable
from buildkit.cli.progress import reporting_context
from buildkit.core.errors import BuildkitError

if TYPE_CHECKING:
    from buildkit.builder.batch import Outcome
    from buildkit.builder.pipeline import BuiltWheel


def command(
    source: planning.SourceArgument,
    profiles: planning.ProfilesOption = None,
    output: OutputOption = DEFAULT_OUTPUT,
    tree: planning.TreeOption = None,
    pythons: planning.PythonsOption = None,
    compute: ComputeOption = None,
    cuda: CudaOption = None,
    features: planning.FeaturesOption = None,
    jobs: planning.JobsOption = None,
    defines: planning.DefinesOption = None,
    library_dirs: planning.LibraryDirsOption = None,
    provided: ProvidedOption = None,
    requirements: planning.WithOption = None,
    no_test: planning.NoTestOption = False,
    no_tuning: Annotated[
        bool, typer.Option("--no-tuning", help="Compile file by file, as upstream does.")
    ] = False,
    compiler_cache: planning.CompilerCacheOption = None,
    distcc: planning.DistccOption = None,
    conan_remote: planning.ConanRemoteOption = None,
    locked: planning.LockedOption = False,
    lock_file: planning.LockFileOption = None,
    verify_reproducible: Annotated[
        bool, typer.Option("--verify-reproducible", help="Build twice from nothing, and compare.")
    ] = False,
    dry_run: planning.DryRunOption = False,
    offline: OfflineOption = False,
    require_sandbox: RequireSandboxOption = False,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Build a wheel for the target, repair and audit it, and test it on the target's libc."""
    from buildkit.builder.batch import run_plans

    outcomes: list[Outcome] = []
    try:
        with reporting_context(offline=offline, require_sandbox=require_sandbox) as context:
            plans = planning.plan_each(
                source,
                profiles,
                pythons,
                context,
                tree=tree,
                compute=joined(compute),
                cuda=cuda,
                features=features or (),
                jobs=jobs,
                defines=planning.parse_defines(defines),
                test=not no_test,
                library_dirs=library_dirs or (),
                provided=provided or (),
                requirements=requirements or (),
                tuning=not no_tuning,
                lock=planning.lock_to_use(locked, lock_file),
                verify_reproducible=verify_reproducible,
                compiler_cache=compiler_cache,
                conan_remote=conan_remote,
                distcc=distcc,
            )
            for outcome in () if dry_run else run_plans(plans, output, context=context):
                if isinstance(outcome.result, BuildkitError):
                    if len(plans) == 1:
                        raise outcome.result
                    typer.echo(f"error: {printable(str(outcome.result))}", err=True)
                outcomes.append(outcome)
    finally:  # the earlier wheels are there even if the run is interrupted
        if outcomes:
            _print_outcomes(outcomes, output_format)
    if dry_run and output_format is Format.JSON:
        print_json(plans=[plan.to_json() for plan in plans])
    elif dry_run:
        print_text("\n\n".join(map(describe_plan, plans)))
    for outcome in outcomes:
        if isinstance(outcome.result, BuildkitError):
            raise typer.Exit(outcome.result.exit_code)


def _print_outcomes(outcomes: Sequence["Outcome"], output_format: Format) -> None:
    built = [each.result for each in outcomes if not isinstance(each.result, BuildkitError)]
    if output_format is Format.TEXT:
        table = [_table(outcomes)] if len(outcomes) > 1 else []
        print_text("\n\n".join([*map(_describe, built), *table]))
        return
    failures = [
        {"plan": each.plan.to_json(), "error": str(error), "exit_code": error.exit_code}
        for each in outcomes
        if isinstance(error := each.result, BuildkitError)
    ]
    print_json(wheels=[wheel.to_json() for wheel in built], failures=failures)


def _table(outcomes: Sequence["Outcome"]) -> str:
    width = max(len("Profile"), *(len(each.plan.profile.name) for each in outcomes))
    lines = [f"{'Profile':<{width}}  Python  Result"]
    for each in outcomes:
        if isinstance(each.result, BuildkitError):
            result = f"FAILED: {each.result.cause.splitlines()[0].rstrip(':')}"
        else:
            result = f"{'tested' if each.result.test else 'built'}: {each.result.path.name}"
        lines.append(f"{each.plan.profile.name:<{width}}  {each.plan.python:<6}  {result}")
    return "\n".join(lines)


def _describe(wheel: "BuiltWheel") -> str:
    twice = ", the same in two builds" if wheel.plan.verify_reproducible else ""
    lines = [*describe_checks(wheel), f"sha256: {wheel.sha256}{twice}", *wheel.timing.describe()]
    return "\n  ".join([str(wheel.path), *lines])
