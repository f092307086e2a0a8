"""The output folder. It holds a whole set or none, and only what its record lists is ours."""

import shutil
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from hashlib import sha256
from operator import attrgetter
from pathlib import Path

from buildkit.core.errors import InputError
from buildkit.core.files import file_digest, output_folder, replacing
from buildkit.sandbox.dependencies import WHEELHOUSE_RECORD
from buildkit.wheelhouse.exports import EXPORTS, exports
from buildkit.wheelhouse.record import Wheelhouse, read_record


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.record_file = path, path / WHEELHOUSE_RECORD
        self.earlier = read_record(self.record_file) if self.record_file.exists() else None
        self._written = self.earlier.files if self.earlier else {}

    def check(self, wheels: Mapping[str, str] | None = None) -> None:
        """Refuse to replace what buildkit did not write. `wheels` has each new one's checksum."""
        for name in EXPORTS:
            if self._digest(name) not in ("", self._written.get(name)):
                raise self._in_the_way(name)
        for name, digest in (wheels or {}).items():
            # One of ours that has changed is damaged, since nobody edits a wheel in place.
            if name not in self._written and self._digest(name) not in ("", digest):
                raise self._in_the_way(name)

    def holding(self, house: Wheelhouse) -> Wheelhouse | None:
        """Its record, if this very set is there, complete and sound."""
        earlier, decided = self.earlier, attrgetter("request", "indexes", "packages")
        if not (earlier and earlier.complete and decided(earlier) == decided(house)):
            return None
        expected = {each.wheel: each.sha256 for each in house.packages} | dict(self._written)
        return earlier if all(self._digest(name) == expected[name] for name in expected) else None

    def publish(self, house: Wheelhouse, wheels: Mapping[str, Path]) -> Wheelhouse:
        """All is first written under other names. The files that installers read come last."""
        made = [each for each in house.packages if each.wheel]
        self.check({each.wheel: each.sha256 for each in made})
        folder, texts = output_folder(self.path), exports(house, wheels) if house.complete else {}
        ours = [it for it in made if it.wheel in self._written or not self._digest(it.wheel)]
        files = {each.wheel: each.sha256 for each in ours}
        files |= {name: sha256(text.encode()).hexdigest() for name, text in texts.items()}
        house = replace(house, files=files, folder=folder)
        with ExitStack() as stack:  # which puts them in place in the opposite order
            for name, text in reversed({WHEELHOUSE_RECORD: house.as_text(), **texts}.items()):
                if name == WHEELHOUSE_RECORD:
                    for each in (it for it in ours if self._digest(it.wheel) != it.sha256):
                        partial = stack.enter_context(replacing(folder / each.wheel))
                        shutil.copyfile(wheels[each.name], partial)
                stack.enter_context(replacing(folder / name)).write_text(text, "utf-8")
            self._remove([*reversed(EXPORTS), *self._written.keys() - files.keys()])
        return house

    def clear(self) -> None:
        if self.earlier:
            self._remove(self._written)
            self.record_file.unlink()
            with suppress(OSError):  # it holds something else
                self.path.rmdir()

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            if self._digest(name) == self._written.get(name):
                (self.path / name).unlink()

    def _digest(self, name: str) -> str:
        return file_digest(path) if (path := self.path / name).exists() else ""

    def _in_the_way(self, name: str) -> InputError:
        how = "has been edited" if name in self._written else "was not written by buildkit"
        return InputError(
            f"{self.path / name} {how}, and would be replaced.",
            "Move it away, or name another folder with -o.",
        )
