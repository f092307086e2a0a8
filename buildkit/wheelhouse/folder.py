"""Put a set into its folder, whole or not at all, and never at the cost of a user's file.

The folder has two records, which are usually equal. wheelhouse.json is the lock, which version
control may replace and --locked leaves alone. The hidden one says what the folder really holds.
"""

import shutil
import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from hashlib import sha256
from operator import attrgetter
from pathlib import Path

from packaging.specifiers import Specifier
from packaging.tags import Tag
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from buildkit.core.errors import InputError
from buildkit.core.files import output_folder, remove_leftovers, replacing, write_if_changed
from buildkit.records.output_folder import WHEELHOUSE_CONTENTS, WHEELHOUSE_RECORD, OutputFolder
from buildkit.wheelhouse.output import EXPORTS, exports
from buildkit.wheelhouse.record import Wheelhouse, read_record, target_folder

_TO_INCLUDE_IT = "To have this wheel in the set, give its path as a requirement."


class WheelhouseFolder:
    """A wheelhouse's output folder, with the record of the set that is already there."""

    def __init__(self, path: Path, *, keeps_lock: bool = False) -> None:
        """With `keeps_lock`, its wheelhouse.json is neither rewritten nor removed."""
        self.path = path
        lock, contents = path / WHEELHOUSE_RECORD, path / WHEELHOUSE_CONTENTS
        found = {file: record for file in (lock, contents) if (record := read_record(file))}
        self.earlier = found.get(contents) or found.get(lock)
        self._records = {
            it: found.get(it) for it in (contents, lock) if it != lock or not keeps_lock
        }
        written: dict[str, str] = {}
        for name, digest in (file for record in found.values() for file in record.files.items()):
            is_settled = written.get(name, digest) != digest and (
                OutputFolder(path).digest(name) == written[name]
            )
            written[name] = written[name] if is_settled else digest
        self._files = OutputFolder(path, written)

    def check(self, wheels: Mapping[str, str] | None = None) -> None:
        """Refuse to replace what buildkit did not write. `wheels` has each new one's checksum."""
        for name in EXPORTS:
            self._files.check_replaceable(name)
        for name, digest in (wheels or {}).items():
            if not self._may_replace(name):
                self._files.check_replaceable(name, digest, _TO_INCLUDE_IT)

    def check_target(self, house: Wheelhouse) -> None:
        """Refuse to remove or replace wheels that were gathered for another profile or Python."""
        earlier, target = self.earlier, attrgetter("profile", "python")
        if not earlier or target(earlier) == target(house):
            return
        kept = {(each.wheel, each.sha256) for each in house.packages}
        for name, digest in self._files.written.items():
            if name not in EXPORTS and (name, digest) not in kept and self._files.digest(name):
                raise InputError(
                    f"{self.path} holds the set for {earlier.profile} and Python "
                    f"{earlier.python}, whose {name} would be lost.",
                    "Give each target its own folder with -o, or remove the earlier set.",
                )

    def check_movable(self, targets: Collection[str]) -> None:
        """Refuse to put targets' folders here, unless the set that is here is one of theirs."""
        if (house := self.earlier) and target_folder(house.profile, house.python) not in targets:
            raise InputError(
                f"{self.path} holds the set for {house.profile} and Python {house.python}, which "
                "is not among these targets.",
                "Add that target, or name another folder with -o.",
            )

    def check_rivals(self, house: Wheelhouse, tags: Sequence[Tag]) -> None:
        """Refuse a user's wheel that pip would prefer to the set's, and then fail on its hash.

        `tags` are the target's, best first.
        """
        chosen = {each.name: each.wheel for each in house.packages if each.wheel}
        ranks = {tag: rank for rank, tag in enumerate(reversed(tags), 1)}
        for path in self.path.glob("*.whl"):
            with suppress(InvalidWheelFilename):
                name, version, build, its_tags = parse_wheel_filename(path.name)
                if name not in chosen or chosen[name] == path.name:
                    continue
                _, pinned, own_build, own_tags = parse_wheel_filename(chosen[name])
                rank, own_rank = (max(ranks.get(t, 0) for t in it) for it in (its_tags, own_tags))
                fits = rank and Specifier(f"=={pinned}").contains(version, prereleases=True)
                is_preferred = fits and (version, rank, build) > (pinned, own_rank, own_build)
                if is_preferred and self._files.is_users(path.name):
                    raise InputError(
                        f"pip would choose {path} in place of the set's {chosen[name]}.",
                        "Move it away, or give its path as a requirement to have it in the set.",
                    )

    def holding(self, house: Wheelhouse) -> Wheelhouse | None:
        """Return the folder's record if this very set is there, complete and undamaged."""
        earlier, decided = self.earlier, attrgetter("request", "indexes", "packages")
        if not (earlier and earlier.complete and decided(earlier) == decided(house)):
            return None
        if self._records.get(self.path / WHEELHOUSE_RECORD, earlier) != earlier:
            return None
        expected = {each.wheel: each.sha256 for each in house.packages} | dict(earlier.files)
        is_intact = all(self._files.digest(name) == expected[name] for name in expected)
        return earlier if is_intact else None

    def publish(self, house: Wheelhouse, wheels: Mapping[str, Path]) -> Wheelhouse:
        """Put the set in the folder, in place of the earlier one, and return its record.

        All is first written under other names, so a full disk costs nothing. Wherever a kill
        falls after that, the record lists every file of ours, and does not say `complete`.
        """
        made = [each for each in house.packages if each.wheel]
        self.check({each.wheel: each.sha256 for each in made})
        folder = output_folder(self.path)
        texts = exports(house, wheels) if house.complete else {}
        ours = [each for each in made if self._may_replace(each.wheel)]
        files = {each.wheel: each.sha256 for each in ours}
        files |= {name: sha256(text.encode()).hexdigest() for name, text in texts.items()}
        house = replace(house, files=files, folder=folder)
        outdated = [name for name, it in self._files.written.items() if files.get(name) != it]
        with ExitStack() as stack:  # which takes these steps from the last to the first

            def write(name: str, text: str) -> None:
                stack.enter_context(replacing(folder / name)).write_text(text, "utf-8")

            for record in reversed(self._records):
                write(record.name, house.as_text())
            for name, text in reversed(texts.items()):
                write(name, text)
            for each in (it for it in ours if self._files.digest(it.wheel) != it.sha256):
                partial = stack.enter_context(replacing(folder / each.wheel))
                shutil.copyfile(wheels[each.name], partial)
            for record, earlier in self._records.items():
                write(record.name, replace(house, complete=False).as_text())
                if earlier:
                    write_if_changed(record, replace(earlier, complete=False).as_text())
            self._files.remove([*reversed(EXPORTS), *outdated])
        return house

    def clear(self) -> None:
        """Remove the set, and the folder too if nothing else is in it."""
        remove_leftovers(self.path)
        self._files.remove(self._files.written)
        for record in self._records:
            record.unlink(missing_ok=True)
        with suppress(OSError):  # it holds something else
            self.path.rmdir()

    def _may_replace(self, wheel: str) -> bool:
        """Whether it is absent, ours, or ours and damaged. An edited one is the user's."""
        if not self._files.is_users(wheel):
            return True
        return wheel in self._files.written and _is_damaged(self.path / wheel)


def _is_damaged(wheel: Path) -> bool:
    """Return whether a file is no zip archive, or has a member with a wrong checksum."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            return archive.testzip() is not None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError):
        return True
    except (FileNotFoundError, IsADirectoryError):  # a dangling link or a folder, of the user's
        return False
