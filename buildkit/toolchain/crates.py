"""Fetch the crates that some Cargo manifests need into a folder, so that Cargo builds offline."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from buildkit.core import cache, process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import BuildkitError, InputError, UnavailableError
from buildkit.core.ledger import Input
from buildkit.core.toml import read_toml
from buildkit.network import settings as network
from buildkit.network.faults import diagnose

CARGO_CONFIGS = ("config.toml", "config")
_USERS_FILES = (*CARGO_CONFIGS, "credentials.toml", "credentials")
_USERS_VARIABLES = "CARGO_(HTTP|NET|REGISTRY|REGISTRIES|CREDENTIAL)_"
# Cargo's name for the default registry, whichever mirror is used. It is never contacted.
_DEFAULT_SOURCE = "registry+https://github.com/rust-lang/crates.io-index"
_DECIDING_KEYS = re.compile(r"(.*[-_])?dependencies|target|patch|replace|features|workspace")
_BAD_PROJECT = "failed to (parse|load|read) .*(manifest|lock file|Cargo.toml)|failed to select a"


@dataclass(frozen=True)
class Crates:
    """The vendored crates of some workspaces, in one entry of the cache."""

    entry: Path

    @property
    def folder(self) -> Path:
        """The folder with a subfolder NAME-VERSION for each crate."""
        return self.entry / "crates"

    @property
    def inputs(self) -> list[Input]:
        return cache.inputs_of(self.entry) or []

    def sources(self) -> dict[str, Any]:
        """Return Cargo's [source] table, which makes it take every crate from here."""
        sources: dict[str, Any] = read_toml(self.entry / "sources.toml").get("source", {})
        for source in sources.values():
            source.update({"directory": str(self.folder)} if "directory" in source else {})
        return sources

    def restore_locks(self, roots: Sequence[Path]) -> None:
        """Give each workspace the Cargo.lock that these were fetched for."""
        for number, root in enumerate(roots):
            shutil.copyfile(self.entry / f"{number}.lock", root / "Cargo.lock")


@dataclass(frozen=True)
class Cargo:
    """Runs Cargo with the user's mirrors, logins and network settings, and a home in the cache."""

    context: Context
    programs: Path
    variables: Mapping[str, str]

    def workspace_of(self, manifest: Path) -> Path:
        """Return the root folder of the workspace that a manifest belongs to."""
        command = ["locate-project", "--workspace", "--message-format=plain"]
        return Path(self.run([*command, f"--manifest-path={manifest}"]).tail(1)).parent

    def run(self, arguments: process.Argv, cwd: Path = Path("/")) -> process.Completed:
        context, settings = self.context, network.read_settings()
        cache.hold(home := context.folder("downloads", "cargo"))
        env = network.git_environment(context)
        env |= {"CARGO_HTTP_CAINFO": env["SSL_CERT_FILE"]}
        env |= {"CARGO_NET_RETRY": str(settings.retries)} if "retries" in settings.pip else {}
        env |= {key: os.environ[key] for key in os.environ if re.match(_USERS_VARIABLES, key)}
        env |= {"CARGO_HOME": str(home), "RUSTC": str(self.programs / "rustc"), **self.variables}
        env["RUSTC_WRAPPER"] = ""
        env["PATH"] = os.environ.get("PATH", env["PATH"])  # for a credential provider
        users_home = os.environ.get("CARGO_HOME") or "~/.cargo"
        files = network.readable_files([f"{users_home}/{name}" for name in _USERS_FILES])
        options = [f"--config={each}" for each in files]
        result = process.run([self.programs / "cargo", *options, *arguments], env=env, cwd=cwd)
        context.output(result.output)
        if not result.ok:
            raise _failure(result)
        return result


def get_crates(
    cargo: Cargo, group: str, roots: Sequence[Path], tree: Path, *options: str
) -> Crates:
    """Return the crates of the workspaces in `roots`, and run `cargo vendor` on first use.

    All their files are in `tree`. Their Cargo.lock may change.
    """
    context = cargo.context

    def fill(entry: Path, pins: Sequence[Input]) -> list[Input]:
        context.step("Fetching crates", phase="fetching")
        for root in roots:
            if pins and not (root / "Cargo.lock").exists():
                (root / "Cargo.lock").write_text(_partial_lock_file(pins), "utf-8")
        first, *others = (root / "Cargo.toml" for root in roots)
        command = ["vendor", "--versioned-dirs", "--respect-source-config", "--color=never"]
        command += [f"--manifest-path={first}", *(f"--sync={each}" for each in others)]
        command += [*options, *["--offline"] * context.offline]
        try:
            output = cargo.run([*command, entry / "crates"], cwd=first.parent).output
        except UnavailableError:
            context.require_network(f"A crate that {group} needs")
            raise
        (entry / "sources.toml").write_text("".join(output.partition("\n[source.")[1:]), "utf-8")
        for number, root in enumerate(roots):
            shutil.copyfile(root / "Cargo.lock", entry / f"{number}.lock")
        return sorted({_as_input(group, each) for root in roots for each in _locked_packages(root)})

    locked = [list(_locked_packages(each)) for each in roots]
    name = f"crates-{fingerprint(group, locked, _dependency_tables(tree))}"
    # A project may well need no crate, and then has no pins.
    if not (context.ledger.has_pins("crate", group) or context.ledger.newer.everything):
        return Crates(context.cached("downloads", name, lambda entry: fill(entry, ())))
    return Crates(context.pinned("downloads", name, ("crate", group), fill))


def _dependency_tables(tree: Path) -> list[object]:
    """Return the parts of the manifests that decide which crates are needed.

    A new version number of the project itself does not.
    """
    needs: list[object] = []
    for path in sorted(tree.rglob("Cargo.toml")):
        try:
            manifest = read_toml(path)
        except InputError:  # a template, or newer TOML than Python reads
            needs.append(path.read_bytes())
        else:
            manifest.get("workspace", {}).pop("package", None)
            needs.append({key: manifest[key] for key in manifest if _DECIDING_KEYS.fullmatch(key)})
    return needs


def _locked_packages(root: Path) -> Iterator[dict[str, Any]]:
    """Yield the packages of a workspace's Cargo.lock that come from a registry or git."""
    if (lock := root / "Cargo.lock").is_file():
        yield from (each for each in read_toml(lock).get("package", ()) if "source" in each)


def _as_input(group: str, package: Mapping[str, Any]) -> Input:
    digest = package.get("checksum") or package["source"].rpartition("#")[2]  # git's commit
    return Input("crate", group, package["name"], package["version"], digest)


def _partial_lock_file(pins: Sequence[Input]) -> str:
    """Return a Cargo.lock that lists only versions. Cargo completes it, and keeps those."""
    packages = [{"name": it.name, "version": it.version, "source": _DEFAULT_SOURCE} for it in pins]
    return tomli_w.dumps({"version": 3, "package": packages})


def _failure(result: process.Completed) -> BuildkitError:
    words = "".join(result.output.partition("error: ")[1:]).strip() or result.tail()
    fix = "Cargo's own settings apply: name a mirror of the registry in ~/.cargo/config.toml."
    if fault := diagnose("a crate", words, fix):
        return fault
    if re.search(_BAD_PROJECT, words) and "offline mode" not in words:
        return InputError(f"Cargo cannot use the project:\n{words}", "Correct its Cargo.toml.")
    return UnavailableError(f"Cargo cannot get the crates:\n{words}", fix)
