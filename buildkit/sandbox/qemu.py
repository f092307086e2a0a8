"""Find or fetch qemu for a target's CPU, and make it run inside the sandbox."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from buildkit.binary.elf import read_elf_tables
from buildkit.binary.loader import with_dependencies
from buildkit.core import process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import file_digest, link_file
from buildkit.core.versions import version_key
from buildkit.sandbox.system import patch_program
from buildkit.target.host import cpu_flags_of
from buildkit.target.profile import Arch, CpuLevel
from buildkit.toolchain.cross import QEMU_EXECVE_VARIABLE, QEMU_GLIBC, get_emulator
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
_INSTALL_QEMU = "To prove the CPU, install qemu-user-static 7.2 or later."
# From Debian 13 on, the first only holds links to the second, which has become static.
_STATIC_PACKAGES = {"qemu-user-static": "qemu-x86_64-static", "qemu-user": "qemu-x86_64"}
# Keeps apt's lists apart from the system's, and its hooks from changing the system.
_APT_CONFIG = """
Dir::State::Lists "{folder}/lists"; Dir::Cache "{folder}";
Acquire::Languages "none"; Acquire::Retries "0"; Acquire::http::Timeout "15";
#clear APT::Update;
"""
_DOWNLOAD_SECONDS = 600.0
NEWEST_LEVEL = "x86-64-v4"  # no machine is of a higher level, so it needs no qemu
# qemu64 has SSE3, which conda-forge's Python needs. qemu has no AVX-512.
_MODELS: dict[CpuLevel, str] = {"x86-64": "qemu64", "x86-64-v2": "Nehalem", "x86-64-v3": "Haswell"}
_BASELINE_FLAGS = "fpu tsc cx8 cmov mmx fxsr sse sse2 syscall lm pni"
ARM_LEVEL = "armv8-a"
_ARM_MODEL = "cortex-a72"  # qemu's default has every extension, such as SVE


@dataclass(frozen=True)
class Emulator:
    """qemu, and the CPU that it emulates."""

    program: Path
    """For the full sandbox, qemu lies in a folder that works when shown as FOLDER."""
    model: str
    level: CpuLevel | None = None
    cpuinfo: Path | None = None
    """A /proc/cpuinfo for x86_64, where qemu would show this machine's."""


def foreign_emulator(context: Context, arch: Arch, *, self_contained: bool) -> Emulator:
    """Return qemu for another architecture. The full sandbox needs a `self_contained` one."""
    qemu = get_emulator(context, arch)
    if self_contained:
        libc = get_sysroot(context, SysrootChoice(QEMU_GLIBC, None))
        key = fingerprint(qemu.parents[1].name, libc.identity, _UNWINDER)
        qemu = with_own_libraries(context, qemu, [libc.libdir, qemu.parents[1] / "lib"], key)
    return Emulator(qemu, _ARM_MODEL)


def x86_emulator(
    context: Context, level: CpuLevel, scratch: Path, *, self_contained: bool
) -> Emulator:
    """Return qemu as an x86_64 CPU of that level, or raise UnavailableError."""
    qemu = find_x86_qemu(context)
    if self_contained:
        folders = [Path("/", each) for each in library_folders("x86_64")]
        qemu = with_own_libraries(context, qemu, folders, fingerprint(file_digest(qemu)))
    (cpuinfo := scratch / "cpuinfo").write_text(_cpuinfo_of(level))
    return Emulator(qemu, _MODELS[level], level, cpuinfo)


def find_x86_qemu(context: Context) -> Path:
    """Return the qemu-x86_64 that the user names, else the installed one, else a fetched one."""
    if (named := os.environ.get(QEMU_VARIABLE)) == "":
        raise UnavailableError(
            f"{QEMU_VARIABLE} turns the emulated CPU off.", "Unset it to prove the CPU."
        )
    for found in filter(None, map(shutil.which, [named] if named else _INSTALLED)):
        if _is_recent_qemu(Path(found)):
            return Path(found).resolve()
    if named:
        raise InputError(
            f"{QEMU_VARIABLE} names {named}, which is not a working qemu-x86_64 of 7.2 or later.",
            "Correct it, or set it to nothing to test on this machine's CPU alone.",
        )
    entry = context.cached("toolchains", "qemu-x86_64", partial(_download_qemu, context))
    if not _is_recent_qemu(qemu := entry / "qemu-x86_64"):
        raise UnavailableError("This system's qemu-x86_64 is too old.", _INSTALL_QEMU)
    return qemu


def _is_recent_qemu(program: Path) -> bool:
    answer = process.run([program, "--version"]).output
    version = re.search(r"qemu-x86_64 version (\d+\.\d+)", answer)
    return bool(version and version_key(version[1]) >= _OLDEST_QEMU)


def _download_qemu(context: Context, entry: Path) -> None:
    """Unpack the system's own static qemu, since conda-forge has none for x86_64 on x86_64.

    apt needs no root for this, and checks the signatures. Lock files do not pin it: it has no
    part in what is built, and stands for the qemu that another machine has installed.
    """
    apt, dpkg = (shutil.which(each, path=process.SYSTEM_PATH) for each in ("apt-get", "dpkg-deb"))
    if context.offline:
        raise UnavailableError("qemu-x86_64 is not in the cache.", "Run once without --offline.")
    if not (apt and dpkg):
        raise UnavailableError("There is no qemu-x86_64, and no apt to fetch it.", _INSTALL_QEMU)
    context.step("Fetching qemu-x86_64 with apt", phase="fetching")
    with context.scratch() as scratch:
        (scratch / "lists/partial").mkdir(parents=True)
        (config := scratch / "apt.conf").write_text(_APT_CONFIG.format(folder=scratch), "utf-8")
        run = partial(process.run, cwd=scratch, env=os.environ, timeout=_DOWNLOAD_SECONDS)
        run([apt, "-c", config, "update"])  # a source that fails need not be the one with qemu
        for package, program in _STATIC_PACKAGES.items():
            run([apt, "-c", config, "download", package])
            for archive in scratch.glob(f"{package}_*.deb"):
                file = scratch / package / "usr/bin" / program
                if run([dpkg, "-x", archive, package]).ok and file.is_file():
                    file.rename(entry / "qemu-x86_64")
                    return
    raise UnavailableError("There is no qemu-x86_64, and apt could not fetch it.", _INSTALL_QEMU)


def _cpuinfo_of(level: CpuLevel) -> str:
    """Return /proc/cpuinfo with that level's flags, by which some packages choose their code."""
    flags = " ".join([_BASELINE_FLAGS, *sorted(cpu_flags_of(level))])
    return re.sub(r"(?m)^(flags\s*:).*", rf"\1 {flags}", Path("/proc/cpuinfo").read_text())


def with_own_libraries(
    context: Context, qemu: Path, folders: Sequence[Path], key: str, place: str = FOLDER
) -> Path:
    """Return a copy of qemu, or another program of this machine, beside its libraries and loader.

    It runs in a sandbox that shows the copy's folder at `place`.
    """

    def fill(entry: Path) -> None:
        shutil.copy(qemu, copy := entry / Path(PROGRAM).name)
        if not (facts := read_elf_tables(qemu)).interpreter:
            return
        for name, file in with_dependencies([*facts.needed, _LOADER, _UNWINDER], folders).items():
            link_file(file, entry / name)
        patch_program(copy, "--force-rpath", "--set-rpath", place)
        patch_program(copy, "--set-interpreter", f"{place}/{_LOADER}")

    return context.cached("sandbox", f"emulator-{key}", fill) / Path(PROGRAM).name


def emulated(
    qemu: str, argv: Sequence[str], environment: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Return the command and the environment that start `argv` under qemu.

    qemu is a program of the build machine, so the target's variables must not act on it.
    """
    # qemu would split these at the comma, so it must hand them on from its own environment.
    inherited = {name: value for name, value in environment.items() if "," in value}
    inherited[MODEL_VARIABLE] = environment[MODEL_VARIABLE]
    command = [qemu]
    for name, value in environment.items():
        if name not in inherited:
            command += ["-E", f"{name}={value}"]
    return [*command, *argv], inherited | {QEMU_EXECVE_VARIABLE: qemu}
