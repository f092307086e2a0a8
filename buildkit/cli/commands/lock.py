from typing import Annotated

import typer

from buildkit.cli import planning
from buildkit.cli.options import (
    ComputeOption,
    CudaOption,
    Format,
    FormatOption,
    OfflineOption,
    joined,
)
from buildkit.cli.output import print_json
from buildkit.cli.progress import reporting_context


def command(
    source: planning.SourceArgument,
    profiles: planning.ProfilesOption = None,
    tree: planning.TreeOption = None,
    pythons: planning.PythonsOption = None,
    compute: ComputeOption = None,
    cuda: CudaOption = None,
    features: planning.FeaturesOption = None,
    as_library: planning.LibraryOption = False,
    requirements: planning.WithOption = None,
    no_test: planning.NoTestOption = False,
    lock_file: planning.LockFileOption = None,
    upgrade: Annotated[
        bool, typer.Option("--upgrade", help="Keep every pin, and add only what is missing.")
    ] = False,
    offline: OfflineOption = False,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Fetch all that 'wheel' needs with the same options, and pin it for --locked."""
    from buildkit.builder.fetch import lock_inputs

    path = lock_file or planning.DEFAULT_LOCK
    with reporting_context(offline=offline) as context:
        plans = planning.plan_each(
            source,
            profiles,
            pythons,
            context,
            tree=tree,
            compute=joined(compute),
            cuda=cuda,
            features=features or (),
            as_library=as_library,
            test=not no_test,
            requirements=requirements or (),
        )
        inputs = lock_inputs(plans, path, upgrade=upgrade, context=context)
    if output_format is Format.JSON:
        print_json(path=path, inputs=[vars(each) for each in inputs])
    else:
        planning.print_inputs(inputs, f"{path} pins")
