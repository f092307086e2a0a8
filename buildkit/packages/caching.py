"""Keeping resolved packages in the cache, under a name that tells what shaped the choice."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from buildkit.core import cache, network
from buildkit.core.context import Context, fingerprint
from buildkit.core.files import read_text
from buildkit.core.inputs import Input
from buildkit.core.user_config import user_path
from buildkit.packages.request import Request

if TYPE_CHECKING:
    from buildkit.packages.resolution import Resolution


def cached_packages(
    context: Context,
    kind: str,
    name: str,
    request: Request,
    fill: Callable[[Path, "Resolution"], Iterable[Input]],
) -> Path:
    """The cache entry that `fill` makes of the request's packages, held to the lock file."""
    step = "Installing the build requirements"
    if request.platforms:
        step = f"Fetching {', '.join(request.requirements)} for the target"
    with ExitStack() as stack:

        @lru_cache
        def resolved(*pins: Input) -> "Resolution":
            # Only here, since a build with a warm cache should not wait for it to load.
            from buildkit.packages.resolution import resolve

            context.require_network(str(request))
            context.step(step)
            return stack.enter_context(resolve(context, request, pins))

        name = _entry_name(context, kind, name, request, resolved)
        return context.pinned(
            kind, name, ("python", request.group), lambda entry, pins: fill(entry, resolved(*pins))
        )


def _entry_name(
    context: Context, kind: str, name: str, request: Request, resolved: Callable[[], "Resolution"]
) -> str:
    """Most results are shared by every wheel with these requirements. Two kinds are kept apart.

    One is shaped by a given wheel. The other was made while an index was unreachable, and is
    used again only while that lasts.
    """
    shared = f"{name}-{fingerprint(settings)}" if (settings := _pip_preferences()) else name
    own = f"{shared}-{fingerprint(request.given)}"
    partial = f"{own}-partial"
    held = {each: cache.inputs_of(context.home / kind / each) for each in (own, shared, partial)}
    if pins := context.ledger.pins("python", request.group):
        return next((each for each, inputs in held.items() if inputs == pins), name)
    if held[own] is not None:
        return own
    given = {each.name for each in request.given}
    if (inputs := held[shared]) is not None and given.isdisjoint(each.name for each in inputs):
        return shared
    if context.offline:
        return shared if held[partial] is None else partial
    resolution = resolved()
    return partial if resolution.is_partial else own if resolution.uses_given else shared


def _pip_preferences() -> list[str]:
    """pip's settings that change which releases are chosen."""
    settings = network.read_settings()
    constraints = [
        read_text(path) if (path := user_path(each)).is_file() else each
        for each in settings.pip_list("constraint")
    ]
    return [*constraints, *(["pre"] if settings.pip_flag("pre") else [])]
