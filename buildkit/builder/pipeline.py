"""The whole job: source, toolchain, compile, repair, audit, test, and only then the output."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any, TypedDict, Unpack

from buildkit.audit import Report
from buildkit.builder.failures import known_cures
from buildkit.builder.making import make, make_twice
from buildkit.builder.plan import Plan, plan_wheel
from buildkit.builder.record.lockfile import with_ledger
from buildkit.builder.record.origins import record_test_wheels
from buildkit.builder.speed.timing import Stopwatch, Timing
from buildkit.builder.testing import on_usable_python
from buildkit.builder.workspace import open_workspace
from buildkit.core.context import Context
from buildkit.core.errors import BuildkitError, CheckFailedError, UnavailableError
from buildkit.core.events import without_repeats
from buildkit.core.files import file_digest, output_folder, replacing
from buildkit.core.inputs import Input
from buildkit.core.pruning import refuse_damage
from buildkit.core.redaction import redact
from buildkit.sandbox import SmokeResult, run_smoke_test
from buildkit.targets.profile import ProfileRef

REPORT_FORMAT = 1


@dataclass(frozen=True)
class BuiltWheel:
    path: Path
    plan: Plan
    audit: Report
    test: SmokeResult | None
    """None when the test was not run."""
    log: Path
    sha256: str
    inputs: tuple[Input, ...]
    reused: bool
    """Nothing had changed, so this is the last run's wheel."""
    timing: Timing

    @property
    def report(self) -> Path:
        return self.path.with_suffix(".report.json")

    def to_json(self) -> dict[str, Any]:
        (artifact,) = self.audit.to_json()["artifacts"]
        return {
            "path": str(self.path),
            "sha256": self.sha256,
            "plan": self.plan.to_json(),
            "profile": self.plan.profile.model_dump(mode="json"),
            "inputs": [asdict(each) for each in self.inputs],
            "audit": artifact | {"path": str(self.path)},
            "test": self.test.to_json() if self.test else None,
            "reused": self.reused,
            "timing": self.timing.to_json(),
            "report": str(self.report),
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
    tuning: bool
    lock: Path | None
    verify_reproducible: bool
    compiler_cache: str | None
    conan_remote: str | None
    distcc: str | None
    compute: str | None
    cuda: str | Path | None
    features: Sequence[str]
    as_library: bool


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
    given = context or Context()
    return on_usable_python(given, plan, lambda plan: _run(given, plan, Path(output)))


def _run(context: Context, plan: Plan, output: Path) -> BuiltWheel:
    context, output = with_ledger(context, plan), output_folder(output)
    context = replace(context, listener=(stopwatch := Stopwatch(without_repeats(context.listener))))
    with _blaming_damage(context), ExitStack() as stack:
        if plan.verify_reproducible:
            workspace = stack.enter_context(open_workspace(context, plan, afresh="one"))
            second = stack.enter_context(open_workspace(context, plan, afresh="and-another"))
            made = make_twice(context, plan, workspace, second, output)
        else:
            workspace = stack.enter_context(open_workspace(context, plan))
            made = make(context, plan, workspace, output)
        result = _test(context, plan, made.wheel, workspace.log) if plan.test else None
        if plan.lock:  # the test's packages are pinned too
            refuse_damage(context, contents=True)
        workspace.log.touch()
        built = BuiltWheel(
            path=output / made.wheel.name,
            plan=plan,
            audit=made.audit,
            test=result,
            log=workspace.log,
            sha256=file_digest(made.wheel),
            inputs=tuple(sorted(context.ledger.used)),
            reused=made.reused,
            timing=Timing(stopwatch.steps(), made.targets, made.cache),
        )
        _warn_of_replacing(context, built)
        with replacing(built.report) as partial_report, replacing(built.path) as partial:
            shutil.copyfile(made.wheel, partial)
            write_report(partial_report, built.to_json())
    return built


def _warn_of_replacing(context: Context, built: BuiltWheel) -> None:
    """A wheel's name does not tell its GPUs or features."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        old, new = json.loads(built.report.read_bytes())["plan"], built.plan.to_json()
        if any(old.get(key, []) != new[key] for key in ("compute", "features")):
            context.warn(f"Replacing {built.path}, which was built for other GPUs or features.")


def write_report(path: Path, fields: Mapping[str, Any]) -> None:
    report = {"schema": REPORT_FORMAT, "buildkit": metadata.version("buildkit-ml"), **fields}
    path.write_text(redact(json.dumps(report, indent=1)) + "\n")


@contextmanager
def _blaming_damage(context: Context) -> Iterator[None]:
    """A damaged toolchain fails in ways that nobody would trace to the cache."""
    try:
        yield
    except BuildkitError:
        refuse_damage(context, contents=False)
        raise


def _smoke_test(plan: Plan) -> Path | None:
    recipe = plan.recipe
    if plan.as_library and recipe.wheel != "library":  # the recipe's own is for its Python package
        return recipe.library.smoke_test if recipe.library else None
    return recipe.smoke_test


def _test(context: Context, plan: Plan, wheel: Path, log: Path) -> SmokeResult:
    record_test_wheels(context, plan)
    try:
        result = run_smoke_test(
            wheel,
            plan.profile,
            script=_smoke_test(plan),
            python=plan.python,
            requirements=plan.requirements,
            context=context,
        )
    except UnavailableError as error:
        cure = f"{error.cure}\nThe build itself succeeded; --no-test gives the wheel untested."
        raise UnavailableError(error.cause, cure) from error
    with log.open("a", encoding="utf-8") as file:
        file.write(redact(f"{result.output}\n{result.summary}\n"))
    if not result.passed:
        ending = "\n".join(f"    {line}" for line in result.output.strip().splitlines()[-20:])
        look = f"To look into it, use 'buildkit run --with' on {wheel}"
        raise CheckFailedError(
            f"The wheel failed its test:\n{ending}\n{result.summary}",
            "\n".join([*known_cures(result.output), look, f"The full log is {log}"]),
        )
    return result
