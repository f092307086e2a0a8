"""What the ML libraries, their OpenMP runtimes, Dask and pip complain of."""

from buildkit.explain.pattern import PATH, ErrorPattern
from buildkit.explain.patterns.loader import LOAD_FAILURES

_RELEASE = r"\d+(?:\.\d+)*"
_CHECK_CLUSTER = "buildkit doctor --dask ADDRESS shows each node's versions"

PATTERNS = (
    ErrorPattern(
        "stale-library",
        r"Mismatched version between the Python package and the native shared object\.\s+"
        rf"Python package version: (?P<package>{_RELEASE})\. Shared object version: "
        rf"(?P<library>{_RELEASE})\.(?: Shared object is loaded from: (?P<file>[^\n]+?\.so))?",
        "the library is version {library}, but the Python package that loaded it is {package}",
    ),
    ErrorPattern(
        "stale-library",
        r"Mismatched version between the Python package and the native shared object"
        r"(?!\.\s+Python package version: [\d.]+ Shared object version: \d)",
        "the library that loaded is from another release than the Python package",
    ),
    ErrorPattern(
        "load-failed",
        rf"XGBoost Library \((?P<file>{PATH})\) could not be loaded",
        "xgboost found its library, but could not load it",
        follows=LOAD_FAILURES,
    ),
    ErrorPattern(
        "missing-library",
        r"Cannot find XGBoost Library in the candidate path",
        "the xgboost package is installed without its native library",
        "pip install --force-reinstall --no-deps xgboost",
    ),
    ErrorPattern(
        "openmp-runtimes",
        r"Found Intel OpenMP \('libiomp'\) and LLVM OpenMP \('libomp'\) loaded",
        "Intel's and LLVM's OpenMP runtimes are in one process, which can hang or crash",
        "set MKL_THREADING_LAYER=GNU, or install all the packages from one conda channel",
    ),
    ErrorPattern(
        "openmp-runtimes",
        rf"OMP: Error #15: Initializing (?P<second>{PATH}), but found (?P<first>{PATH}) already",
        "the OpenMP runtime {second} was loaded after {first}",
    ),
    ErrorPattern(
        "version-conflict",
        r"FutureCancelledError: \('_argmax-[^\n]{0,80}? cancelled for reason: unknown",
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
        "wrong-tag",
        rf"(?P<file>{PATH}) is not a supported wheel on this platform",
        "its tags name another Python, processor or libc than this machine's",
        "run buildkit probe > target.toml there, then buildkit audit {file} --profile target.toml",
    ),
)
