"""Read and write an output folder's records, and replace only the files that they list.

Each result has a record beside it (a report, wheelhouse.json or bundle.json) that lists the files
with their digests. A file that is not listed, or has been edited since, is the user's.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from buildkit.core.errors import InputError
from buildkit.core.files import file_digest, replacing
from buildkit.records.formats import REPORT, WHEELHOUSES, NewerFormatError, buildkit_version
from buildkit.records.migrate import upgrade_report

WHEELHOUSE_RECORD = "wheelhouse.json"
WHEELHOUSE_CONTENTS = ".contents.json"
"""The record of what a wheelhouse's folder holds, whatever has become of its lock."""
ANY_CONTENT = "*"
"""Stands for the digest of a file that a record lists by its name alone."""
_MOVE_IT_AWAY = "Move it away, or name another folder with -o."


def _digest_of_file(path: Path) -> str:
    return file_digest(path) if path.is_file() else "not a file"


@dataclass(frozen=True)
class OutputFolder:
    """A folder, and what its record says that buildkit has written there."""

    path: Path
    written: Mapping[str, str] = field(default_factory=dict)
    """Each file's digest, by its path from the folder."""
    digest_of: Callable[[Path], str] = _digest_of_file

    def digest(self, name: str) -> str:
        """Return the digest of what has that name now, or "" if nothing has."""
        return self.digest_of(path) if os.path.lexists(path := self.path / name) else ""

    def is_users(self, name: str) -> bool:
        """Return whether something has that name which buildkit did not write as it is."""
        written = self.written.get(name)
        return written != ANY_CONTENT and self.digest(name) not in ("", written)

    def check_replaceable(self, name: str, new_digest: str = "", hint: str = "") -> None:
        """Fail if writing that file would lose the user's. One with `new_digest` loses nothing."""
        if self.is_users(name) and self.digest(name) != new_digest:
            why = "it has been edited" if name in self.written else "buildkit did not write it"
            raise InputError(
                f"{self.path / name} would be replaced, and {why}.",
                f"{_MOVE_IT_AWAY} {hint}".strip(),
            )

    def check_whole_replaceable(
        self, names: Iterable[str], edited: Iterable[str] = (), hint: str = ""
    ) -> None:
        """Fail if replacing the whole folder would lose a user's file among `names`.

        `edited` has the files whose changes the caller has found by other means.
        """
        if changed := [*filter(self.is_users, names), *edited]:
            raise InputError(
                f"{self.path} would be replaced, and with it your changes in {', '.join(changed)}.",
                f"{_MOVE_IT_AWAY} {hint}".strip(),
            )

    def remove(self, names: Iterable[str]) -> None:
        """Remove those of the files that are buildkit's, and never one outside the folder."""
        for name in names:
            is_inside = (self.path / name).parent.resolve().is_relative_to(self.path.resolve())
            if is_inside and not self.is_users(name):
                (self.path / name).unlink(missing_ok=True)


def wheels_of_wheelhouse(folder: Path) -> list[Path] | None:
    """Return the wheels of the finished wheelhouse in `folder`, or None if it has no record."""
    # `folder` may really be a long requirement, on which Path.is_file would raise.
    records = (folder / WHEELHOUSE_CONTENTS, folder / WHEELHOUSE_RECORD)
    if not (record := next(filter(os.path.isfile, records), None)):
        return None

    def parse(stored: dict[str, Any]) -> list[Path]:
        if "targets" in stored:
            folders = ", ".join(str(folder / name) for name in stored["targets"])
            raise InputError(f"{folder} holds several sets.", f"Name one of them: {folders}.")
        packages = stored["packages"]
        if stored.get("complete") is False:
            fix = "Finish it with 'buildkit wheelhouse', or name the wheel files."
            raise InputError(f"{record} is from a run that failed.", fix)
        return [record.with_name(each["wheel"]) for each in packages if each["wheel"]]

    return WHEELHOUSES.read(record, parse)


def write_report(path: Path, fields: Mapping[str, Any]) -> None:
    """Write a build's report, whole or not at all."""
    with replacing(path) as partial:
        partial.write_text(report_text(fields))


def report_text(fields: Mapping[str, Any]) -> str:
    return REPORT.dumps({"buildkit": buildkit_version(), **fields})


def read_report(path: Path) -> dict[str, Any]:
    """Return an earlier build's report, or nothing if that file is missing or is no report."""

    def parse(report: dict[str, Any]) -> dict[str, Any]:
        return upgrade_report(report) if target_name(report["plan"]) else {}

    try:
        return REPORT.read(path, parse)
    except NewerFormatError:
        raise
    except InputError:
        return {}


def folder_for_target(plan: Mapping[str, Any], folder: Path, report_name: Path | str) -> Path:
    """Return `folder`, or a subfolder for the plan's target if that report is of another target.

    The name of a wheel or a library does not tell its profile, GPUs or features.
    """
    ours, earlier = target_name(plan), read_report(folder / report_name)
    return folder / ours if earlier and target_name(earlier["plan"]) != ours else folder


def target_name(plan: Mapping[str, Any]) -> str:
    """Name the profile, CUDA's major release, the GPUs and the features of a plan's JSON."""
    cuda = re.findall(r"^CUDA (\d+)", plan.get("cuda") or "")
    words = [*(f"cuda{major}" for major in cuda), *plan.get("compute", ())]
    return "-".join([plan["profile"], *words, *plan.get("features", ())])
