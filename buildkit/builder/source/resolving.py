"""What the SOURCE argument names: a recipe, a project's folder or an sdist."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import InvalidVersion, Version

from buildkit.builder.source.project import enclosing_tree, published_identity, stated_name
from buildkit.core.data import data_folder
from buildkit.core.errors import InputError, suggest
from buildkit.core.files import expand_home, file_digest
from buildkit.recipe import catalog
from buildkit.recipe.model import Layout, Recipe


@dataclass(frozen=True)
class Source:
    selection: catalog.Selection
    local: Path | None
    """A folder or an archive; with none, the release comes from the package index."""
    recipe_folder: Path | None

    @property
    def is_built_in(self) -> bool:
        """Whether its recipe ships with buildkit."""
        return self.recipe_folder is not None and self.recipe_folder.parent == data_folder(
            "recipes"
        )

    def with_recipe(self, recipe: Recipe) -> "Source":
        return replace(self, selection=replace(self.selection, recipe=recipe))


def resolve_source(
    source: str | Path, tree: Path | None, python: str, locked: str | None = None
) -> Source:
    """`locked` is the release to take from the index, unless `source` names one."""
    reference, version = _split_version(source)
    if tree is not None:
        tree = _existing(tree)
    if file := catalog.find_recipe_file(reference):
        return _from_recipe(file, version or (None if tree else locked), tree, python)
    path = expand_home(reference)
    if not path.exists() and os.sep not in reference and not reference.endswith((".gz", ".zip")):
        cure = suggest(reference, catalog.built_in_recipes())
        raise InputError(f"Unknown recipe '{reference}', and no such folder or sdist.", cure)
    path = _existing(path)
    if tree or version:
        raise InputError(
            f"{path} is a project, not a recipe, so it takes neither --source nor a version.",
            "Leave that out.",
        )
    identity = published_identity(path)
    if identity and (known := catalog.recipe_for_distribution(identity[0])):
        return _from_recipe(catalog.recipe_file(known.name), None, path, python)
    name = identity[0] if identity else stated_name(path) or path.name
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-._")
    top = enclosing_tree(path)
    recipe = Recipe(name=name or "project", layouts=(Layout(project=str(path.relative_to(top))),))
    return Source(catalog.Selection(recipe, identity[1] if identity else None), top, None)


def _from_recipe(file: Path, version: str | None, tree: Path | None, python: str) -> Source:
    recipe = catalog.load_recipe(file)
    if tree is None:
        return Source(catalog.select_release(recipe, version, python), None, file.parent)
    if version is None and (identity := published_identity(tree)):
        version = _valid(identity[1])
    # A local tree may be any revision, unless it is the very archive that the recipe pins.
    selection = catalog.Selection(recipe)
    if version:
        selection = catalog.select_release(recipe, version, python)
        if not tree.is_file() or file_digest(tree) != selection.sha256:
            selection = replace(selection, sha256=None)
    return Source(selection, tree, file.parent)


def _split_version(source: str | Path) -> tuple[str, str | None]:
    if isinstance(source, Path):
        return str(source.absolute()), None
    if not source.strip():
        raise InputError("SOURCE is empty.", "Name a recipe, a project's folder or an sdist.")
    if "==" not in source or Path(source).exists():
        return source, None
    name, _, version = source.rpartition("==")
    return name.strip(), _valid(version)


def _valid(version: str) -> str:
    try:
        # A tag such as 1.0.0-M2.1 has no other spelling that Python's tools take.
        return str(Version(re.sub(r"-(?=M\d)", "+", version, flags=re.IGNORECASE)))
    except InvalidVersion:
        raise InputError(
            f"'{version}' is not a version.", "Name one exact release, as in xgboost==3.2.0."
        ) from None


def _existing(path: Path) -> Path:
    if not expand_home(path).exists():
        raise InputError(f"{path} does not exist.", "Check the path.")
    return expand_home(path).resolve()
