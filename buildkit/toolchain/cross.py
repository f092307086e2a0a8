"""Set up a cross build: compilers for the build machine, and a way to run the target's programs."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from buildkit.core import cache, process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import UnavailableError
from buildkit.core.files import data_folder, link_file, read_text
from buildkit.core.ledger import Ledger
from buildkit.network import conda
from buildkit.target.profile import Arch, Profile
from buildkit.toolchain.compilers import CompilerChoice, Compilers, default_compilers, get_compilers
from buildkit.toolchain.libc import Sysroot
from buildkit.toolchain.musl import loader_name

QEMU_GLIBC = "2.28"
QEMU_EXECVE_VARIABLE = "QEMU_EXECVE"
"""This build of qemu starts a guest's child programs through the emulator named here."""
_AS_LIBRARY = ("-O2", "-shared", "-fPIC")


@dataclass(frozen=True)
class Cross:
    """What a cross build has beside the target's compilers."""

    triple: str
    native: Compilers
    """The compilers for tools that run during the build. Native profiles share them."""
    launcher: tuple[Path | str, ...]
    """What starts a program of the target's here: musl's loader, or qemu with its options."""
    library_path: tuple[Path, ...]
    """Where such a program finds its libraries."""


def get_cross(
    context: Context,
    profile: Profile,
    choice: CompilerChoice,
    compilers: Compilers,
    sysroot: Sysroot,
) -> Cross | None:
    """Return the native compilers and the launcher, or None if this is no cross build."""
    if not profile.is_cross:
        return None
    if choice.cc:
        native = default_compilers(context)
    else:
        native = get_compilers(context, CompilerChoice(choice.family, choice.version))
    is_musl = profile.libc.kind == "musl"
    triple = f"{profile.arch}-linux-{'musl' if is_musl else 'gnu'}"
    if profile.arch == "x86_64":  # musl, whose loader runs here
        loader = sysroot.root / "lib" / loader_name(profile.arch)
        return Cross(triple, native, (loader,), (sysroot.libdir,))
    qemu = (get_emulator(context, profile.arch), "-L", sysroot.root)
    runtimes = () if is_musl else compilers.runtime_folders()
    return Cross(triple, native, qemu, (sysroot.libdir, *runtimes))


def get_program_starter(context: Context, native: Compilers, arch: Arch) -> Path:
    """Return a library for LD_PRELOAD, which lets this machine's programs start the target's."""
    source = data_folder("toolchains") / "run-target-programs.c"
    name = f"lib{source.stem}.so"

    def fill(entry: Path) -> None:
        flags = [*native.build_machine_flags, *native.link_flags, f"-DFOR_{arch.upper()}", "-ldl"]
        _run_or_fail([native.cc, *_AS_LIBRARY, source, *flags, "-o", entry / name])

    key = fingerprint(native.identity, arch, read_text(source))
    return context.cached("toolchains", f"program-starter-{key}", fill) / name


def get_emulator(context: Context, arch: Arch) -> Path:
    """Return qemu, which runs another CPU's programs with no binfmt registration."""
    name = f"qemu-execve-{arch}"
    try:
        prefix = conda.environment(context, name, [name], glibc=QEMU_GLIBC)
        return _with_intact_arguments(context, prefix, Path("bin", name))
    except UnavailableError as error:
        cause = f"Programs for {arch} need the emulator qemu-{arch} here. {error.cause}"
        raise UnavailableError(cause, error.cure) from error


def _with_intact_arguments(context: Context, prefix: Path, program: Path) -> Path:
    """Return a copy of qemu that is linked to qemu-arguments.c, which says what that fixes."""
    source = data_folder("toolchains") / "qemu-arguments.c"
    library = f"lib{source.stem}.so"

    def fill(entry: Path) -> None:
        for folder in ("bin", "lib"):
            (entry / folder).mkdir()
        for file in filter(Path.is_file, prefix.glob("lib/lib*.so.*")):
            link_file(file, entry / "lib" / file.name)
        # No lock file pins this compiler, since it has no part in what is built.
        cc = default_compilers(replace(context, ledger=Ledger())).cc
        flags = ("-nostdlib", "-fno-builtin", "-fno-stack-protector")
        _run_or_fail([cc, *_AS_LIBRARY, source, *flags, "-o", entry / "lib" / library])
        copy = shutil.copy(prefix / program, entry / program)
        _run_or_fail([process.find_patchelf(), "--add-needed", library, copy])

    key = fingerprint(cache.inputs_of(prefix), read_text(source))
    return context.cached("toolchains", f"qemu-fixed-{key}", fill) / program


def _run_or_fail(command: process.Argv) -> None:
    if not (result := process.run(command)).ok:
        raise UnavailableError(
            f"{command[0]} failed:\n{result.tail(5)}", "Check the free space in the cache."
        )
