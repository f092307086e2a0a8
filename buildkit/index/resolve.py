"""The releases that satisfy a request, and their files.

Keeping resolved packages in the cache, under a name that tells what shaped the choice.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from unearth import Link

from buildkit.core import cache, process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError
from buildkit.core.files import read_text
from buildkit.core.ledger import Input
from buildkit.index.client import DOWNLOADS_AT_ONCE, Indexes, filename_of
from buildkit.index.request import Request
from buildkit.index.requirements import SOURCE_OPTIONS, pips_constraints
from buildkit.index.uv import CONSTRAINTS, Uv, target_options
from buildkit.index.uv_sources import check_from_index
from buildkit.index.view import Candidates, View
from buildkit.network import settings as network
from buildkit.network.relay import relaying
from buildkit.network.settings import user_path

_GIVEN = "-with-"
"""In the name of an entry that a given wheel has shaped."""
PARTIAL = "-partial"
"""In the name of an entry that an earlier release made without some index. It is not trusted."""


@contextmanager
def resolve(context: Context, request: Request, pins: Sequence[Input]) -> Iterator["Resolution"]:
    """The pins only constrain: they need be neither complete nor all of use."""
    with context.scratch() as scratch:
        indexes = Indexes(context, network.read_settings(), scratch)
        view = View(indexes, Candidates(indexes, request, pins, context.ledger), request.given)
        with relaying(view.answer) as relay:
            view.url = relay.url
            yield Resolution(Uv(context, request, indexes, view, relay, scratch))


class Resolution:
    def __init__(self, uv: Uv) -> None:
        self._uv, self._listing = uv, uv.scratch / "resolved.txt"
        self._constraints = _read_constraints(uv.context, uv.indexes.downloader.settings)
        self._wanted = list(map(_parse, uv.request.requirements))
        self._compile()
        self._links: dict[str, Link] = {}
        self._versions: dict[str, Version] = {}
        self.uses_given = False
        for each in map(Requirement, read_text(self._listing).splitlines()):
            name = canonicalize_name(each.name)
            if any(given.name == name for given in uv.request.given):
                self.uses_given = True
            elif each.url:
                self._links[name] = uv.view.link(each.url)
            else:
                self._versions[name] = Version(next(iter(each.specifier)).version)
                self._links[name] = link = uv.view.offered[name][self._versions[name]].link
                if link.is_yanked:
                    uv.context.warn(f"{filename_of(link)} is used, though it has been yanked.")

    def fetch(self) -> dict[str, Path | None]:
        """Each project's file, the given wheels aside. A repository or a folder has none."""

        def fetch_one(link: Link) -> Path | None:
            is_folder = link.is_vcs or (link.is_file and link.file_path.is_dir())
            return None if is_folder else self._uv.indexes.fetch(link)

        files = process.in_parallel(fetch_one, self._links.values(), DOWNLOADS_AT_ONCE)
        return dict(zip(self._links, files, strict=True))

    def install(self, python: Path) -> None:
        """Into that Python's environment. An sdist is built on the way."""
        # Builds write no bytecode, so each would compile the backend again.
        options = ("--no-deps", "--no-sources", "--compile-bytecode", f"--python={python}")
        self._uv.run("pip", "install", *options, "-r", self._listing.name)

    def held_back(self) -> str:
        """A warning if some project's newest release has no wheel for the target."""
        request, view = self._uv.request, self._uv.view
        required = (it for name in self._versions for it in view.requirements(self._links[name]))
        limits = list(filter(request.applies, [*self._wanted, *self._constraints, *required]))
        older = [
            f"{name} {version} (not {newest})"
            for name, version in self._versions.items()
            if (newest := view.candidates.newest_unusable(name, version, limits))
        ]
        if not older:
            return ""
        return (
            f"Older releases are used, since the newest have no wheel for Python {request.python} "
            f"on {request.platforms[0]}: {', '.join(older)}. To use a newer one, build its wheel "
            "and pass it with --with."
        )

    def _compile(self) -> None:
        request, settings = self._uv.request, self._uv.indexes.downloader.settings
        for name, requirements in (("wanted.txt", self._wanted), (CONSTRAINTS, self._constraints)):
            lines = "".join(f"{self._uv.view.for_uv(str(each))}\n" for each in requirements)
            (self._uv.scratch / name).write_text(lines, "utf-8")
        options = ["--no-header", "--no-annotate", "--no-sources", f"--constraint={CONSTRAINTS}"]
        options += [f"--python={request.interpreter}", f"--output-file={self._listing}"]
        options += ["--prerelease=allow"] if settings.pip_flag("pre") else []
        options += [*target_options(request), "--only-binary=:all:"] if request.platforms else []
        self._uv.run("pip", "compile", *options, "wanted.txt")


def _parse(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement as error:
        cure = "Write it like 'numpy>=2', or like 'name @ URL'."
        raise InputError(f"'{text}' is not a requirement.", cure) from error


def _read_constraints(context: Context, settings: network.Settings) -> list[Requirement]:
    """The user's for pip. Options among them are passed over, so uv asks no index but ours."""
    found = pips_constraints(settings)
    for each in found.options:
        if each.name in SOURCE_OPTIONS:
            where = f"in pip's constraints, {each.where},"
            context.warn(f"'{each.text}' {where} is ignored. Set it in pip.conf instead.")
    return [each.requirement for each in found.constraints]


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
