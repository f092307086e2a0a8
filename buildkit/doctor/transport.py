"""Sending the agent to another Python, and reading its answer."""

import json
from collections.abc import Sequence
from importlib.resources import files

from pydantic import TypeAdapter

from buildkit.core.process import Completed
from buildkit.doctor.checklist import Checklist
from buildkit.doctor.survey import Survey

_AGENT = "buildkit.doctor.agent"
_MODULES = (
    *("disk", "isolation", "tables", "installers", "linking", "copies", "importing"),
    *("package", "survey"),
)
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


def agent_arguments(checklists: Sequence[Checklist], seconds: float, *, details: bool) -> list[str]:
    """The arguments that make any Python print its survey, with nothing written to disk."""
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
    """The survey, or else why there is none."""
    _, marked, answer = finished.output.rpartition(f"\n{_MARK}")
    if marked and finished.ok and answer.startswith("{"):
        return TypeAdapter(Survey).validate_python(json.loads(answer.partition("\n")[0]))
    if finished.timed_out:
        return f"it gave no answer within {seconds:g} seconds"
    if finished.ok or f'[[["{_AGENT}' in finished.output:  # it took the agent for a file's name
        return "it did not answer as Python does"
    said = finished.tail(1)[:200]
    return f"it ended with exit code {finished.returncode}" + (f" ({said})" if said else "")
