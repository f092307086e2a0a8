"""The whole job: source, toolchain, compile, repair, audit, test, and only then the output."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, Unpack

from buildkit.audit import Report
from buildkit.build.compile import compile_wheel
from buildkit.build.failures import known_cures
from buildkit.build.plan import Plan, plan_wheel
from buildkit.build.workspace import open_workspace, prepare_source
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError, UnavailableError
from buildkit.core.files import output_folder, replacing
from buildkit.repair import repair_wheel
from buildkit.sandbox import SmokeResult, run_smoke_test
from buildkit.target.profile import ProfileRef


@dataclass(frozen=True)
class BuiltWheel:
    path: Path
    plan: Plan
    audit: Report
    test: SmokeResult | None
    """None when the test was not run."""
    log: Path

    def to_json(self) -> dict[str, Any]:
        (artifact,) = self.audit.to_json()["artifacts"]
        return {
            "path": str(self.path),
            "plan": self.plan.to_json(),
            "audit": artifact | {"path": str(self.path)},
            "test": self.test.to_json() if self.test else None,
            "log": str(self.log),
        }


class BuildOptions(TypedDict, total=False):
    """The keyword arguments of `plan_wheel`."""

    tree: Path | None
    python: str | None
    jobs: int | None
    defines: Mapping[str, str] | None
    test: bool
    library_dirs: Sequence[Path]
    provided: Sequence[str]
    requirements: Sequence[str]


def build_wheel(
    source: str | Path,
    profile: ProfileRef = "host",
    *,
    output: Path | str = "dist",
    context: Context | None = None,
    **options: Unpack[BuildOptions],
) -> BuiltWheel:
    """Build a recipe, a project's folder or an sdist into a wheel that works on the target."""
    plan = plan_wheel(source, profile, context=context, **options)
    return run_plan(plan, output, context=context)


def run_plan(plan: Plan, output: Path | str, *, context: Context | None = None) -> BuiltWheel:
    """Carry out a plan. The wheel reaches `output` only after its audit and its test pass."""
    context, output = context or Context(), output_folder(Path(output))
    with open_workspace(context, plan) as workspace:
        project = prepare_source(context, plan, workspace, output)
        context.note(f"The log is {workspace.log}")
        compiled = compile_wheel(context, plan, workspace, project)
        context.step("Repairing and auditing the wheel")
        repaired = repair_wheel(
            compiled.wheel,
            workspace.empty("repaired"),
            profile=plan.profile,
            library_dirs=(*plan.library_dirs, *compiled.library_folders),
            provided=plan.provided,
            context=context,
        )
        result = _test(context, plan, repaired.wheel, workspace.log) if plan.test else None
        path = output / repaired.wheel.name
        with replacing(path) as partial:
            shutil.copyfile(repaired.wheel, partial)
    return BuiltWheel(path, plan, repaired.report, result, workspace.log)


def _test(context: Context, plan: Plan, wheel: Path, log: Path) -> SmokeResult:
    try:
        result = run_smoke_test(
            wheel,
            plan.profile,
            script=plan.recipe.smoke_test,
            python=plan.python,
            requirements=plan.requirements,
            context=context,
        )
    except UnavailableError as error:
        cure = f"{error.cure}\nThe build itself succeeded; --no-test gives the wheel untested."
        raise UnavailableError(error.cause, cure) from error
    with log.open("a", encoding="utf-8") as file:
        file.write(f"{result.output}\n{result.summary}\n")
    if not result.passed:
        ending = "\n".join(f"    {line}" for line in result.output.strip().splitlines()[-20:])
        look = f"To look into it, use 'buildkit run --with' on {wheel}"
        raise CheckFailedError(
            f"The wheel failed its test:\n{ending}\n{result.summary}",
            "\n".join([*known_cures(result.output), look, f"The full log is {log}"]),
        )
    return result
