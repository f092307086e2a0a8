"""The command lines that isolate a program from the build machine.

bubblewrap gives the full sandbox: namespaces in which only the target's files exist. Where
namespaces are forbidden, the weaker check runs the program on the target's libc among the build
machine's files. build_view.py uses the same bubblewrap for builds.
"""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from buildkit.binary.elf import read_elf_tables
from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import inside, text_if_readable
from buildkit.network import conda
from buildkit.sandbox import qemu
from buildkit.sandbox.system import PREFIX, System
from buildkit.target.profile import Limits, Profile

_OWN_NETWORK = "--unshare-net"
_NAMESPACES = ("--unshare-pid", _OWN_NETWORK, "--unshare-ipc", "--unshare-uts")
_REAL_PROC = "/.proc"
_COMMAND_PID = 2  # bubblewrap is process 1
_CPUS = "/sys/devices/system/cpu"
_HARMLESS_DEVICES = ("full", "null", "random", "tty", "urandom", "zero")
_DEVICE_LINKS = {"fd": "fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"}

_UNCONFINED = "--security-opt seccomp=unconfined --security-opt apparmor=unconfined"
_UNMASK_PROC = "--security-opt systempaths=unconfined (Podman: --security-opt unmask=ALL)"
# Each kernel setting, with the value that forbids namespaces and one that allows them.
_SYSCTLS = {
    "user.max_user_namespaces": ("0", "15000"),
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0"),
}
_BUILT_IN_SEARCH_PATH = re.compile(rb"/(etc/ld\.so\.cache|(usr/)?lib[\w/-]*/)(?=\0)")


@dataclass(frozen=True, kw_only=True)
class Contents:
    """All that the programs in one sandbox see, wherever they start."""

    profile: Profile
    system: System
    prefix: Path
    """The read-only folder that holds Python or Java, and the installed packages."""
    temporary: Path
    """The folder that programs see as /tmp."""
    kernel_files: Path
    """Copies of those files of /sys and /proc that the limits cut down."""
    emulator: qemu.Emulator | None = None


@dataclass(frozen=True)
class Launch:
    """One program to start in a sandbox."""

    argv: list[str]
    """Its first item is the program's full path, as the program itself will see it."""
    environment: dict[str, str]
    workdir: Path
    workdir_inside: str
    filter_fd: int | None


@dataclass(frozen=True)
class Bubblewrap:
    """A bwrap program with the options that work on this machine, or why none does."""

    invocation: tuple[str, ...]
    refusal: str = ""
    """Why it cannot work on this machine."""

    def with_options(self, *options: str) -> "Bubblewrap":
        return replace(self, invocation=(*self.invocation, *options))

    def on_host_network(self) -> "Bubblewrap":
        return replace(self, invocation=tuple(it for it in self.invocation if it != _OWN_NETWORK))

    def for_builds(self, *, network: bool) -> list[str]:
        """Return the start of a build's command line, with or without the machine's network.

        It has no --die-with-parent, which would kill at once. A signal to the process group
        reaches a build's programs as it does outside, so they can remove their unfinished files.
        """
        options = list((self.on_host_network() if network else self).invocation)
        if os.geteuid() == 0:  # to copy and unpack other users' files
            options += ["--cap-add", "CAP_CHOWN", "--cap-add", "CAP_FOWNER"]
        return options

    def command(self, contents: Contents, launch: Launch) -> list[str]:
        """Return the command line that starts `launch` in the full sandbox.

        Run it with an empty environment, since bubblewrap obeys its own and passes it on.
        """
        system, limits = contents.system, contents.profile.limits
        for path in (*system.paths, PREFIX, "/proc", "/dev"):
            if PurePosixPath(path).is_relative_to(launch.workdir_inside):
                raise InputError(
                    f"The working folder {launch.workdir_inside} would hide the target's {path}.",
                    "Run the command from another folder.",
                )
        host = "unknown.invalid" if limits.lacks("host-name") else "localhost"
        argv = [*self.invocation, "--die-with-parent", "--hostname", host]
        argv += ["--bind", str(contents.temporary), "/tmp"]
        for path in system.paths:
            argv += ["--ro-bind", str(inside(system.root, path)), path]
        argv += ["--ro-bind", str(contents.prefix), PREFIX]
        argv += _proc_options(limits, contents.kernel_files, launch.argv[0])
        argv += _dev_options(limits)
        if limits.sysfs and limits.sys is None:
            argv += ["--ro-bind-try", _CPUS, _CPUS]
        elif limits.sysfs:
            argv += ["--ro-bind-try", str(contents.kernel_files / "sys"), "/sys"]
        command, environment = launch.argv, launch.environment
        if emulator := contents.emulator:
            argv += ["--ro-bind", str(emulator.program.parent), qemu.FOLDER]
            if emulator.cpuinfo:
                argv += ["--ro-bind", str(emulator.cpuinfo), "/proc/cpuinfo"]
            command, environment = qemu.emulated(qemu.PROGRAM, command, environment)
        for name, value in environment.items():
            argv += ["--setenv", name, value]
        argv += ["--bind", str(launch.workdir), launch.workdir_inside]
        argv += ["--chdir", launch.workdir_inside, "--remount-ro", "/"]
        if launch.filter_fd is not None:
            argv += ["--seccomp", str(launch.filter_fd)]
        return [*argv, "--", *command]


def find_bubblewrap(context: Context) -> Bubblewrap:
    """Return the first bwrap that can make namespaces here, or else the reason why none can.

    Each is tried out, since only an attempt shows what a container or a security module allows.
    """
    ours = str(conda.program(context, "bwrap", "bubblewrap"))
    # AppArmor may allow only the system's, or that one may be setuid.
    installed = (shutil.which("bwrap", path=path) for path in (process.SYSTEM_PATH, None))
    privileges: list[tuple[str, ...]] = [()]
    if os.geteuid() == 0:
        # In a user namespace, root could not use a working folder that belongs to someone else.
        drop = ("--cap-drop", "ALL")
        privileges = [(*drop, "--cap-add", "CAP_DAC_OVERRIDE"), ("--unshare-user", *drop)]
    refusals: dict[str, str] = {}
    for program in dict.fromkeys(filter(None, (ours, *installed))):
        trial = ["--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev", "/bin/sh", "-c", ":"]
        for options in privileges:
            invocation = (program, *_NAMESPACES, *options)
            if (result := process.run([*invocation, *trial])).ok:
                return Bubblewrap(invocation)
            refusals[program] = result.tail(1) or f"bwrap: exit code {result.returncode}"
    # The rest is its guess at a fix, which is the same whatever the cause.
    return Bubblewrap((), refusals[ours].partition(", likely because")[0].rstrip("."))


def _proc_options(limits: Limits, kernel_files: Path, program: str) -> Iterator[str]:
    """Yield bwrap's options for a /proc that has only what the target's has.

    Files cannot be removed from a procfs, so the allowed ones are links into a hidden procfs.
    """
    if limits.proc is None:
        yield from ("--proc", "/proc")
        return
    yield from ("--proc", _REAL_PROC, "--dir", "/proc")
    # Programs read these links' text, and the loader takes $ORIGIN from it: no second hop.
    fixed = {"self/exe": program, "self/root": "/"}
    entries = set(limits.proc)
    for entry in sorted(entries):
        if any(str(parent) in entries for parent in PurePosixPath(entry).parents):
            continue
        names = [entry]
        if entry.partition("/")[0] == "self":
            names.append(entry.replace("self", str(_COMMAND_PID), 1))
        for name in names:
            if (copy := kernel_files / "proc" / entry).is_file():
                yield from ("--ro-bind", str(copy), f"/proc/{name}")
            else:
                yield from ("--symlink", fixed.get(entry, f"{_REAL_PROC}/{name}"), f"/proc/{name}")


def _dev_options(limits: Limits) -> Iterator[str]:
    if limits.dev is None:
        yield from ("--dev", "/dev")
        return
    yield from ("--dir", "/dev")
    for name in sorted(set(limits.dev)):
        if name in _HARMLESS_DEVICES:
            yield from ("--dev-bind-try", f"/dev/{name}", f"/dev/{name}")
        elif name in _DEVICE_LINKS:
            yield from ("--symlink", f"/proc/self/{_DEVICE_LINKS[name]}", f"/dev/{name}")
        elif name == "shm":
            yield from ("--tmpfs", "/dev/shm")


def namespace_fixes(refusal: str, proc: Path = Path("/proc")) -> str:
    """Say how to allow namespaces, given bwrap's error.

    There is one line for each obstacle, since a container also has those of its host.
    """
    if "mount proc" in refusal:  # it got its namespaces, so nothing else is in the way
        return f"The container masks parts of /proc. Start it with {_UNMASK_PROC}."
    fixes = []
    options = f"{_UNCONFINED} {_UNMASK_PROC}"
    if "Seccomp:\t2" in text_if_readable(proc / "self/status"):
        fixes.append(f"A seccomp filter is in force. Start a container with {options}.")
    for name, (forbids, allows) in _SYSCTLS.items():
        if text_if_readable(proc / "sys" / name.replace(".", "/")) == forbids:
            fixes.append(f"{name} is {forbids}. On the host, run: sudo sysctl -w {name}={allows}")
            if "apparmor" in name:
                fixes.append("Or install bubblewrap, with an AppArmor profile that allows userns.")
    if fixes:
        return "\n".join(fixes)
    if "ENOSPC" in refusal:
        return "On the host, raise user.max_user_namespaces and its like with sysctl."
    return f"Run outside any chroot, or start a container with {options}."


def isolated_loader(context: Context, system: System, *, on_musl: bool) -> Path:
    """Return a copy of the target's loader that cannot find the build machine's libraries.

    Its cache and default folders are renamed to ones that don't exist. Otherwise it would quietly
    supply the host's copy of any library that the target lacks.
    """
    original = inside(system.root, system.interpreter)
    place = f"lib/{original.name}" if on_musl else original.name

    def fill(entry: Path) -> None:
        content = original.read_bytes()
        if on_musl:  # it takes its folders from a file
            for folder in ("etc", "lib"):
                (entry / folder).mkdir()
            (entry / "etc" / original.name.replace(".so.1", ".path")).write_text("/-\n")
        else:
            content = _BUILT_IN_SEARCH_PATH.sub(lambda at: b"/-" + at[0][2:], content)
        (entry / place).write_bytes(content)
        (entry / place).chmod(0o755)

    return context.cached("sandbox", f"loader-{system.root.name}", fill) / place


def weak_command(contents: Contents, launch: Launch, loader: Path) -> list[str]:
    """Return the command line that starts `launch` in the weaker check, through `loader`."""
    libdir = str(inside(contents.system.root, contents.system.libdir))
    if re.search("[:;]", libdir):
        raise InputError(
            f"The loader cannot search {libdir}, since it reads ':' and ';' as separators.",
            "Set BUILDKIT_HOME to a folder without them.",
        )
    environment = launch.environment | {"LD_LIBRARY_PATH": libdir}
    argv = launch.argv
    # Python and Java already name this loader, and would fail if started through it.
    if read_elf_tables(Path(argv[0])).interpreter != str(loader):
        argv = [str(loader), *argv]
    if contents.emulator:
        argv, environment = qemu.emulated(str(contents.emulator.program), argv, environment)
    request = {"argv": argv, "environment": environment, "filter_fd": launch.filter_fd}
    worker = Path(__file__).parent / "guest/seccomp.py"
    return [sys.executable, "-P", "-S", "-X", "utf8", str(worker), json.dumps(request)]
