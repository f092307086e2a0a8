"""Read and write buildkit.lock, and compute the digests by which it pins profiles and recipes.

The file pins every input of some builds by hash, with no address. wheelhouse.json and bundle.json
hold the same `Input`s, and `core.ledger` checks a run against the pins of any of the three.

hashed_keys.json fixes the keys of a digest, their order and their defaults, so that no change to
the models moves a stored digest. A new key goes at the end of its table there, with the value that
older releases implied.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, Self

import tomli_w
from pydantic import model_validator

from buildkit.core import toml
from buildkit.core.files import write_if_changed
from buildkit.core.ledger import Input, Kind
from buildkit.core.toml import Line, Table
from buildkit.recipe.model import Recipe
from buildkit.target.profile import Profile

LOCK_FORMAT = 1

BuildKey = tuple[str, str, str]
"""A build's name with its GPUs and features, its profile's name, and its Python."""

_HASHED = json.loads(Path(__file__).with_name("hashed_keys.json").read_bytes())
PROFILE_KEYS, RECIPE_KEYS = _HASHED["profile"], _HASHED["recipe"]
_PATHS = {
    "libc": ("sysroot", "toolchain"),
    "compiler": ("cc", "cxx", "rust", "fortran"),
    "gpu": ("cuda",),
}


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


@dataclass(frozen=True, order=True)
class Change:
    """A pin that a run has added, removed or moved. The side that does not exist is empty."""

    name: str
    old: str
    new: str

    def __str__(self) -> str:
        if self.old and self.new:
            return f"Updated {self.name} {self.old} -> {self.new}"
        return f"{'Added' if self.new else 'Removed'} {self.name} {self.old or self.new}"


def changes_between(old: Iterable[Input], new: Iterable[Input]) -> list[Change]:
    """Return what differs, by name. Where the version does not tell, the digest is shown."""
    before, after = ({(it.name, it.version, it.digest) for it in pins} for pins in (old, new))
    changes = []
    for name in sorted({name for name, _, _ in before ^ after}):
        sides = [
            sorted(pin[1:] for pin in side if pin[0] == name)
            for side in (before - after, after - before)
        ]
        texts = [", ".join(version for version, _ in side) for side in sides]
        if texts[0] == texts[1]:
            texts = [", ".join(f"{v} ({digest[:12]})".strip() for v, digest in it) for it in sides]
        changes.append(Change(name, *texts))
    return changes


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


def text_digest(*texts: str) -> str:
    return sha256("\n".join(texts).encode(errors="surrogateescape")).hexdigest()


def recipe_digest(recipe: Recipe, patches: Sequence[str]) -> str:
    """Hash the recipe's settings, and the names of those of its patches that apply."""
    return text_digest(_compact(_stated(recipe.model_dump(mode="json"), RECIPE_KEYS)), *patches)


def profile_digest(profile: Profile) -> str:
    return profile_values_digest(profile.model_dump(mode="json"))


def profile_values_digest(values: Mapping[str, Any]) -> str:
    """Hash a profile's JSON, without the paths that differ between machines."""
    stated = _stated(values, PROFILE_KEYS)
    for table in _PATHS.keys() & stated.keys():
        stated[table] = {k: v for k, v in stated[table].items() if k not in _PATHS[table]}
    return text_digest(_compact(stated))


def _stated(value: Any, default: Any) -> Any:
    """Return `value` with only those keys of `default` in which it differs from that."""
    if default and isinstance(default, list):
        return [_stated(each, default[0]) for each in value]
    if not (default and isinstance(default, dict)):
        return value
    return {
        key: stated
        for key, usual in default.items()
        if (stated := _stated(value[key], usual)) != _stated(usual, usual)
    }


def _compact(settings: object) -> str:
    return json.dumps(settings, ensure_ascii=False, separators=(",", ":"))
