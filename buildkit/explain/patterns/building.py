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
_NOT_ON_MUSL = "which glibc has and musl lacks"
_IN_A_WARNING = re.compile(rb"CMake Warning(?!.*CMake Error)", re.DOTALL)
_NAME = r"(?P<name>[\w./+-]*[\w+])"
_MISSING = {
    rf"cannot find -l:?{_NAME}": "the linker cannot find the library {name}",
    rf"unable to find library -l:?{_NAME}": "the linker cannot find the library {name}",
    rf"fatal error: (?!execinfo\.h){_NAME}: No such file": "the compiler cannot find {name}",
    rf"error: '(?!execinfo\.h){_NAME}' file not found": "the compiler cannot find {name}",
}
_MISSED_BY_CMAKE = {
    # With "-- " before it, the package was optional.
    rf"(?<!-- )Could not find (?:(?<=(?-i:NOT) find )|\w+ using the following \w+: "
    rf"|a package configuration file provided by '){_NAME}": "CMake cannot find {name}",
    "but they are set to NOTFOUND": "CMake cannot find a library or a header",
    "following required packages were not found": "pkg-config cannot find a package",
}
_FOR_THE_TARGET = (
    "check the name. buildkit never uses this machine's packages, so list a library under "
    "[requires] in conanfile.txt, or in a recipe's needs.libraries (glibc only), or build it with "
    "buildkit render's toolchain and pass -D CMAKE_PREFIX_PATH=PREFIX; then have CMake find it "
    "(with Conan, by find_package). Or set a profile's libc.sysroot to a root that has it"
)
_HINTS = {
    "blas": "add openblas to a recipe's needs.libraries; for libnd4j, set OPENBLAS_PATH to it",
    "cudnn": "set CUDNN_ROOT_DIR to the folder that holds cuDNN's include and lib",
    "cudatoolkit": "set CUDAToolkit_ROOT, and see that it has an unversioned libcudart.so",
    "python.h": "use find_package(Python COMPONENTS Development.Module), and link Python::Module",
}


def _hint(facts: Facts) -> Facts:
    return {"hint": _HINTS.get(facts.get("name", "").lower(), _FOR_THE_TARGET)}


PATTERNS = (
    ErrorPattern(
        "resource-limit",
        "No space left on device|Disk quota exceeded",
        "the disk is full",
        "free some space, as with buildkit cache prune; the same command resumes",
    ),
    ErrorPattern(
        "resource-limit",
        "Killed signal terminated|unable to execute command: Killed|memory exhausted"
        r"|(?:cc1\w*|LLVM ERROR): out of memory",
        "the compiler ran out of memory",
        "run fewer jobs with -j; the build resumes",
    ),
    *(
        ErrorPattern("glibc-only-source", text, "the source calls {symbol}, " + _NOT_ON_MUSL)
        for text in _USES_GLIBC
    ),
    ErrorPattern(
        "glibc-only-source",
        r"execinfo\.h(?:: No such file|' file not found)",
        "the source includes execinfo.h, " + _NOT_ON_MUSL,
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
    *(
        ErrorPattern("build-setup", text, message, "{hint}", not_after=harmless, derive=_hint)
        for table, harmless in ((_MISSING, None), (_MISSED_BY_CMAKE, _IN_A_WARNING))
        for text, message in table.items()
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
