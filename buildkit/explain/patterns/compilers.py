"""What compilers and assemblers say of a source that does not suit them or the target."""

from buildkit.explain.pattern import ErrorPattern

_GLIBC_ONLY = (
    r"(?P<symbol>backtrace(?:_symbols(?:_fd)?)?|(?:f?open|lseek|[fl]?stat|mmap|p(?:read|write)"
    r"|ftruncate|f(?:seek|tell)o)64|off64_t|mallinfo2?|malloc_trim)\b"
)
_USES_GLIBC = (
    f"undefined reference to '{_GLIBC_ONLY}",
    f" error: undefined symbol: {_GLIBC_ONLY}",
    f"'{_GLIBC_ONLY}' was not declared in this scope",
    f"undeclared identifier '{_GLIBC_ONLY}",
    f"error: (?:unknown type name|implicit declaration of function) '{_GLIBC_ONLY}",
)
_NOT_ON_MUSL = "which glibc has and musl lacks"
_UNKNOWN_FLAG = "error: (?:unrecognized command.line option|unknown argument:|unsupported option) '"
_X86_FLAG = r"(?P<flag>-m(?:sse|ssse|avx|fma|bmi|f16c|pclmul|popcnt|aes|64|32|fpmath)[\w.=-]*)"
_INTEGER = r"(?P<name>(?:std::)?u?int(?:8|16|32|64|ptr|max)_t)"
_NEWER_CXX = (
    r"(?P<name>optional|variant|string_view|filesystem|span|make_unique|clamp|byte|any|ranges"
    r"|(?!u?int|size|ptrdiff)\w+_[tv])"
)
_REST_OF_THE_ERROR = r"(?:(?!warning:|error:|\[-W).){0,400}"
_PYTHON_INTERNALS = r"(?-i:_?Py(?!Array)[A-Z_]\w+|_frame|_ts|_typeobject)"

PATTERNS = (
    *(
        ErrorPattern("glibc-only-source", text, "the source uses {symbol}, " + _NOT_ON_MUSL)
        for text in _USES_GLIBC
    ),
    ErrorPattern(
        "glibc-only-source",
        r"execinfo\.h(?:: No such file|' file not found)",
        "the source includes execinfo.h, " + _NOT_ON_MUSL,
    ),
    ErrorPattern(
        "glibc-only-source",
        r"error: '?(?P<name>(?:sys/cdefs|sys/queue|gnu/libc-version|fpu_control|bits/wordsize)\.h)"
        r"(?:: No such file|' file not found)",
        "the source includes {name}, " + _NOT_ON_MUSL,
        "guard that line with #ifdef __GLIBC__; Alpine's bsd-compat-headers has those in sys/",
    ),
    ErrorPattern(
        "build-setup",
        _UNKNOWN_FLAG + "-mprefetchwt1'",
        "the project passes -mprefetchwt1, which this compiler has dropped",
        "use GCC 14 or older; for libnd4j, or leave SD_EXTENSION empty",
    ),
    ErrorPattern(
        "wrong-cpu",
        _UNKNOWN_FLAG + _X86_FLAG,
        "the project passes {flag}, an option for x86, to a compiler for another processor, or "
        "to one that is too old for it",
        "turn off the project's SSE and AVX options for this target",
    ),
    ErrorPattern(
        "compiler-version",
        _UNKNOWN_FLAG + r"(?P<flag>-[^'\s]+)'",
        "the compiler does not know {flag}: it is too old, or the flag is another compiler's",
        "take {flag} out of the flags, or choose a compiler with a profile's [compiler] table",
        is_fallback=True,
    ),
    ErrorPattern(
        "compiler-version",
        r"error: (?:bad|unknown|invalid) value [(']+[\w+.-]+[')]+ (?:for|in) '?-(?:m|std)"
        r"|error: unknown target CPU '",
        "the compiler does not know the processor or the standard that a flag names",
        "choose a newer compiler with a profile's compiler.version, or change the flag",
    ),
    ErrorPattern(
        "compiler-version",
        r"Error: (?:no such instruction|unknown pseudo-op|unsupported instruction"
        r"|selected processor does not support)",
        "the assembler does not know an instruction: binutils is older than the compiler, or the "
        "code is for another -march",
        "use a newer binutils, as buildkit's toolchains have; or turn that instruction set off",
    ),
    ErrorPattern(
        "cpu-level",
        "target specific option mismatch|requires target feature '",
        "the source uses an intrinsic that the compiler's -march does not allow",
        "compile that file with the flag for its instruction set, such as -mavx2, and call it only "
        "on processors that have it; or raise the profile's cpu",
    ),
    ErrorPattern(
        "compiler-version",
        "internal compiler error: (?!Killed)|frontend command failed due to signal",
        "the compiler itself crashed",
        "try again with fewer jobs; if it crashes there again, choose another compiler.version",
        follows=("resource-limit",),
    ),
    *(
        ErrorPattern(
            "compiler-version",
            text,
            "the source uses {name} without including <cstdint>, which GCC 13 and later need",
            "add -include cstdint to the C++ flags (a profile's flags.cxx), or use GCC 12",
        )
        for text in (
            f"error: '{_INTEGER}' (?:does not name a type|was not declared|has not been declared)",
            f"error: '{_INTEGER}' in namespace 'std' does not name",
        )
    ),
    ErrorPattern(
        "compiler-version",
        "error: 'numeric_limits' is not a member of 'std'",
        "the source uses numeric_limits without including <limits>, which GCC 11 and later need",
        "add -include limits to the C++ flags (a profile's flags.cxx)",
    ),
    *(
        ErrorPattern(
            "compiler-version",
            text,
            "the source is written for a newer C++ or C standard than the compiler is set to",
            "pass a newer -std, as in -std=c++17 or -D CMAKE_CXX_STANDARD=17; if the compiler "
            "lacks it, choose a newer one with a profile's compiler.version",
        )
        for text in (
            f"error: '{_NEWER_CXX}' is not a member of 'std'",
            f"error: '{_NEWER_CXX}' in namespace 'std'",
            f"error: no (?:member|template|type) named '{_NEWER_CXX}' in namespace 'std'",
            r"error[: ].{0,80}?C\+\+ ?\d\d (?:or later )?(?:compatible compiler )?is required"
            r"|requires compiler and library support for the ISO C"
            r"|versions less than C\+\+\d\d are not supported|only allowed in C99"
            r"|requires the language dialect 'CXX",
        )
    ),
    ErrorPattern(
        "compiler-version",
        r"error: ISO C\+\+1[7z] does not allow",
        "the source is older C++, and GCC 11 and later take it for C++17",
        "add -std=gnu++14 to the C++ flags (a profile's flags.cxx)",
    ),
    ErrorPattern(
        "compiler-version",
        r"'bool' cannot be defined via 'typedef'|cannot use keyword 'false' as enumeration"
        r"|is a keyword with '-std=c23'",
        "the source is older C, and GCC 15 takes it for C23",
        "add -std=gnu17 to the C flags (a profile's flags.c)",
    ),
    ErrorPattern(
        "compiler-version",
        rf"error: {_REST_OF_THE_ERROR}\[-W(?P<warning>implicit-function-declaration|implicit-int"
        r"|incompatible-(?:function-)?pointer-types|int-conversion)\]",
        "GCC 14 and Clang 16 refuse C that earlier ones only warned of ({warning})",
        "add -Wno-error={warning} to the C flags (a profile's flags.c), or use GCC 13",
        is_fallback=True,
    ),
    ErrorPattern(
        "compiler-version",
        r"\[-Werror(?:=|,-W)(?P<warning>[\w+-]+)",
        "the project makes warnings errors, and this compiler has one more: {warning}",
        "add -Wno-error={warning} to the flags, or turn the project's -Werror off",
    ),
    ErrorPattern(
        "compiler-version",
        r"Error: (?:Type|Rank) mismatch (?:in argument|between actual argument)",
        "gfortran 10 and later refuse mismatched arguments, which older Fortran often has",
        "add -fallow-argument-mismatch to FFLAGS",
    ),
    ErrorPattern(
        "compiler-version",
        "created by a different version of GNU Fortran|bytecode stream .{0,300}?LTO version",
        "a prebuilt module or library is from another release of GCC",
        "rebuild it with the same compiler; for link-time optimisation, or pass -fno-lto",
    ),
    ErrorPattern(
        "outdated-source",
        r"error: '(?:struct )?_?PyArray_Descr'.{0,60}? has no member named"
        r"|no member named '\w+' in '(?:struct )?_?PyArray_Descr'",
        "the source reads fields that NumPy 2 has hidden",
        "build a newer release, or regenerate its C with Cython 3.0.9 or later; or build against "
        "numpy<2",
    ),
    *(
        ErrorPattern(
            "outdated-source",
            text,
            "the source uses a part of Python's C API that this Python has changed, as C that an "
            "old Cython or pybind11 wrote does",
            "build a newer release, regenerate the C with a current Cython, or build for an older "
            "--python",
        )
        for text in (
            r"longintrepr\.h(?:: No such file|' file not found)",
            rf"error: '{_PYTHON_INTERNALS}'.{{0,60}}? has no member named",
            rf"error: no member named '\w+' in '(?:struct )?{_PYTHON_INTERNALS}'",
            r"error: (?:invalid use of incomplete type\w*|incomplete definition of type|too few "
            r"arguments to function|implicit declaration of function) "
            rf"'(?:\w+ )?{_PYTHON_INTERNALS}",
        )
    ),
)
