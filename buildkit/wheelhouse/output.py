"""Write a wheelhouse's folder.

The folder has the wheels, the files that pip and uv install from, and an SBOM. It holds a whole set
or none.
"""

import shutil
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from hashlib import sha256
from operator import attrgetter
from pathlib import Path

import tomli_w
from packaging.specifiers import Specifier
from packaging.tags import Tag
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from buildkit.binary.zips import open_zip
from buildkit.core.errors import InputError
from buildkit.core.files import (
    output_folder,
    remove_leftovers,
    replacing,
    write_if_changed,
)
from buildkit.core.versions import python_number
from buildkit.records import sbom
from buildkit.records.output_folder import WHEELHOUSE_RECORD, OutputFolder
from buildkit.wheelhouse.record import Package, Wheelhouse, read_record

HEADER = "# Written by 'buildkit wheelhouse'"
REQUIREMENTS_FILE, PYLOCK_FILE, SBOM_FILE = "requirements.txt", "pylock.toml", "sbom.cdx.json"
LICENCES_FILE = "licenses.md"
EXPORTS = (LICENCES_FILE, SBOM_FILE, PYLOCK_FILE, REQUIREMENTS_FILE)

_TO_INCLUDE_IT = "To have this wheel in the set, give its path as a requirement."


class WheelhouseFolder:
    """A wheelhouse's output folder, with the record of the set that is already there."""

    def __init__(self, path: Path) -> None:
        self.path, self.record_file = path, path / WHEELHOUSE_RECORD
        self.earlier = read_record(self.record_file) if self.record_file.exists() else None
        self._files = OutputFolder(path, self.earlier.files if self.earlier else {})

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
        expected = {each.wheel: each.sha256 for each in house.packages} | dict(self._files.written)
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

            write(WHEELHOUSE_RECORD, house.as_text())
            for name, text in reversed(texts.items()):
                write(name, text)
            for each in (it for it in ours if self._files.digest(it.wheel) != it.sha256):
                partial = stack.enter_context(replacing(folder / each.wheel))
                shutil.copyfile(wheels[each.name], partial)
            write(WHEELHOUSE_RECORD, replace(house, complete=False).as_text())
            if self.earlier:
                write_if_changed(self.record_file, replace(self.earlier, complete=False).as_text())
            self._files.remove([*reversed(EXPORTS), *outdated])
        return house

    def clear(self) -> None:
        """Remove the set, and the folder too if nothing else is in it."""
        remove_leftovers(self.path)
        if self.earlier:
            self._files.remove(self._files.written)
            self.record_file.unlink()
        with suppress(OSError):  # it holds something else
            self.path.rmdir()

    def _may_replace(self, wheel: str) -> bool:
        """Whether it is absent, ours, or ours and damaged. An edited one is the user's."""
        if not self._files.is_users(wheel):
            return True
        return wheel in self._files.written and _is_damaged(self.path / wheel)


def pip_arguments(folder: Path) -> list[str]:
    """Return the arguments with which pip installs the set in `folder`, with no network.

    The list is complete, so pip need not follow the wheels' own requirements. If it did, it would
    fetch each one that is given by its address, in spite of --no-index.
    """
    options = ["--no-index", "--no-deps", "--find-links", str(folder), "--require-hashes"]
    return ["install", *options, "-r", str(folder / REQUIREMENTS_FILE)]


def pinned_requirements(packages: Iterable[Package]) -> str:
    """Return the lines of requirements.txt: each package's version, and the hash of its wheel."""
    text = ""
    for each in packages:
        text += f"{each.name}=={each.version} \\\n    --hash=sha256:{each.sha256}\n"
        text += f"    # via {', '.join(each.required_by)}\n" if each.required_by else ""
    return text


def exports(house: Wheelhouse, wheels: Mapping[str, Path]) -> dict[str, str]:
    """Return the text of each of the `EXPORTS`. `wheels` has each package's wheel."""
    heading = f"{HEADER} for {house.profile} and Python {house.python}.\n"
    usage = f"# In this folder: pip {' '.join(pip_arguments(Path()))}\n"
    components = [_component(each, wheels[each.name]) for each in house.packages]
    return {
        LICENCES_FILE: sbom.licence_table(components),
        SBOM_FILE: _sbom(house, components),
        PYLOCK_FILE: heading + _pylock(house),
        REQUIREMENTS_FILE: heading + usage + pinned_requirements(house.packages),
    }


def _pylock(house: Wheelhouse) -> str:
    packages = [
        {
            "name": each.name,
            "version": each.version,
            "wheels": [{"name": each.wheel, "path": each.wheel, "hashes": {"sha256": each.sha256}}],
        }
        for each in house.packages
    ]
    lock = {
        "lock-version": "1.0",
        "created-by": "buildkit",
        "requires-python": f"=={python_number(house.python)}.*",
        "packages": packages,
    }
    return tomli_w.dumps(lock)


def _sbom(house: Wheelhouse, components: Sequence[sbom.Entry]) -> str:
    needs = {
        _purl(parent): [_purl(each) for each in house.packages if parent.name in each.required_by]
        for parent in house.packages
    }
    needs["wheelhouse"] = [_purl(each) for each in house.packages if not each.required_by]
    subject = {"type": "application", "name": "wheelhouse", "bom-ref": "wheelhouse"}
    subject["description"] = f"For {house.profile} and Python {house.python}"
    return sbom.sbom_text(subject, components, needs)


def _purl(package: Package) -> str:
    return sbom.pypi_purl(package.name, package.version)


def _component(package: Package, wheel: Path) -> sbom.Entry:
    """Describe a package, with its libraries, its origin and the files that were changed."""
    origin = package.origin
    ancestor = {"type": "file", "name": origin.file, "hashes": sbom.hashes(origin.sha256)}
    properties = [{"name": "buildkit:action", "value": package.action}]
    properties += ({"name": "buildkit:changed-file", "value": file} for file in package.changed)
    is_remade = package.action != "take" and origin.sha256
    with open_zip(wheel) as archive:
        return sbom.distribution(
            package.name,
            package.version,
            archive.members,
            archive.read,
            hashes=sbom.hashes(package.sha256),
            properties=properties,
            pedigree={"ancestors": [ancestor]} if is_remade else {},
        )


def _is_damaged(wheel: Path) -> bool:
    """Return whether a file is no zip archive, or has a member with a wrong checksum."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            return archive.testzip() is not None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError):
        return True
    except (FileNotFoundError, IsADirectoryError):  # a dangling link or a folder, of the user's
        return False


def counted(number: int, noun: str) -> str:
    """Return the number with its noun, in the plural if need be."""
    return f"{number} {noun}{'' if number == 1 else 's'}"
