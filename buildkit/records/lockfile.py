"""Read and write buildkit.lock, which pins every input of some builds by hash, with no address.

wheelhouse.json and bundle.json hold the same `Input`s. `core.ledger` checks a run against the pins
of any of the three.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Literal, Self

import tomli_w
from pydantic import model_validator

from buildkit.core import toml
from buildkit.core.files import write_if_changed
from buildkit.core.ledger import Input, Kind
from buildkit.core.toml import Line, Table

LOCK_FORMAT = 1

BuildKey = tuple[str, str, str]
"""A build's name with its GPUs and features, its profile's name, and its Python."""


class Pin(Table):
    """An `Input` as a file states it, which has yet to be validated."""

    kind: Kind
    group: Line
    name: Line
    version: Line
    digest: Line

    @model_validator(mode="after")
    def _check_plain_words(self) -> Self:
        """Refuse anything but plain words, since pip, conda and Conan get these as requirements."""
        words = f"{self.name}{self.version}{self.digest}"
        if self.kind in ("conda", "conan", "python") and not re.fullmatch(r"\w[\w.+!=@/-]*", words):
            raise ValueError("expected a package's name, version and hash")
        return self

    def as_input(self) -> Input:
        return Input(**self.model_dump())


class LockedBuild(Table):
    name: Line
    profile: Line
    python: Line
    inputs: tuple[Pin, ...]


class LockFile(Table):
    format: Literal[1] = 1
    builds: tuple[LockedBuild, ...] = ()


def read_lock(path: Path) -> dict[BuildKey, frozenset[Input]]:
    """Return the pins of each build in the file."""
    return {
        (build.name, build.profile, build.python): frozenset(map(Pin.as_input, build.inputs))
        for build in toml.load(LockFile, path, newest_format=LOCK_FORMAT).builds
    }


def write_lock(path: Path, builds: Mapping[BuildKey, Iterable[Input]]) -> None:
    """Write the file with one pin on each line, so that a diff shows what has changed."""
    lines = ["# Written by 'buildkit lock'.", f"format = {LOCK_FORMAT}"]
    for (name, profile, python), inputs in sorted(builds.items()):
        lines += ["", "[[builds]]", *_pairs({"name": name, "profile": profile, "python": python})]
        pins = (f"    {{ {', '.join(_pairs(asdict(each)))} }}," for each in sorted(inputs))
        lines += ["inputs = [", *pins, "]"]
    write_if_changed(path, "\n".join(lines) + "\n")


def _pairs(table: Mapping[str, str]) -> list[str]:
    """Return each entry as TOML's `key = "value"`."""
    return tomli_w.dumps(table).rstrip("\n").split("\n")
