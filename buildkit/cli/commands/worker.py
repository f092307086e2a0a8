import os
import shlex
from typing import Annotated

import typer

from buildkit.builder.speed.servers import DISTCC_PORT
from buildkit.cli import planning
from buildkit.cli.options import DEFAULT_PROFILE, Format, FormatOption, ProfileOption
from buildkit.cli.output import print_json, print_text
from buildkit.cli.progress import reporting_context


def command(
    source: planning.SourceArgument,
    listen: Annotated[str, typer.Option(metavar="IP", help="This machine's address.")],
    allow: Annotated[str, typer.Option(metavar="NETWORK", help="The clients, as in 10.0.0.0/24.")],
    port: Annotated[int, typer.Option(metavar="N", min=1, max=65535)] = DISTCC_PORT,
    profile: ProfileOption = DEFAULT_PROFILE,
    pythons: planning.PythonsOption = None,
    jobs: planning.JobsOption = None,
    locked: planning.LockedOption = False,
    lock_file: planning.LockFileOption = None,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Fetch a build's compilers to this machine, and print the command that makes it a worker."""
    from buildkit.builder.speed.distcc import set_up_worker

    with reporting_context() as context:
        lock = planning.lock_to_use(locked, lock_file)
        plan, *_ = planning.plan_each(
            source, [profile], pythons, context, jobs=jobs, test=False, lock=lock
        )
        setup = set_up_worker(plan, listen, allow, port, context=context)
        if os.geteuid() == 0:
            context.note(f"distccd gives up root, and must still be able to read {context.home}.")
    if output_format is Format.JSON:
        print_json(**vars(setup))
    else:
        print_text(f"# Install distcc and run this. Then build with: --distcc {setup.address}")
        print_text(shlex.join(setup.command))
