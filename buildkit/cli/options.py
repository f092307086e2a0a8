"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from buildkit.builder.settings import OPTIONS, RUN_OPTIONS
from buildkit.cli.completion import complete_profile


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


def _like_setting(name: str, **more: Any) -> Any:
    option = (OPTIONS | RUN_OPTIONS)[name]
    words = option.usage.split()
    metavar = None if option.is_switch else words.pop()
    return typer.Option(*words, metavar=metavar, help=option.help, **more)


DEFAULT_PROFILE = "host"
DEFAULT_OUTPUT = Path("dist")

ProfileOption = Annotated[str, _like_setting("profile", autocompletion=complete_profile)]
ComputeOption = Annotated[list[str] | None, _like_setting("compute")]
CudaOption = Annotated[str | None, _like_setting("cuda")]
OutputOption = Annotated[Path, _like_setting("output")]
FormatOption = Annotated[
    Format, typer.Option("--format", case_sensitive=False, help="How to print the result.")
]
OfflineOption = Annotated[bool, _like_setting("offline")]
RequireSandboxOption = Annotated[bool, _like_setting("require_sandbox")]


def joined(compute: list[str] | None) -> str | None:
    """--compute may be repeated."""
    return ",".join(compute) if compute else None
