"""Find a project's Cargo manifests, and set up Cargo for maturin, setuptools-rust and the like."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import read_text, remove_tree, text_if_readable, write_if_changed
from buildkit.core.pyproject import Pyproject
from buildkit.core.toml import read_toml
from buildkit.core.versions import is_free_threaded, python_number
from buildkit.toolchain.crates import CARGO_CONFIGS, Cargo, Crates, get_crates
from buildkit.toolchain.python import TargetPython
from buildkit.toolchain.render import Rendered
from buildkit.toolchain.rust import Rust, get_rust, rust_triple, write_cargo_config
from buildkit.toolchain.toolchain import Toolchain

_RUST_TOOLS = re.compile(r"(?i)(maturin|setuptools[-_.]rust)(?![\w.-])")
_SHAPES_CODE = ("profile", "env", "patch", "paths", "unstable")
LEFT_OUT_WARNING = {
    "^buildkit: leaving out -C ": "The project's Rust flags choose the CPU or its features, so "
    "they were left out. Set 'cpu' in the profile, or insist with --env RUSTFLAGS=..."
}
"""What rustc's wrapper prints for a flag that the target's CPU may lack, and the warning for it."""


@dataclass(frozen=True)
class CargoFolders:
    """The folders of one build."""

    project: Path
    tree: Path
    """The copy of the whole source, which holds `project`."""
    work: Path
    """The build's own folder, which holds `tree`."""
    objects: Path
    """Cargo's target folder."""


@dataclass(frozen=True)
class RustBuild:
    """Rust, the crates and Cargo's environment for one build."""

    rust: Rust
    crates: Crates
    objects: Path
    """Cargo's folder for the target."""
    programs: Path
    """A folder with `cargo` and `rustc`, to put on PATH."""
    variables: Mapping[str, str]

    def compiled_crates(self) -> list[Path]:
        """Return the folders of the crates that went into the target's code.

        The others are only for the build, or for other systems.
        """
        found = set()
        for sources in self.objects.rglob("*.d"):  # rustc's lists, in Make's syntax
            first = re.search(r"(?m)^(/.*):$", read_text(sources))
            above = Path(first[1].replace("\\ ", " ")).parents if first else ()
            # Ours have this file, and so do those that the project has vendored itself.
            found |= {each for each in above if (each / ".cargo-checksum.json").is_file()}
        return sorted(found)


def find_manifests(folder: Path, backend: str, requires: Iterable[str], insist: bool) -> list[Path]:
    """Return the Cargo.toml files that a project's build uses, or none if it does not run Cargo.

    `requires` are its build requirements. With `insist`, any project that has a Cargo.toml counts.
    """
    setup = folder / "setup.py"
    script = read_text(setup) if setup.is_file() else ""
    is_stated = any(map(_RUST_TOOLS.match, (backend, *requires)))
    if not (insist or is_stated or "setuptools_rust" in script):
        return []
    tools = Pyproject.in_folder(folder).table("tool")
    named = [*_named_manifests(tools), *re.findall(r"""["']([^"'\n]*Cargo\.toml)["']""", script)]
    if found := [folder / name for name in named if (folder / name).is_file()]:
        return found
    everywhere = sorted(folder.rglob("Cargo.toml"))
    if not everywhere and backend == "maturin":
        raise InputError(
            "The project is built by maturin, and has no Cargo.toml.",
            "Name the folder that holds all of its Rust, or correct 'manifest-path'.",
        )
    top = min((len(each.parts) for each in everywhere), default=0)
    return [each for each in everywhere if len(each.parts) == top]


def prepare_cargo(
    context: Context,
    toolchain: Toolchain,
    files: Rendered,
    manifests: Sequence[Path],
    folders: CargoFolders,
    cross_python: TargetPython | None,
    jobs: int,
) -> RustBuild:
    """Fetch Rust and the crates, and write the settings with which Cargo then builds offline.

    `cross_python` is the Python that the wheel is for, if this is a cross build.
    """
    rust = get_rust(context, toolchain)
    cargo = Cargo(context, rust.programs, {})
    roots = sorted({cargo.workspace_of(each) for each in manifests})
    crates = get_crates(cargo, "crates", roots, folders.tree)
    crates.restore_locks(roots)

    names = {context.home: "buildkit", rust.root: "rust", crates.folder: "crates"}
    names |= {folders.work: "work", folders.tree: "."}
    # Cargo reads this for any folder below, and prefers it to the settings in a folder above.
    (config := folders.work / ".cargo/config.toml").parent.mkdir(exist_ok=True)
    sources = crates.sources()
    script = write_cargo_config(config, toolchain, files.cc, files.cxx, rust, names, sources)
    objects, triple = folders.objects, rust_triple(toolchain.profile)
    objects.mkdir(exist_ok=True)
    variables = {
        # As variables too, which win over the project's own settings.
        "CARGO_BUILD_TARGET": triple,
        "RUSTC": str(script),
        "RUSTC_WRAPPER": "",
        "RUSTC_WORKSPACE_WRAPPER": "",
        "CARGO_TARGET_DIR": str(objects),
        "CARGO_BUILD_BUILD_DIR": str(objects),
        "CARGO_BUILD_JOBS": str(jobs),
        "CARGO_HOME": str(folders.work / "home/.cargo"),
        "CARGO_INCREMENTAL": "0",
        "CARGO_NET_OFFLINE": "true",
        **_override_outside_settings(context, folders, triple),
        **_pyo3_variables(config.with_name("pyo3.txt"), cross_python),
    }
    remove_tree(programs := folders.work / "rust")
    programs.mkdir()
    (programs / "cargo").symlink_to(rust.programs / "cargo")
    (programs / "rustc").symlink_to(script)
    return RustBuild(rust, crates, objects / triple, programs, variables)


def _named_manifests(tools: Mapping[str, Any]) -> Iterator[str]:
    """Yield the manifests that the [tool] tables of maturin and setuptools-rust name."""
    with suppress(AttributeError, TypeError):  # the backend tells better what is wrong
        if path := tools.get("maturin", {}).get("manifest-path"):
            yield str(path)
        for kind in ("ext-modules", "bins"):
            for table in tools.get("setuptools-rust", {}).get(kind, ()):
                yield str(table.get("path", "Cargo.toml"))


def _override_outside_settings(
    context: Context, folders: CargoFolders, triple: str
) -> dict[str, str]:
    """Return variables that cancel the rustflags of a .cargo above the build.

    Cargo reads .cargo in every folder above, and the cache is mostly below the user's own. What
    cannot be cancelled gets a warning.
    """
    variables = {}
    for path, settings in _settings_in(*folders.work.parents):
        if tables := [f"[{name}]" for name in _SHAPES_CODE if name in settings]:
            context.warn(
                f"Where the build can see {path}, Cargo also applies its {' and '.join(tables)}, "
                "so the wheel depends on this machine. To avoid that, put BUILDKIT_HOME outside "
                f"{path.parents[1]}."
            )
        flag_tables = (settings.get("build", {}), *settings.get("target", {}).values())
        if any("rustflags" in each for each in flag_tables):
            variables["RUSTFLAGS"] = ""  # takes the place of every file's
    if variables:
        above = (each for each in folders.project.parents if each.is_relative_to(folders.tree))
        for _, own in _settings_in(folders.project, *above):
            table = {**own.get("build", {}), **own.get("target", {}).get(triple, {})}
            flags = table.get("rustflags", ())
            variables["RUSTFLAGS"] += " " + (flags if isinstance(flags, str) else " ".join(flags))
    return variables


def _settings_in(*folders: Path) -> list[tuple[Path, dict[str, Any]]]:
    paths = (folder / ".cargo" / name for folder in folders for name in CARGO_CONFIGS)
    return [(path, read_toml(path)) for path in paths if text_if_readable(path)]


def _pyo3_variables(path: Path, python: TargetPython | None) -> dict[str, str]:
    """Describe the target's Python in a file, since PyO3 asks none in a cross build."""
    if not python:
        return {}
    version = python_number(python.version)
    facts = {
        "implementation": "CPython",
        "version": version,
        "shared": "true",
        "pointer_width": "64",
        "build_flags": "Py_GIL_DISABLED" if is_free_threaded(python.version) else "",
        "ext_suffix": python.sysconfig()["EXT_SUFFIX"],
        "suppress_build_script_link_lines": "true",
    }
    write_if_changed(path, "".join(f"{key}={value}\n" for key, value in facts.items()))
    return {"PYO3_CONFIG_FILE": str(path)}
