"""Getting a project that has no recipe, so that what it says of itself can shape the plan."""

from dataclasses import replace

from buildkit.builder.source.repositories import Repository, check_out
from buildkit.builder.source.resolving import Source
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.events import without_repeats
from buildkit.core.inputs import Ledger
from buildkit.packages.sdists import UnknownProjectError, choose_sdist


def fetch_project(context: Context, source: Source, python: str) -> Source:
    """The build's own ledger hears of it later, through the result."""
    context = replace(context, listener=without_repeats(context.listener), ledger=Ledger())
    if source.repository:
        return _from_repository(context, source, source.repository)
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
    selection = replace(selection, version=version)
    return replace(source, selection=selection, fetched=path)


def _from_repository(context: Context, source: Source, repository: Repository) -> Source:
    tree, commit = check_out(context, repository)
    context.note(f"Building the commit {commit}.")
    return replace(source, repository=replace(repository, commit=commit), fetched=tree)
