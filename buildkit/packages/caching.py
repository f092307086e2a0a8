"""Keeping resolved packages in the cache, under a name that tells what shaped the choice."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from buildkit.core import cache, network
from buildkit.core.context import Context, fingerprint
from buildkit.core.files import read_text
from buildkit.core.inputs import Input
from buildkit.core.user_config import user_path
from buildkit.packages.request import Request
from buildkit.packages.uv_sources import check_from_index

if TYPE_CHECKING:
    from buildkit.packages.resolution import Resolution

_GIVEN = "-with-"
"""In the name of an entry that a given wheel has shaped."""
PARTIAL = "-partial"
"""In the name of an entry that an earlier release made without some index. It is not trusted."""


def cached_packages(
    context: Context,
    kind: str,
    name: str,
    request: Request,
    fill: Callable[[Path, "Resolution"], Iterable[Input]],
) -> Path:
    """The cache entry that `fill` makes of the request's packages, held to the lock file."""
    fetching = f"Fetching {', '.join(request.requirements)} for the target"
    pins = context.ledger.pins("python", request.group)
    with ExitStack() as stack:

        @lru_cache
        def resolved() -> "Resolution":
            # Only here, since a build with a warm cache should not wait for it to load.
            from buildkit.packages.resolution import resolve

            context.require_network(str(request))
            context.step(fetching if request.platforms else "Installing the build requirements")
            return stack.enter_context(resolve(context, request, pins))

        shaping = pins or _pip_preferences()
        shared = f"{name}-{fingerprint(shaping)}" if shaping else name
        own = _GIVEN + fingerprint(*map(str, request.given))
        fitting = dict(_fitting(context.folder(kind).glob(f"{name}*"), request, own, pins))
        found = [each.name for each, inputs in fitting.items() if pins and inputs <= set(pins)]
        found += [each for each in (shared + own, shared) if context.home / kind / each in fitting]
        if not (found or pins) and context.offline and fitting:
            found = [stand_in(context, str(request), fitting).name]
        if found and (pyproject := context.ledger.pyproject):  # another project may have made it
            direct = {it.name for it in map(Requirement, request.requirements) if it.url}
            names = {each.name for each in fitting[context.home / kind / found[0]]}
            check_from_index(names - set(map(canonicalize_name, direct)), [pyproject], request)
        if not found:
            found = [shared + own if resolved().uses_given else shared]
        return context.cached(kind, found[0], lambda folder: fill(folder, resolved()))


def _fitting(
    entries: Iterable[Path], request: Request, own: str, pins: list[Input]
) -> Iterator[tuple[Path, set[Input]]]:
    """Those that suit the given wheels, or hold just what is pinned, and their inputs."""
    given = {each.name for each in request.given}
    for entry in sorted(entries):
        if (inputs := cache.inputs_of(entry)) is not None and (pins or PARTIAL not in entry.name):
            is_shared = _GIVEN not in entry.name and given.isdisjoint(each.name for each in inputs)
            if is_shared or own in entry.name or (pins and inputs == pins):
                yield entry, set(inputs)


def stand_in(context: Context, what: str, copies: Iterable[Path]) -> Path:
    """Offline, the last used of these serves: a cluster's nodes differ in their settings."""
    copy = max(copies, key=lambda each: each.stat().st_mtime)
    context.warn(
        f"The cached {what} was fetched with other settings or pins, and serves only offline."
    )
    return copy


def _pip_preferences() -> list[str]:
    """pip's settings that change which releases are chosen."""
    settings = network.read_settings()
    constraints = [
        read_text(path) if (path := user_path(each)).is_file() else each
        for each in settings.pip_list("constraint")
    ]
    return [*constraints, *filter(settings.pip_flag, ("pre", "prefer-binary"))]
