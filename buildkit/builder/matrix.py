"""Several targets in one run. Each profile's Pythons take turns, since they share a workspace.

Builds side by side within one number of jobs, told of as if they ran in turn.
"""

import json
import shutil
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Generic, TypeVar, cast

from buildkit.builder.cache.timing import Stopwatch, Timing
from buildkit.builder.lockfile import with_ledger
from buildkit.builder.outputs import BuiltWheel, Output, write_report
from buildkit.builder.pipeline import run_pipeline
from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.planning import on_usable_python
from buildkit.builder.test import run_test
from buildkit.core import process
from buildkit.core.context import Context, Event
from buildkit.core.errors import BuildkitError, InputError, from_os_error
from buildkit.core.files import data_folder, output_folder, read_text, replacing, write_script
from buildkit.core.prune import refuse_damage
from buildkit.sandbox.wheels import python_for, read_wheel

Result = TypeVar("Result")
Work = Callable[[Context], Iterable[Result]]


def overlapped(context: Context, works: Sequence[Work[Result]], jobs: int) -> Iterator[Result]:
    """The events and results of each wait until those before it have ended."""
    queues: list[SimpleQueue[Event | Result | None]] = [SimpleQueue() for _ in works]

    def carry_out(work: Work[Result], queue: SimpleQueue[Event | Result | None]) -> None:
        def listen(event: Event) -> None:
            process.heed_interrupt()
            queue.put(event)

        try:
            for result in work(replace(context, listener=listen, job_slot=slot)):
                queue.put(result)
        finally:
            queue.put(None)

    def tell(item: Event | Result) -> Iterator[Result]:
        if isinstance(item, Event):
            context.emit(item)
        else:
            yield item

    try:
        with (
            job_slots(context, jobs) as slot,
            # The threads catch warnings out of order, and would not restore what they found.
            warnings.catch_warnings(record=True),
            process.interrupting(ThreadPoolExecutor(max(2, jobs // 2))) as pool,
        ):
            futures = [pool.submit(carry_out, *each) for each in zip(works, queues, strict=True)]
            for future, queue in zip(futures, queues, strict=True):
                while (item := queue.get()) is not None:
                    yield from tell(item)
                future.result()
    except KeyboardInterrupt:  # a later one may have ended already
        for queue in queues:
            while not queue.empty() and (item := queue.get()) is not None:
                yield from tell(item)
        raise


def has_job_slots() -> bool:
    return shutil.which("flock") is not None


@contextmanager
def job_slots(context: Context, jobs: int) -> Iterator[Path]:
    """Make's own jobserver would not do: few backends heed it, and an older make refuses it."""
    with context.scratch() as folder:
        script = folder / "in-a-slot.sh"
        write_script(script, read_text(data_folder("toolchains") / script.name))
        (folder / "flock").symlink_to(str(shutil.which("flock")))
        for number in range(jobs):
            (folder / f"job-{number}").touch()
        yield script


@dataclass(frozen=True)
class Outcome(Generic[Result]):
    plan: Plan
    result: Result | BuildkitError


@dataclass
class _NameTakenError(Exception):
    earlier: BuiltWheel


@dataclass(frozen=True)
class _Sparing(Generic[Result]):
    """An output that replaces no wheel of this run, which has been tested on another Python."""

    output: Output[Result]
    taken: Mapping[str, BuiltWheel]

    def check(self, plan: Plan, folder: Path) -> None:
        self.output.check(plan, folder)

    def publish(
        self, context: Context, built: BuiltWheel, workspace: Workspace, folder: Path
    ) -> Result:
        earlier = self.taken.get(built.path.name)
        if earlier and earlier.sha256 != built.sha256 and earlier.plan.python != built.plan.python:
            raise _NameTakenError(earlier)
        return self.output.publish(context, built, workspace, folder)


def run_one(context: Context, plan: Plan, output: Output[Result], folder: Path) -> Result:
    return on_usable_python(context, plan, lambda plan: run_pipeline(context, plan, output, folder))


def run_each(
    context: Context,
    plans: Sequence[Plan],
    output: Output[Result],
    folder: Path,
    *,
    overlap: bool = False,
) -> Generator[Outcome[Result], None, None]:
    """Results for different profiles can have the same name, so each profile gets a folder."""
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
            outcome = _attempt(context, plan, output, folders[plan.profile.name], wheels)
            if isinstance(outcome.result, BuiltWheel):
                wheels.append(outcome.result)
            yield outcome

    if overlap and len(profiles) > 1 and all(map(_can_share_jobs, plans)) and has_job_slots():
        groups = ([plan for plan in plans if plan.profile.name == name] for name in profiles)
        works = [partial(in_turn, group) for group in groups]
        yield from overlapped(context, works, min(plan.jobs for plan in plans))
    else:
        yield from in_turn(plans, context)


def _can_share_jobs(plan: Plan) -> bool:
    """nvcc waits for no slot, and distcc has slots of its own."""
    return plan.jobs > 1 and not plan.cuda and not plan.servers.workers


def _attempt(
    context: Context, plan: Plan, output: Output[Result], folder: Path, wheels: Sequence[BuiltWheel]
) -> Outcome[Result]:
    def carry_out(plan: Plan) -> Outcome[Result]:
        if earlier := next((each for each in wheels if _serves(each, plan)), None):
            return Outcome(plan, cast(Result, _test_again(context, plan, earlier)))
        taken = {each.path.name: each for each in wheels if each.plan.variant == plan.variant}
        try:
            return Outcome(plan, run_pipeline(context, plan, _Sparing(output, taken), folder))
        except _NameTakenError as error:
            context.warn(f"The new wheel would replace {error.earlier.path.name}, and is dropped.")
            return Outcome(plan, cast(Result, _test_again(context, plan, error.earlier)))

    try:
        return on_usable_python(context, plan, carry_out)
    except BuildkitError as error:
        return Outcome(plan, error)
    except OSError as error:
        return Outcome(plan, from_os_error(error))


def _serves(built: BuiltWheel, plan: Plan) -> bool:
    """An abi3 wheel serves later Pythons. Another build would replace it, untested on the first."""
    if replace(built.plan.settings, python=plan.settings.python) != plan.settings:
        return False
    try:
        return bool(python_for([read_wheel(built.path)], plan.profile, plan.python))
    except InputError:
        return False


def _test_again(context: Context, plan: Plan, built: BuiltWheel) -> BuiltWheel:
    context.note(f"{built.path.name} serves Python {plan.python} too, so it is not built again.")
    stopwatch, log = Stopwatch(context.listener), context.new_log(plan.recipe.name)
    context = with_ledger(replace(context, listener=stopwatch), plan)
    log.touch()
    test = run_test(context, plan, built.path, log) if plan.test else None
    if test:
        if plan.lock:
            refuse_damage(context, contents=True)
        report = json.loads(built.report.read_bytes())
        report["further_tests"] = [*report.get("further_tests", ()), test.to_json()]
        with replacing(built.report) as unfinished:
            write_report(unfinished, report)
    timing = Timing(steps=stopwatch.steps())
    return replace(built, plan=plan, test=test, log=log, reused=True, timing=timing)
