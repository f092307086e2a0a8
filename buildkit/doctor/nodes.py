"""Running a program on the scheduler and the workers of a Dask cluster, which lack buildkit."""

import asyncio
import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import read_text
from buildkit.core.process import Completed
from buildkit.doctor.report import SCHEDULER

if TYPE_CHECKING:
    from distributed import Client

Cluster: TypeAlias = "Client | Path | str"
"""A connected client, a scheduler's address, or a scheduler file."""

CONNECT_SECONDS = 10.0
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


@dataclass(frozen=True)
class Reply:
    finished: Completed
    replaced: tuple[str, ...]
    """The libraries in the node's own process that are no longer on disk."""


class Nodes:
    def __init__(self, client: Any, timeout: float) -> None:
        self._client, self._timeout = client, timeout

    def names(self) -> list[str]:
        """The scheduler and every worker. `scheduler_info()` would list only five of them."""
        seconds = min(self._timeout, CONNECT_SECONDS)
        try:
            workers = self._client.sync(self._client.scheduler.ncores, callback_timeout=seconds)
        except (OSError, AttributeError) as error:
            raise UnavailableError(
                f"The scheduler did not list its workers within {seconds:g} seconds.",
                "Check that it is still running, and that the client is not closed.",
            ) from error
        return [SCHEDULER, *sorted(workers)]

    def run(self, names: Sequence[str], argv: Sequence[str | None]) -> dict[str, Reply | str]:
        """Run `argv` on all of them at once. Gives each one's reply, or why there is none."""

        async def ask_all() -> list[Reply | str]:
            return await asyncio.gather(*(self._ask(name, argv) for name in names))

        return dict(zip(names, self._client.sync(ask_all), strict=True))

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


@contextmanager
def connected(cluster: Cluster, timeout: float) -> Iterator[Nodes]:
    """A caller's own client is left open."""
    if not isinstance(cluster, str | Path):
        if cluster.asynchronous:
            raise InputError("The client is asynchronous.", "Pass its scheduler's address instead.")
        yield Nodes(cluster, timeout)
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
    try:
        with warnings.catch_warnings(action="ignore"):  # of mismatches, which become findings
            client = distributed.Client(address, timeout=seconds, set_as_default=False)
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
        yield Nodes(client, timeout)
    finally:
        client.close(timeout=_GRACE_SECONDS)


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
