"""Running a program on the scheduler and the workers of a Dask cluster, which lack buildkit."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from buildkit.core.errors import UnavailableError
from buildkit.core.process import Completed
from buildkit.doctor.report import SCHEDULER

CONNECT_SECONDS = 10.0
GRACE_SECONDS = 2.0

# It travels as text, since a pickled function runs only on the Python version that made it. None
# in `argv` stands for the node's Python, which must see the packages that the node sees.
_ON_THE_NODE = """
import os, subprocess, sys
with open("/proc/self/maps", errors="replace") as maps:
    mapped = {line.rstrip().split(None, 5)[-1] for line in maps}
try:
    finished = subprocess.run(
        [sys.executable if part is None else part for part in argv],
        env=dict(os.environ, PYTHONPATH=os.pathsep.join(map(os.path.abspath, sys.path))),
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=seconds,
    )
    result = [finished.returncode, finished.stdout.decode(errors="replace"), False]
except subprocess.TimeoutExpired:
    result = [1, "", True]
result.append(sorted(p[:-10] for p in mapped if ".so" in p and p.endswith(" (deleted)")))
"""


@dataclass(frozen=True)
class Reply:
    finished: Completed
    replaced: tuple[str, ...]
    """The libraries in the node's own process that are no longer on disk."""


class Nodes:
    """Each call runs on the client's own event loop, under a time limit that Dask does not set."""

    def __init__(self, client: Any, loop: asyncio.AbstractEventLoop, timeout: float) -> None:
        self._client, self._loop, self._timeout = client, loop, timeout

    def names(self) -> list[str]:
        """The scheduler and every worker. `scheduler_info()` would list only five of them."""
        seconds = min(self._timeout, CONNECT_SECONDS)
        try:
            workers = wait_for(self._loop, lambda: self._client.scheduler.ncores(), seconds)
        except (OSError, AttributeError) as error:
            raise UnavailableError(
                f"The scheduler did not list its workers within {seconds:g} seconds.",
                "Check that it is still running, and that the client is not closed.",
            ) from error
        return [SCHEDULER, *sorted(workers)]

    def run(self, names: Sequence[str], argv: Sequence[str | None]) -> dict[str, Reply | str]:
        """Run `argv` on all of them at once. Gives each one's reply, or why there is none."""
        asked = [asyncio.run_coroutine_threadsafe(self._ask(n, argv), self._loop) for n in names]
        return {name: reply.result() for name, reply in zip(names, asked, strict=True)}

    async def _ask(self, name: str, argv: Sequence[str | None]) -> Reply | str:
        # In a thread, so that the node keeps answering its scheduler meanwhile.
        scope = {"code": _ON_THE_NODE, "argv": list(argv), "seconds": self._timeout}
        call = (asyncio.to_thread, eval, "exec(code, globals()) or result", scope)
        try:
            async with asyncio.timeout(self._timeout + GRACE_SECONDS):
                if name == SCHEDULER:
                    result = await self._client.run_on_scheduler(*call)
                else:
                    result = (await self._client.run(*call, workers=[name]))[name]
        except TimeoutError:
            return f"it gave no answer within {self._timeout:g} seconds"
        except Exception as error:  # Dask raises whatever the node or its connection raised
            return f"it could not be asked ({type(error).__name__}: {str(error)[:200]})"
        returncode, output, timed_out, replaced = result
        return Reply(Completed(returncode, output, timed_out), tuple(replaced))


def wait_for(loop: asyncio.AbstractEventLoop, call: Callable[[], Any], seconds: float) -> Any:
    async def limited() -> Any:
        async with asyncio.timeout(seconds):
            return await call()

    return asyncio.run_coroutine_threadsafe(limited(), loop).result()
