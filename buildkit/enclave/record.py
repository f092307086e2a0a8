"""bundle.json: what a bundle was made of, and whether it is still as it was written."""

import json
from collections.abc import Iterator, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

from buildkit.builder.lockfile import Pin
from buildkit.builder.source.tree import content_digest
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import file_digest, read_text
from buildkit.core.ledger import Input, Ledger
from buildkit.core.limits import parse_json, parse_toml
from buildkit.core.redaction import redact
from buildkit.sandbox.wheels import GIVEN

BUNDLE_FORMAT = 1
RECORD_FILE = "bundle.json"
_TEMPLATE = ".manifest.template"
_OWN_DIGEST = "record_digest"
# gramine-manifest fills in its loader, adds that to the trusted files, and gives each setting of
# SGX that the template leaves out one of these values.
_SET_BY_GRAMINE = ("loader.entrypoint", "sgx.trusted_files")
_SGX_DEFAULTS = (False, "none", "unspecified", "disabled")


def write_record(folder: Path, fields: dict[str, Any]) -> None:
    record = {"schema": BUNDLE_FORMAT, **fields, "digests": _digests(folder)}
    record = json.loads(redact(json.dumps(record)))
    record[_OWN_DIGEST] = _record_digest(record)
    (folder / RECORD_FILE).write_text(json.dumps(record, indent=2) + "\n", "utf-8")


def check_unmodified(folder: Path) -> None:
    """Only a bundle that nobody has edited or added to may be replaced."""
    found = _digests(folder) if folder.exists() else {}
    record = _read(folder / RECORD_FILE) if (folder / RECORD_FILE).exists() else {}
    if not isinstance(written := record.get("digests", {}), dict):
        raise _unreadable(folder / RECORD_FILE)
    changed = [name for name, digest in found.items() if written.get(name) != digest]
    if record.get(_OWN_DIGEST) not in (None, _record_digest(record)):
        changed.append(RECORD_FILE)
    if changed := changed or list(_edited_manifests(folder)):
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


def _record_digest(record: Mapping[str, Any]) -> str:
    fields = {key: value for key, value in record.items() if key != _OWN_DIGEST}
    return sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _edited_manifests(folder: Path) -> Iterator[str]:
    """Yield the name of each manifest whose settings are not those of its template."""
    for template in folder.glob(f"*{_TEMPLATE}"):
        if not (manifest := template.with_suffix("")).is_file() or not manifest.stat().st_size:
            continue
        try:
            stated, found = (
                dict(_settings(parse_toml(read_text(each), each))) for each in (template, manifest)
            )
        except ValueError:
            yield manifest.name
            continue
        added = (key for key in found.keys() - stated.keys() if key.startswith("sgx."))
        if found != stated | {key: found[key] for key in added if found[key] in _SGX_DEFAULTS}:
            yield manifest.name


def _settings(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a manifest's values by their dotted keys, but for those that Gramine sets."""
    for key, value in table.items():
        if (name := prefix + key) not in _SET_BY_GRAMINE:
            yield from _settings(value, f"{name}.") if isinstance(value, dict) else [(name, value)]


def _digests(folder: Path) -> dict[str, str]:
    """What Gramine's programs make of a template holds only for this tree, and goes with it."""
    names = [each.name.removesuffix(_TEMPLATE) for each in folder.glob(f"*{_TEMPLATE}")]
    derived = {name + suffix for name in names for suffix in (".manifest", ".manifest.sgx", ".sig")}
    return {
        path.name: content_digest(path) if path.is_dir() else file_digest(path)
        for path in sorted(folder.iterdir())
        if path.name not in {RECORD_FILE, *derived}
    }
