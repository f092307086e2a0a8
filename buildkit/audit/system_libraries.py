"""What system libraries export, and which systems have them, without reading those libraries."""

import re
import tomllib
from collections.abc import Iterable, Set
from functools import cache
from importlib.resources import files
from typing import Any

from buildkit.audit.findings import library_table, rows, versions_in
from buildkit.audit.target import GLIBC_OWN_NAME, LIBPYTHON, Target
from buildkit.binary.facts import ElfFacts, VersionNeed
from buildkit.binary.loader import MUSL_OWN_NAME
from buildkit.binary.symbols import identifiers
from buildkit.binary.wheel import SITE_PACKAGES
from buildkit.core.versions import Numbers, version_key

LIBSTDCXX = "libstdc++.so.6"
CXX_RUNTIME = "buildkit-cxx-runtime"
"""The project whose wheel gives backported wheels a new libstdc++."""
CXX_RUNTIME_PACKAGE = "buildkit_cxx_runtime"
CXX_RUNTIME_FOLDER = f"{SITE_PACKAGES}/{CXX_RUNTIME_PACKAGE}"
"""Where that library lies once it is installed."""
_CXX_RUNTIME_VERSIONS: dict[str, Numbers] = {"GLIBCXX": (3, 4, 36), "CXXABI": (1, 3, 17)}

# The lists in data/ come from x86_64. These are the names that differ on other processors.
_PER_PROCESSOR = re.compile(r"__aeabi_|__aarch64_|___?tls_get_|__\w*time64(_r)?$|__\w*ieee128|_ZGV")

_LIBGCC = r"_Unwind_|__\w+[qhsdtxb][ifc]\d?$|__(de)?register_frame|__(gcc|emutls|cpu|clear)_"
_STANDARD_CXX = (
    r"_Z(T[hv][n\d_]+|T[A-Z]|G[VT]t?)?N?[KVR]*(S[a-z]|\d+__(gnu|cxxabi))|_Z(n[wa]|d[la])"
    rf"|_ZT[IS][PK]*D?[a-z]$|__(cxa|gxx|once)_|__dynamic_cast|{_LIBGCC}"
)
_NAMES_IN = {
    "libatomic.so.1": re.compile(r"_*atomic_"),
    "libgcc_s.so.1": re.compile(_LIBGCC),
    LIBSTDCXX: re.compile(_STANDARD_CXX),
    "libz.so.1": re.compile(r"adler32|crc32|(de|in)flate|(un)?compress|gz|z|get_crc_table|_tr_"),
}


def may_provide(libraries: Set[str], symbol: str, target: Target, *, unseen: bool = True) -> bool:
    """Whether libc, or one of `libraries` from outside the artifact, could define `symbol`.

    `unseen` is the answer for a library of which nothing is known.
    """
    # With glibc, the host process has libm and libpthread whether or not the binary names them.
    is_musl = target.libc == "musl"
    in_libc = not musl_lacks(symbol, target) if is_musl else _is_listed("glibc", symbol)
    return in_libc or may_provide_beyond_libc(libraries, symbol, target, unseen=unseen)


def may_provide_beyond_libc(
    libraries: Set[str], symbol: str, target: Target, *, unseen: bool = True
) -> bool:
    """Like `may_provide`, but leaving out libc and libpython."""
    own_name = MUSL_OWN_NAME if target.libc == "musl" else GLIBC_OWN_NAME
    return any(
        _may_be_in(library, symbol) if library in _NAMES_IN else unseen
        for library in libraries
        if not own_name.fullmatch(library) and not LIBPYTHON.fullmatch(library)
    )


def musl_lacks(symbol: str, target: Target) -> bool:
    """Whether the target's musl does not export a symbol."""
    if since := version_key(library_table("musl_since").get(symbol, "")):
        # "1.2" stands for the whole series, as in a musllinux tag.
        return target.is_older_than(since[: len(target.version)])
    return not _is_listed("musl", symbol)


def glibc_additions() -> dict[str, Numbers]:
    """Return the release of glibc that introduced each of its newer symbols."""
    return versions_in("glibc-additions.txt")


def glibc_hidden() -> dict[str, Numbers]:
    """Return the release from which glibc for x86_64 needs a version to resolve each name."""
    return versions_in("glibc-hidden.txt")


def libstdcxx_since(symbol: str) -> Numbers | None:
    """Return the oldest GLIBCXX version that can have a mangled name, or None if none can."""
    known = versions_in("libstdcxx-identifiers.txt")
    words = identifiers(symbol)
    return max((known[w] for w in words), default=()) if known.keys() >= set(words) else None


def cxx_runtime_has(version: str) -> bool:
    """Whether the libstdc++ of a backport defines a symbol version, such as GLIBCXX_3.4.30."""
    namespace, _, number = version.partition("_")
    is_covered = () < version_key(number) <= _CXX_RUNTIME_VERSIONS.get(namespace, ())
    return is_covered or version in ("CXXABI_TM_1", "CXXABI_FLOAT128")


def backport_supplies(lacking: Iterable[tuple[ElfFacts, VersionNeed]], target: Target) -> bool:
    """Whether a backport has a substitute for all that binaries need of these versions."""

    def is_supplied(elf: ElfFacts, need: VersionNeed) -> bool:
        if need.library == LIBSTDCXX:
            return cxx_runtime_has(need.version)
        if need.version.startswith("GLIBC_ABI_"):
            return need.version == "GLIBC_ABI_DT_RELR"
        weak = elf.imports - elf.required_imports
        return all((name, need.version) in _substituted() or name in weak for name in need.symbols)

    is_supported = target.arch in ("x86_64", "aarch64") and target.version >= (2, 17)
    return is_supported and all(is_supplied(elf, need) for elf, need in lacking)


@cache
def glibc_fixes() -> dict[str, Numbers]:
    """Return the release that fixed each function that an older glibc gets wrong."""
    groups = _backport_table()["faulty"].items()
    return {name: version_key(release) for release, names in groups for name in names.split()}


@cache
def _backport_table() -> dict[str, Any]:
    return tomllib.loads((files("buildkit") / "backport/symbols.toml").read_text("utf-8"))


@cache
def _substituted() -> set[tuple[str, str]]:
    """Return each symbol and version in the backport's table."""
    table = _backport_table()
    older = ((f"GLIBC_{group['since']}", group["names"]) for group in table["older"])
    groups = (*table["replaced"].items(), *older)
    return {(word.split("=")[0], version) for version, names in groups for word in names.split()}


def _may_be_in(library: str, symbol: str) -> bool:
    if not _NAMES_IN[library].match(symbol):
        return False
    return library != LIBSTDCXX or libstdcxx_since(symbol) is not None


def _is_listed(libc: str, symbol: str) -> bool:
    return symbol in _exports(libc) or bool(_PER_PROCESSOR.match(symbol))


@cache
def _exports(libc: str) -> frozenset[str]:
    return frozenset(name for row in rows(f"{libc}-symbols.txt") for name in row)
