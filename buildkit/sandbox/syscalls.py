"""A seccomp filter that leaves a program only the target's system calls."""

import ctypes.util
import errno
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

from buildkit.core import conda
from buildkit.core.context import Context
from buildkit.core.errors import InputError, suggest
from buildkit.targets.profile import Profile

_CLONE_VM = 0x100
_CLONE3 = 435
_RESTART_SYSCALL = 219
_NUMBERS = range(512)  # x86_64's own; x32's begin here


def check_limits(profile: Profile) -> None:
    limited = profile.limits.syscalls is not None or profile.limits.last_syscall is not None
    if limited and profile.arch != "x86_64":
        raise InputError(
            f"Limits on system calls cannot be simulated for {profile.arch}.",
            "Remove them from [limits] for the test, or pass --no-test.",
        )


def write_filter(context: Context, profile: Profile, destination: Path) -> Path | None:
    """Compile the filter into `destination`, unless the profile has every system call."""
    limits = profile.limits
    if limits.syscalls is None and limits.last_syscall is None:
        return None
    check_limits(profile)
    seccomp = _import_seccomp(context)
    absent, invalid = seccomp.ERRNO(errno.ENOSYS), seccomp.ERRNO(errno.EINVAL)
    default = absent if limits.last_syscall is None else invalid
    table = _NUMBERS if limits.last_syscall is None else _NUMBERS[: limits.last_syscall + 1]
    present = set(table)
    if limits.syscalls is not None:
        present &= {_number(seccomp, name, profile) for name in limits.syscalls}
    actions = {number: seccomp.ALLOW if number in present else absent for number in table}
    # Linux itself issues this one, to resume a sleep after Ctrl-Z.
    actions[_RESTART_SYSCALL] = seccomp.ALLOW
    # A stock glibc from 2.34 on starts threads with clone3, and tries clone only after ENOSYS.
    # The libc of a target without clone3 has to do without it, and ours stands in for that libc.
    if _CLONE3 not in present or limits.lacks("fork"):
        actions[_CLONE3] = absent

    rules = seccomp.SyscallFilter(default)
    clone = _number(seccomp, "clone", profile)
    if clone in present and limits.lacks("fork"):
        # glibc's fork() is a clone that does not share memory.
        del actions[clone]
        rules.add_rule(
            seccomp.ALLOW, clone, seccomp.Arg(0, seccomp.MASKED_EQ, _CLONE_VM, _CLONE_VM)
        )
        if default != absent:
            rules.add_rule(absent, clone, seccomp.Arg(0, seccomp.MASKED_EQ, _CLONE_VM, 0))
    for number, action in actions.items():
        if action != default:  # libseccomp refuses a rule that changes nothing
            rules.add_rule(action, number)
    with destination.open("wb") as program:
        rules.export_bpf(program)
    return destination


def _number(seccomp: Any, name: str, profile: Profile) -> int:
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
    find_library = ctypes.util.find_library
    if find_library("seccomp"):
        return import_module("pyseccomp")
    fetched = fetch_libseccomp(context)

    def find_fetched(name: str) -> str | None:
        return str(fetched) if name == "seccomp" else find_library(name)

    # pyseccomp looks for the library as it is imported, and cannot be given a path.
    with patch("ctypes.util.find_library", find_fetched):
        return import_module("pyseccomp")
