"""What Dask complains of, and what unpickling says when two machines differ."""

from buildkit.explain.pattern import ErrorPattern
from buildkit.explain.patterns.loader import LOAD_FAILURES

_CHECK_CLUSTER = "buildkit doctor --dask ADDRESS shows each node's versions"
_SAME_EVERYWHERE = f"install the same packages on the client and every node; {_CHECK_CLUSTER}"

PATTERNS = (
    ErrorPattern(
        "version-conflict",
        r"FutureCancelledError: \('_argmax-.{0,80}? cancelled for reason: unknown",
        "Dask cancelled a prediction task, as is reported of xgboost 2.1 with Dask 2024.11 on",
        f"pip install 'xgboost>=3.0.2', or keep dask at 2024.10.0; {_CHECK_CLUSTER}",
    ),
    ErrorPattern(
        "version-conflict",
        r"KeyError: '(?:tcp|tls|ucx)://",
        "xgboost did not find a worker: from 2025.4 on, Dask lists only five unless asked for all",
        f"pip install 'xgboost>=3.0.2'; {_CHECK_CLUSTER}",
        alongside="xgboost",
    ),
    ErrorPattern(
        "version-conflict",
        r"Unknown type: <class 'distributed\.client\.Future'>",
        "xgboost got futures in place of data: Dask 2025.4 does not resolve them in dask.delayed",
        f"pip install 'dask>=2025.5.0' 'distributed>=2025.5.0'; {_CHECK_CLUSTER}",
    ),
    ErrorPattern(
        "version-conflict",
        r"'tuple' object has no attribute 'divisions'",
        "xgboost got task keys in place of data, as 2.1 does with Dask 2024.12.1 and later",
        f"pip install 'xgboost>=3.0.2', or keep dask at 2024.10.0; {_CHECK_CLUSTER}",
        alongside="xgboost",
    ),
    ErrorPattern(
        "node-failed",
        r"KilledWorker: ",
        "every worker that tried a task died",
        "run buildkit doctor --dask ADDRESS, and buildkit explain on a worker's log",
        follows=(*LOAD_FAILURES, "cpu-level", "openmp-runtimes", "resource-limit"),
    ),
    ErrorPattern(
        "cluster-mismatch",
        r"(?:- |CRITICAL:|protocol\.\w+:)Failed to deserialize|Could not deserialize task"
        r"|Error during deserialization of the task graph",
        "a node could not unpack what another sent, usually since their packages or Pythons differ",
        _SAME_EVERYWHERE,
    ),
    ErrorPattern(
        "cluster-mismatch",
        r"Can't get attribute '(?P<name>[\w.<>]+)' on <module '(?!__(?:mp_)?main__)"
        r"(?P<module>[\w.]+)'",
        "a pickle names {module}.{name}, which is not here: it was written with another version "
        "of that package",
        f"use the same version where it is written and read; in a cluster, {_CHECK_CLUSTER}",
    ),
    ErrorPattern(
        "cluster-mismatch",
        r"Can't get attribute '(?P<name>[\w.<>]+)' on <module '__(?:mp_)?main__'",
        "a pickle names {name} from the script that wrote it, and this process runs another",
        "move {name} into a module that both sides import",
    ),
    ErrorPattern(
        "cluster-mismatch",
        r"No module named '(?P<name>[\w.]+)'",
        "a node lacks the module {name}, which a task uses",
        _SAME_EVERYWHERE,
        alongside="distributed/protocol/",
        is_fallback=True,
    ),
    ErrorPattern(
        "cluster-mismatch",
        r"TypeError: code(?:\(\))? (?:expected at \w+ \d+ arguments|takes at \w+ \d+ |argument \d+ "
        r"must be)|unsupported pickle protocol|SystemError: unknown opcode",
        "a pickled function is from another version of Python",
        f"use the same minor version of Python on both sides; {_CHECK_CLUSTER}",
    ),
    ErrorPattern(
        "cluster-mismatch",
        "Mismatched versions found",
        "the client, the scheduler and the workers have different versions of some packages",
        _SAME_EVERYWHERE,
        severity="warning",
    ),
    ErrorPattern(
        "resource-limit",
        r"exceeded \d+% memory budget",
        "Dask restarted a worker that had used up its memory",
        "raise the workers' --memory-limit, or use smaller partitions or fewer threads",
    ),
    ErrorPattern(
        "node-failed",
        r"Timed out trying to connect to (?P<address>\w+://[\w.:\[\]-]*\w)",
        "nothing answers at {address}: that node is down or busy, or a firewall is in the way",
        "check the address and the node's log; on a cluster with several networks, set --interface",
    ),
)
