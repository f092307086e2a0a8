"""What the loaders say of a symbol, or a symbol version, that they cannot find."""

import re
import shlex

from buildkit.explain.pattern import FILE, IN_FILE, IN_LIBRARY, PATH, ErrorPattern, Facts
from buildkit.explain.patterns.loader import BUILT_FOR_GLIBC, FOR_THIS_MACHINE, USE_MUSL
from buildkit.explain.symbol_origins import first_glibc, oldest_gcc, origin_of

# Markdown swallows the quotes of a pasted message.
_REQUIRED_BY = r"'? not found(?: \(required by (?P<file>[^)]{1,400})\))?"
_C_API = r"(?-i:XG[A-Z]|LGBM_)"
_UNDEFINED = r"(?<! error: )undefined symbol: "  # after "error:", a linker is speaking
_RUNTIME = r"(?P<namespace>GLIBCXX|CXXABI|GCC|GOMP)_(?P<version>\d[\d.]*)"
_GLIBC = r"GLIBC_(?P<version>\d[\d.]*)"
# A version has a digit or an underscore in it, unlike a word of prose.
_ANY_OTHER = r"(?!GLIBC_|(?:GLIBCXX|CXXABI|GCC|GOMP)_\d)(?P<needed>[a-z][\w.+-]*?[_\d][\w.+-]*\w)"
_SYMBOL = r"(?P<symbol>\w+)"
_UNVERSIONED = r"\b(?!, version \w)"
_PYTHONS = r"(?-i:_?Py[A-Z_])"
_ON_MUSL = r"Error relocating (?P<file>[^:]{1,400}): "
_LARGE_FILES = (
    r"(?:f?open(?:at)?|creat|f?truncate|lseek|mmap|p(?:read|write)v?|readdir|f(?:seek|tell)o"
    r"|[fl]?stat(?:at|v?fs)?|__[fl]?xstat(?:at)?|[gs]etrlimit|fcntl|mkstemp|tmpfile|sendfile)64"
)
_GLIBC_ONLY = (
    r"(?:__\w+_chk|__is(?:nan|inf)[fl]?|__\w+_finite|backtrace(?:_symbols(?:_fd)?)?"
    rf"|{_LARGE_FILES}|gnu_get_libc\w+|__isoc23_\w+|__libc_single_threaded|__register_atfork"
    r"|__strto\w+_internal|__str(?:n?dup|ftime_l)|__rawmemchr|mallinfo2?|malloc_trim)\b"
)


def _origin(facts: Facts, otherwise: str) -> Facts:
    if origin := origin_of(facts["symbol"]):
        return {"origin": f"; it is {origin.what}", "cure": origin.cure}
    return {"origin": "", "cure": otherwise.format(file=shlex.quote(facts["file"]))}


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


def _is_the_loaders(facts: Facts) -> bool:
    """Many programs say that some version is not found."""
    return ".so" in facts["library"] or bool(facts["file"])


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
        rf"{_ON_MUSL}{_GLIBC_ONLY}: symbol not found",
        BUILT_FOR_GLIBC,
        USE_MUSL,
    ),
    ErrorPattern(
        "undefined-symbol",
        f"{_ON_MUSL}(?!{_PYTHONS}){_SYMBOL}: symbol not found",
        "uses {symbol}, which neither musl nor another loaded library provides{origin}",
        "{cure}",
        is_fallback=True,
        follows=("wrong-libc", "missing-library"),
        derive=lambda facts: _origin(facts, "run buildkit audit {file}"),
    ),
    ErrorPattern(
        "python-abi",
        rf"{IN_FILE}{_UNDEFINED}(?P<symbol>{_PYTHONS}\w+)",
        "uses {symbol}, which this Python lacks, so it was compiled for another version of Python",
        "install or rebuild it with the Python that runs it; if a program embeds Python, have it "
        "load libpython with RTLD_GLOBAL",
    ),
    ErrorPattern(
        "python-abi",
        # ldd prints such lines for every module, and has no exception before them.
        rf"ImportError: {_ON_MUSL}(?P<symbol>{_PYTHONS}\w+): symbol not found",
        "uses {symbol}, which this Python lacks, so it was compiled for another version of Python",
    ),
    ErrorPattern(
        "stale-library",
        rf"{IN_FILE}{_UNDEFINED}(?P<symbol>{_C_API}\w+)",
        "lacks {symbol}, so it is from another release than the Python package that loaded it",
    ),
    ErrorPattern(
        "glibc-too-new",
        rf"{IN_FILE}{_UNDEFINED}{_SYMBOL}{_UNVERSIONED}",
        "uses {symbol}, which came with glibc {since}, and this machine's is older",
        FOR_THIS_MACHINE,
        when=lambda facts: bool(first_glibc(facts["symbol"])),
        derive=lambda facts: {"since": first_glibc(facts["symbol"]) or ""},
    ),
    ErrorPattern(
        "cxx-string-abi",
        rf"{IN_FILE}{_UNDEFINED}{_SYMBOL}{_UNVERSIONED}",
        "was compiled with _GLIBCXX_USE_CXX11_ABI={own} and uses {symbol}; the library that "
        "should provide it has the other ABI, or is another release",
        "rebuild it against the installed library, with -D_GLIBCXX_USE_CXX11_ABI={other} if "
        "that is the library's setting",
        when=_takes_strings,
        derive=_string_abi,
    ),
    ErrorPattern(
        "ctypes-symbol",
        rf"AttributeError: {FILE}: undefined symbol: (?!{_C_API}|{_PYTHONS}){_SYMBOL}",
        "does not export {symbol}, which Python code calls: it is from another release, or the "
        'function is not declared extern "C"',
        "install the library of the package's own release; buildkit doctor --package NAME "
        "shows the copy that loads",
        when=lambda facts: not first_glibc(facts["symbol"]),
    ),
    ErrorPattern(
        "undefined-symbol",
        rf"{FILE}: {_UNDEFINED}{_SYMBOL}{_UNVERSIONED}",
        "{symbol} is in none of the loaded libraries{origin}",
        "{cure}",
        is_fallback=True,
        derive=lambda facts: _origin(
            facts, "run buildkit audit {file}, and rebuild it against the installed libraries"
        ),
    ),
    *(
        ErrorPattern(
            "private-version",
            text,
            "needs glibc's private symbols, and {copy} is from another build of glibc",
            "take the folder that holds a second glibc off LD_LIBRARY_PATH; never bundle its parts",
            derive=_copy_in_use,
        )
        for text in _lacking("GLIBC_PRIVATE")
    ),
    *(
        ErrorPattern(
            "library-too-old",
            text,
            "needs the symbol version {needed}; {copy} is older than the library that it was "
            "linked against, or another build",
            "see which copy loads with ldd or buildkit doctor; take it off LD_LIBRARY_PATH, or "
            "upgrade it. If an earlier import loaded it, import this package first",
            when=_is_the_loaders,
            derive=_copy_in_use,
        )
        for text in _lacking(_ANY_OTHER)
    ),
)
