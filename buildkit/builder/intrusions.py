"""Noticing what of the build machine has got past the scripts that stand for the compilers."""

import re
from collections.abc import Iterator
from pathlib import Path

from buildkit.audit.spares import is_sample
from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.record.components import files_holding
from buildkit.builder.speed.staleness import files_read, has_unknown_inputs
from buildkit.core import process
from buildkit.core.errors import BuildFailedError
from buildkit.toolchain.toolchain import Toolchain

_SYSTEM_HEADERS = ("/usr/include/", "/usr/local/include/")
_COMPILER = re.compile(r"(gcc|clang)(-\d+)?")
_SIGNATURE = re.compile(r"\(.*\) \d[\d.]+|.*clang version [\d.]+")


def refuse_own_headers(plan: Plan, workspace: Workspace) -> None:
    """A source may include one by its absolute path, which no flag shows."""
    if has_unknown_inputs(plan):
        return
    if headers := sorted(it for it in files_read(workspace) if it.startswith(_SYSTEM_HEADERS)):
        raise BuildFailedError(
            f"The project includes {headers[0]}, which belongs to the build machine, and not to "
            "the target.",
            "Include it without its folder, and name its library with --native-library.",
        )


def made_by_own_compilers(toolchain: Toolchain, tree: Path) -> list[str]:
    """Describe each file of the unpacked wheel `tree` that has code from a host compiler."""
    if not (toolchain.unguarded or toolchain.compilers).prefix:
        return []  # the profile names this machine's
    startup = b"".join(each.read_bytes() for each in toolchain.sysroot.root.glob("usr/lib*/crt?.o"))
    found = {
        file: compiler
        for signature, compiler in dict(_signatures()).items()
        if signature not in startup
        for file in files_holding(tree, signature)
        if _is_elf(tree / file) and not is_sample(file)
    }
    return [
        f"{file} holds code from this machine's {compiler}, so nothing has checked its headers or "
        "its flags for the CPU.\nHave the project use $CC and $CXX, or cc and c++ from PATH."
        for file, compiler in sorted(found.items())
    ]


def _is_elf(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(4) == b"\x7fELF"


def _signatures() -> Iterator[tuple[bytes, Path]]:
    """What each installed compiler writes into its objects."""
    programs = process.system_programs("[gc]*")
    compilers = {each.resolve(): each for each in programs if _COMPILER.fullmatch(each.name)}
    for compiler in filter(Path.is_file, compilers.values()):
        if stated := _SIGNATURE.search(process.run([compiler, "--version"]).output):
            yield stated[0].encode(), compiler
