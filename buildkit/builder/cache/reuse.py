"""Handing out the last wheel again, when nothing that went into it has changed.

Emptying the build folder unless it is certain to give what a clean build would.

Ninja goes by dates and by the dependencies that a project declares, and CMake keeps its findings
and what it has copied. ccache goes by contents, so starting afresh costs little.
"""

import json
import re
import struct
from collections.abc import Iterator
from dataclasses import astuple
from importlib import metadata, resources
from pathlib import Path

from buildkit.audit import Report, audit_paths
from buildkit.builder.cache.outside_reads import are_unchanged, outside_inputs
from buildkit.builder.env.prepare import version_variables
from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.source.tree import content_digest, copied_digests, survey_folder
from buildkit.core import cache
from buildkit.core.context import Context, fingerprint
from buildkit.core.files import (
    data_folder,
    file_digest,
    link_file,
    remove_tree,
    text_if_readable,
    write_if_changed,
)
from buildkit.core.ledger import Input
from buildkit.core.leftovers import SETTINGS_MARK
from buildkit.toolchain.wrappers import CALLS_FILE, read_calls

_STAMP = "build-inputs"
_FETCHED = ("_deps/*-src", "_deps/*-subbuild", "_deps/*-tmp", "CMakeFiles/fc-*")
_RERUN = re.compile(r"(?m)^build build\.ninja[^:]*: RERUN_CMAKE \| (.*)")
_ABSOLUTE_IN_MAKE = re.compile(r"(?<=[^\\] )/(?:\\.|[^\s\\])+")
_DEPS_HEADER = 16
_IS_DEPENDENCY_LIST = 1 << 31

_RECORD = "record.json"
_OWN_TOOLS = ("cmake", "ninja", "conan", "patchelf")


def has_unknown_inputs(plan: Plan) -> bool:
    """Whether the settings lead the build to files whose changes nobody records."""
    own_tools = plan.compiler.cc or plan.libc.folder or (plan.cuda and plan.cuda.nvcc)
    return bool(own_tools or plan.library_dirs or plan.names_other_files or plan.recipe.hooks)


def files_read(workspace: Workspace) -> set[str]:
    """By the last build's compilers and CMake, as they spell them."""
    calls = read_calls(workspace.build / CALLS_FILE)
    lists = (text_if_readable(call.headers) for call in calls if call.headers)
    headers = {name for each in lists for name in _ABSOLUTE_IN_MAKE.findall(each)}
    return {
        *(call.outside for call in calls if call.outside),
        *(each.replace("\\", "").replace("$$", "$") for each in headers),
        *_known_to_ninja(workspace.build),
    }


def has_read_outside(context: Context, workspace: Workspace) -> bool:
    """Whether the last build used a file that the project itself names by an absolute path."""
    paths = files_read(workspace)
    ours = (context.home, data_folder("recipes"), Path(str(resources.files("cmake"))))
    starts = tuple(f"{each}/" for folder in ours for each in (folder, folder.resolve()))
    return any(path.startswith("/") and not path.startswith(starts) for path in paths)


def inputs_key(context: Context, plan: Plan, workspace: Workspace) -> str:
    """Changes with all that shapes a build, except the Python and what is fetched for it."""
    recipe = plan.source.recipe_folder
    folders = [Path(str(resources.files("buildkit"))), data_folder("toolchains")]
    folders += [data_folder("recipes"), *([recipe / "conan"] if recipe else ())]
    return fingerprint(
        _key_without_code(context, plan, workspace),
        copied_digests(workspace.tree).whole,
        [content_digest(folder) for folder in folders],
        (plan.epoch, plan.tuning, version_variables()),
    )


def forget_stale(context: Context, plan: Plan, workspace: Workspace) -> None:
    """Ready the build folder, so that the build gives what a clean one would."""
    if plan.settings.secrets:
        (workspace.folder / SETTINGS_MARK).touch()
    stamp, build = workspace.folder / _STAMP, workspace.build
    keys = [inputs_key(context, plan, workspace), _key_without_code(context, plan, workspace)]
    earlier = text_if_readable(stamp).split()
    is_known = not (has_unknown_inputs(plan) or has_read_outside(context, workspace))
    is_known = is_known and are_unchanged(outside_inputs(workspace))
    if not (is_known and earlier[:2] == keys):
        # What FetchContent got is decided by the settings, and offline it cannot be had again.
        keeps = context.offline or (is_known and earlier[1:2] == keys[1:])
        _empty(build, {each for name in _FETCHED for each in build.glob(name) if keeps})
        for objects in list(workspace.cargo.glob("*/")):  # a build script says what it depends on
            remove_tree(objects)
    elif earlier[2:] != [plan.python]:  # a project may install a whole folder of modules
        for module in list(build.rglob("*.cpython-*.so")):
            remove_tree(module)
    write_if_changed(stamp, " ".join([*keys, plan.python]))


def _key_without_code(context: Context, plan: Plan, workspace: Workspace) -> str:
    stated = sorted(e for e in context.ledger.used if e.kind in ("source", "recipe", "patch"))
    settings = plan.settings.for_reuse_key() | {"python": None, "profile": plan.profile}
    digest = copied_digests(workspace.tree).without_code
    return fingerprint(stated, settings, plan.recipe.layouts, digest)


def _empty(folder: Path, kept: set[Path]) -> None:
    for entry in list(folder.glob("*")):
        if any(entry in each.parents for each in kept):
            _empty(entry, kept)
        elif entry not in kept:
            remove_tree(entry)


def _known_to_ninja(build: Path) -> Iterator[str]:
    """The files that CMake has read, and every header that a compiler has."""
    for files in _RERUN.findall(text_if_readable(build / "build.ninja")):
        yield from (re.sub(r"\$(.)", r"\1", each) for each in re.split(r"(?<!\$) ", files))
    # Records of a size and a body. A path's body ends in padding and four bytes of checksum.
    log = build / ".ninja_deps"
    content, offset = log.read_bytes() if log.is_file() else b"", _DEPS_HEADER
    while offset + 4 <= len(content):
        (size,) = struct.unpack_from("<I", content, offset)
        start, offset = offset + 4, offset + 4 + (size & ~_IS_DEPENDENCY_LIST)
        if not size & _IS_DEPENDENCY_LIST:
            yield content[start : offset - 4].rstrip(b"\0").decode(errors="surrogateescape")


def reuse_key(context: Context, plan: Plan, workspace: Workspace) -> str | None:
    """Return a key for all that goes into the wheel, or None if that cannot be listed.

    The ledger must already hold the source, recipe, patches and profile.
    """
    if workspace.afresh or has_unknown_inputs(plan):
        return None
    if (origin := plan.source.fetched or plan.source.local) and origin.is_dir():
        survey_folder(context, origin, workspace.tree, plan.source.part)
    tools = [metadata.version(name) for name in _OWN_TOOLS]
    inputs = inputs_key(context, plan, workspace)
    others = fingerprint(sorted(context.ledger.used), inputs, plan.python, tools)
    return f"{copied_digests(workspace.tree).whole}-{others}"


def find_earlier(
    context: Context, plan: Plan, workspace: Workspace, key: str
) -> tuple[Path, Report] | None:
    """The last wheel and a new audit, if it was made under `key` with the toolchain of today."""
    folder = workspace.folder / f"last-{plan.python}"
    try:
        record = json.loads((folder / _RECORD).read_bytes())
        inputs = {Input(*fields) for fields in record["inputs"]}
        wheel: Path = folder / record["wheel"]
        sound = record["key"] == key and file_digest(wheel) == record["sha256"]
        unchanged = all(_stamp(context.home / name) == at for name, at in record["entries"].items())
        unchanged = unchanged and are_unchanged(record["outside"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    pinned = context.ledger.pinned
    # Only a locked build checks its files' contents, and only an unlocked one takes the newest.
    suits = not record["locked"] if pinned is None else record["locked"] and inputs <= pinned
    if not (sound and unchanged and suits):
        return None
    context.ledger.record(inputs)
    context.step("Auditing the last wheel, since nothing has changed")
    if not (audit := audit_paths([wheel], profile=plan.profile, provided=plan.provided)).ok:
        return None
    if plan.servers.compiler_cache or plan.servers.conan_remote:
        context.note("Nothing was compiled, so nothing went to the servers.")
    return wheel, audit


def keep(context: Context, plan: Plan, workspace: Workspace, key: str, wheel: Path) -> None:
    """Keep the wheel for `find_earlier`, if all that went into it is known."""
    folder, outside = workspace.empty(f"last-{plan.python}"), outside_inputs(workspace)
    was_edited = not key.startswith(copied_digests(workspace.tree).whole)  # while it was copied
    if was_edited or outside is None or has_read_outside(context, workspace):
        return
    link_file(wheel, folder / wheel.name)
    ledger = context.ledger
    record = {
        "key": key,
        "wheel": wheel.name,
        "sha256": file_digest(wheel),
        "outside": outside,
        "locked": ledger.pinned is not None,
        "inputs": sorted(map(astuple, ledger.used)),
        "entries": {str(each.relative_to(context.home)): _stamp(each) for each in ledger.entries},
    }
    write_if_changed(folder / _RECORD, json.dumps(record))


def _stamp(entry: Path) -> str:
    return fingerprint(cache.inputs_of(entry))
