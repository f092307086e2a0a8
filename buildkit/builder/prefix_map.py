"""Keeping the folders of the build machine out of what the compilers write."""

import os
from collections.abc import Sequence
from pathlib import Path

from buildkit.builder.plan import Workspace
from buildkit.builder.venv import Venv
from buildkit.core.context import Context
from buildkit.toolchain.toolchain import Toolchain, response_file

_DEPTHS = 6  # of folders inside the source from which a compiler is run


def path_flags(
    context: Context, workspace: Workspace, toolchain: Toolchain, venv: Venv, *, any_folder: bool
) -> tuple[str, ...]:
    """Give each folder a name that is the same on every machine.

    `any_folder` is for a backend that may run the compiler elsewhere than in the build folder.
    """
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
    places = [workspace.build]
    places += [workspace.tree.joinpath(*"_" * depth) for depth in range(_DEPTHS * any_folder)]
    maps = [
        f"{spelling}={name}"
        for folder, name in names.items()
        if folder and folder != Path("/")
        for spelling in _spellings(folder, context.home, places)
    ]
    # A batch includes its files from the build folder, which is absolute if ccache steps aside.
    from_build = workspace.build / os.path.relpath(workspace.tree, workspace.build)
    maps += [f"{workspace.build}=.", f"{from_build}=."]
    # In a file, so that another Python changes no command line, and Ninja rebuilds only its part.
    flags = [f"-ffile-prefix-map={each}" for each in maps]
    return (response_file(workspace.folder / "path-flags", flags),)


def _spellings(folder: Path, home: Path, places: Sequence[Path]) -> list[str]:
    """ccache hands the compiler the paths inside the home as relative ones."""
    outside = [at for at in places if folder.is_relative_to(home) and not at.is_relative_to(folder)]
    return [str(folder), *(os.path.relpath(folder, at) for at in outside)]
