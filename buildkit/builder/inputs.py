"""Hold a build to its lock file, and record the inputs that the plan itself names.

Those are its profile, recipe, patches and source. Every other input is recorded as it is fetched.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from buildkit.builder.plan import Plan
from buildkit.builder.source import tree
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import file_digest, read_text
from buildkit.core.ledger import Input, Ledger, Upgrade
from buildkit.index.sdists import fetch_sdist
from buildkit.recipe.tuning import CUDA_TUNING_FILE
from buildkit.records import lockfile
from buildkit.records.migrate import built_in_profile_changes
from buildkit.sandbox.install import split_requests

_RELOCK = "'buildkit lock', with the same source and options"
_UPGRADE = "'buildkit lock --upgrade-package NAME', with the same source and options"


@dataclass(frozen=True)
class LockedTools:
    """The compiler, libc and toolkit that a profile's pin names: "gcc 14, glibc 2.17, CUDA 12"."""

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
        """Return whether the user has left the toolkit open, or named only this one's release."""
        named = (plan.profile.gpu.cuda or "").split(".")[:2]
        return named == [""] or self.cuda.split(".")[: len(named)] == named

    def __str__(self) -> str:
        return f"{self.compiler}, {self.libc}" + (f", CUDA {self.cuda}" if self.cuda else "")


def lock_key(plan: Plan) -> lockfile.BuildKey:
    """Return the plan's key in a lock file, where builds for other GPUs or features have others."""
    name = " ".join([plan.recipe.name, *plan.variant])
    return name, plan.profile.name, plan.python


def with_ledger(context: Context, plan: Plan, *, relocking: bool = False) -> Context:
    """Return a context with a new ledger, which holds the plan to its lock file if it has one."""
    pyproject = folder / "pyproject.toml" if (folder := plan.source.project_folder) else None
    if plan.given_pins is not None:  # those of a wheelhouse, which bind only if it is locked
        relock = "the same command without --locked" if plan.lock else "--upgrade-package NAME"
        ledger = Ledger(
            plan.given_pins, relock, relock, not plan.lock, context.warn, pyproject=pyproject
        )
        return replace(context, ledger=ledger)
    newer = context.ledger.newer if relocking else Upgrade()
    if plan.lock is None:
        return replace(context, ledger=Ledger(pyproject=pyproject, newer=newer))
    if not plan.lock.exists():
        raise InputError(f"There is no lock file {plan.lock}.", f"Write it with {_RELOCK}.")
    pins = lockfile.read_lock(plan.lock).get(lock_key(plan))
    relock = _UPGRADE if relocking else _RELOCK
    ledger = Ledger(
        pins, relock, _RELOCK, relocking, context.warn, pyproject=pyproject, newer=newer
    )
    if pins is None and not relocking:
        raise ledger.drift("it has no build of {} for {} and Python {}".format(*lock_key(plan)))
    return replace(context, ledger=ledger)


def fetch_source(context: Context, plan: Plan) -> Path:
    """Return the source's archive or folder. The ledger first checks all that needs no download."""
    name, selection = plan.recipe.name, plan.source.selection
    _record_profile(ledger := context.ledger, plan)
    (ledger.record_built_in if plan.source.is_built_in else ledger.record)(_recipe_inputs(plan))
    version, origin = selection.version or "", plan.source.local
    if plan.source.fetched and (repository := plan.source.repository):
        ledger.record([Input("source", name, name, repository.ref, repository.commit)])
        return plan.source.fetched
    if plan.source.fetched:
        origin = plan.source.fetched
    elif origin is None:
        pins = [pin.digest for pin in ledger.pins("source", name) if pin.version == version]
        sha256 = selection.sha256 or next(iter(pins), None)
        if (
            not pins and ledger.is_frozen and ledger.pins("source", name)
        ):  # refused without the download
            ledger.record([Input("source", name, name, version, sha256 or "")])
        origin = fetch_sdist(context, name, version, sha256, selection.url)
    # A folder is the user's work in progress, which their version control pins.
    digest = "" if origin.is_dir() else selection.sha256 or file_digest(origin)
    ledger.record([Input("source", name, name, version if digest else "", digest)])
    return origin


def record_test_wheels(context: Context, plan: Plan) -> None:
    """Record the wheel files that the user has given for the test."""
    context.ledger.record(each.as_input() for each in split_requests(plan.requirements)[0])


def _text_file_digest(path: Path) -> str:
    """Hash a file's text, whatever its encoding and line endings."""
    return lockfile.text_digest(read_text(path))


def _recipe_inputs(plan: Plan) -> Iterator[Input]:
    """Yield the patches, the recipe's settings, and each file of its folder that it uses."""
    recipe, folder = plan.recipe, plan.source.recipe_folder
    for patch in plan.patches:
        yield Input("patch", recipe.name, patch.file.name, "", _text_file_digest(patch.file))
    if folder is None:
        return
    if recipe.hooks:
        yield Input("recipe", recipe.name, recipe.hooks.name, "", _text_file_digest(recipe.hooks))
    patches = [patch.file.name for patch in plan.patches if patch in recipe.patches]
    yield Input("recipe", recipe.name, "recipe.toml", "", lockfile.recipe_digest(recipe, patches))
    named = re.findall(r"""\{recipe\}/([^\s;,"']+)""", ";".join(recipe.cmake.defines.values()))
    tuning = [plan.tuning_file, *([CUDA_TUNING_FILE] if plan.cuda else [])]
    for name in {*recipe.cmake.programs.values(), *named, *tuning}:
        if (path := folder / name).exists():
            digest = tree.content_digest(path) if path.is_dir() else _text_file_digest(path)
            yield Input("recipe", recipe.name, name, "", digest)


def _record_profile(ledger: Ledger, plan: Plan) -> None:
    """Record the profile. Only what has changed with buildkit itself may differ from its pin."""
    profile, tools = plan.profile, LockedTools.of(plan)
    ours = Input(
        "profile", profile.name, profile.name, str(tools), lockfile.profile_digest(profile)
    )
    pins = ledger.pins("profile", profile.name)
    for pin in () if ours in pins else pins:
        keys = sorted(built_in_profile_changes(profile, pin.digest))
        same_settings = keys or pin.digest == ours.digest or plan.built_in_profile
        if same_settings and _only_fetched_tools_differ(plan, LockedTools.parse(pin.version)):
            changes = [*keys, *([f"now {tools}"] if pin.version != ours.version else [])]
            ledger.record_built_in([ours], f" ({', '.join(changes)})" if changes else "")
            return
    ledger.record([ours])


def _only_fetched_tools_differ(plan: Plan, locked: LockedTools) -> bool:
    """Return whether each tool is the locked one, or one that buildkit chooses and fetches."""
    tools = LockedTools.of(plan)
    return (
        (tools.compiler == locked.compiler or not plan.compiler.cc)
        and (tools.cuda == locked.cuda or locked.may_choose_cuda(plan))
        and (tools.libc == locked.libc or (plan.libc.kind == "musl" and not plan.libc.folder))
    )
