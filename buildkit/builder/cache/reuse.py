"""Decide what an earlier build may contribute: its whole wheel, its build folder, or nothing.

One key, `_inputs_key`, covers all that shapes a build. While it stays the same, the last wheel is
reused, and another Python may use the same build folder. Any change empties that folder, since
Ninja goes by dates and declared dependencies, and CMake keeps what it has found and copied. ccache
goes by contents, so starting from an empty folder costs little.

What a project's scripts read from outside its source is recorded beside the key. A build has an
empty home, a clean environment and a copy of the source, so a script reaches other files only by an
absolute path. Python reports the paths that it uses. For CMake, make and the shell, the paths that
the build scripts spell out are taken.
"""

import json
import os
import re
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import astuple
from importlib import metadata, resources
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from buildkit.audit import Report, audit_paths
from buildkit.builder.env.prepare import Environment, isolation_of, version_variables
from buildkit.builder.env.python import build_limits_key
from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.runner import Runner
from buildkit.builder.source.prebuilt import BUILD_SCRIPT
from buildkit.builder.source.tree import content_digest, record_digests, recorded_digests
from buildkit.core import cache
from buildkit.core.context import Context, fingerprint
from buildkit.core.files import (
    data_folder,
    file_digest,
    link_file,
    remove_tree,
    text_if_readable,
    walk_files,
    write_if_changed,
)
from buildkit.core.ledger import Input
from buildkit.sandbox.build_view import moved
from buildkit.toolchain.wrappers import CALLS_FILE, read_calls

_READS_RECORD = "outside-inputs.json"
_AT_START = "watcher/at-start.json"
_WATCHER = Path(__file__).with_name("outside_reads_worker.py")
_BARE_PATH = re.compile(r"(?:(?<![^\s\"'(=<,;\[@])|(?<=-[IL]))/[\w.+~@/-]+")
_QUOTED_PATH = re.compile(r"""["'](/[^"'\n\\$*{]+)""")
_HOOK_ARGUMENTS = re.compile(r"/tmp\w{8}/input\.json$")  # pyproject-hooks', which a kill leaves
_VIRTUAL_FOLDERS = ("/dev/", "/proc/", "/sys/")
# Scripts search these for programs and libraries, and would not read all that is in them.
_SYSTEM_FOLDER = re.compile(r"/(tmp|var|var/tmp|etc|opt|home|root|(usr|s?bin|lib\d*)(/.*)?)?")
_MAX_FILES = 5000
_MAX_HASHED_BYTES = 64 << 20

_STAMP = "build-inputs"
_RECORD = "record.json"
_BUILD_TOOLS = ("cmake", "ninja", "conan", "patchelf")
_FETCH_CONTENT = ("_deps/*-src", "_deps/*-subbuild", "_deps/*-tmp", "CMakeFiles/fc-*")
_RERUN_CMAKE = re.compile(r"(?m)^build build\.ninja[^:]*: RERUN_CMAKE \| (.*)")
_ABSOLUTE_IN_MAKE = re.compile(r"(?<=[^\\] )/(?:\\.|[^\s\\])+")
_DEPS_HEADER_BYTES = 16
_IS_DEPENDENCY_LIST = 1 << 31


class _InputsKey(NamedTuple):
    configuration: str
    """Covers the settings, recipe, patches and build scripts, but not the project's code."""
    everything: str


def reuse_key(context: Context, plan: Plan, workspace: Workspace) -> str | None:
    """Return a key for all that goes into the wheel, or None if that cannot be listed.

    The ledger must already hold the source, recipe, patches and profile.
    """
    if workspace.afresh or has_unknown_inputs(plan):
        return None
    if (origin := plan.source.fetched or plan.source.local) and origin.is_dir():
        record_digests(context, origin, workspace.tree, plan.source.part)
    tools = [metadata.version(name) for name in _BUILD_TOOLS]
    inputs = _inputs_key(context, plan, workspace)
    isolation = isolation_of(context, plan)
    python = (plan.python, build_limits_key())
    others = fingerprint(sorted(context.ledger.used), inputs, python, tools, isolation)
    return f"{recorded_digests(workspace.tree).whole}-{others}"


def find_reusable_wheel(
    context: Context, plan: Plan, workspace: Workspace, key: str
) -> tuple[Path, Report] | None:
    """Return the last wheel and a new audit of it, if `key` and the toolchain are the same."""
    folder = workspace.folder / f"last-{plan.python}"
    try:
        record = json.loads((folder / _RECORD).read_bytes())
        inputs = {Input(*fields) for fields in record["inputs"]}
        wheel: Path = folder / record["wheel"]
        is_current = (
            record["key"] == key
            and file_digest(wheel) == record["sha256"]
            and all(_entry_key(context.home / name) == it for name, it in record["entries"].items())
            and _are_unchanged(record["outside"])
        )
    except (OSError, ValueError, KeyError, TypeError):
        return None
    pinned = context.ledger.pinned
    # Only a locked build checks its files' contents, and only an unlocked one takes the newest.
    fits_lock = not record["locked"] if pinned is None else record["locked"] and inputs <= pinned
    if not (is_current and fits_lock):
        return None
    context.ledger.record(inputs)
    context.step("Auditing the last wheel, since nothing has changed", "auditing")
    if not (audit := audit_paths([wheel], profile=plan.profile, provided=plan.provided)).ok:
        return None
    if plan.servers.compiler_cache or plan.servers.conan_remote:
        context.note("Nothing was compiled, so nothing went to the servers.")
    return wheel, audit


def clean_stale_build(
    context: Context, plan: Plan, workspace: Workspace, environment: Environment
) -> None:
    """Remove whatever in the build folders could make the result differ from a clean build's."""
    build, key = workspace.build, _inputs_key(context, plan, workspace)
    stamp = {
        "configuration": fingerprint(key.configuration, _tools_key(environment), workspace.folder),
        "everything": key.everything,
        "python": fingerprint(plan.python, environment.venv),
    }
    earlier = text_if_readable(workspace.folder / _STAMP).split()
    changed = {name for name, value in stamp.items() if f"{name}={value}" not in earlier}
    if (
        has_unknown_inputs(plan)
        or _has_read_outside(context, workspace)
        or not _are_unchanged(_outside_inputs(workspace))
    ):
        changed = set(stamp)

    if changed & {"configuration", "everything"}:
        # The configuration decides what FetchContent gets, and offline that cannot be had again.
        keeps_fetched = context.offline or "configuration" not in changed
        _empty(build, {it for name in _FETCH_CONTENT for it in build.glob(name) if keeps_fetched})
        # Cargo sees neither our wrappers nor undeclared inputs. rustc.sh goes by contents.
        _empty(workspace.cargo, set() if "configuration" in changed else {workspace.cargo / "kept"})
    elif "python" in changed:
        remove_tree(build / "CMakeCache.txt")
        for module in list(build.rglob("*.cpython-*.so")):  # a project may install a whole folder
            remove_tree(module)
    build.mkdir(exist_ok=True)
    write_if_changed(workspace.folder / _STAMP, " ".join(map("=".join, stamp.items())))


def keep_for_reuse(
    context: Context, plan: Plan, workspace: Workspace, key: str, wheel: Path
) -> None:
    """Keep the wheel for `find_reusable_wheel`, if all that went into it is known."""
    folder, outside = workspace.empty(f"last-{plan.python}"), _outside_inputs(workspace)
    was_edited = not key.startswith(recorded_digests(workspace.tree).whole)  # while it was copied
    if was_edited or outside is None or _has_read_outside(context, workspace):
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
        "entries": {str(it.relative_to(context.home)): _entry_key(it) for it in ledger.entries},
    }
    write_if_changed(folder / _RECORD, json.dumps(record))


def has_unknown_inputs(plan: Plan) -> bool:
    """Tell whether the settings lead the build to files whose changes nobody records."""
    own_tools = plan.compiler.cc or plan.libc.folder or (plan.cuda and plan.cuda.nvcc)
    own_folders = plan.library_dirs or plan.settings.allowed_paths
    return bool(own_tools or own_folders or plan.names_other_files or plan.recipe.hooks)


def files_read(workspace: Workspace) -> set[str]:
    """Return the paths that the last build's compilers and CMake read, as they spell them."""
    calls = read_calls(workspace.build / CALLS_FILE)
    depfiles = (text_if_readable(call.headers) for call in calls if call.headers)
    headers = {name for each in depfiles for name in _ABSOLUTE_IN_MAKE.findall(each)}
    files = {
        *(call.outside for call in calls if call.outside),
        *(each.replace("\\", "").replace("$$", "$") for each in headers),
        *_known_to_ninja(workspace.build),
    }
    return {re.sub(f"^{moved(Path('/usr'))}/", "/usr/", each) for each in files}


def _inputs_key(context: Context, plan: Plan, workspace: Workspace) -> _InputsKey:
    """Return the key for all that shapes a build, except the Python and the fetched tools."""
    stated = sorted(e for e in context.ledger.used if e.kind in ("source", "recipe", "patch"))
    settings = plan.settings.for_reuse_key() | {"python": None, "profile": plan.profile}
    source, recipe = recorded_digests(workspace.tree), plan.source.recipe_folder
    folders = [Path(str(resources.files("buildkit"))), data_folder("toolchains")]
    folders += [data_folder("recipes"), *([recipe / "conan"] if recipe else ())]
    configuration = fingerprint(
        stated, settings, plan.recipe.layouts, plan.defines, source.without_code
    )
    everything = fingerprint(
        configuration,
        source.whole,
        [content_digest(folder) for folder in folders],
        (plan.epoch, plan.tuning, version_variables()),
    )
    return _InputsKey(configuration, everything)


def _tools_key(environment: Environment) -> str:
    """Return a key for the compilers and libraries that were fetched for the build."""
    tools = environment.toolchain
    return fingerprint(
        (tools.identity, tools.compilers, tools.sysroot, tools.cuda, tools.link_flags),
        (environment.dependencies, environment.libraries, environment.rust, environment.isolation),
        text_if_readable(environment.files.cc),
    )


def _entry_key(cache_entry: Path) -> str:
    return fingerprint(cache.inputs_of(cache_entry))


def _has_read_outside(context: Context, workspace: Workspace) -> bool:
    """Tell whether the last build used a file that the project names by an absolute path."""
    ours = (context.home, data_folder("recipes"), Path(str(resources.files("cmake"))))
    starts = tuple(f"{each}/" for folder in ours for each in (folder, folder.resolve()))
    return any(it.startswith("/") and not it.startswith(starts) for it in files_read(workspace))


def _empty(folder: Path, kept: set[Path]) -> None:
    """Remove everything in `folder` but the paths in `kept`."""
    for entry in list(folder.glob("*")):
        if any(entry in each.parents for each in kept):
            _empty(entry, kept)
        elif entry not in kept:
            remove_tree(entry)


def _known_to_ninja(build: Path) -> Iterator[str]:
    """Yield the files that CMake has read, and every header that a compiler has.

    The dependency log names each header once. `ninja -t deps` would print it again for every
    object file that includes it, which is far slower for a large project.
    """
    for files in _RERUN_CMAKE.findall(text_if_readable(build / "build.ninja")):
        yield from (re.sub(r"\$(.)", r"\1", each) for each in re.split(r"(?<!\$) ", files))
    # Records of a size and a body. A path's body ends in padding and four bytes of checksum.
    log = build / ".ninja_deps"
    content, offset = log.read_bytes() if log.is_file() else b"", _DEPS_HEADER_BYTES
    while offset + 4 <= len(content):
        (size,) = struct.unpack_from("<I", content, offset)
        start, offset = offset + 4, offset + 4 + (size & ~_IS_DEPENDENCY_LIST)
        if not size & _IS_DEPENDENCY_LIST:
            yield content[start : offset - 4].rstrip(b"\0").decode(errors="surrogateescape")


@contextmanager
def watching_scripts(runner: Runner, plan: Plan, workspace: Workspace) -> Iterator[Runner]:
    """Yield a runner for the build, and afterwards record what it has read from outside."""
    (workspace.folder / _READS_RECORD).unlink(missing_ok=True)
    folder, started = workspace.empty("watcher"), time.time_ns()
    (folder / "sitecustomize.py").write_bytes(_WATCHER.read_bytes())
    (folder / "notes").touch()
    files = () if plan.source.is_built_in else walk_files(workspace.tree)
    scripts = (each for each in files if BUILD_SCRIPT.fullmatch(each.name))
    named = {path for script in scripts for path in _paths_in(text_if_readable(script))}
    if advice := runner.hidden_advice(sorted(named)):  # a script may go on without it in silence
        runner.context.warn(f"The project's build files name a path of yours. {advice}")
    search = os.pathsep.join(filter(None, (str(folder), runner.env.get("PYTHONPATH"))))
    states = _states(workspace, _with_contents(named), started)
    write_if_changed(workspace.folder / _AT_START, json.dumps([started, states]))
    try:
        yield runner.with_env({"PYTHONPATH": search})
    finally:
        _write_record(workspace)


def _outside_inputs(workspace: Workspace) -> dict[str, str] | None:
    """Return the state of each outside path that the last build used, or None if unknown."""
    if (workspace.folder / _AT_START).exists():  # that build was killed
        _write_record(workspace)
    with suppress(OSError, ValueError):
        return dict(json.loads((workspace.folder / _READS_RECORD).read_bytes()))
    return None


def _are_unchanged(states: Mapping[str, str] | None) -> bool:
    return states is not None and all(_state(path) == state for path, state in states.items())


def _write_record(workspace: Workspace) -> None:
    """Turn the watcher's notes into the record, unless they show inputs that cannot be known."""
    started, at_start = json.loads((workspace.folder / _AT_START).read_bytes())
    lines = os.fsdecode((workspace.folder / "watcher/notes").read_bytes()).split("\0")
    noted = {(kind, text) for kind, _, text in (line.partition(" ") for line in set(lines))}
    named = {path for kind, text in noted if kind == "command" for path in _paths_in(text)}
    inputs = {text for kind, text in noted if kind == "file"} | _with_contents(named)
    inputs = {each for each in inputs if not _HOOK_ARGUMENTS.search(each)}
    states = _states(workspace, inputs, started) | at_start
    if ("network", "") not in noted and None not in states.values():
        write_if_changed(workspace.folder / _READS_RECORD, json.dumps(states))
    (workspace.folder / _AT_START).unlink()


def _with_contents(paths: set[str]) -> set[str]:
    """Add /** to each folder, so that its state covers all that is in it."""
    return {f"{path}/**" if os.path.isdir(path) else path for path in paths}  # noqa: PTH112


def _states(workspace: Workspace, paths: set[str], started: int) -> dict[str, str | None]:
    ours = (f"{workspace.folder.parents[1]}/", *_VIRTUAL_FOLDERS)
    return {it: _state(it, started) for it in paths if not f"{it}/".startswith(ours)}


def _paths_in(text: str) -> set[str]:
    found = {*_BARE_PATH.findall(text), *_QUOTED_PATH.findall(text)}
    paths = {os.path.normpath(each) for each in found if not each.startswith("//")}
    return {it for it in paths if not (_SYSTEM_FOLDER.fullmatch(it) and os.path.isdir(it))}  # noqa: PTH112


def _state(name: str, started: int | None = None) -> str | None:
    """Describe a file, a folder's list of names, or with /** all that is in a folder.

    Returns None for too many files, and for one that has been edited since the build `started`.
    """
    path = Path(name.removesuffix("/**"))
    try:
        if name.endswith("/**"):
            files = sorted(islice(path.rglob("*"), _MAX_FILES))
            states = [(str(each), _state(str(each), started)) for each in files]
            is_known = len(files) < _MAX_FILES and all(state for _, state in states)
            return fingerprint(states) if is_known else None
        status = path.stat()
        if path.is_dir():
            return fingerprint(sorted(each.name for each in path.iterdir()))
        if not path.is_file():
            return "special"
        if started and started < status.st_mtime_ns <= time.time_ns():
            return None
        if status.st_size > _MAX_HASHED_BYTES:
            return fingerprint(status.st_size, status.st_ino, status.st_ctime_ns)
        return file_digest(path)
    except (OSError, ValueError):
        return "unreadable"
