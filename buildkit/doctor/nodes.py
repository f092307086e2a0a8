"""Connect to a Dask cluster, and run a program on its nodes, which lack buildkit."""

import asyncio
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import parse_json, read_text
from buildkit.core.process import Completed
from buildkit.doctor.report import SCHEDULER

_CONNECT_SECONDS = 10.0
_GRACE_SECONDS = 2.0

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

if TYPE_CHECKING:
    from distributed import Client

Cluster: TypeAlias = "Client | Path | str"
"""A connected client, a scheduler's address, or a scheduler file."""


@dataclass(frozen=True)
class Reply:
    """The outcome of a program on one node."""

    finished: Completed
    replaced: tuple[str, ...]
    """The libraries in the node's own process that are no longer on disk."""


class Nodes:
    """Runs programs on a cluster's nodes.

    Each call runs on the client's own event loop, under a time limit that Dask does not set.
    """

    def __init__(self, client: Any, loop: asyncio.AbstractEventLoop, timeout: float) -> None:
        self._client, self._loop, self._timeout = client, loop, timeout

    def names(self) -> list[str]:
        """Return the scheduler and every worker. `scheduler_info()` would list only five."""
        seconds = min(self._timeout, _CONNECT_SECONDS)
        try:
            workers = _wait_for(self._loop, lambda: self._client.scheduler.ncores(), seconds)
        except (OSError, AttributeError) as error:
            raise UnavailableError(
                f"The scheduler did not list its workers within {seconds:g} seconds.",
                "Check that it is still running, and that the client is not closed.",
            ) from error
        return [SCHEDULER, *sorted(workers)]

    def run(self, names: Sequence[str], argv: Sequence[str | None]) -> dict[str, Reply | str]:
        """Run `argv` on all of them at once, and return each one's reply, or why there is none."""
        asked = [asyncio.run_coroutine_threadsafe(self._ask(n, argv), self._loop) for n in names]
        return {name: reply.result() for name, reply in zip(names, asked, strict=True)}

    async def _ask(self, name: str, argv: Sequence[str | None]) -> Reply | str:
        # In a thread, so that the node keeps answering its scheduler meanwhile.
        scope = {"code": _ON_THE_NODE, "argv": list(argv), "seconds": self._timeout}
        call = (asyncio.to_thread, eval, "exec(code, globals()) or result", scope)
        try:
            async with asyncio.timeout(self._timeout + _GRACE_SECONDS):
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


def _wait_for(loop: asyncio.AbstractEventLoop, call: Callable[[], Any], seconds: float) -> Any:
    async def limited() -> Any:
        async with asyncio.timeout(seconds):
            return await call()

    return asyncio.run_coroutine_threadsafe(limited(), loop).result()


@contextmanager
def connected(cluster: Cluster, timeout: float) -> Iterator[Nodes]:
    """Connect to the cluster for the length of the block. A caller's own client is left open."""
    if not isinstance(cluster, str | Path):
        given: Any = cluster  # Dask is only partly typed
        if given.asynchronous or not given.loop:
            raise InputError(
                "The client is asynchronous or closed.", "Pass its scheduler's address instead."
            )
        yield Nodes(given, given.loop.asyncio_loop, timeout)
        return
    address = _address(cluster)
    try:
        import distributed
    except ImportError as error:
        raise UnavailableError(
            "Dask is not installed beside buildkit.",
            "Run pip install 'buildkit-ml[dask]', best with the cluster's version of distributed.",
        ) from error
    seconds = min(timeout, _CONNECT_SECONDS)

    # A blocking client would wait for ever on a port that accepts and then says nothing.
    async def start() -> Any:
        connect: Any = distributed.Client
        client = connect(address, asynchronous=True, set_as_default=False)
        try:
            return await client
        except BaseException:
            await asyncio.wait_for(client.close(), _GRACE_SECONDS)
            raise

    with _background_loop() as loop:
        try:
            with warnings.catch_warnings(action="ignore"):  # of mismatches, which become findings
                client = _wait_for(loop, start, seconds)
        except (ValueError, TypeError) as error:
            raise InputError(
                f"Cannot use '{address}' as a scheduler's address: {error}.",
                "Write it like tcp://10.0.0.1:8786, or name a scheduler file.",
            ) from error
        except OSError as error:
            raise UnavailableError(
                f"No Dask scheduler answered at {address} within {seconds:g} seconds.",
                "Check the address (not the dashboard's), and that the scheduler is running.",
            ) from error
        try:
            yield Nodes(client, loop, timeout)
        finally:
            with suppress(OSError):
                _wait_for(loop, client.close, _GRACE_SECONDS)


@contextmanager
def _background_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """Run an event loop in a thread, since the caller may have one already, as a notebook has."""
    started: Future[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = Future()

    async def run_until_finished() -> None:
        started.set_result((asyncio.get_running_loop(), finished := asyncio.Event()))
        await finished.wait()

    thread = threading.Thread(target=asyncio.run, args=(run_until_finished(),), daemon=True)
    thread.start()
    loop, finished = started.result()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(finished.set)
        thread.join(_GRACE_SECONDS)


def _address(cluster: str | Path) -> str:
    """Return the scheduler's address. Dask would wait for ever for a file that is missing."""
    if isinstance(cluster, str) and ":" in cluster and not Path(cluster).is_file():
        scheme, separator, rest = cluster.strip().rpartition("://")
        return scheme.lower() + separator + rest
    fix = "Name the file that 'dask scheduler --scheduler-file' wrote, or tcp://HOST:PORT."
    if not Path(cluster).is_file():
        raise InputError(f"'{cluster}' is neither an address nor a scheduler file.", fix)
    try:
        return str(parse_json(read_text(Path(cluster)), cluster)["address"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{cluster} names no scheduler's address.", fix) from error
