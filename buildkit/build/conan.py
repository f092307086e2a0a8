"""C and C++ dependencies, built by Conan with the rendered profiles."""

import json
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from buildkit.build.failures import first_error, step_failure
from buildkit.build.project import Project
from buildkit.build.recipe import Conan
from buildkit.build.runner import Runner
from buildkit.core import conda, process
from buildkit.core.context import Context, fingerprint
from buildkit.core.data import data_folder
from buildkit.core.errors import BuildkitError, UnavailableError
from buildkit.core.files import read_text
from buildkit.toolchain.render import Rendered

STEP = "Building dependencies with Conan"
_CONAN = (sys.executable, "-P", "-m", "conans.conan")
_UNRESOLVED = re.compile(r"Package '([^']+)' not resolved")
_NOT_DOWNLOADED = re.compile(
    r"Error downloading file|All downloads from|(signature|hash) failed|Missing prebuilt package"
)


@dataclass(frozen=True)
class Dependencies:
    cmake_prefixes: tuple[Path, ...] = ()
    program_folders: tuple[Path, ...] = ()
    library_folders: tuple[Path, ...] = ()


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
) -> Dependencies:
    """Build what `wanted` names, from the recipes in each folder's conan/ or from a remote."""
    context = runner.context
    own = [conanfile for folder in recipe_folders for conanfile in _recipes_in(folder)]
    home = _home(context, own, output.parent)
    runner = runner.with_path(conda.program(context, "perl").parent).with_env(
        {"CONAN_HOME": str(home), "NO_COLOR": "1"}
        | process.network_environment()
        | process.import_environment()
    )
    context.step(STEP)
    shutil.rmtree(output, ignore_errors=True)  # or CMake would find what is no longer required
    output.mkdir()
    graph = output / "graph.json"
    command = [
        *(*_CONAN, "install", *wanted),
        *(f"--profile:host={profiles.conan_host}", f"--profile:build={profiles.conan_build}"),
        *(f"--output-folder={output}", "--format=json", f"--out-file={graph}"),
        f"--build={'never' if context.offline else 'missing'}",
        f"--conf:all=tools.build:jobs={jobs}",
        "--conf:all=tools.cmake.cmaketoolchain:generator=Ninja",
        "--conf:all=tools.files.download:retry=1",
        f"--conf:all=user.buildkit:apt_mirrors={apt_mirrors()!r}",
    ]
    with context.lock(f"conan-{fingerprint(home)}"):  # its cache allows one user at a time
        for conanfile in (*_recipes_in(data_folder("recipes")), *own):
            runner.run(STEP, [*_CONAN, "export", "--no-remote", conanfile], output)
        # Without remotes first, so that an unreachable Conan Center costs nothing.
        result = runner.attempt([*command, "--no-remote"], output)
        if _UNRESOLVED.search(result.output) and not result.ok and not context.offline:
            result = runner.attempt(command, output)
    if not result.ok:
        raise _failure(result.output, runner.log)
    return _read_graph(json.loads(graph.read_text("utf-8"))["graph"]["nodes"])


def _recipes_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("conan/*/conanfile.py"))


def _home(context: Context, own_recipes: Sequence[Path], workspace: Path) -> Path:
    """The shared Conan home, unless a project's own recipes would then reach other projects."""
    shared = context.folder("conan")
    if not own_recipes:
        return shared
    home = workspace / f"conan-home-{fingerprint(*own_recipes)}"
    home.mkdir(exist_ok=True)
    for name in ("remotes.json", "credentials.json", "global.conf"):
        if (shared / name).is_file():
            shutil.copy(shared / name, home / name)
    return home


def apt_mirrors(apt: Path = Path("/etc/apt")) -> list[str]:
    """The machine's Debian mirrors. They hold upstream's archives where upstream is blocked."""
    found: list[str] = []
    for path in (apt / "sources.list", *sorted(apt.glob("sources.list.d/*"))):
        text = read_text(path) if path.is_file() else ""
        found += re.findall(r"^(?:URIs:|deb(?: \[.*\])?)\s+(https?://\S+)", text, re.MULTILINE)
    # An address with a password would end up in the log.
    mirrors = (url.rstrip("/") for url in found if "@" not in url)
    return list(dict.fromkeys(url for url in mirrors if url.endswith(("debian", "ubuntu"))))


def _failure(output: str, log: Path) -> BuildkitError:
    if unresolved := _UNRESOLVED.search(output):
        return UnavailableError(
            f"Conan has no recipe for {unresolved[1]}, and no remote supplied one.",
            "Make Conan Center reachable, or put a recipe in the project's "
            f"conan/NAME/conanfile.py.\nThe full log is {log}",
        )
    if _NOT_DOWNLOADED.search(output):
        return UnavailableError(
            f"Conan cannot get a dependency:\n{first_error(output)}",
            f"Check the network, and run without --offline.\nThe full log is {log}",
        )
    return step_failure(STEP, output, log)


def _read_graph(nodes: dict[str, Any]) -> Dependencies:
    def folders(context: str, kind: str) -> tuple[Path, ...]:
        return tuple(
            Path(node["package_folder"], folder)
            for node in nodes.values()
            if node["context"] == context and node["package_folder"]
            for component in node["cpp_info"].values()
            for folder in component.get(kind) or ()
        )

    return Dependencies(
        cmake_prefixes=(Path(nodes["0"]["generators_folder"]),),
        program_folders=folders("build", "bindirs"),
        library_folders=folders("host", "libdirs"),
    )
