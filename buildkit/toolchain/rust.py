"""Rust's compiler, and its standard library for the target: fetched, installed or built."""

import json
import os
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import tomli_w

from buildkit.core import cache, conda, process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import BuildFailedError, InputError, UnavailableError
from buildkit.core.files import link_file
from buildkit.core.inputs import Input
from buildkit.core.resources import default_jobs
from buildkit.targets.profile import Profile
from buildkit.toolchain.cargo import HOST_TRIPLE, Rustc, rust_triple, write_rustc
from buildkit.toolchain.compilers import DEFAULT_VERSIONS, clang_instead
from buildkit.toolchain.crates import Cargo, Crates, get_crates
from buildkit.toolchain.toolchain import Toolchain

_SOURCE = "lib/rustlib/src/rust/library"
_MEMORY_MB = 1024
# The standard library is written in unstable Rust, and this is how a release compiles its own.
_UNSTABLE = {"RUSTC_BOOTSTRAP": "1"}
_EMPTY_CRATE = '[package]\nname = "empty"\nedition = "2021"\n[lib]\npath = "lib.rs"\n[workspace]\n'


@dataclass(frozen=True)
class Rust:
    root: Path
    """What Rust calls its sysroot: the folder with bin/rustc."""
    version: str
    identity: str
    library: Path | None = None
    """A sysroot with the target's standard library, where `root` has none."""

    @property
    def programs(self) -> Path:
        return self.root / "bin"

    @property
    def rustc(self) -> Rustc:
        return Rustc(self.programs / "rustc", self.library, {self.root: "rust"})


def get_rust(context: Context, toolchain: Toolchain) -> Rust:
    """Fails before anything of the project's is compiled if the target cannot have Rust."""
    profile = toolchain.profile
    wanted, triple = profile.compiler.rust or "", rust_triple(profile)
    is_musl = profile.libc.kind == "musl"
    if is_musl and not (toolchain.own_runtimes or toolchain.compilers.find_library("libgcc_s.so")):
        raise InputError("Rust needs an unwinder, and this musl has none.", clang_instead(profile))
    rust = _installed(context, Path(wanted)) if os.sep in wanted else _fetch(context, profile)
    if rust.library or any(rust.root.glob(f"lib/rustlib/{triple}/lib/libstd-*.rlib")):
        return rust
    if not (source := rust.root / _SOURCE).is_dir():
        raise UnavailableError(
            f"Rust {rust.version} in {rust.root} has no standard library for {triple}.",
            f"Run 'rustup target add {triple}', or remove 'rust' from [compiler] and buildkit "
            "fetches its own.",
        )
    return replace(rust, library=_build_library(context, toolchain, rust, source))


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
    """Its version and its hash."""
    found = next(each for each in cache.inputs_of(prefix) or () if each.name == package)
    return found.version.partition("=")[0], found.digest


def _installed(context: Context, rustc: Path) -> Rust:
    """It may be rustup's stand-in, which needs the caller's variables to find the real one."""
    cure = "Correct 'rust' under [compiler], or remove it and buildkit fetches its own."
    if not shutil.which(rustc):
        raise UnavailableError(f"The profile's Rust compiler {rustc} is not a program.", cure)
    answer = process.run([rustc, "--print", "sysroot"], env=os.environ, timeout=60)
    root = Path(answer.tail(1))
    if not (answer.ok and (root / "bin/cargo").is_file()):
        cause = f"{rustc} is not a Rust compiler with Cargo beside it.\n{answer.tail(3)}"
        raise UnavailableError(cause.strip(), cure)
    described = process.run([root / "bin/rustc", "-vV"]).output
    version = "".join(re.findall(r"(?m)^release: (.*)", described))
    context.ledger.record([Input("profile", "rust", "rust", version, fingerprint(described))])
    return Rust(root, version, fingerprint(described))


def _build_library(context: Context, toolchain: Toolchain, rust: Rust, source: Path) -> Path:
    triple = rust_triple(toolchain.profile)
    # As Rust's own is: for the oldest CPU, so that one serves every profile.
    generic = replace(toolchain, profile=toolchain.profile.model_copy(update={"cpu": None}))
    cargo = Cargo(context, rust.programs, _UNSTABLE)
    crates = get_crates(cargo, "rust-std", [source], source, "--locked")

    def fill(entry: Path) -> None:
        context.step(f"Building Rust's standard library for {triple}, once")
        (folder := entry / f"lib/rustlib/{triple}/lib").mkdir(parents=True)
        with context.scratch() as scratch:
            for archive in _compile_library(context, generic, rust, crates, scratch):
                link_file(archive, folder / archive.name)

    return context.cached("toolchains", f"rust-std-{fingerprint(rust.identity, triple)}", fill)


def _compile_library(
    context: Context, toolchain: Toolchain, rust: Rust, crates: Crates, scratch: Path
) -> list[Path]:
    """Cargo builds it on the way to an empty crate."""
    names = {rust.root: "rust", crates.folder: "rust/crates", scratch: "."}
    rustc = replace(rust.rustc, names=names)
    script = write_rustc(scratch, toolchain, toolchain.compilers.cc, rustc)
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
