"""Describe packages and what they bundle, as a CycloneDX 1.6 SBOM and as a table of licences."""

import json
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from email.parser import HeaderParser
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

from buildkit.binary.wheel import normalised
from buildkit.core.errors import InputError
from buildkit.core.files import decode_text, parse_json

_SBOM_IN_WHEEL = re.compile(r"[^/]+\.dist-info/sboms/.+\.json")
_METADATA = re.compile(r"[^/]+\.dist-info/METADATA")
# What auditwheel has copied in, and any other library that is no extension module.
_SHARED_LIBRARY = re.compile(r"(.*\.libs/[^/]+|(.*/)?lib[^/]+(?<!\.abi3))\.so(\.\d+)*")
_EXTENSION_MODULE = re.compile(r"\.cpython-\d[^/]*$")
_AFTER_LIBRARY_NAME = re.compile(r"(-[0-9a-f]{8})*(\.\d+)*\.so[\d.]*$")
_LICENCE_BY_NAME = {"name": "buildkit:licence-from", "value": "the library's name"}
_UNSTATED = "not stated"
_LONGEST_NAME = 80  # of a licence; a longer License field is its whole text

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


def distribution(
    name: str, version: str, files: Collection[str], read: Callable[[str], bytes], **fields: object
) -> Entry:
    """Return the component of a Python distribution, with its licence and all that it bundles.

    `files` are the paths in its wheel, or below site-packages, and `read` gives one's contents.
    Each shared library is listed, and so is what the distribution's own SBOMs (PEP 770) declare.
    """
    purl = pypi_purl(name, version)
    metadata = next(map(read, filter(_METADATA.fullmatch, files)), b"")
    documents = map(read, sorted(filter(_SBOM_IN_WHEEL.fullmatch, files)))
    declared = list({str(it): it for it in _declared_components(documents, name)}.values())
    paths = (it for it in sorted(files) if ".so" in it and not _EXTENSION_MODULE.search(it))
    parts, unmatched = [], list(declared)
    for path in filter(_SHARED_LIBRARY.fullmatch, paths):
        known = next((each for each in declared if _is_declared_as(path, each)), {})
        parts.append(_shared_library(path, known))
        unmatched = [each for each in unmatched if each is not known]
    licensed = licenses(_stated_licence(decode_text(metadata)))
    parts += unmatched
    return library(
        name, version, ref=purl, purl=purl, licenses=licensed, **fields, components=parts
    )


def licence_table(components: Iterable[Entry]) -> str:
    """Return a Markdown page with the licence of each component, and of each of its parts."""
    rows = [("Package", "Includes", "Version", "Licence"), ("---",) * 4]
    for each in components:
        rows.append((each["name"], "", each.get("version", ""), _licence_text(each) or _UNSTATED))
        for part in (it for it in each.get("components", ()) if it["type"] != "file"):
            name = part["name"] + (" (optional)" if part.get("scope") == "optional" else "")
            mark = " (usually)" if _LICENCE_BY_NAME in part.get("properties", ()) else ""
            licence = _licence_text(part) + mark or _UNSTATED
            rows.append((each["name"], name, part.get("version", ""), licence))
    return (
        "# Licences\n\n"
        'These are as the packages state them. "Usually" marks a library of which the package '
        "states\nnothing, and gives the licence that a library of that name usually has. An "
        "optional part\nmay be absent. The texts in each package are what counts.\n\n"
    ) + "".join(f"| {' | '.join(map(_as_markdown, row))} |\n" for row in rows)


def _as_markdown(text: str) -> str:
    """Return a text that Markdown shows as it is, in one cell of a table."""
    return re.sub(r"[\\|<\[`*&~]|\b_", r"\\\g<0>", " ".join(text.split()))


def _licence_text(component: Entry) -> str:
    """Return the licences of a component in one line."""
    texts = []
    for each in component.get("licenses", ()):
        named = each.get("license", {})
        texts.append(str(each.get("expression") or named.get("id") or named.get("name") or ""))
    texts = [f"({it})" if texts[1:] and " OR " in it else it for it in texts if it]
    return " AND ".join(texts)


def _stated_licence(metadata: str) -> str:
    """Return a METADATA file's License-Expression, or else its License or its classifiers."""
    headers = HeaderParser().parsestr(metadata)
    if expression := headers["License-Expression"]:
        return " ".join(expression.split())
    name = headers.get("License", "").strip()
    if name not in ("", "UNKNOWN") and "\n" not in name and len(name) <= _LONGEST_NAME:
        return name
    classifiers = (each.strip().split(" :: ") for each in headers.get_all("Classifier", ()))
    names = (each[-1] for each in classifiers if each[0] == "License")
    return "; ".join(each for each in names if each != "OSI Approved")


def _declared_components(documents: Iterable[bytes], project: str) -> Iterator[Entry]:
    """Yield what a project's CycloneDX documents list, but for the project and its own modules."""
    for document in documents:
        # It may be in another format, such as SPDX.
        with suppress(ValueError, TypeError, KeyError, AttributeError, InputError):
            for part in parse_json(document, "An SBOM")["components"]:
                is_own = normalised(part.get("purl", "")).startswith(f"pkg:pypi/{project}@")
                if is_own or part.get("scope") == "excluded":
                    continue
                kept: Entry = {key: str(part[key]) for key in ("version", "purl") if key in part}
                if part.get("scope") == "optional":
                    kept["scope"] = "optional"
                if part.get("type") == "file":  # one that a backport has changed
                    kept |= {"type": "file", "properties": part.get("properties", [])}
                yield library(str(part["name"]), licenses=licenses(_licence_text(part))) | kept


def _library_name(path: str) -> str:
    """Return "webp" for pillow.libs/libwebp-51b0b3f7.so.7.2.0."""
    return _AFTER_LIBRARY_NAME.sub("", path.rpartition("/")[2]).lower().removeprefix("lib")


def _is_declared_as(path: str, declared: Entry) -> bool:
    """Return whether a declared component has the name of this shared library."""
    names = (each.strip().lower().removeprefix("lib") for each in declared["name"].split("/"))
    return declared["type"] != "file" and _library_name(path) in names


def _shared_library(path: str, declared: Entry) -> Entry:
    """Describe a shared library by its file, and by what its package has `declared` of it."""
    properties = [{"name": "buildkit:file", "value": path}]
    licensed, name = declared.get("licenses"), _library_name(path)
    for licence, patterns in _usual_licences().items():
        if not licensed and any(fnmatchcase(name, each) for each in patterns):
            licensed = licenses(licence)
            properties.append(_LICENCE_BY_NAME)
    file, version, purl = path.rpartition("/")[2], declared.get("version", ""), declared.get("purl")
    return library(file, version, purl=purl, licenses=licensed, properties=properties)


@cache
def _usual_licences() -> dict[str, list[str]]:
    return tomllib.loads(Path(__file__).with_name("licences.toml").read_text("utf-8"))
