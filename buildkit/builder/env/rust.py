"""Readying a project's Rust for maturin, setuptools-rust, or whatever else runs Cargo."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from buildkit.builder.env.python import Venv, built_with
from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.runner import Runner
from buildkit.builder.source.project import Project
from buildkit.core.context import fingerprint
from buildkit.core.errors import InputError
from buildkit.core.files import read_text, remove_tree, text_if_readable, write_if_changed
from buildkit.core.toml import read_toml
from buildkit.toolchain.crates import CARGO_CONFIGS, Cargo, Crates, get_crates
from buildkit.toolchain.render import Rendered
from buildkit.toolchain.rust import LEFT_OUT, Rust, get_rust, rust_triple, write_cargo_config
from buildkit.toolchain.toolchain import Toolchain

_RUST_TOOLS = re.compile(r"(?i)(maturin|setuptools[-_.]rust)(?![\w.-])")
_SHAPES_CODE = ("profile", "env", "patch", "paths", "unstable")
_LEFT_OUT_NOTE = (
    "The project's Rust flags choose the CPU or its features, so they were left out. Set 'cpu' in "
    "the profile, or insist with --env RUSTFLAGS=..."
)


@dataclass(frozen=True)
class RustBuild:
    rust: Rust
    crates: Crates
    objects: Path
    """Cargo's folder for the target."""

    def compiled_crates(self) -> list[Path]:
        """Those that went into the target's code. The others serve the build, or other systems."""
        found = set()
        for sources in self.objects.rglob("*.d"):  # rustc's lists, in Make's syntax
            first = re.search(r"(?m)^(/.*):$", read_text(sources))
            above = Path(first[1].replace("\\ ", " ")).parents if first else ()
            # Ours have this file, and so do those that the project has vendored itself.
            found |= {each for each in above if (each / ".cargo-checksum.json").is_file()}
        return sorted(found)


def prepare_rust(
    runner: Runner,
    plan: Plan,
    workspace: Workspace,
    project: Project,
    toolchain: Toolchain,
    files: Rendered,
    venv: Venv,
) -> tuple[Runner, RustBuild | None]:
    """Get the compiler and the crates, if it has Rust. Cargo itself then builds offline."""
    context = runner.context
    if not (manifests := find_manifests(project, insist=bool(plan.profile.compiler.rust))):
        return runner, None
    rust = get_rust(context, toolchain)
    cargo = Cargo(context, rust.programs, {})
    roots = sorted({cargo.workspace_of(each) for each in manifests})
    crates = get_crates(cargo, "crates", roots, workspace.tree)
    crates.restore_locks(roots)

    names = {context.home: "buildkit", rust.root: "rust", crates.folder: "crates"}
    names |= {workspace.folder: "work", workspace.tree: "."}
    # Cargo reads this for any folder below, and prefers it to the settings in a folder above.
    (config := workspace.folder / ".cargo/config.toml").parent.mkdir(exist_ok=True)
    rustc = replace(rust.rustc, names=names)
    script = write_cargo_config(config, toolchain, files.cc, files.cxx, rustc, crates.sources())
    objects, triple = workspace.cargo, rust_triple(plan.profile)
    variables = {
        # As variables too, which win over the project's own settings.
        "CARGO_BUILD_TARGET": triple,
        "RUSTC": str(script),
        "RUSTC_WRAPPER": "",
        "RUSTC_WORKSPACE_WRAPPER": "",
        "CARGO_TARGET_DIR": str(objects),
        "CARGO_BUILD_BUILD_DIR": str(objects),
        "CARGO_BUILD_JOBS": str(plan.jobs),
        "CARGO_HOME": str(workspace.folder / "home/.cargo"),
        "CARGO_INCREMENTAL": "0",
        "CARGO_NET_OFFLINE": "true",
        **_against_outside_settings(runner, workspace, project, triple),
        **_for_pyo3(config.with_name("pyo3.txt"), venv),
    }
    tools = (rust, crates, toolchain.identity, read_text(script), read_text(files.cc))
    settings = (plan.environment, plan.config_settings, plan.native_libraries, plan.epoch)
    _forget_unless_same(objects, fingerprint(tools, settings))
    programs = workspace.empty("rust")
    (programs / "cargo").symlink_to(rust.programs / "cargo")
    (programs / "rustc").symlink_to(script)
    runner.warnings[LEFT_OUT] = _LEFT_OUT_NOTE
    return runner.with_path(programs).with_env(variables), RustBuild(rust, crates, objects / triple)


def find_manifests(project: Project, *, insist: bool = False) -> list[Path]:
    """The Cargo.toml files that its build uses. `insist` takes any project that has one."""
    folder = project.folder
    pyproject, setup = folder / "pyproject.toml", folder / "setup.py"
    tools = read_toml(pyproject).get("tool", {}) if pyproject.is_file() else {}
    script = read_text(setup) if setup.is_file() else ""
    is_stated = any(map(_RUST_TOOLS.match, (project.backend, *project.requires)))
    if not (insist or is_stated or "setuptools_rust" in script):
        return []
    named = [*_named_manifests(tools), *re.findall(r"""["']([^"'\n]*Cargo\.toml)["']""", script)]
    if found := [folder / name for name in named if (folder / name).is_file()]:
        return found
    everywhere = sorted(folder.rglob("Cargo.toml"))
    if not everywhere and project.backend == "maturin":
        raise InputError(
            "The project is built by maturin, and has no Cargo.toml.",
            "Name the folder that holds all of its Rust, or correct 'manifest-path'.",
        )
    top = min((len(each.parts) for each in everywhere), default=0)
    return [each for each in everywhere if len(each.parts) == top]


def _named_manifests(tools: dict[str, Any]) -> Iterator[str]:
    with suppress(AttributeError, TypeError):  # the backend tells better what is wrong
        if path := tools.get("maturin", {}).get("manifest-path"):
            yield str(path)
        for kind in ("ext-modules", "bins"):
            for table in tools.get("setuptools-rust", {}).get(kind, ()):
                yield str(table.get("path", "Cargo.toml"))


def _against_outside_settings(
    runner: Runner, workspace: Workspace, project: Project, triple: str
) -> dict[str, str]:
    """Cargo reads .cargo in every folder above, and the cache is mostly below the user's own."""
    variables = {}
    for path, settings in _settings_in(*workspace.folder.parents):
        if tables := [f"[{name}]" for name in _SHAPES_CODE if name in settings]:
            runner.context.warn(
                f"Cargo also applies {' and '.join(tables)} of {path}, so the wheel depends on "
                f"this machine. To avoid that, put BUILDKIT_HOME outside {path.parents[1]}."
            )
        flag_tables = (settings.get("build", {}), *settings.get("target", {}).values())
        if any("rustflags" in each for each in flag_tables):
            variables["RUSTFLAGS"] = ""  # takes the place of every file's
    if variables:
        above = (each for each in project.folder.parents if each.is_relative_to(workspace.tree))
        for _, own in _settings_in(project.folder, *above):
            table = {**own.get("build", {}), **own.get("target", {}).get(triple, {})}
            flags = table.get("rustflags", ())
            variables["RUSTFLAGS"] += " " + (flags if isinstance(flags, str) else " ".join(flags))
    return variables


def _settings_in(*folders: Path) -> list[tuple[Path, dict[str, Any]]]:
    paths = (folder / ".cargo" / name for folder in folders for name in CARGO_CONFIGS)
    return [(path, read_toml(path)) for path in paths if text_if_readable(path)]


def _for_pyo3(path: Path, venv: Venv) -> dict[str, str]:
    """In a cross build, PyO3 and maturin take no interpreter's word."""
    if not venv.target:
        return {}
    version = venv.target.version.removesuffix("t")
    facts = {
        "implementation": "CPython",
        "version": version,
        "shared": "true",
        "pointer_width": "64",
        "build_flags": "" if version == venv.target.version else "Py_GIL_DISABLED",
        "ext_suffix": built_with(venv.target)["EXT_SUFFIX"],
        "suppress_build_script_link_lines": "true",
    }
    write_if_changed(path, "".join(f"{key}={value}\n" for key, value in facts.items()))
    return {"PYO3_CONFIG_FILE": str(path)}


def _forget_unless_same(objects: Path, key: str) -> None:
    """Cargo cannot see what our scripts add."""
    if text_if_readable(stamp := objects / "buildkit-key") != key:
        remove_tree(objects)
        objects.mkdir()
        stamp.write_text(key)
