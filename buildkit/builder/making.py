"""Making the audited wheel: from the source, from the last run, or twice to compare."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from buildkit.audit import Report, audit_paths
from buildkit.builder.compile import compile_wheel
from buildkit.builder.plan import Plan
from buildkit.builder.project import Project, stated_dependencies
from buildkit.builder.provisions import dependencies_of, provide
from buildkit.builder.record import sbom
from buildkit.builder.record.components import files_holding, find_components
from buildkit.builder.record.differences import wheel_differences
from buildkit.builder.record.origins import record_origins
from buildkit.builder.speed import reuse, timing
from buildkit.builder.speed.ccache import CacheCounts
from buildkit.builder.testing import check_testable
from buildkit.builder.workspace import Workspace, prepare_source
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError
from buildkit.core.files import remove_tree
from buildkit.core.pruning import refuse_damage
from buildkit.repair import repair_wheel


@dataclass(frozen=True)
class Made:
    wheel: Path
    audit: Report
    reused: bool = False
    targets: Mapping[str, float] = field(default_factory=dict)
    cache: CacheCounts = field(default_factory=CacheCounts)


def make(context: Context, plan: Plan, workspace: Workspace, output: Path) -> Made:
    origin = record_origins(context, plan)
    # An archive is known by its checksum, and a folder only once it has been copied.
    project = prepare_source(context, plan, workspace, origin, output) if origin.is_dir() else None
    key, kept = reuse.reuse_key(context, plan, workspace), workspace.folder / f"last-{plan.python}"
    if key and (wheel := reuse.find_earlier(context, kept, key)):
        context.step("Auditing the last wheel, since nothing has changed")
        audit = audit_paths([wheel], profile=plan.profile, provided=plan.provided)
        if not any(artifact.errors for artifact in audit.artifacts):
            if plan.servers.compiler_cache or plan.servers.conan_remote:
                context.note("Nothing was compiled, so nothing went to the servers.")
            return Made(wheel, audit, reused=True)
    project = project or prepare_source(context, plan, workspace, origin, output)
    made = _from_source(context, plan, workspace, project)
    if key:
        reuse.keep(context, kept, key, made.wheel)
    return made


def make_twice(
    context: Context, plan: Plan, first: Workspace, second: Workspace, output: Path
) -> Made:
    made = make(context, plan, first, output)
    context.note("Building it a second time, to compare.")
    again = make(context, plan, second, output)
    if differences := wheel_differences(made.wheel, again.wheel):
        listed = "\n".join(f"    {each}" for each in differences)
        raise CheckFailedError(
            f"The build is not reproducible. Two builds differ in:\n{listed}",
            f"Look there for times, paths and random values. The wheels are {made.wheel} and "
            f"{again.wheel}",
        )
    remove_tree(second.folder)
    return made


def _from_source(context: Context, plan: Plan, workspace: Workspace, project: Project) -> Made:
    context.note(f"The log is {workspace.log}")
    stated = stated_dependencies(project)
    if plan.test and stated is not None:
        check_testable(context, plan, project, stated)
    provisions = provide(context, plan, workspace, project)
    if plan.test and stated is None:
        check_testable(context, plan, project, dependencies_of(project, workspace, provisions))
    if plan.lock:  # a pinned hash promises the contents
        refuse_damage(context, contents=True)
    earlier = timing.ninja_history(workspace.build)
    compiled = compile_wheel(plan, workspace, project, provisions)

    def add_record(dist_info: Path, bundled: Mapping[str, Path]) -> None:
        copied = {**compiled.copied, **bundled}
        components = find_components(plan, project, provisions, dist_info.parent, copied)
        sbom.write_sbom(dist_info, components, context.ledger.used)
        sbom.copy_licences(dist_info, components)
        for each in components:
            if each.how != "vendored" and not each.licence_files:
                context.note(f"The wheel includes {each.name}, whose licence text was not found.")
        if leaking := files_holding(dist_info.parent, os.fsencode(f"{context.home}{os.sep}")):
            context.warn(
                f"The project puts a path of this machine into {', '.join(leaking)}, so the wheel "
                "depends on BUILDKIT_HOME."
            )

    context.step("Repairing and auditing the wheel")
    repaired = repair_wheel(
        compiled.wheel,
        workspace.empty("repaired"),
        profile=plan.profile,
        library_dirs=(*plan.library_dirs, *compiled.library_folders),
        provided=plan.provided,
        amend=add_record,
        context=context,
    )
    targets = timing.target_seconds(workspace.build, earlier)
    return Made(repaired.wheel, repaired.report, False, targets, compiled.cache)
