"""One sandbox: the target's system, a Python and some packages, ready to run programs."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from packaging.requirements import Requirement

from buildkit.binary.elf import facts_of
from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError, UnavailableError
from buildkit.core.versions import version_key
from buildkit.sandbox import weak
from buildkit.sandbox.bubblewrap import Bubblewrap, Launch, cure_for, find_bubblewrap
from buildkit.sandbox.install import dependencies_to_fetch, install_packages, split_requests
from buildkit.sandbox.limits import (
    copy_kernel_files,
    fetch_libseccomp,
    imitate_in_python,
    write_filter,
)
from buildkit.sandbox.qemu import (
    MODEL_VARIABLE,
    NEWEST_LEVEL,
    Emulator,
    find_x86_qemu,
    foreign_emulator,
    x86_emulator,
)
from buildkit.sandbox.system import (
    PREFIX,
    System,
    get_glibc_system,
    get_musl_system,
    install_python,
    is_library,
    site_packages,
)
from buildkit.sandbox.wheels import Wheel
from buildkit.target.host import TAGGED_LEVEL, host_cpu_level
from buildkit.target.platforms import platform_tags
from buildkit.target.profile import CpuLevel, Limits, Profile
from buildkit.toolchain import musl
from buildkit.toolchain.python import get_python, get_target_python
from buildkit.toolchain.sysroot import choose_libc_to_run_on

Isolation = Literal["sandbox", "simulation", "weak"]


class OldMuslError(CheckFailedError):
    """The target's musl cannot load a package that the test needs."""


class Invocation(NamedTuple):
    argv: list[str]
    env: dict[str, str]
    pass_fds: list[int]


@dataclass(frozen=True)
class Sandbox:
    profile: Profile
    python: str
    system: System
    bubblewrap: Bubblewrap
    weak_loader: Path | None
    """Set where namespaces are forbidden."""
    prefix: Path
    temporary: Path
    filter: Path | None
    wheel_files: list[Path]
    """What the first wheel installed, relative to the prefix."""
    emulator: Emulator | None = None
    kernel_files: Path | None = None

    @property
    def cpu_level(self) -> CpuLevel | None:
        """Of the CPU that programs really run on. Only x86_64 has levels."""
        return self.emulator.level if self.emulator else host_cpu_level()

    @property
    def has_target_cpu(self) -> bool:
        """Whether a pass here also holds for the target's CPU, with no second run under qemu."""
        is_this_machine = self.profile.native and not self.profile.cpu
        return bool(self.emulator) or is_this_machine or self.profile.cpu == NEWEST_LEVEL

    @property
    def isolation(self) -> Isolation:
        if self.weak_loader:
            return "weak"
        limits = self.profile.limits.model_copy(update={"pie_only": False})
        return "sandbox" if limits.model_dump() == Limits().model_dump() else "simulation"

    @property
    def prefix_inside(self) -> Path:
        return self.prefix if self.weak_loader else Path(PREFIX)

    @property
    def python_inside(self) -> str:
        return str(self.prefix_inside / "bin" / f"python{self.python}")

    def describe(self) -> str:
        """What programs really run on: the end of a sentence."""
        wanted = self.profile.libc
        libc = f"{wanted.kind} {self.system.version}"
        if not f"{self.system.version}.".startswith(f"{wanted.version}."):
            libc += f" (the target has {wanted.version})"
        running = f"on {libc} with Python {self.python}"
        if self.emulator:
            running += f" for {self.profile.arch}, under qemu"
        if self.isolation == "sandbox":
            return f"{running}, in a sandbox that holds only the target's libraries"
        if self.isolation == "simulation":
            return f"{running}, in a simulation of the limits of profile '{self.profile.name}'"
        calls = " and the target's system calls" if self.filter else ""
        return (
            f"{running}{calls}, in a weaker check because this machine forbids namespaces: it "
            "does not prove independence of the host's files, network, /proc or /dev, nor that "
            "the target's interpreter path and rpath work"
        )

    @contextmanager
    def invocation(
        self,
        argv: Sequence[str],
        workdir: Path,
        workdir_inside: str,
        variables: Mapping[str, str] | None = None,
        *,
        usual_variables: bool = True,
    ) -> Iterator[Invocation]:
        """How to start `argv` from `workdir`, which is the only folder that it may change.

        Without `usual_variables` it gets only `variables`, as in an enclave, and the PWD that
        bubblewrap always sets.
        """
        temporary = str(self.temporary) if self.weak_loader else "/tmp"
        qemu = self.emulator
        usual = {
            "PATH": str(self.prefix_inside / "bin"),
            "HOME": temporary,
            "TMPDIR": temporary,
            "USER": "user",
            "PYTHONUTF8": "1",
            "PYTHONTZPATH": str(self.prefix_inside / "share/zoneinfo"),
        }
        environment = {
            **(usual if usual_variables else {}),
            **(variables or {}),
            **({MODEL_VARIABLE: qemu.model} if qemu else {}),
        }
        with ExitStack() as stack:
            descriptor = os.open(self.filter, os.O_RDONLY) if self.filter else None
            if descriptor is not None:
                stack.callback(os.close, descriptor)
            launch = Launch(
                argv=list(argv),
                environment=environment,
                system=self.system,
                limits=self.profile.limits,
                prefix=self.prefix,
                temporary=self.temporary,
                workdir=workdir,
                workdir_inside=workdir_inside,
                filter_fd=descriptor,
                emulator=qemu.program if qemu else None,
                cpuinfo=qemu.cpuinfo if qemu else None,
                kernel_files=self.kernel_files,
            )
            kept = [] if descriptor is None else [descriptor]
            if self.weak_loader:
                command = weak.command(launch, self.weak_loader)
                own = process.clean_environment() | process.import_environment()
                yield Invocation(command, own, kept)
            else:
                yield Invocation(self.bubblewrap.command(launch), {}, kept)


@contextmanager
def open_sandbox(
    context: Context,
    profile: Profile,
    python: str,
    wheels: Sequence[Wheel],
    requirements: Sequence[Requirement],
) -> Iterator[Sandbox]:
    """Assemble a sandbox from cached parts. It is gone when the block ends."""
    libc, on_musl = choose_libc_to_run_on(profile), profile.libc.kind == "musl"
    bubblewrap = find_bubblewrap(context)
    if bubblewrap.refusal:
        _accept_weaker_check(context, bubblewrap.refusal)
    system = (get_musl_system if on_musl else get_glibc_system)(context, profile, libc)
    with context.scratch() as scratch:
        syscalls = write_filter(context, profile, scratch / "syscalls.bpf")
        packages, prefix, temporary = scratch / "packages", scratch / "python", scratch / "tmp"
        temporary.mkdir()
        target_python = get_target_python(context, python, profile)
        files = _install(context, profile, system, python, packages, wheels, requirements)
        weak_loader = (
            weak.isolated_loader(context, system, on_musl=on_musl) if bubblewrap.refusal else None
        )
        install_python(context, target_python, str(weak_loader or system.interpreter), prefix)
        _move_into(packages, prefix)
        imitate_in_python(profile.limits, site_packages(prefix, python))
        emulator = None
        if profile.arch != "x86_64":
            emulator = foreign_emulator(context, profile.arch, self_contained=not weak_loader)
        yield Sandbox(
            profile,
            python,
            system,
            bubblewrap,
            weak_loader,
            prefix,
            temporary,
            syscalls,
            files,
            emulator,
            copy_kernel_files(profile.limits, scratch / "kernel"),
        )


def on_emulated_cpu(context: Context, sandbox: Sandbox, scratch: Path) -> Sandbox:
    """Return a sandbox with the same packages, on qemu's CPU of the profile's level.

    It has an empty /tmp, and none of the profile's limits, which would stop qemu itself.
    Raises UnavailableError if there is no qemu to be had.
    """
    level, boxed = sandbox.profile.cpu or TAGGED_LEVEL, not sandbox.weak_loader
    emulator = x86_emulator(context, level, scratch, self_contained=boxed)
    (temporary := scratch / "tmp").mkdir()
    unlimited = sandbox.profile.model_copy(update={"limits": Limits()})
    return replace(sandbox, profile=unlimited, temporary=temporary, filter=None, emulator=emulator)


def _accept_weaker_check(context: Context, refusal: str) -> None:
    cure = cure_for(refusal)
    if context.require_sandbox:
        raise UnavailableError(
            f"--require-sandbox was given, and no sandbox is possible here. {refusal}.", cure
        )
    context.warn(f"No sandbox is possible here, only a weaker check. {refusal}.\n{cure}")


def _install(
    context: Context,
    profile: Profile,
    system: System,
    python: str,
    folder: Path,
    wheels: Sequence[Wheel],
    requirements: Sequence[Requirement],
) -> list[Path]:
    """Install everything for the system's libc, and return the first wheel's files."""
    oldest = min(system.version, profile.libc.version, key=version_key)
    platforms = platform_tags(oldest, profile.arch, profile.libc.kind)
    native = get_python(context, python)
    files = install_packages(context, folder, wheels, requirements, native, platforms)
    if profile.libc.kind == "musl" and not musl.loads_packed_relocations(system.version):
        others = (it for it in sorted(folder.rglob("*.so*")) if it.relative_to(folder) not in files)
        for library in filter(is_library, others):
            if facts_of(library).packed_relocations:  # as NumPy's have; an older musl crashes
                raise OldMuslError(
                    f"Some of the packages need a newer musl than the target's {system.version}, "
                    f"which cannot load {library.parent.name}/{library.name}.",
                    "Name older releases of them with --with, or build them with 'buildkit wheel'.",
                )
    return files


def _move_into(source: Path, destination: Path) -> None:
    for entry in source.glob("*"):
        if (existing := destination / entry.name).is_dir():
            _move_into(entry, existing)
        else:
            entry.replace(existing)


def fetch_sandbox(
    context: Context,
    profile: Profile,
    python: str,
    dependencies: Sequence[str],
    requests: Sequence[str],
    *,
    may_link_cuda: bool = False,
) -> None:
    """Fill the cache for the test of a wheel that is yet to be built and has `dependencies`."""
    wheels, wanted = split_requests(requests)
    for needed in dependencies_to_fetch(context, dependencies, may_link_cuda=may_link_cuda):
        with open_sandbox(context, profile, python, wheels, [*wanted, *needed]) as sandbox:
            if sandbox.filter:  # the machine that uses the lock file may lack its own
                fetch_libseccomp(context)
            if not sandbox.has_target_cpu:
                with suppress(UnavailableError):  # the test's summary will tell of it
                    find_x86_qemu(context)
