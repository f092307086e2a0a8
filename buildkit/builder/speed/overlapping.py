"""Builds side by side within one number of jobs, told of as if they ran in turn."""

import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.data import data_folder
from buildkit.core.events import Event
from buildkit.core.files import read_text, write_script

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
