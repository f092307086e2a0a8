"""The output folder. It holds a whole set or none, and only what its record lists is ours.

The files from which pip and uv install a wheelhouse, and its bill of materials.
"""

import json
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from hashlib import sha256
from operator import attrgetter
from pathlib import Path
from typing import Any
from urllib.parse import quote

import tomli_w
from packaging.specifiers import Specifier
from packaging.tags import Tag
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from buildkit.binary.wheel import read_metadata
from buildkit.binary.zips import open_zip
from buildkit.builder.sbom import describe_licences
from buildkit.core.errors import InputError
from buildkit.core.files import (
    decode_text,
    file_digest,
    output_folder,
    remove_leftovers,
    replacing,
    write_if_changed,
)
from buildkit.core.limits import parse_json
from buildkit.core.versions import python_number
from buildkit.sandbox.install import WHEELHOUSE_RECORD
from buildkit.wheelhouse.record import Package, Wheelhouse, read_record

HEADER = "# Written by 'buildkit wheelhouse'"
REQUIREMENTS_FILE, PYLOCK_FILE, SBOM_FILE = "requirements.txt", "pylock.toml", "sbom.cdx.json"
EXPORTS = (SBOM_FILE, PYLOCK_FILE, REQUIREMENTS_FILE)

_EMBEDDED = re.compile(r"[^/]+\.dist-info/sboms/.+\.json")
_LICENCE = re.compile(r"(?im)^License(?:-Expression)?: *(?!UNKNOWN)(\S.{0,79})$(?!\n[ \t])")


def exports(house: Wheelhouse, wheels: Mapping[str, Path]) -> dict[str, str]:
    """Each file's text. `wheels` says where each package's wheel lies now."""
    return {
        SBOM_FILE: _sbom(house, wheels),
        PYLOCK_FILE: _pylock(house),
        REQUIREMENTS_FILE: _requirements(house),
    }


def pip_arguments(folder: Path) -> list[str]:
    """The arguments with which pip installs the set in `folder`, with no network.

    The list is complete, so pip need not follow the wheels' own requirements. If it did, it would
    fetch each one that is given by its address, in spite of --no-index.
    """
    options = ["--no-index", "--no-deps", "--find-links", str(folder), "--require-hashes"]
    return ["install", *options, "-r", str(folder / REQUIREMENTS_FILE)]


def pinned_requirements(packages: Iterable[Package]) -> str:
    """The lines of requirements.txt: each package's version, and the hash of its wheel."""
    text = ""
    for each in packages:
        text += f"{each.name}=={each.version} \\\n    --hash=sha256:{each.sha256}\n"
        text += f"    # via {', '.join(each.required_by)}\n" if each.required_by else ""
    return text


def _heading(house: Wheelhouse) -> str:
    return f"{HEADER} for {house.profile} and Python {house.python}.\n"


def _requirements(house: Wheelhouse) -> str:
    usage = f"# In this folder: pip {' '.join(pip_arguments(Path()))}\n"
    return _heading(house) + usage + pinned_requirements(house.packages)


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
    return _heading(house) + tomli_w.dumps(lock)


def _sbom(house: Wheelhouse, wheels: Mapping[str, Path]) -> str:
    """CycloneDX. It has no time and no serial number, so that its bytes stay the same."""
    needs = {
        _purl(parent): [_purl(each) for each in house.packages if parent.name in each.required_by]
        for parent in house.packages
    }
    subject = {"type": "application", "name": "wheelhouse", "bom-ref": "wheelhouse"}
    subject["description"] = f"For {house.profile} and Python {house.python}"
    needs["wheelhouse"] = [_purl(each) for each in house.packages if not each.required_by]
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {
            "tools": {"components": [{"type": "application", "name": "buildkit-ml"}]},
            "component": subject,
        },
        "components": [_component(each, wheels[each.name]) for each in house.packages],
        "dependencies": [{"ref": ref, "dependsOn": others} for ref, others in needs.items()],
    }
    return json.dumps(document, indent=1) + "\n"


def _purl(package: Package) -> str:
    return f"pkg:pypi/{package.name}@{quote(package.version)}"


def _component(package: Package, wheel: Path) -> dict[str, Any]:
    stated = _LICENCE.search(decode_text(read_metadata(wheel)).partition("\n\n")[0])
    bundled = (each.partition(": bundled from ") for each in package.changes)
    parts = [{"type": "library", "name": Path(file).name} for file, found, _ in bundled if found]
    fields: dict[str, Any] = {
        "type": "library",
        "bom-ref": _purl(package),
        "name": package.name,
        "version": package.version,
        "purl": _purl(package),
        "licenses": describe_licences(stated[1].strip() if stated else ""),
        "hashes": _hashes(package.sha256),
        "properties": [{"name": "buildkit:action", "value": package.action}],
        "components": parts + list({str(each): each for each in _declared_parts(wheel)}.values()),
    }
    if package.action != "take" and package.origin.sha256:
        origin = {"type": "file", "name": package.origin.file}
        fields["pedigree"] = {"ancestors": [origin | {"hashes": _hashes(package.origin.sha256)}]}
    return {key: value for key, value in fields.items() if value}


def _declared_parts(wheel: Path) -> Iterator[dict[str, Any]]:
    """What the wheel's own CycloneDX files (PEP 770) say is bundled or compiled into it."""
    with open_zip(wheel) as archive:
        documents = [archive.read(name) for name in archive.members if _EMBEDDED.fullmatch(name)]
    for document in documents:
        # It may be of another kind.
        with suppress(ValueError, TypeError, KeyError, AttributeError, InputError):
            for part in parse_json(document, wheel)["components"]:
                kept = {key: str(part[key]) for key in ("version", "purl") if key in part}
                licence: dict[str, Any] = next(iter(part.get("licenses", ())), {})
                named = licence.get("license", {})
                text = licence.get("expression") or named.get("id") or named.get("name")
                licences = {"licenses": describe_licences(str(text))} if text else {}
                yield {"type": "library", "name": str(part["name"]), **kept, **licences}


def _hashes(sha256: str) -> list[dict[str, str]]:
    return [{"alg": "SHA-256", "content": sha256}]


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
            if self._digest(name) != digest and not self._may_replace(name):
                raise self._in_the_way(name)

    def check_target(self, house: Wheelhouse) -> None:
        """Refuse to remove or replace wheels that were gathered for another profile or Python."""
        earlier, target = self.earlier, attrgetter("profile", "python")
        if not earlier or target(earlier) == target(house):
            return
        kept = {(each.wheel, each.sha256) for each in house.packages}
        for name, digest in self._written.items():
            if name not in EXPORTS and (name, digest) not in kept and self._digest(name):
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
                if is_preferred and self._digest(path.name) != self._written.get(path.name):
                    raise InputError(
                        f"pip would choose {path} in place of the set's {chosen[name]}.",
                        "Move it away, or give its path as a requirement to have it in the set.",
                    )

    def holding(self, house: Wheelhouse) -> Wheelhouse | None:
        """Its record, if this very set is there, complete and sound."""
        earlier, decided = self.earlier, attrgetter("request", "indexes", "packages")
        if not (earlier and earlier.complete and decided(earlier) == decided(house)):
            return None
        expected = {each.wheel: each.sha256 for each in house.packages} | dict(self._written)
        return earlier if all(self._digest(name) == expected[name] for name in expected) else None

    def publish(self, house: Wheelhouse, wheels: Mapping[str, Path]) -> Wheelhouse:
        """Put the set in the folder, in place of the earlier one, and return its record.

        All is first written under other names, so a full disk costs nothing. Wherever a kill
        falls after that, the record lists every file of ours, and does not say `complete`.
        """
        made = [each for each in house.packages if each.wheel]
        self.check({each.wheel: each.sha256 for each in made})
        folder, texts = output_folder(self.path), exports(house, wheels) if house.complete else {}
        ours = [each for each in made if self._may_replace(each.wheel)]
        files = {each.wheel: each.sha256 for each in ours}
        files |= {name: sha256(text.encode()).hexdigest() for name, text in texts.items()}
        house = replace(house, files=files, folder=folder)
        outdated = [name for name, digest in self._written.items() if files.get(name) != digest]
        with ExitStack() as stack:  # which takes these steps from the last to the first

            def write(name: str, text: str) -> None:
                stack.enter_context(replacing(folder / name)).write_text(text, "utf-8")

            write(WHEELHOUSE_RECORD, house.as_text())
            for name, text in reversed(texts.items()):
                write(name, text)
            for each in (it for it in ours if self._digest(it.wheel) != it.sha256):
                partial = stack.enter_context(replacing(folder / each.wheel))
                shutil.copyfile(wheels[each.name], partial)
            write(WHEELHOUSE_RECORD, replace(house, complete=False).as_text())
            if self.earlier:
                write_if_changed(self.record_file, replace(self.earlier, complete=False).as_text())
            self._remove([*reversed(EXPORTS), *outdated])
        return house

    def clear(self) -> None:
        remove_leftovers(self.path)
        if self.earlier:
            self._remove(self._written)
            self.record_file.unlink()
        with suppress(OSError):  # it holds something else
            self.path.rmdir()

    def _may_replace(self, wheel: str) -> bool:
        """Whether it is absent, ours, or ours and damaged. A changed, sound wheel is not ours."""
        if self._digest(wheel) in ("", self._written.get(wheel)):
            return True
        return wheel in self._written and not _is_sound(self.path / wheel)

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            if self._digest(name) == self._written.get(name):
                (self.path / name).unlink()

    def _digest(self, name: str) -> str:
        return file_digest(path) if (path := self.path / name).exists() else ""

    def _in_the_way(self, name: str) -> InputError:
        how = "has been edited" if name in self._written else "was not written by buildkit"
        cure = "Move it away, or name another folder with -o."
        if name not in EXPORTS:
            cure += " To have this wheel in the set, give its path as a requirement."
        return InputError(f"{self.path / name} {how}, and would be replaced.", cure)


def _is_sound(wheel: Path) -> bool:
    """Whether it is a zip file whose members all have their checksums."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError):
        return False
