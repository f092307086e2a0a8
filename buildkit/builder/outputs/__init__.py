"""The kinds of result. Each is an `Output`, which publishes a wheel that has passed its test."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from buildkit.audit import Report
from buildkit.builder.cache.timing import Timing
from buildkit.builder.env.isolation import BuildIsolation
from buildkit.builder.plan import Plan, Workspace
from buildkit.core.context import Context
from buildkit.core.ledger import Input
from buildkit.records.formats import JsonModel
from buildkit.sandbox.test import SmokeResult

Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)


@dataclass(frozen=True)
class BuiltWheel(JsonModel):
    """A wheel that has passed its audit and its test, with all that its report says."""

    JSON_FIELDS = (
        *("path", "sha256", "plan.settings", "plan", "plan.profile", "inputs", "audit", "test"),
        *("accepted", "isolation", "reused", "timing", "report", "log"),
    )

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
    isolation: BuildIsolation
    """What the build's programs could see of the build machine."""
    accepted: tuple[str, ...] = ()
    """The faults that the build went on with, such as an extension that was left out."""

    @property
    def report(self) -> Path:
        return self.path.with_suffix(".report.json")

    def to_json(self) -> dict[str, Any]:
        fields = super().to_json()
        (artifact,) = fields["audit"]["artifacts"]
        return fields | {"audit": artifact | {"path": str(self.path)}}


class Output(Protocol[Result_co]):
    """One kind of result, which a command passes to the pipeline."""

    def check(self, plan: Plan, folder: Path) -> None:
        """Refuse, before any work, what `publish` could not do."""

    def publish(
        self, context: Context, built: BuiltWheel, workspace: Workspace, folder: Path
    ) -> Result_co:
        """Deliver the wheel, which is still in the workspace, to the output folder."""
