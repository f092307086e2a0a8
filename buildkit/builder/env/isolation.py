"""Decide how far a build is kept from the build machine, and what it may still see of it."""

import os
import pwd
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from buildkit.builder.env.python import Venv
from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.runner import Runner
from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import UnavailableError
from buildkit.core.files import data_folder, text_if_readable, write_script
from buildkit.core.ledger import Ledger
from buildkit.network.relay import Address
from buildkit.sandbox import build_view
from buildkit.sandbox.build_view import BuildView
from buildkit.sandbox.isolation import Bubblewrap, find_bubblewrap, namespace_fixes
from buildkit.target.host import host_arch
from buildkit.toolchain.cross import get_program_starter
from buildkit.toolchain.render import Rendered
from buildkit.toolchain.toolchain import Toolchain

BuildIsolation = Literal["sandbox", "partial", "weak"]
"""`partial` leaves the machine's system folders in place, and `weak` is without namespaces."""

_SYSTEM_FOLDERS = ("/usr/bin", "/usr/sbin", "/bin", "/sbin", "/dev", "/etc", "/proc")


@dataclass(frozen=True)
class Isolation:
    """How one build is isolated."""

    bubblewrap: Bubblewrap
    needs_machine: str
    """The setting for whose sake the machine's headers, libraries and compilers stay, if any."""

    @property
    def kind(self) -> BuildIsolation:
        return "weak" if self.bubblewrap.refusal else "partial" if self.needs_machine else "sandbox"


def choose_isolation(context: Context, plan: Plan, named: Iterable[Path]) -> Isolation:
    """Return the most that this machine and the settings allow. `named` are the settings' paths."""
    if context.ledger.is_frozen and context.ledger.omits("conda", "bubblewrap"):
        context = replace(context, ledger=Ledger())  # it has no part in what is built
    try:
        bubblewrap = find_bubblewrap(context)
    except UnavailableError:
        if not context.offline:
            raise
        bubblewrap = Bubblewrap((), "bubblewrap is not in the cache")
    if bubblewrap.refusal and context.require_sandbox:
        raise UnavailableError(
            f"--require-sandbox was given, and no sandbox is possible here. {bubblewrap.refusal}.",
            namespace_fixes(bubblewrap.refusal),
        )
    nvcc = plan.cuda and plan.cuda.nvcc
    paths = [
        *named,
        plan.libc.folder,
        plan.libc.headers,
        nvcc.resolve().parents[1] if nvcc else None,
    ]
    reasons = [
        *filter(None, [plan.compiler.cc]),
        *["--allow-host-compiler"] * plan.settings.allow_host_compiler,
        *(each for each in paths if each and build_view.is_replaced(each)),
    ]
    return Isolation(bubblewrap, str(reasons[0]) if reasons else "")


def isolate(
    runner: Runner,
    isolation: Isolation,
    plan: Plan,
    workspace: Workspace,
    toolchain: Toolchain,
    files: Rendered,
    venv: Venv,
    needed: Iterable[Path],
    proxy: Mapping[str, str],
) -> Runner:
    """Return a runner whose programs see the target, as far as `isolation` allows.

    `needed` are paths that must stay visible, and `proxy` names the proxy of a locked build.
    """
    context, folder = runner.context, workspace.folder / "system"
    runner = _as_on_target(runner, workspace, toolchain, is_moved=isolation.kind == "sandbox")
    if isolation.kind == "weak":
        context.note(
            f"No sandbox is possible here ({isolation.bubblewrap.refusal}), so the build can see "
            "this machine's files and network."
        )
        if isolation.needs_machine:
            return runner
        search = runner.env["PATH"].removesuffix(process.SYSTEM_PATH)
        return runner.with_env({"PATH": f"{search}{build_view.write_machine_programs(folder)}"})
    if isolation.needs_machine:
        context.note(f"For {isolation.needs_machine}, the build sees this machine's /usr as it is.")
    replaced = {} if isolation.needs_machine else _write_system(folder, runner, toolchain, files)
    homes, servers = _home_folders(), _reachable_servers(context, plan, proxy)
    shown = [*needed, *_own_paths(context, workspace, toolchain), *_git_objects(workspace.tree)]
    if servers is None and (certificate := runner.env.get("GIT_SSL_CERT")):
        shown.append(Path(certificate))  # git refuses every server without it
    shown = [each for each in shown if each.resolve() not in homes]  # too wide to be meant
    allowed = [each.resolve() for each in plan.settings.allowed_paths]
    homes = [each for each in homes if not any(map(each.is_relative_to, allowed))]
    view = BuildView(isolation.bubblewrap, venv.base.executable, replaced, homes, shown, servers)
    # Root has no right in there to give files away, and tar would fail in the attempt.
    return replace(runner, view=view, env={"TAR_OPTIONS": "--no-same-owner", **runner.env})


def _as_on_target(
    runner: Runner, workspace: Workspace, toolchain: Toolchain, *, is_moved: bool
) -> Runner:
    """In a cross build, let `uname` name the target's CPU, and let the target's programs run."""
    if not toolchain.cross:
        return runner
    arch = toolchain.profile.arch
    for name in ("uname", "arch") if arch != host_arch() else ():
        if found := shutil.which(name, path=process.SYSTEM_PATH):
            real = shlex.quote(str(build_view.moved(Path(found)) if is_moved else found))
            script = f'#!/bin/sh\n{real} "$@" | sed s/{host_arch()}/{arch}/g\n'
            write_script(workspace.folder / "bin" / name, script)
    library = get_program_starter(runner.context, toolchain.cross.native, arch)

    def with_entry(variable: str, entry: object) -> dict[str, str]:
        return {variable: ":".join(filter(None, (runner.env.get(variable), str(entry))))}

    if " " not in str(library):  # at which the loader would split the path
        return runner.with_env(with_entry("LD_PRELOAD", library))
    by_name = with_entry("LD_PRELOAD", library.name) | with_entry("LD_LIBRARY_PATH", library.parent)
    return runner.with_env(by_name)


def _write_system(
    folder: Path, runner: Runner, toolchain: Toolchain, files: Rendered
) -> dict[Path, Path]:
    """Make the folders that take the place of the machine's /usr/include, /usr/lib and /usr/bin."""
    sysroot, arch = toolchain.sysroot, toolchain.profile.arch
    prefixes = list(filter(None, [toolchain.libraries]))
    names = ["uname", "arch", *(each.name for each in files.cc.parent.iterdir())]
    supplied = (each.name for prefix in prefixes for each in prefix.glob("bin/*"))
    names += filter(build_view.CONFIG_PROGRAM.fullmatch, supplied)
    search = runner.env["PATH"].removesuffix(process.SYSTEM_PATH).split(os.pathsep)
    # Only buildkit's own: a user's PATH may lead back to /usr/bin.
    ours = os.pathsep.join(it for it in search if Path(it).is_relative_to(runner.context.home))
    programs = {name: Path(found) for name in names if (found := shutil.which(name, path=ours))}
    libc = [sysroot.root / "usr" / name for name in ("lib64", "lib", f"lib/{arch}-linux-gnu")]
    return build_view.write_system(
        folder,
        arch,
        headers=[*(each / "include" for each in prefixes), sysroot.root / "usr/include"],
        libc=[sysroot.libdir, *libc],
        libraries=[each / "lib" for each in prefixes],
        programs=programs,
    )


def _home_folders() -> list[Path]:
    """Return the user's home, both by HOME and by account. A service's may be / or /usr/sbin."""
    names = [os.environ.get("HOME", "")]
    with suppress(KeyError):
        names.append(pwd.getpwuid(os.getuid()).pw_dir)
    homes = {Path(name).resolve() for name in names if os.path.isdir(name)}  # noqa: PTH112
    homes = {it for it in homes if not any(Path(own).is_relative_to(it) for own in _SYSTEM_FOLDERS)}
    return sorted(each for each in homes if homes.isdisjoint(each.parents))


def _reachable_servers(
    context: Context, plan: Plan, proxy: Mapping[str, str]
) -> dict[int, Address] | None:
    """Return None if the build may use the network, and else the port of any refusing proxy."""
    if port := urlsplit(proxy.get("http_proxy", "")).port:
        return {port: ("127.0.0.1", port)}
    is_locked = context.ledger.is_frozen and not plan.settings.allow_unpinned_downloads
    return {} if context.offline or is_locked else None


def _own_paths(context: Context, workspace: Workspace, toolchain: Toolchain) -> Iterator[Path]:
    """Yield the cache, and the tools and data that buildkit or the profile has elsewhere."""
    yield from (context.home, *filter(Path.is_symlink, context.home.iterdir()))
    yield from (data_folder("toolchains"), data_folder("recipes"), toolchain.sysroot.root)
    yield Path(str(resources.files("cmake")))
    for folder in filter(
        None, (workspace.folder / "bin", context.job_slot and context.job_slot.parent)
    ):
        yield from (each.readlink() for each in folder.iterdir() if each.is_symlink())
    compilers = toolchain.real_compilers or toolchain.compilers
    programs = (
        *(compilers.cc, compilers.cxx, *compilers.binutils.values()),
        toolchain.cuda.nvcc if toolchain.cuda else None,
    )
    for program in (it for each in programs if each for it in (each, each.resolve())):
        yield from (program, *program.parents[: 2 if program.parent.name == "bin" else 1])


def _git_objects(tree: Path) -> Iterator[Path]:
    """Yield the object stores from which the repositories in a source's copy borrow."""
    stores = [each / "objects" for each in tree.rglob(".git")]
    for store in stores:
        lines = text_if_readable(store / "info/alternates").splitlines()
        stores += {(store / line).resolve() for line in lines} - set(stores)
    yield from stores
