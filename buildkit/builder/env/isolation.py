"""Decide how far a build is kept from the build machine, and what it may still see of it."""

import os
import pwd
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from buildkit.builder.env.python import Run
from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.runner import Runner
from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import UnavailableError
from buildkit.core.files import data_folder, text_if_readable, write_script
from buildkit.core.ledger import Ledger
from buildkit.network import conda, settings
from buildkit.sandbox import build_view
from buildkit.sandbox.build_view import BuildView
from buildkit.sandbox.isolation import Bubblewrap, find_bubblewrap, namespace_fixes
from buildkit.target.host import host_arch
from buildkit.target.profile import Arch
from buildkit.toolchain.cross import get_program_starter
from buildkit.toolchain.libc import library_folders
from buildkit.toolchain.python import get_python
from buildkit.toolchain.render import Rendered
from buildkit.toolchain.toolchain import Toolchain

BuildIsolation = Literal["sandbox", "partial", "weak"]
"""`partial` leaves the machine's system folders in place, and `weak` is without namespaces."""

_SYSTEM_FOLDERS = ("/usr/bin", "/usr/sbin", "/bin", "/sbin", "/dev", "/etc", "/proc")
_BINUTILS = ("as", "ld", "objdump", "readelf")  # those that are not on PATH beside the compilers
_INSTALLED = ("bin", "include", "lib", "lib64", "libexec", "share", "pyvenv.cfg")
_STARTER = Path("/.run-target-programs.so")  # the cache's path may have a space
# In a user namespace root cannot give files away, and tar would fail in the attempt.
_FOR_ROOT = {"TAR_OPTIONS": "--no-same-owner"}


@dataclass(frozen=True)
class Isolation:
    """How one build is isolated."""

    bubblewrap: Bubblewrap
    needs_machine: str
    """The setting that needs the machine's headers, libraries and compilers, if any does."""

    @property
    def kind(self) -> BuildIsolation:
        return "weak" if self.bubblewrap.refusal else "partial" if self.needs_machine else "sandbox"


def choose_isolation(context: Context, plan: Plan, named: Iterable[Path]) -> Isolation:
    """Return the strongest isolation that this machine and the settings allow.

    `named` are the paths in the settings. One in a system folder needs that to be the machine's.
    """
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
    return Isolation(bubblewrap, _setting_that_needs_machine(plan, named))


def _setting_that_needs_machine(plan: Plan, named: Iterable[Path]) -> str:
    """Return the first setting that could not work without the machine's /usr, or ""."""
    if plan.compiler.cc:
        return str(plan.compiler.cc)
    if plan.settings.allow_host_compiler:
        return "--allow-host-compiler"
    paths = [*named, plan.libc.folder, plan.libc.headers]
    if plan.cuda and plan.cuda.nvcc:
        paths.append(plan.cuda.nvcc.resolve().parents[1])
    return next((str(each) for each in paths if each and build_view.is_replaced(each)), "")


def isolate(
    runner: Runner,
    isolation: Isolation,
    plan: Plan,
    workspace: Workspace,
    toolchain: Toolchain,
    files: Rendered,
    needed: Iterable[Path],
    proxy: Mapping[str, str],
) -> Runner:
    """Return a runner whose programs see the target, as far as `isolation` allows.

    `needed` are paths that must stay visible, and `proxy` names the proxy of a locked build.
    """
    context, folder = runner.context, workspace.folder / "system"
    cross, arch = toolchain.cross, toolchain.profile.arch
    starter = get_program_starter(context, cross.native, arch) if cross else None
    if arch != host_arch():
        _write_uname(workspace.folder / "bin", arch, in_view=isolation.kind != "weak")
    if isolation.kind == "weak":
        context.note(
            f"No sandbox is possible here ({isolation.bubblewrap.refusal}), so the build can see "
            "this machine's files and network."
        )
        runner = _preloading(runner, starter) if starter else runner
        if isolation.needs_machine:
            return runner
        search = runner.env["PATH"].removesuffix(process.SYSTEM_PATH)
        return runner.with_env({"PATH": f"{search}{build_view.write_machine_programs(folder)}"})

    if isolation.needs_machine:
        context.note(f"For {isolation.needs_machine}, the build sees this machine's /usr as it is.")
    replaced = {} if isolation.needs_machine else _write_system(folder, runner, toolchain, files)
    if starter:
        replaced[_STARTER] = starter
        runner = _preloading(runner, _STARTER)
    view = replace(_machine_view(context, isolation, plan), replaced=replaced)
    if port := urlsplit(proxy.get("http_proxy", "")).port:
        view = replace(view, servers={port: ("127.0.0.1", port)})
    view = view.showing(
        *(part for path in needed for part in _with_installation(path, view.homes)),
        *_tool_paths(context, workspace, toolchain, view.homes),
        *_git_objects(workspace.tree),
    )
    return replace(runner, view=view, env={**_FOR_ROOT, **runner.env})


def tool_runner(context: Context, isolation: Isolation, plan: Plan, workspace: Workspace) -> Run:
    """Return a function that runs the backend of a build requirement that has no wheel.

    That is built for this machine and so sees its /usr, but no more of the home or the network.
    """

    def run(argv: process.Argv, *, env: Mapping[str, str], cwd: Path) -> process.Completed:
        if isolation.kind == "weak":
            return process.run(argv, env=env, cwd=cwd)
        # A folder of the user's is built in place, and may use the rest of its repository.
        repositories = (each for each in cwd.parents if (each / ".git").exists())
        view = _machine_view(context, isolation, plan).showing(cwd, next(repositories, cwd))
        own = {"HOME": str(workspace.folder / "home"), **_FOR_ROOT}
        return view.run(argv, env={**env, **own}, cwd=cwd)

    return run


def _machine_view(context: Context, isolation: Isolation, plan: Plan) -> BuildView:
    """Return a view with the machine's system folders, and only the cache in the home folder."""
    allowed = [each.resolve() for each in plan.settings.allowed_paths]
    homes = [each for each in _home_folders() if not any(map(each.is_relative_to, allowed))]
    shown = [*allowed, context.home, *filter(Path.is_symlink, context.home.iterdir())]
    is_locked = context.ledger.is_frozen and not plan.settings.allow_unpinned_downloads
    has_network = not (context.offline or is_locked)
    if has_network and (certificate := settings.environment(context).get("GIT_SSL_CERT")):
        shown.append(Path(certificate))  # git refuses every server without it
    python = get_python(context, plan.python).executable
    return BuildView(isolation.bubblewrap, python, homes, shown, None if has_network else {})


def _write_uname(folder: Path, arch: Arch, *, in_view: bool) -> None:
    """Write `uname` and `arch` scripts that name the target's CPU in place of this machine's."""
    for name in ("uname", "arch"):
        if found := shutil.which(name, path=process.SYSTEM_PATH):
            real = shlex.quote(str(build_view.moved(Path(found)) if in_view else found))
            write_script(folder / name, f'#!/bin/sh\n{real} "$@" | sed s/{host_arch()}/{arch}/g\n')


def _preloading(runner: Runner, library: Path) -> Runner:
    """Return a runner whose programs all load this library."""
    entries = {"LD_PRELOAD": str(library)}
    if " " in str(library):  # the loader would split the path there
        entries = {"LD_PRELOAD": library.name, "LD_LIBRARY_PATH": str(library.parent)}
    for name, entry in entries.items():
        runner = runner.with_env({name: ":".join(filter(None, (runner.env.get(name), entry)))})
    return runner


def _write_system(
    folder: Path, runner: Runner, toolchain: Toolchain, files: Rendered
) -> dict[Path, Path]:
    """Make the folders that take the place of the machine's /usr/include, /usr/lib and /usr/bin."""
    sysroot, arch = toolchain.sysroot, toolchain.profile.arch
    prefixes = [toolchain.libraries] if toolchain.libraries else []
    return build_view.write_system(
        folder,
        arch,
        headers=[*(each / "include" for each in prefixes), sysroot.root / "usr/include"],
        libc=[sysroot.libdir, *(sysroot.root / each for each in library_folders(arch))],
        libraries=[each / "lib" for each in prefixes],
        programs=_target_programs(runner, toolchain, files),
    )


def _target_programs(runner: Runner, toolchain: Toolchain, files: Rendered) -> dict[str, Path]:
    """Return by name the programs for /usr/bin that stand for the target's."""
    names = ["uname", "arch", *(each.name for each in files.cc.parent.iterdir())]
    if toolchain.libraries:
        supplied = (each.name for each in toolchain.libraries.glob("bin/*"))
        names += filter(build_view.CONFIG_PROGRAM.fullmatch, supplied)
    # Only buildkit's own folders: a user's PATH may lead back to /usr/bin.
    search = runner.env["PATH"].split(os.pathsep)
    ours = os.pathsep.join(it for it in search if Path(it).is_relative_to(runner.context.home))
    programs = {name: Path(found) for name in names if (found := shutil.which(name, path=ours))}
    if prefix := toolchain.compilers.prefix:
        triple = conda.triple(toolchain.profile.arch)
        programs |= {name: prefix / f"bin/{triple}-{name}" for name in _BINUTILS}
    return programs


def _home_folders() -> list[Path]:
    """Return the folders to hide: the user's home, both by HOME and by the account.

    A service's account may have / or /usr/sbin as its home, which must stay.
    """
    names = [os.environ.get("HOME", "")]
    with suppress(KeyError):
        names.append(pwd.getpwuid(os.getuid()).pw_dir)
    homes = {Path(name).resolve() for name in names if os.path.isdir(name)}  # noqa: PTH112
    homes = {it for it in homes if not any(Path(own).is_relative_to(it) for own in _SYSTEM_FOLDERS)}
    return sorted(each for each in homes if homes.isdisjoint(each.parents))


def _with_installation(path: Path, homes: Sequence[Path]) -> Iterator[Path]:
    """Yield a path, and the other parts of the installation to which it belongs, if any.

    PREFIX/bin/protoc and PREFIX/lib/cmake/Foo are of no use without PREFIX/lib and PREFIX/include.
    A home may itself be a prefix. Its share folder and that of ~/.local are the user's own data.
    """
    for spelling in (path, path.resolve()):
        yield spelling
        near = (spelling, *spelling.parents[:3])
        prefix = next((each.parent for each in near if each.name in _INSTALLED), None)
        if prefix := spelling if spelling.resolve() in homes else prefix:
            is_private = prefix.resolve() in homes or prefix.name == ".local"
            yield from (prefix / it for it in _INSTALLED if not (is_private and it == "share"))


def _tool_paths(
    context: Context, workspace: Workspace, toolchain: Toolchain, homes: Sequence[Path]
) -> Iterator[Path]:
    """Yield the tools and data that buildkit or the profile has outside the cache."""
    yield from (data_folder("toolchains"), data_folder("recipes"), toolchain.sysroot.root)
    yield from _with_installation((workspace.folder / "bin/cmake").readlink(), homes)
    links = [*(workspace.folder / "bin").iterdir()]
    links += context.job_slot.parent.iterdir() if context.job_slot else ()
    yield from (each.readlink() for each in links if each.is_symlink())
    compilers = toolchain.real_compilers or toolchain.compilers
    programs = [compilers.cc, compilers.cxx, *compilers.binutils.values()]
    programs += [toolchain.cuda.nvcc] if toolchain.cuda else []
    for program in (it for each in programs if each for it in (each, each.resolve())):
        # A compiler has parts under other names too, such as x86_64-linux-gnu and nvvm.
        prefix = program.parents[1] if program.parent.name == "bin" else program.parent
        yield from (program, *_with_installation(prefix, homes))


def _git_objects(tree: Path) -> Iterator[Path]:
    """Yield the object stores from which the repositories in a source's copy borrow."""
    stores = [each / "objects" for each in tree.rglob(".git")]
    for store in stores:
        lines = text_if_readable(store / "info/alternates").splitlines()
        stores += {Path(os.path.normpath(store.resolve() / line)) for line in lines} - set(stores)
    yield from stores
