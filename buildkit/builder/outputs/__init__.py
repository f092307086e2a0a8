"""What becomes of a wheel that has passed its audit and its test."""

import json
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol, TypeVar

from buildkit.audit import Report
from buildkit.builder.cache.timing import Timing
from buildkit.builder.plan import Plan, Workspace
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import file_digest
from buildkit.core.ledger import Input
from buildkit.core.limits import parse_json, read_limited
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


def read_report(path: Path) -> dict[str, Any]:
    """Return an earlier build's report, or nothing if that file is missing or is no report."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, InputError):
        report: dict[str, Any] = parse_json(read_limited(path), path)
        if target_name(report["plan"]):
            return report
    return {}


def target_name(plan: Mapping[str, Any]) -> str:
    """Name the profile, CUDA's major release, the GPUs and the features of a plan's JSON."""
    cuda = re.findall(r"^CUDA (\d+)", plan.get("cuda") or "")
    words = [*(f"cuda{major}" for major in cuda), *plan.get("compute", ())]
    return "-".join([plan["profile"], *words, *plan.get("features", ())])


def folder_for(plan: Plan, folder: Path, report_name: Path | str) -> Path:
    """Return `folder`, or a subfolder for this target if that report is of another target.

    The name of a wheel or a library does not tell its profile, GPUs or features.
    """
    ours, earlier = target_name(plan.to_json()), read_report(folder / report_name)
    return folder / ours if earlier and target_name(earlier["plan"]) != ours else folder


def check_replaceable(path: Path, digests: Collection[object]) -> None:
    """Fail if something is at `path` other than a file with one of these SHA-256 digests."""
    if os.path.lexists(path) and not (path.is_file() and file_digest(path) in digests):
        raise InputError(
            f"{path} would be replaced, and buildkit did not write it as it is.",
            "Move it away, or name another folder with -o.",
        )
