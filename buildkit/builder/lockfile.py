"""The lock file: every input of some builds, pinned by hash and with no address."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal, Self

import tomli_w
from pydantic import model_validator

from buildkit.builder.plan import Plan
from buildkit.core import toml
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import write_if_changed
from buildkit.core.ledger import Input, Kind, Ledger
from buildkit.core.toml import Line, Table

LOCK_FORMAT = 1
_RELOCK = "'buildkit lock', with the same source and options"
_UPGRADE = "'buildkit lock --upgrade', with the same source and options"

Key = tuple[str, str, str]


class Pin(Table):
    kind: Kind
    group: Line
    name: Line
    version: Line
    digest: Line

    @model_validator(mode="after")
    def _plain_words(self) -> Self:
        """These go into the requirements of pip, conda and Conan."""
        words = f"{self.name}{self.version}{self.digest}"
        if self.kind in ("conda", "conan", "python") and not re.fullmatch(r"\w[\w.+!=@/-]*", words):
            raise ValueError("expected a package's name, version and hash")
        return self


class LockedBuild(Table):
    name: Line
    profile: Line
    python: Line
    inputs: tuple[Pin, ...]


class LockFile(Table):
    format: Literal[1] = 1
    builds: tuple[LockedBuild, ...] = ()


@dataclass(frozen=True)
class Tools:
    """The version in a profile's pin, such as "gcc 14, glibc 2.17, CUDA 12.9"."""

    compiler: str = ""
    libc: str = ""
    cuda: str = ""

    @classmethod
    def of(cls, plan: Plan) -> Self:
        cuda = plan.cuda.release.version if plan.cuda else ""
        return cls(f"{plan.compiler.family} {plan.compiler.version}", plan.libc.name, cuda)

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*text.replace("CUDA ", "").split(", ")[:3])

    def may_choose_cuda(self, plan: Plan) -> bool:
        """Whether the user has left the toolkit open, or named only this one's major release."""
        named = (plan.profile.gpu.cuda or "").split(".")[:2]
        return named == [""] or self.cuda.split(".")[: len(named)] == named

    def __str__(self) -> str:
        return f"{self.compiler}, {self.libc}" + (f", CUDA {self.cuda}" if self.cuda else "")


def key_of(plan: Plan) -> Key:
    """Builds of one recipe for other GPUs, or with other features, are pinned side by side."""
    name = " ".join([plan.recipe.name, *plan.variant])
    return name, plan.profile.name, plan.python


def read_lock(path: Path) -> dict[Key, frozenset[Input]]:
    builds = toml.load(LockFile, path, newest_format=LOCK_FORMAT).builds
    return {
        (build.name, build.profile, build.python): frozenset(
            Input(**pin.model_dump()) for pin in build.inputs
        )
        for build in builds
    }


def write_lock(path: Path, builds: Mapping[Key, Iterable[Input]]) -> None:
    """With one pin on each line, so that a diff shows what has changed."""
    lines = ["# Written by 'buildkit lock'.", f"format = {LOCK_FORMAT}"]
    for (name, profile, python), inputs in sorted(builds.items()):
        lines += ["", "[[builds]]", *_pairs({"name": name, "profile": profile, "python": python})]
        pins = (f"    {{ {', '.join(_pairs(asdict(each)))} }}," for each in sorted(inputs))
        lines += ["inputs = [", *pins, "]"]
    write_if_changed(path, "\n".join(lines) + "\n")


def with_ledger(context: Context, plan: Plan, *, upgrading: bool = False) -> Context:
    """A context that notes this plan's inputs alone, and holds them to its lock file if any."""
    pyproject = folder / "pyproject.toml" if (folder := plan.source.project_folder) else None
    if plan.lock is None:
        return replace(context, ledger=Ledger(pyproject=pyproject))
    if not plan.lock.exists():
        raise InputError(f"There is no lock file {plan.lock}.", f"Write it with {_RELOCK}.")
    pins = read_lock(plan.lock).get(key_of(plan))
    ledger = Ledger(pins, _RELOCK, _UPGRADE, upgrading, context.warn, pyproject=pyproject)
    if pins is None and not upgrading:
        raise ledger.drift("it has no build of {} for {} and Python {}".format(*key_of(plan)))
    return replace(context, ledger=ledger)


def _pairs(table: Mapping[str, str]) -> list[str]:
    return tomli_w.dumps(table).rstrip("\n").split("\n")
