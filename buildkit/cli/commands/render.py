from buildkit.cli import options
from buildkit.cli.output import print_json, print_text, reporting_context

EXAMPLE = "buildkit render --profile manylinux_2_17 -o toolchain"


def command(
    profile: options.ProfileOption = options.DEFAULT_PROFILE,
    output: options.OutputOption = options.DEFAULT_OUTPUT,
    compute: options.ComputeOption = None,
    cuda: options.CudaOption = None,
    offline: options.OfflineOption = False,
    output_format: options.FormatOption = options.Format.TEXT,
) -> None:
    """Write toolchain files for CMake, Conan, Meson and the shell."""
    from buildkit.toolchain.render import render_toolchain

    with reporting_context(offline=offline) as context:
        files = vars(
            render_toolchain(
                profile, output, compute=options.joined(compute), cuda=cuda, context=context
            )
        )
    if output_format is options.Format.JSON:
        print_json(files=files)
    else:
        print_text("\n".join(map(str, files.values())))
