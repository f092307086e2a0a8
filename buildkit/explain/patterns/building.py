"""What a build says of a library, a header, a tool or a download that it cannot have."""

import re

from buildkit.explain.pattern import NAME, PATH, RELEASE, ErrorPattern, Facts

_IN_A_WARNING = re.compile(r"CMake\sWarning(?!.*CMake\sError)", re.DOTALL)
_MISSING = {
    rf"cannot find -l:?{NAME}": "the linker cannot find the library {name}",
    rf"unable to find library -l:?{NAME}": "the linker cannot find the library {name}",
    r"error: (?P<name>[\w./+-]+\.(?:h\w*|cuh)): No such file": "the compiler cannot find {name}",
    r"fatal error: (?P<name>[\w/+-]+): No such file": "the compiler cannot find {name}",
    rf"error: '{NAME}' file not found": "the compiler cannot find {name}",
    rf"ERROR: Dependency (?:lookup for )?'?{NAME}'? (?:not found|with method)": (
        "Meson cannot find {name}"
    ),
    rf"ERROR: \S+ (?:shared or static library|header) '{NAME}' not found": (
        "Meson cannot find {name}"
    ),
    rf"Package '?{NAME}'? was not found in the pkg-config search path": (
        "pkg-config cannot find {name}"
    ),
    rf"The system library '{NAME}' required by crate": "a Rust crate cannot find {name}",
    r"Could not find (?:directory of )?(?P<name>OpenSSL) (?:installation|via pkg-config)": (
        "the crate openssl-sys cannot find OpenSSL"
    ),
    r"configure: error: .{0,80}?(?:not found|not installed|is required|cannot find|missing)": (
        "configure cannot find something that it needs"
    ),
    r"No (?P<name>BLAS)(?: library detected|/LAPACK libraries found)": "the build finds no BLAS",
}
_MISSED_BY_CMAKE = {
    # With "-- " before it, the package was optional.
    rf"(?<!-- )Could not find (?:(?<=(?-i:NOT) find )|\w+ using the following \w+: "
    rf"|a package configuration file provided by '){NAME}": "CMake cannot find {name}",
    "but they are set to NOTFOUND": "CMake cannot find a library or a header",
    "following required packages were not found|A required package was not found": (
        "pkg-config cannot find a package"
    ),
}
_FOR_THE_TARGET = (
    "buildkit never uses this machine's packages, so pass --native-library NAME (as a recipe's "
    "needs.libraries does), or list it under [requires] in conanfile.txt; or build it with "
    "buildkit render's toolchain and pass -D CMAKE_PREFIX_PATH=PREFIX; or set a profile's "
    "libc.sysroot to a root that has it. Without buildkit, install its development package"
)
_HINTS = {
    r"(open|c)?blas(\.h)?|lapacke?(\.h)?": (
        "pass --native-library openblas, or add it to a recipe's needs.libraries; for libnd4j, or "
        "set OPENBLAS_PATH to it"
    ),
    r"yaml(\.h|-0\.1)?": "pass --native-library libyaml; without buildkit, install libyaml-dev",
    r"cu(rand|blas|sparse|solver|fft)\w*\.h": (
        "add that library's package, such as libcurand-dev, to libraries under a recipe's [cuda]"
    ),
    r"cudnn(\.h)?": "set CUDNN_ROOT_DIR to the folder that holds cuDNN's include and lib",
    r"cudatoolkit|cuda(_runtime(_api)?)?\.h|cudart": (
        "set CUDAToolkit_ROOT, and see that it has an unversioned libcudart.so"
    ),
    r"python\.h|pyconfig\.h": (
        "install Python's headers (python3-dev or python3-devel); in CMake, use "
        "find_package(Python COMPONENTS Development.Module), and link Python::Module"
    ),
    r"python3?|pythonlibs|python\d\.\d+m?": (
        "install Python's headers, and ask for Development.Module, not Development or PythonLibs: "
        "a module needs no libpython, and many Pythons have none"
    ),
    r"numpy/.*": "list numpy in build-system.requires, and add numpy.get_include() to the includes",
    r"pybind11.*|nanobind.*": "list it in build-system.requires",
    r"omp\.h|openmp.*|g?omp": "use GCC, or install Clang's OpenMP runtime (libomp-dev)",
    r"jni(\.h)?": "install a whole JDK, and set JAVA_HOME to it",
    r"linux/.*|asm/.*": "install the kernel's headers (linux-libc-dev, or linux-headers on Alpine)",
    r"std(io|lib|int)\.h|limits\.h|assert\.h": "install libc's headers (libc6-dev, or musl-dev)",
    r"(x|e|p|t|s|n|im)mintrin\.h|immintrin\.h|x86intrin\.h|cpuid\.h": (
        "that header is only for x86; turn off the project's SSE and AVX code for this processor"
    ),
    r"filesystem|optional|variant|string_view|charconv|span|concepts|ranges|format|bit": (
        "that header is from a newer C++; choose a newer compiler with a profile's compiler.version"
    ),
}
_TOOL = (
    r"(?P<tool>(?:[\w./-]*[/-])?(?:gcc|g\+\+|cc|c\+\+|clang(?:\+\+)?|gfortran|nvcc|g?make|cmake"
    r"|ninja|meson|cargo|rustc|swig|pkg-config|patchelf|conan|git|autoreconf|protoc|cython))"
)
_ABSENT_TOOLS = (
    rf"command '{_TOOL}' failed: No such file",
    rf"unable to execute '?{_TOOL}'?: No such file",
    rf"No such file or directory: '{_TOOL}'",
    rf"(?<=: ){_TOOL}: command not found",
    rf"sh: (?:line )?\d+: {_TOOL}: not found",
    rf"make\S*: {_TOOL}: No such file",
    r"(?:cannot execute|error trying to exec) '(?P<tool>cc1\w*|f951|as)'",
    r"ERROR: Program '(?P<tool>[^']+)' not found",
    r"ERROR: Unknown compiler\(s\): \[\['(?P<tool>[^']+)'",
    r"error: linker '(?P<tool>[^']+)' not found",
    r"failed to find tool\W+(?:Is ')?(?P<tool>[\w+.-]+)'",
    r"Error: (?P<tool>\w+_config) executable not found",
    r"(?P<tool>CMake) must be installed to build",
    r"Cannot find required utility '(?P<tool>\w+)' in PATH",
    r"CMake was unable to find a build program corresponding to '(?P<tool>[^']+)'",
    r"No CMAKE_(?P<tool>(?:C|CXX|Fortran|ASM\w*)_COMPILER) could be found",
    r"no acceptable (?P<tool>C compiler) found in",
    r"no (?P<tool>Fortran compiler) found",
    r"Unable to find (?P<tool>libclang)",
)
_ON_PATH = "install it, and see that it is on PATH"
_TOOL_CURES = {
    "fortran": f"{_ON_PATH}; with buildkit, set fortran under a profile's [compiler]",
    "cargo|rustc": f"{_ON_PATH}; with buildkit, set rust under a profile's [compiler]",
    "cmake|ninja|meson|swig|cython|pythran|patchelf|conan": (
        "install it with pip; for an isolated build, list it in build-system.requires"
    ),
}
_NO_NETWORK = (
    r"Could not resolve host|Couldn't resolve host|Temporary failure in name resolution"
    r"|urlopen error \[Errno (?:-2|101|110|111)\]|Each download failed|spurious network error"
    r"|Unable to connect to remote"
)


def _hint(facts: Facts) -> Facts:
    name = facts.get("name", "").lower()
    hints = (hint for names, hint in _HINTS.items() if re.fullmatch(names, name))
    return {"hint": next(hints, _FOR_THE_TARGET)}


def _tool(facts: Facts) -> Facts:
    parts = {"cc1plus": "g++", "cc1": "gcc", "f951": "gfortran"}
    program = parts.get(facts["tool"], facts["tool"])
    cures = (cure for names, cure in _TOOL_CURES.items() if re.search(names, program.lower()))
    return {"program": program, "cure": next(cures, _ON_PATH)}


PATTERNS = (
    ErrorPattern(
        "build-setup",
        r"Compatibility with CMake < 3\.5 has been removed",
        "a project declares a CMake older than 3.5, which CMake 4 refuses",
        "export CMAKE_POLICY_VERSION_MINIMUM=3.5, since -D does not reach nested projects; "
        "or use CMake 3",
    ),
    *(
        ErrorPattern(
            "build-setup",
            text,
            message,
            "{hint}",
            is_fallback=True,
            not_after=harmless,
            derive=_hint,
        )
        for table, harmless in ((_MISSING, None), (_MISSED_BY_CMAKE, _IN_A_WARNING))
        for text, message in table.items()
    ),
    *(
        ErrorPattern(
            "build-setup",
            text,
            "the build cannot find a program: {program}",
            "{cure}",
            derive=_tool,
        )
        for text in _ABSENT_TOOLS
    ),
    *(
        ErrorPattern(
            "build-setup",
            text,
            "the project needs {tool} {needed}, and has {found}",
            "install a newer one, as with pip; a pin in build-system.requires may hold it back",
        )
        for text in (
            rf"(?P<tool>CMake) (?P<needed>{RELEASE}) or higher is required\. "
            rf"You are running version (?P<found>{RELEASE})",
            rf"(?P<tool>Meson) version is (?P<found>{RELEASE}) but project requires "
            rf"(?P<needed>[>=]* ?{RELEASE})",
        )
    ),
    ErrorPattern(
        "build-setup",
        r"is not able to compile a simple test program|compiler cannot create executables"
        r"|ERROR: Compiler \S+(?: \S+){0,5}? can ?not compile programs",
        "the compiler cannot build even an empty program, usually for a bad flag or a missing libc",
        "read the compiler's own words in the log (config.log, meson-log.txt); check CC, CFLAGS "
        "and LDFLAGS",
        follows=("compiler-version", "link-failed", "wrong-cpu"),
    ),
    ErrorPattern(
        "build-setup",
        r"try_run\(\) invoked in cross-compiling mode|cannot run (?:C\S* compiled programs|test "
        r"program while cross compiling)|Can ?not run test applications in this cross environment"
        r"|Executables created by \w+ compiler .{0,200}? are not runnable",
        "the build must run a program that it compiled for the target, and cannot",
        "give it an emulator (CMAKE_CROSSCOMPILING_EMULATOR, Meson's exe_wrapper), or the check's "
        "answer; pass --host to configure",
    ),
    ErrorPattern(
        "build-setup",
        r"is different than the directory \S+ where CMakeCache\.txt was created"
        r"|Does not match the generator used previously|does not match the source '[^']*' used to",
        "the build folder was configured for another place or generator",
        "delete the build folder, or at least CMakeCache.txt",
    ),
    ErrorPattern(
        "build-setup",
        rf"ERROR: Unknown options?: '{NAME}",
        "the project has no Meson option {name}",
        "see its options in meson.options or meson_options.txt",
    ),
    ErrorPattern(
        "incomplete-source",
        r"does not contain a CMakeLists\.txt file|ERROR: (?:Non-?existent build file|Subproject "
        r"exists but has no meson\.build)|which is not an existing directory",
        "a folder of the source is empty or absent, as a git submodule is until it is fetched",
    ),
    *(
        ErrorPattern(
            "incomplete-source",
            text,
            "is missing from the source: the sdist left it out, or the tool that writes it, such "
            "as Cython, is not installed",
            "build from a git clone with its submodules, and list such a tool in "
            "build-system.requires",
        )
        for text in (
            rf"(?:cc\w*|\+\+|clang|error): (?P<file>{PATH}\.(?:c|cc|cpp|cxx|cu)): No such file",
            rf"Cannot find source file: (?P<file>{PATH})",
            r"ValueError: '(?P<file>[^']+\.pyx)' doesn't match any files",
            rf"ERROR: File (?P<file>{PATH}) does not exist",
        )
    ),
    ErrorPattern(
        "build-setup",
        r"Failed to clone repository: ?'(?P<url>[^'\s]+)'",
        "the project clones {url} while it is configured, and could not",
        "point git at a mirror, with url.MIRROR.insteadOf set to {url}; "
        "filling the folder beforehand fails, as the clone erases it",
    ),
    ErrorPattern(
        "download-failed",
        _NO_NETWORK + "|Automatic wrap-based subproject downloading is disabled",
        "something had to be downloaded, and its server is out of reach",
        "check the proxy variables, or point the tool at a mirror; with no network, fetch the "
        "files beforehand",
    ),
    ErrorPattern(
        "download-failed",
        "certificate verify failed|SSL certificate problem|invalid peer certificate",
        "a server's certificate is not trusted, as behind a proxy that inspects TLS",
        "set SSL_CERT_FILE and REQUESTS_CA_BUNDLE to a bundle that has your company's authority",
    ),
)
