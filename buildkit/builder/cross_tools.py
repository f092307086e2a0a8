"""Build the programs that a cross build runs, such as protoc, once for this machine."""

import filecmp
import shutil
from dataclasses import replace
from pathlib import Path

from buildkit.builder.cache.ccache import compiler_cache
from buildkit.builder.cache.reuse import clean_stale_build
from buildkit.builder.cache.tuning import share_tools, shared_tools
from buildkit.builder.drivers import Job, cmake
from buildkit.builder.env.prepare import prepare_environment
from buildkit.builder.inputs import fetch_source
from buildkit.builder.plan import Plan, Workspace, open_workspace
from buildkit.builder.planning import make_plan, with_locked_tools
from buildkit.builder.settings import Settings
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.network import conda
from buildkit.target.profile import Libc, Profile

_THIS_MACHINE = Profile(name="build-machine", libc=Libc(version=conda.OLDEST_GLIBC))


def build_tools(context: Context, plan: Plan, workspace: Workspace) -> None:
    """Put the programs into the workspace, each at its path in a native build folder."""
    assert plan.recipe.cross
    native = _native_plan(context, plan)
    # Whether they had to be built must leave no mark on the wheel or its report.
    context = replace(context, ledger=context.ledger.aside())
    origin, places = fetch_source(context, native), plan.recipe.cross.tools
    shared = shared_tools(context, native)
    if shared and all((shared / name).is_file() for name in places):
        _copy_changed({shared / name: workspace.tools / place for name, place in places.items()})
        return
    context.note(f"First {', '.join(places)} are built for this machine.")
    lean = _for_tools_alone(native)
    with open_workspace(context, lean) as own:
        own = replace(own, log=workspace.log)
        project = own.copy_source(context, lean, origin, None)
        environment = prepare_environment(context, lean, own, project)
        clean_stale_build(context, lean, own, environment)
        with compiler_cache(lean, own, environment) as ccache:
            job = Job(lean, own, project, environment, ccache.runner)
            cmake.configure(job).compile(list(places))
        share_tools(context, native, own)
        _copy_changed({own.build / place: workspace.tools / place for place in places.values()})


def fetch_for_tools(context: Context, plan: Plan) -> None:
    """Fetch all that `build_tools` needs, without building them."""
    lean = _for_tools_alone(native := _native_plan(context, plan))
    with open_workspace(context, lean) as own:
        project = own.copy_source(context, lean, fetch_source(context, native), None)
        prepare_environment(context, lean, own, project)


def _native_plan(context: Context, plan: Plan) -> Plan:
    """Return the plan of the same release for this machine."""
    source, version = plan.source, plan.source.selection.version
    settings = Settings(
        f"{source.recipe_folder}=={version}" if version else str(source.recipe_folder),
        _THIS_MACHINE,
        tree=source.local,
        python=plan.python,
        jobs=plan.jobs,
        test=False,
        allowed_paths=plan.settings.allowed_paths,
        allow_unpinned_downloads=plan.settings.allow_unpinned_downloads,
        tuning=plan.tuning is not None,
    )
    # Its notes would be about a target that the user has not asked for.
    native = make_plan(replace(context, listener=None), settings)
    native = with_locked_tools(native, context.ledger.pinned or ())
    return replace(native, servers=plan.servers, built_in_profile=True)


def _for_tools_alone(native: Plan) -> Plan:
    """Return the plan with the recipe's `cross.for_tools` applied, to build only the tools.

    The tools are still shared under the name of the whole plan, which native builds look for.
    """
    recipe = native.recipe
    assert recipe.cross
    lean = recipe.with_variant(recipe.cross.for_tools)
    return replace(native, source=native.source.with_recipe(lean))


def _copy_changed(programs: dict[Path, Path]) -> None:
    for program, copy in programs.items():
        if not program.is_file():
            raise InputError(f"The build did not produce {program}.", "Correct [cross.tools].")
        if not (copy.is_file() and filecmp.cmp(program, copy, shallow=False)):  # or all would rerun
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(program, copy)
