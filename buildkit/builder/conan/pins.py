"""Holding Conan to the recipe revisions in our lock file."""

import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from buildkit.core.inputs import Input, Ledger

NAMESPACE = "@buildkit"
# Our recipes as they were exported with no namespace. Older locks and Conan homes hold these.
RETIRED = {
    "openssl/3.0.20": "df3a1326955dd86b47d74ada93152f20",
    "ragel/6.10": "bc692500ccdadf90fa7fe539f0297c06",
}
_GROUP = "dependencies"


def as_input(reference: str, revision: str) -> Input:
    name, _, version = reference.partition("/")
    return Input("conan", _GROUP, name, version, revision)


def exported(output: str) -> list[Input]:
    return [as_input(*found) for found in re.findall(r"Exported: (\S+)#(\w+)", output)]


def retired_pins(ledger: Ledger) -> list[str]:
    """The references by which the lock file means one of our recipes, without saying so."""
    pins = ledger.pins("conan", _GROUP)
    return [reference for reference in RETIRED if as_input(reference, RETIRED[reference]) in pins]


def lock_options(ledger: Ledger, built_in: Collection[Input], folder: Path) -> list[str]:
    if not (pins := ledger.pins("conan", _GROUP)):
        return []
    held = [*(pin for pin in pins if not pin.version.endswith(NAMESPACE)), *built_in]
    references = [f"{pin.name}/{pin.version}#{pin.digest}" for pin in held]
    lock = {"version": "0.5", "requires": references, "build_requires": references}
    (folder / "pins.lock").write_text(json.dumps(lock))
    return [f"--lockfile={folder / 'pins.lock'}", *(["--lockfile-partial"] * ledger.upgrading)]


def check_own(ledger: Ledger, own: Iterable[Input]) -> None:
    """Conan would go on with the pinned revision of an edited recipe, if its cache still had it."""
    pinned = {(pin.name, pin.version) for pin in ledger.pins("conan", _GROUP)}
    ledger.record(each for each in own if (each.name, each.version) in pinned)


def record(ledger: Ledger, used: Iterable[Input], built_in: Collection[Input]) -> None:
    ours = {name.partition("/")[0] for name in retired_pins(ledger)}
    ours |= {pin.name for pin in ledger.pins("conan", _GROUP) if pin.version.endswith(NAMESPACE)}
    for each in used:
        replaces_ours = each in built_in and each.name in ours
        (ledger.record_built_in if replaces_ours else ledger.record)([each])


def check_failure(ledger: Ledger, output: str) -> None:
    if ledger.pinned and (missing := re.search(r"Requirement '([^']+)' not in lockfile", output)):
        raise ledger.lack(f"the Conan package {missing[1]}")
