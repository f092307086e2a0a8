"""Would two wheels install different files under one name? This looks across all the inputs."""

import ast
import posixpath
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

from buildkit.audit.catalog import Severity
from buildkit.audit.report import Finding, finding, listing
from buildkit.audit.siblings import share_an_environment
from buildkit.binary import Artifact
from buildkit.binary.wheel import SITE_PACKAGES, WheelFacts, installed_location, normalised

# What projects pack by accident, and what no program reads.
_STRAY_FOLDER = re.compile(
    r"(tests?|docs?|examples?|samples?|benchmarks?|licen[cs]es?|share/(doc|man)|\.github)/",
    re.IGNORECASE,
)
_STRAY_FILE = re.compile(
    r"(readme|licen[cs]e|copying|copyright|notice|authors|change(s|log)|history|news|contributing"
    r"|code_of_conduct|security|third.?party)[\w-]*(\.(md|rst|txt|html|apache2?|bsd|mit|lesser))?"
    r"|py\.typed|\.DS_Store|\.git\w+|.+\.cpython-\d+[\w.-]*\.pyc",
    re.IGNORECASE,
)
_STRAY_AT_TOP = re.compile(
    r"pyproject\.toml|setup\.(py|cfg)|(__init__|conftest|noxfile)\.py|tox\.ini|MANIFEST\.in|Makefile"
    r"|requirements[\w-]*\.txt|Cargo\.toml|rust-toolchain(\.toml)?|\w+\.lock|.+\.(md|rst)"
)
_FOR_BUILDING = (".h", ".hpp", ".cuh", ".inl", ".cmake", ".pxd", ".pyi")
_NAMESPACE_CODE = re.compile(
    r"\b(extend_path|declare_namespace)\b"
    r"|^(import (pkgutil|pkg_resources)|from __future__ .*|pass|'.*'|\".*\")$"  # or a docstring
)


class _Copy(NamedTuple):
    path: Path
    wheel: WheelFacts
    member: str


def file_clashes(artifacts: Sequence[Artifact]) -> dict[Path, list[Finding]]:
    """Return the findings for each wheel. pip keeps whichever copy it installs last."""
    wheels = {each.path: each.wheel for each in artifacts if each.wheel}
    owners: dict[str, list[_Copy]] = defaultdict(list)
    for path, wheel in wheels.items() if len(wheels) > 1 else ():
        for member in wheel.contents:
            owners[installed_location(member)].append(_Copy(path, wheel, member))
    clashes: dict[tuple[Path, Path, Severity], list[str]] = defaultdict(list)
    for location, copies in owners.items():
        for mine, theirs in permutations(copies, 2):
            if (
                _differ(mine, theirs)
                and share_an_environment(mine.wheel, theirs.wheel)
                and not _is_stray(location, mine.wheel, theirs.wheel)
            ):
                severity: Severity = "warning" if _is_inert(mine) and _is_inert(theirs) else "error"
                clashes[mine.path, theirs.path, severity].append(mine.member)
    findings = defaultdict(list)
    for (path, other, severity), (first, *more) in clashes.items():
        message = f"is also in {other.name} with other contents, and pip keeps the last installed"
        if more:
            message += f"; the same holds for {listing(more, 3)}"
        findings[path].append(finding("file-clash", first, message, severity=severity))
    return findings


def _differ(one: _Copy, other: _Copy) -> bool:
    mine, theirs = (copy.wheel.contents[copy.member] for copy in (one, other))
    if mine == theirs:
        return False
    first, second = (copy.wheel.short_sources.get(copy.member) for copy in (one, other))
    if first is not None and second is not None:
        return _statements(first) != _statements(second)
    # Each file is hashed as its RECORD says, so two hashes may not be comparable.
    is_comparable = mine.digest.partition("=")[0] == theirs.digest.partition("=")[0]
    return is_comparable or mine.size != theirs.size


def _statements(source: bytes) -> list[str]:
    """Return what a module does, apart from declaring a namespace package."""
    try:
        with warnings.catch_warnings(action="ignore"):
            body = ast.parse(source).body
        code = [ast.unparse(each) for each in body]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return [repr(source)]
    return [each for each in code if not _NAMESPACE_CODE.search(each)]


def _is_inert(copy: _Copy) -> bool:
    """Whether importing packages never depends on it: a header, a type stub or a launcher.

    NVIDIA's wheels for two CUDA releases share headers, and jupyter 1.0 shares jupyter.py.
    """
    if copy.member.endswith(_FOR_BUILDING):
        return True
    code = _statements(copy.wheel.short_sources.get(copy.member, b""))
    rest = [each for each in code if not each.startswith("__version__ =")]
    return len(rest) == 1 and rest[0].startswith("if __name__ == '__main__':")


def _is_stray(location: str, *wheels: WheelFacts) -> bool:
    name = location.removeprefix(f"{SITE_PACKAGES}/")
    if folder := _STRAY_FOLDER.match(name):
        return all(normalised(each.name.project) != folder[1] for each in wheels)
    is_stray_at_top = "/" not in name and _STRAY_AT_TOP.fullmatch(name)
    return bool(is_stray_at_top or _STRAY_FILE.fullmatch(posixpath.basename(name)))
