"""Check or probe every node of a Dask cluster, and report how the nodes differ."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from buildkit.audit.findings import Finding, Severity, finding, listing
from buildkit.core.context import Context
from buildkit.core.errors import BuildkitError, UnavailableError
from buildkit.doctor.checklist import Checklist, load_checklists
from buildkit.doctor.examine import (
    DEFAULT_TIMEOUT,
    agent_arguments,
    by_severity,
    read_answer,
    require_installed,
    run_checks,
    survey_python,
)
from buildkit.doctor.nodes import Cluster, Nodes, connected
from buildkit.doctor.report import CLIENT, SCHEDULER, Environment, Examination, NodeFinding
from buildkit.doctor.survey import InstalledPackage, Survey
from buildkit.probe.machine import merge_profiles, parse_probe, probe_script
from buildkit.target.profile import Profile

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

_ATTEMPTS = 2
"""How many nodes of one kind are asked for the details, if they keep dying."""


@dataclass(frozen=True)
class ClusterProfile:
    """The result of probing a cluster."""

    profile: Profile
    nodes: tuple[str, ...]
    """The nodes that the profile describes."""
    failed: dict[str, str]
    """Why each of the others could not be probed."""


def examine_cluster(
    cluster: Cluster,
    *,
    python: Path | str | None = None,
    packages: Sequence[str | Path] = (),
    timeout: float = DEFAULT_TIMEOUT,
) -> Examination:
    """Check the client (`python`), the scheduler and every worker, and compare them.

    A node that dies or hangs becomes a finding.
    """
    checklists, required = load_checklists(packages)
    client = survey_python(python, checklists, timeout)
    with connected(cluster, timeout) as nodes:
        names = nodes.names()
        environments, failed = _survey_all(nodes, names, client, checklists, timeout)
    if not failed:
        require_installed(required, [each.survey for each in environments])
    places: dict[Finding, list[str]] = defaultdict(list)
    for environment in environments:
        for each in dict.fromkeys(run_checks(environment.survey, checklists)):
            places[each] += environment.nodes
    for name, reason in failed.items():
        places[finding("node-failed", "", f"not examined: {reason}")].append(name)
    if len(names) == 1:
        message = "the scheduler has no workers"
        places[finding("not-examined", "", message, "start them first", "warning")] += names
    findings = [NodeFinding.on(where, each) for each, where in places.items()]
    findings += check_differences(environments, required)
    return Examination(environments, by_severity(findings))


def probe_cluster(
    cluster: Cluster, *, timeout: float = DEFAULT_TIMEOUT, context: Context | None = None
) -> ClusterProfile:
    """Return the one profile that fits the scheduler and every worker that answers."""
    context = context or Context()
    with connected(cluster, timeout) as nodes:
        replies = nodes.run(nodes.names(), ["/bin/sh", "-c", probe_script(), "probe", None])
    profiles, failed = {}, {}
    for name, reply in replies.items():
        if isinstance(reply, str):
            failed[name] = reply
        elif reply.finished.timed_out:
            failed[name] = f"it gave no answer within {timeout:g} seconds"
        else:
            try:
                profile = parse_probe(reply.finished, context, node=name)
                profiles[name] = profile.model_copy(update={"name": name})
            except BuildkitError as error:
                failed[name] = error.cause.rstrip(".")
    for name, reason in failed.items():
        context.warn(f"The profile leaves out {name}: {reason}.")
    if not profiles:
        raise UnavailableError("No node could be probed.", "Check the nodes, or raise --timeout.")
    if len(replies) == 1:
        context.warn("The scheduler has no workers, so the profile describes only itself.")
    merged = merge_profiles(profiles.values(), context=context)
    return ClusterProfile(merged, tuple(profiles), failed)


def _survey_all(
    nodes: Nodes,
    names: Sequence[str],
    client: Survey,
    checklists: Sequence[Checklist],
    timeout: float,
) -> tuple[tuple[Environment, ...], dict[str, str]]:
    """Return each kind of environment with its nodes, and why any other nodes failed.

    Every node sends an outline. The details take megabytes, so one of each kind sends those.
    """
    failed: dict[str, str] = {}

    def ask(asked: Sequence[str], *, details: bool) -> dict[str, Survey]:
        surveys = {}
        argv = [None, *agent_arguments(checklists, timeout, details=details)]
        for name, reply in nodes.run(asked, argv).items():
            if isinstance(reply, str):
                failed[name] = reply
            elif isinstance(answer := read_answer(reply.finished, timeout), str):
                failed[name] = answer
            else:
                files = tuple(each.library.file for each in checklists if each.library)
                replaced = (path for path in reply.replaced if Path(path).name.startswith(files))
                surveys[name] = replace(answer, replaced=tuple(replaced))
        return surveys

    kinds: dict[str, list[str]] = defaultdict(list, {client.outline: [CLIENT]})
    for name, survey in ask(names, details=False).items():
        kinds[survey.outline].append(name)
    detailed = {client.outline: client}
    for attempt in range(_ATTEMPTS):
        kind_of = {
            members[attempt]: kind
            for kind, members in kinds.items()
            if kind not in detailed and attempt < len(members)
        }
        detailed |= {kind_of[name]: it for name, it in ask(list(kind_of), details=True).items()}
    for kind in kinds.keys() - detailed.keys():
        for name in kinds[kind]:
            failed.setdefault(name, "the nodes that are like it failed while they were examined")
    environments = (
        Environment(detailed[kind], tuple(name for name in members if name not in failed))
        for kind, members in kinds.items()
        if kind in detailed
    )
    return tuple(environments), failed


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
