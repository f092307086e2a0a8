"""Plan, build, fetch and lock, from settings or from a `Plan`, for the API and the commands."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from buildkit.builder.inputs import lock_key
from buildkit.builder.matrix import Outcome, run_each
from buildkit.builder.outputs import BuiltWheel, Output, Result
from buildkit.builder.outputs.library import BuiltLibrary, LibraryOutput
from buildkit.builder.outputs.wheel import WheelOutput
from buildkit.builder.pipeline import run_pipeline, run_until_fetched
from buildkit.builder.plan import Plan
from buildkit.builder.planning import make_plan, run_on_usable_python
from buildkit.builder.settings import Settings
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import output_folder
from buildkit.core.ledger import Input, Ledger, Upgrade
from buildkit.core.options import takes_fields_of
from buildkit.records.lockfile import BuildKey, read_lock, write_lock
from buildkit.target.profile import ProfileRef


@dataclass(frozen=True, kw_only=True)
class _PlanArguments(Settings):
    context: Context | None = None


@dataclass(frozen=True, kw_only=True)
class _BuildArguments(_PlanArguments):
    output: Path | str = "dist"


@dataclass(frozen=True, kw_only=True)
class _LibraryArguments(_BuildArguments):
    run_next: bool = False


@takes_fields_of(_PlanArguments, ProfileRef=ProfileRef)
def plan_wheel(arguments: _PlanArguments) -> Plan:
    """Return what `build_wheel` would do with these arguments. Downloads and writes nothing."""
    return make_plan(arguments.context or Context(), arguments)


@takes_fields_of(_BuildArguments, ProfileRef=ProfileRef)
def build_wheel(arguments: _BuildArguments) -> BuiltWheel:
    """Build a recipe, a project's folder or an sdist into a wheel that works on the target."""
    context = arguments.context or Context()
    return run_plan(make_plan(context, arguments, fetch=True), arguments.output, context=context)


@takes_fields_of(_LibraryArguments, ProfileRef=ProfileRef)
def build_library(arguments: _LibraryArguments) -> BuiltLibrary:
    """Build a recipe's native library, or a CMake project's, into a folder in `output`."""
    context = arguments.context or Context()
    plan = make_plan(context, replace(arguments, as_library=True), fetch=True)
    return _run(context, plan, LibraryOutput(arguments.run_next), arguments.output)


def run_plan(plan: Plan, output: Path | str, *, context: Context | None = None) -> BuiltWheel:
    """Carry out a plan. The wheel reaches `output` only after its audit and its test pass."""
    return _run(context or Context(), plan, WheelOutput(), output)


def _run(context: Context, plan: Plan, output: Output[Result], folder: Path | str) -> Result:
    run = partial(run_pipeline, context, output=output, folder=Path(folder))
    return run_on_usable_python(context, plan, run)


def run_plans(
    plans: Sequence[Plan], output: Path | str, *, context: Context | None = None
) -> Iterator[Outcome[BuiltWheel]]:
    """Carry out each plan, whatever became of those before it.

    With several profiles, each gets a folder in `output`.
    """
    return run_each(context or Context(), plans, WheelOutput(), Path(output))


def fetch_inputs(plan: Plan, *, context: Context | None = None) -> list[Input]:
    """Fill the cache, so that the plan can be carried out offline. Conan's packages are built."""
    context = context or Context()
    return run_on_usable_python(context, plan, partial(run_until_fetched, context))


def lock_inputs(
    plans: Sequence[Plan],
    path: Path | str,
    *,
    upgrade: bool = False,
    upgrade_packages: Sequence[str] = (),
    context: Context | None = None,
) -> list[Input]:
    """Fetch the plans' inputs and pin them in a lock file, which keeps its other builds.

    Each pin that still fits is kept, unless `upgrade` or `upgrade_packages` asks for the newest.
    """
    path, newer = Path(path), Upgrade(upgrade, upgrade_packages)
    context = replace(context or Context(), ledger=Ledger(newer=newer))
    output_folder(path.parent)
    earlier = read_lock(path) if path.exists() else {}

    def fetch(plan: Plan) -> tuple[BuildKey, list[Input]]:
        return lock_key(plan), run_until_fetched(context, plan, relocking=True)

    builds: dict[BuildKey, list[Input]] = {}
    with context.scratch() as scratch:
        write_lock(kept := scratch / path.name, _pins_for_planning(earlier, newer))
        for given in plans:
            is_known = any(
                (name.partition(" ")[0], profile) == (given.recipe.name, given.profile.name)
                for name, profile, _ in earlier
            )
            plan, settings = given, replace(given.settings, lock=kept if is_known else None)
            if settings != plan.settings or plan.source.awaits_fetching:
                plan = make_plan(context, settings, fetch=True, relocking=True)
            key, builds[key] = run_on_usable_python(context, plan, fetch)
    pinned = sorted({each for inputs in builds.values() for each in inputs})
    if any(each.kind == "python" and "://" in each.group for each in pinned):
        raise InputError(
            "A requirement is given by its address, which a lock file does not keep.",
            "Take it from an index, or give its wheel with --with.",
        )
    newer.check_names({each.name for each in pinned})
    write_lock(path, {**earlier, **builds})
    return pinned


def _pins_for_planning(
    builds: Mapping[BuildKey, Iterable[Input]], newer: Upgrade
) -> dict[BuildKey, list[Input]]:
    """Return the pins without the upgraded ones that would choose the release or the compiler."""

    def is_kept(pin: Input) -> bool:
        return not (newer.everything or (pin.kind == "source" and newer.covers(pin.name)))

    return {key: list(filter(is_kept, pins)) for key, pins in builds.items()}
