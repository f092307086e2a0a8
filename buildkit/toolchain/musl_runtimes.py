"""Build musl, LLVM's runtimes and CPython for musl, once, from the recipes in recipes/runtimes."""

import re
import shutil
import tomllib
from collections.abc import Callable, Mapping
from hashlib import sha256
from pathlib import Path

from buildkit.core import cache, process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import (
    BuildFailedError,
    InputError,
    UnavailableError,
    full_disk,
    is_full_disk,
)
from buildkit.core.files import DEFAULT_EPOCH, data_folder, read_text
from buildkit.core.ledger import Input
from buildkit.core.process import CONAN, link_cmake_and_ninja
from buildkit.network import conda, settings
from buildkit.network.faults import diagnose
from buildkit.network.settings import apt_mirrors
from buildkit.target.host import default_jobs

_MEMORY_MB = 512
# Each package's recipe, the archive that gives it its version, and its other archives.
_RECIPES = {
    "musl": ("musl.py", "musl", "zlib"),
    "llvm-runtimes": ("llvm_runtimes.py", "llvm"),
    "cpython": ("cpython.py", "cpython", "libffi"),
    "cpython-free-threaded": ("cpython_free_threaded.py", "cpython", "libffi"),
}


def runtime_versions(name: str) -> list[str]:
    """Return the versions of a runtime that buildkit has sources for, oldest first."""
    return list(_sources()[_RECIPES[name][1]])


def check_home(context: Context) -> None:
    """Fail if the cache's path has a character that those makefiles cannot handle."""
    if re.search(r"[^\w./@+=~-]", str(context.home), re.ASCII):
        raise InputError(
            f"The makefiles of musl and Python cannot handle the path '{context.home}'.",
            "Set BUILDKIT_HOME to a path without spaces or accents.",
        )


def get_runtime(
    context: Context,
    name: str,
    version: str,
    variables: Mapping[str, str],
    *,
    built_with: object,
    finish: Callable[[Path], None],
) -> Path:
    """Return the folder with a runtime's files, and build it on first use.

    `variables` name its compilers, and `built_with` identifies them. `finish` edits a new folder.
    """
    check_home(context)
    file, archive, *others = _RECIPES[name]
    recipe = data_folder("recipes") / "runtimes" / file
    sources = [_sources()[archive][version], *(_sources()[each] for each in others)]
    imported = re.findall(r"(?m)^from (\w+) import", text := read_text(recipe))
    beside = filter(Path.is_file, (recipe.with_stem(module) for module in imported))
    pinned = f"{text}{''.join(map(read_text, beside))}{sources}"
    origin = Input("conan", f"runtime: {name}", name, version, sha256(pinned.encode()).hexdigest())
    context.ledger.record_built_in([origin])
    make = conda.program(context, "make")

    def fill(entry: Path) -> list[Input]:
        context.require_network(f"{name} {version} for musl")
        context.step(f"Building {name} {version} for musl, once", phase="building")
        with context.scratch() as scratch:
            env = process.clean_environment(link_cmake_and_ninja(scratch), make.parent, **variables)
            package = _conan_create(context, recipe, version, scratch, env)
            ignore = shutil.ignore_patterns("conaninfo.txt", "conanmanifest.txt")
            shutil.copytree(package, entry, symlinks=True, ignore=ignore, dirs_exist_ok=True)
        finish(entry)
        return [origin]

    return context.cached("toolchains", f"{name}-{version}-{fingerprint(origin, built_with)}", fill)


def _sources() -> dict[str, dict[str, dict[str, str]]]:
    return tomllib.loads(read_text(data_folder("recipes") / "runtimes/sources.toml"))


def _conan_create(
    context: Context, recipe: Path, version: str, scratch: Path, env: Mapping[str, str]
) -> Path:
    """Build a recipe in a Conan home of its own, and return the package's folder."""
    cache.hold(downloads := context.folder("downloads", "runtimes"))
    (profile := scratch / "profile").write_text(
        "[settings]\nos=Linux\narch=x86_64\n[conf]\n"
        f"tools.build:jobs={default_jobs(_MEMORY_MB)}\nuser.buildkit:apt_mirrors={apt_mirrors()!r}\n"
    )
    log = context.new_log(recipe.stem)
    private = {
        "CONAN_HOME": str(scratch / "conan"),
        "HOME": str(scratch),
        "TMPDIR": str(scratch),
        "NO_COLOR": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        "SOURCE_DATE_EPOCH": str(DEFAULT_EPOCH),
    }
    result = process.run(
        [
            *(*CONAN, "create", recipe, f"--version={version}", f"--profile:all={profile}"),
            *("--no-remote", f"--core-conf=core.sources:download_cache={downloads}"),
            *settings.conan_options(),
        ],
        env={**env, **private, **settings.environment(context), **process.import_environment()},
        cwd=scratch,
        log=log,
        on_line=context.output,
    )
    if result.ok:
        return next((scratch / "conan").glob("p/b/*/p"))
    if is_full_disk(result.output):
        raise full_disk(f" ({context.home})")
    if "All downloads from" in result.output:
        what, see_log = f"the source of {recipe.stem} {version}", f"The full log is {log}"
        raise diagnose(what, result.output, see_log) or UnavailableError(
            f"Cannot download {what}:\n{result.tail(3)}", see_log
        )
    raise BuildFailedError(
        f"Building {recipe.stem} {version} for musl failed:\n{result.tail()}",
        f"The full log is {log}",
    )
