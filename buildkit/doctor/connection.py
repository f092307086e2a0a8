"""Connecting to a Dask scheduler, within a time limit."""

import asyncio
import json
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import read_text
from buildkit.doctor.nodes import CONNECT_SECONDS, GRACE_SECONDS, Nodes, wait_for

if TYPE_CHECKING:
    from distributed import Client

Cluster: TypeAlias = "Client | Path | str"
"""A connected client, a scheduler's address, or a scheduler file."""


@contextmanager
def connected(cluster: Cluster, timeout: float) -> Iterator[Nodes]:
    """A caller's own client is left open."""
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
    seconds = min(timeout, CONNECT_SECONDS)

    # A blocking client would wait for ever on a port that accepts and then says nothing.
    async def start() -> Any:
        connect: Any = distributed.Client
        client = connect(address, asynchronous=True, set_as_default=False)
        try:
            return await client
        except BaseException:
            await asyncio.wait_for(client.close(), GRACE_SECONDS)
            raise

    with _background_loop() as loop:
        try:
            with warnings.catch_warnings(action="ignore"):  # of mismatches, which become findings
                client = wait_for(loop, start, seconds)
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
                wait_for(loop, client.close, GRACE_SECONDS)


@contextmanager
def _background_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """In a thread, since the caller may be running a loop already, as a notebook is."""
    started: Future[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = Future()

    async def serve() -> None:
        started.set_result((asyncio.get_running_loop(), finished := asyncio.Event()))
        await finished.wait()

    thread = threading.Thread(target=asyncio.run, args=(serve(),), daemon=True)
    thread.start()
    loop, finished = started.result()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(finished.set)
        thread.join(GRACE_SECONDS)


def _address(cluster: str | Path) -> str:
    """A scheduler file is read here, since Dask would wait for ever for one that is missing."""
    if isinstance(cluster, str) and ":" in cluster and not Path(cluster).is_file():
        scheme, separator, rest = cluster.strip().rpartition("://")
        return scheme.lower() + separator + rest
    cure = "Name the file that 'dask scheduler --scheduler-file' wrote, or tcp://HOST:PORT."
    if not Path(cluster).is_file():
        raise InputError(f"'{cluster}' is neither an address nor a scheduler file.", cure)
    try:
        return str(json.loads(read_text(Path(cluster)))["address"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{cluster} names no scheduler's address.", cure) from error
