"""The files from which pip and uv install a wheelhouse, and its bill of materials."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import tomli_w

from buildkit.binary.wheel import read_metadata
from buildkit.binary.zips import open_zip
from buildkit.builder.record.sbom import describe_licences
from buildkit.core.errors import InputError
from buildkit.core.files import decode_text
from buildkit.core.limits import parse_json
from buildkit.targets.versions import python_number
from buildkit.wheelhouse.record import Package, Wheelhouse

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
