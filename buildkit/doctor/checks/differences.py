"""Compare the nodes of a cluster: their Pythons, packages, native libraries and dependencies."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from buildkit.audit.findings import Severity, finding, listing
from buildkit.doctor.report import CLIENT, SCHEDULER, Environment, NodeFinding
from buildkit.doctor.survey import InstalledPackage

_ABSENT = "none"
# By whether a dependency's major release differs, and whether a library itself requires it.
_SEVERITY: dict[tuple[bool, bool], Severity] = {
    (True, True): "error",
    (True, False): "warning",
    (False, True): "warning",
    (False, False): "note",
}

_Spread = dict[str, list[str]]
"""The nodes that have each value."""


def check_differences(
    environments: Sequence[Environment], required: Collection[str]
) -> Iterator[NodeFinding]:
    """Yield each mismatch. `required` names the packages that the user asked about."""
    surveys = [(each.survey, each.nodes) for each in environments]
    yield from _compare(
        "Python", _spread([(s.python_version.rpartition(".")[0], n) for s, n in surveys]), "warning"
    )
    for name in sorted({name for survey, _ in surveys for name in survey.versions}):
        versions = [(survey.versions.get(name, _ABSENT), nodes) for survey, nodes in surveys]
        yield from _compare(name, _spread(versions), "warning")
    for index, first in enumerate(surveys[0][0].packages):
        everywhere = [(survey.packages[index], nodes) for survey, nodes in surveys]
        yield from _package(first.name, everywhere, is_required=first.name in required)
    compared = {name for survey, _ in surveys for name in survey.versions}
    compared.update(package.name for package in surveys[0][0].packages)
    packages = [(each, nodes) for s, nodes in surveys for each in s.packages if each.is_installed]
    yield from _dependencies(packages, compared)


def _dependencies(
    packages: Sequence[tuple[InstalledPackage, tuple[str, ...]]], compared: set[str]
) -> Iterator[NodeFinding]:
    """Compare dependencies. Their objects travel as pickles, which another release may misread."""
    for name in sorted({name for each, _ in packages for name in each.dependencies} - compared):
        uses = [(p.name, p.dependencies[name], n) for p, n in packages if name in p.dependencies]
        installed = [(each.version, nodes) for _, each, nodes in uses if each.version]
        spread = _spread(list(dict.fromkeys(installed)))
        requiring = {user for user, each, _ in uses if each.is_required}
        users = listing(requiring or {user for user, _, _ in uses})
        usual = _ranked(spread)[0] if spread else ""
        for version in _ranked(spread)[1:]:
            is_major = version.partition(".")[0] != usual.partition(".")[0]
            severity = _SEVERITY[is_major, bool(requiring)]
            pair = {usual: spread[usual], version: spread[version]}
            fix = f"install {name}=={usual} there, and restart the workers"
            for found in _compare(f"{name} (for {users})", pair, severity):
                yield replace(found, fix=fix)


def _package(
    name: str, everywhere: list[tuple[InstalledPackage, tuple[str, ...]]], *, is_required: bool
) -> Iterator[NodeFinding]:
    versions = _spread([(_version(package), nodes) for package, nodes in everywhere])
    if not any(_workers(nodes) for version, nodes in versions.items() if version != _ABSENT):
        lacking = versions.pop(_ABSENT, [])
        if versions and _workers(lacking):
            # Unless it was asked about, it may not be one that the cluster works with.
            holders = " and ".join(node for nodes in versions.values() for node in nodes)
            message = f"{name} is on the {holders}, but on no worker"
            severity: Severity = "error" if is_required else "note"
            found = finding("cluster-mismatch", "", message, None, severity)
            yield NodeFinding.on(lacking, found)
        return
    yield from _compare(name, versions, "error")
    for version in versions:
        builds = [
            (f"sha256 {copy.sha256[:12]} ({copy.version or 'version unknown'})", nodes)
            for package, nodes in everywhere
            if _version(package) == version and (copy := package.chosen) and copy.sha256
        ]
        yield from _compare(f"the library of {name} {version}", _spread(builds), "warning")


def _version(package: InstalledPackage) -> str:
    return package.version or ("an unknown version" if package.is_installed else _ABSENT)


def _spread(values: Sequence[tuple[str, Sequence[str]]]) -> _Spread:
    spread: _Spread = defaultdict(list)
    for value, nodes in values:
        spread[value] += nodes
    return spread


def _workers(nodes: Sequence[str]) -> int:
    return sum(node not in (CLIENT, SCHEDULER) for node in nodes)


def _ranked(spread: _Spread) -> list[str]:
    """Return the values, starting with the one that most workers have."""
    return sorted(spread, key=lambda v: (v == _ABSENT, -_workers(spread[v]), -len(spread[v])))


def _compare(what: str, spread: _Spread, severity: Severity) -> Iterator[NodeFinding]:
    """Yield a finding for each group of nodes that differs from most of the workers."""
    ranked = _ranked(spread)
    for value in ranked[1:]:
        nodes, usual = spread[value], spread[ranked[0]]
        others = f"{len(usual)} other nodes" if len(usual) > 1 else usual[0]
        message = f"{what} differs: {value} here, but {ranked[0]} on {others}"
        # buildkit may run from an environment of its own, and a scheduler needs few packages.
        is_harmless = value == _ABSENT and not _workers(nodes)
        found = finding(
            "cluster-mismatch", "", message, None, "warning" if is_harmless else severity
        )
        yield NodeFinding.on(nodes, found)
