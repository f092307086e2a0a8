"""What the commands that plan a build share: their options, running the plans, and printing.

The options derive from the fields of `Settings`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import wraps
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from buildkit.builder.settings import ONE_BUILD_EACH, OPTIONS, RUN_OPTIONS, Settings
from buildkit.cli import options
from buildkit.cli.options import CommandFunction, Format, keyword_parameter, parameter_for
from buildkit.cli.output import print_error, print_json, print_result, print_text, reporting_context
from buildkit.core.errors import BuildkitError, InputError
from buildkit.core.options import given_settings

if TYPE_CHECKING:
    from buildkit.builder.matrix import Outcome
    from buildkit.builder.outputs import Output
    from buildkit.builder.plan import Plan
    from buildkit.core.context import Context

DEFAULT_LOCK = Path("buildkit.lock")
_SOURCE_HELP = "NAME[==VERSION], git+URL[@REF], a project's or a recipe's folder, or an sdist."
_SWITCHES = {name: option for name, option in RUN_OPTIONS.items() if option.is_switch}


@dataclass(frozen=True)
class BuildRequest:
    """The settings for each profile with each Python, and switches such as --offline."""

    settings: list[Settings]
    switches: dict[str, bool]

    def with_changes(self, **changes: Any) -> "BuildRequest":
        return replace(self, settings=[replace(each, **changes) for each in self.settings])

    def without_compiling(self) -> "BuildRequest":
        """Drop the compile servers, so that a variable which names one is no obstacle."""
        return self.with_changes(compiler_cache=None, distcc=None)

    @contextmanager
    def planned(self, *, fetch: bool = True) -> Iterator[tuple["Context", list["Plan"]]]:
        """Yield the context and every plan, so that any mistake is refused before the first build.

        Progress shows until the block ends.
        """
        from buildkit.builder.planning import make_plan

        with reporting_context(**self.switches) as context:
            plans: list[Plan] = []
            for plan in (make_plan(context, each, fetch=fetch) for each in self.settings):
                if all((plan.profile, plan.python) != (it.profile, it.python) for it in plans):
                    plans.append(plan)
            yield context, plans


def with_settings(*, without: Sequence[str] = ()) -> Callable[[CommandFunction], CommandFunction]:
    """Put the shared options in the place of a command's first parameter, a `BuildRequest`."""
    source = options.option("SOURCE", _SOURCE_HELP, autocompletion=options.complete_source)
    shared = [
        keyword_parameter("source", Annotated[str, source]),
        *(
            parameter_for(name, option, repeatable=name in ONE_BUILD_EACH)
            for name, option in (OPTIONS | _SWITCHES).items()
        ),
    ]
    shared = [each for each in shared if each.name not in without]

    def decorate(command: CommandFunction) -> CommandFunction:
        @wraps(command)
        def run(invocation: typer.Context, **values: Any) -> None:
            values |= _project_defaults(invocation, values)
            command(_parse_request({each.name: values.pop(each.name) for each in shared}), **values)

        invocation = keyword_parameter("invocation", typer.Context)
        return options.with_parameters(run, [invocation, *shared])

    return decorate


def _project_defaults(invocation: typer.Context, values: dict[str, Any]) -> dict[str, Any]:
    """Return the values in the project folder's [tool.buildkit], for the options not given."""
    from buildkit.builder.source.project_settings import project_options
    from buildkit.builder.source.resolve import project_folder

    stated = project_options(folder) if (folder := project_folder(values["source"])) else {}
    if values["test_command"] is not None:
        if values["test"]:
            raise InputError(
                "--test-command and --no-test contradict each other.", "Leave one of them out."
            )
        stated.pop("test", None)
    origins = {name: invocation.get_parameter_source(name) for name in stated.keys() & values}
    return {name: stated[name] for name, it in origins.items() if it and it.name == "DEFAULT"}


def _parse_request(values: dict[str, Any]) -> BuildRequest:
    switches = {name: values.pop(name, False) for name in _SWITCHES}
    if switches.pop("locked"):  # naming a lock file means using it too
        values["lock"] = values["lock"] or DEFAULT_LOCK
    targets = [values.pop(name) or [getattr(Settings, name)] for name in ONE_BUILD_EACH]
    source = values.pop("source")
    given = given_settings(Settings, values)
    settings = [
        Settings(source, profile, python=python, **given) for profile, python in product(*targets)
    ]
    return BuildRequest(settings, switches)


def run_builds(
    request: BuildRequest,
    output: "Output[Any]",
    folder: Path,
    output_format: Format,
    dry_run: bool,
    json_key: str,
    describe: Callable[[Any], list[str]],
) -> None:
    """Plan and build each target, and print the results. `describe` gives the lines of one."""
    from buildkit.builder.matrix import run_each

    outcomes: list[Outcome[Any]] = []
    try:
        with (
            request.planned(fetch=not dry_run) as (context, plans),
            closing(run_each(context, plans, output, folder, overlap=True)) as running,
        ):
            for outcome in () if dry_run else running:
                if isinstance(outcome.result, BuildkitError):
                    if len(plans) == 1:
                        raise outcome.result
                    print_error(outcome.result)
                outcomes.append(outcome)
    finally:  # the earlier results are there even if the run is interrupted
        built = [each.result for each in outcomes if not isinstance(each.result, BuildkitError)]
        failed = [each for each in outcomes if isinstance(each.result, BuildkitError)]
        if outcomes and output_format is Format.JSON:
            failures = [_failure(each.plan, each.result) for each in failed]
            print_json(**{json_key: [each.to_json() for each in built]}, failures=failures)
        elif outcomes:
            blocks = ["\n  ".join([str(each.path), *describe(each)]) for each in built]
            print_text("\n\n".join(blocks + ([_outcome_table(outcomes)] if outcomes[1:] else [])))
    if dry_run:
        text = "\n\n".join(map(_describe_plan, plans))
        print_result(output_format, text, plans=[plan.to_json() for plan in plans])
    elif failed:
        raise typer.Exit(failed[0].result.exit_code)


def _describe_plan(plan: "Plan") -> str:
    fields = plan.to_json()
    fields["defines"] = [f"{key}={value}" for key, value in fields["defines"].items()]
    fields["backend"] = [f"{key}={value}" for key, value in fields.pop("config_settings").items()]
    fields["env"] = [f"{key}={value}" for key, value in fields.pop("environment").items()]
    fields["links"] = fields.pop("native_libraries")
    fields["added"] = fields.pop("added_libraries", None)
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


def _outcome_table(outcomes: Sequence["Outcome[Any]"]) -> str:
    width = max(len("Profile"), *(len(each.plan.profile.name) for each in outcomes))
    lines = [f"{'Profile':<{width}}  Python  Result"]
    for each in outcomes:
        if isinstance(each.result, BuildkitError):
            result = f"FAILED: {each.result.cause.splitlines()[0].rstrip(':')}"
        else:
            result = f"{'tested' if each.plan.test else 'built'}: {each.result.path.name}"
        lines.append(f"{each.plan.profile.name:<{width}}  {each.plan.python:<6}  {result}")
    return "\n".join(lines)
