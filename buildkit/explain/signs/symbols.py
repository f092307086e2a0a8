"""What the loaders say of a symbol, or a symbol version, that they cannot find."""

import re

from buildkit.explain.releases import oldest_gcc
from buildkit.explain.sign import IN_FILE, PATH, Facts, Sign
from buildkit.explain.signs.loader import FOR_THIS_MACHINE

_PROVIDER = rf"(?:(?P<library>{PATH}): )?"
_REQUIRED_BY = r"' not found(?: \(required by (?P<file>[^)\n]+)\))?"
_C_API = r"(?-i:XG[A-Z]|LGBM_)"
_STRING = r"(?-i:_Z\w*(?:Ss|St7__cxx11|B5cxx11))"
_GLIBC_ONLY = (
    r"(?:__\w+_chk|__is(?:nan|inf)[fl]?|__\w+_finite|backtrace\w*|\w+64|gnu_get_libc\w+)\b"
)


def _copy_in_use(facts: Facts) -> Facts:
    return {"copy": facts["library"] or "the copy that loads"}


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


def _string_abi(facts: Facts) -> Facts:
    is_new = "cxx11" in facts["symbol"]
    return {"own": str(int(is_new)), "other": str(int(not is_new))}


SIGNS = (
    Sign(
        "glibc-too-new",
        "glibc_",
        rf"{_PROVIDER}version 'GLIBC_(?P<version>\d[\d.]*){_REQUIRED_BY}",
        "needs glibc {version}, and {copy} is older",
        FOR_THIS_MACHINE + "; never replace the system's glibc",
        derive=_copy_in_use,
    ),
    Sign(
        "glibc-too-new",
        "glibc_",
        rf"version 'GLIBC_ABI_DT_RELR{_REQUIRED_BY}",
        "has packed relocations (DT_RELR), which need glibc 2.36",
        "relink with -Wl,-z,nopack-relative-relocs",
    ),
    Sign(
        "runtime-too-new",
        " not found",
        rf"{_PROVIDER}version '(?P<namespace>GLIBCXX|CXXABI|GCC|GOMP)_(?P<version>\d[\d.]*)"
        + _REQUIRED_BY,
        "needs {needed}; {copy} is older",
        "{upgrade}; or " + FOR_THIS_MACHINE,
        derive=_runtime,
    ),
    Sign(
        "wrong-libc",
        "symbol not found",
        rf"Error relocating (?P<file>[^:\n]+): {_GLIBC_ONLY}: symbol not found",
        "is built for glibc, and this machine has musl",
        "use a musllinux wheel, or an image with glibc; renaming a wheel does not convert it",
    ),
    Sign(
        "undefined-symbol",
        "symbol not found",
        rf"Error relocating (?P<file>[^:\n]+): (?!{_GLIBC_ONLY}|_?Py)(?P<symbol>\w+): symbol not",
        "uses {symbol}, which neither musl nor another loaded library provides",
        "run buildkit audit {file}",
        follows=("wrong-libc", "missing-library"),
    ),
    Sign(
        "stale-library",
        "undefined symbol",
        rf"{IN_FILE}undefined symbol: (?P<symbol>{_C_API}\w+)",
        "lacks {symbol}, so it is from another release than the Python package that loaded it",
    ),
    Sign(
        "cxx-string-abi",
        "undefined symbol",
        rf"{IN_FILE}undefined symbol: (?={_STRING})(?P<symbol>\w+)",
        "was compiled with _GLIBCXX_USE_CXX11_ABI={own} and uses {symbol}; the library that "
        "should provide it has the other ABI, or is another release",
        "rebuild it against the installed library, with -D_GLIBCXX_USE_CXX11_ABI={other} if "
        "that is the library's setting",
        derive=_string_abi,
    ),
    Sign(
        "undefined-symbol",
        "undefined symbol",
        rf"(?P<file>{PATH})(?<!error): undefined symbol: (?!{_C_API}|{_STRING})(?P<symbol>\w+)",
        "{symbol} is in none of the loaded libraries",
        "run buildkit audit {file}, and rebuild it against the libraries that are installed",
    ),
)
