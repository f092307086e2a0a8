"""Holding Conan to the recipe revisions in our lock file."""

import json
import re
from pathlib import Path

from buildkit.core.inputs import Input, Ledger

_GROUP = "dependencies"


def as_input(reference: str, revision: str) -> Input:
    name, _, version = reference.partition("/")
    return Input("conan", _GROUP, name, version, revision)


def lock_options(ledger: Ledger, folder: Path) -> list[str]:
    pins = [f"{pin.name}/{pin.version}#{pin.digest}" for pin in ledger.pins("conan", _GROUP)]
    if not pins:
        return []
    lock = {"version": "0.5", "requires": pins, "build_requires": pins}
    (folder / "pins.lock").write_text(json.dumps(lock))
    return [f"--lockfile={folder / 'pins.lock'}"]


def check_export(ledger: Ledger, output: str) -> None:
    """Conan would go on with the pinned revision of an edited recipe, if its cache still had it."""
    for reference, revision in re.findall(r"Exported: (\S+)#(\w+)", output):
        ours = as_input(reference, revision)
        pins = ledger.pins("conan", _GROUP)
        if any((pin.name, pin.version) == (ours.name, ours.version) for pin in pins):
            ledger.record([ours])


def check_failure(ledger: Ledger, output: str) -> None:
    if ledger.pinned and (missing := re.search(r"Requirement '([^']+)' not in lockfile", output)):
        raise ledger.drift(f"the build needs the Conan package {missing[1]}, which is not in it")
