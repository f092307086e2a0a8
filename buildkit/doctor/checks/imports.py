"""Why does a package not import?"""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from buildkit.audit.report import Finding
from buildkit.doctor.survey import Package, Survey
from buildkit.explain import explain_text
from buildkit.explain.catalog import finding

REBUILD = "use a build for this machine: buildkit probe > target.toml, then buildkit wheel"

_ABSENT = re.compile(r"ModuleNotFoundError: No module named '(\w+)'$")
_EXCEPTION = re.compile(r"^[\w.]*(?:Error|Exception|Exit|NotFound)\b.*", re.MULTILINE)
_OF_ITS_LIBRARY = ("ctypes-symbol", "load-failed", "missing-library", "stale-library")
_LONGEST_QUOTATION = 300


def check_import(survey: Survey, package: Package, known: Sequence[Finding]) -> Iterator[Finding]:
    """`known` are the package's other findings, which may hold the reason already."""
    failure, errors = package.failure, [each for each in known if each.severity == "error"]
    if package.import_timed_out and not package.load_failure:
        message = f"import {package.module} was still running when its time was up"
        fix = "raise --timeout; if it never ends, python -X importtime shows where it waits"
        yield finding("not-examined", package.folder or package.name, message, fix, "warning")
    if not failure or (errors and package.load_failure):
        return
    if any(each.rule == "shadowed-library" for each in errors):
        return
    explained = [each for each in explain_text(failure) if each.severity == "error"]
    absent = _ABSENT.search(failure)
    is_its_library = not absent and all(each.rule in _OF_ITS_LIBRARY for each in explained)
    if is_its_library and any(each.rule in _OF_ITS_LIBRARY for each in errors):
        return
    file = package.chosen.path if package.chosen and package.chosen.failure else None
    file = file or package.import_place or package.folder or package.name
    for each in explained:
        yield _in_this_environment(replace(each, file=each.file or file), survey, package)
    if explained:
        return
    what = "loading it" if package.chosen and package.chosen.failure else _importing(package)
    message = f"{what} failed: {_quoted(failure)}"
    if "SIGILL" in failure:
        yield finding("cpu-level", file, message, REBUILD)
    elif absent:
        yield finding("load-failed", file, message, _install(survey, package, absent[1]))
    else:
        fix = f"install {package.name} again; if it stays so, {REBUILD}"
        yield finding("load-failed", file, message, fix)


def _importing(package: Package) -> str:
    return f"import {package.module}"


def _quoted(failure: str) -> str:
    lines = _EXCEPTION.findall(failure)[-2:] or failure.splitlines()[-3:]
    return "; ".join(line[:_LONGEST_QUOTATION] for line in lines)


def _in_this_environment(each: Finding, survey: Survey, package: Package) -> Finding:
    """explain sees only a text. Here the packages and their versions are known too."""
    if package.chosen and package.chosen.failure:
        return each
    owner = package.import_culprit or package.active
    where = f" in {owner.name} {owner.version}" if owner else ""
    each = replace(each, message=f"{_importing(package)} fails{where}: {each.message}")
    numpy = package.dependencies.get("numpy")
    if each.rule != "numpy-abi" or not (numpy and numpy.version and owner):
        return each
    each = replace(each, message=f"{each.message} (numpy {numpy.version})")
    if "NumPy 1," not in each.message:
        return each
    pip = [survey.python, "-m", "pip", "install"]
    upgrade, hold = shlex.join([*pip, "--upgrade", owner.name]), shlex.join([*pip, "numpy<2"])
    return replace(each, fix=f"run {upgrade}, or else {hold}")


def _install(survey: Survey, package: Package, module: str) -> str:
    """pip adds what a package requires, even if the package itself is there."""
    owner = package.import_culprit or package.active
    lacking = (each for each in package.dependencies.values() if each.is_required)
    if owner and owner.installer == "pip" and not all(each.version for each in lacking):
        return shlex.join([survey.python, "-m", "pip", "install", f"{owner.name}=={owner.version}"])
    return f"install the package that has the module {module}"
