"""The commands `lock`, `fetch` and `worker`, which prepare for a later build."""

import os
import shlex
from typing import Annotated

import typer

from buildkit.builder.servers import DISTCC_PORT
from buildkit.cli.builds import DEFAULT_LOCK, BuildRequest, print_inputs, with_settings
from buildkit.cli.options import Format, FormatOption
from buildkit.cli.output import print_json, print_text

EXAMPLE = """
    buildkit lock catboost --profile occlum
    buildkit lock catboost --profile occlum --upgrade
    buildkit fetch catboost --profile occlum --locked
    buildkit worker catboost --listen 10.0.0.5 --allow 10.0.0.0/24
"""


@with_settings(without=["locked"])
def lock_command(
    request: BuildRequest,
    upgrade: Annotated[
        bool, typer.Option("--upgrade", help="Keep every pin, and add only what is missing.")
    ] = False,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Pin all that a build needs, for --locked.

    Give it the same source and options as the build.
    """
    from buildkit.builder.api import lock_inputs

    path = request.settings[0].lock or DEFAULT_LOCK
    request = request.without_compiling().with_changes(lock=path if upgrade else None)
    with request.planned() as (context, plans):
        inputs = lock_inputs(plans, path, upgrade=upgrade, context=context)
    if output_format is Format.JSON:
        print_json(path=path, inputs=[vars(each) for each in inputs])
    else:
        print_inputs(inputs, f"{path} pins")


@with_settings()
def fetch_command(request: BuildRequest, output_format: FormatOption = Format.TEXT) -> None:
    """Download all that a build needs, for --offline.

    Give it the same source and options as the build.
    """
    from buildkit.builder.api import fetch_inputs

    with request.without_compiling().planned() as (context, plans):
        inputs = sorted({each for plan in plans for each in fetch_inputs(plan, context=context)})
    if output_format is Format.JSON:
        print_json(inputs=[vars(each) for each in inputs])
    else:
        print_inputs(inputs, "The cache has")


@with_settings(without=["jar"])
def worker_command(
    request: BuildRequest,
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

    request = request.without_compiling().with_changes(test=False, conan_remote=None)
    with request.planned(fetch=False) as (context, plans):
        setup = set_up_worker(plans, listen, allow, port, context=context)
        if os.geteuid() == 0:
            context.note(f"distccd gives up root, and must still be able to read {context.home}.")
    if output_format is Format.JSON:
        print_json(**vars(setup))
    else:
        print_text(f"# Install distcc and run this. Then build with: --distcc {setup.address}")
        print_text(shlex.join(setup.command))
