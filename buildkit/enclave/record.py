"""Read and write bundle.json, which pins a bundle's inputs and tells whether it was edited."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from buildkit.binary.wheel import GIVEN
from buildkit.builder.source.tree import content_digest
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import file_digest, read_text
from buildkit.core.ledger import Input, Ledger
from buildkit.core.limits import parse_toml
from buildkit.records.formats import BUNDLE
from buildkit.records.lockfile import Pin
from buildkit.records.output_folder import OutputFolder

RECORD_FILE = "bundle.json"
_TEMPLATE = ".manifest.template"
_OWN_DIGEST = "record_digest"
# gramine-manifest fills in its loader, adds that to the trusted files, and gives each setting of
# SGX that the template leaves out one of these values.
_SET_BY_GRAMINE = ("loader.entrypoint", "sgx.trusted_files")
_SGX_DEFAULTS = (False, "none", "unspecified", "disabled")


def write_record(folder: Path, fields: dict[str, Any]) -> None:
    """Write bundle.json, with a digest of each entry in the folder and one of the record itself."""
    digests = {name: _digest(folder / name) for name in _recorded_names(folder)}
    record = json.loads(BUNDLE.dumps({**fields, "digests": digests}))  # hashed once it is redacted
    record[_OWN_DIGEST] = _record_digest(record)
    (folder / RECORD_FILE).write_text(BUNDLE.dumps(record), "utf-8")


def check_unmodified(folder: Path) -> None:
    """Fail if somebody has edited or added to the bundle in the folder, which would be lost."""
    if not folder.exists():
        return
    file, written, edited = folder / RECORD_FILE, dict[str, str](), list(_edited_manifests(folder))
    if file.exists():
        written, record = BUNDLE.read(file, lambda stored: ({**stored.get("digests", {})}, stored))
        if record.get(_OWN_DIGEST) not in (None, _record_digest(record)):
            edited.append(RECORD_FILE)
    OutputFolder(folder, written, _digest).check_whole_replaceable(_recorded_names(folder), edited)


def ledger_from_bundle(context: Context, record: Path | None, *, upgrade: bool) -> Ledger:
    """Return a ledger that is pinned to all that an earlier bundle fetched."""
    if record is None and upgrade:
        raise InputError("--upgrade keeps the pins of an earlier bundle.", "Name it with --like.")
    if record is None:
        return Ledger()
    pins = frozenset(each for each in _inputs(record) if each.group != GIVEN)
    commands = ("the same command without --like", "the same command with --upgrade")
    return Ledger(pins, *commands, upgrade, context.warn)


def wheels_of_bundle(record: Path | None) -> list[Input]:
    """Return the wheel files that went into an earlier bundle."""
    return [each for each in _inputs(record) if each.group == GIVEN] if record else []


def check_wheels_like(ledger: Ledger, pins: Iterable[Input], wheels: Iterable[Input]) -> None:
    """Fail if one of the wheels is not among `pins`, unless it is new and `ledger` is upgrading."""
    replace(ledger.aside(), pinned=frozenset(pins)).record(wheels)


def was_resolved_as_wheelhouse(record: Path | None) -> bool:
    return bool(record and BUNDLE.read(record, dict).get("resolved_as_wheelhouse"))


def _inputs(record: Path) -> list[Input]:
    return BUNDLE.read(record, lambda stored: [Pin(**each).as_input() for each in stored["inputs"]])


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


def _recorded_names(folder: Path) -> list[str]:
    """Return the folder's entries, but for the record and what Gramine makes of a template.

    Those hold only for this tree, and are replaced with it.
    """
    names = [each.name.removesuffix(_TEMPLATE) for each in folder.glob(f"*{_TEMPLATE}")]
    derived = {name + suffix for name in names for suffix in (".manifest", ".manifest.sgx", ".sig")}
    return sorted({path.name for path in folder.iterdir()} - {RECORD_FILE, *derived})


def _digest(path: Path) -> str:
    return content_digest(path) if path.is_dir() else file_digest(path)
