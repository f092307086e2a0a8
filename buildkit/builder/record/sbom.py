"""The CycloneDX bill of materials in a wheel (PEP 770), and the licence texts beside it."""

import json
import os
import re
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression
from packaging.utils import canonicalize_name

from buildkit.binary.wheel import parse_metadata
from buildkit.builder.environment import Environment
from buildkit.builder.record.components import Component, files_holding, find_components
from buildkit.core.inputs import Input

SBOM_FILE = "sboms/buildkit.cdx.json"


def add_record(
    environment: Environment,
    dist_info: Path,
    bundled: Mapping[str, Path],
    vendored: Mapping[str, Path],
) -> None:
    """`bundled` says where each copied library came from, and `vendored` where each source is."""
    context, tree = environment.runner.context, dist_info.parent
    components = find_components(environment, tree, bundled, vendored)
    _write_sbom(dist_info, components, context.ledger.used)
    _copy_licences(dist_info, components)
    if source := environment.runner.source:
        _forget_place(dist_info, source.copy)
    for each in components:
        if each.how != "vendored" and not each.licence_files:
            context.note(f"The wheel includes {each.name}, whose licence text was not found.")
    if leaking := files_holding(tree, os.fsencode(f"{context.home}{os.sep}")):
        context.warn(
            f"The project puts a path of this machine into {', '.join(leaking)}, so the wheel "
            "depends on BUILDKIT_HOME."
        )


def _write_sbom(
    dist_info: Path, components: Sequence[Component], inputs: Collection[Input]
) -> None:
    """It has no time and no serial number, so that the wheel's bytes stay the same."""
    metadata = parse_metadata((dist_info / "METADATA").read_bytes())
    name, version = canonicalize_name(metadata.name), metadata.version
    purl = f"pkg:pypi/{name}@{quote(version)}"
    subject = {"type": "library", "bom-ref": purl, "name": name, "version": version, "purl": purl}
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {
            "tools": {"components": [{"type": "application", "name": "buildkit-ml"}]},
            "component": subject | {"pedigree": _pedigree(sorted(inputs))},
        },
        "components": [_describe(each) for each in components],
        "dependencies": [{"ref": purl, "dependsOn": [each.key for each in components]}],
    }
    (dist_info / SBOM_FILE).parent.mkdir(exist_ok=True)
    (dist_info / SBOM_FILE).write_text(json.dumps(document, indent=1) + "\n", "utf-8")


def _forget_place(dist_info: Path, source: Path) -> None:
    """A backend's own SBOM, such as maturin's, gives the address of each folder that it built."""
    address = re.compile(rb'file://[^"]*?/' + re.escape(os.fsencode(Path(*source.parts[-2:]))))
    for path in (dist_info / SBOM_FILE).parent.glob("*.json"):
        path.write_bytes(address.sub(b"file:///source", path.read_bytes()))


def _copy_licences(dist_info: Path, components: Sequence[Component]) -> None:
    for component in components:
        folder = dist_info / "licenses/third-party" / re.sub(r"[^\w+-]", "_", component.key)
        for text in component.licence_files:
            folder.mkdir(parents=True, exist_ok=True)
            copy = folder / text.name
            while copy.exists():
                copy = copy.with_name(f"_{copy.name}")
            shutil.copyfile(text, copy)


def _pedigree(inputs: Sequence[Input]) -> dict[str, Any]:
    return {
        "ancestors": [
            {"type": "library", "name": each.name, "version": each.version, **_hashes(each.digest)}
            for each in inputs
            if each.kind == "source" and each.digest
        ],
        "patches": [
            {"type": "unofficial", "diff": {"url": f"{quote(each.name)}#sha256={each.digest}"}}
            for each in inputs
            if each.kind == "patch"
        ],
    }


def _describe(component: Component) -> dict[str, Any]:
    fields = {
        "type": "library",
        "bom-ref": component.key,
        "name": component.name,
        "version": component.version,
        "purl": component.purl,
        "licenses": describe_licences(component.licence),
        "properties": [{"name": "buildkit:included", "value": component.how}],
        **_hashes(component.sha256),
    }
    return {key: value for key, value in fields.items() if value}


def describe_licences(text: str) -> list[dict[str, Any]]:
    try:
        return [{"expression": canonicalize_license_expression(text)}] if text else []
    except InvalidLicenseExpression:
        return [{"license": {"name": text}}]


def _hashes(sha256: str) -> dict[str, Any]:
    return {"hashes": [{"alg": "SHA-256", "content": sha256}]} if sha256 else {}
