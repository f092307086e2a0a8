"""The releases that satisfy a request, and their files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from unearth import Link

from buildkit.core import network, process
from buildkit.core.context import Context
from buildkit.core.errors import InputError
from buildkit.core.files import read_text
from buildkit.core.inputs import Input
from buildkit.core.relay import relaying
from buildkit.packages.indexes import DOWNLOADS_AT_ONCE, Indexes, filename_of
from buildkit.packages.request import Request
from buildkit.packages.requirements import SOURCE_OPTIONS, pips_constraints
from buildkit.packages.uv import CONSTRAINTS, Uv, target_options
from buildkit.packages.view import Candidates, View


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
