"""Running `conan install` with the rendered profiles, and reading what it has built."""

import json
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from buildkit.builder.conan import pins
from buildkit.builder.conan.pins import NAMESPACE
from buildkit.builder.conan.remote import shared_remote
from buildkit.builder.runner import Runner
from buildkit.builder.source.project import Project
from buildkit.core import cache, conda, network, process
from buildkit.core.context import Context, fingerprint
from buildkit.core.data import data_folder
from buildkit.core.epoch import DEFAULT_EPOCH
from buildkit.core.errors import BuildkitError, UnavailableError, is_full_disk
from buildkit.core.files import read_text, remove_tree
from buildkit.core.inputs import Input, Ledger
from buildkit.core.mirrors import apt_mirrors
from buildkit.core.network_faults import diagnose
from buildkit.core.programs import CONAN
from buildkit.explain.failures import first_error, step_failure
from buildkit.recipe.model import Conan
from buildkit.toolchain.render import Rendered

STEP = "Building dependencies with Conan"
_HOOK = "hook_paths.py"
_UNRESOLVED = re.compile(r"Package '([^']+)' not resolved")
_NOT_DOWNLOADED = re.compile(
    r"Error downloading file|All downloads from|(signature|hash) failed|Missing prebuilt package"
)


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    reference: str
    """Its name and version, and its user and channel if it has them."""
    revision: str
    """Of its recipe, which holds the checksum of its source."""
    package_id: str
    licence: str
    folder: Path | None
    linked: bool
    """A library for the target, and no tool of the build."""


@dataclass(frozen=True)
class Dependencies:
    packages: tuple[Package, ...] = ()
    cmake_prefix: Path | None = None
    """Relative to the output folder."""
    program_folders: tuple[Path, ...] = ()
    library_folders: tuple[Path, ...] = ()

    def with_libraries(self, more: "Dependencies") -> "Dependencies":
        folders = self.library_folders + more.library_folders
        return replace(self, packages=self.packages + more.packages, library_folders=folders)


def wanted_by(recipe: Conan, project: Project) -> list[str]:
    """What to tell `conan install`: the recipe's requirements, or else the project's own."""
    if recipe.requires or recipe.tool_requires:
        return [
            *(f"--requires={each}" for each in recipe.requires),
            *(f"--tool-requires={each}" for each in recipe.tool_requires),
            "--generator=CMakeDeps",
        ]
    if project.conanfile is None:
        return []
    generates = re.search("CMake(Config)?Deps", read_text(project.conanfile))
    return [str(project.conanfile), *([] if generates else ["--generator=CMakeDeps"])]


def install(
    runner: Runner,
    wanted: Sequence[str],
    *,
    profiles: Rendered,
    recipe_folders: Sequence[Path],
    output: Path,
    jobs: int,
    path_flags: Sequence[str] = (),
    remote: str | None = None,
    afresh: bool = False,
) -> Dependencies:
    """Build what `wanted` names, from the recipes in each folder's conan/ or from a remote."""
    context = runner.context
    own = [conanfile for folder in recipe_folders for conanfile in _recipes_in(folder)]
    home = _home(context, own, output.parent, private=afresh)
    runner = runner.with_path(conda.program(context, "perl").parent).with_env(
        {"CONAN_HOME": str(home), "NO_COLOR": "1", "CCACHE_DISABLE": "1"}
        # Packages outlive this build, so they must not take its date.
        | {"SOURCE_DATE_EPOCH": str(DEFAULT_EPOCH)}
        | network.environment(context)
        | process.import_environment()
    )
    context.step(STEP)
    remove_tree(output)  # or CMake would find what is no longer required
    output.mkdir()
    graph = output / "graph.json"
    command = [
        *(*CONAN, "install"),
        *(f"--profile:host={profiles.conan_host}", f"--profile:build={profiles.conan_build}"),
        *(f"--output-folder={output}", "--format=json", f"--out-file={graph}"),
        f"--build={'never' if context.offline else 'missing'}",
        f"--conf:all=tools.build:jobs={jobs}",
        "--conf:all=tools.cmake.cmaketoolchain:generator=Ninja",
        *("--conf:all=tools.files.download:retry=1", *network.conan_options()),
        f"--conf:all=user.buildkit:apt_mirrors={apt_mirrors()!r}",
        f"--conf:host=user.buildkit:path_flags={list(path_flags)!r}",
        # Copies, since the names of Conan's own folders are random and would miss the cache.
        *("--deployer=full_deploy", f"--deployer-folder={output}"),
    ]
    with context.lock(f"conan-{fingerprint(home)}"):  # its cache allows one user at a time
        (hooks := home / "extensions/hooks").mkdir(parents=True, exist_ok=True)
        shutil.copyfile(data_folder("toolchains") / _HOOK, hooks / _HOOK)
        _remove_retired(runner, home)
        built_in = _export(runner, _built_in_recipes(wanted))
        pins.check_own(context.ledger, theirs := _export(runner, own))
        command += pins.lock_options(context.ledger, built_in, output)
        command += _meaning_ours(context.ledger, wanted, theirs, output)
        shared = shared_remote(runner, remote) if remote else None
        answered = shared.install(command, output) if shared else None
        # Without other remotes first, so that an unreachable Conan Center costs nothing.
        result = answered or runner.attempt([*command, "--no-remote"], output)
        if _UNRESOLVED.search(result.output) and not result.ok and not context.offline:
            result = runner.attempt(command, output)
        if shared and answered and result.ok:
            shared.upload(graph)
    if not result.ok:
        pins.check_failure(context.ledger, result.output)
        raise _failure(result.output, runner.log)
    dependencies = _read_graph(json.loads(graph.read_text("utf-8"))["graph"]["nodes"], output)
    used = [pins.as_input(each.reference, each.revision) for each in dependencies.packages]
    pins.record(context.ledger, used, built_in)
    return dependencies


def _export(runner: Runner, conanfiles: Sequence[Path]) -> list[Input]:
    outputs = (runner.run(STEP, [*CONAN, "export", "--no-remote", each]) for each in conanfiles)
    return pins.exported("\n".join(outputs))


def _remove_retired(runner: Runner, home: Path) -> None:
    """In a home that an earlier release has used, they would still hide Conan Center's."""
    if not (done := home / ".buildkit-namespace").exists():
        for reference, revision in pins.RETIRED.items() if (home / "p").is_dir() else ():
            runner.attempt([*CONAN, "remove", "--confirm", f"{reference}#{revision}"])
        done.touch()


def _meaning_ours(
    ledger: Ledger, wanted: Sequence[str], own: Sequence[Input], folder: Path
) -> list[str]:
    """In a recipe.toml, and in an older lock file, the plain references still mean our recipes."""
    plain = pins.RETIRED.keys() - {f"{each.name}/{each.version}" for each in own}
    named = [each + NAMESPACE if each.partition("=")[2] in plain else each for each in wanted]
    if not (pinned := sorted(plain.intersection(pins.retired_pins(ledger)))):
        return named
    lines = "".join(f"{each}@: {each}{NAMESPACE}\n" for each in pinned)
    (folder / "ours").write_text(f"[replace_requires]\n{lines}[replace_tool_requires]\n{lines}")
    return [*named, f"--profile:host={folder / 'ours'}"]


def _built_in_recipes(wanted: Sequence[str]) -> list[Path]:
    """Exporting takes a second, so a native library's is left out unless it is asked for."""
    libraries = _recipes_in(data_folder("recipes") / "libraries")
    asked = [each for each in libraries if f"={each.parent.name}/" in " ".join(wanted)]
    return [*_recipes_in(data_folder("recipes")), *asked]


def _recipes_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("conan/*/conanfile.py"))


def _home(context: Context, own_recipes: Sequence[Path], workspace: Path, *, private: bool) -> Path:
    """The shared Conan home, unless a project's own recipes would then reach other projects."""
    shared = context.folder("conan")
    if not own_recipes and not private:
        cache.hold(shared / "p")
        return shared
    folder = workspace if private else context.folder("conan-projects")
    names = [str(each).removeprefix(str(context.home)) for each in own_recipes]  # it may move
    cache.hold(home := folder / f"conan-{fingerprint(*names)}")
    home.mkdir(exist_ok=True)
    for name in ("remotes.json", "credentials.json", "global.conf"):
        if (shared / name).is_file():
            shutil.copy(shared / name, home / name)
    return home


def _failure(output: str, log: Path) -> BuildkitError:
    see_log = f"The full log is {log}"
    if is_full_disk(output):
        return step_failure(STEP, output, log)
    if unresolved := _UNRESOLVED.search(output):
        cure = (
            "Make Conan Center reachable, or put a recipe in the project's conan/NAME/conanfile.py."
        )
        if unresolved[1] in pins.RETIRED:
            cure += f" Or require buildkit's: {unresolved[1]}{NAMESPACE}."
        cause = f"Conan has no recipe for {unresolved[1]}, and no remote supplied one."
        if fault := diagnose("it", output):
            cause, cure = f"{cause} {fault.cause}", f"{fault.cure}\n{cure}"
        return UnavailableError(cause, f"{cure}\n{see_log}")
    if _NOT_DOWNLOADED.search(output):
        fault = diagnose("it", output) or UnavailableError(
            first_error(output),
            "Check the network. Before --offline, run 'buildkit fetch' with the same options.",
        )
        return UnavailableError(
            f"Conan cannot get a dependency:\n{fault.cause}", f"{fault.cure}\n{see_log}"
        )
    if "[Remote: " in output and (fault := diagnose("a package for Conan", output, see_log)):
        return fault
    return step_failure(STEP, output, log)


def _read_graph(nodes: dict[str, Any], output: Path) -> Dependencies:
    def folders(context: str, kind: str) -> tuple[Path, ...]:
        return tuple(
            Path(node["package_folder"], folder)
            for node in nodes.values()
            if node["context"] == context and node["package_folder"]
            for component in node["cpp_info"].values()
            for folder in component.get(kind) or ()
        )

    packages = [
        Package(
            name=node["name"],
            version=node["version"],
            reference=node["ref"].partition("#")[0],
            revision=node["rrev"],
            package_id=node["package_id"],
            licence=" AND ".join(
                [named] if isinstance(named := node["license"] or [], str) else named
            ),
            folder=Path(node["package_folder"]) if node["package_folder"] else None,
            linked=node["context"] == "host" and not node["test"],
        )
        for node in nodes.values()
        if node["rrev"]
    ]
    return Dependencies(
        packages=tuple(packages),
        cmake_prefix=Path(os.path.relpath(nodes["0"]["generators_folder"], output)),
        program_folders=folders("build", "bindirs"),
        library_folders=folders("host", "libdirs"),
    )
