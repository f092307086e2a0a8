"""What the ML libraries and their OpenMP runtimes complain of."""

from buildkit.explain.pattern import PATH, RELEASE, ErrorPattern
from buildkit.explain.patterns.loader import LOAD_FAILURES

PATTERNS = (
    ErrorPattern(
        "stale-library",
        r"Mismatched version between the Python package and the native shared object\. "
        rf"Python package version: (?P<package>{RELEASE})\. Shared object version: "
        rf"(?P<library>{RELEASE})\.(?: Shared object is loaded from: (?P<file>.{{1,400}}?\.so))?",
        "the library is version {library}, but the Python package that loaded it is {package}",
    ),
    ErrorPattern(
        "stale-library",
        r"Mismatched version between the Python package and the native shared object"
        r"(?!\. Python package version: [\d.]+ Shared object version: \d)",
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
        "missing-library",
        r"Cannot find lightgbm library file in following paths",
        "the lightgbm package is installed without its native library",
        "pip install --force-reinstall --no-deps lightgbm",
    ),
    ErrorPattern(
        "no-gpu-code",
        r"XGBoost version not compiled with GPU support|Tree Learner was not enabled in this build",
        "this build of the library has no GPU code",
        "install a build for GPUs, or make one with buildkit wheel NAME --compute CAPABILITY",
    ),
)
