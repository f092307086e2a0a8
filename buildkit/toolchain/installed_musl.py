"""A GCC for musl that the user has installed: a musl-gcc wrapper, a full one, or Occlum's."""

import os
import re
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from buildkit.binary.elf import facts_of
from buildkit.core import process
from buildkit.core.errors import InputError, UnavailableError
from buildkit.target.profile import Profile

_MUSL_HEADER = "/bits/alltypes.h"  # only musl has it


@dataclass(frozen=True)
class InstalledMusl:
    cc: Path
    cxx: Path | None
    """None if it has no C++ library."""
    headers: Path
    libdir: Path


def find_installed(profile: Profile) -> InstalledMusl | None:
    """The profile's own compilers, or else the first of its `toolchain` that exists."""
    wanted = profile.compiler
    names = (wanted.cc,) if wanted.cc else profile.libc.toolchain
    if profile.libc.kind != "musl" or not names:
        return None
    if profile.libc.sysroot:
        if wanted.family == "clang" and not wanted.cc:
            return None
        raise InputError(
            f"Profile '{profile.name}' has a sysroot, and a compiler that uses only its own musl.",
            "Remove one of the two; with a sysroot, extend musllinux_1_2.",
        )
    if not (cc := next(filter(None, map(shutil.which, names)), None)):
        raise UnavailableError(
            f"Profile '{profile.name}' needs {' or '.join(names)}, which is not installed.",
            "Install it and put it on PATH, or use --profile musllinux_1_2, which needs nothing.",
        )
    return _describe(Path(cc).absolute(), wanted.cxx)


@cache
def _describe(cc: Path, named_cxx: str | None) -> InstalledMusl:
    cure = "Name a compiler for musl, such as musl-gcc, or use --profile musllinux_1_2."
    read = process.run([cc, "-M", "-include", "stdio.h", "-x", "c", os.devnull], timeout=60)
    header = re.search(rf"((?:\\ |\S)+){re.escape(_MUSL_HEADER)}", read.output)
    if not (read.ok and header):
        raise InputError(f"{cc} does not compile for musl.", cure)
    # A wrapper's -print-file-name knows nothing of its specs, so ask the linker.
    link = [str(cc), "-shared", "-Wl,--trace", "-x", "c", os.devnull, "-o", os.devnull]
    traced = process.run(link, timeout=60).output
    libc = re.search(r"(?:^|\()(/.*)/libc\.so\)?$", traced, re.MULTILINE)
    if not libc:
        raise InputError(f"{cc} has no shared libc.so to link against.", cure)
    headers = Path(header[1].replace("\\ ", " ")).resolve()
    return InstalledMusl(cc, _working_cxx(cc, named_cxx), headers, Path(libc[1]).resolve())


def _working_cxx(cc: Path, named: str | None) -> Path | None:
    beside = cc.with_name(re.sub(r"gcc(?!.*gcc)", "g++", cc.name))
    if not (cxx := shutil.which(named or beside)):
        if named:
            raise UnavailableError(
                f"The profile's compiler {named} is not installed.",
                "Correct 'cxx' under [compiler], or remove it.",
            )
        return None
    trial = process.run([cxx, "-M", "-include", "thread", "-x", "c++", os.devnull], timeout=60)
    if trial.ok and _MUSL_HEADER in trial.output:
        return Path(cxx).absolute()
    if named and trial.ok:
        raise InputError(f"{cxx} does not compile for musl.", "Correct 'cxx', or remove it.")
    return None


def has_openmp(cc: Path) -> bool:
    """A wrapper finds glibc's libgomp, and GCC's own often has TLS that musl cannot dlopen."""
    library = Path(process.run([cc, "-print-file-name=libgomp.so"], timeout=60).tail(1))
    if not (library.is_absolute() and library.is_file() and (facts := facts_of(library)).machine):
        return False
    return "libc.so.6" not in facts.needed and not facts.uses_static_tls
