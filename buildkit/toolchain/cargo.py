"""Cargo's settings for one toolchain, and the scripts that they name."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import tomli_w

from buildkit.core.data import data_folder
from buildkit.core.files import read_text, write_if_changed, write_script
from buildkit.targets.profile import Profile
from buildkit.toolchain.toolchain import Toolchain

HOST_TRIPLE = "x86_64-unknown-linux-gnu"
LEFT_OUT = "^buildkit: leaving out -C "
"""What rustc's script prints for a flag that asks more of the CPU than the profile does."""


@dataclass(frozen=True)
class Rustc:
    """How the script calls the compiler."""

    program: Path | str = "rustc"
    sysroot: Path | None = None
    """Has the target's standard library, where the compiler's own does not."""
    names: Mapping[Path, str] = field(default_factory=dict)
    """What to call the build machine's folders in the code, the widest first."""


def rust_triple(profile: Profile) -> str:
    return f"{profile.arch}-unknown-linux-{'musl' if profile.libc.kind == 'musl' else 'gnu'}"


def write_cargo_config(
    path: Path,
    toolchain: Toolchain,
    cc: Path,
    cxx: Path,
    rustc: Rustc,
    sources: Mapping[str, object] | None = None,
) -> Path:
    """Returns rustc's script, which is beside `path`. `cc` and `cxx` hold the target's flags."""
    triple, folder = rust_triple(toolchain.profile), path.with_name("rust")
    script = write_rustc(folder, toolchain, cc, rustc)
    # For the crates that compile C: the cc crate prefers a variable with the triple's name.
    tools = {"CC": cc, "CXX": cxx, "AR": toolchain.compilers.binutils.get("ar", "ar")}
    variables = {f"{name}_{triple}": str(tool) for name, tool in tools.items()}
    if toolchain.own_runtimes:
        variables[f"CXXSTDLIB_{triple}"] = "c++"
    if toolchain.cross:
        variables[f"CC_{HOST_TRIPLE}"] = str(folder / "host-cc")
        variables[f"CXX_{HOST_TRIPLE}"] = str(folder / "host-c++")
        variables["PKG_CONFIG_ALLOW_CROSS"] = "1"
    settings: dict[str, object] = {
        "build": {"target": triple, "rustc": str(script)},
        "env": variables,
    }
    settings |= {"source": sources} if sources else {}
    libc = toolchain.profile.libc
    heading = (
        f"# Written by buildkit for {libc.kind} {libc.version} on {toolchain.profile.arch}. "
        f"Use: cargo --config {path.name} build --release\n"
    )
    write_if_changed(path, heading + tomli_w.dumps(settings))
    return script


def write_rustc(folder: Path, toolchain: Toolchain, cc: Path, rustc: Rustc) -> Path:
    """A script that stands for rustc, and compiles for the target if it is given --target."""
    folder.mkdir(exist_ok=True)
    _write_host_compilers(folder, toolchain)
    target = [f"-Clinker={cc}", *([f"--sysroot={rustc.sysroot}"] if rustc.sysroot else [])]
    if toolchain.profile.libc.kind == "musl":
        # Rust's default there is a static program with a libc of its own, and no shared library.
        target += ["-Ctarget-feature=-crt-static", "-Clink-self-contained=no"]
    if toolchain.own_runtimes:  # Rust asks for GCC's unwinder, and LLVM's has the same interface
        write_if_changed(folder / "libgcc_s.a", "INPUT(-lunwind)\n")
        target.append(f"-Clink-arg=-L{folder}")
    remaps = [f"--remap-path-prefix={each}={name}" for each, name in rustc.names.items()]
    program = _quoted([rustc.program])
    cases = "".join(
        f'    {_quoted([each])}*) echo {_quoted([name])}"${{1#{_quoted([each])}}}" ;;\n'
        for each, name in reversed(list(rustc.names.items()))
    )
    write_script(
        script := folder / "rustc.sh",
        "#!/bin/sh\n# Written by buildkit.\n"
        f"cpu={toolchain.profile.cpu or ''}\n"
        f'for_host() {{ exec {program} {_quoted(remaps)} "$@" '
        f"{_quoted([f'-Clinker={folder}/host-cc'])}; }}\n"
        f'for_target() {{ exec {program} {_quoted(remaps)} "$@" '
        f'${{cpu:+"-Ctarget-cpu=$cpu"}} {_quoted(target)}; }}\n'
        f'stable_name() {{\n    case $1 in\n{cases}    *) echo "$1" ;;\n    esac\n}}\n\n'
        + read_text(data_folder("toolchains") / "rustc.sh"),
    )
    return script


def _write_host_compilers(folder: Path, toolchain: Toolchain) -> None:
    """Build scripts and macros run on this machine, whatever the target is."""
    host = toolchain.cross.native if toolchain.cross else toolchain.unguarded or toolchain.compilers
    flags = [*host.flags, *([f"--sysroot={host.own_sysroot}"] if host.own_sysroot else [])]
    flags += [*toolchain.tool_link_flags, *(["-Qunused-arguments"] * (host.family == "clang"))]
    for name, compiler in (("host-cc", host.cc), ("host-c++", host.cxx)):
        write_script(folder / name, f'#!/bin/sh\nexec {_quoted([compiler, *flags])} "$@"\n')


def _quoted(words: Iterable[object]) -> str:
    return shlex.join(map(str, words))
