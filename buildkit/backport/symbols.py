"""Say what stands in for a symbol on an older glibc, and compile the library of replacements."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from buildkit.core import process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import UnavailableError
from buildkit.core.files import data_folder, read_text
from buildkit.core.versions import version_key
from buildkit.target.profile import Profile
from buildkit.toolchain.compilers import DEFAULT_VERSIONS, CompilerChoice, get_compilers
from buildkit.toolchain.sysroot import SysrootChoice, get_sysroot

OLDEST_GLIBC = "2.17"
PREFIX = "buildkit_compat_"
_FLAGS = (
    *("-std=gnu11", "-O2", "-D_GNU_SOURCE", "-fPIC", "-fvisibility=hidden", "-fexceptions"),
    *("-ffp-contract=off", "-fno-builtin", "-fno-strict-aliasing", "-shared", "-s"),
    "-Wl,--version-script=exports.map",
    # Threads and exit() call back into the library, so it is never unloaded.
    "-Wl,-z,nodelete,-z,defs,-z,relro,-z,now,-z,noexecstack,--hash-style=both,--build-id=none",
)


@dataclass(frozen=True)
class Substitute:
    """The symbol that a binary asks for in place of one that the target lacks."""

    name: str
    library: str | None = None
    """The system library that has it, or None for the one of `replacement_library`."""
    version: str | None = None
    """Such as GLIBC_2.2.5. A replacement has no version."""


def find_substitute(arch: str, glibc: str, symbol: str, version: str) -> Substitute | None:
    """Return what is known to do the same as `symbol@version` on a target, or else None.

    Ask only about a symbol whose version the target lacks, or one that `is_faulty`.
    """
    if arch not in ("x86_64", "aarch64") or version_key(glibc) < version_key(OLDEST_GLIBC):
        return None
    if older := _older_versions().get((symbol, version)):
        name, library, number = older
        if arch == "aarch64":
            number = max(number, OLDEST_GLIBC, key=version_key)
        if version_key(number) <= version_key(glibc):
            return Substitute(name, library, f"GLIBC_{number}")
    replaced = _table()["replaced"].get(version, "").split()
    is_first_version = version in ("GLIBC_2.2.5", "GLIBC_2.17")
    is_listed = symbol in _releases("faulty") or symbol in _releases("extended")
    if symbol in replaced or (is_first_version and is_listed):
        return Substitute(PREFIX + symbol)
    return None


def is_faulty(glibc: str, symbol: str, version: str, built_for: str = OLDEST_GLIBC) -> bool:
    """Return whether a target has this symbol, but with a bug that a backport must not inherit.

    `built_for` is the newest glibc that the binary needs, and so tells which headers it has seen.
    """
    fixed = _releases("faulty").get(symbol)
    extended = _releases("extended").get(symbol)
    if extended and version_key(extended) <= version_key(built_for):
        fixed = extended
    return version.startswith("GLIBC_") and version_key(glibc) < version_key(fixed or "0")


def replacement_library(context: Context, profile: Profile) -> Path:
    """Return the library of replacements, and compile it on first use. Its name is its soname.

    It is built with the default gcc for the oldest glibc and the plainest CPU, so that wheels for
    different profiles share one copy in a process.
    """
    gcc = CompilerChoice("gcc", DEFAULT_VERSIONS["gcc"], arch=profile.arch)
    compilers = get_compilers(context, gcc)
    sysroot = get_sysroot(context, SysrootChoice(OLDEST_GLIBC, None, arch=profile.arch))
    folder = data_folder("toolchains") / "compat"
    sources = {file.name: read_text(file) for file in sorted(folder.glob("*.*"))}
    key = fingerprint(compilers.identity, sysroot.identity, sources, _FLAGS)
    soname = f"libbuildkit_compat-{key[:8]}.so"

    def fill(entry: Path) -> None:
        flags = [*_FLAGS, f"--sysroot={sysroot.root}", f"-Wl,-soname,{soname}", "-static-libgcc"]
        inputs = [*(name for name in sources if name.endswith(".c")), "-lm", "-ldl", "-lpthread"]
        command: process.Argv = [compilers.cc, *flags, *inputs, "-o", entry / soname]
        if not (result := process.run(command, cwd=folder)).ok:
            raise UnavailableError(
                f"{compilers.cc} cannot compile the replacements for glibc:\n{result.tail()}",
                "Check the toolchain with 'buildkit cache verify'.",
            )

    return context.cached("toolchains", f"compat-{key}", fill) / soname


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads(read_text(Path(__file__).with_suffix(".toml")))


@cache
def _releases(section: str) -> dict[str, str]:
    """Map each symbol of a section to the release that it is listed under."""
    return {name: key for key, names in _table()[section].items() for name in names.split()}


@cache
def _older_versions() -> dict[tuple[str, str], tuple[str, str, str]]:
    """Map a symbol and its version to the older name, its library and its release."""
    older = {}
    for group in _table()["older"]:
        for word in group["names"].split():
            name, _, old_name = word.partition("=")
            found = (old_name or name, group["library"], group["version"])
            older[name, f"GLIBC_{group['since']}"] = found
    return older
