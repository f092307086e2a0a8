from pathlib import Path
from typing import Annotated

import typer

from buildkit.builder.settings import parse_environment
from buildkit.cli import options
from buildkit.cli.commands.run import RequirementsOption, VersionOption, WithOption
from buildkit.cli.output import print_json, print_text, reporting_context

EXAMPLE = """
    buildkit bundle -r requirements.txt --script train.py --include data
    buildkit bundle dist/catboost-*.whl --script train.py
    buildkit bundle -r requirements.txt --script serve.py --test-command "python ask.py"
"""


def command(
    wheels: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[WHEEL...]", help="Wheels to install, or a wheelhouse."),
    ] = None,
    files: RequirementsOption = None,
    profile: options.ProfileOption = "occlum",
    output: options.OutputOption = options.DEFAULT_OUTPUT,
    script: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The application. Default: the recipe's smoke test."),
    ] = None,
    arguments: Annotated[
        list[str] | None,
        typer.Option("--arg", metavar="ARG", help="An argument for the script. Repeatable."),
    ] = None,
    variables: Annotated[
        list[str] | None,
        typer.Option("--env", metavar="KEY=VALUE", help="Set this in the enclave. Repeatable."),
    ] = None,
    host_variables: Annotated[
        list[str] | None,
        typer.Option("--host-env", metavar="NAME", help="Let the host pass this in. Repeatable."),
    ] = None,
    test_command: Annotated[
        str | None,
        typer.Option(metavar="CMD", help="For a service: run this beside it, and then stop it."),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="The limit for each run. Default: an hour."),
    ] = None,
    includes: Annotated[
        list[Path] | None,
        typer.Option("--include", metavar="PATH", help="Copy this into /app. Repeatable."),
    ] = None,
    requirements: WithOption = None,
    python: VersionOption = None,
    threads: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The cap for OpenMP and OpenBLAS.")
    ] = None,
    headroom: Annotated[
        float, typer.Option(metavar="FACTOR", help="The limits, over the measured peak.")
    ] = 2,
    memory: Annotated[
        int | None, typer.Option(metavar="MB", min=1, help="Use this memory limit instead.")
    ] = None,
    like: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use exactly what this bundle.json pins.")
    ] = None,
    upgrade: Annotated[
        bool, typer.Option("--upgrade", help="With --like: keep every pin, and add what it lacks.")
    ] = False,
    debug: Annotated[
        bool, typer.Option("--debug", help="Let a debugger, and so the host, read its memory.")
    ] = False,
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
    from buildkit.enclave import bundle_wheels, run_instance
    from buildkit.enclave.request import bundle_folder, check_runnable, is_installed, libos_for
    from buildkit.target.load import load_profile

    target = load_profile(profile)
    if run:
        check_runnable(libos_for(target), bundle_folder(output))
    switches = {"offline": offline, "require_sandbox": require_sandbox, "verbose": verbose}
    with reporting_context(**switches) as context:
        bundle = bundle_wheels(
            wheels or (),
            target,
            output=output,
            script=script,
            arguments=arguments or (),
            environment=parse_environment(variables or ()),
            test_command=test_command,
            timeout=timeout,
            includes=includes or (),
            requirements=requirements or (),
            requirement_files=files or (),
            python=python,
            threads=threads,
            headroom=headroom,
            memory_mb=memory,
            like=like,
            upgrade=upgrade,
            host_variables=host_variables or (),
            debug=debug,
            context=context,
        )
        if is_installed(libos := libos_for(target)) and not run:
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
