"""Set up a cross build: compilers for the build machine, and a way to run the target's programs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from buildkit.core.context import Context
from buildkit.core.errors import UnavailableError
from buildkit.network import conda
from buildkit.target.profile import Arch, Profile
from buildkit.toolchain.compilers import CompilerChoice, Compilers, default_compilers, get_compilers
from buildkit.toolchain.libc import Sysroot
from buildkit.toolchain.musl import LOADER

QEMU_GLIBC = "2.28"
QEMU_EXECVE_VARIABLE = "QEMU_EXECVE"
"""This build of qemu starts a guest's child programs through the emulator named here."""


@dataclass(frozen=True)
class Cross:
    """What a cross build has beside the target's compilers."""

    triple: str
    native: Compilers
    """The compilers for tools that run during the build. Native profiles share them."""
    runner: tuple[str, ...]
    """The command to put before a program of the target's, to run it here."""

    def searching(self, folders: Iterable[Path]) -> "Cross":
        """Return a copy whose runner also finds libraries in these folders."""
        *start, search = takewhile(lambda word: word != "--", self.runner)
        longer = ":".join([search, *map(str, folders)])
        return replace(self, runner=(*start, longer, *self.runner[len(start) + 1 :]))


def get_cross(
    context: Context,
    profile: Profile,
    choice: CompilerChoice,
    compilers: Compilers,
    sysroot: Sysroot,
) -> Cross | None:
    """Return the native compilers and the runner, or None if this is no cross build."""
    if not profile.is_cross:
        return None
    if choice.cc:
        native = default_compilers(context)
    else:
        native = get_compilers(context, CompilerChoice(choice.family, choice.version))
    if profile.libc.kind == "musl":
        runner = (sysroot.root / "lib" / LOADER, "--library-path", sysroot.libdir, "--")
        return Cross(f"{profile.arch}-linux-musl", native, tuple(map(str, runner)))
    search = ":".join(map(str, (sysroot.libdir, *compilers.runtime_folders())))
    qemu = (get_emulator(context, profile.arch), "-L", sysroot.root)
    command = (*map(str, qemu), "-E", f"LD_LIBRARY_PATH={search}")
    return Cross(f"{profile.arch}-linux-gnu", native, command)


def get_emulator(context: Context, arch: Arch) -> Path:
    """Return qemu, which runs another CPU's programs with no binfmt registration."""
    name = f"qemu-execve-{arch}"
    try:
        return conda.environment(context, name, [name], glibc=QEMU_GLIBC) / "bin" / name
    except UnavailableError as error:
        cause = f"Programs for {arch} need the emulator qemu-{arch} here. {error.cause}"
        raise UnavailableError(cause, error.cure) from error
