"""Handing out the last wheel again, when nothing that went into it has changed."""

import json
from dataclasses import astuple
from importlib import metadata
from pathlib import Path

from buildkit.audit import Report, audit_paths
from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.source.tree import copied_digests, survey_folder
from buildkit.builder.speed.outside import are_unchanged, outside_inputs
from buildkit.builder.speed.staleness import has_read_outside, has_unknown_inputs, inputs_key
from buildkit.core import cache
from buildkit.core.context import Context, fingerprint
from buildkit.core.files import file_digest, link_file, write_if_changed
from buildkit.core.inputs import Input

_RECORD = "record.json"
_OWN_TOOLS = ("cmake", "ninja", "conan", "patchelf")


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
