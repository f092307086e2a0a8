"""Choose and get a profile's sysroot, through glibc.py or musl.py."""

from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.target.host import host_arch
from buildkit.target.profile import Profile
from buildkit.toolchain import glibc, musl
from buildkit.toolchain.libc import Sysroot, SysrootChoice

__all__ = ["Sysroot", "SysrootChoice", "choose_libc_to_run_on", "choose_sysroot", "get_sysroot"]


def choose_sysroot(profile: Profile) -> SysrootChoice:
    """Choose the libc to compile against, without downloading it."""
    if host_arch() != "x86_64":
        raise InputError(
            f"buildkit builds on x86_64 machines, and this one is {host_arch()}.",
            "Build on an x86_64 machine. 'buildkit audit' works here too.",
        )
    return musl.choose(profile) if profile.libc.kind == "musl" else glibc.choose(profile)


def choose_libc_to_run_on(profile: Profile) -> SysrootChoice:
    """Choose the libc to test on: the nearest to the target's.

    It may be newer than the one that is compiled against.
    """
    newest = profile.libc.build_version and glibc.newest_for_cpu(profile)
    libc = profile.libc.model_copy(update={"build_version": newest})
    return choose_sysroot(profile.model_copy(update={"libc": libc}))


def get_sysroot(context: Context, choice: SysrootChoice) -> Sysroot:
    """Return the chosen sysroot, and fetch or build it on first use."""
    return musl.get(context, choice) if choice.kind == "musl" else glibc.get(context, choice)
