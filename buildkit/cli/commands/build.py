from typing import Annotated

import typer

from buildkit.cli import planning
from buildkit.cli.commands.audit import ProvidedOption
from buildkit.cli.describing import describe_checks, describe_plan
from buildkit.cli.options import (
    DEFAULT_OUTPUT,
    DEFAULT_PROFILE,
    ComputeOption,
    CudaOption,
    Format,
    FormatOption,
    OfflineOption,
    OutputOption,
    ProfileOption,
    RequireSandboxOption,
    joined,
)
from buildkit.cli.output import print_json, print_text
from buildkit.cli.progress import reporting_context


def command(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A recipe, or a CMake project's folder.")
    ],
    profile: ProfileOption = DEFAULT_PROFILE,
    output: OutputOption = DEFAULT_OUTPUT,
    tree: planning.TreeOption = None,
    compute: ComputeOption = None,
    cuda: CudaOption = None,
    features: planning.FeaturesOption = None,
    jobs: planning.JobsOption = None,
    defines: planning.DefinesOption = None,
    library_dirs: planning.LibraryDirsOption = None,
    provided: ProvidedOption = None,
    requirements: planning.WithOption = None,
    no_test: planning.NoTestOption = False,
    run_next: Annotated[
        bool,
        typer.Option("--run-next", "--maven", help="Also run the step that follows, such as mvn."),
    ] = False,
    compiler_cache: planning.CompilerCacheOption = None,
    distcc: planning.DistccOption = None,
    locked: planning.LockedOption = False,
    lock_file: planning.LockFileOption = None,
    dry_run: planning.DryRunOption = False,
    offline: OfflineOption = False,
    require_sandbox: RequireSandboxOption = False,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Build a native library with no wheel, audit it, and load it on the target's libc."""
    from buildkit.builder.library.publishing import build_library
    from buildkit.builder.pipeline import BuildOptions
    from buildkit.builder.plan import plan_wheel

    options = BuildOptions(
        as_library=True,
        tree=tree,
        compute=joined(compute),
        cuda=cuda,
        features=features or (),
        jobs=jobs,
        defines=planning.parse_defines(defines),
        library_dirs=library_dirs or (),
        provided=provided or (),
        requirements=requirements or (),
        test=not no_test,
        compiler_cache=compiler_cache,
        distcc=distcc,
        lock=planning.lock_to_use(locked, lock_file),
    )
    with reporting_context(offline=offline, require_sandbox=require_sandbox) as context:
        if dry_run:
            plan = plan_wheel(source, profile, context=context, **options)
        else:
            built = build_library(
                source, profile, output=output, run_next=run_next, context=context, **options
            )
    if dry_run and output_format is Format.JSON:
        print_json(plans=[plan.to_json()])
    elif dry_run:
        print_text(describe_plan(plan))
    elif output_format is Format.JSON:
        print_json(libraries=[built.to_json()])
    else:
        lines = [*describe_checks(built.build), *built.build.timing.describe()]
        if built.products:
            lines += [f"made and audited: {each.path}" for each in built.products.artifacts]
        elif built.next_command:
            lines += [f"next: {built.next_command}"]
        print_text("\n  ".join([str(built.path), *lines]))
