"""What cargo, rustc, PyO3 and maturin complain of."""

from buildkit.explain.pattern import RELEASE, ErrorPattern

_NEWER_RUST = "use a newer Rust (with buildkit, set rust under a profile's [compiler])"

PATTERNS = (
    ErrorPattern(
        "build-setup",
        r"can't find Rust compiler|Cargo, the Rust package manager, is not installed"
        r"|requires Rust to be installed|Do you have cargo in your PATH"
        r"|rustup could not choose a version|rustc, the rust compiler, is not installed",
        "the package has no wheel for this machine, and building it needs Rust",
        "install Rust, or build a wheel once with buildkit wheel NAME",
    ),
    ErrorPattern(
        "compiler-version",
        rf"requires rustc (?P<version>{RELEASE})",
        "a crate needs Rust {version}",
        f"{_NEWER_RUST}; or build with the project's own Cargo.lock",
    ),
    ErrorPattern(
        "compiler-version",
        r"feature 'edition20\d\d' is required|lock file version '?\d+'? (?:requires|was found)"
        r"|Cargo is older than the '20|use of unstable library feature"
        r"|does not match extension requirement",
        "the project is written for a newer Rust than this one",
        _NEWER_RUST,
    ),
    ErrorPattern(
        "compiler-version",
        r"may not be used on the stable release channel|is only accepted on the nightly compiler",
        "the project uses features that only a nightly Rust has",
        "use the toolchain in its rust-toolchain file, or build a release that needs none",
    ),
    ErrorPattern(
        "build-setup",
        r"the '(?P<target>[\w-]+)' target may not be installed",
        "Rust's standard library for {target} is not installed",
        "rustup target add {target}",
    ),
    ErrorPattern(
        "build-setup",
        r"does not support these crate types|dropping unsupported crate type 'cdylib'",
        "Rust links musl statically by default, and then cannot make a shared library",
        "add -C target-feature=-crt-static to RUSTFLAGS",
    ),
    ErrorPattern(
        "outdated-source",
        rf"version \((?P<python>{RELEASE})\) is newer than PyO3's maximum supported version",
        "the project's PyO3 does not know Python {python}",
        "build a newer release, or for an older --python; PYO3_USE_ABI3_FORWARD_COMPATIBILITY=1 "
        "may do if it keeps to the stable ABI",
    ),
    ErrorPattern(
        "build-setup",
        r"Couldn't find any python interpreters|no Python 3\.x interpreter found"
        r"|PYO3_CROSS_PYTHON_VERSION or|PYO3_CROSS_LIB_DIR (?:environment variable )?must be",
        "PyO3 or maturin does not know which Python to build for",
        "name it with maturin's -i or PYO3_PYTHON; in a cross build, set PYO3_CROSS_PYTHON_VERSION",
    ),
    ErrorPattern(
        "build-setup",
        r"because --(?:locked|frozen) was passed|but --(?:locked|frozen) was passed",
        "Cargo.lock does not match Cargo.toml, and may not be changed",
        "run cargo update --workspace, and keep the new Cargo.lock",
    ),
    ErrorPattern(
        "no-release",
        r"failed to select a version for (?:the requirement )?'(?P<name>[\w-]+)",
        "no release of the crate {name} meets the requirements",
        "update the registry's index or mirror, or loosen the requirement",
    ),
    ErrorPattern(
        "download-failed",
        r"failed to download from '|failed to (?:fetch|update registry) '"
        r"|attempting to make an HTTP request, but --offline",
        "cargo cannot reach its registry or a git repository",
        "set a mirror or a proxy in .cargo/config.toml; or run cargo fetch where it can",
    ),
)
