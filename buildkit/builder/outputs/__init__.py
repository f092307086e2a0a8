"""What becomes of a wheel that has passed its audit and its test."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol, TypeVar

from buildkit.audit import Report
from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.speed.timing import Timing
from buildkit.core.context import Context
from buildkit.core.inputs import Input
from buildkit.core.redaction import redact
from buildkit.sandbox import SmokeResult

REPORT_FORMAT = 1
Result_co = TypeVar("Result_co", covariant=True)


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
    accepted: tuple[str, ...] = ()
    """The faults that the build went on with, such as an extension that was left out."""

    @property
    def report(self) -> Path:
        return self.path.with_suffix(".report.json")

    def to_json(self) -> dict[str, Any]:
        (artifact,) = self.audit.to_json()["artifacts"]
        return {
            "path": str(self.path),
            "sha256": self.sha256,
            "settings": self.plan.settings.to_json(),
            "plan": self.plan.to_json(),
            "profile": self.plan.profile.model_dump(mode="json"),
            "inputs": [asdict(each) for each in self.inputs],
            "audit": artifact | {"path": str(self.path)},
            "test": self.test.to_json() if self.test else None,
            "accepted": list(self.accepted),
            "reused": self.reused,
            "timing": self.timing.to_json(),
            "report": str(self.report),
            "log": str(self.log),
        }


class Output(Protocol[Result_co]):
    def check(self, plan: Plan, folder: Path) -> None:
        """Refuse, before any work, what `publish` could not do."""

    def publish(
        self, context: Context, built: BuiltWheel, workspace: Workspace, folder: Path
    ) -> Result_co:
        """Deliver the wheel, which is still in the workspace, to the output folder."""


def write_report(path: Path, fields: Mapping[str, Any]) -> None:
    report = {"schema": REPORT_FORMAT, "buildkit": metadata.version("buildkit-ml"), **fields}
    path.write_text(redact(json.dumps(report, indent=1)) + "\n")
