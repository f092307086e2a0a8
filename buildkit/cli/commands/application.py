"""The commands for a whole application: its wheels in a folder, or in an enclave's image."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from buildkit.cli import options
from buildkit.cli.output import print_json, print_text, reporting_context
from buildkit.enclave.settings import BundleSettings
from buildkit.wheelhouse.settings import WheelhouseSettings

EXAMPLE = """
    buildkit wheelhouse -r requirements.txt --profile manylinux_2_17 --python 3.11 -o wheels
    buildkit wheelhouse lightgbm pandas --profile musllinux_1_2 --dry-run
    buildkit bundle -r requirements.txt --script train.py --include data
    buildkit bundle dist/catboost-*.whl --script train.py
    buildkit bundle -r requirements.txt --script serve.py --test-command "python ask.py"
"""


@options.with_options_of(WheelhouseSettings)
def wheelhouse_command(
    settings: WheelhouseSettings,
    offline: options.OfflineOption = False,
    require_sandbox: options.RequireSandboxOption = False,
    verbose: options.VerboseOption = False,
    output_format: options.FormatOption = options.Format.TEXT,
) -> None:
    """Gather an application's wheels, and test them together."""
    from buildkit.wheelhouse.pipeline import make_wheelhouse
    from buildkit.wheelhouse.summary import describe

    switches = {"offline": offline, "require_sandbox": require_sandbox, "verbose": verbose}
    with reporting_context(**switches) as context:
        house = make_wheelhouse(**vars(settings), context=context)
    if output_format is options.Format.JSON:
        print_json(**house.to_json())
    else:
        print_text(describe(house, Path(settings.output)))


@options.with_options_of(BundleSettings)
def bundle_command(
    settings: BundleSettings,
    run: Annotated[
        bool, typer.Option("--run", help="Build and run it with the installed Occlum or Gramine.")
    ] = False,
    verbose: Annotated[
        bool, typer.Option("-v", "--verbose", help="Show the script's output, and all warnings.")
    ] = False,
    offline: options.OfflineOption = False,
    require_sandbox: options.RequireSandboxOption = False,
    output_format: options.FormatOption = options.Format.TEXT,
) -> None:
    """Make an Occlum or Gramine image of wheels and a script."""
    from buildkit.enclave.checks import bundle_folder, check_runnable, is_installed, libos_for
    from buildkit.enclave.instance import run_instance
    from buildkit.enclave.pipeline import bundle_wheels
    from buildkit.target.load import load_profile

    profile = load_profile(settings.profile)
    libos = libos_for(profile)
    if run:
        check_runnable(libos, bundle_folder(settings.output))
    switches = {"offline": offline, "require_sandbox": require_sandbox, "verbose": verbose}
    with reporting_context(**switches) as context:
        bundle = bundle_wheels(**vars(replace(settings, profile=profile)), context=context)
        if is_installed(libos) and not run:
            context.note(
                f"{libos.title} is installed here: add --run to build and run the enclave."
            )
    if output_format is options.Format.JSON:
        print_json(**bundle.to_json())
    else:
        print_text(bundle.describe(verbose=verbose))
    if run:
        # With plain lines, since a progress bar would run through the enclave's own output.
        with reporting_context(**switches | {"verbose": True}) as context:
            raise typer.Exit(run_instance(bundle, context=context))
