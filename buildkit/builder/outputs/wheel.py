"""Publish the wheel itself, with its report beside it."""

import shutil
from dataclasses import replace
from pathlib import Path

from buildkit.builder.outputs import BuiltWheel
from buildkit.builder.plan import Plan, Workspace
from buildkit.core.context import Context, fingerprint
from buildkit.core.files import output_folder, replacing
from buildkit.records.output_folder import OutputFolder, folder_for_target, read_report, report_text


class WheelOutput:
    """Copies the wheel into the output folder."""

    def check(self, plan: Plan, folder: Path) -> None:
        """Any folder will do."""

    def publish(
        self, context: Context, built: BuiltWheel, workspace: Workspace, folder: Path
    ) -> BuiltWheel:
        """Replace only a wheel that the report beside it shows to be this target's."""
        name = built.path.name
        if name.endswith("-any.whl"):
            context.note("Nothing was compiled: the wheel is pure Python, for every platform.")
        with context.lock(f"output-{fingerprint(folder)}"):
            place = folder
            if (folder / name).exists():
                place = folder_for_target(built.plan.to_json(), folder, built.report.name)
            if place != folder:
                context.warn(f"{folder / name} is for another target, so this goes into {place}.")
            published = replace(built, path=output_folder(place) / name)
            earlier = read_report(published.report)
            written = {name: earlier.get("sha256", "")} if earlier else {}
            files = OutputFolder(published.path.parent, written)
            if not earlier:
                files.check_replaceable(published.report.name)
            files.check_replaceable(name, built.sha256)
            with replacing(published.report) as report, replacing(published.path) as wheel:
                shutil.copyfile(built.path, wheel)
                report.write_text(report_text(published.to_json()))
        return published
