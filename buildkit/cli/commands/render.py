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
    joined,
)
from buildkit.cli.output import print_json, print_text
from buildkit.cli.progress import reporting_context

EXAMPLE = "buildkit render --profile manylinux_2_17 -o toolchain"


def command(
    profile: ProfileOption = DEFAULT_PROFILE,
    output: OutputOption = DEFAULT_OUTPUT,
    compute: ComputeOption = None,
    cuda: CudaOption = None,
    offline: OfflineOption = False,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """Write toolchain files for CMake, Conan and the shell."""
    from buildkit.toolchain.render import render_toolchain

    with reporting_context(offline=offline) as context:
        files = vars(
            render_toolchain(profile, output, compute=joined(compute), cuda=cuda, context=context)
        )
    if output_format is Format.JSON:
        print_json(files=files)
    else:
        print_text("\n".join(map(str, files.values())))
