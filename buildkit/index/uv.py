"""Resolve and install a request with uv.

uv sees only the local index of view.py, through the relay, and none of the user's settings for uv.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from unearth import Link
from uv import find_uv_bin

from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import (
    BuildFailedError,
    BuildkitError,
    InputError,
    NoWheelsError,
    UnavailableError,
    full_disk,
    is_full_disk,
)
from buildkit.core.files import read_text
from buildkit.core.ledger import Input
from buildkit.core.versions import late_release
from buildkit.index.client import DOWNLOADS_AT_ONCE, Indexes, filename_of
from buildkit.index.local_index import Candidates, LocalIndex
from buildkit.index.request import ResolveRequest
from buildkit.index.requirements import SOURCE_OPTIONS, pip_constraints
from buildkit.network import settings
from buildkit.network import settings as network
from buildkit.network.download import diagnose
from buildkit.network.relay import Relay, relaying

_CONSTRAINTS = "constraints.txt"  # in the scratch folder, since uv would split a path at its spaces
_WHEELHOUSE_FIX = (
    "If a package has no wheel for this target, 'buildkit wheelhouse NAME -o DIR' builds it, given "
    "the same --profile and --python. Then add --with DIR here."
)


@contextmanager
def resolve(
    context: Context, request: ResolveRequest, pins: Sequence[Input]
) -> Iterator["Resolution"]:
    """Resolve the request, and yield the result while its files can be fetched.

    The pins only constrain: some may be missing, and some unused.
    """
    with context.scratch() as scratch:
        indexes = Indexes(context, network.read_settings(), scratch)
        view = LocalIndex(
            indexes, Candidates(indexes, request, pins, context.ledger), request.given
        )
        with relaying(view.answer) as relay:
            view.url = relay.url
            yield Resolution(_Uv(context, request, indexes, view, relay, scratch))


class Resolution:
    """The releases that satisfy a request."""

    def __init__(self, uv: "_Uv") -> None:
        self._uv, self._listing = uv, uv.scratch / "resolved.txt"
        self._constraints = _read_constraints(uv.context, uv.indexes.downloader.settings)
        self._wanted = list(map(_parse, uv.request.requirements))
        self._compile()
        self._links: dict[str, Link] = {}
        self._versions: dict[str, Version] = {}
        self.uses_given = False
        for each in map(Requirement, read_text(self._listing).splitlines()):
            name = canonicalize_name(each.name)
            if any(given.project == name for given in uv.request.given):
                self.uses_given = True
            elif each.url:
                self._links[name] = uv.view.link(each.url)
            else:
                self._versions[name] = Version(next(iter(each.specifier)).version)
                self._links[name] = link = uv.view.offered[name][self._versions[name]].link
                if link.is_yanked:
                    uv.context.warn(f"{filename_of(link)} is used, though it has been yanked.")

    def fetch(self) -> dict[str, Path | None]:
        """Download each project's file, except the given wheels. A git URL or folder has none."""

        def fetch_one(link: Link) -> Path | None:
            is_folder = link.is_vcs or (link.is_file and link.file_path.is_dir())
            return None if is_folder else self._uv.indexes.fetch(link)

        files = process.in_parallel(fetch_one, self._links.values(), DOWNLOADS_AT_ONCE)
        return dict(zip(self._links, files, strict=True))

    def install(self, python: Path) -> None:
        """Install the releases into that Python's environment. An sdist is built on the way."""
        # Builds write no bytecode, so each would compile the backend again.
        options = ("--no-deps", "--no-sources", "--compile-bytecode", f"--python={python}")
        self._uv.run("pip", "install", *options, "-r", self._listing.name)

    def held_back(self) -> str:
        """Return a warning if some project's newest release has no wheel for the target."""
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
        for name, requirements in (("wanted.txt", self._wanted), (_CONSTRAINTS, self._constraints)):
            lines = "".join(f"{self._uv.view.for_uv(str(each))}\n" for each in requirements)
            (self._uv.scratch / name).write_text(lines, "utf-8")
        options = ["--no-header", "--no-annotate", "--no-sources", f"--constraint={_CONSTRAINTS}"]
        options += [f"--python={request.interpreter}", f"--output-file={self._listing}"]
        options += ["--prerelease=allow"] if settings.pip_flag("pre") else []
        options += [*target_options(request), "--only-binary=:all:"] if request.platforms else []
        self._uv.run("pip", "compile", *options, "wanted.txt")


@dataclass(frozen=True)
class _Uv:
    """Runs uv for one request, and turns its failures into buildkit's errors."""

    context: Context
    request: ResolveRequest
    indexes: Indexes
    view: LocalIndex
    relay: Relay
    scratch: Path

    def run(self, *arguments: str | Path) -> None:
        """Run uv, and again for as long as a failure can be avoided by `_relax`."""
        while not (result := run_uv(self.context, self.relay, self.scratch, *arguments)).ok:
            if self.relay.failure or not self._relax(result.output):
                raise self.relay.failure or self._failure(result.tail(25))

    def _relax(self, output: str) -> bool:
        """Allow what pip would have taken, and tell whether there was any such thing.

        That is a dependency's dependency by URL, or an sdist that prefer-binary has held back.
        """
        if address := re.search(r"(?s)URL dependenc.*`(\S+ @ \S+)`", output):
            known = read_text(path := self.scratch / _CONSTRAINTS)
            path.write_text(f"{known}{address[1]}\n", "utf-8")
            return address[1] not in known.splitlines()
        may_build = self.view.candidates.may_build
        needed = {name: True for name in self._in_conflict(output) if may_build.get(name) is False}
        may_build |= needed
        return bool(needed)

    def _in_conflict(self, output: str) -> list[str]:
        """Return the projects that uv names in its account of a conflict."""
        return sorted(self.view.offered.copy().keys() & conflict_words(output))

    def _unknown(self, output: str) -> list[str]:
        """Return the projects that no index has, unless another target might do without them."""
        files = {name: self.indexes.files(name, bool) for name in self._in_conflict(output)}
        wanted = {canonicalize_name(Requirement(each).name) for each in self.request.requirements}
        has_others = any(it.version not in self.view.offered[n] for n in files for it in files[n])
        return [name for name in files if not files[name] and (name in wanted or not has_others)]

    def _failure(self, output: str) -> BuildkitError:
        request, output = self.request, output.replace(self.relay.url, "")
        if is_full_disk(output):
            return full_disk(f" ({self.context.home})")
        if "No solution found" in output:
            error = self._no_solution(output)
            error.projects = self._in_conflict(output)
            return error
        if "Failed to build" in output and "The build backend returned an error" in output:
            return BuildFailedError(
                f"Cannot install {request}:\n{output}",
                "Offer a wheel of it through PIP_FIND_LINKS.",
            )
        return diagnose(str(request), output) or UnavailableError(
            f"Cannot get {request}:\n{output}"
        )

    def _no_solution(self, output: str) -> UnavailableError:
        request, reason = self.request, conflict_reason(output)
        fix = "Check the requirements, and pip's index settings (pip config list)."
        if (ledger := self.context.ledger).pinned:
            fix += f" If a pin stands in the way, pin afresh with: {ledger.relock}"
        if unknown := ", ".join(self._unknown(output)):
            cause = f"No index knows {unknown}, so there are no wheels of {request}."
            return UnavailableError(cause, fix)
        if not request.platforms:
            return UnavailableError(f"Cannot install {request}:\n{reason}", fix)
        cause = f"There are no wheels of {request}:\n{reason}"
        return NoWheelsError(cause, f"{_WHEELHOUSE_FIX}\n{fix}")


def run_uv(
    context: Context, relay: Relay, scratch: Path, *arguments: str | Path
) -> process.Completed:
    """Run uv once, with the relay as its only index, and its cache in `scratch`."""
    own = {
        "UV_DEFAULT_INDEX": relay.url,  # not an argument, which anyone could read
        "UV_CACHE_DIR": str(scratch / "uv"),
        "UV_CREDENTIALS_DIR": str(scratch / "uv"),
        "UV_HTTP_TIMEOUT": "86400",  # a day: the relay answers once it has the whole file
        "UV_LINK_MODE": "copy",
        "TMPDIR": str(scratch),
    }
    env = settings.git_environment(context) | relay.exempt_from_proxy() | own
    options = ("--no-config", "--no-python-downloads", "--quiet", "--color=never")
    return process.run([find_uv_bin(), *options, *arguments], env=env, cwd=scratch)


def target_options(request: ResolveRequest) -> list[str]:
    """Return the options that give uv the target's markers.

    They do not choose the files. The local index does, by exact tags, of which uv knows only some.
    """
    system = "unknown-linux-musl" if "musl" in request.platforms[0] else "manylinux_2_40"
    version = late_release(request.python)
    return [f"--python-platform={request.arch}-{system}", f"--python-version={version}"]


def conflict_reason(output: str) -> str:
    """Return uv's reason for finding no solution, without its heading."""
    return output.partition("\n")[2].strip().removeprefix("cause: ") or output


def conflict_words(output: str) -> set[str]:
    """Return the words of uv's account of a conflict, which include the projects' names."""
    return set(re.findall(r"[\w-]+", output.partition("No solution found")[2]))


def _parse(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement as error:
        fix = "Write it like 'numpy>=2', or like 'name @ URL'."
        raise InputError(f"'{text}' is not a requirement.", fix) from error


def _read_constraints(context: Context, settings: network.NetworkSettings) -> list[Requirement]:
    """Return the user's constraints for pip, and warn of indexes among them, which are ignored."""
    found = pip_constraints(settings)
    for each in found.options:
        if each.name in SOURCE_OPTIONS:
            where = f"in pip's constraints, {each.where},"
            context.warn(f"'{each.text}' {where} is ignored. Set it in pip.conf instead.")
    return [each.requirement for each in found.constraints]
