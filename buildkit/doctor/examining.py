"""Examining one environment."""

import os
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from buildkit.audit.catalog import SEVERITIES
from buildkit.audit.report import Finding
from buildkit.core import process
from buildkit.core.errors import InputError, UnavailableError
from buildkit.doctor.checklist import Checklist, load_checklists
from buildkit.doctor.checks.binaries import audit_installed
from buildkit.doctor.checks.copies import check_copies
from buildkit.doctor.checks.imports import check_import
from buildkit.doctor.checks.installs import check_conflicts, check_installs
from buildkit.doctor.report import Environment, Examination, NodeFinding
from buildkit.doctor.survey import Survey
from buildkit.doctor.transport import agent_arguments, read_answer
from buildkit.explain.catalog import finding

DEFAULT_TIMEOUT = 60.0


def examine_environment(
    python: Path | str | None = None,
    *,
    packages: Sequence[str | Path] = (),
    timeout: float = DEFAULT_TIMEOUT,
) -> Examination:
    """Check what is installed for `python`, by default this one. Nothing there is changed.

    The recipes' libraries are always looked for. `packages` adds distributions by name, or
    doctor.toml files.
    """
    checklists, required = load_checklists(packages)
    survey = survey_python(python, checklists, timeout)
    require_installed(required, [survey])
    findings = (NodeFinding(**asdict(each)) for each in judge(survey, checklists))
    return Examination((Environment(survey),), by_severity(findings))


def survey_python(
    python: Path | str | None, checklists: Sequence[Checklist], timeout: float
) -> Survey:
    named = str(python or sys.executable)
    cure = "Name a Python executable with --python, such as .venv/bin/python."
    # Links are not followed: a virtual environment's Python is one.
    if not (executable := shutil.which(os.path.expanduser(named))):  # noqa: PTH111
        what = "is not an executable file" if os.path.lexists(named) else "does not exist"
        raise InputError(f"{named} {what}.", cure)
    argv = [executable, *agent_arguments(checklists, timeout, details=True)]
    try:
        finished = process.run(argv, env=os.environ, timeout=timeout)
    except (OSError, UnavailableError) as error:
        raise InputError(f"{named} is not a program that this machine can run.", cure) from error
    answer = read_answer(finished, timeout)
    if isinstance(answer, str):
        cure = "Check that it starts, or raise --timeout." if finished.timed_out else cure
        raise InputError(f"Cannot examine {named}: {answer}.", cure)
    return answer


def require_installed(names: Collection[str], surveys: Sequence[Survey]) -> None:
    installed = {each.name for survey in surveys for each in survey.packages if each.is_installed}
    if absent := sorted(set(names) - installed):
        raise InputError(
            f"{', '.join(absent)} is not installed for {surveys[0].python}.",
            "Check the name with pip list, or name another Python with --python.",
        )


def judge(survey: Survey, checklists: Sequence[Checklist]) -> Iterator[Finding]:
    audits = audit_installed(survey)
    for package, checklist, audited in zip(survey.packages, checklists, audits, strict=True):
        found = [*check_copies(survey, package, checklist.library)] if checklist.library else []
        found += check_installs(survey, package)
        found += check_conflicts(survey, package, checklist.conflicts)
        found += audited
        yield from found
        yield from check_import(survey, package, found)
    for path, reason in survey.unreadable.items():
        if any(str(parent) in survey.unreadable for parent in Path(path).parents):
            continue
        message = f"cannot be read ({reason}), so what it holds was not examined"
        fix = "check its permissions, or run doctor as the user who runs the jobs"
        yield finding("not-examined", path, message, fix, "warning")


def by_severity(findings: Iterable[NodeFinding]) -> tuple[NodeFinding, ...]:
    return tuple(sorted(dict.fromkeys(findings), key=lambda f: SEVERITIES.index(f.severity)))
