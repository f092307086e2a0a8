"""What a build needs when this machine cannot simply run what it compiles."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from buildkit.core import process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import UnavailableError
from buildkit.core.files import data_folder, read_text
from buildkit.network import conda
from buildkit.target.profile import Arch, Profile
from buildkit.toolchain.compilers import CompilerChoice, Compilers, default_compilers, get_compilers
from buildkit.toolchain.libc import Sysroot
from buildkit.toolchain.musl import LOADER

QEMU_GLIBC = "2.28"
CHILDREN_VARIABLE = "QEMU_EXECVE"
"""This build of qemu starts a guest's child programs through the emulator named here."""


@dataclass(frozen=True)
class Cross:
    triple: str
    native: Compilers
    """For tools that run during the build. Native profiles use the same, and so share them."""
    runner: tuple[str, ...]
    """Goes before a program of the target's, to run it here."""

    def searching(self, folders: Iterable[Path]) -> "Cross":
        """One whose programs find their libraries in these too."""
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


def thread_stacks_object(context: Context, compilers: Compilers, sysroot: Sysroot) -> Path:
    flags = [
        *compilers.flags,
        "-fPIC",
        *([f"--sysroot={sysroot.root}"] if compilers.prefix else []),
    ]
    source = data_folder("toolchains") / "thread-stacks.c"

    def fill(entry: Path) -> None:
        command = [
            str(compilers.cc),
            *flags,
            "-O2",
            "-c",
            source.name,
            "-o",
            str(entry / "stacks.o"),
        ]
        if not (result := process.run(command, cwd=source.parent)).ok:
            raise UnavailableError(
                f"{compilers.cc} cannot compile for musl:\n{result.tail(5)}",
                "Check the toolchain and the sysroot.",
            )

    key = fingerprint(compilers.identity, read_text(source))
    return context.cached("toolchains", f"thread-stacks-{key}", fill) / "stacks.o"


def get_emulator(context: Context, arch: Arch) -> Path:
    """qemu, which runs another CPU's programs with no binfmt registration."""
    name = f"qemu-execve-{arch}"
    try:
        return conda.environment(context, name, [name], glibc=QEMU_GLIBC) / "bin" / name
    except UnavailableError as error:
        cause = f"Programs for {arch} need the emulator qemu-{arch} here. {error.cause}"
        raise UnavailableError(cause, error.cure) from error
