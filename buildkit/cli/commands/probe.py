from pathlib import Path
from typing import Annotated

import typer

from buildkit.cli.commands.doctor import DaskOption, PythonOption, TimeoutOption
from buildkit.cli.options import Format, FormatOption
from buildkit.cli.output import print_json, print_text
from buildkit.core.errors import CheckFailedError, InputError

EXAMPLE = """
    buildkit probe > target.toml
    buildkit probe --image image.tar > target.toml
"""


def command(
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE]...", help="Merge these earlier probes instead."),
    ] = None,
    script: Annotated[
        bool, typer.Option("--script", help="Print the probe as a POSIX shell script.")
    ] = False,
    root: Annotated[
        Path | None, typer.Option("--root", metavar="DIR", help="Read this root file system.")
    ] = None,
    image: Annotated[
        Path | None,
        typer.Option("--image", metavar="FILE", help="Read what Docker, podman or buildah saved."),
    ] = None,
    dask: DaskOption = None,
    python: PythonOption = None,
    timeout: TimeoutOption = 60,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Describe this machine, a cluster or an image as a profile."""
    from buildkit.cli.output import PlainLines
    from buildkit.core.context import Context
    from buildkit.probe.machine import format_profile, merge_profiles, probe_machine, probe_script

    given: dict[str, object] = {"FILE": files, "--script": script, "--dask": dask is not None}
    given |= {"--root": root, "--image": image} if root or image else {"--python": python}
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
    elif place := root or image:
        from buildkit.probe.from_files import probe_image, probe_root

        profile = (probe_root if root else probe_image)(place, python, context=context)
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
