import os
import shlex
from typing import Annotated

import typer

from buildkit.builder.servers import DISTCC_PORT
from buildkit.cli.builds import Request, with_settings
from buildkit.cli.options import Format, FormatOption
from buildkit.cli.output import print_json, print_text

EXAMPLE = "buildkit worker catboost --listen 10.0.0.5 --allow 10.0.0.0/24"


@with_settings(without=["jar"])
def command(
    request: Request,
    listen: Annotated[str, typer.Option(metavar="IP", help="This machine's address.")],
    allow: Annotated[str, typer.Option(metavar="NETWORK", help="The clients, as in 10.0.0.0/24.")],
    port: Annotated[
        int, typer.Option(metavar="N", min=1, max=65535, help="The port to listen on.")
    ] = DISTCC_PORT,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Set this machine up to compile for others.

    Give it the same source and options as the build. It fetches the compilers, and prints the
    command that starts distccd.
    """
    from buildkit.builder.cache.distcc import set_up_worker

    request = request.without_compiling().but(test=False, conan_remote=None)
    with request.planned() as (context, plans):
        setup = set_up_worker(plans, listen, allow, port, context=context)
        if os.geteuid() == 0:
            context.note(f"distccd gives up root, and must still be able to read {context.home}.")
    if output_format is Format.JSON:
        print_json(**vars(setup))
    else:
        print_text(f"# Install distcc and run this. Then build with: --distcc {setup.address}")
        print_text(shlex.join(setup.command))
