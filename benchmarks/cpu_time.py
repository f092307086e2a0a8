"""Count the CPU time of the programs that a benchmark starts, inside buildkit's sandboxes too.

bubblewrap does not wait for the first process of its sandbox, so nobody inherits the time that was
spent in there, unless a benchmark adopts that process and waits for it.
"""

import ctypes
import os
import resource
from contextlib import suppress

PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Make this process the parent of each descendant that outlives its own."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def cpu_seconds() -> float:
    """Return the CPU time of the programs that have ended. Call it before and after a command."""
    adopt_orphans()
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
