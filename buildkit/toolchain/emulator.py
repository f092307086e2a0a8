"""qemu, for running another CPU's programs with no binfmt registration."""

from pathlib import Path

from buildkit.core import conda
from buildkit.core.context import Context
from buildkit.core.errors import UnavailableError
from buildkit.targets.profile import Arch

RUNS_ON_GLIBC = "2.28"
CHILDREN_VARIABLE = "QEMU_EXECVE"
"""This build of qemu starts a guest's child programs through the emulator named here."""


def get_emulator(context: Context, arch: Arch) -> Path:
    name = f"qemu-execve-{arch}"
    try:
        return conda.environment(context, name, [name], glibc=RUNS_ON_GLIBC) / "bin" / name
    except UnavailableError as error:
        cause = f"Programs for {arch} need the emulator qemu-{arch} here. {error.cause}"
        raise UnavailableError(cause, error.cure) from error
