from typing import TYPE_CHECKING

from buildkit.cli.builds import DryRunOption, Request, describe_checks, run_builds, with_settings
from buildkit.cli.options import DEFAULT_OUTPUT, Format, FormatOption, OutputOption

if TYPE_CHECKING:
    from buildkit.builder.outputs import BuiltWheel

EXAMPLE = """
    buildkit wheel xgboost --profile manylinux_2_17
    buildkit wheel ./my-project --profile cluster.toml --python 3.12 -v
"""


@with_settings(without=["as_library", "jar"])
def command(
    request: Request,
    output: OutputOption = DEFAULT_OUTPUT,
    dry_run: DryRunOption = False,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Build a wheel for the target, audit it and test it there."""
    from buildkit.builder.outputs.wheel import WheelOutput

    run_builds(request, WheelOutput(), output, output_format, dry_run, "wheels", _lines)


def _lines(wheel: "BuiltWheel") -> list[str]:
    return [*describe_checks(wheel), f"sha256: {wheel.sha256}", *wheel.timing.describe()]
