"""The commands that take finished wheels to the target: test, run, wheelhouse and bundle."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from buildkit.bundle.settings import ENTRY_POINTS, BundleSettings
from buildkit.cli import options
from buildkit.cli.options import ClassPathOption, option
from buildkit.cli.output import print_error, print_result, reporting_context
from buildkit.core.errors import CheckFailedError
from buildkit.core.options import options_of
from buildkit.wheelhouse.settings import WheelhousesSettings

if TYPE_CHECKING:
    from buildkit.binary.wheel import Wheel

EXAMPLES = """
    buildkit test dist/xgboost-*.whl --profile manylinux_2_17
    buildkit test app.jar --class-path 'lib/*' --profile manylinux_2_17
    buildkit run --profile occlum --with numpy -- python train.py
    buildkit wheelhouse -r requirements.txt --profile manylinux_2_17 --python 3.11 -o wheels
    buildkit wheelhouse lightgbm pandas --profile musllinux_1_2 --dry-run
    buildkit wheelhouse -r uv.lock --profile rhel8 --profile musllinux_1_2 --python 3.12
    buildkit wheelhouse -r requirements.txt --profile rhel8 --upgrade-package numpy
    buildkit bundle -r requirements.txt --script serve.py --profile centos7 --as tar
    buildkit bundle -r requirements.txt --script train.py --include data
    buildkit bundle dist/catboost-*.whl --script train.py
    buildkit bundle -r requirements.txt --script serve.py --test-command "python ask.py"
"""


WithOption = Annotated[
    list[str] | None, option("--with WHEEL|REQ", "Install this too. Repeatable.")
]
RequirementsOption = Annotated[
    list[str] | None,
    option("-r --requirement FILE", "A requirements file, a lock or pyproject.toml. Repeatable."),
]
NoBackportOption = Annotated[
    bool, option("--no-backport", "With -r: don't adapt wheels for a newer glibc.")
]
VersionOption = Annotated[str | None, option("--python VERSION", "Default: what the wheels allow.")]


def test_command(
    files: Annotated[list[Path], option("FILE...", "A wheel, or one or more jars.")],
    profile: options.ProfileOption = options.DEFAULT_PROFILE,
    python: VersionOption = None,
    requirements: WithOption = None,
    requirement_files: RequirementsOption = None,
    no_backport: NoBackportOption = False,
    script: Annotated[
        Path | None, option("--script FILE", "Run this Python or Java file as the test.")
    ] = None,
    suite: Annotated[str, option("--suite NAME", "Another of the recipe's tests: dask.")] = "smoke",
    recipes: Annotated[
        list[Path] | None, option("--recipe DIR", "Your own recipe, with tests. Repeatable.")
    ] = None,
    class_path: ClassPathOption = None,
    java: Annotated[
        str | None, option("--java VERSION|PATH", "For a jar, the JVM. Default: 21.")
    ] = None,
    output_format: options.FormatOption = options.Format.TEXT,
    offline: options.OfflineOption = False,
    require_sandbox: options.RequireSandboxOption = False,
) -> None:
    """Test a wheel or a jar on the target's libc."""
    from buildkit.builder.test import smoke_test
    from buildkit.explain import explain_text
    from buildkit.explain.match import format_findings
    from buildkit.java.repair import is_jar

    file, *others = files
    with reporting_context(offline=offline, require_sandbox=require_sandbox) as reporting:
        context = replace(reporting, recipes=recipes or ())
        wanted = requirements or []
        # smoke_test refuses a jar's options for a wheel, so nothing is resolved for that case.
        if requirement_files and (is_jar(file) or not (others or class_path or java)):
            from buildkit.wheelhouse.pipeline import wheels_for

            own = [] if is_jar(file) else [file]
            wheels, python = wheels_for(
                requirement_files,
                profile,
                [*own, *wanted],
                python=python,
                backport=not no_backport,
                context=context,
            )
            wanted = list(map(str, wheels[len(own) :]))
        result = smoke_test(
            file,
            profile,
            script=script,
            suite=suite,
            python=python,
            requirements=wanted,
            class_path=[*others, *(class_path or ())],
            java=java,
            context=context,
        )
    findings = [] if result.passed else explain_text(result.output)
    explained = f"\n{format_findings(findings)}\n\n" if findings else ""
    text = f"{result.output.rstrip()}\n{explained}{result.summary}".lstrip("\n")
    fields = {"jar" if is_jar(file) else "wheel": file, **result.to_json()}
    print_result(output_format, text, **fields, findings=[each.to_json() for each in findings])
    if not result.passed:
        raise typer.Exit(CheckFailedError.exit_code)


def run_command(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- CMD...", help="The command, such as: python train.py"),
    ] = None,
    profile: options.ProfileOption = options.DEFAULT_PROFILE,
    requirements: WithOption = None,
    files: RequirementsOption = None,
    no_backport: NoBackportOption = False,
    python: VersionOption = None,
    offline: options.OfflineOption = False,
    require_sandbox: options.RequireSandboxOption = False,
) -> None:
    """Run a command from this folder in the target's sandbox."""
    from buildkit.sandbox.commands import run_in_sandbox
    from buildkit.sandbox.install import as_whole_set

    # A progress bar would keep drawing over the command's own output.
    with reporting_context(offline=offline, require_sandbox=require_sandbox, bar=False) as context:
        wanted: Sequence[str | Wheel] = requirements or ()
        if files and arguments:
            from buildkit.wheelhouse.pipeline import wheels_for

            wheels, python = wheels_for(
                files,
                profile,
                requirements or (),
                python=python,
                backport=not no_backport,
                context=context,
            )
            wanted = as_whole_set(wheels)
        exit_code = run_in_sandbox(
            arguments or (), profile, requirements=wanted, python=python, context=context
        )
    raise typer.Exit(exit_code)


def _project_defaults(
    command: str, settings_class: type[Any], *rivals: Sequence[str]
) -> Callable[[Collection[str]], dict[str, Any]]:
    """Return a reader of [tool.buildkit.COMMAND]. An option replaces all that it is a rival of."""

    def read(given: Collection[str]) -> dict[str, Any]:
        from buildkit.core.pyproject import Pyproject

        if not Pyproject.in_folder(Path()).table("tool", "buildkit"):  # spares slow imports
            return {}
        from buildkit.builder.source.project_settings import command_options

        stated = command_options(Path(), command, options_of(settings_class))
        replaced = {name for each in rivals if {*each} & {*given} for name in each}
        return {name: value for name, value in stated.items() if name not in replaced}

    return read


_TESTS, _UPGRADES = ("test", "test_command"), ("upgrade", "upgrade_packages")


@options.with_options_of(
    WheelhousesSettings,
    _project_defaults("wheelhouse", WheelhousesSettings, _TESTS, (*_UPGRADES, "locked")),
)
def wheelhouse_command(
    settings: WheelhousesSettings,
    offline: options.OfflineOption = False,
    require_sandbox: options.RequireSandboxOption = False,
    verbose: options.VerboseOption = False,
    output_format: options.FormatOption = options.Format.TEXT,
) -> None:
    """Gather an application's wheels, and test them together."""
    from buildkit.wheelhouse.pipeline import make_wheelhouses
    from buildkit.wheelhouse.summary import describe_one, describe_several

    switches = {"offline": offline, "require_sandbox": require_sandbox, "verbose": verbose}
    with reporting_context(**switches) as context:
        houses = make_wheelhouses(**vars(settings), context=context)
    output = Path(settings.output)
    if len(houses.targets) == 1 and not houses.failures:
        (house,) = houses.targets.values()
        shown_as = output / house.folder.relative_to(output.resolve())
        print_result(output_format, describe_one(house, shown_as), **house.to_json())
        return
    for name, error in houses.failures.items():
        print_error(type(error)(f"{name}: {error.cause}", error.cure))
    print_result(output_format, describe_several(houses, output), **houses.to_json())
    for error in houses.failures.values():
        raise typer.Exit(error.exit_code)


@options.with_options_of(
    BundleSettings, _project_defaults("bundle", BundleSettings, ENTRY_POINTS, _TESTS, _UPGRADES)
)
def bundle_command(
    settings: BundleSettings,
    run: Annotated[
        bool, option("--run", "Build and run it with the installed Occlum or Gramine.")
    ] = False,
    verbose: Annotated[
        bool, option("-v --verbose", "Show the script's output, and all warnings.")
    ] = False,
    offline: options.OfflineOption = False,
    require_sandbox: options.RequireSandboxOption = False,
    output_format: options.FormatOption = options.Format.TEXT,
) -> None:
    """Make a runnable folder, an image or an enclave."""
    from buildkit.bundle.checks import bundle_folder, check_runnable, is_installed, libos_for
    from buildkit.bundle.instance import run_instance
    from buildkit.bundle.pipeline import bundle_wheels
    from buildkit.target.load import load_profile

    if run := run and not settings.dry_run:
        libos = libos_for(load_profile(settings.profile or "occlum"))
        check_runnable(libos, bundle_folder(settings.output))
    switches = {"offline": offline, "require_sandbox": require_sandbox, "verbose": verbose}
    with reporting_context(**switches) as context:
        bundle = bundle_wheels(**vars(settings), context=context)
        if bundle.run_options and is_installed(libos := bundle.run_options.libos) and not run:
            context.note(
                f"{libos.title} is installed here: add --run to build and run the enclave."
            )
    print_result(output_format, bundle.describe(verbose=verbose), **bundle.to_json())
    if run:
        # With plain lines, since a progress bar would run through the enclave's own output.
        with reporting_context(**switches | {"verbose": True}) as context:
            raise typer.Exit(run_instance(bundle, context=context))
