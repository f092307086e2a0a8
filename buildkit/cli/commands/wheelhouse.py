from pathlib import Path
from typing import Annotated, Any

import typer

from buildkit.builder.settings import OPTIONS
from buildkit.cli import options
from buildkit.cli.commands.run import RequirementsOption
from buildkit.cli.output import print_json, print_text, reporting_context

EXAMPLE = """
    buildkit wheelhouse -r requirements.txt --profile manylinux_2_17 --python 3.11 -o wheels
    buildkit wheelhouse lightgbm pandas --profile musllinux_1_2 --dry-run
"""


def _option(usage: str, help: str) -> Any:
    *flags, metavar = usage.split()
    return typer.Option(*flags, metavar=metavar, help=help)


def _repeatable(usage: str, help: str) -> Any:
    return _option(usage, f"{help} Repeatable.")


def _as_for_one_build(name: str) -> Any:
    return typer.Option(OPTIONS[name].usage, help=OPTIONS[name].help)


def command(
    requirements: Annotated[
        list[str] | None,
        typer.Argument(metavar="[REQ...]", help="Requirements, wheels, sdists or projects."),
    ] = None,
    files: RequirementsOption = None,
    constraints: Annotated[
        list[str] | None, _repeatable("-c --constraint FILE", "Limit the versions, as in pip.")
    ] = None,
    profile: options.ProfileOption = options.DEFAULT_PROFILE,
    python: Annotated[
        str | None, _option("--python VERSION", "Default: the profile's, or buildkit's own.")
    ] = None,
    compute: options.ComputeOption = None,
    output: options.OutputOption = Path("wheelhouse"),
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and stop.")] = False,
    newest: Annotated[
        bool, typer.Option("--newest", help="Build a release rather than take an older wheel.")
    ] = False,
    build: Annotated[
        list[str] | None, _repeatable("--build NAME", "Build it, though it has a wheel.")
    ] = None,
    take: Annotated[
        list[str] | None, _repeatable("--take NAME", "Take its wheel, whatever the checks find.")
    ] = None,
    provided: Annotated[
        list[str] | None, _repeatable("--provided SONAME", "A library that the target has.")
    ] = None,
    ignore_hashes: Annotated[
        bool, typer.Option("--ignore-hashes", help="Keep only the versions of a hashed file.")
    ] = False,
    allow_missing_extensions: Annotated[
        bool, _as_for_one_build("allow_missing_extensions")
    ] = False,
    allow_host_compiler: Annotated[bool, _as_for_one_build("allow_host_compiler")] = False,
    allow_unpinned_downloads: Annotated[
        bool, _as_for_one_build("allow_unpinned_downloads")
    ] = False,
    test_command: Annotated[
        str | None, _option("--test-command CMD", "Run this on the target too.")
    ] = None,
    test_requirements: Annotated[
        list[str] | None, _repeatable("--with WHEEL|REQ", "Install this for that command.")
    ] = None,
    no_test: Annotated[bool, typer.Option("--no-test", help="Leave out the test.")] = False,
    jobs: Annotated[
        int | None, _option("-j --jobs N", "Default: what CPU and memory allow.")
    ] = None,
    upgrade: Annotated[bool, typer.Option("--upgrade", help="Choose the releases afresh.")] = False,
    locked: Annotated[
        bool, typer.Option("--locked", help="Make exactly what DIR/wheelhouse.json records.")
    ] = False,
    lock: Annotated[
        Path | None, _option("--lock-file FILE", "Follow this wheelhouse.json instead.")
    ] = None,
    offline: options.OfflineOption = False,
    require_sandbox: options.RequireSandboxOption = False,
    verbose: Annotated[
        bool, typer.Option("-v", "--verbose", help="Show the logs as they grow.")
    ] = False,
    output_format: options.FormatOption = options.Format.TEXT,
) -> None:
    """Gather an application's wheels, and test them together."""
    from buildkit.wheelhouse import make_wheelhouse
    from buildkit.wheelhouse.summary import describe

    switches = {"offline": offline, "require_sandbox": require_sandbox, "verbose": verbose}
    with reporting_context(**switches) as context:
        house = make_wheelhouse(
            requirements or (),
            profile,
            requirement_files=files or (),
            constraint_files=constraints or (),
            output=output,
            python=python,
            compute=options.joined(compute),
            newest=newest,
            build=build or (),
            take=take or (),
            provided=provided or (),
            ignore_hashes=ignore_hashes,
            allow_missing_extensions=allow_missing_extensions,
            allow_host_compiler=allow_host_compiler,
            allow_unpinned_downloads=allow_unpinned_downloads,
            test=not no_test,
            test_command=test_command,
            test_requirements=test_requirements or (),
            jobs=jobs,
            upgrade=upgrade,
            locked=locked,
            lock=lock,
            dry_run=dry_run,
            context=context,
        )
    if output_format is options.Format.JSON:
        print_json(**house.to_json())
    else:
        print_text(describe(house, output))
