"""Several targets in one run. They take turns, so each has the whole job budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from buildkit.builder.outputs import Output
from buildkit.builder.pipeline import run_pipeline
from buildkit.builder.plan import Plan
from buildkit.builder.planning import on_usable_python
from buildkit.builder.record.lockfile import with_ledger
from buildkit.core.context import Context
from buildkit.core.errors import BuildkitError, InputError, from_os_error

Result = TypeVar("Result")


@dataclass(frozen=True)
class Outcome(Generic[Result]):
    plan: Plan
    result: Result | BuildkitError


def run_one(context: Context, plan: Plan, output: Output[Result], folder: Path) -> Result:
    return on_usable_python(context, plan, lambda plan: run_pipeline(context, plan, output, folder))


def run_each(
    context: Context, plans: Sequence[Plan], output: Output[Result], folder: Path
) -> Iterator[Outcome[Result]]:
    """Results for different profiles can have the same name, so each profile gets a folder."""
    profiles = {plan.profile.name: plan.profile for plan in plans}
    for plan in plans:
        if profiles[plan.profile.name] != plan.profile:
            raise InputError(f"Two profiles are named '{plan.profile.name}'.", "Rename one file.")
        with_ledger(context, plan)  # a lock file that lacks one of them is refused at once
    for number, plan in enumerate(plans, 1):
        if len(plans) > 1:
            target = f"{plan.profile.name}, Python {plan.python}"
            context.note(f"Target {number} of {len(plans)}: {target}")
        own = folder / plan.profile.name if len(profiles) > 1 else folder
        yield _attempt(context, plan, output, own)


def _attempt(context: Context, plan: Plan, output: Output[Result], folder: Path) -> Outcome[Result]:
    try:
        return on_usable_python(
            context, plan, lambda plan: Outcome(plan, run_pipeline(context, plan, output, folder))
        )
    except BuildkitError as error:
        return Outcome(plan, error)
    except OSError as error:
        return Outcome(plan, from_os_error(error))
