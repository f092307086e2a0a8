from buildkit.cli.builds import Request, print_inputs, with_settings
from buildkit.cli.options import Format, FormatOption
from buildkit.cli.output import print_json

EXAMPLE = "buildkit fetch catboost --profile occlum --locked"


@with_settings()
def command(request: Request, output_format: FormatOption = Format.TEXT) -> None:
    """Download all that a build needs, for --offline.

    Give it the same source and options as the build.
    """
    from buildkit.builder.fetching import fetch_inputs

    with request.without_compiling().planned() as (context, plans):
        inputs = sorted({each for plan in plans for each in fetch_inputs(plan, context=context)})
    if output_format is Format.JSON:
        print_json(inputs=[vars(each) for each in inputs])
    else:
        print_inputs(inputs, "The cache has")
