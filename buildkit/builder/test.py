"""Test a wheel or a jar on the target, and fetch a build's test packages before it compiles."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from buildkit.builder.drivers.library import nvidia_requirements
from buildkit.builder.inputs import fetch_source, record_test_wheels
from buildkit.builder.plan import Plan
from buildkit.builder.source.archives import unpack
from buildkit.builder.source.project import Project, stated_identity
from buildkit.core.context import Context
from buildkit.core.errors import InputError, UnavailableError, suggest
from buildkit.core.redaction import mask
from buildkit.java.repair import is_jar
from buildkit.java.test import smoke_test_jar
from buildkit.recipe.catalog import recipe_for_distribution, suites_of
from buildkit.repair.wheel import pack_new
from buildkit.sandbox.commands import PROJECT, Command, run_test_command
from buildkit.sandbox.sandbox import OldMuslError, fetch_sandbox
from buildkit.sandbox.test import SmokeResult, raise_if_failed, run_smoke_test
from buildkit.target.profile import ProfileRef

DEFAULT_SUITE = "smoke"


def smoke_test(
    wheel: Path | str,
    profile: ProfileRef = "host",
    *,
    script: Path | None = None,
    suite: str = DEFAULT_SUITE,
    python: str | None = None,
    requirements: Sequence[str] = (),
    class_path: Sequence[Path | str] = (),
    java: str | Path | None = None,
    context: Context | None = None,
) -> SmokeResult:
    """Install a wheel in the target's sandbox, and run `script`, its recipe's test or an import.

    `suite` names another test of the recipe's, such as xgboost's `dask`. A jar goes to
    `smoke_test_jar`, with `class_path` and `java`.
    """
    if is_jar(wheel := Path(wheel)):
        if suite.lower() != DEFAULT_SUITE:
            raise InputError("A jar has no suites.", "Run your own test with --script.")
        return smoke_test_jar(
            wheel,
            profile,
            class_path=class_path,
            script=script,
            java=java,
            requirements=requirements,
            python=python,
            context=context,
        )
    if class_path or java:
        raise InputError(
            f"{wheel} is no jar, and only one wheel is tested at a time.",
            "Add what it needs with --with, and leave out --class-path and --java.",
        )
    context = context or Context()
    recipe = recipe_for_distribution(wheel.name.partition("-")[0], context.recipes)
    if suite.lower() != DEFAULT_SUITE:
        if script:
            raise InputError("Both a suite and a script were named.", "Leave one of them out.")
        if not (chosen := (suites := suites_of(recipe)).get(suite.lower())):
            raise InputError(
                f"There is no suite '{suite}' for {wheel.name}.",
                f"{suggest(suite, [DEFAULT_SUITE, *suites])} Or run your own test with --script.",
            )
        script, requirements = chosen.script, [*chosen.requirements, *requirements]
    elif script is None and recipe:
        script = recipe.smoke_test
    return run_smoke_test(
        wheel, profile, script=script, python=python, requirements=requirements, context=context
    )


def fetch_for_test(
    context: Context, plan: Plan, project: Project, dependencies: Sequence[str], *, whole: bool
) -> None:
    """Put into the cache all that the test of a wheel needs, before that wheel is built.

    `whole` adds NVIDIA's large packages, which the test needs only if the wheel links them.
    """
    record_test_wheels(context, plan)
    requests = [*plan.requirements, *(nvidia_requirements(plan) if plan.packs_library else ())]
    with context.scratch() as scratch:
        if (requests or dependencies) and (identity := stated_identity(project)):
            # An empty wheel stands for the project, which one of those packages may require.
            empty = pack_new(scratch / "tree", *identity, "any", dependencies, scratch)
            requests.append(str(empty))
        target, cuda = (plan.profile, plan.python), whole and bool(plan.cuda)
        fetch_sandbox(context, *target, dependencies, requests, may_link_cuda=cuda)


def check_testable(
    context: Context, plan: Plan, project: Project, dependencies: Sequence[str]
) -> None:
    """Fail if the test's packages cannot be had, before any time is spent on compiling."""
    try:
        aside = replace(context, ledger=context.ledger.aside())
        fetch_for_test(aside, plan, project, dependencies, whole=False)
    except (UnavailableError, OldMuslError) as error:
        # With its version unknown, nothing stood for the project, which a package may require.
        involved = error.projects if isinstance(error, UnavailableError) else ()
        if canonicalize_name(plan.recipe.name) in involved and not stated_identity(project):
            return
        fix = f"{error.cure}\nOnly the test needs this; --no-test gives the wheel untested."
        raise type(error)(error.cause, fix) from error


def run_test(context: Context, plan: Plan, wheel: Path, log: Path) -> SmokeResult:
    """Run the plan's test on a wheel that has been built, log it, and raise if it fails."""
    record_test_wheels(context, plan)
    try:
        if plan.test_command:
            result = _run_command(context, plan, plan.test_command, wheel)
        else:
            result = run_smoke_test(
                wheel,
                plan.profile,
                script=_recipe_script(plan),
                python=plan.python,
                requirements=plan.requirements,
                title=plan.recipe.name if plan.as_library else None,
                context=context,
            )
    except UnavailableError as error:
        fix = f"{error.cure}\nThe build itself succeeded; --no-test gives the wheel untested."
        raise UnavailableError(error.cause, fix) from error
    result = replace(result, output=mask(result.output, plan.settings.secrets))
    result.log_to(context, log)
    fixes = [f"To look into it, use 'buildkit run --with' on {wheel}", f"The full log is {log}"]
    if plan.test_command and not plan.test_command.needs_project:
        fixes.insert(0, f"The command starts in an empty folder; {PROJECT} is the project's.")
    name = "The library's test" if plan.as_library else "The wheel's test"
    raise_if_failed({name: result}, *fixes)
    return result


def _run_command(context: Context, plan: Plan, command: Command, wheel: Path) -> SmokeResult:
    """Run a test command on the original source. The build's copy may hold compiled modules."""
    with context.scratch() as scratch:
        project = None
        if command.needs_project:
            origin = fetch_source(replace(context, listener=None), plan)
            tree = origin if origin.is_dir() else unpack(origin, scratch / "tree")
            project = plan.find_project(tree, origin).folder
        return run_test_command(
            command,
            plan.profile,
            requirements=[wheel, *plan.requirements],
            project=project,
            python=plan.python,
            context=context,
        )


def _recipe_script(plan: Plan) -> Path | None:
    recipe = plan.recipe
    if plan.as_library and recipe.wheel != "library":  # the recipe's own is for its Python package
        return recipe.library.smoke_test if recipe.library else None
    return recipe.smoke_test
