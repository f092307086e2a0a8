"""What GNU ld, gold, lld and mold complain of."""

from buildkit.explain.pattern import IN_FILE, PATH, ErrorPattern, Facts
from buildkit.explain.symbol_origins import first_glibc, origin_of

_QUOTED = r"'?(?P<symbol>[^']{1,400})'"
_UNDEFINED = (
    f"undefined reference to (?!symbol ){_QUOTED}",
    r" error: undefined (?:hidden )?symbol: (?P<symbol>[^\n]{1,400})",
)
_SAME_TOOLCHAIN = (
    "build that library with the same toolchain; buildkit render writes the files for it"
)
_ARCHIVE = rf"(?:(?P<file>{PATH})(?:\([^()\s]+\))?: )?"


def _origin(facts: Facts) -> Facts:
    symbol = facts["symbol"]
    if "[abi:cxx11]" in symbol or "(std::__cxx11::" in symbol:
        cure = "link its library, and compile both with the same -D_GLIBCXX_USE_CXX11_ABI"
        return {"origin": "", "cure": cure}
    if origin := origin_of(symbol):
        return {"origin": f", which is {origin.what}", "cure": origin.cure}
    cure = "add the source or the library that defines it; a library goes after what uses it"
    return {"origin": "", "cure": cure}


PATTERNS = (
    ErrorPattern(
        "glibc-too-new",
        r"undefined reference to '\w+@+GLIBC_(?P<version>\d[\d.]*)'",
        "a prebuilt library in the link needs glibc {version}, which is newer than the sysroot's",
        _SAME_TOOLCHAIN,
    ),
    ErrorPattern(
        "runtime-too-new",
        r"undefined reference to '[^'@]{1,400}@+(?P<namespace>GLIBCXX|CXXABI|GCC|GOMP)_"
        r"(?P<version>\d[\d.]*)'",
        "a prebuilt library in the link needs {namespace}_{version}, from a newer GCC than this",
        f"{_SAME_TOOLCHAIN}; or link with that newer GCC",
    ),
    ErrorPattern(
        "glibc-too-new",
        r"unknown type \[0x13\] section '\.relr\.dyn'",
        "a library has packed relocations, which binutils before 2.38 cannot read",
        "link with a newer binutils, or against a sysroot of the linker's own age",
    ),
    *(
        ErrorPattern(
            "glibc-too-new",
            text,
            "something in the link uses {symbol}, from glibc {since}, and the sysroot's is older",
            f"if it is in a prebuilt library, {_SAME_TOOLCHAIN}. Else do without that function",
            when=lambda facts: bool(first_glibc(facts["symbol"])),
            derive=lambda facts: {"since": first_glibc(facts["symbol"]) or ""},
        )
        for text in _UNDEFINED
    ),
    *(
        ErrorPattern(
            "link-failed",
            text,
            "nothing in the link defines {symbol}{origin}",
            "{cure}",
            is_fallback=True,
            derive=_origin,
        )
        for text in _UNDEFINED
    ),
    ErrorPattern(
        "link-failed",
        rf"{IN_FILE}error adding symbols: DSO missing from command line",
        "defines a symbol that is used, but is linked only through another library",
        "name it in the link too",
    ),
    *(
        ErrorPattern(
            "link-failed",
            text,
            "{symbol} is defined twice",
            "declare it extern in the header, and define it once; for old C, which GCC 9 and "
            "earlier accepted, add -fcommon",
        )
        for text in (
            f"multiple definition of {_QUOTED}",
            r"error: duplicate symbol: (?P<symbol>[^\n]{1,400})",
        )
    ),
    ErrorPattern(
        "not-pic",
        rf"{_ARCHIVE}relocation R_\w+ (?:against|cannot) .{{0,600}}?recompile with -fPI[CE]",
        "an object or a static library in the link is not position-independent",
    ),
    ErrorPattern(
        "not-pic",
        r"requires (?:unsupported )?dynamic (?:R_\w+ )?reloc.{0,600}?recompile with -fPIC"
        r"|read-only segment has dynamic relocations",
        "an object or a static library in the link is not position-independent",
    ),
    ErrorPattern(
        "link-failed",
        r"relocation truncated to fit: R_|relocation R_\w+ out of range",
        "the code and data exceed the 2 GB that relocations can span",
        "build for fewer GPU architectures, split the library, or compile with -mcmodel=large",
        follows=("not-pic",),
    ),
    ErrorPattern(
        "wrong-cpu",
        r"error adding symbols: file in wrong format|Relocations in generic ELF"
        r"|is incompatible with (?:elf\d|aarch64|i386)",
        "the link mixes files for two processors, as when a cross build finds the host's library",
        "delete objects of an earlier build, and keep the host's folders out of the search paths",
    ),
    ErrorPattern(
        "wrong-cpu",
        rf"skipping incompatible (?P<file>{PATH}) when searching",
        "is for another processor, so the linker passed over it",
        "get that library for the target's processor",
        alongside="cannot find -l",
    ),
    ErrorPattern(
        "link-failed",
        r"file not recognized: file (?:format not recognized|truncated)"
        r"|archive has no index; run ranlib|file format not recognized; treating as linker script",
        "an input of the link is damaged, a Git LFS pointer, or made by another toolchain",
        "delete it and build again; for a prebuilt file, run git lfs pull or get the Linux one",
    ),
    ErrorPattern(
        "build-setup",
        r"cannot (?:find|open) (?P<name>(?:[SgM]?crt[1in]|crtbegin\w?)\.o)",
        "the linker cannot find {name}, a start file of libc or of the compiler",
        "install libc's development package (libc6-dev, musl-dev), or correct --sysroot",
    ),
    ErrorPattern(
        "compiler-version",
        r"(?<![a-z])ld(?:\.\w+)?: (?:error: )?(?:unrecognized option|unknown argument:?) "
        r"'(?P<flag>-[^'\s]+)'",
        "the linker does not know {flag}: it is too old, or the flag is another linker's",
        "take {flag} out of the link flags, or use the linker that it is meant for",
    ),
)
