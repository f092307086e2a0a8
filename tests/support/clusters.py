"""A real Dask scheduler and workers on loopback, each from the Python that a test chooses."""

import json
import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress

from distributed import Client

from tests.support.processes import wait_until

_SCHEDULER = """
import asyncio, sys
from distributed import Scheduler

async def serve():
    loopback = dict(host="127.0.0.1", port=0, dashboard_address="127.0.0.1:0", dashboard=False)
    async with Scheduler(scheduler_file=sys.argv[1], **loopback) as scheduler:
        await scheduler.finished()

asyncio.run(serve())
"""
# One process imports Dask, and forks the other workers.
_WORKERS = """
import asyncio, os, sys
from distributed import Worker

async def serve():
    loopback = dict(host="127.0.0.1", dashboard_address="127.0.0.1:0", dashboard=False)
    async with Worker(sys.argv[1], nthreads=1, local_directory=".", **loopback) as worker:
        await worker.finished()

for _ in range(int(sys.argv[2]) - 1):
    if os.fork() == 0:
        break
asyncio.run(serve())
"""


class Cluster:
    def __init__(self, stack, folder, python):
        self._stack, self._folder = stack, folder
        self.scheduler_file = folder / "scheduler.json"
        self.scheduler = self._start(python, _SCHEDULER, self.scheduler_file)
        wait_until(lambda: self.scheduler_file.exists() and self.scheduler_file.read_text())
        self.address = json.loads(self.scheduler_file.read_text())["address"]
        self.client = stack.enter_context(Client(self.address, set_as_default=False))

    def add_workers(self, python, count=1):
        """Their addresses, and the first one's process."""
        before = set(self.client.nthreads())
        process = self._start(python, _WORKERS, self.address, count)
        wait_until(lambda: len(set(self.client.nthreads()) - before) == count)
        return sorted(set(self.client.nthreads()) - before), process

    def _start(self, python, code, *arguments):
        log = self._stack.enter_context((self._folder / "dask.log").open("a"))
        command = [python, "-B", "-c", code, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=self._folder, stderr=log, process_group=0)
        self._stack.callback(_end_group, process)
        return process


@contextmanager
def dask_cluster(folder, python):
    with ExitStack() as stack:
        yield Cluster(stack, folder, python)


def _end_group(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
