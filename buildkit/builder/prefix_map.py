"""Keeping the folders of the build machine out of what the compilers write."""

import os
from pathlib import Path

from buildkit.builder.plan import Workspace
from buildkit.builder.venv import Venv
from buildkit.core.context import Context
from buildkit.toolchain.toolchain import Toolchain, response_file


def path_flags(
    context: Context, workspace: Workspace, toolchain: Toolchain, venv: Venv
) -> tuple[str, ...]:
    """Give each folder a name that is the same on every machine."""
    if not toolchain.compilers.maps_paths:
        context.warn("This compiler is too old to keep the build's paths out of the wheel.")
        return ()
    # The last match wins, so the widest come first.
    names = {
        context.home: "buildkit",
        toolchain.sysroot.root: "sysroot",
        toolchain.compilers.prefix: "toolchain",
        toolchain.cuda.root if toolchain.cuda else None: "cuda",
        venv.base.prefix: "python",
        (venv.target or venv.base).prefix: "python",
        venv.prefix: "environment",
        workspace.folder: "work",
        workspace.tree: ".",
    }
    maps = [
        f"{spelling}={name}"
        for folder, name in names.items()
        if folder and folder != Path("/")
        for spelling in _spellings(folder, context.home, workspace.build)
    ]
    # A batch includes its files from the build folder, which is absolute if ccache steps aside.
    from_build = workspace.build / os.path.relpath(workspace.tree, workspace.build)
    maps += [f"{workspace.build}=.", f"{from_build}=."]
    # In a file, so that another Python changes no command line, and Ninja rebuilds only its part.
    flags = [f"-ffile-prefix-map={each}" for each in maps]
    return (response_file(workspace.folder / "path-flags", flags),)


def _spellings(folder: Path, home: Path, build: Path) -> list[str]:
    """ccache hands the compiler the paths inside the home as relative ones."""
    is_rewritten = folder.is_relative_to(home) and not build.is_relative_to(folder)
    return [str(folder), os.path.relpath(folder, build)] if is_rewritten else [str(folder)]
