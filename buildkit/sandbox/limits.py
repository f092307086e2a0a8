"""Impose a profile's [limits] on the programs in a sandbox.

A seccomp filter leaves them only the target's system calls. A hook in Python imitates what no
filter can, and cut-down copies stand for the files of /sys and /proc.
"""

import ctypes.util
import errno
import socket
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any

from buildkit.core.context import Context
from buildkit.core.errors import InputError, suggest
from buildkit.core.files import text_if_readable
from buildkit.network import conda
from buildkit.target.profile import Limits, Profile

_CLONE_VM = 0x100
_INT, _SOCKET_KIND = 0xFFFFFFFF, 0xF
_FAMILIES = 46
# NORMAL to DONTNEED, FREE, and those for merging and huge pages. The rest are about fork and dumps.
_ORDINARY_ADVICE = (0, 1, 2, 3, 4, 8, 12, 13, 14, 15)
_CLONE3 = 435
_RESTART_SYSCALL = 219
_NUMBERS = range(512)  # x86_64's own; x32's begin here

_Condition = tuple[int, int, int]
"""A test of a system call's argument: its position, a mask, and the value of those bits."""

PYTHON_HOOK = "_buildkit_limits"
_IMITATED_IN_PYTHON = ("cpu-clocks", "folder-rename")


def check_limits(profile: Profile) -> None:
    """Fail if the profile limits system calls on an architecture that runs under qemu."""
    if _needs_filter(profile.limits) and profile.arch != "x86_64":
        raise InputError(
            f"Limits on system calls cannot be simulated for {profile.arch}.",
            "Remove them from [limits] for the test, or pass --no-test.",
        )


def write_filter(context: Context, profile: Profile, destination: Path) -> Path | None:
    """Compile the seccomp filter into `destination`. Return None if the profile needs none."""
    limits = profile.limits
    if not _needs_filter(limits):
        return None
    check_limits(profile)
    seccomp = _import_seccomp(context)
    absent, invalid = seccomp.ERRNO(errno.ENOSYS), seccomp.ERRNO(errno.EINVAL)
    default = absent if limits.last_syscall is None else invalid
    table = _NUMBERS if limits.last_syscall is None else _NUMBERS[: limits.last_syscall + 1]
    present = set(table)
    if limits.syscalls is not None:
        present &= {_syscall_number(seccomp, name, profile) for name in limits.syscalls}
    actions = {number: seccomp.ALLOW if number in present else absent for number in table}
    # Linux itself issues this one, to resume a sleep after Ctrl-Z.
    actions[_RESTART_SYSCALL] = seccomp.ALLOW
    # A stock glibc from 2.34 on starts threads with clone3, and tries clone only after ENOSYS.
    # The libc of a target without clone3 has to do without it, and ours stands in for that libc.
    if _CLONE3 not in present or limits.lacks("fork"):
        actions[_CLONE3] = absent

    rules = seccomp.SyscallFilter(default)
    for name, failure, conditions in _partial_calls(limits):
        if (number := _syscall_number(seccomp, name, profile)) in present:
            actions.pop(number, None)
            if (action := seccomp.ERRNO(failure) if failure else seccomp.ALLOW) != default:
                tests = (seccomp.Arg(at, seccomp.MASKED_EQ, *bits) for at, *bits in conditions)
                rules.add_rule(action, number, *tests)
    for number, action in actions.items():
        if action != default:  # libseccomp refuses a rule that changes nothing
            rules.add_rule(action, number)
    with destination.open("wb") as program:
        rules.export_bpf(program)
    return destination


def _needs_filter(limits: Limits) -> bool:
    whole = limits.syscalls is None and limits.last_syscall is None
    return not whole or any(_partial_calls(limits))


def _partial_calls(limits: Limits) -> Iterator[tuple[str, int, list[_Condition]]]:
    """Yield each case of a system call that the target supports in part, with its errno or 0.

    The cases that are not yielded fail as an absent call does.
    """
    if limits.lacks("fork"):  # glibc's fork() is a clone that does not share memory
        yield "clone", 0, [(0, _CLONE_VM, _CLONE_VM)]
        yield "clone", errno.ENOSYS, [(0, _CLONE_VM, 0)]
    if limits.lacks("fork-advice"):
        for advice in _ORDINARY_ADVICE:
            yield "madvise", 0, [(2, _INT, advice)]
    if limits.lacks("unusual-sockets"):
        for call, family in product(("socket", "socketpair"), range(_FAMILIES)):
            if family != socket.AF_UNIX:
                is_usual = family in (socket.AF_INET, socket.AF_INET6)
                yield call, 0 if is_usual else errno.EAFNOSUPPORT, [(0, _INT, family)]
                continue
            for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM, socket.SOCK_SEQPACKET):
                failure = 0 if kind == socket.SOCK_STREAM else errno.EPROTONOSUPPORT
                yield call, failure, [(0, _INT, family), (1, _SOCKET_KIND, kind)]


def _syscall_number(seccomp: Any, name: str, profile: Profile) -> int:
    number: int = seccomp.resolve_syscall(seccomp.system_arch(), name)
    if number < 0:
        raise InputError(
            f"Profile '{profile.name}' lists '{name}' under [limits], which is not a system call "
            f"that libseccomp knows on {profile.arch}.",
            suggest(name, _known_names(seccomp)),
        )
    return number


def _known_names(seccomp: Any) -> list[str]:
    names = []
    for number in _NUMBERS:
        with suppress(ValueError):  # the table has gaps
            names.append(seccomp.resolve_syscall(seccomp.system_arch(), number).decode())
    return names


def fetch_libseccomp(context: Context) -> Path:
    return conda.environment(context, "libseccomp", ["libseccomp>=2.5"]) / "lib/libseccomp.so.2"


def _import_seccomp(context: Context) -> Any:
    """Import pyseccomp, with a fetched libseccomp if this machine has none."""
    find_library = ctypes.util.find_library
    if find_library("seccomp"):
        return import_module("pyseccomp")
    from unittest.mock import patch  # slow to import

    fetched = fetch_libseccomp(context)

    def find_fetched(name: str) -> str | None:
        return str(fetched) if name == "seccomp" else find_library(name)

    # pyseccomp looks for the library as it is imported, and cannot be given a path.
    with patch("ctypes.util.find_library", find_fetched):
        return import_module("pyseccomp")


def python_hook(limits: Limits) -> dict[str, str]:
    """Return the files for site-packages that make Python behave as it does on the target."""
    if not (lacking := [each for each in _IMITATED_IN_PYTHON if limits.lacks(each)]):
        return {}
    return {
        f"{PYTHON_HOOK}.py": (Path(__file__).parent / "guest/limits.py").read_text("utf-8"),
        f"{PYTHON_HOOK}.pth": f"import {PYTHON_HOOK}; {PYTHON_HOOK}.imitate({lacking})\n",
    }


def imitate_in_python(limits: Limits, packages: Path) -> None:
    """Write the `python_hook` into these site-packages."""
    for name, text in python_hook(limits).items():
        (packages / name).unlink(missing_ok=True)  # it might be a link to a file of the cache
        (packages / name).write_text(text, "utf-8")


def copy_kernel_files(limits: Limits, folder: Path) -> Path:
    """Copy into `folder` what the target has of /sys and of /proc/self/status, and return it.

    The figures in the copies do not change while a program runs.
    """
    for source in (path for pattern in limits.sys or () for path in Path("/sys").glob(pattern)):
        copy = folder / source.relative_to("/")
        with suppress(OSError):  # a folder, or for root alone
            content = source.read_bytes()
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
    if limits.status is not None:
        lines = text_if_readable(Path("/proc/self/status")).splitlines()
        (copy := folder / "proc/self/status").parent.mkdir(parents=True)
        copy.write_text("".join(f"{it}\n" for it in lines if it.split(":")[0] in limits.status))
    return folder
