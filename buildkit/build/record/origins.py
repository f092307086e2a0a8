"""The inputs that a plan itself names: its source, recipe, patches and profile."""

import re
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

from buildkit.build import tree
from buildkit.build.download import fetch_sdist
from buildkit.build.plan import Plan
from buildkit.build.speed.tuning import CUDA_TUNING_FILE, TUNING_FILE
from buildkit.core.context import Context
from buildkit.core.files import file_digest, read_text
from buildkit.core.inputs import Input
from buildkit.sandbox.dependencies import split_requests


def record_origins(context: Context, plan: Plan) -> Path:
    """Note them in the ledger, the cheapest first. Returns the source's archive or folder."""
    name, selection = plan.recipe.name, plan.source.selection
    context.ledger.record([_profile(plan), *_recipe(plan)])
    version, origin = selection.version or "", plan.source.local
    if origin is None:
        pins = [pin.digest for pin in context.ledger.pins("source", name) if pin.version == version]
        origin = fetch_sdist(
            context, name, version, selection.sha256 or next(iter(pins), None), selection.url
        )
    # A folder is the user's work in progress, which their version control pins.
    digest = "" if origin.is_dir() else selection.sha256 or file_digest(origin)
    context.ledger.record([Input("source", name, name, version if digest else "", digest)])
    return origin


def record_test_wheels(context: Context, plan: Plan) -> None:
    context.ledger.record(each.as_input() for each in split_requests(plan.requirements)[0])


def text_digest(path: Path) -> str:
    """The same however the file was saved."""
    return _digest(read_text(path))


def _recipe(plan: Plan) -> Iterator[Input]:
    recipe, folder = plan.recipe, plan.source.recipe_folder
    for patch in plan.patches:
        yield Input("patch", recipe.name, patch.file.name, "", text_digest(patch.file))
    if folder is None:
        return
    unbuilt = {
        "description",
        "aliases",
        "smoke_test",
        "versions",
        "patches",
        "architectures",
        "hooks",
    }
    unbuilt |= {"library", "features", "cuda", "cross", "musl"}  # those that apply are merged in
    if recipe.hooks:
        yield Input("recipe", recipe.name, recipe.hooks.name, "", text_digest(recipe.hooks))
    settings = recipe.model_dump_json(exclude_defaults=True, exclude=unbuilt)
    patches = [patch.file.name for patch in plan.patches if patch in recipe.patches]
    yield Input("recipe", recipe.name, "recipe.toml", "", _digest(settings, *patches))
    named = re.findall(r"""\{recipe\}/([^\s;,"']+)""", ";".join(recipe.cmake.defines.values()))
    tuning = [TUNING_FILE, *([CUDA_TUNING_FILE] if plan.cuda else [])]
    for name in {*recipe.cmake.programs.values(), *named, *tuning}:
        if (path := folder / name).exists():
            digest = tree.content_digest(path) if path.is_dir() else text_digest(path)
            yield Input("recipe", recipe.name, name, "", digest)


def _profile(plan: Plan) -> Input:
    """Without its paths, which differ between machines."""
    profile = plan.profile
    settings = profile.model_dump_json(
        exclude_defaults=True,
        exclude={
            "name": True,
            "description": True,
            "libc": {"sysroot", "toolchain"},
            "compiler": {"cc", "cxx"},
            "gpu": {"cuda"},
        },
    )
    tools = f"{plan.compiler.family} {plan.compiler.version}, {plan.libc.name}"
    tools += f", CUDA {plan.cuda.release.version}" if plan.cuda else ""
    return Input("profile", profile.name, profile.name, tools, _digest(settings))


def _digest(*texts: str) -> str:
    return sha256("\n".join(texts).encode(errors="surrogateescape")).hexdigest()
