"""What compilers, linkers and CMake complain of."""

import re

from buildkit.explain.pattern import ErrorPattern, Facts

_GLIBC_ONLY = r"(?P<symbol>backtrace(?:_symbols(?:_fd)?)?|fopen64)\b"
_USES_GLIBC = (
    f"undefined reference to '{_GLIBC_ONLY}",
    f" error: undefined symbol: {_GLIBC_ONLY}",
    f"'{_GLIBC_ONLY}' was not declared in this scope",
    f"undeclared identifier '{_GLIBC_ONLY}",
)
_IN_A_WARNING = re.compile(rb"CMake Warning(?!.*CMake Error)", re.DOTALL)
_HINTS = {
    "blas": "install OpenBLAS; for libnd4j, set OPENBLAS_PATH to its prefix",
    "cudnn": "set CUDNN_ROOT_DIR to the folder that holds cuDNN's include and lib",
    "cudatoolkit": "set CUDAToolkit_ROOT, and see that it has an unversioned libcudart.so",
}


def _hint(facts: Facts) -> Facts:
    usual = f"install {facts['package']} for the target, and name its prefix in CMAKE_PREFIX_PATH"
    return {"hint": _HINTS.get(facts["package"].lower(), usual)}


PATTERNS = (
    *(
        ErrorPattern(
            "glibc-only-source",
            text,
            "the source calls {symbol}, which glibc has and musl lacks",
        )
        for text in _USES_GLIBC
    ),
    ErrorPattern(
        "glibc-only-source",
        r"execinfo\.h(?:: No such file|' file not found)",
        "the source includes execinfo.h, which glibc has and musl lacks",
    ),
    ErrorPattern(
        "glibc-too-new",
        r"undefined reference to '\w+@+GLIBC_(?P<version>\d[\d.]*)'",
        "a prebuilt library in the link needs glibc {version}, which is newer than the sysroot's",
        "build that library with the same toolchain; buildkit render writes the files for it",
    ),
    ErrorPattern(
        "build-setup",
        r"Compatibility with CMake < 3\.5 has been removed",
        "a project declares a CMake older than 3.5, which CMake 4 refuses",
        "export CMAKE_POLICY_VERSION_MINIMUM=3.5, since -D does not reach nested projects; "
        "or use CMake 3",
    ),
    ErrorPattern(
        "build-setup",
        # With "-- " before it, the package was optional.
        r"(?<!-- )Could not find (?:(?<=(?-i:NOT) find )|"
        r"a package configuration file provided by ')(?P<package>\w+)",
        "CMake cannot find {package}",
        "{hint}",
        not_after=_IN_A_WARNING,
        derive=_hint,
    ),
    ErrorPattern(
        "build-setup",
        r"Failed to clone repository:\s*'(?P<url>[^'\s]+)'",
        "the project clones {url} while it is configured, and could not",
        "point git at a mirror, with url.MIRROR.insteadOf set to {url}; "
        "filling the folder beforehand fails, as the clone erases it",
    ),
    ErrorPattern(
        "build-setup",
        r"(?:unrecognized command.line option|unknown argument:) '-mprefetchwt1'",
        "the project passes -mprefetchwt1, which this compiler has dropped",
        "use GCC 14 or older; for libnd4j, or leave SD_EXTENSION empty",
    ),
)
