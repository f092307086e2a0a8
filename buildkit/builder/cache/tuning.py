"""Apply a recipe's tuning.toml to its CMake project, and share its build tools between builds.

Those tools, such as code generators, run on the build machine, so one copy does for every profile.
"""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from buildkit.builder.plan import Plan, Workspace
from buildkit.core import cache
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import BuildFailedError, InputError
from buildkit.core.files import data_folder, file_digest, read_text, write_if_changed
from buildkit.recipe.catalog import RECIPE_FILE
from buildkit.recipe.tuning import CUDA_TUNING_FILE
from buildkit.target.host import host_cpu_level, host_glibc
from buildkit.toolchain.render import write_template

# CMake writes one line here for each tool that this build compiles itself.
_OWN_TOOLS = "buildkit-tools.txt"
_HELPERS = ("tuning-functions.cmake", "precompiled.sh", "as-built.sh", "openmp-on-libgomp.c")


def write_tuning(context: Context, plan: Plan, workspace: Workspace) -> Path:
    """Write the CMake file that applies the tuning, and return it for CMAKE_PROJECT_INCLUDE."""
    folder = workspace.folder / "toolchain"
    for name in _HELPERS:
        write_if_changed(folder / name, read_text(data_folder("toolchains") / name))
    compiles_own = workspace.afresh or (workspace.build / _OWN_TOOLS).exists()
    shared = None if compiles_own else shared_tools(context, plan)
    context.ledger.entries.update([shared] if shared else [])
    values = {"tuning": plan.tuning, "shared": shared, "own_tools": _OWN_TOOLS, "regex": _regex}
    return write_template(folder / "tuning.cmake", {**values, "as_tested": _is_as_tested(plan)})


@contextmanager
def suggesting_no_tuning(plan: Plan) -> Iterator[None]:
    """Suggest --no-tuning if the block fails with settings that the tuning was not tested with."""
    try:
        yield
    except BuildFailedError as error:
        if not plan.tuning or _is_as_tested(plan):
            raise
        advice = "The recipe's tuning is untested with your -D or flags. Try --no-tuning."
        raise BuildFailedError(error.cause, f"{error.cure}\n{advice}".strip()) from error


def shared_tools(context: Context, plan: Plan) -> Path | None:
    """Return the cache folder with the plan's tools, if some build has already made them."""
    if not (plan.tuning and plan.tuning.tools) or plan.names_other_files:
        return None
    cache.hold(entry := context.folder("tools") / _tools_entry_name(context, plan))
    return entry if cache.is_complete(entry) else None


@contextmanager
def tool_build_lock(context: Context, plan: Plan) -> Iterator[None]:
    """Let one of several parallel builds make the tools, while the others wait for them."""
    if context.job_slot and plan.tuning and plan.tuning.tools and not plan.names_other_files:
        with context.lock(f"the-tools-of-{_tools_entry_name(context, plan)}"):
            if not shared_tools(context, plan):
                yield
                return
    yield


def share_tools(context: Context, plan: Plan, workspace: Workspace) -> None:
    """Store the tools that this build has compiled in the cache, for other builds."""

    def fill(entry: Path) -> None:
        for line in read_text(workspace.build / _OWN_TOOLS).splitlines():
            name, _, program = line.partition("=")
            if not Path(program).is_file():
                raise InputError(
                    f"The build never made the tool {name}.",
                    "Remove it from 'tools' in tuning.toml.",
                )
            shutil.copy(program, entry / name)

    may_share = not (workspace.afresh or plan.names_other_files or plan.as_library)
    if may_share and plan.tuning and plan.tuning.tools and (workspace.build / _OWN_TOOLS).exists():
        context.cached("tools", _tools_entry_name(context, plan), fill)


def _is_as_tested(plan: Plan) -> bool:
    return not (plan.user_defines or plan.profile.has_flags)


def _tools_entry_name(context: Context, plan: Plan) -> str:
    """Return the name of the tools' cache entry, which leaves out all that concerns the target.

    That includes a patch for what a target lacks, since a tool runs on this machine.
    """
    patches = [file_digest(patch.file) for patch in plan.patches if not patch.when_lacking]
    # The digest of recipe.toml covers those patches too, so its settings come from the plan.
    unrelated = (RECIPE_FILE, CUDA_TUNING_FILE)
    kept = (e for e in context.ledger.used if e.kind == "recipe" and e.name not in unrelated)
    # Nor does it matter to a tool whether the rest is for GPUs, or is only the library.
    variants = filter(None, (plan.recipe.cuda, plan.recipe.library))
    varying = {key for variant in variants for key in variant.cmake.defines}
    defines = {key: value for key, value in plan.defines.items() if key not in varying}
    source = (plan.source.selection.sha256, patches, sorted(kept), plan.recipe.conan)
    for_tools = plan.recipe.cross and plan.recipe.cross.for_tools
    machine = (host_cpu_level(), host_glibc())
    return f"{plan.recipe.name}-{fingerprint(source, defines, for_tools, machine)}"


def _regex(patterns: Sequence[str]) -> str:
    """Return a CMake regex for a name, or the end of a path, that fits one of the patterns."""
    choices = (re.sub(r"[.+]", r"[\g<0>]", each).replace("*", ".*") for each in patterns)
    return f"(^|/)({'|'.join(choices)})$" if patterns else "^$"
