"""Which file would serve the target, for each release of a project."""

from collections.abc import Sequence
from contextlib import suppress

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from buildkit.core.files import file_digest
from buildkit.core.inputs import Input, Ledger
from buildkit.packages.indexes import File, Indexes, hashes_of
from buildkit.packages.request import Request, supported_tags


class Candidates:
    def __init__(
        self, indexes: Indexes, request: Request, pins: Sequence[Input], ledger: Ledger
    ) -> None:
        self._indexes, self._request, self._ledger = indexes, request, ledger
        self._pins = {pin.name: pin for pin in pins}
        tags = supported_tags(request.python, request.platforms)
        self._ranks = {tag: rank for rank, tag in enumerate(reversed(tags), 1)}

    def of(self, name: str) -> dict[Version, File]:
        """For a project that the lock file pins, only that release and that file."""
        if pin := self._pins.get(name):
            files = self._indexes.files(name, lambda files: bool(self._pinned(files, pin)))
            if file := self._pinned(files, pin):
                return {file.version: file}
            if any(each.has_version(pin.version) for each in files):
                raise self._ledger.drift(
                    f"the index has no file of {name}=={pin.version} with the pinned hash"
                )
            return {}
        best: dict[Version, File] = {}
        for file in self._usable(self._indexes.files(name), name):
            best.setdefault(file.version, file)
        return best

    def newest_unusable(self, name: str, taken: Version, allowed: SpecifierSet) -> Version | None:
        """The release that would have been taken if it had a wheel for the target."""
        if name in self._pins:
            return None
        newer = {
            each.version
            for each in self._indexes.files(name)
            if each.version > taken and each.version in allowed and not each.version.is_prerelease
            if not each.link.is_yanked and self._suits_python(each)
        }
        # If one of them would serve, then something else holds the project back.
        return max(newer) if newer and newer.isdisjoint(self.of(name)) else None

    def _pinned(self, files: list[File], pin: Input) -> File | None:
        for file in self._usable(files, pin.name):
            if file.has_version(pin.version):
                listed = hashes_of(file.link).get("sha256")
                if pin.digest in ("", listed or file_digest(self._indexes.fetch(file.link))):
                    return file
        return None

    def _usable(self, files: list[File], name: str) -> list[File]:
        """The best first, and of equals the first that was found."""
        wheels = bool(self._request.platforms) or not self._is_listed("no-binary", name)
        sdists = not self._request.platforms and not self._is_listed("only-binary", name)
        usable = [each for each in files if (wheels and self._rank(each) if each.tags else sdists)]
        usable.sort(key=lambda it: (not it.link.is_yanked, self._rank(it), it.build), reverse=True)
        return list(filter(self._suits_python, usable))

    def _rank(self, file: File) -> int:
        return max((self._ranks.get(tag, 0) for tag in file.tags), default=0)

    def _is_listed(self, option: str, name: str) -> bool:
        names = ",".join(self._indexes.downloader.settings.pip_list(option)).split(",")
        return not {name, ":all:"}.isdisjoint(map(canonicalize_name, names))

    def _suits_python(self, file: File) -> bool:
        with suppress(InvalidSpecifier):
            return f"{self._request.python}.99" in SpecifierSet(file.link.requires_python or "")
        return True
