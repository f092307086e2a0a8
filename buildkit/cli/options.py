"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from buildkit.builder.settings import OPTIONS
from buildkit.cli.completion import complete_profile


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


def _like_setting(name: str, **more: Any) -> Any:
    *flags, metavar = OPTIONS[name].usage.split()
    return typer.Option(*flags, metavar=metavar, help=OPTIONS[name].help, **more)


DEFAULT_PROFILE = "host"
DEFAULT_OUTPUT = Path("dist")

ProfileOption = Annotated[str, _like_setting("profile", autocompletion=complete_profile)]
ComputeOption = Annotated[list[str] | None, _like_setting("compute")]
CudaOption = Annotated[str | None, _like_setting("cuda")]
OutputOption = Annotated[
    Path, typer.Option("-o", "--output", metavar="DIR", help="The folder for the results.")
]
FormatOption = Annotated[
    Format, typer.Option("--format", case_sensitive=False, help="How to print the result.")
]
OfflineOption = Annotated[
    bool, typer.Option("--offline", help="Use only what is already in the cache.")
]
RequireSandboxOption = Annotated[
    bool, typer.Option("--require-sandbox", help="Fail where only the weaker check is possible.")
]


def joined(compute: list[str] | None) -> str | None:
    """--compute may be repeated."""
    return ",".join(compute) if compute else None
