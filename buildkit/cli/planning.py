"""The options of the commands that plan builds: wheel, build, fetch, lock and worker."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

import typer

from buildkit.cli.options import DEFAULT_PROFILE
from buildkit.cli.output import print_text
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.inputs import Input

if TYPE_CHECKING:
    from buildkit.builder.pipeline import BuildOptions
    from buildkit.builder.plan import Plan

DEFAULT_LOCK = Path("buildkit.lock")

SourceArgument = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE",
        help="A recipe (xgboost, xgboost==3.2.0, a recipe's folder), a project or an sdist.",
    ),
]
ProfilesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--profile", metavar="NAME|FILE", help="The target; see 'buildkit profiles'. Repeatable."
    ),
]
PythonsOption = Annotated[
    list[str] | None,
    typer.Option("--python", metavar="VERSION", help="Build for this Python. Repeatable."),
]
TreeOption = Annotated[
    Path | None,
    typer.Option("--source", metavar="PATH", help="A local tree or sdist for the recipe."),
]
JobsOption = Annotated[
    int | None,
    typer.Option("-j", "--jobs", metavar="N", help="Default: what CPU and memory allow."),
]
WithOption = Annotated[
    list[str] | None,
    typer.Option("--with", metavar="WHEEL|REQ", help="Install this for the test. Repeatable."),
]
NoTestOption = Annotated[bool, typer.Option("--no-test", help="Leave out the wheel's test.")]
LockedOption = Annotated[
    bool, typer.Option("--locked", help="Use exactly what the lock file pins, or refuse.")
]
LockFileOption = Annotated[
    Path | None,
    typer.Option("--lock-file", metavar="FILE", help=f"The lock file. Default: {DEFAULT_LOCK}"),
]
ConanRemoteOption = Annotated[
    str | None,
    typer.Option(
        metavar="URL", envvar="BUILDKIT_CONAN_REMOTE", help="Share Conan's binaries through this."
    ),
]
DefinesOption = Annotated[
    list[str] | None,
    typer.Option("-D", metavar="KEY=VALUE", help="Set a CMake variable. Repeatable."),
]
LibraryDirsOption = Annotated[
    list[Path] | None,
    typer.Option("-L", metavar="DIR", help="Find libraries to bundle here too. Repeatable."),
]
CompilerCacheOption = Annotated[
    str | None,
    typer.Option(
        metavar="URL", envvar="BUILDKIT_COMPILER_CACHE", help="A shared Redis or HTTP cache."
    ),
]
DistccOption = Annotated[
    str | None,
    typer.Option(
        metavar="HOST[:PORT][/JOBS],...", envvar="BUILDKIT_DISTCC", help="Compile on these too."
    ),
]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Print the plan and stop.")]
FeaturesOption = Annotated[
    list[str] | None,
    typer.Option("--feature", metavar="NAME", help="A feature of the recipe, such as cudnn."),
]
LibraryOption = Annotated[bool, typer.Option("--library", help="For 'build', and not 'wheel'.")]


def parse_defines(texts: Sequence[str] | None) -> dict[str, str]:
    return dict(map(_parse_define, texts or ()))


def _parse_define(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"-D {text} has no value.", f"Write -D {text}=VALUE.")
    return key.partition(":")[0], value  # CMake's KEY:TYPE=VALUE is accepted too


def lock_to_use(locked: bool, lock_file: Path | None) -> Path | None:
    """Naming a lock file means using it."""
    return lock_file or (DEFAULT_LOCK if locked else None)


def plan_each(
    source: str,
    profiles: Sequence[str] | None,
    pythons: Sequence[str] | None,
    context: Context,
    **options: Unpack["BuildOptions"],
) -> list["Plan"]:
    """A plan for each profile with each Python. Any mistake is refused before the first build."""
    from buildkit.builder.plan import plan_wheel

    versions: list[str | None] = [*(pythons or ())] or [None]
    plans: list[Plan] = []
    for profile in profiles or [DEFAULT_PROFILE]:
        for python in versions:
            options["python"] = python
            if (plan := plan_wheel(source, profile, context=context, **options)) not in plans:
                plans.append(plan)
    return plans


def print_inputs(inputs: Sequence[Input], verb: str) -> None:
    kinds = [each.kind for each in inputs]
    counts = ", ".join(f"{kind} {kinds.count(kind)}" for kind in dict.fromkeys(kinds))
    print_text(f"{verb} {len(inputs)} inputs: {counts}")
