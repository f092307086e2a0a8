"""Testing any wheel with its recipe's smoke test."""

from collections.abc import Sequence
from pathlib import Path

from buildkit.build.catalog import recipe_for_distribution
from buildkit.core.context import Context
from buildkit.sandbox import SmokeResult, run_smoke_test
from buildkit.target.profile import ProfileRef


def smoke_test(
    wheel: Path | str,
    profile: ProfileRef = "host",
    *,
    script: Path | None = None,
    python: str | None = None,
    requirements: Sequence[str] = (),
    context: Context | None = None,
) -> SmokeResult:
    """Install a wheel in the target's sandbox, and run `script`, its recipe's test or an import."""
    wheel = Path(wheel)
    if script is None and (recipe := recipe_for_distribution(wheel.name.partition("-")[0])):
        script = recipe.smoke_test
    return run_smoke_test(
        wheel, profile, script=script, python=python, requirements=requirements, context=context
    )
