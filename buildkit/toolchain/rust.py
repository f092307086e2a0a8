"""Get Rust and its standard library for the target, and write Cargo's settings for a toolchain.

crates.py fetches a project's crates, and cargo.py sets up its build.
"""

import json
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import tomli_w

from buildkit.core import cache, process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import BuildFailedError, InputError, UnavailableError
from buildkit.core.files import data_folder, link_file, read_text, write_if_changed, write_script
from buildkit.core.ledger import Input
from buildkit.network import conda
from buildkit.target.host import default_jobs
from buildkit.target.profile import Profile
from buildkit.toolchain.compilers import DEFAULT_VERSIONS, suggest_clang
from buildkit.toolchain.crates import Cargo, Crates, get_crates
from buildkit.toolchain.toolchain import Toolchain

HOST_TRIPLE = "x86_64-unknown-linux-gnu"

_SOURCE = "lib/rustlib/src/rust/library"
_MEMORY_MB = 1024
# The standard library is written in unstable Rust, and this is how a release compiles its own.
_UNSTABLE = {"RUSTC_BOOTSTRAP": "1"}
_EMPTY_CRATE = '[package]\nname = "empty"\nedition = "2021"\n[lib]\npath = "lib.rs"\n[workspace]\n'


@dataclass(frozen=True)
class Rust:
    """An installed Rust compiler, with Cargo beside it."""

    root: Path
    """What Rust calls its sysroot: the folder with bin/rustc."""
    version: str
    identity: str
    library: Path | None = None
    """A sysroot with the target's standard library, where `root` has none."""

    @property
    def programs(self) -> Path:
        return self.root / "bin"


def rust_triple(profile: Profile) -> str:
    """Return Rust's name for the target, such as x86_64-unknown-linux-musl."""
    return f"{profile.arch}-unknown-linux-{'musl' if profile.libc.kind == 'musl' else 'gnu'}"


def get_rust(context: Context, toolchain: Toolchain) -> Rust:
    """Return the profile's own Rust or conda-forge's, with a standard library for the target."""
    profile = toolchain.profile
    wanted, triple = profile.compiler.rust or "", rust_triple(profile)
    is_musl = profile.libc.kind == "musl"
    if is_musl and not (toolchain.own_runtimes or toolchain.compilers.find_library("libgcc_s.so")):
        raise InputError("Rust needs an unwinder, and this musl has none.", suggest_clang(profile))
    is_own = os.sep in wanted
    rust = _examine_installed(context, Path(wanted)) if is_own else _fetch(context, profile)
    if rust.library or any(rust.root.glob(f"lib/rustlib/{triple}/lib/libstd-*.rlib")):
        return rust
    if not (source := rust.root / _SOURCE).is_dir():
        raise UnavailableError(
            f"Rust {rust.version} in {rust.root} has no standard library for {triple}.",
            f"Run 'rustup target add {triple}', or remove 'rust' from [compiler] and buildkit "
            "fetches its own.",
        )
    return replace(rust, library=_get_standard_library(context, toolchain, rust, source))


def write_cargo_config(
    path: Path,
    toolchain: Toolchain,
    cc: Path,
    cxx: Path,
    rust: Rust | None,
    names: Mapping[Path, str],
    sources: Mapping[str, object] | None = None,
) -> Path:
    """Write Cargo's settings, and return the wrapper for rustc that they name.

    `cc` and `cxx` are compilers that hold the target's flags. With no `rust`, the rustc on PATH is
    used. `names` says what to call the build machine's folders in the code, the widest first.
    """
    triple, folder = rust_triple(toolchain.profile), path.with_name("rust")
    script = _write_rustc(folder, toolchain, cc, rust, names)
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


def _fetch(context: Context, profile: Profile) -> Rust:
    version, triple = profile.compiler.rust, rust_triple(profile)
    name, library = conda.name_for("rust", profile.arch), None
    # Its package requires a gcc. This one is already here.
    specs = [
        f"gcc_impl_linux-64={DEFAULT_VERSIONS['gcc']}",
        f"sysroot_linux-64={conda.OLDEST_GLIBC}",
    ]
    try:
        if profile.libc.kind == "musl":  # conda-forge has no library for it, only the source
            name, specs = "rust-musl", [*specs, "rust-src"]
        elif triple != HOST_TRIPLE:
            # First, since it suits one release alone, which not all of its packages say.
            package = f"rust-std-{triple}"
            library = conda.environment(context, package, [_spec(package, version)])
            version = _release(library, package)[0]
        prefix = conda.environment(context, name, [_spec("rust", version), *specs])
    except UnavailableError as error:
        if context.offline:
            raise
        raise UnavailableError(
            f"Rust cannot be had for {triple}. {error.cause}",
            f"{error.cure}\nOr use your own: run 'rustup target add {triple}', and set "
            'rust = "~/.cargo/bin/rustc" under [compiler], in a profile that extends this one.',
        ) from None
    return Rust(prefix, *_release(prefix, "rust"), library)


def _spec(package: str, version: str | None) -> str:
    return f"{package}={version}" if version else package


def _release(prefix: Path, package: str) -> tuple[str, str]:
    """Return the version and the hash of a conda package in a prefix."""
    found = next(each for each in cache.inputs_of(prefix) or () if each.name == package)
    return found.version.partition("=")[0], found.digest


def _examine_installed(context: Context, rustc: Path) -> Rust:
    """Return the Rust that a user's rustc belongs to, and note it as an input.

    It may be rustup's proxy, which needs the caller's variables to find the real one.
    """
    fix = "Correct 'rust' under [compiler], or remove it and buildkit fetches its own."
    if not shutil.which(rustc):
        raise UnavailableError(f"The profile's Rust compiler {rustc} is not a program.", fix)
    answer = process.run([rustc, "--print", "sysroot"], env=os.environ, timeout=60)
    root = Path(answer.tail(1))
    if not (answer.ok and (root / "bin/cargo").is_file()):
        cause = f"{rustc} is not a Rust compiler with Cargo beside it.\n{answer.tail(3)}"
        raise UnavailableError(cause.strip(), fix)
    described = process.run([root / "bin/rustc", "-vV"]).output
    version = "".join(re.findall(r"(?m)^release: (.*)", described))
    context.ledger.record([Input("profile", "rust", "rust", version, fingerprint(described))])
    return Rust(root, version, fingerprint(described))


def _get_standard_library(context: Context, toolchain: Toolchain, rust: Rust, source: Path) -> Path:
    """Return a sysroot with the target's standard library, built on first use."""
    triple = rust_triple(toolchain.profile)
    # As Rust's own is: for the oldest CPU, so that one works for every profile.
    generic = replace(toolchain, profile=toolchain.profile.model_copy(update={"cpu": None}))
    cargo = Cargo(context, rust.programs, _UNSTABLE)
    crates = get_crates(cargo, "rust-std", [source], source, "--locked")

    def fill(entry: Path) -> None:
        context.step(f"Building Rust's standard library for {triple}, once", phase="building")
        (folder := entry / f"lib/rustlib/{triple}/lib").mkdir(parents=True)
        with context.scratch() as scratch:
            for archive in _compile_standard_library(context, generic, rust, crates, scratch):
                link_file(archive, folder / archive.name)

    return context.cached("toolchains", f"rust-std-{fingerprint(rust.identity, triple)}", fill)


def _compile_standard_library(
    context: Context, toolchain: Toolchain, rust: Rust, crates: Crates, scratch: Path
) -> list[Path]:
    """Have Cargo build it on the way to an empty crate, and return its files."""
    names = {rust.root: "rust", crates.folder: "rust/crates", scratch: "."}
    script = _write_rustc(scratch, toolchain, toolchain.compilers.cc, rust, names)
    (scratch / "Cargo.toml").write_text(_EMPTY_CRATE)
    (scratch / "lib.rs").touch()
    (scratch / "config.toml").write_text(tomli_w.dumps({"source": crates.sources()}), "utf-8")
    env = process.clean_environment(
        **_UNSTABLE,
        CARGO_HOME=str(scratch),
        RUSTC=str(script),
        RUSTFLAGS="-Cembed-bitcode=yes",  # or a project could not link with LTO
    )
    log, triple = context.new_log("rust-std"), rust_triple(toolchain.profile)
    result = process.run(
        [
            *(rust.programs / "cargo", "build", "--release", "--offline", f"--target={triple}"),
            *("-Zbuild-std=std,panic_abort,proc_macro", f"--jobs={default_jobs(_MEMORY_MB)}"),
            *(f"--manifest-path={scratch}/Cargo.toml", "--message-format=json-render-diagnostics"),
        ],
        env=env,
        cwd=Path("/"),  # Cargo reads the settings in every folder above this
        log=log,
    )
    if not result.ok:
        raise BuildFailedError(
            f"Building Rust's standard library for {triple} failed:\n{result.tail()}",
            f"The full log is {log}",
        )
    messages = (json.loads(line) for line in result.output.splitlines() if line.startswith("{"))
    files = (Path(name) for each in messages for name in each.get("filenames", ()))
    return [it for it in files if triple in it.parts and not it.name.startswith("libempty")]


def _write_rustc(
    folder: Path, toolchain: Toolchain, cc: Path, rust: Rust | None, names: Mapping[Path, str]
) -> Path:
    """Write a wrapper for rustc that compiles for the target if it is given --target."""
    folder.mkdir(exist_ok=True)
    _write_host_compilers(folder, toolchain)
    target = [f"-Clinker={cc}", *([f"--sysroot={rust.library}"] if rust and rust.library else [])]
    if toolchain.profile.libc.kind == "musl":
        # Rust's default there is a static program with a libc of its own, and no shared library.
        target += ["-Ctarget-feature=-crt-static", "-Clink-self-contained=no"]
    if toolchain.own_runtimes:  # Rust asks for GCC's unwinder, and LLVM's has the same interface
        write_if_changed(folder / "libgcc_s.a", "INPUT(-lunwind)\n")
        target.append(f"-Clink-arg=-L{folder}")
    remaps = [f"--remap-path-prefix={each}={name}" for each, name in names.items()]
    program = _quoted([rust.programs / "rustc" if rust else "rustc"])
    cases = "".join(
        f'    {_quoted([each])}*) echo {_quoted([name])}"${{1#{_quoted([each])}}}" ;;\n'
        for each, name in reversed(list(names.items()))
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
    """Write the compilers for build scripts and macros, which run on this machine."""
    cross = toolchain.cross
    host = cross.native if cross else toolchain.real_compilers or toolchain.compilers
    flags = [*host.build_machine_flags, *toolchain.tool_link_flags]
    if host.family == "clang":
        flags.append("-Qunused-arguments")
    for name, compiler in (("host-cc", host.cc), ("host-c++", host.cxx)):
        write_script(folder / name, f'#!/bin/sh\nexec {_quoted([compiler, *flags])} "$@"\n')


def _quoted(words: Iterable[object]) -> str:
    return shlex.join(map(str, words))
