"""Getting everything that a build and its test need ahead of time, and pinning it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from buildkit.builder.bindings import fetch_java_side
from buildkit.builder.cross_tools import fetch_for_tools
from buildkit.builder.drivers import choose_driver
from buildkit.builder.env.prepare import ask_for_dependencies, prepare_environment
from buildkit.builder.inputs import fetch_source
from buildkit.builder.lockfile import Key, key_of, read_lock, with_ledger, write_lock
from buildkit.builder.plan import Plan, open_workspace
from buildkit.builder.planning import make_plan, on_usable_python
from buildkit.builder.preflight import check_source
from buildkit.builder.source.project import stated_dependencies
from buildkit.builder.test import fetch_for_test
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import output_folder
from buildkit.core.ledger import Input
from buildkit.core.prune import refuse_damage


def fetch_inputs(plan: Plan, *, context: Context | None = None) -> list[Input]:
    """Fill the cache, so that the plan can be carried out offline. Conan's packages are built."""
    given = context or Context()
    return on_usable_python(given, plan, lambda plan: _fetch(with_ledger(given, plan), plan))


def _fetch(context: Context, plan: Plan) -> list[Input]:
    with open_workspace(context, plan) as workspace:
        project = workspace.copy_source(context, plan, fetch_source(context, plan), None)
        choose_driver(plan, project)
        check_source(context, plan, project)
        environment = prepare_environment(context, plan, workspace, project)
        if plan.borrows_tools:
            fetch_for_tools(context, plan)
        if plan.settings.jar:
            fetch_java_side(context, plan, project.cmake_folder)
        if plan.test:
            if (needed := stated_dependencies(project)) is None:
                needed = ask_for_dependencies(project, environment)
            fetch_for_test(context, plan, project, needed, whole=True)
    if plan.lock:
        refuse_damage(context, contents=True)
    return sorted(context.ledger.used)


def lock_inputs(
    plans: Sequence[Plan],
    path: Path | str,
    *,
    upgrade: bool = False,
    context: Context | None = None,
) -> list[Input]:
    """Fetch the plans' inputs and pin them in a lock file, which keeps its other builds.

    With `upgrade`, these builds keep every pin too, and gain only what they lack.
    """
    path, context = Path(path), context or Context()
    output_folder(path.parent)
    builds = read_lock(path) if path.exists() else {}

    def fetch(plan: Plan) -> tuple[Key, list[Input]]:
        return key_of(plan), _fetch(with_ledger(context, plan, upgrading=upgrade), plan)

    pinned: list[Input] = []
    for plan in plans:
        settings = replace(plan.settings, lock=path if upgrade else None)
        if settings != plan.settings:
            plan = make_plan(replace(context, listener=None), settings)
        key, inputs = on_usable_python(context, plan, fetch)
        inputs += builds.get(key, ()) if upgrade else ()
        if any(each.kind == "python" and "://" in each.group for each in inputs):
            raise InputError(
                "A requirement is given by its address, which a lock file does not keep.",
                "Take it from an index, or give its wheel with --with.",
            )
        builds[key] = frozenset(inputs)
        pinned += inputs
    write_lock(path, builds)
    return sorted(set(pinned))
