"""Build a project's C and C++ dependencies with Conan, for the target.

Conan is held to the recipe revisions that the ledger pins. A shared remote may supply and receive
built packages, and its failure never fails the build.
"""

import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from buildkit.builder.runner import Runner
from buildkit.builder.source.project import Project
from buildkit.core import cache, process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import BuildkitError, UnavailableError, is_full_disk
from buildkit.core.files import DEFAULT_EPOCH, data_folder, read_text, remove_tree
from buildkit.core.ledger import Input, Ledger
from buildkit.core.process import CONAN
from buildkit.explain.failures import first_error, step_failure
from buildkit.network import conda, settings
from buildkit.network.faults import diagnose
from buildkit.recipe.model import Conan
from buildkit.records.migrate import CONAN_WITHOUT_NAMESPACE, conan_pins_without_namespace
from buildkit.target.profile import Profile
from buildkit.toolchain.musl_python import get_openssl
from buildkit.toolchain.render import Rendered

NAMESPACE = "@buildkit"
_OWN_REFERENCE = re.compile(rf"([\w.+-]+)/[\w.]+{NAMESPACE}")
_GROUP = "dependencies"
_REMOTE = "buildkit-shared"
_FAIL_FAST = tuple(
    f"--core-conf=core{setting}"
    for setting in (
        *(".net.http:timeout=10", ".net.http:max_retries=0", ":non_interactive=True"),
        *(".download:retry=0", ".upload:retry=0"),
    )
)
_BUILD_FAILED = re.compile(r"Error in \w+\(\) method|' not resolved: Unable to find")
STEP = "Building dependencies with Conan"
_HOOK = "hook_paths.py"
_UNRESOLVED = re.compile(r"Package '([^']+)' not resolved")
_NOT_DOWNLOADED = re.compile(
    r"Error downloading file|All downloads from|(signature|hash) failed|Missing prebuilt package"
)


@dataclass(frozen=True)
class ConanPackage:
    """One package in Conan's dependency graph."""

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
    """The packages that Conan has installed, and the folders in which a build finds them."""

    packages: tuple[ConanPackage, ...] = ()
    cmake_prefix: Path | None = None
    """Relative to the output folder."""
    program_folders: tuple[Path, ...] = ()
    library_folders: tuple[Path, ...] = ()

    def with_libraries(self, more: "Dependencies") -> "Dependencies":
        """Return these with the packages and library folders of another install."""
        folders = self.library_folders + more.library_folders
        return replace(self, packages=self.packages + more.packages, library_folders=folders)


def wanted_by(recipe: Conan, project: Project) -> list[str]:
    """Return the arguments for `conan install`: the recipe's requirements, else the project's."""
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
    target: Profile | None = None,
) -> Dependencies:
    """Build what `wanted` names, from the recipes in each folder's conan/ or from a remote."""
    context = runner.context
    own = [conanfile for folder in recipe_folders for conanfile in _recipes_in(folder)]
    home = _home(context, own, output.parent, private=afresh)
    runner = runner.with_path(conda.program(context, "perl").parent).with_env(
        {"CONAN_HOME": str(home), "NO_COLOR": "1"}
        # Conan keeps whole packages, and builds each in a new folder, which would miss ccache.
        | {"BUILDKIT_UNCACHED": "1"}
        # Packages outlive this build, so they must not take its date.
        | {"SOURCE_DATE_EPOCH": str(DEFAULT_EPOCH)}
        | settings.environment(context)
        | process.import_environment()
    )
    prebuilt = _prebuilt_options(context, wanted, target)
    context.step(STEP, phase="building")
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
        *("--conf:all=tools.files.download:retry=1", *settings.conan_options()),
        f"--conf:all=user.buildkit:apt_mirrors={settings.apt_mirrors()!r}",
        f"--conf:host=user.buildkit:path_flags={list(path_flags)!r}",
        *prebuilt,
        # Copies, since the names of Conan's own folders are random and would miss the cache.
        *("--deployer=full_deploy", f"--deployer-folder={output}"),
    ]
    with context.lock(f"conan-{fingerprint(home)}"):  # its cache allows one user at a time
        (hooks := home / "extensions/hooks").mkdir(parents=True, exist_ok=True)
        shutil.copyfile(data_folder("toolchains") / _HOOK, hooks / _HOOK)
        built_in = _export(runner, _built_in_recipes(wanted))
        _check_project_recipes(context.ledger, theirs := _export(runner, own))
        command += _lock_options(context.ledger, built_in, output)
        command += _redirect_plain_references(context.ledger, wanted, theirs, output)
        answered = _install_with_remote(runner, remote, command, output) if remote else None
        # Without other remotes first, so that an unreachable Conan Center costs nothing.
        result = answered or runner.attempt([*command, "--no-remote"], output)
        if _UNRESOLVED.search(result.output) and not result.ok and not context.offline:
            result = runner.attempt(command, output)
        if remote and answered and result.ok:
            _upload(runner, remote, graph)
    if not result.ok:
        unpinned = re.search(r"Requirement '([^']+)' not in lockfile", result.output)
        if unpinned and context.ledger.has_pins("conan", _GROUP):
            raise context.ledger.lack(f"the Conan package {unpinned[1]}")
        raise _failure(result.output, runner.log)
    dependencies = _read_graph(json.loads(graph.read_text("utf-8"))["graph"]["nodes"], output)
    used = [_as_input(each.reference, each.revision) for each in dependencies.packages]
    _record_used(context.ledger, used, built_in)
    return dependencies


def _home(context: Context, own_recipes: Sequence[Path], workspace: Path, *, private: bool) -> Path:
    """Return the shared Conan home, or a separate one if the project has recipes of its own.

    Those would otherwise reach other projects.
    """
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


def _built_in_recipes(wanted: Sequence[str]) -> list[Path]:
    """Return buildkit's recipes to export: a library's only if it is needed, to save time."""
    needed, libraries = _needed_names(wanted), _recipes_in(data_folder("recipes") / "libraries")
    asked = [each for each in libraries if each.parent.name in needed]
    return [*_recipes_in(data_folder("recipes")), *asked]


def _needed_names(wanted: Sequence[str]) -> set[str]:
    """Return the packages that `wanted` names, and those that buildkit's recipes for them need."""
    names = set(re.findall(r"requires=([^/]+)/", " ".join(wanted)))
    for conanfile in (Path(each) for each in wanted if not each.startswith("--")):
        names.update(_OWN_REFERENCE.findall(read_text(conanfile)))
    for recipe in _recipes_in(data_folder("recipes") / "libraries"):
        if recipe.parent.name in names:
            names.update(_OWN_REFERENCE.findall(read_text(recipe)))
    return names


def _prebuilt_options(context: Context, wanted: Sequence[str], target: Profile | None) -> list[str]:
    """Return the option with which the OpenSSL recipe copies the one in musl's Python."""
    if not (target and target.libc.kind == "musl" and "openssl" in _needed_names(wanted)):
        return []
    return [f"--conf:host=user.buildkit:musl_openssl={get_openssl(context, target.arch)}"]


def _recipes_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("conan/*/conanfile.py"))


def _export(runner: Runner, conanfiles: Sequence[Path]) -> list[Input]:
    """Put recipes into Conan's cache, and return their revisions."""
    outputs = (runner.run(STEP, [*CONAN, "export", "--no-remote", each]) for each in conanfiles)
    exported = re.findall(r"Exported: (\S+)#(\w+)", "\n".join(outputs))
    return [_as_input(reference, revision) for reference, revision in exported]


def _as_input(reference: str, revision: str) -> Input:
    name, _, version = reference.partition("/")
    return Input("conan", _GROUP, name, version, revision)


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
        ConanPackage(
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


def _failure(output: str, log: Path) -> BuildkitError:
    """Return the error that explains the output of a failed `conan install`."""
    see_log = f"The full log is {log}"
    if is_full_disk(output):
        return step_failure(STEP, output, log)
    if unresolved := _UNRESOLVED.search(output):
        own = "the project's conan/NAME/conanfile.py"
        fix = f"Make Conan Center reachable, or put a recipe in {own}."
        if unresolved[1] in CONAN_WITHOUT_NAMESPACE:
            fix += f" Or require buildkit's: {unresolved[1]}{NAMESPACE}."
        cause = f"Conan has no recipe for {unresolved[1]}, and no remote supplied one."
        if fault := diagnose("it", output):
            cause, fix = f"{cause} {fault.cause}", f"{fault.cure}\n{fix}"
        return UnavailableError(cause, f"{fix}\n{see_log}")
    # A mirror may have made up for a download that failed before the step that stopped Conan.
    if _NOT_DOWNLOADED.search(output.rpartition("() method, line ")[2]):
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


def _install_with_remote(
    runner: Runner, remote: str, command: Sequence[str], folder: Path
) -> process.Completed | None:
    """Run `conan install` with the shared remote. If that is at fault, warn and return None."""
    with _added_remote(runner, remote) as (logged_in, address):
        result = logged_in.attempt([*command, f"--remote={_REMOTE}", *_FAIL_FAST], folder)
    if result.ok or _BUILD_FAILED.search(result.output):
        return result
    runner.context.warn(f"The Conan remote {address} failed or was too slow; building without it.")
    return None


def _upload(runner: Runner, remote: str, graph: Path) -> None:
    """Upload those of the graph's packages that the shared remote lacks."""
    listing = graph.with_name("uploads.json")
    select = ["list", f"--graph={graph}", "--graph-binaries=build", "--graph-binaries=cache"]
    select += ["--format=json", f"--out-file={listing}"]
    upload = ["upload", f"--list={listing}", f"--remote={_REMOTE}", "--confirm", *_FAIL_FAST]
    with _added_remote(runner, remote) as (logged_in, address):
        if not all(logged_in.attempt([*CONAN, *each]).ok for each in (select, upload)):
            message = f"The Conan remote {address} did not take the packages; see the log."
            runner.context.warn(message)


@contextmanager
def _added_remote(runner: Runner, remote: str) -> Iterator[tuple[Runner, str]]:
    """Add the shared remote for the block, and yield a runner with its login, and its address.

    The password goes into the environment, and into no file.
    """
    scheme, _, rest = remote.partition("://")
    credentials, _, place = rest.rpartition("@")
    if credentials:
        user, _, password = map(unquote, credentials.partition(":"))
        suffix = _REMOTE.upper().replace("-", "_")
        login = {f"CONAN_LOGIN_USERNAME_{suffix}": user, f"CONAN_PASSWORD_{suffix}": password}
        runner = runner.with_env(login)
    runner.attempt([*CONAN, "remote", "add", "--force", _REMOTE, address := f"{scheme}://{place}"])
    try:
        yield runner, address
    finally:
        runner.attempt([*CONAN, "remote", "remove", _REMOTE])


def _lock_options(ledger: Ledger, built_in: Collection[Input], folder: Path) -> list[str]:
    """Write the ledger's pins as a Conan lock file, and return the options that apply it."""
    if not (pins := ledger.pins("conan", _GROUP)):
        return []
    held = [*(pin for pin in pins if not pin.version.endswith(NAMESPACE)), *built_in]
    references = [f"{pin.name}/{pin.version}#{pin.digest}" for pin in held]
    lock = {"version": "0.5", "requires": references, "build_requires": references}
    (folder / "pins.lock").write_text(json.dumps(lock))
    return [f"--lockfile={folder / 'pins.lock'}", *(["--lockfile-partial"] * ledger.relocking)]


def _check_project_recipes(ledger: Ledger, own: Iterable[Input]) -> None:
    """Fail if one of the project's own recipes differs from its pin.

    Conan would go on with the pinned revision, if its cache still had it.
    """
    pinned = {(pin.name, pin.version) for pin in ledger.pins("conan", _GROUP)}
    ledger.record(each for each in own if (each.name, each.version) in pinned)


def _record_used(ledger: Ledger, used: Iterable[Input], built_in: Collection[Input]) -> None:
    """Note the packages that were used in the ledger."""
    pins = ledger.pins("conan", _GROUP)
    ours = {name.partition("/")[0] for name in conan_pins_without_namespace(pins)}
    ours |= {pin.name for pin in pins if pin.version.endswith(NAMESPACE)}
    for each in used:
        replaces_ours = each in built_in and each.name in ours
        (ledger.record_built_in if replaces_ours else ledger.record)([each])


def _redirect_plain_references(
    ledger: Ledger, wanted: Sequence[str], own: Sequence[Input], folder: Path
) -> list[str]:
    """Return `wanted`, with plain references to buildkit's recipes redirected.

    In a recipe.toml, and in an older lock file, such a reference means buildkit's recipe.
    """
    plain = CONAN_WITHOUT_NAMESPACE.keys() - {f"{each.name}/{each.version}" for each in own}
    named = [each + NAMESPACE if each.partition("=")[2] in plain else each for each in wanted]
    pinned = sorted(plain.intersection(conan_pins_without_namespace(ledger.pins("conan", _GROUP))))
    if not pinned:
        return named
    lines = "".join(f"{each}@: {each}{NAMESPACE}\n" for each in pinned)
    (folder / "ours").write_text(f"[replace_requires]\n{lines}[replace_tool_requires]\n{lines}")
    return [*named, f"--profile:host={folder / 'ours'}"]
