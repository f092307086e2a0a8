"""Testing a wheel on the target, and getting what that needs before the wheel exists."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from textwrap import indent

from packaging.utils import canonicalize_name

from buildkit.binary.demangle import demangle
from buildkit.builder.drivers.library import nvidia_requirements
from buildkit.builder.inputs import fetch_source, record_test_wheels
from buildkit.builder.plan import Plan
from buildkit.builder.runner import mask
from buildkit.builder.source.archives import unpack
from buildkit.builder.source.project import Project, stated_identity
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError, InputError, UnavailableError, suggest
from buildkit.core.redaction import redact
from buildkit.explain.failures import known_cures
from buildkit.recipe.catalog import recipe_for_distribution, suites_of
from buildkit.repair.wheel import pack_new
from buildkit.sandbox import SmokeResult, fetch_sandbox, run_smoke_test
from buildkit.sandbox.commands import PROJECT, Command, run_test_command
from buildkit.sandbox.sandbox import OldMuslError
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
    context: Context | None = None,
) -> SmokeResult:
    """Install a wheel in the target's sandbox, and run `script`, its recipe's test or an import.

    `suite` names another test of the recipe's, such as xgboost's `dask`.
    """
    wheel = Path(wheel)
    recipe = recipe_for_distribution(wheel.name.partition("-")[0])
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
    """`whole` adds NVIDIA's large packages, which the test needs only if the wheel links them."""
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
    try:
        aside = replace(context, ledger=context.ledger.aside())
        fetch_for_test(aside, plan, project, dependencies, whole=False)
    except (UnavailableError, OldMuslError) as error:
        # With its version unknown, nothing stood for the project, which a package may require.
        required = rf"\bdepends?\s+on\s+{canonicalize_name(plan.recipe.name)}(?![\w-])"
        if re.search(required, error.cause) and not stated_identity(project):
            return
        cure = f"{error.cure}\nOnly the test needs this; --no-test gives the wheel untested."
        raise type(error)(error.cause, cure) from error


def run_test(context: Context, plan: Plan, wheel: Path, log: Path) -> SmokeResult:
    record_test_wheels(context, plan)
    try:
        if plan.test_command:
            result = _run_command(context, plan, plan.test_command, wheel)
        else:
            result = run_smoke_test(
                wheel,
                plan.profile,
                script=_script(plan),
                python=plan.python,
                requirements=plan.requirements,
                context=context,
            )
    except UnavailableError as error:
        cure = f"{error.cure}\nThe build itself succeeded; --no-test gives the wheel untested."
        raise UnavailableError(error.cause, cure) from error
    result = replace(result, output=mask(result.output, plan.settings.secrets))
    with log.open("a", encoding="utf-8") as file:
        file.write(redact(f"{result.output}\n{result.summary}\n"))
    context.output(result.output)
    if not result.passed:
        ending = indent(demangle("\n".join(result.output.strip().splitlines()[-20:])), "    ")
        look = f"To look into it, use 'buildkit run --with' on {wheel}"
        if plan.test_command and not plan.test_command.needs_project:
            look = f"The command starts in an empty folder; {PROJECT} is the project's.\n{look}"
        raise CheckFailedError(
            f"The wheel failed its test:\n{ending}\n{result.summary}",
            "\n".join([*known_cures(result.output), look, f"The full log is {log}"]),
        )
    return result


def _run_command(context: Context, plan: Plan, command: Command, wheel: Path) -> SmokeResult:
    """Run it on the source as it came, since the build's own copy may hold compiled modules."""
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


def _script(plan: Plan) -> Path | None:
    recipe = plan.recipe
    if plan.as_library and recipe.wheel != "library":  # the recipe's own is for its Python package
        return recipe.library.smoke_test if recipe.library else None
    return recipe.smoke_test
