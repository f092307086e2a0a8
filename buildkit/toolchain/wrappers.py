"""Wrap the compilers in scripts that use ccache, drop this machine's flags, and log each call."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from buildkit.core.context import Context, fingerprint
from buildkit.core.files import data_folder, file_digest
from buildkit.core.versions import version_key
from buildkit.toolchain.render import write_template
from buildkit.toolchain.toolchain import Toolchain

CALLS_FILE = "buildkit-calls.txt"
CALLS_VARIABLE = "BUILDKIT_CALLS"
"""Names the file in which each call is noted."""
DROP_VARIABLE = "BUILDKIT_DROP"
"""The -m flags to leave out, beyond those that say `native`."""

_SYSTEM_FOLDERS = ("/usr", "/lib", "/lib64", "/opt/local", "/opt/homebrew")
# CMake looks for these beside the compiler.
_COMPANIONS = (
    *("*gcc-ar*", "*gcc-ranlib*", "llvm-*", "clang-scan-deps*", "ld.lld*", "*-ld", "ld"),
    *("*objdump", "*readelf"),
)


@dataclass(frozen=True)
class CompilerCall:
    """One logged run of a compiler. `source` is None where it only links."""

    source: Path | None
    output: Path | None
    machine_flags: frozenset[str]
    dropped: frozenset[str]
    """What the wrapper left out: flags that say `native`, and folders of the build machine."""
    outside: str
    """One of its files or folders that lies outside the cache, if any does."""
    headers: Path | None
    """Where it has listed the files that it read, in Make's syntax. Ninja removes these."""


def with_wrappers(context: Context, toolchain: Toolchain, named: Iterable[Path] = ()) -> Toolchain:
    """Return the toolchain with wrapper scripts in place of its compilers.

    `named` are folders of the build machine that the user has asked for, and so may be searched.
    """
    real = toolchain.compilers
    allowed = [*named, *_own_folders(toolchain)]
    toolchain = replace(toolchain, real_compilers=real)
    cc = _write_wrapper(context, toolchain, real.cc, toolchain.c_flags, allowed)
    cxx = _write_wrapper(context, toolchain, real.cxx, toolchain.cxx_flags, allowed)
    if fortran := toolchain.fortran:
        script = _write_wrapper(context, toolchain, fortran.compiler, fortran.flags, allowed)
        toolchain = replace(toolchain, fortran=replace(fortran, compiler=script))
    return replace(toolchain, compilers=replace(real, cc=cc, cxx=cxx))


def read_calls(notes: Path) -> list[CompilerCall]:
    """Read the wrappers' log, and return the latest call for each output."""
    calls = {}
    for line in notes.read_text(errors="surrogateescape").split("\n") if notes.exists() else ():
        if len(fields := line.split("\t")) == 7:
            files = (*fields[1:3], fields[6])
            source, output, headers = (Path(fields[0], name) if name else None for name in files)
            machine_flags, dropped = (frozenset(words.split()) for words in fields[3:5])
            calls[output or source] = CompilerCall(
                source, output, machine_flags, dropped, fields[5], headers
            )
    return list(calls.values())


def _write_wrapper(
    context: Context,
    toolchain: Toolchain,
    compiler: Path,
    flags: Sequence[str],
    allowed: Sequence[Path],
) -> Path:
    """Write a compiler's wrapper under the same name, from which projects tell the family."""
    root, real = toolchain.sysroot.root, toolchain.compilers
    spellings = {str(each) for folder in allowed for each in (folder, folder.resolve())}
    values = {
        "compiler": compiler,
        "ccache": toolchain.ccache,
        "ccache_folder": toolchain.ccache_folder,
        # Where the target is this machine, or the compiler finds its own libc, no path is foreign.
        "sysroot": root if toolchain.sysroot_flags and root != Path("/") else "",
        "libraries": toolchain.libraries or "",
        "ours": (context.home, data_folder("recipes")),
        "system_folders": _SYSTEM_FOLDERS,
        "allowed": sorted(spellings | {str(context.home)}),
        # From gcc 15 on, a backslash between quotes in a response file means what it does in sh.
        "posix_backslashes": real.family == "gcc" and version_key(real.version) >= (15,),
        "compile_flags": (*toolchain.sysroot_flags, *flags),
        "link_flags": toolchain.link_flags,
    }
    template = file_digest(data_folder("toolchains") / "guard.sh.jinja")
    folder = context.folder("toolchains", "flags", fingerprint(values, template))
    if not (script := folder / compiler.name).exists():
        for program in (each for name in _COMPANIONS for each in compiler.parent.glob(name)):
            with suppress(FileExistsError):
                (folder / program.name).symlink_to(program)
    write_template(script, values, "guard.sh").chmod(0o755)
    return script


def _own_folders(toolchain: Toolchain) -> list[Path]:
    """Return the folders that belong to the toolchain, wherever it is installed."""
    folders = [toolchain.sysroot.root, data_folder("recipes")]
    folders += [toolchain.cuda.root] if toolchain.cuda else []
    if not toolchain.compilers.prefix:
        system = Path("/usr/lib")
        folders += [system / "gcc", system / "gcc-cross", *system.glob("llvm*")]
        installed = toolchain.compilers.cc.resolve().parents[1]
        folders += [installed] if installed != Path("/usr") else []
    return folders
