"""Use wheelhouse.json as a lock: follow it exactly, or keep of it all that still fits."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from textwrap import indent

from unearth import Link

from buildkit.core.context import fingerprint
from buildkit.core.errors import InputError
from buildkit.core.ledger import Input, Upgrade
from buildkit.index.client import filename_of
from buildkit.records.lockfile import Change, changes_between
from buildkit.wheelhouse.output import REQUIREMENTS_FILE
from buildkit.wheelhouse.record import Package, Wheelhouse, read_records, target_folder
from buildkit.wheelhouse.request import NO_BACKPORT, RELOCK, WheelhouseRequest, without_secrets

_PYTHON = "--python "
_FROM_BUILD = ("wheel", "sha256", "inputs", "accepted")


@dataclass(frozen=True)
class Lock:
    """A wheelhouse.json, with the set of each of its targets. A missing file has none."""

    path: Path
    sets: Mapping[str, Wheelhouse] = field(default_factory=dict)
    """By the name of the target's folder."""
    has_subfolders: bool = False
    """Whether it is the lock of several targets."""

    @classmethod
    def read(cls, path: Path) -> "Lock":
        if not path.exists():
            return cls(path)
        if isinstance(found := read_records(path), Wheelhouse):
            return cls(path, {target_folder(found.profile, found.python): found})
        return cls(path, found.targets, has_subfolders=True)

    @classmethod
    def read_required(cls, path: Path) -> "Lock":
        """Read the lock that --locked or --lock-file is to follow."""
        if not path.is_file():
            raise InputError(
                f"There is no lock file {path}.",
                "Name an earlier run's wheelhouse.json with --lock-file, or write one with "
                f"{RELOCK}.",
            )
        if not (lock := cls.read(path)).sets:
            raise InputError(f"{path} has no set.", f"Write one with {RELOCK}.")
        return lock

    def profiles(self) -> list[str]:
        """Return the names of its targets' profiles. Fail if one is not built in."""
        for name, house in self.sets.items():
            if f"--profile {house.profile}" not in house.request:  # a digest follows the name
                raise InputError(
                    f"{self.path} has the target {name}, whose profile is a file of your own.",
                    "Give that file with --profile, and name any other target too.",
                )
        return list(dict.fromkeys(each.profile for each in self.sets.values()))

    def pythons(self, profile: str) -> list[str]:
        """Return the Pythons that it has for the profile, or else all, with any patch releases."""
        houses = [it for it in self.sets.values() if it.profile == profile] or self.sets.values()
        by_version = {each.python: _python_of(each.request) or each.python for each in houses}
        return list(by_version.values())

    def exact_set(self, request: WheelhouseRequest) -> Wheelhouse:
        """Return the target's set, or fail unless it has passed and is for this very request."""
        name, terms = target_folder(request.profile.name, request.target.python), request.terms()
        if self.has_subfolders and name not in self.sets:
            raise InputError(
                f"{self.path} has no set for {name}, but only for {', '.join(self.sets)}.",
                f"Correct --profile or --python, or add the target with {RELOCK}.",
            )
        house = self.sets.get(name) or next(iter(self.sets.values()))
        if not was_published(house):
            raise InputError(f"{self.path} is from a run that failed.", f"Finish it with {RELOCK}.")
        if not house.has_all_wheels:
            cause = f"{self.path} does not list a whole set."
            raise InputError(cause, f"Write it again with {RELOCK}.")
        now, then = set(terms), terms_met(house, terms)
        if _python_of(house.request) == house.python == request.target.python:
            then = then - {_PYTHON + house.python} | {_PYTHON + _python_of(terms)}  # any patch
        if now != then:
            lines = [f"only now: {each}" for each in sorted(now - then)]
            lines += [f"only in the lock: {each}" for each in sorted(then - now)]
            raise InputError(
                "The lock file does not match:\n" + indent("\n".join(lines), "    "),
                f"Undo the change, or accept it with {RELOCK}.",
            )
        request.check_uv_sources(house.packages)
        return replace(house, request=terms)


@dataclass(frozen=True)
class Pins:
    """What a new plan keeps of earlier runs: their releases, commits and built wheels."""

    request: WheelhouseRequest
    records: Sequence[Wheelhouse] = ()
    """The lock's set, if there is one, and then a failed run's, which only offers its builds."""
    upgrade: Upgrade = field(default_factory=Upgrade)
    commits: list[Input] = field(default_factory=list)
    """The `commit_pins` of other targets, or of an earlier bundle. One run's targets share it."""

    @property
    def locked(self) -> Wheelhouse | None:
        return next(filter(was_published, self.records), None)

    @property
    def packages(self) -> list[Package]:
        """The earlier packages that no upgrade concerns."""
        earlier = self.locked.packages if self.locked else ()
        return [each for each in earlier if each.version and not self.upgrade.covers(each.name)]

    @property
    def versions(self) -> dict[str, str]:
        return {each.name: each.version for each in self.packages}

    def failed_releases(self) -> dict[tuple[str, str], str]:
        """Return why each release was passed over for a kept one, so that none is tried again."""
        request = self.request
        return {
            (package.name, each.version): each.reason
            for package in self.packages
            if package.failed and self.locked and self._has_same_options(self.locked)
            if request.specifier(package.name).contains(package.version, prereleases=True)
            for each in package.failed
        }

    def has_passed(self, package: Package) -> bool:
        """Return whether the pinned set has this very wheel, and has passed its test."""
        tested = self.locked.packages if self.locked and self.locked.test else ()
        return any(package.sha256 == each.sha256 for each in tested)

    def built(self) -> Iterator[tuple[Package, bool]]:
        """Yield each wheel that was built from a fixed source, and whether it is still good."""
        for record in self.records:
            for each in record.packages:
                is_fixed = each.origin.file or (each.is_from_repository and record is self.locked)
                is_kept = is_fixed and not self.upgrade.covers(each.name)
                if each.action == "build" and each.wheel and is_kept:
                    yield each, self._has_same_options(record)

    def with_commit(self, package: Package) -> Package:
        """Return the package, pinned to one of `commits` if it has no commit of its own."""
        if package.is_from_repository and not package.inputs:
            for pin in self.commits:
                if pin.group == fingerprint(package.origin.address):
                    return replace(package, inputs=(replace(pin, group=pin.name),))
        return package

    def check_same_files(self, planned: Sequence[Package]) -> None:
        """Fail if an index gives other bytes under the name of a pinned file.

        A file on this machine may be rebuilt, and a requirement's own hash or address decides.
        """
        pinned = {each.origin.file: each.origin.sha256 for each in self.packages}
        urls = filter(None, (line.requirement.url for line in self.request.all_lines))
        addressed = {filename_of(Link(url)) for url in urls}
        for each in planned:
            origin, lines = each.origin, self.request.lines(each.name)
            is_changed = origin.sha256 and origin.sha256 != pinned.get(origin.file, origin.sha256)
            is_given = origin.file in addressed or any(line.hashes for line in lines)
            if is_changed and "://" in origin.address and not is_given:
                raise InputError(
                    f"{origin.address} has another checksum than the lock's file of that name.",
                    f"If you trust the new file, accept it with --upgrade-package {each.name}.",
                )

    def carry_over(self, planned: Sequence[Package]) -> tuple[Package, ...]:
        """Return a new plan with the earlier builds, commits and reasons that still hold."""
        kept = {(each.name, each.version): each for each in self.packages}
        built = {each.origin: (each, is_good) for each, is_good in reversed(list(self.built()))}

        def completed(package: Package) -> Package:
            old = kept.get((package.name, package.version))
            if old and package.passed_over:  # its entry must not change with each new release
                package = replace(package, passed_over=old.passed_over)
            if package.action != "build" or package.origin not in built:
                return package
            earlier, is_good = built[package.origin]
            if is_good:
                return replace(package, **{name: getattr(earlier, name) for name in _FROM_BUILD})
            return replace(package, inputs=(earlier.commit,) if earlier.commit else ())

        return tuple(map(completed, planned))

    def _has_same_options(self, record: Wheelhouse) -> bool:
        """Return whether the request differs from the record's in nothing that shapes a build."""
        differing = set(terms := self.request.terms()) ^ terms_met(record, terms)
        return not any(each.startswith("--") or " -C " in each for each in differing)


def was_published(record: Wheelhouse) -> bool:
    """Return whether the set has passed, even if a kill has then cut its copying short."""
    return record.complete or REQUIREMENTS_FILE in record.files


def terms_met(record: Wheelhouse, asked: Sequence[str]) -> set[str]:
    """Return a record's terms. A set that has no backport meets --no-backport, if that is asked."""
    terms = set(map(without_secrets, record.request))
    return terms if record.actions["backport"] else terms | ({NO_BACKPORT} & set(asked))


def changes_since(earlier: Wheelhouse, house: Wheelhouse) -> tuple[Change, ...]:
    """Return the releases, files and commits that differ. What a plan cannot know is left out."""
    unknown = {each.origin for each in house.packages if not each.version}
    hashes = {each.origin.file: each.origin.sha256 for each in earlier.packages}

    def as_inputs(packages: Sequence[Package]) -> Iterator[Input]:
        for each in (it for it in packages if it.origin not in unknown):
            commit = each.commit.digest if each.commit else ""
            digest = commit or each.origin.sha256 or hashes.get(each.origin.file, "")
            yield Input("python", "", each.name, each.version, digest)

    changes = changes_between(as_inputs(earlier.packages), as_inputs(house.packages))
    return tuple(each for each in changes if each.new or not unknown)  # it may need what is missing


def commit_pins(packages: Iterable[Package]) -> list[Input]:
    """Return the commit of each package from a repository. Its `group` stands for the address."""
    return [
        replace(each.commit, group=fingerprint(each.origin.address), name=each.name)
        for each in packages
        if each.commit
    ]


def _python_of(terms: Sequence[str]) -> str:
    return next((each.removeprefix(_PYTHON) for each in terms if each.startswith(_PYTHON)), "")
