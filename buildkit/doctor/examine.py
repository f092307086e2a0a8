"""Check one environment: send the agent to its Python, read the answer, and run the checks."""

import json
import os
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path

from pydantic import TypeAdapter

from buildkit.audit.findings import SEVERITIES, Finding, finding
from buildkit.core import process
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.process import Completed
from buildkit.doctor.checklist import Checklist, load_checklists
from buildkit.doctor.checks.binaries import audit_installed
from buildkit.doctor.checks.copies import check_copies
from buildkit.doctor.checks.installs import check_conflicts, check_import, check_installs
from buildkit.doctor.report import Environment, Examination, NodeFinding
from buildkit.doctor.survey import Survey

_AGENT = "buildkit.doctor.agent"
_MODULES = ("disk", "isolation", "installers", "loader", "survey")
"""Each after those that it imports."""
_ALWAYS_WATCHED = ("dask", "distributed")
_MARK = "buildkit survey: "
_LOAD_SHARE = 4
"""One library may use up this fraction of the time, so that the others still get their turn."""
_IMPORT_SHARE = 2
"""The imports run side by side, and share this fraction."""

# The first is no valid shell command, in case --python names a shell. The second must be valid
# Python 2, and keeps the working folder from supplying modules.
_START = "exec(__import__('sys').argv[1])"
_BOOTSTRAP = f"""
import sys
if sys.version_info < (3, 7):
    sys.exit("this is Python %d.%d, and doctor needs 3.7 or later" % sys.version_info[:2])
sys.path[:] = [folder for folder in sys.path if folder]
import json, types
modules, request = json.loads(sys.argv[2])
for name, source in modules:
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, name, "exec"), vars(module))
sys.stdout.write("\\n{_MARK}" + module.answer(request) + "\\n")
"""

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
    findings = (NodeFinding.on((), each) for each in run_checks(survey, checklists))
    return Examination((Environment(survey),), by_severity(findings))


def survey_python(
    python: Path | str | None, checklists: Sequence[Checklist], timeout: float
) -> Survey:
    """Run the agent in a Python of this machine, and return its survey."""
    named = str(python or sys.executable)
    fix = "Name a Python executable with --python, such as .venv/bin/python."
    # Links are not followed: a virtual environment's Python is one.
    if not (executable := shutil.which(os.path.expanduser(named))):  # noqa: PTH111
        what = "is not an executable file" if os.path.lexists(named) else "does not exist"
        raise InputError(f"{named} {what}.", fix)
    argv = [executable, *agent_arguments(checklists, timeout, details=True)]
    try:
        finished = process.run(argv, env=os.environ, timeout=timeout)
    except (OSError, UnavailableError) as error:
        raise InputError(f"{named} is not a program that this machine can run.", fix) from error
    answer = read_answer(finished, timeout)
    if isinstance(answer, str):
        fix = "Check that it starts, or raise --timeout." if finished.timed_out else fix
        raise InputError(f"Cannot examine {named}: {answer}.", fix)
    return answer


def agent_arguments(checklists: Sequence[Checklist], seconds: float, *, details: bool) -> list[str]:
    """Return the arguments that make any Python print its survey, with nothing written to disk."""
    others = {name for each in checklists for pair in each.conflicts for name in pair.others}
    request = {
        "packages": [
            each.model_dump(include={"name", "module", "conda", "library"})
            | {"distributions": [each.name, *each.aliases]}
            for each in checklists
        ],
        "watched": sorted(others.union(_ALWAYS_WATCHED)),
        "load_seconds": seconds / _LOAD_SHARE,
        "import_seconds": seconds / _IMPORT_SHARE,
        "details": details,
    }
    modules = [
        (f"{_AGENT}.{name}", files(_AGENT).joinpath(f"{name}.py").read_text("utf-8"))
        for name in _MODULES
    ]
    return ["-B", "-c", _START, _BOOTSTRAP, json.dumps([modules, request])]


def read_answer(finished: Completed, seconds: float) -> Survey | str:
    """Return the survey that the agent has printed, or else why there is none."""
    _, marked, answer = finished.output.rpartition(f"\n{_MARK}")
    if marked and finished.ok and answer.startswith("{"):
        return TypeAdapter(Survey).validate_python(json.loads(answer.partition("\n")[0]))
    if finished.timed_out:
        return f"it gave no answer within {seconds:g} seconds"
    if finished.ok or f'[[["{_AGENT}' in finished.output:  # it took the agent for a file's name
        return "it did not answer as Python does"
    said = finished.tail(1)[:200]
    return f"it ended with exit code {finished.returncode}" + (f" ({said})" if said else "")


def require_installed(names: Collection[str], surveys: Sequence[Survey]) -> None:
    """Fail if a package that the user has named is in none of the environments."""
    installed = {each.name for survey in surveys for each in survey.packages if each.is_installed}
    if absent := sorted(set(names) - installed):
        raise InputError(
            f"{', '.join(absent)} is not installed for {surveys[0].python}.",
            "Check the name with pip list, or name another Python with --python.",
        )


def run_checks(survey: Survey, checklists: Sequence[Checklist]) -> Iterator[Finding]:
    """Yield the findings of every check on one environment."""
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
