"""`buildkit run`: run a command in the target's sandbox."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from buildkit.cli.options import DEFAULT_PROFILE, OfflineOption, ProfileOption, RequireSandboxOption

EXAMPLE = "buildkit run --profile occlum --with numpy -- python train.py"

WithOption = Annotated[
    list[str] | None,
    typer.Option("--with", metavar="WHEEL|REQ", help="Install this too. Repeatable."),
]
RequirementsOption = Annotated[
    list[str] | None,
    typer.Option(
        "-r",
        "--requirement",
        metavar="FILE",
        help="A requirements file, pylock.toml or pyproject.toml. Repeatable.",
    ),
]
VersionOption = Annotated[
    str | None, typer.Option("--python", metavar="VERSION", help="Default: what the wheels allow.")
]


def command(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- CMD...", help="The command, such as: python train.py"),
    ] = None,
    profile: ProfileOption = DEFAULT_PROFILE,
    requirements: WithOption = None,
    files: RequirementsOption = None,
    python: VersionOption = None,
    offline: OfflineOption = False,
    require_sandbox: RequireSandboxOption = False,
) -> None:
    """Run a command from this folder in the target's sandbox."""
    from buildkit.cli.output import PlainLines
    from buildkit.core.context import Context
    from buildkit.sandbox.commands import run_in_sandbox

    # A progress bar would keep drawing over the command's own output.
    context = Context(listener=PlainLines(), offline=offline, require_sandbox=require_sandbox)
    wanted: Sequence[str | Path] = requirements or ()
    if files and arguments:
        from buildkit.wheelhouse import wheels_for

        wanted, python = wheels_for(
            files, profile, requirements=wanted, python=python, context=context
        )
    exit_code = run_in_sandbox(
        arguments or (), profile, requirements=wanted, python=python, context=context
    )
    raise typer.Exit(exit_code)
