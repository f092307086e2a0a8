"""Cache the packages that a request resolves to, under a name that says what shaped the choice."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from buildkit.core import cache
from buildkit.core.context import Context, fingerprint
from buildkit.core.files import read_text
from buildkit.core.ledger import Input
from buildkit.core.redaction import redact
from buildkit.index.request import ResolveRequest
from buildkit.index.uv_sources import check_from_index
from buildkit.network import settings as network
from buildkit.network.settings import user_path

if TYPE_CHECKING:
    from buildkit.index.install import Resolution

_GIVEN = "-with-"
"""In the name of an entry that a given wheel has shaped."""
PARTIAL = "-partial"
"""In the name of an entry that an earlier release made without some index. It is not trusted."""
_CHOOSING = (
    *("uploaded-prior-to", "only-final", "all-releases"),
    *(network.FIRST_INDEXES, network.PACKAGE_INDEXES, network.PACKAGE_DATES),
)


def cached_packages(
    context: Context,
    kind: str,
    name: str,
    request: ResolveRequest,
    fill: Callable[[Path, "Resolution"], Iterable[Input]],
) -> Path:
    """Return the cache entry that `fill` makes of the request's packages.

    The request is resolved only if no entry fits the lock file's pins, pip's settings and the given
    wheels.
    """
    pins = context.ledger.pins("python", request.group)
    with ExitStack() as stack:

        @lru_cache
        def resolved() -> "Resolution":
            from buildkit.index.install import resolve  # slow, and a warm cache needs none of it

            context.require_network(str(request))
            if request.platforms:
                wanted = ", ".join(request.requirements)
                context.step(f"Fetching {wanted} for the target", "fetching")
            else:
                context.step("Installing the build requirements", "installing")
            return stack.enter_context(resolve(context, request, pins))

        preferences = pins or _pip_preferences(request)
        shared = f"{name}-{fingerprint(preferences)}" if preferences else name
        suffix = _GIVEN + fingerprint(*(each.resolver_metadata for each in request.given))
        usable = dict(_usable_entries(context.folder(kind).glob(f"{name}*"), request, suffix, pins))
        # Best first: an entry that the pins cover, one for these given wheels, and a shared one.
        found = [each.name for each, inputs in usable.items() if pins and inputs <= set(pins)]
        found += [it for it in (shared + suffix, shared) if context.home / kind / it in usable]
        if not (found or pins) and context.offline and usable:
            found = [offline_fallback(context, str(request), usable).name]
        if found and (pyproject := context.ledger.pyproject):  # another project may have made it
            direct = {it.name for it in map(Requirement, request.requirements) if it.url}
            names = {each.name for each in usable[context.home / kind / found[0]]}
            check_from_index(names - set(map(canonicalize_name, direct)), [pyproject], request)
        if context.ledger.wants_newer("python", request.group) and not context.offline:
            shared = f"{name}-{fingerprint([it.link.url for it in resolved().files.values()])}"
            found = []
        if not found:
            found = [shared + suffix if resolved().uses_given else shared]
        return context.cached(kind, found[0], lambda folder: fill(folder, resolved()))


def _usable_entries(
    entries: Iterable[Path], request: ResolveRequest, given_suffix: str, pins: list[Input]
) -> Iterator[tuple[Path, set[Input]]]:
    """Yield the entries that suit the given wheels or hold just the pins, with their inputs."""
    given = {each.project for each in request.given}
    for entry in sorted(entries):
        if (inputs := cache.inputs_of(entry)) is not None and (pins or PARTIAL not in entry.name):
            is_shared = _GIVEN not in entry.name and given.isdisjoint(each.name for each in inputs)
            if is_shared or given_suffix in entry.name or (pins and inputs == pins):
                yield entry, set(inputs)


def offline_fallback(context: Context, what: str, copies: Iterable[Path]) -> Path:
    """Return the copy that was used last, and warn that it was fetched with other settings.

    Offline that is better than nothing, since a cluster's nodes often differ in their settings.
    """
    copy = max(copies, key=lambda each: each.stat().st_mtime)
    context.warn(
        f"The cached {what} was fetched with other settings or pins, and is used only offline."
    )
    return copy


def _pip_preferences(request: ResolveRequest) -> list[str]:
    """Return what else changes which releases are chosen: pip's settings, and a target's Python."""
    settings, is_build = network.read_settings(), not request.platforms
    places = (is_build and settings.pip_list("build-constraint")) or settings.pip_list("constraint")
    constraints = [read_text(path) if (path := user_path(it)).is_file() else it for it in places]
    options = [*_CHOOSING, *([network.BUILD_LIMITS] if is_build else [])]
    values = [f"{each}={redact(settings.pip[each])}" for each in options if settings.pip.get(each)]
    flags = filter(settings.pip_flag, ("pre", "prefer-binary"))
    return [*constraints, *flags, *values, *(() if is_build else request.releases)]
