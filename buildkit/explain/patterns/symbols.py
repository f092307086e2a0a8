"""What the loaders say of a symbol, or a symbol version, that they cannot find."""

import re

from buildkit.explain.pattern import FILE, IN_FILE, IN_LIBRARY, PATH, ErrorPattern, Facts
from buildkit.explain.patterns.loader import BUILT_FOR_GLIBC, FOR_THIS_MACHINE, USE_MUSL
from buildkit.explain.releases import oldest_gcc

# Markdown swallows the quotes of a pasted message.
_REQUIRED_BY = r"'? not found(?: \(required by (?P<file>[^)\n]+)\))?"
_C_API = r"(?-i:XG[A-Z]|LGBM_)"
_UNDEFINED = r"(?<! error: )undefined symbol: "  # after "error:", a linker is speaking
_RUNTIME = r"(?P<namespace>GLIBCXX|CXXABI|GCC|GOMP)_(?P<version>\d[\d.]*)"
_GLIBC = r"GLIBC_(?P<version>\d[\d.]*)"
_UNVERSIONED = r"\b(?!, version (?:GLIBC|GLIBCXX|CXXABI|GCC|GOMP)_\d)"
_LARGE_FILES = (
    r"(?:f?open(?:at)?|creat|f?truncate|lseek|mmap|p(?:read|write)v?|readdir|f(?:seek|tell)o"
    r"|[fl]?stat(?:at|v?fs)?|__[fl]?xstat(?:at)?|[gs]etrlimit|fcntl|mkstemp|tmpfile|sendfile)64"
)
_GLIBC_ONLY = (
    r"(?:__\w+_chk|__is(?:nan|inf)[fl]?|__\w+_finite|backtrace(?:_symbols(?:_fd)?)?"
    rf"|{_LARGE_FILES}|gnu_get_libc\w+)\b"
)


def _lacking(version: str) -> tuple[str, ...]:
    """The three ways in which glibc's loader says that it lacks a symbol version."""
    return (
        rf"{IN_LIBRARY}version '?{version}{_REQUIRED_BY}",
        rf"{IN_FILE}symbol \w+,? version {version} not defined in file "
        rf"(?P<library>{PATH})",
        rf"{IN_FILE}{_UNDEFINED}\w+, version {version}(?P<library>)",
    )


def _copy_in_use(facts: Facts) -> Facts:
    is_nd4j = re.search(r"lib(jni)?nd4j[^/]*$", facts.get("file", ""))
    return {
        "copy": facts["library"] or "the copy that loads",
        "rebuild": FOR_THIS_MACHINE.replace("wheel SOURCE", "build libnd4j")
        if is_nd4j
        else FOR_THIS_MACHINE,
    }


def _runtime(facts: Facts) -> Facts:
    namespace = facts["namespace"].upper()
    gcc = oldest_gcc(namespace, facts["version"])
    from_conda = re.search(r"conda|mamba|miniforge|/envs/", facts["library"])
    package = {"GCC": "libgcc", "GOMP": "libgomp"}.get(namespace, "libstdcxx")
    newer = f"GCC {gcc} or later" if gcc else "a newer GCC"
    return _copy_in_use(facts) | {
        "needed": f"{namespace}_{facts['version']}" + (f", first in GCC {gcc}" if gcc else ""),
        "upgrade": f"run conda install -c conda-forge {package} in that environment"
        if from_conda
        else f"put the runtime libraries of {newer} on LD_LIBRARY_PATH",
    }


def _takes_strings(facts: Facts) -> bool:
    """Whether a mangled name involves std::string. libstdc++'s own exist in both ABIs."""
    rest, codes = facts["symbol"], ""
    if not re.match(r"_Z(?!(?:T[VTIS])?N?K?S[ts])", rest):
        return False
    # Each identifier follows its length, and may hold any letters.
    while length := re.search(r"(?<![ST\d])\d{1,4}", rest):
        codes += rest[: length.start()] + " "
        rest = rest[length.end() + int(length[0]) :]
    return "Ss" in codes + rest or bool(re.search("St7__cxx11|B5cxx11", facts["symbol"]))


def _string_abi(facts: Facts) -> Facts:
    is_new = "cxx11" in facts["symbol"]
    return {"own": str(int(is_new)), "other": str(int(not is_new))}


PATTERNS = (
    *(
        ErrorPattern(
            "glibc-too-new",
            text,
            "needs glibc {version}, and {copy} is older",
            "{rebuild}; never replace the system's glibc",
            derive=_copy_in_use,
        )
        for text in _lacking(_GLIBC)
    ),
    ErrorPattern(
        "glibc-too-new",
        rf"version '?(?P<feature>GLIBC_ABI_(?!DT_RELR)\w+){_REQUIRED_BY}",
        "needs {feature}, which this machine's glibc is too old to have",
        FOR_THIS_MACHINE,
    ),
    ErrorPattern(
        "glibc-too-new",
        rf"version '?GLIBC_ABI_DT_RELR{_REQUIRED_BY}",
        "has packed relocations (DT_RELR), which need glibc 2.36",
        "relink with -Wl,-z,nopack-relative-relocs",
    ),
    *(
        ErrorPattern(
            "runtime-too-new",
            text,
            "needs {needed}; {copy} is older",
            "{upgrade}; or {rebuild}",
            derive=_runtime,
        )
        for text in _lacking(_RUNTIME)
    ),
    ErrorPattern(
        "wrong-libc",
        rf"Error relocating (?P<file>[^:\n]+): {_GLIBC_ONLY}: symbol not found",
        BUILT_FOR_GLIBC,
        USE_MUSL,
    ),
    ErrorPattern(
        "undefined-symbol",
        rf"Error relocating (?P<file>[^:\n]+): (?!{_GLIBC_ONLY}|_?Py)(?P<symbol>\w+): symbol not",
        "uses {symbol}, which neither musl nor another loaded library provides",
        "run buildkit audit {file}",
        follows=("wrong-libc", "missing-library"),
    ),
    ErrorPattern(
        "stale-library",
        rf"{IN_FILE}{_UNDEFINED}(?P<symbol>{_C_API}\w+)",
        "lacks {symbol}, so it is from another release than the Python package that loaded it",
    ),
    ErrorPattern(
        "cxx-string-abi",
        rf"{IN_FILE}{_UNDEFINED}(?P<symbol>\w+){_UNVERSIONED}",
        "was compiled with _GLIBCXX_USE_CXX11_ABI={own} and uses {symbol}; the library that "
        "should provide it has the other ABI, or is another release",
        "rebuild it against the installed library, with -D_GLIBCXX_USE_CXX11_ABI={other} if "
        "that is the library's setting",
        when=_takes_strings,
        derive=_string_abi,
    ),
    ErrorPattern(
        "undefined-symbol",
        rf"{FILE}: {_UNDEFINED}(?!{_C_API})(?P<symbol>\w+){_UNVERSIONED}",
        "{symbol} is in none of the loaded libraries",
        "run buildkit audit {file}, and rebuild it against the libraries that are installed",
        when=lambda facts: not _takes_strings(facts),
    ),
)
