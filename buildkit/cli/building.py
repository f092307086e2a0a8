"""What the commands wheel and build share: running the plans, and printing what became of them."""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from buildkit.cli.options import Format
from buildkit.cli.output import print_json, print_text, printable
from buildkit.cli.planning import Request
from buildkit.core.errors import BuildkitError

if TYPE_CHECKING:
    from buildkit.builder.batch import Outcome
    from buildkit.builder.outputs import BuiltWheel, Output
    from buildkit.builder.plan import Plan

DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Print the plan and stop.")]


def run_builds(
    request: Request,
    output: "Output[Any]",
    folder: Path,
    output_format: Format,
    dry_run: bool,
    json_key: str,
    describe: Callable[[Any], list[str]],
) -> None:
    """`describe` gives the lines under a result's path."""
    from buildkit.builder.batch import run_each

    outcomes: list[Outcome[Any]] = []
    try:
        with (
            request.planned() as (context, plans),
            closing(run_each(context, plans, output, folder, overlap=True)) as running,
        ):
            for outcome in () if dry_run else running:
                if isinstance(outcome.result, BuildkitError):
                    if len(plans) == 1:
                        raise outcome.result
                    typer.echo(f"error: {printable(str(outcome.result))}", err=True)
                outcomes.append(outcome)
    finally:  # the earlier results are there even if the run is interrupted
        built = [each.result for each in outcomes if not isinstance(each.result, BuildkitError)]
        failed = [each for each in outcomes if isinstance(each.result, BuildkitError)]
        if outcomes and output_format is Format.JSON:
            failures = [_failure(each.plan, each.result) for each in failed]
            print_json(**{json_key: [each.to_json() for each in built]}, failures=failures)
        elif outcomes:
            blocks = ["\n  ".join([str(each.path), *describe(each)]) for each in built]
            print_text("\n\n".join(blocks + ([_table(outcomes)] if outcomes[1:] else [])))
    if dry_run and output_format is Format.JSON:
        print_json(plans=[plan.to_json() for plan in plans])
    elif dry_run:
        print_text("\n\n".join(map(_describe_plan, plans)))
    elif failed:
        raise typer.Exit(failed[0].result.exit_code)


def describe_checks(built: "BuiltWheel") -> list[str]:
    lines = [f"audit: passed for {built.plan.profile.name}"]
    for artifact in built.audit.artifacts:
        lines += [f"  {each.severity}: {each.file}: {each.message}" for each in artifact.findings]
    lines += [f"accepted: {each.splitlines()[0]}" for each in built.accepted]
    lines += [f"tuned: {built.plan.describe_tuning()}"] if built.plan.untuned else []
    lines += ["reproducible: the same in two builds"] if built.plan.verify_reproducible else []
    return [*lines, f"test: {built.test.summary if built.test else 'not run (--no-test)'}"]


def _describe_plan(plan: "Plan") -> str:
    fields = plan.to_json()
    fields["defines"] = [f"{key}={value}" for key, value in fields["defines"].items()]
    fields["backend"] = [f"{key}={value}" for key, value in fields.pop("config_settings").items()]
    fields["env"] = [f"{key}={value}" for key, value in fields.pop("environment").items()]
    fields["links"] = fields.pop("native_libraries")
    command = f": {text}" if (text := fields.pop("test_command")) else ""
    fields["test"] = f"in the target's sandbox{command}" if plan.test else "skipped"
    fields["tuned"], fields["untuned"] = plan.describe_tuning(), None
    fields["verify"] = fields.pop("verify_reproducible") and "by building twice"
    fields["epoch"] = fields.pop("source_date_epoch")
    return "\n".join(
        f"{key + ':':<10}{', '.join(value) if isinstance(value, list) else value}"
        for key, value in fields.items()
        if value
    )


def _failure(plan: "Plan", error: BuildkitError) -> dict[str, object]:
    return {"plan": plan.to_json(), "error": str(error), "exit_code": error.exit_code}


def _table(outcomes: Sequence["Outcome[Any]"]) -> str:
    width = max(len("Profile"), *(len(each.plan.profile.name) for each in outcomes))
    lines = [f"{'Profile':<{width}}  Python  Result"]
    for each in outcomes:
        if isinstance(each.result, BuildkitError):
            result = f"FAILED: {each.result.cause.splitlines()[0].rstrip(':')}"
        else:
            result = f"{'tested' if each.plan.test else 'built'}: {each.result.path.name}"
        lines.append(f"{each.plan.profile.name:<{width}}  {each.plan.python:<6}  {result}")
    return "\n".join(lines)
