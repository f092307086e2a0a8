"""What Python, NumPy and pybind11 say of a compiled module that does not fit."""

from buildkit.explain.pattern import RELEASE, ErrorPattern
from buildkit.explain.patterns.loader import LOAD_FAILURES

_COMPILED = r"(?-i:_\w+|\w*_(?:ext|c|cpp|cuda|wrap|pybind\w*)|lib\w*|c?ext|native)"

PATTERNS = (
    # A module refuses a type that is smaller than in its headers, and NumPy 2 shrank only dtype.
    ErrorPattern(
        "numpy-abi",
        r"(?<!Warning: )numpy\.dtype size changed|compiled using NumPy 1\.x cannot be run"
        r"|_ARRAY_API not found|compiled against ABI version 0x1000009",
        "a module was compiled for NumPy 1, and NumPy 2 is installed",
        built_for="NumPy 1",
    ),
    ErrorPattern(
        "numpy-abi",
        r"module compiled against API version|compiled against NumPy C-API version"
        r"|compiled against ABI version 0x2000000|numpy\.\w+ has the wrong size"
        r"|(?<!Warning: )numpy\.(?!dtype)\w+ size changed",
        "a module was compiled for a newer NumPy than the one that is installed",
        "pip install --upgrade numpy, or rebuild that module against the installed one",
    ),
    ErrorPattern(
        "numpy-abi",
        r"numpy\._?core\._?(?:multiarray|umath|multiarray_umath) failed to import",
        "a module could not start NumPy's C interface, as when it is compiled for another release",
        follows=("numpy-abi",),
    ),
    ErrorPattern(
        "numpy-abi",
        r"No module named 'numpy\._core",
        "a module or a pickle from NumPy 2 has met NumPy 1",
        "use the same major release of NumPy on both sides, or upgrade to 1.26.1 or later",
    ),
    ErrorPattern(
        "version-conflict",
        r"' was removed in the NumPy 2"
        r"|module 'numpy' has no attribute '(?:float|int|bool|object|str|complex|typeDict)'",
        "a package uses a name that the installed NumPy has removed",
        "upgrade that package, or install the NumPy of its time",
    ),
    ErrorPattern(
        "version-conflict",
        r"(?<!Warning: )(?<![\w.])(?!numpy\.)(?P<type>[\w.]+) size changed, may indicate binary",
        "a module was compiled against another release of the package that defines {type}",
        "install releases of the two that belong together, or rebuild the module",
    ),
    ErrorPattern(
        "version-conflict",
        r"does not export expected C (?:function|variable)|C function [\w.]+ has wrong signature"
        r"|operator torch\w+::\w+ does not exist|were compiled with different CUDA",
        "two compiled packages are from releases or builds that do not belong together",
        "install both again in one pip command, from one index",
    ),
    ErrorPattern(
        "version-conflict",
        r"generic_type: type '(?P<name>[^']+)' (?:is already registered|referenced unknown base)",
        "two pybind11 modules disagree about the type {name}: one is loaded twice, or they were "
        "built with different compilers or releases of pybind11",
        "remove the second copy, or build both with one toolchain",
    ),
    ErrorPattern(
        "init-function",
        r"does not define (?:module export|init) function \((?:PyInit_|init|PyModExport_)"
        r"(?P<name>\w+)",
        "the file is named for the module {name}, but exports no PyInit_{name}: its source gives "
        "another name, the function is hidden or mangled, or it is for Python 2",
        "name the module {name} in PYBIND11_MODULE, #[pymodule] or the init function itself; "
        "buildkit audit shows what the file exports",
    ),
    ErrorPattern(
        "python-abi",
        rf"module was compiled for Python (?P<built>{RELEASE}), but the interpreter version is "
        rf"incompatible: (?P<running>{RELEASE})",
        "a module was compiled for Python {built}, and this is {running}",
    ),
    ErrorPattern(
        "python-abi",
        r"Module use of python\d+\.\w+ conflicts|ImportError: bad magic number in"
        r"|SRE module mismatch",
        "files of another version of Python are on this one's path",
        "unset PYTHONPATH and PYTHONHOME, and install the package with this Python",
    ),
    ErrorPattern(
        "outdated-source",
        "PY_SSIZE_T_CLEAN macro must be defined",
        "a module uses '#' formats in a way that Python 3.10 to 3.12 refuse",
        "upgrade it, or rebuild it with -DPY_SSIZE_T_CLEAN and Py_ssize_t lengths",
    ),
    ErrorPattern(
        "missing-extension",
        rf"No module named '?(?P<name>(?:\w+\.)+{_COMPILED})(?![\w.])",
        "{name}, which seems to be a compiled module, is not in its package, or is there only for "
        "another Python or platform",
        is_fallback=True,
    ),
    ErrorPattern(
        "missing-extension",
        r"Importing the numpy C-extensions failed|import numpy from its source directory"
        r"|C extension: \S+ not built|has not been built correctly"
        r"|Failed to load PyTorch C extensions",
        "a package cannot import its own compiled modules",
        follows=(*LOAD_FAILURES, "missing-extension"),
    ),
    ErrorPattern(
        "build-setup",
        r"No module named '?(?P<name>_(?:ctypes|ssl|sqlite3|bz2|lzma|tkinter|curses))\b",
        "this Python was built without {name}, for lack of that library's headers",
        "install the library's development package, and build Python again; or use another Python",
    ),
    ErrorPattern(
        "forked-runtime",
        r"Cannot re-initialize CUDA in forked subprocess|fork\(\) called from a process already "
        r"using GNU OpenMP",
        "a forked process uses CUDA or OpenMP, which its parent had already started",
    ),
)
