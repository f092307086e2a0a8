"""The steps of a build, in the order in which they run.

    1 source, 2 environment, 3 driver, 4 repair, 5 record, 6 audit, 7 test, 8 output

`run_pipeline` takes a plan from planning.py through all of them. `run_until_fetched` stops after
the second, for `lock` and `fetch`. A driver is one way to compile a project, and one file in
drivers/. An output is one kind of result, and one file in outputs/.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from buildkit.audit import Report
from buildkit.builder import verify
from buildkit.builder.cache import reuse
from buildkit.builder.cache.ccache import compiler_cache
from buildkit.builder.cache.timing import Stopwatch, Timing, ninja_history, target_seconds
from buildkit.builder.cache.tuning import share_tools, suggesting_no_tuning, tool_build_lock
from buildkit.builder.cpu_flags import compile_for_target
from buildkit.builder.cross_tools import build_tools, fetch_for_tools
from buildkit.builder.drivers import Compiled, Job, choose_driver, tools_of
from buildkit.builder.drivers.library import fetch_java_side
from buildkit.builder.env.prepare import ask_for_dependencies, isolation_of, prepare_environment
from buildkit.builder.inputs import fetch_source, with_ledger
from buildkit.builder.library_bundling import prepare_libraries
from buildkit.builder.library_search import LibrarySearch
from buildkit.builder.outputs import BuiltWheel, Output, Result
from buildkit.builder.plan import Plan, Workspace, open_workspace
from buildkit.builder.planning import check_source
from buildkit.builder.sbom import add_sbom_and_licences
from buildkit.builder.settings import OPTIONS, Settings
from buildkit.builder.source.project import Project, stated_dependencies
from buildkit.builder.test import check_testable, fetch_for_test, run_test
from buildkit.core.context import Context, without_repeats
from buildkit.core.errors import BuildFailedError, CheckFailedError, UnavailableError
from buildkit.core.files import file_digest, output_folder, remove_tree
from buildkit.core.ledger import Input
from buildkit.core.prune import check_cache_intact, report_corrupt_cache
from buildkit.repair.wheel import Repair


@dataclass(frozen=True)
class _RawWheel:
    """A wheel as the driver has left it."""

    path: Path
    compiled: Compiled
    timing: Timing
    warnings: Sequence[str]


@dataclass(frozen=True)
class _AuditedWheel:
    """A repaired wheel that has passed its audit."""

    path: Path
    audit: Report
    reused: bool = False
    timing: Timing = field(default_factory=Timing)
    warnings: Sequence[str] = ()
    """What the project left out, downloaded or compiled itself. Such a wheel is never reused."""


def run_pipeline(
    context: Context,
    plan: Plan,
    output: Output[Result],
    folder: Path,
    before_publishing: Callable[[BuiltWheel], None] = lambda built: None,
) -> Result:
    """Carry out a plan. Nothing reaches `folder` until the audit and the test have passed."""
    stopwatch = Stopwatch(without_repeats(context.listener))
    context = with_ledger(replace(context, listener=stopwatch), plan)
    output.check(plan, folder := output_folder(folder))
    context = context.writing_to(folder)
    afresh = "one" if plan.verify_reproducible else ""
    with report_corrupt_cache(context), open_workspace(context, plan, afresh=afresh) as workspace:
        # 1 to 6. From the source to an audited wheel.
        plan, wheel = _make_wheel(context, plan, workspace, folder)
        if plan.verify_reproducible:
            context.note("Building it a second time, to compare.")
            with open_workspace(context, plan, afresh="and-another") as second:
                _, again = _make_wheel(context, plan, replace(second, log=workspace.log), folder)
                verify.check_identical(wheel.path, again.path)
                remove_tree(second.folder)

        # 7. The test, on the target's libc.
        test = run_test(context, plan, wheel.path, workspace.log) if plan.test else None
        check_pinned_contents(context)  # the test's packages are pinned too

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
            isolation=isolation_of(context, plan),
            accepted=tuple(wheel.warnings),
            timing=replace(wheel.timing, steps=stopwatch.steps()),
        )
        before_publishing(built)
        return output.publish(context, built, workspace, folder)


def run_until_fetched(context: Context, plan: Plan, *, relocking: bool = False) -> list[Input]:
    """Take steps 1 and 2, and return every input that the build and its test will use.

    Only a build shows which libraries a project asks for, so one runs if it may ask for any.
    """
    context = with_ledger(context, plan, relocking=relocking)
    with open_workspace(context, plan) as workspace:
        project = workspace.copy_source(context, plan, fetch_source(context, plan), None)
        if LibrarySearch(context, plan, workspace).may_find_more:
            context.note(f"Building {plan.recipe.name}, to see which libraries it needs")
            trial = replace(context, ledger=context.ledger.aside())
            try:
                plan, _ = _make_wheel(trial, plan, workspace, None)
            except (BuildFailedError, CheckFailedError) as error:
                context.warn(f"That build failed, so libraries may be missing: {error}")
            project = workspace.copy_source(context, plan, fetch_source(context, plan), None)
        context.ledger.record(plan.library_inputs)
        _set_up(context, plan, workspace, project, proxy={}, stop_early=True)
    return sorted(context.ledger.used)


def _make_wheel(
    context: Context, plan: Plan, workspace: Workspace, folder: Path | None
) -> tuple[Plan, _AuditedWheel]:
    """Take steps 1 to 6 until the build has its libraries. Return the last plan, and its wheel."""
    search, wheel = LibrarySearch(context, plan, workspace), None
    while not wheel:
        try:
            wheel = _attempt(context, search, workspace, folder)
        except (BuildFailedError, CheckFailedError, UnavailableError) as error:
            search.recover(error)
    search.remember()
    return search.plan, wheel


def _attempt(
    context: Context, search: LibrarySearch, workspace: Workspace, folder: Path | None
) -> _AuditedWheel | None:
    """Take steps 1 to 6, or return the last wheel if nothing that went into it has changed.

    Return None if the project is to be compiled again, with more libraries.
    """
    plan = search.start_attempt()
    origin = fetch_source(context, plan)  # 1
    key = reuse.reuse_key(context, plan, workspace)
    if key and (earlier := reuse.find_reusable_wheel(context, plan, workspace, key)):
        return _AuditedWheel(*earlier, reused=True)
    project = workspace.copy_source(context, plan, origin, folder)
    context.note(f"The log is {workspace.log}")
    with verify.refuse_downloads(plan.recipe.name, plan.settings) as proxy:
        job = _set_up(context, plan, workspace, project, proxy=proxy)  # 2
        raw = _compile(context, job)  # 3
        if search.add_optional():
            return None
        wheel = _repair_and_audit(context, job, raw)  # 4 to 6
    if key and search.is_complete and not wheel.warnings:
        reuse.keep_for_reuse(context, plan, workspace, key, wheel.path)
    return wheel


def _set_up(
    context: Context,
    plan: Plan,
    workspace: Workspace,
    project: Project,
    *,
    proxy: Mapping[str, str],
    stop_early: bool = False,
) -> Job:
    """Step 2: get the test's packages, the toolchain, the build's Python and its dependencies.

    With `stop_early`, no later step runs, so this also fetches what those would fetch.
    """
    if warning := check_source(plan, project):
        context.warn(warning)
    # The test's packages come as early as they are known, so that a lack costs no compile time.
    get_test_packages = partial(fetch_for_test, whole=True) if stop_early else check_testable
    stated = stated_dependencies(project)
    if plan.test and stated is not None:
        get_test_packages(context, plan, project, stated)
    tools = tools_of(choose_driver(plan, project))
    environment = prepare_environment(context, plan, workspace, project, proxy, tools=tools)
    if plan.test and stated is None:
        get_test_packages(context, plan, project, ask_for_dependencies(project, environment))
    if stop_early and plan.borrows_tools:
        fetch_for_tools(context, plan)
    if stop_early and plan.settings.jar:
        fetch_java_side(context, plan, project.cmake_folder)
    check_pinned_contents(context)
    return Job(plan, workspace, project, environment, environment.runner)


def _compile(context: Context, job: Job) -> _RawWheel:
    """Step 3: run the driver through ccache, and check that its wheel has what was asked for."""
    plan, workspace = job.plan, job.workspace
    if plan.borrows_tools:
        build_tools(context, plan, workspace)
    reuse.clean_stale_build(context, plan, workspace, job.environment)
    history, folder = ninja_history(workspace.build), workspace.empty("built")
    with (
        tool_build_lock(context, plan),
        compiler_cache(plan, workspace, job.environment) as ccache,
        suggesting_no_tuning(plan),
        verify.explain_failed_downloads(plan.recipe.name, workspace.log, offline=context.offline),
    ):
        driver = choose_driver(plan, job.project)
        compiled = compile_for_target(driver, replace(job, runner=ccache.runner), folder)
        # With unknown inputs, the user may have asked for such a header.
        if job.environment.isolation != "sandbox" and not reuse.has_unknown_inputs(plan):
            verify.check_no_host_headers(reuse.files_read(workspace))
        share_tools(context, plan, workspace)
    wheel = verify.only_wheel(folder, workspace.log)
    warnings = verify.missing_extensions(wheel, workspace.log, workspace.tree)
    _fail_unless_allowed(warnings, plan.settings, "allow_missing_extensions")
    warnings += verify.unpinned_downloads(plan.recipe, plan.settings, workspace)
    if plan.cuda:
        verify.check_gpu_code(wheel, plan.cuda.compute, required=plan.requires_gpu_code)
    timing = Timing(targets=target_seconds(workspace.build, history), cache=ccache.counts())
    return _RawWheel(wheel, compiled, timing, warnings)


def _repair_and_audit(context: Context, job: Job, raw: _RawWheel) -> _AuditedWheel:
    """Steps 4 to 6: bundle the libraries, record what is inside, and audit the result."""
    plan, environment, compiled = job.plan, job.environment, raw.compiled
    context.step("Repairing and auditing the wheel", "repairing")
    with context.scratch() as scratch:
        ready = prepare_libraries(job, raw.path)
        repair = Repair(ready.wheel, scratch, plan.profile, plan.provided)
        from_host = verify.host_compiled_files(environment.toolchain, scratch)
        _fail_unless_allowed(from_host, plan.settings, "allow_host_compiler")
        for warning in (warnings := [*raw.warnings, *from_host]):
            context.warn(warning)
        folders = [*plan.library_dirs, *ready.folders, *compiled.library_folders]
        repair.fix_binaries([*folders, *environment.library_folders], replaced=ready.replaced)
        bundled = ready.origins_of(repair.bundled)
        top = job.project.cmake_folder
        vendored = {name: top / place for name, place in plan.recipe.vendored.items()}
        add_sbom_and_licences(
            environment, repair.dist_info, {**compiled.copied, **bundled}, vendored
        )
        wheel = repair.pack(job.workspace.empty("repaired"))
        return _AuditedWheel(wheel, repair.audit(wheel), timing=raw.timing, warnings=warnings)


def check_pinned_contents(context: Context) -> None:
    """Fail if the ledger has pins and a cache entry that it handed out has been altered."""
    if context.ledger.pinned is not None or context.ledger.relocking:
        check_cache_intact(context, contents=True)


def _fail_unless_allowed(faults: Sequence[str], settings: Settings, switch: str) -> None:
    if faults and not getattr(settings, switch):
        option = OPTIONS[switch].usage
        raise BuildFailedError("\n".join(faults), f"To accept such a wheel, pass {option}.")
