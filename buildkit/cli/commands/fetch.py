from buildkit.cli import planning
from buildkit.cli.options import ComputeOption, CudaOption, Format, FormatOption, joined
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
    jobs: planning.JobsOption = None,
    requirements: planning.WithOption = None,
    no_test: planning.NoTestOption = False,
    locked: planning.LockedOption = False,
    lock_file: planning.LockFileOption = None,
    conan_remote: planning.ConanRemoteOption = None,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Get all that 'wheel' needs with the same options, so that it can run with --offline."""
    from buildkit.builder.fetch import fetch_inputs

    with reporting_context() as context:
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
            jobs=jobs,
            test=not no_test,
            requirements=requirements or (),
            lock=planning.lock_to_use(locked, lock_file),
            conan_remote=conan_remote,
        )
        inputs = sorted({each for plan in plans for each in fetch_inputs(plan, context=context)})
    if output_format is Format.JSON:
        print_json(inputs=[vars(each) for each in inputs])
    else:
        planning.print_inputs(inputs, "The cache has")
