"""Every step of a build, in order.

    1 source, 2 environment, 3 driver, 4 repair, 5 record, 6 audit, 7 test, 8 output

A driver is one way to compile a project, and one file in drivers/. An output is one kind of result,
and one file in outputs/. The plan comes from planning.py.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from buildkit.audit import Report
from buildkit.builder.cache import reuse
from buildkit.builder.cache.ccache import compiler_cache
from buildkit.builder.cache.reuse import forget_stale
from buildkit.builder.cache.timing import Stopwatch, Timing, ninja_history, target_seconds
from buildkit.builder.cache.tuning import blaming_tuning, one_maker_of_tools, share_tools
from buildkit.builder.cpu_flags import compile_for_target
from buildkit.builder.cross_tools import provide_tools
from buildkit.builder.drivers import Job, choose_driver
from buildkit.builder.env.prepare import ask_for_dependencies, prepare_environment
from buildkit.builder.inputs import fetch_source
from buildkit.builder.lockfile import with_ledger
from buildkit.builder.outputs import BuiltWheel, Output
from buildkit.builder.plan import Plan, Workspace, open_workspace
from buildkit.builder.preflight import check_source
from buildkit.builder.sbom import add_record
from buildkit.builder.settings import OPTIONS
from buildkit.builder.source.project import Project, stated_dependencies
from buildkit.builder.test import check_testable, run_test
from buildkit.builder.verify import (
    blaming_downloads,
    check_gpu_code,
    check_identical,
    dropped_extensions,
    made_by_own_compilers,
    only_wheel,
    refuse_own_headers,
    refusing_downloads,
    unpinned_downloads,
)
from buildkit.core.context import Context, without_repeats
from buildkit.core.errors import BuildFailedError
from buildkit.core.files import file_digest, output_folder, remove_tree
from buildkit.core.prune import blaming_damage, refuse_damage
from buildkit.repair.wheel import Repair

Result = TypeVar("Result")


@dataclass(frozen=True)
class AuditedWheel:
    path: Path
    audit: Report
    reused: bool = False
    timing: Timing = field(default_factory=Timing)
    warnings: Sequence[str] = ()
    """What the project left out, downloaded or compiled itself. Such a wheel is never reused."""


def run_pipeline(context: Context, plan: Plan, output: Output[Result], folder: Path) -> Result:
    """Carry out a plan. Nothing reaches `folder` until the audit and the test have passed."""
    stopwatch = Stopwatch(without_repeats(context.listener))
    context = with_ledger(replace(context, listener=stopwatch), plan)
    output.check(plan, folder := output_folder(folder))
    context = context.writing_to(folder)
    afresh = "one" if plan.verify_reproducible else ""
    with blaming_damage(context), open_workspace(context, plan, afresh=afresh) as workspace:
        wheel = _reuse_or_build(context, plan, workspace, folder)  # steps 1 to 6
        if plan.verify_reproducible:
            context.note("Building it a second time, to compare.")
            with open_workspace(context, plan, afresh="and-another") as second:
                again = _reuse_or_build(context, plan, replace(second, log=workspace.log), folder)
                check_identical(wheel.path, again.path)
                remove_tree(second.folder)

        # 7. The test, on the target's libc.
        test = run_test(context, plan, wheel.path, workspace.log) if plan.test else None
        if plan.lock:  # the test's packages are pinned too
            refuse_damage(context, contents=True)

        # 8. The output.
        workspace.log.touch()
        built = BuiltWheel(
            path=wheel.path,
            plan=plan,
            audit=wheel.audit,
            test=test,
            log=workspace.log,
            sha256=file_digest(wheel.path),
            inputs=tuple(sorted(context.ledger.used)),
            reused=wheel.reused,
            accepted=tuple(wheel.warnings),
            timing=replace(wheel.timing, steps=stopwatch.steps()),
        )
        return output.publish(context, built, workspace, folder)


def _reuse_or_build(
    context: Context, plan: Plan, workspace: Workspace, folder: Path
) -> AuditedWheel:
    # 1. The source, which is copied only if the last wheel cannot be reused.
    origin = fetch_source(context, plan)
    key = reuse.reuse_key(context, plan, workspace)
    if key and (earlier := reuse.find_earlier(context, plan, workspace, key)):
        return AuditedWheel(*earlier, reused=True)
    project = workspace.copy_source(context, plan, origin, folder)
    with refusing_downloads(plan) as proxy:
        wheel = _build(context, plan, workspace, project, proxy)
    if key and not wheel.warnings:
        reuse.keep(context, plan, workspace, key, wheel.path)
    return wheel


def _build(
    context: Context, plan: Plan, workspace: Workspace, project: Project, proxy: Mapping[str, str]
) -> AuditedWheel:
    context.note(f"The log is {workspace.log}")
    driver, stated = choose_driver(plan, project), stated_dependencies(project)
    check_source(context, plan, project)
    if plan.test and stated is not None:
        check_testable(context, plan, project, stated)

    # 2. The environment: the toolchain, the build's Python, Conan's packages and build tools.
    environment = prepare_environment(context, plan, workspace, project, proxy)
    if plan.test and stated is None:
        check_testable(context, plan, project, ask_for_dependencies(project, environment))
    if plan.lock:  # a pinned hash promises the contents
        refuse_damage(context, contents=True)
    if plan.borrows_tools:
        provide_tools(context, plan, workspace)

    # 3. The driver compiles the project.
    forget_stale(context, plan, workspace)
    history, unrepaired = ninja_history(workspace.build), workspace.empty("built")
    with (
        one_maker_of_tools(context, plan),
        compiler_cache(plan, workspace, environment) as ccache,
        blaming_tuning(plan),
        blaming_downloads(context, plan.recipe.name, workspace.log),
    ):
        job = Job(plan, workspace, project, environment, ccache.runner)
        compiled = compile_for_target(driver, job, unrepaired)
        refuse_own_headers(plan, workspace)
        share_tools(context, plan, workspace)
    wheel = only_wheel(unrepaired, workspace.log)
    missing = dropped_extensions(wheel, workspace.log, workspace.tree)
    _require_accepted(plan, missing, "allow_missing_extensions")
    warnings = [*missing, *unpinned_downloads(plan, workspace)]
    if plan.cuda:
        check_gpu_code(wheel, plan.cuda.compute, required=plan.requires_gpu_code)
    timing = Timing(targets=target_seconds(workspace.build, history), cache=ccache.counts())

    # 4 to 6. Repair, the record of what is inside, and the audit.
    context.step("Repairing and auditing the wheel")
    with context.scratch() as scratch:
        repair = Repair(wheel, scratch, plan.profile, plan.provided)
        from_host = made_by_own_compilers(environment.toolchain, scratch)
        _require_accepted(plan, from_host, "allow_host_compiler")
        warnings += from_host
        for warning in warnings:
            context.warn(warning)
        repair.mend([*plan.library_dirs, *compiled.library_folders, *environment.library_folders])
        vendored = {name: project.cmake_folder / at for name, at in plan.recipe.vendored.items()}
        add_record(environment, repair.dist_info, {**compiled.copied, **repair.bundled}, vendored)
        wheel = repair.pack(workspace.empty("repaired"))
        return AuditedWheel(wheel, repair.audit(wheel), timing=timing, warnings=warnings)


def _require_accepted(plan: Plan, faults: Sequence[str], setting: str) -> None:
    """Fail on any of the faults, unless the user has turned that setting on."""
    if faults and not getattr(plan.settings, setting):
        option = OPTIONS[setting].usage
        raise BuildFailedError("\n".join(faults), f"To accept such a wheel, pass {option}.")
