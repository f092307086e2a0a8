"""The full sandbox: namespaces in which only the target's files exist.

What is needed to start one program in isolation, of whichever kind.
"""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import inside, text_if_readable
from buildkit.network import conda
from buildkit.sandbox import qemu
from buildkit.sandbox.system import PREFIX, System
from buildkit.target.profile import Limits

_OWN_NETWORK = "--unshare-net"
_NAMESPACES = ("--unshare-pid", _OWN_NETWORK, "--unshare-ipc", "--unshare-uts")
_REAL_PROC = "/.proc"
_COMMAND_PID = 2  # bubblewrap is process 1
_CPUS = "/sys/devices/system/cpu"
_HARMLESS_DEVICES = ("full", "null", "random", "tty", "urandom", "zero")
_DEVICE_LINKS = {"fd": "fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"}

_DOCKER = "--security-opt seccomp=unconfined --security-opt apparmor=unconfined"
_UNMASK = "--security-opt systempaths=unconfined (Podman: --security-opt unmask=ALL)"
# Each kernel setting, with the value that forbids them and one that allows them.
_SETTINGS = {
    "user.max_user_namespaces": ("0", "15000"),
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0"),
}


@dataclass(frozen=True)
class Launch:
    argv: list[str]
    """Its first item is the program's full path, as the program itself will see it."""
    environment: dict[str, str]
    system: System
    limits: Limits
    prefix: Path
    """The Python, with the packages installed."""
    temporary: Path
    workdir: Path
    workdir_inside: str
    filter_fd: int | None
    emulator: Path | None
    """qemu, for another CPU."""
    cpuinfo: Path | None = None
    """What the emulated CPU's /proc/cpuinfo would say."""
    kernel_files: Path | None = None
    """Copies of those files of /sys and /proc that the limits cut down."""


@dataclass(frozen=True)
class Bubblewrap:
    invocation: tuple[str, ...]
    refusal: str = ""
    """Why it cannot work on this machine."""

    def with_options(self, *options: str) -> "Bubblewrap":
        return replace(self, invocation=(*self.invocation, *options))

    def on_host_network(self) -> "Bubblewrap":
        return replace(self, invocation=tuple(it for it in self.invocation if it != _OWN_NETWORK))

    def command(self, launch: Launch) -> list[str]:
        """Start it with no environment: bubblewrap would obey that, and pass it on."""
        system = launch.system
        _check_overlap(launch)
        host = "unknown.invalid" if launch.limits.lacks("host-name") else "localhost"
        argv = [*self.invocation, "--die-with-parent", "--hostname", host]
        argv += ["--bind", str(launch.temporary), "/tmp"]
        for path in system.paths:
            argv += ["--ro-bind", str(inside(system.root, path)), path]
        argv += ["--ro-bind", str(launch.prefix), PREFIX, *_proc(launch), *_dev(launch)]
        argv += _sys(launch)
        command, environment = launch.argv, launch.environment
        if launch.emulator:
            argv += ["--ro-bind", str(launch.emulator.parent), qemu.FOLDER]
            argv += ["--ro-bind", str(launch.cpuinfo), "/proc/cpuinfo"] if launch.cpuinfo else []
            command, environment = qemu.emulated(qemu.PROGRAM, command, environment)
        for name, value in environment.items():
            argv += ["--setenv", name, value]
        argv += ["--bind", str(launch.workdir), launch.workdir_inside]
        argv += ["--chdir", launch.workdir_inside, "--remount-ro", "/"]
        if launch.filter_fd is not None:
            argv += ["--seccomp", str(launch.filter_fd)]
        return [*argv, "--", *command]


def find_bubblewrap(context: Context) -> Bubblewrap:
    """Try it out, since only an attempt shows what a container or a security module allows."""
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
    # The rest is its guess at a cure, which is the same whatever the cause.
    return Bubblewrap((), refusals[ours].partition(", likely because")[0].rstrip("."))


def _check_overlap(launch: Launch) -> None:
    workdir = PurePosixPath(launch.workdir_inside)
    for path in (*launch.system.paths, PREFIX, "/proc", "/dev"):
        if PurePosixPath(path).is_relative_to(workdir):
            raise InputError(
                f"The working folder {workdir} would hide the target's {path}.",
                "Run the command from another folder.",
            )


def _proc(launch: Launch) -> Iterator[str]:
    """Files cannot be removed from a procfs, so link to the allowed ones in a hidden procfs."""
    if launch.limits.proc is None:
        yield from ("--proc", "/proc")
        return
    yield from ("--proc", _REAL_PROC, "--dir", "/proc")
    # Programs read these links' text, and the loader takes $ORIGIN from it: no second hop.
    fixed = {"self/exe": launch.argv[0], "self/root": "/"}
    entries = set(launch.limits.proc)
    for entry in sorted(entries):
        if any(str(parent) in entries for parent in PurePosixPath(entry).parents):
            continue
        names = [entry]
        if entry.partition("/")[0] == "self":
            names.append(entry.replace("self", str(_COMMAND_PID), 1))
        for name in names:
            if launch.kernel_files and (copy := launch.kernel_files / "proc" / entry).is_file():
                yield from ("--ro-bind", str(copy), f"/proc/{name}")
            else:
                yield from ("--symlink", fixed.get(entry, f"{_REAL_PROC}/{name}"), f"/proc/{name}")


def _sys(launch: Launch) -> Iterator[str]:
    if launch.limits.sysfs and launch.limits.sys is None:
        yield from ("--ro-bind-try", _CPUS, _CPUS)
    elif launch.limits.sysfs and launch.kernel_files:
        yield from ("--ro-bind-try", str(launch.kernel_files / "sys"), "/sys")


def _dev(launch: Launch) -> Iterator[str]:
    if launch.limits.dev is None:
        yield from ("--dev", "/dev")
        return
    yield from ("--dir", "/dev")
    for name in sorted(set(launch.limits.dev)):
        if name in _HARMLESS_DEVICES:
            yield from ("--dev-bind-try", f"/dev/{name}", f"/dev/{name}")
        elif name in _DEVICE_LINKS:
            yield from ("--symlink", f"/proc/self/{_DEVICE_LINKS[name]}", f"/dev/{name}")
        elif name == "shm":
            yield from ("--tmpfs", "/dev/shm")


def cure_for(refusal: str, proc: Path = Path("/proc")) -> str:
    """One line for each obstacle, since a container has its host's too."""
    if "mount proc" in refusal:  # it got its namespaces, so nothing else is in the way
        return f"The container masks parts of /proc. Start it with {_UNMASK}."
    cures = []
    if "Seccomp:\t2" in text_if_readable(proc / "self/status"):
        cures.append(f"A seccomp filter is in force. Start a container with {_DOCKER} {_UNMASK}.")
    for name, (forbids, allows) in _SETTINGS.items():
        if text_if_readable(proc / "sys" / name.replace(".", "/")) == forbids:
            cures.append(f"{name} is {forbids}. On the host, run: sudo sysctl -w {name}={allows}")
            if "apparmor" in name:
                cures.append("Or install bubblewrap, with an AppArmor profile that allows userns.")
    if cures:
        return "\n".join(cures)
    if "ENOSPC" in refusal:
        return "On the host, raise user.max_user_namespaces and its like with sysctl."
    return f"Run outside any chroot, or start a container with {_DOCKER} {_UNMASK}."
