"""The inputs that a plan itself names: its source, recipe, patches and profile.

What went into a wheel, and whether the same inputs give it again.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from buildkit.builder.digests import (
    changes_in_built_ins,
    profile_digest,
    recipe_digest,
    text_digest,
)
from buildkit.builder.lockfile import Tools
from buildkit.builder.plan import Plan
from buildkit.builder.source import tree
from buildkit.core.context import Context
from buildkit.core.files import file_digest, read_text
from buildkit.core.ledger import Input, Ledger
from buildkit.index import fetch_sdist
from buildkit.recipe.tuning import CUDA_TUNING_FILE, TUNING_FILE
from buildkit.sandbox.install import split_requests


def fetch_source(context: Context, plan: Plan) -> Path:
    """The source's archive or folder. The ledger first checks all that needs no download."""
    name, selection = plan.recipe.name, plan.source.selection
    _record_profile(ledger := context.ledger, plan)
    (ledger.record_built_in if plan.source.is_built_in else ledger.record)(_recipe(plan))
    version, origin = selection.version or "", plan.source.local
    if plan.source.fetched and (repository := plan.source.repository):
        ledger.record([Input("source", name, name, repository.ref, repository.commit)])
        return plan.source.fetched
    if plan.source.fetched:
        origin = plan.source.fetched
    elif origin is None:
        pins = [pin.digest for pin in ledger.pins("source", name) if pin.version == version]
        sha256 = selection.sha256 or next(iter(pins), None)
        if not pins and ledger.pins("source", name):  # refused without the download
            ledger.record([Input("source", name, name, version, sha256 or "")])
        origin = fetch_sdist(context, name, version, sha256, selection.url)
    # A folder is the user's work in progress, which their version control pins.
    digest = "" if origin.is_dir() else selection.sha256 or file_digest(origin)
    ledger.record([Input("source", name, name, version if digest else "", digest)])
    return origin


def record_test_wheels(context: Context, plan: Plan) -> None:
    context.ledger.record(each.as_input() for each in split_requests(plan.requirements)[0])


def _file_digest(path: Path) -> str:
    """The same however the file was saved."""
    return text_digest(read_text(path))


def _recipe(plan: Plan) -> Iterator[Input]:
    recipe, folder = plan.recipe, plan.source.recipe_folder
    for patch in plan.patches:
        yield Input("patch", recipe.name, patch.file.name, "", _file_digest(patch.file))
    if folder is None:
        return
    if recipe.hooks:
        yield Input("recipe", recipe.name, recipe.hooks.name, "", _file_digest(recipe.hooks))
    patches = [patch.file.name for patch in plan.patches if patch in recipe.patches]
    yield Input("recipe", recipe.name, "recipe.toml", "", recipe_digest(recipe, patches))
    named = re.findall(r"""\{recipe\}/([^\s;,"']+)""", ";".join(recipe.cmake.defines.values()))
    tuning = [TUNING_FILE, *([CUDA_TUNING_FILE] if plan.cuda else [])]
    for name in {*recipe.cmake.programs.values(), *named, *tuning}:
        if (path := folder / name).exists():
            digest = tree.content_digest(path) if path.is_dir() else _file_digest(path)
            yield Input("recipe", recipe.name, name, "", digest)


def _record_profile(ledger: Ledger, plan: Plan) -> None:
    profile, tools = plan.profile, Tools.of(plan)
    ours = Input("profile", profile.name, profile.name, str(tools), profile_digest(profile))
    pins = ledger.pins("profile", profile.name)
    for pin in () if ours in pins else pins:
        keys = sorted(changes_in_built_ins(profile, pin.digest))
        same_settings = keys or pin.digest == ours.digest or plan.built_in_profile
        if same_settings and _only_ours_differ(plan, Tools.parse(pin.version)):
            changes = [*keys, *([f"now {tools}"] if pin.version != ours.version else [])]
            ledger.record_built_in([ours], f" ({', '.join(changes)})" if changes else "")
            return
    ledger.record([ours])


def _only_ours_differ(plan: Plan, locked: Tools) -> bool:
    """Installed compilers, toolkits and libcs are outside inputs. Their choice is ours if not."""
    tools = Tools.of(plan)
    return (
        (tools.compiler == locked.compiler or not plan.compiler.cc)
        and (tools.cuda == locked.cuda or locked.may_choose_cuda(plan))
        and (tools.libc == locked.libc or (plan.libc.kind == "musl" and not plan.libc.folder))
    )
