"""qemu inside the sandbox, where there is no library of the build machine's."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from buildkit.binary.elf import facts_of
from buildkit.core.context import Context, fingerprint
from buildkit.core.files import link_file
from buildkit.sandbox.interpreter import patch_program
from buildkit.sandbox.libraries import with_dependencies
from buildkit.targets.profile import Arch
from buildkit.toolchain.cross import CHILDREN_VARIABLE, QEMU_GLIBC, get_emulator
from buildkit.toolchain.sysroot import SysrootChoice, get_sysroot

FOLDER = "/emulator"
PROGRAM = f"{FOLDER}/qemu"
_LOADER = "ld-linux-x86-64.so.2"
_UNWINDER = "libgcc_s.so.1"  # glibc opens it when a thread exits


def self_contained_emulator(context: Context, arch: Arch) -> Path:
    """A folder with qemu, its libraries and its loader, which works when shown as FOLDER."""
    qemu = get_emulator(context, arch)
    libc = get_sysroot(context, SysrootChoice(QEMU_GLIBC, None))

    def fill(entry: Path) -> None:
        needed = [*facts_of(qemu).needed, _LOADER, _UNWINDER]
        for name, file in with_dependencies(needed, [libc.libdir, qemu.parents[1] / "lib"]).items():
            link_file(file, entry / name)
        shutil.copy(qemu, copy := entry / Path(PROGRAM).name)
        patch_program(copy, "--force-rpath", "--set-rpath", FOLDER)
        patch_program(copy, "--set-interpreter", f"{FOLDER}/{_LOADER}")

    key = fingerprint(qemu.parents[1].name, libc.identity, _UNWINDER)
    return context.cached("sandbox", f"emulator-{key}", fill)


def emulated(
    qemu: str, argv: Sequence[str], environment: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """The command and environment that start `argv` under qemu, which is a program of the host."""
    # qemu would split these at the comma, so it must hand them on from its own environment.
    inherited = {name: value for name, value in environment.items() if "," in value}
    command = [qemu]
    for name, value in environment.items():
        if name not in inherited:
            command += ["-E", f"{name}={value}"]
    return [*command, *argv], inherited | {CHILDREN_VARIABLE: qemu}
