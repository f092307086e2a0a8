"""bundle.json: what a bundle was made of, and whether it is still as it was written."""

import json
from pathlib import Path
from typing import Any

from buildkit.builder.record.lockfile import Pin
from buildkit.builder.source.tree import content_digest
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import file_digest, read_text
from buildkit.core.inputs import Input, Ledger
from buildkit.core.limits import parse_json
from buildkit.core.redaction import redact
from buildkit.sandbox.wheels import GIVEN

BUNDLE_FORMAT = 1
RECORD_FILE = "bundle.json"
_TEMPLATE = ".manifest.template"


def write_record(folder: Path, fields: dict[str, Any]) -> None:
    record = {"schema": BUNDLE_FORMAT, **fields, "digests": _digests(folder)}
    (folder / RECORD_FILE).write_text(redact(json.dumps(record, indent=2)) + "\n", "utf-8")


def check_unmodified(folder: Path) -> None:
    """Only a bundle that nobody has edited or added to may be replaced."""
    found = _digests(folder) if folder.exists() else {}
    record = _read(folder / RECORD_FILE) if (folder / RECORD_FILE).exists() else {}
    if not isinstance(written := record.get("digests", {}), dict):
        raise _unreadable(folder / RECORD_FILE)
    if changed := [name for name, digest in found.items() if written.get(name) != digest]:
        raise InputError(
            f"{folder} would be replaced, and with it your changes in {', '.join(changed)}.",
            "Move it away, or name another folder with -o.",
        )


def ledger_like(context: Context, record: Path | None, *, upgrade: bool) -> Ledger:
    """Pinned to all that an earlier bundle fetched."""
    if record is None and upgrade:
        raise InputError("--upgrade keeps the pins of an earlier bundle.", "Name it with --like.")
    if record is None:
        return Ledger()
    pins = frozenset(each for each in _inputs(record) if each.group != GIVEN)
    commands = ("the same command without --like", "the same command with --upgrade")
    return Ledger(pins, *commands, upgrade, context.warn)


def wheels_like(record: Path | None) -> list[Input]:
    """The wheel files that went into an earlier bundle."""
    return [each for each in _inputs(record) if each.group == GIVEN] if record else []


def was_resolved_as_wheelhouse(record: Path | None) -> bool:
    return bool(record and _read(record).get("resolved_as_wheelhouse"))


def _inputs(record: Path) -> list[Input]:
    try:
        return [Input(**Pin(**each).model_dump()) for each in _read(record)["inputs"]]
    except (KeyError, TypeError, ValueError):
        raise _unreadable(record) from None


def _read(path: Path) -> dict[str, Any]:
    try:
        record = dict(parse_json(read_text(path), path))
        newer = record["schema"] > BUNDLE_FORMAT
    except (KeyError, TypeError, ValueError):
        raise _unreadable(path) from None
    if newer:
        raise InputError(f"{path} is newer than this buildkit reads.", "Upgrade buildkit.")
    return record


def _unreadable(path: Path) -> InputError:
    return InputError(f"{path} is not the record of a bundle.", "Use one that 'bundle' wrote.")


def _digests(folder: Path) -> dict[str, str]:
    """What Gramine's programs make of a template holds only for this tree, and goes with it."""
    names = [each.name.removesuffix(_TEMPLATE) for each in folder.glob(f"*{_TEMPLATE}")]
    derived = {name + suffix for name in names for suffix in (".manifest", ".manifest.sgx", ".sig")}
    return {
        path.name: content_digest(path) if path.is_dir() else file_digest(path)
        for path in sorted(folder.iterdir())
        if path.name not in {RECORD_FILE, *derived}
    }
