"""Build for several profiles and Pythons in one run.

A profile's Pythons take turns, since they share a workspace. Different profiles may run side by
side within one number of jobs, and their progress is shown as if they ran in turn.
"""

import json
import shutil
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Generic, cast

from buildkit.binary.wheel import read_wheel
from buildkit.builder.cache.timing import Stopwatch, Timing
from buildkit.builder.inputs import with_ledger
from buildkit.builder.outputs import BuiltWheel, Output, Result
from buildkit.builder.pipeline import check_pinned_contents, run_pipeline
from buildkit.builder.plan import Plan
from buildkit.builder.planning import run_on_usable_python
from buildkit.builder.test import run_test
from buildkit.core import process
from buildkit.core.context import Context, Event
from buildkit.core.errors import BuildkitError, InputError, from_os_error
from buildkit.core.files import data_folder, output_folder, read_text, write_script
from buildkit.records.output_folder import write_report
from buildkit.sandbox.install import python_for

Work = Callable[[Context], Iterable[Result]]


@dataclass(frozen=True)
class Outcome(Generic[Result]):
    """A plan, and its result or the error that ended it."""

    plan: Plan
    result: Result | BuildkitError


def run_each(
    context: Context,
    plans: Sequence[Plan],
    output: Output[Result],
    folder: Path,
    *,
    overlap: bool = False,
) -> Generator[Outcome[Result], None, None]:
    """Carry out each plan, whatever became of those before it.

    Results for different profiles can have the same name, so each profile gets a folder.
    """
    context = context.writing_to(folder)
    profiles = {plan.profile.name: plan.profile for plan in plans}
    for plan in plans:
        if profiles[plan.profile.name] != plan.profile:
            raise InputError(f"Two profiles are named '{plan.profile.name}'.", "Rename one file.")
        with_ledger(context, plan)  # a lock file that lacks one of them is refused at once
    folders = {it: output_folder(folder / it if len(profiles) > 1 else folder) for it in profiles}

    def in_turn(some: Iterable[Plan], context: Context) -> Iterator[Outcome[Result]]:
        wheels: list[BuiltWheel] = []
        for plan in some:
            if len(plans) > 1:
                target = f"{plan.profile.name}, Python {plan.python}"
                context.note(f"Target {plans.index(plan) + 1} of {len(plans)}: {target}")
            outcome = _build_target(context, plan, output, folders[plan.profile.name], wheels)
            if isinstance(outcome.result, BuiltWheel):
                wheels.append(outcome.result)
            yield outcome

    if overlap and len(profiles) > 1 and all(map(_can_share_jobs, plans)) and shutil.which("flock"):
        groups = ([plan for plan in plans if plan.profile.name == name] for name in profiles)
        works = [partial(in_turn, group) for group in groups]
        yield from overlapped(context, works, min(plan.jobs for plan in plans))
    else:
        yield from in_turn(plans, context)


def _build_target(
    context: Context, plan: Plan, output: Output[Result], folder: Path, wheels: Sequence[BuiltWheel]
) -> Outcome[Result]:
    """Build one target, or test one of the run's earlier `wheels` if that supports it too."""

    def check_name_is_free(built: BuiltWheel) -> None:
        """Never replace a wheel that this run has tested on another Python."""
        taken = {each.path.name: each for each in wheels if each.plan.variant == built.plan.variant}
        earlier = taken.get(built.path.name)
        if earlier and earlier.sha256 != built.sha256 and earlier.plan.python != built.plan.python:
            raise _NameTakenError(earlier)

    def build_or_share(plan: Plan) -> Outcome[Result]:
        if earlier := next((each for each in wheels if _supports(each, plan)), None):
            return Outcome(plan, cast(Result, _test_again(context, plan, earlier)))
        try:
            return Outcome(plan, run_pipeline(context, plan, output, folder, check_name_is_free))
        except _NameTakenError as error:
            context.warn(f"The new wheel would replace {error.earlier.path.name}, and is dropped.")
            return Outcome(plan, cast(Result, _test_again(context, plan, error.earlier)))

    try:
        return run_on_usable_python(context, plan, build_or_share)
    except BuildkitError as error:
        return Outcome(plan, error)
    except OSError as error:
        return Outcome(plan, from_os_error(error))


@dataclass
class _NameTakenError(Exception):
    """The new wheel has the name of one that this run has made for another Python."""

    earlier: BuiltWheel


def _supports(built: BuiltWheel, plan: Plan) -> bool:
    """Return whether the wheel also fits the plan's Python, as an abi3 wheel does later ones.

    Another build would replace it, and be untested on the first Python.
    """
    if replace(built.plan.settings, python=plan.settings.python) != plan.settings:
        return False
    try:
        return bool(python_for([read_wheel(built.path)], plan.profile, plan.python))
    except InputError:
        return False


def _test_again(context: Context, plan: Plan, built: BuiltWheel) -> BuiltWheel:
    """Test a published wheel on the plan's Python, and add that test to its report."""
    context.note(f"{built.path.name} supports Python {plan.python} too, so it is not built again.")
    stopwatch, log = Stopwatch(context.listener), context.new_log(plan.recipe.name)
    context = with_ledger(replace(context, listener=stopwatch), plan)
    log.touch()
    test = run_test(context, plan, built.path, log) if plan.test else None
    if test:
        check_pinned_contents(context)
        report = json.loads(built.report.read_bytes())
        report["further_tests"] = [*report.get("further_tests", ()), test.to_json()]
        write_report(built.report, report)
    timing = Timing(steps=stopwatch.steps())
    return replace(built, plan=plan, test=test, log=log, reused=True, timing=timing)


def _can_share_jobs(plan: Plan) -> bool:
    """Return whether its compilers wait for a job slot. nvcc and distcc do not."""
    return plan.jobs > 1 and not plan.cuda and not plan.servers.workers


def overlapped(context: Context, works: Sequence[Work[Result]], jobs: int) -> Iterator[Result]:
    """Run the works in threads. The events and results of each wait for those before it."""
    queues: list[SimpleQueue[Event | Result | None]] = [SimpleQueue() for _ in works]

    def run_work(work: Work[Result], queue: SimpleQueue[Event | Result | None]) -> None:
        def listen(event: Event) -> None:
            process.check_interrupt()
            queue.put(event)

        try:
            for result in work(replace(context, listener=listen, job_slot=slot)):
                queue.put(result)
        finally:
            queue.put(None)

    def pass_on(item: Event | Result) -> Iterator[Result]:
        if isinstance(item, Event):
            context.emit(item)
        else:
            yield item

    try:
        with (
            job_slots(context, jobs) as slot,
            # The threads catch warnings out of order, and would not restore what they found.
            warnings.catch_warnings(record=True),
            process.thread_pool(max(2, jobs // 2)) as submit,
        ):
            futures = [submit(run_work, *each) for each in zip(works, queues, strict=True)]
            for future, queue in zip(futures, queues, strict=True):
                while (item := queue.get()) is not None:
                    yield from pass_on(item)
                future.result()
    except KeyboardInterrupt:  # a later one may have ended already
        for queue in queues:
            while not queue.empty() and (item := queue.get()) is not None:
                yield from pass_on(item)
        raise


@contextmanager
def job_slots(context: Context, jobs: int) -> Iterator[Path]:
    """Yield a script that runs a compiler once one of `jobs` slots is free.

    Make's own jobserver would not do: few backends heed it, and an older make refuses it.
    """
    with context.scratch() as folder:
        script = folder / "in-a-slot.sh"
        write_script(script, read_text(data_folder("toolchains") / script.name))
        (folder / "flock").symlink_to(str(shutil.which("flock")))
        for number in range(jobs):
            (folder / f"job-{number}").touch()
        yield script
