"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from buildkit.builder.settings import OPTIONS
from buildkit.cli.completion import complete_profile


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


DEFAULT_PROFILE = "host"
DEFAULT_OUTPUT = Path("dist")

ProfileOption = Annotated[
    str,
    typer.Option(
        "--profile",
        metavar="NAME|FILE",
        help=OPTIONS["profile"].help,
        autocompletion=complete_profile,
    ),
]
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
ComputeOption = Annotated[
    list[str] | None,
    typer.Option("--compute", metavar="GPUS", help=OPTIONS["compute"].help),
]
CudaOption = Annotated[
    str | None,
    typer.Option("--cuda", metavar="VERSION|PATH", help=OPTIONS["cuda"].help),
]


def joined(compute: list[str] | None) -> str | None:
    """--compute may be repeated."""
    return ",".join(compute) if compute else None
