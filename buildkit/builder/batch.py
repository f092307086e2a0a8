"""Several targets in one run. They take turns, so each has the whole job budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from buildkit.builder.pipeline import BuiltWheel, run_plan
from buildkit.builder.plan import Plan
from buildkit.builder.record.lockfile import with_ledger
from buildkit.core.context import Context
from buildkit.core.errors import BuildkitError, InputError, from_os_error


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    result: BuiltWheel | BuildkitError


def run_plans(
    plans: Sequence[Plan], output: Path | str, *, context: Context | None = None
) -> Iterator[Outcome]:
    """Carry out each plan, whatever became of those before it.

    Wheels for different profiles can have the same name, so with several profiles each gets a
    folder in `output`.
    """
    context = context or Context()
    profiles = {plan.profile.name: plan.profile for plan in plans}
    for plan in plans:
        if profiles[plan.profile.name] != plan.profile:
            raise InputError(f"Two profiles are named '{plan.profile.name}'.", "Rename one file.")
        with_ledger(context, plan)  # a lock file that lacks one of them is refused at once
    for number, plan in enumerate(plans, 1):
        if len(plans) > 1:
            target = f"{plan.profile.name}, Python {plan.python}"
            context.note(f"Target {number} of {len(plans)}: {target}")
        folder = Path(output, plan.profile.name) if len(profiles) > 1 else output
        result = _attempt(plan, folder, context)
        yield Outcome(result.plan if isinstance(result, BuiltWheel) else plan, result)


def _attempt(plan: Plan, output: Path | str, context: Context) -> BuiltWheel | BuildkitError:
    try:
        return run_plan(plan, output, context=context)
    except BuildkitError as error:
        return error
    except OSError as error:
        return from_os_error(error)
