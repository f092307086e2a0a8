"""Assemble a sandbox that has only the target's libc and libraries, and run programs in it."""

import csv
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from packaging.requirements import Requirement

from buildkit.audit.system_libraries import CXX_RUNTIME
from buildkit.binary.elf import read_elf_tables
from buildkit.binary.wheel import Wheel, read_wheel
from buildkit.core import process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import CheckFailedError, UnavailableError
from buildkit.core.versions import version_key
from buildkit.sandbox import installed, limits, qemu, system
from buildkit.sandbox.install import (
    choose_distributions,
    dependencies_to_fetch,
    split_requests,
)
from buildkit.sandbox.isolation import (
    Bubblewrap,
    Contents,
    Launch,
    find_bubblewrap,
    isolated_loader,
    namespace_fixes,
    weak_command,
)
from buildkit.target.host import host_cpu_level
from buildkit.target.platforms import platform_tags
from buildkit.target.policy import DEFAULT_CPU, target_policy
from buildkit.target.profile import CpuLevel, Limits, Profile
from buildkit.toolchain import musl
from buildkit.toolchain.python import get_python, get_target_python
from buildkit.toolchain.sysroot import choose_libc_to_run_on

Isolation = Literal["sandbox", "simulation", "weak"]


class OldMuslError(CheckFailedError):
    """The target's musl cannot load a package that the test needs."""


@dataclass(frozen=True, kw_only=True)
class Sandbox(Contents):
    """The target's libc and limits, with the programs to run on them. `run` starts one."""

    bubblewrap: Bubblewrap
    weak_loader: Path | None
    """The loader for the weaker check. Set only where namespaces are forbidden."""
    seccomp_filter: Path | None
    python: str = ""
    """The version of the Python in `prefix`, if it has one."""
    runtime: str = ""
    """What runs the tests, for their summary: "Python 3.12" or "Java 21"."""
    wheels: Sequence[Wheel] = ()
    """Those that were given as files."""

    @cached_property
    def wheel_files(self) -> list[Path]:
        """What the first wheel installed, relative to the prefix."""
        return self.files_of(self.wheels[0].dist_info) if self.wheels else []

    def files_of(self, dist_info: str) -> list[Path]:
        """Return what the wheel with that .dist-info folder installed, relative to the prefix."""
        site = system.site_packages(Path(), self.python)
        with (self.prefix / site / dist_info / "RECORD").open(newline="", encoding="utf-8") as rows:
            names = [os.path.normpath(f"{site}/{row[0]}") for row in csv.reader(rows)]
        return [Path(each) for each in sorted(names)]

    def run(
        self,
        argv: Sequence[str],
        workdir: Path,
        workdir_inside: str = "/test",
        *,
        variables: Mapping[str, str] | None = None,
        secrets: Mapping[str, str] | None = None,
        timeout: float | None = None,
        attached: bool = False,
        parent: Callable[[list[str]], list[str]] | None = None,
        on_line: Callable[[str], None] | None = None,
        on_start: Callable[[int], None] | None = None,
    ) -> process.Completed:
        """Run a program in the sandbox, where it can change only `workdir` and /tmp.

        `secrets` are variables that are kept off bubblewrap's command line. An `attached` program
        uses the caller's terminal, and its output is not captured. `parent` wraps the sandbox's
        command line in that of a program which runs outside, in the caller's environment.
        """
        secrets = dict(secrets or {})
        environment = {
            "PATH": str(self.prefix_inside / "bin"),
            "HOME": str(self.temporary_inside),
            "TMPDIR": str(self.temporary_inside),
            "USER": "user",
            "PYTHONUTF8": "1",
            "PYTHONTZPATH": str(self.prefix_inside / "share/zoneinfo"),
            **(variables or {}),
            **(secrets if self.weak_loader else {}),  # there, no variable is inherited
            **({qemu.MODEL_VARIABLE: self.emulator.model} if self.emulator else {}),
        }
        with ExitStack() as stack:
            files = [self.seccomp_filter] if self.seccomp_filter else []
            descriptors = [stack.enter_context(each.open("rb")).fileno() for each in files]
            filter_fd = descriptors[0] if descriptors else None
            launch = Launch(list(argv), environment, workdir, workdir_inside, filter_fd)
            if self.weak_loader:
                command = weak_command(self, launch, self.weak_loader)
                env = process.clean_environment() | process.import_environment()
            else:
                command, env = self.bubblewrap.command(self, launch), {}
            if parent:
                command = parent(["env", *(f"{name}={it}" for name, it in env.items()), *command])
                env = dict(os.environ)
            env = secrets | env
            if attached:
                return process.run_attached(
                    command, env=env, cwd=workdir, pass_fds=descriptors, timeout=timeout
                )
            return process.run(
                command,
                env=env,
                cwd=workdir,
                pass_fds=descriptors,
                timeout=timeout,
                on_line=on_line,
                on_start=on_start,
            )

    def with_mount(self, source: Path | str, place: str) -> "Sandbox":
        """Return a sandbox that also shows `source`, read-only, at `place`."""
        bubblewrap = self.bubblewrap.with_options("--ro-bind", str(source), place)
        return replace(self, bubblewrap=bubblewrap)

    def without_limits(self) -> "Sandbox":
        """Return a sandbox with the same files, and none of the profile's [limits]."""
        unlimited = self.profile.model_copy(update={"limits": Limits()})
        return replace(self, profile=unlimited, seccomp_filter=None)

    @property
    def cpu_level(self) -> CpuLevel | None:
        """The level of the CPU that programs really run on. Only x86_64 has levels."""
        return self.emulator.level if self.emulator else host_cpu_level()

    @property
    def has_target_cpu(self) -> bool:
        """Whether a pass here also holds for the target's CPU, with no second run under qemu."""
        is_this_machine = self.profile.native and not self.profile.cpu
        return bool(self.emulator) or is_this_machine or self.profile.cpu == qemu.NEWEST_LEVEL

    @property
    def isolation(self) -> Isolation:
        """`simulation` if the profile limits system calls or files, `weak` without namespaces."""
        if self.weak_loader:
            return "weak"
        stated = self.profile.limits.model_copy(update={"pie_only": False})
        return "sandbox" if stated.model_dump() == Limits().model_dump() else "simulation"

    @property
    def prefix_inside(self) -> Path:
        return self.prefix if self.weak_loader else Path(system.PREFIX)

    @property
    def temporary_inside(self) -> Path:
        return self.temporary if self.weak_loader else Path("/tmp")

    @property
    def loader(self) -> str:
        """The dynamic loader that programs in `prefix` must name."""
        return str(self.weak_loader or self.system.interpreter)

    @property
    def python_inside(self) -> str:
        return str(self.prefix_inside / "bin" / f"python{self.python}")

    def describe(self) -> str:
        """Say what programs really run on, as the end of a sentence: "on glibc 2.17 with ..."."""
        wanted = self.profile.libc
        libc = f"{wanted.kind} {self.system.version}"
        if not f"{self.system.version}.".startswith(f"{wanted.version}."):
            libc += f" (the target has {wanted.version})"
        running = f"on {libc} with {self.runtime}"
        if self.emulator:
            running += f" for {self.profile.arch}, under qemu"
        if self.isolation == "sandbox":
            return f"{running}, in a sandbox that holds only the target's libraries"
        if self.isolation == "simulation":
            return f"{running}, in a simulation of the limits of profile '{self.profile.name}'"
        calls = " and the target's system calls" if self.seccomp_filter else ""
        return (
            f"{running}{calls}, in a weaker check because this machine forbids namespaces: it "
            "does not prove independence of the host's files, network, /proc or /dev, nor that "
            "the target's interpreter path and rpath work"
        )


@contextmanager
def open_sandbox(
    context: Context,
    profile: Profile,
    python: str,
    wheels: Sequence[Wheel] = (),
    requirements: Sequence[Requirement] = (),
    *,
    own_prefix: bool = False,
) -> Iterator[Sandbox]:
    """Assemble a sandbox with a Python and some packages, for use within the block.

    Its prefix is shared through the cache. A caller that adds files to it asks for an `own_prefix`.
    """
    with open_empty_sandbox(context, profile) as sandbox, ExitStack() as stack:
        target, native = get_target_python(context, python, profile), get_python(context, python)
        chosen = (_with_cxx_runtime(context, profile, wheels), requirements, native)
        distributions = choose_distributions(context, *chosen, _platforms(sandbox), target.release)

        def assemble(prefix: Path) -> None:
            system.install_python(context, target, sandbox.loader, prefix)
            installed.add_library_bytecode(context, native, target.prefix.name, prefix)
            installed.install_into(context, prefix, distributions, native)
            system.add_libpython(target, prefix)
            limits.imitate_in_python(profile.limits, system.site_packages(prefix, python))

        if own_prefix or sandbox.weak_loader or not all(each.is_kept for each in distributions):
            assemble(prefix := sandbox.prefix)
        else:
            base = (target.prefix.name, sandbox.loader, limits.python_hook(profile.limits))
            kind = f"set-{fingerprint(base, [each.project for each in distributions])}"
            digests = [each.sha256 for each in distributions]
            prefix = stack.enter_context(installed.cached_tree(context, kind, digests, assemble))
        if sandbox.weak_loader:  # where nothing is read-only
            installed.unshare_files(prefix)
        sandbox = replace(
            sandbox, prefix=prefix, python=python, runtime=f"Python {python}", wheels=wheels
        )
        _check_musl_loads_dependencies(sandbox)
        whole = system.with_needed_libraries(context, profile, sandbox.system, prefix)
        yield replace(sandbox, system=whole)


@contextmanager
def open_empty_sandbox(context: Context, profile: Profile) -> Iterator[Sandbox]:
    """Assemble a sandbox that has only the target's system, from cached parts."""
    libc, on_musl = choose_libc_to_run_on(profile), profile.libc.kind == "musl"
    bubblewrap = find_bubblewrap(context)
    if refusal := bubblewrap.refusal:
        fix = namespace_fixes(refusal)
        if context.require_sandbox:
            cause = f"--require-sandbox was given, and no sandbox is possible here. {refusal}."
            raise UnavailableError(cause, fix)
        context.warn(f"No sandbox is possible here, only a weaker check. {refusal}.\n{fix}")
    root = (system.get_musl_system if on_musl else system.get_glibc_system)(context, profile, libc)
    weak_loader = isolated_loader(context, root, on_musl=on_musl) if refusal else None
    with context.scratch() as scratch:
        seccomp_filter = limits.write_filter(context, profile, scratch / "syscalls.bpf")
        emulator = None
        if profile.arch != "x86_64":
            emulator = qemu.foreign_emulator(context, profile.arch, self_contained=not weak_loader)
        (prefix := scratch / "python").mkdir()
        (temporary := scratch / "tmp").mkdir()
        yield Sandbox(
            profile=profile,
            system=root,
            bubblewrap=bubblewrap,
            weak_loader=weak_loader,
            prefix=prefix,
            temporary=temporary,
            seccomp_filter=seccomp_filter,
            kernel_files=limits.copy_kernel_files(profile.limits, scratch / "kernel"),
            emulator=emulator,
        )


def add_packages(
    context: Context,
    sandbox: Sandbox,
    python: str,
    wheels: Sequence[Wheel],
    requirements: Sequence[Requirement],
) -> None:
    """Install packages that suit its libc in a sandbox from `open_empty_sandbox`."""
    chosen = _with_cxx_runtime(context, sandbox.profile, wheels), requirements
    native = get_python(context, python)
    distributions = choose_distributions(context, *chosen, native, _platforms(sandbox))
    installed.install_into(context, sandbox.prefix, distributions, native)
    if sandbox.weak_loader:
        installed.unshare_files(sandbox.prefix)
    _check_musl_loads_dependencies(replace(sandbox, python=python, wheels=wheels))


def _platforms(sandbox: Sandbox) -> list[str]:
    """Return the tags of the wheels that suit both the target and the libc that really runs."""
    profile = sandbox.profile
    oldest = min(sandbox.system.version, profile.libc.version, key=version_key)
    return list(platform_tags(oldest, profile.arch, profile.libc.kind))


def _with_cxx_runtime(context: Context, profile: Profile, wheels: Sequence[Wheel]) -> list[Wheel]:
    """Return the wheels, and the C++ runtime if a backported one needs it. No index has that."""
    required = {name for each in wheels for name in each.requires}
    if CXX_RUNTIME in required - {each.project for each in wheels}:
        from buildkit.backport.cxx_runtime import get_cxx_runtime

        return [*wheels, read_wheel(get_cxx_runtime(context, profile.arch).wheel)]
    return list(wheels)


def _check_musl_loads_dependencies(sandbox: Sandbox) -> None:
    """Fail if an old musl would crash on a dependency with packed relocations, as NumPy has."""
    libc = sandbox.system.version
    if sandbox.profile.libc.kind != "musl" or musl.loads_packed_relocations(libc):
        return
    for library in filter(system.is_library, sorted(sandbox.prefix.rglob("*.so*"))):
        is_dependency = library.relative_to(sandbox.prefix) not in sandbox.wheel_files
        if is_dependency and read_elf_tables(library).packed_relocations:
            raise OldMuslError(
                f"Some of the packages need a newer musl than the target's {libc}, "
                f"which cannot load {library.parent.name}/{library.name}.",
                "Name older releases of them with --with, or build them with 'buildkit wheel'.",
            )


def on_emulated_cpu(context: Context, sandbox: Sandbox, scratch: Path) -> Sandbox:
    """Return a sandbox with the same packages, on qemu's CPU of the profile's level.

    It has an empty /tmp, and none of the profile's limits, which would stop qemu itself.
    Raises UnavailableError if there is no qemu to be had.
    """
    level = target_policy(sandbox.profile).cpu or DEFAULT_CPU
    emulator = qemu.x86_emulator(context, level, scratch, self_contained=not sandbox.weak_loader)
    (temporary := scratch / "tmp").mkdir()
    return replace(sandbox.without_limits(), temporary=temporary, emulator=emulator)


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
            if sandbox.seccomp_filter:  # the machine that uses the lock file may lack its own
                limits.fetch_libseccomp(context)
            if not sandbox.has_target_cpu:
                with suppress(UnavailableError):  # the test's summary will tell of it
                    qemu.find_x86_qemu(context)
