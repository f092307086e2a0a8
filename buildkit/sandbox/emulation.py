"""qemu for a target's CPU, made to work inside the sandbox, where this machine has no library."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from buildkit.binary.elf import facts_of
from buildkit.core import process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError
from buildkit.core.files import file_digest, link_file
from buildkit.sandbox.interpreter import patch_program
from buildkit.sandbox.libraries import with_dependencies
from buildkit.targets.host import flags_of
from buildkit.targets.profile import Arch, CpuLevel
from buildkit.targets.versions import version_key
from buildkit.toolchain.cross import CHILDREN_VARIABLE, QEMU_GLIBC, get_emulator
from buildkit.toolchain.libc import library_folders
from buildkit.toolchain.sysroot import SysrootChoice, get_sysroot

FOLDER = "/emulator"
PROGRAM = f"{FOLDER}/qemu"
_LOADER = "ld-linux-x86-64.so.2"
_UNWINDER = "libgcc_s.so.1"  # glibc opens it when a thread exits
QEMU_VARIABLE = "BUILDKIT_QEMU"
MODEL_VARIABLE = "QEMU_CPU"  # unlike -cpu, it reaches child programs
_INSTALLED = ("qemu-x86_64-static", "qemu-x86_64")
_OLDEST_QEMU = (7, 2)  # the first with AVX
# qemu64 has SSE3, which conda-forge's Python needs. qemu has no AVX-512.
_MODELS: dict[CpuLevel, str] = {"x86-64": "qemu64", "x86-64-v2": "Nehalem", "x86-64-v3": "Haswell"}
_BASELINE_FLAGS = "fpu tsc cx8 cmov mmx fxsr sse sse2 syscall lm pni"
ARM_LEVEL = "armv8-a"
_ARM_MODEL = "cortex-a72"  # qemu's default has every extension, such as SVE


@dataclass(frozen=True)
class Emulator:
    program: Path
    """For the full sandbox, it lies in a folder that works when shown as FOLDER."""
    model: str
    level: CpuLevel | None = None
    cpuinfo: Path | None = None
    """For x86_64, where qemu would show this machine's."""


def foreign_emulator(context: Context, arch: Arch, *, self_contained: bool) -> Emulator:
    qemu = get_emulator(context, arch)
    if self_contained:
        libc = get_sysroot(context, SysrootChoice(QEMU_GLIBC, None))
        key = fingerprint(qemu.parents[1].name, libc.identity, _UNWINDER)
        qemu = _self_contained(context, qemu, [libc.libdir, qemu.parents[1] / "lib"], key)
    return Emulator(qemu, _ARM_MODEL)


def x86_emulator(
    context: Context, level: CpuLevel, scratch: Path, *, self_contained: bool
) -> Emulator | None:
    """The qemu that is installed, if it can be a CPU of that level. conda-forge has none."""
    named = os.environ.get(QEMU_VARIABLE)
    if named == "" or level not in _MODELS:
        return None
    found = next(filter(None, map(shutil.which, [named] if named else _INSTALLED)), None)
    answer = process.run([found, "--version"]).output if found else ""
    version = re.search(r"qemu-x86_64 version (\d+\.\d+)", answer)
    if named and not version:
        raise InputError(
            f"{QEMU_VARIABLE} names {named}, which is not a working qemu-x86_64.",
            "Correct it, or set it to nothing to test on this machine's CPU alone.",
        )
    if not (found and version and version_key(version[1]) >= _OLDEST_QEMU):
        context.note(
            f"The test ran on this machine's CPU alone. To try it on one of level {level} too, "
            "install qemu-x86_64 7.2 or later (Debian and Fedora: qemu-user-static)."
        )
        return None
    qemu = Path(found).resolve()
    if self_contained:
        folders = [Path("/", each) for each in library_folders("x86_64")]
        qemu = _self_contained(context, qemu, folders, fingerprint(file_digest(qemu)))
    (cpuinfo := scratch / "cpuinfo").write_text(_cpuinfo_of(level))
    return Emulator(qemu, _MODELS[level], level, cpuinfo)


def _cpuinfo_of(level: CpuLevel) -> str:
    """Some packages choose their code by the flags in this file."""
    flags = " ".join([_BASELINE_FLAGS, *sorted(flags_of(level))])
    return re.sub(r"(?m)^(flags\s*:).*", rf"\1 {flags}", Path("/proc/cpuinfo").read_text())


def _self_contained(context: Context, qemu: Path, folders: Sequence[Path], key: str) -> Path:
    """A copy of qemu, beside its libraries and its loader."""

    def fill(entry: Path) -> None:
        shutil.copy(qemu, copy := entry / Path(PROGRAM).name)
        if not (facts := facts_of(qemu)).interpreter:
            return
        for name, file in with_dependencies([*facts.needed, _LOADER, _UNWINDER], folders).items():
            link_file(file, entry / name)
        patch_program(copy, "--force-rpath", "--set-rpath", FOLDER)
        patch_program(copy, "--set-interpreter", f"{FOLDER}/{_LOADER}")

    return context.cached("sandbox", f"emulator-{key}", fill) / Path(PROGRAM).name


def emulated(
    qemu: str, argv: Sequence[str], environment: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """The command and environment that start `argv` under qemu, which is a program of the host."""
    # qemu would split these at the comma, so it must hand them on from its own environment.
    inherited = {name: value for name, value in environment.items() if "," in value}
    inherited[MODEL_VARIABLE] = environment[MODEL_VARIABLE]
    command = [qemu]
    for name, value in environment.items():
        if name not in inherited:
            command += ["-E", f"{name}={value}"]
    return [*command, *argv], inherited | {CHILDREN_VARIABLE: qemu}
