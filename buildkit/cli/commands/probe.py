from typing import Annotated

import typer

from buildkit.cli.commands.doctor import DaskOption, PythonOption, TimeoutOption
from buildkit.cli.options import Format, FormatOption
from buildkit.cli.output import print_json, print_text
from buildkit.core.errors import CheckFailedError, InputError

EXAMPLE = "buildkit probe > target.toml"


def command(
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE]...", help="Merge these earlier probes instead."),
    ] = None,
    script: Annotated[
        bool, typer.Option("--script", help="Print the probe as a POSIX shell script.")
    ] = False,
    dask: DaskOption = None,
    python: PythonOption = None,
    timeout: TimeoutOption = 60,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Describe this machine, or a whole cluster, as a profile."""
    from buildkit.cli.progress import PlainLines
    from buildkit.core.context import Context
    from buildkit.targets.merging import merge_profiles
    from buildkit.targets.probe import format_profile, probe_machine, probe_script

    given = {"FILE": files, "--script": script, "--dask": dask is not None, "--python": python}
    if len(modes := [name for name, value in given.items() if value]) > 1:
        raise InputError(f"{' and '.join(modes)} do not go together.", "Use one of them.")
    if script:
        typer.echo(probe_script(), nl=False)
        return
    context = Context(listener=PlainLines())
    failed = {}
    if dask is not None:
        from buildkit.doctor import probe_cluster

        cluster = probe_cluster(dask, timeout=timeout, context=context)
        profile, failed = cluster.profile, cluster.failed
    elif files:
        profile = merge_profiles(files, context=context)
    else:
        profile = probe_machine(python, timeout=timeout, context=context)
    if output_format is Format.JSON:
        print_json(profile=profile.model_dump(mode="json"), failed=failed)
    else:
        print_text(format_profile(profile).rstrip())
    if failed:
        raise typer.Exit(CheckFailedError.exit_code)
