"""Would two wheels install different files under one name? This looks across all the inputs."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

from buildkit.audit.catalog import Severity
from buildkit.audit.report import Finding, finding, listing
from buildkit.audit.siblings import share_an_environment
from buildkit.binary import Artifact
from buildkit.binary.shared_files import is_inert, is_stray, statements
from buildkit.binary.wheel import SITE_PACKAGES, WheelFacts, installed_location, normalised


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
            projects = [normalised(each.wheel.name.project) for each in (mine, theirs)]
            if (
                _differ(mine, theirs)
                and share_an_environment(mine.wheel, theirs.wheel)
                and not is_stray(location.removeprefix(f"{SITE_PACKAGES}/"), projects)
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
        return statements(first) != statements(second)
    # Each file is hashed as its RECORD says, so two hashes may not be comparable.
    is_comparable = mine.digest.partition("=")[0] == theirs.digest.partition("=")[0]
    return is_comparable or mine.size != theirs.size


def _is_inert(copy: _Copy) -> bool:
    return is_inert(copy.member, copy.wheel.short_sources.get(copy.member, b""))
