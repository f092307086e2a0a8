"""The wheel itself, with its report beside it."""

import json
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from buildkit.builder.outputs import BuiltWheel, write_report
from buildkit.builder.plan import Plan, Workspace
from buildkit.core.context import Context
from buildkit.core.files import replacing


class WheelOutput:
    def check(self, plan: Plan, folder: Path) -> None:
        """Any folder will do."""

    def publish(
        self, context: Context, built: BuiltWheel, workspace: Workspace, folder: Path
    ) -> BuiltWheel:
        published = replace(built, path=folder / built.path.name)
        _warn_of_replacing(context, published)
        if built.path.name.endswith("-any.whl"):
            context.note("Nothing was compiled: the wheel is pure Python, for every platform.")
        with replacing(published.report) as report, replacing(published.path) as wheel:
            shutil.copyfile(built.path, wheel)
            write_report(report, published.to_json())
        return published


def _warn_of_replacing(context: Context, built: BuiltWheel) -> None:
    """A wheel's name does not tell its GPUs or features."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        old, new = json.loads(built.report.read_bytes())["plan"], built.plan.to_json()
        if any(old.get(key, []) != new[key] for key in ("compute", "features")):
            context.warn(f"Replacing {built.path}, which was built for other GPUs or features.")
