from typing import Annotated

import typer

from buildkit.cli.builds import DEFAULT_LOCK, Request, print_inputs, with_settings
from buildkit.cli.options import Format, FormatOption
from buildkit.cli.output import print_json

EXAMPLE = """
    buildkit lock catboost --profile occlum
    buildkit lock catboost --profile occlum --upgrade
"""


@with_settings(without=["locked"])
def command(
    request: Request,
    upgrade: Annotated[
        bool, typer.Option("--upgrade", help="Keep every pin, and add only what is missing.")
    ] = False,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Pin all that a build needs, for --locked.

    Give it the same source and options as the build.
    """
    from buildkit.builder.fetching import lock_inputs

    path = request.settings[0].lock or DEFAULT_LOCK
    request = request.without_compiling().but(lock=path if upgrade else None)
    with request.planned() as (context, plans):
        inputs = lock_inputs(plans, path, upgrade=upgrade, context=context)
    if output_format is Format.JSON:
        print_json(path=path, inputs=[vars(each) for each in inputs])
    else:
        print_inputs(inputs, f"{path} pins")
