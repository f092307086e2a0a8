"""Getting a project that has no recipe, so that what it says of itself can shape the plan."""

from dataclasses import replace

from buildkit.builder.source.resolving import Source
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.events import without_repeats
from buildkit.packages.sdists import UnknownProjectError, choose_sdist


def fetch_project(context: Context, source: Source, python: str) -> Source:
    selection, name = source.selection, source.selection.recipe.name
    aside = replace(
        context, listener=without_repeats(context.listener), ledger=context.ledger.aside()
    )
    try:
        version, path = choose_sdist(aside, name, source.versions or "", python, selection.sha256)
    except UnknownProjectError as error:
        raise InputError(
            f"'{name}' is no recipe, folder or sdist, and the package index has no such project.",
            "Check the name and pip's index settings (pip config list). For a project in a "
            "repository, write git+URL.",
        ) from error
    selection = replace(selection, version=version)
    return replace(source, selection=selection, fetched=path, doubts=tuple(aside.ledger.doubts))
