"""Resolve, download and install the packages of a build's or a test's environment.

uv only installs wheels that are at hand. It asks no index, and reads none of the user's settings.
"""

import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import build
from packaging.requirements import InvalidRequirement, Requirement
from packaging.tags import Tag
from packaging.utils import canonicalize_name
from unearth import Link, UnpackError
from unearth.preparer import unpack_archive
from uv import find_uv_bin

from buildkit.binary.wheel import Metadata, WheelName, parse_metadata, read_metadata
from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import (
    BuildFailedError,
    BuildkitError,
    InputError,
    NoWheelsError,
    UnavailableError,
)
from buildkit.core.files import link_file
from buildkit.core.ledger import Input
from buildkit.index.client import DOWNLOADS_AT_ONCE, File, Indexes
from buildkit.index.finder import Finder, is_tree
from buildkit.index.releases import Fix, Policy
from buildkit.index.request import ResolveRequest
from buildkit.index.requirements import SOURCE_OPTIONS, Line, display_url, pip_constraints
from buildkit.index.resolve import Resolver
from buildkit.index.uv_sources import check_from_index
from buildkit.network import settings as network
from buildkit.network.faults import diagnose
from buildkit.network.git import Remote

_ANY = frozenset([Tag("py3", "none", "any")])
_WHEELHOUSE_FIX = (
    "If a package has no wheel for this target, 'buildkit wheelhouse NAME -o DIR' builds it, given "
    "the same --profile and --python. Then add --with DIR here."
)


@contextmanager
def resolve(
    context: Context, request: ResolveRequest, pins: Sequence[Input], building: Sequence[str] = ()
) -> Iterator["Resolution"]:
    """Resolve the request, and yield the result while its files can be fetched.

    Some pins may be missing, and some unused. Only a frozen lock's are binding. The projects that
    one is `building` these requirements for are taken only as wheels.
    """
    with context.scratch() as scratch:
        finder = _EnvironmentFinder(context, request, pins, building, scratch)
        wanted = [Line(_parse(each), "") for each in request.requirements]
        with Resolver(request, finder, finder.policy, wanted, finder.constraints()) as resolver:
            yield Resolution(context, request, finder, resolver)


class Resolution:
    """The releases that satisfy a request."""

    def __init__(
        self,
        context: Context,
        request: ResolveRequest,
        finder: "_EnvironmentFinder",
        resolver: Resolver,
    ) -> None:
        self._context, self._request = context, request
        self._finder, self._resolver = finder, resolver
        self._chosen = resolver.resolve()
        if resolver.problems:
            raise self._failure()
        self.files = {name: it for name, it in self._chosen.items() if name not in finder.given}
        """The wheel or source of each project, except the given wheels."""
        self.uses_given = len(self.files) < len(self._chosen)
        for file in (each for each in self.files.values() if each.link.is_yanked):
            context.warn(f"{file.name} is used, though it has been yanked.")

    def fetch(self) -> dict[str, Path | None]:
        """Download each project's file, except the given wheels. A git URL or folder has none."""

        def fetch_one(file: File) -> Path | None:
            return None if is_tree(file.link) else self._finder.fetch(file.link)

        paths = process.in_parallel(fetch_one, self.files.values(), DOWNLOADS_AT_ONCE)
        return dict(zip(self.files, paths, strict=True))

    def install(self, python: Path) -> None:
        """Install the releases into that Python's environment. A source is built on the way."""
        with self._context.scratch() as folder:
            wanted = []
            for name, file in self.files.items():
                wheel = self._finder.wheel(name, file)
                link_file(wheel, folder / wheel.name)
                # Only a wheel that is named by its path is recorded as not being from an index.
                is_direct = self._resolver.releases(name).is_direct
                wanted.append(wheel.name if is_direct else f"{name}=={WheelName.of(wheel).release}")
            # Builds write no bytecode, so each would compile the backend again.
            options = ["--no-index", "--find-links=.", "--no-deps", "--compile-bytecode"]
            options += ["--no-config", "--no-cache", "--no-python-downloads", "--link-mode=copy"]
            argv = [find_uv_bin(), "pip", "install", "-q", *options, f"--python={python}", *wanted]
            env = process.clean_environment(TMPDIR=str(folder))
            if wanted and not (result := process.run(argv, env=env, cwd=folder)).ok:
                cause = f"Cannot install {self._request}:\n{result.tail(25)}"
                raise diagnose(str(self._request), result.output) or UnavailableError(cause)

    def held_back(self) -> str:
        """Return a warning if some project's newest release has no wheel for the target."""
        limits, older = self._resolver.limits(self._chosen), []
        for name, file in self.files.items():
            releases = self._resolver.releases(name)
            newest = releases.newest(limits[name])
            # If a newer one has a wheel, then something else holds the project back.
            is_last = releases.newest_wheel(limits[name]) == file.version
            if is_last and newest and newest > file.version and newest not in releases.ruled_out:
                older += [] if releases.preferred else [f"{name} {file.version} (not {newest})"]
        if not older:
            return ""
        return (
            f"Older releases are used, since the newest have no wheel for Python "
            f"{self._request.python} on {self._request.platforms[0]}: {', '.join(older)}. To use a "
            "newer one, build its wheel and pass it with --with."
        )

    def _failure(self) -> BuildkitError:
        request, ledger, resolver = self._request, self._context.ledger, self._resolver
        unknown = []
        for problem in resolver.problems:
            if Fix.OTHER_HASHES in problem.fixes and (
                pin := self._finder.pins.get(problem.project)
            ):
                lack = f"the index has no file of {pin.name}=={pin.version} with the pinned hash"
                return ledger.drift(lack)
            # For another target, a release that is unusable here might do without the project.
            parents = [resolver.releases(by) for by, _ in problem.needs if by]
            has_others = any(each.files.keys() - each.offered.keys() for each in parents)
            if Fix.UNKNOWN_PROJECT in problem.fixes and not has_others:
                unknown.append(problem.project)
        reasons = "".join(f"\n- {each}" for each in resolver.problems)
        fix = "Check the requirements, and pip's index settings (pip config list)."
        if ledger.pinned:
            fix += f" If a pin stands in the way, pin afresh with: {ledger.relock}"
        if unknown:
            cause = f"No index knows {', '.join(unknown)}, so there are no wheels of {request}."
            error = UnavailableError(cause, fix)
        elif request.platforms:
            cause = f"There are no wheels of {request}:{reasons}"
            error = NoWheelsError(cause, f"{_WHEELHOUSE_FIX}\n{fix}")
        else:
            error = UnavailableError(f"Cannot install {request}:{reasons}", fix)
        parties = (name for each in resolver.problems for name in (each.project, *dict(each.needs)))
        error.projects = sorted(set(filter(None, parties)))
        return error


class _EnvironmentFinder(Finder):
    """Finds an environment's packages. It builds a source's wheel to learn its metadata."""

    def __init__(
        self,
        context: Context,
        request: ResolveRequest,
        pins: Sequence[Input],
        building: Sequence[str],
        scratch: Path,
    ) -> None:
        self._context, self._request, self._scratch = context, request, scratch
        self._building, self._settings = building, network.read_settings()
        self.given = {each.project: each for each in request.given}
        self._given_at = {each.path.absolute().as_uri(): each for each in request.given}
        self.pins = {pin.name: pin for pin in pins if pin.name not in self.given}
        self._built: dict[Link, Path] = {}

    @cached_property
    def indexes(self) -> Indexes:
        return Indexes(self._context, self._settings, self._scratch, self._request)

    def policy(self, name: str) -> Policy:
        """Return only wheels for the target, and for this machine whatever pip would take."""
        # Projects keep limits such as numpy>=2.0.0rc1 for years, and want no later candidate.
        policy = Policy(prefers_final=True, upgrade=self._context.ledger.newer.covers(name))
        if pin := self.pins.get(name):
            policy = replace(policy, preferred=pin.version, preferred_files=[pin.digest])
        if self._request.platforms or name in self._building:
            return policy
        option = self._settings.pip_choice(name, "only-binary", "no-binary")
        must_build = "--no-binary names it" if option == "no-binary" else ""
        return replace(
            policy, may_build=option != "only-binary", must_build=must_build, newest=True
        )

    def constraints(self) -> list[Line]:
        """Return the given wheels, a frozen lock's pins and pip's constraints."""
        lines = [
            Line(Requirement(f"{it.project} @ {url}"), "") for url, it in self._given_at.items()
        ]
        for pin in self.pins.values() if self._context.ledger.is_frozen else ():
            hashes = frozenset([f"sha256:{pin.digest}"] if pin.digest else [])
            wanted = Requirement(f"{pin.name}=={pin.version}")
            lines.append(Line(wanted, "the lock file", hashes, is_locked=True))
        found = pip_constraints(self._settings, for_build=not self._request.platforms)
        for each in (it for it in found.options if it.name in SOURCE_OPTIONS):
            where = f"in pip's constraints, {each.where},"
            self._context.warn(f"'{each.text}' {where} is ignored. Set it in pip.conf instead.")
        return [*lines, *found.constraints]

    def files(self, name: str) -> list[File]:
        if pyproject := self._context.ledger.pyproject:
            check_from_index([name], [pyproject], self._request)

        def has_pinned_file(files: list[File]) -> bool:
            if not ((pin := self.pins.get(name)) and pin.digest):
                return False
            links = (each.link for each in files if each.has_version(pin.version))
            return any(self.has_hash(each, [f"sha256:{pin.digest}"]) for each in links)

        return self.indexes.files(name, has_pinned_file if self._context.ledger.is_frozen else None)

    def fetch(self, link: Link) -> Path:
        return self.indexes.fetch(link)

    def identify(self, link: Link) -> tuple[str, File | None]:
        if given := self._given_at.get(link.url):  # whose tags the caller has judged
            return given.project, File(given.version, link, _ANY)
        return super().identify(link)

    def metadata(self, file: File, siblings: Iterable[File] = ()) -> Metadata:
        if given := self._given_at.get(file.link.url):
            return replace(given.metadata, requires_python="")
        if file.tags:
            return self.wheel_metadata(file.link)
        if self._request.platforms:
            raise InputError(f"{file.link.url} is not a wheel.", "Build it into one first.")
        name = canonicalize_name(file.name.partition(f"-{file.version}")[0])
        return parse_metadata(read_metadata(self.wheel(name, file)))

    def wheel(self, name: str, file: File) -> Path:
        """Return the file if it is a wheel, and otherwise the wheel that it builds here."""
        if file.tags:
            return self.fetch(file.link)
        if file.link not in self._built:
            folder = Path(tempfile.mkdtemp(dir=self._scratch))
            try:
                source = self._source(file.link, folder / "source") / (file.link.subdirectory or "")
                with warnings.catch_warnings(action="ignore"):  # the backend's, raised again here
                    self._built[file.link] = self._build(name, source, folder)
            except (build.BuildException, build.BuildBackendException, UnpackError) as error:
                reason = getattr(error, "exception", error)
                raise BuildFailedError(
                    f"Cannot install {self._request}, as {display_url(file.link.url)} does not "
                    f"build:\n{reason}",
                    "Offer a wheel of it through PIP_FIND_LINKS.",
                ) from error
        return self._built[file.link]

    def _source(self, link: Link, folder: Path) -> Path:
        """Return a project's own folder, or else unpack or clone it into `folder`."""
        if link.is_vcs:
            revision = link.parsed.path.partition("@")[2]
            url = (
                link.normalized.partition("#")[0].removeprefix("git+").removesuffix(f"@{revision}")
            )
            remote = Remote(self._context, url)
            remote.run("a build requirement", "clone", "-q", "--", remote.address, folder)
            steps = [["checkout", "-q", revision, "--"]] if revision else []
            for step in (*steps, ["submodule", "update", "-q", "--init", "--recursive"]):
                remote.run(revision or "a build requirement", "-C", folder, *step)
        elif is_tree(link):
            return link.file_path
        else:
            unpack_archive(self.fetch(link), folder)
        return folder

    def _build(self, name: str, source: Path, folder: Path) -> Path:
        """Build a wheel for this machine, in an environment of its own in `folder`."""
        python = folder / "venv/bin/python"
        env = network.git_environment(self._context) | {"TMPDIR": str(folder)}
        env["PATH"] = f"{python.parent}{os.pathsep}{env['PATH']}"

        def run(
            cmd: Sequence[str],
            cwd: str | None = None,
            extra_environ: Mapping[str, str] | None = None,
        ) -> None:
            result = self._request.run(cmd, env={**env, **(extra_environ or {})}, cwd=source)
            if not result.ok:
                raise BuildFailedError(result.tail(25))

        def install(requirements: Iterable[str]) -> None:
            request = replace(self._request, requirements=tuple(sorted(requirements)))
            with resolve(self._context, request, (), [*self._building, name]) as resolution:
                resolution.install(python)

        run([str(self._request.interpreter), "-I", "-m", "venv", "--without-pip", f"{folder}/venv"])
        builder = build.ProjectBuilder(source, str(python), run)
        install(builder.build_system_requires)
        if more := builder.get_requires_for_build("wheel"):
            install(builder.build_system_requires | more)
        return Path(builder.build("wheel", folder))


def _parse(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement as error:
        fix = "Write it like 'numpy>=2', or like 'name @ URL'."
        raise InputError(f"'{text}' is not a requirement.", fix) from error
