"""Work out what the SOURCE argument names: a recipe, folder, sdist, release or repository.

A release or a repository that has no recipe is fetched before the build is planned, since its own
pyproject.toml shapes the plan.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from buildkit.builder.source.git import PREFIX, Repository, check_out
from buildkit.builder.source.project import (
    enclosing_tree,
    published_identity,
    tracking_repository,
)
from buildkit.core.context import Context, without_repeats
from buildkit.core.errors import InputError, suggest
from buildkit.core.files import data_folder, expand_home, file_digest
from buildkit.core.ledger import Input, Ledger
from buildkit.core.pyproject import Pyproject
from buildkit.index.sdists import UnknownProjectError, choose_sdist
from buildkit.recipe import catalog
from buildkit.recipe.model import Layout, Recipe

_ARCHIVES = (".gz", ".tgz", ".bz2", ".xz", ".tar", ".zip", ".whl")
_REPOSITORY = re.compile(rf"(?i)(?:([a-z0-9][\w.-]*)\s*@\s*)?({re.escape(PREFIX)}.*)", re.ASCII)
_TYPO_SIMILARITY = 0.85  # of two names that differ in one letter, or in the order of two


@dataclass(frozen=True)
class Source:
    """What is to be built: the recipe and release, and where the code comes from."""

    selection: catalog.Selection
    local: Path | None
    """A folder or an archive; with none, the release comes from the package index."""
    recipe_folder: Path | None
    versions: str | None = None
    """For a project that only the index knows, the specifier of the releases that will do."""
    repository: Repository | None = None
    fetched: Path | None = None
    """The sdist or the checkout, once it is in the cache."""
    part: str = "."
    """The subfolder of `local` that the build needs. The rest only tells it what git knows."""

    @property
    def awaits_fetching(self) -> bool:
        return self.fetched is None and (self.versions is not None or self.repository is not None)

    @property
    def project_folder(self) -> Path | None:
        """The folder of a project with no recipe, or None for an archive or before the fetch."""
        top, layout = self.local or self.fetched, self.selection.recipe.layouts[0]
        return top / layout.project if top and top.is_dir() and not self.recipe_folder else None

    @property
    def is_built_in(self) -> bool:
        """Whether its recipe ships with buildkit."""
        folder = self.recipe_folder
        return folder is not None and folder.parent == data_folder("recipes")

    def with_recipe(self, recipe: Recipe) -> "Source":
        return replace(self, selection=replace(self.selection, recipe=recipe))


def resolve_source(
    source: str | Path,
    tree: Path | None,
    python: str,
    locked: Input | None = None,
    recipes: Sequence[Path] = (),
) -> Source:
    """Return what `source` names, without fetching anything.

    `tree` is the value of --source, and `recipes` are the user's own. `locked` is the release or
    commit in the lock file, which is taken unless `source` names another.
    """
    if isinstance(source, str) and (named := _REPOSITORY.fullmatch(source.strip())):
        if tree:
            raise InputError("A repository takes no --source.", "Leave that out.")
        return _from_repository(Repository.parse(named[2]), named[1], locked)
    reference, version = _split_version(source)
    if tree is not None:
        tree = _existing_path(tree)
    if file := catalog.find_recipe_file(reference, recipes):
        release = version or (locked.version if locked and not tree else None)
        return _from_recipe(file, release, tree, python)
    path = expand_home(reference)
    is_name = os.sep not in reference and not reference.lower().endswith(_ARCHIVES)
    if is_name and (version or not path.exists()):
        if tree:
            fix = suggest(reference, catalog.known_recipes(recipes))
            raise InputError(f"Unknown recipe '{reference}', which --source needs.", fix)
        return _from_index(f"{reference}=={version}" if version else reference, locked, recipes)
    if "://" in reference or reference.startswith("git@"):
        raise InputError(
            f"{reference} is an address, and only that of a repository is taken, after 'git+'.",
            "Write git+https://HOST/PATH@REF or git+ssh://git@HOST/PATH@REF. Download an sdist "
            "first, and name its file.",
        )
    path = _existing_path(path)
    if tree or version:
        raise InputError(
            f"{path} is a project, not a recipe, so it takes neither --source nor a version.",
            "Leave that out.",
        )
    identity = published_identity(path)
    if identity and (known := catalog.recipe_for_distribution(identity[0], recipes)):
        return _from_recipe(catalog.recipe_file(known.name, recipes), None, path, python)
    return _from_local_project(path, identity)


def project_folder(source: str) -> Path | None:
    """Return the folder of the user's project, if that is what SOURCE names."""
    path = expand_home(source)
    is_project = source.strip() and path.is_dir() and not catalog.find_recipe_file(source)
    return path if is_project else None


def fetch_project(context: Context, source: Source, python: str) -> Source:
    """Fetch the release or the repository, and return the source with its path and version.

    Nothing is noted in the ledger here. The build does that later, from the result.
    """
    context = replace(context, listener=without_repeats(context.listener), ledger=Ledger())
    if repository := source.repository:
        tree, commit = check_out(context, repository)
        context.note(f"Building the commit {commit}.")
        return replace(source, repository=replace(repository, commit=commit), fetched=tree)
    selection, name = source.selection, source.selection.recipe.name
    try:
        version, path = choose_sdist(context, name, source.versions or "", python, selection.sha256)
    except UnknownProjectError as error:
        raise InputError(
            f"'{name}' is no recipe, folder or sdist, and the package index has no such project.",
            "Check the name and pip's index settings (pip config list). For a project in a "
            "repository, write git+URL.",
        ) from error
    context.note(f"Building {name} {version} from its sdist.")
    return replace(source, selection=replace(selection, version=version), fetched=path)


def _from_recipe(file: Path, version: str | None, tree: Path | None, python: str) -> Source:
    recipe = catalog.load_recipe(file)
    if tree is None:
        return Source(catalog.select_release(recipe, version, python), None, file.parent)
    if version is None and (identity := published_identity(tree)):
        version = _normalize_version(identity[1])
    # A local tree may be any revision, unless it is the very archive that the recipe pins.
    selection = catalog.Selection(recipe)
    if version:
        selection = catalog.select_release(recipe, version, python)
        if not tree.is_file() or file_digest(tree) != selection.sha256:
            selection = replace(selection, sha256=None)
    return Source(selection, tree, file.parent)


def _from_local_project(path: Path, identity: tuple[str, str] | None) -> Source:
    name = identity[0] if identity else Pyproject.in_folder(path).name or path.name
    needed = enclosing_tree(path)
    top = needed if identity else tracking_repository(needed)  # an sdist knows its version
    part = str(needed.relative_to(top))
    layout = Layout(project=str(path.relative_to(top)), cmake=part)
    recipe = Recipe(name=_safe_name(name), layouts=(layout,))
    selection = catalog.Selection(recipe, identity[1] if identity else None)
    return Source(selection, top, None, part=part)


def _from_repository(repository: Repository, name: str | None, locked: Input | None) -> Source:
    if locked and locked.version == repository.ref and re.fullmatch("[0-9a-f]+", locked.digest):
        repository = replace(repository, commit=locked.digest)
    name = name or Path(repository.subdirectory).name or repository.name
    recipe = Recipe(name=_safe_name(name), layouts=(Layout(project=repository.subdirectory),))
    return Source(catalog.Selection(recipe), None, None, repository=repository)


def _from_index(text: str, locked: Input | None, own_recipes: Sequence[Path]) -> Source:
    try:
        wanted = Requirement(text)
    except InvalidRequirement:
        raise InputError(
            f"'{text}' is no recipe, folder or sdist, and not the name of a project.",
            "Write NAME, NAME==VERSION, git+URL@REF or a path.",
        ) from None
    name, recipes = canonicalize_name(wanted.name), catalog.known_recipes(own_recipes)
    if wanted.extras or wanted.marker or wanted.url or name in recipes:
        raise InputError(
            f"'{text}' is not one release of one project.", f"Write {name} or {name}==VERSION."
        )
    if not wanted.specifier and get_close_matches(name, recipes, cutoff=_TYPO_SIMILARITY):
        raise InputError(
            f"Unknown recipe '{text}', and no such folder or sdist.",
            f"{suggest(name, recipes)} For a project of this name on the index, write "
            f"{name}==VERSION.",
        )
    selection, versions = catalog.Selection(Recipe(name=name)), str(wanted.specifier)
    if locked and _satisfies(locked, wanted):
        selection = replace(selection, version=locked.version, sha256=locked.digest)
        versions = f"=={locked.version}"
    elif exact := re.fullmatch(r"==([^,*]+)", versions):
        selection = replace(selection, version=exact[1])
    return Source(selection, None, None, versions)


def _satisfies(locked: Input, wanted: Requirement) -> bool:
    with suppress(InvalidVersion):  # the lock is of a folder or a repository of the same name
        return wanted.specifier.contains(Version(locked.version), prereleases=True)
    return False


def _split_version(source: str | Path) -> tuple[str, str | None]:
    """Split NAME==VERSION, unless that is the name of a file."""
    if isinstance(source, Path):
        return str(source.absolute()), None
    if not source.strip():
        raise InputError("SOURCE is empty.", "Name a recipe, a project's folder or an sdist.")
    if "==" not in source or Path(source).exists():
        return source, None
    name, _, version = source.rpartition("==")
    return name.strip(), _normalize_version(version)


def _normalize_version(version: str) -> str:
    try:
        # A tag such as 1.0.0-M2.1 has no other spelling that Python's tools take.
        return str(Version(re.sub(r"-(?=M\d)", "+", version, flags=re.IGNORECASE)))
    except InvalidVersion:
        raise InputError(
            f"'{version}' is not a version.", "Name one exact release, as in xgboost==3.2.0."
        ) from None


def _existing_path(path: Path) -> Path:
    if not expand_home(path).exists():
        raise InputError(f"{path} does not exist.", "Check the path.")
    return expand_home(path).resolve()


def _safe_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-._") or "project"
