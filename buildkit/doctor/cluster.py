"""Check or probe every node of a Dask cluster."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from buildkit.audit.findings import Finding, finding
from buildkit.core.context import Context
from buildkit.core.errors import BuildkitError, UnavailableError
from buildkit.doctor.checklist import Checklist, load_checklists
from buildkit.doctor.checks.differences import check_differences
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
from buildkit.doctor.report import CLIENT, Environment, Examination, NodeFinding
from buildkit.doctor.survey import Survey
from buildkit.probe.machine import merge_profiles, parse_probe, probe_script
from buildkit.target.profile import Profile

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
