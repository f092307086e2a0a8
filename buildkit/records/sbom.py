"""Write software bills of materials in CycloneDX 1.6, and read those that a wheel carries."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

from buildkit.binary.zips import open_zip
from buildkit.core.errors import InputError
from buildkit.core.files import parse_json

_SBOM_IN_WHEEL = re.compile(r"[^/]+\.dist-info/sboms/.+\.json")
_LICENCE = re.compile(r"(?im)^License(?:-Expression)?: *(?!UNKNOWN)(\S.{0,79})$(?!\n[ \t])")

Entry = dict[str, Any]
"""A CycloneDX component."""


def sbom_text(
    subject: Entry, components: Sequence[Entry], dependencies: Mapping[str, Sequence[str]]
) -> str:
    """Return the document, with no time and no serial number, so that its bytes stay the same."""
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {
            "tools": {"components": [{"type": "application", "name": "buildkit-ml"}]},
            "component": subject,
        },
        "components": components,
        "dependencies": [{"ref": ref, "dependsOn": others} for ref, others in dependencies.items()],
    }
    return json.dumps(document, indent=1) + "\n"


def library(name: str, version: str = "", *, ref: str = "", **fields: object) -> Entry:
    """Return a component of the type "library", without the fields that are empty."""
    entry = {"type": "library", "bom-ref": ref, "name": name, "version": version, **fields}
    return {key: value for key, value in entry.items() if value}


def pypi_purl(name: str, version: str) -> str:
    """Return the package URL of a Python distribution."""
    return f"pkg:pypi/{name}@{quote(version)}"


def hashes(sha256: str) -> list[dict[str, str]]:
    return [{"alg": "SHA-256", "content": sha256}] if sha256 else []


def licenses(text: str) -> list[dict[str, Any]]:
    """Describe a licence as an SPDX expression if it is one, and otherwise by its name."""
    try:
        return [{"expression": canonicalize_license_expression(text)}] if text else []
    except InvalidLicenseExpression:
        return [{"license": {"name": text}}]


def stated_licence(metadata: str) -> str:
    """Return the licence that a METADATA file names in one short line, or nothing."""
    found = _LICENCE.search(metadata.partition("\n\n")[0])
    return found[1].strip() if found else ""


def declared_components(wheel: Path) -> Iterator[Entry]:
    """Yield what the wheel's own CycloneDX files (PEP 770) say is bundled or compiled into it."""
    with open_zip(wheel) as archive:
        documents = [archive.read(it) for it in archive.members if _SBOM_IN_WHEEL.fullmatch(it)]
    return components_in(documents)


def components_in(documents: Iterable[bytes]) -> Iterator[Entry]:
    """Yield the components that some CycloneDX documents list."""
    for document in documents:
        # It may be in another format, such as SPDX.
        with suppress(ValueError, TypeError, KeyError, AttributeError, InputError):
            for part in parse_json(document, "An SBOM")["components"]:
                kept: Entry = {key: str(part[key]) for key in ("version", "purl") if key in part}
                licence: dict[str, Any] = next(iter(part.get("licenses", ())), {})
                named = licence.get("license", {})
                text = licence.get("expression") or named.get("id") or named.get("name")
                licensed = {"licenses": licenses(str(text))} if text else {}
                if part.get("type") == "file":  # one that a backport has changed
                    kept |= {"type": "file", "properties": part.get("properties", [])}
                yield {"type": "library", "name": str(part["name"]), **kept, **licensed}
