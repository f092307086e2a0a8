"""Write a bundle's SBOM and its licence texts: of the packages, Python, its libraries and libc."""

import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from buildkit.bundle import stage
from buildkit.bundle.application import Application
from buildkit.core.context import Context
from buildkit.core.files import inside, read_text
from buildkit.core.ledger import Input, Ledger
from buildkit.network import conda
from buildkit.records import sbom
from buildkit.sandbox.system import stand_in_folder
from buildkit.toolchain import musl
from buildkit.toolchain.python import get_python, musl_release
from buildkit.toolchain.sysroot import SysrootChoice, get_sysroot

_LICENCE_NAME = re.compile(r"(?i)licen[cs]e|copying|copyright|notice")
_GLIBC_WITH_TEXTS = "2.28"  # conda-forge's 2.17 lacks the LGPL
_DATA_PACKAGES = ("python", "tzdata", "ca-certificates")
_IN_PYTHON_FOR_MUSL = ("libffi", "libzlib")

Part = tuple[sbom.Entry, Iterable[Path]]
"""A component, and the files with its licence."""


def write_sbom_and_licences(
    context: Context, application: Application, inputs: Iterable[Input], libc_version: str
) -> None:
    """Write both beside the tree. They do not depend on the application's own files."""
    parts = [
        *_packages(application.packages, inputs),
        *_python_and_libraries(context, application),
        _libc(context, application.sandbox.profile.libc.kind, libc_version),
    ]
    texts = application.folder / stage.LICENCES
    for entry, files in parts:
        for file in files:
            copy = texts / entry["name"] / file.name
            while copy.exists():
                copy = copy.with_name(f"_{copy.name}")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    subject = {"type": "application", "name": application.name, "bom-ref": "bundle"}
    entries = [entry for entry, _ in parts]
    text = sbom.sbom_text(subject, entries, {"bundle": [each["bom-ref"] for each in entries]})
    (document := application.folder / stage.SBOM).write_text(text, "utf-8")
    stage.normalise_modes_and_times([document, texts, *texts.rglob("*")])


def _component(name: str, version: str, purl: str, licence: str, **fields: object) -> sbom.Entry:
    return sbom.library(
        name, version, ref=purl, purl=purl, licenses=sbom.licenses(licence), **fields
    )


def _packages(site: Path, inputs: Iterable[Input]) -> Iterator[Part]:
    digests = {each.name: each.digest for each in inputs if each.kind == "python"}
    for folder in sorted(site.glob("*.dist-info")):
        project, _, version = folder.stem.partition("-")
        name = canonicalize_name(project)
        documents = (each.read_bytes() for each in sorted(folder.glob("sboms/*.json")))
        entry = _component(
            *(name, version, sbom.pypi_purl(name, version)),
            sbom.stated_licence(read_text(folder / "METADATA")),
            hashes=sbom.hashes(digests.get(name, "")),
            components=list({str(it): it for it in sbom.components_in(documents)}.values()),
        )
        listed = (
            site / line.partition(",")[0] for line in read_text(folder / "RECORD").split("\n")
        )
        yield entry, [each for each in listed if _is_licence(each, site)]


def _is_licence(file: Path, site: Path) -> bool:
    is_named = _LICENCE_NAME.match(file.name) or ".dist-info/licenses/" in str(file)
    is_text = is_named and file.suffix not in (".py", ".pyi", ".so")
    return bool(is_text) and file.is_file() and file.resolve().is_relative_to(site.resolve())


def _python_and_libraries(context: Context, application: Application) -> Iterator[Part]:
    """Yield the conda packages of which the tree has files, or for musl what stands for them."""
    profile, python = application.sandbox.profile, application.sandbox.python
    prefix = get_python(context, python, profile.arch).prefix
    packages = conda.packages_in(prefix)
    if profile.libc.kind == "musl":  # built from source, under the same licences
        for each in packages:
            if each.name in ("python", *_IN_PYTHON_FOR_MUSL):
                version = musl_release(python) if each.name == "python" else ""
                purl = f"pkg:generic/{each.name}@{version}".rstrip("@")
                yield _component(each.name, version, purl, each.licence), each.licence_files
        packages = [each for each in packages if each.name in _DATA_PACKAGES[1:]]
    else:
        packages += conda.packages_in(stand_in_folder(context, profile.arch).parent)
    libraries = {
        f"lib/{it.name}" for it in inside(application.staged.root, stage.LIBRARIES).iterdir()
    }
    for each in packages:
        if (its_own := libraries.intersection(each.files)) or each.name in _DATA_PACKAGES:
            libraries -= its_own
            texts = list(each.licence_files)
            if "GCC-exception" in each.licence:  # GCC's packages lack the GPL, which binutils has
                texts += [
                    *prefix.glob("share/licenses/gcc*/*N"),
                    *prefix.glob(".licences/*/COPYING3"),
                ]
            purl = f"pkg:conda/{each.name}@{each.version}?build={each.build}"
            hashes = sbom.hashes(each.sha256)
            yield (
                _component(each.name, each.version, purl, each.licence, hashes=hashes),
                dict.fromkeys(texts),
            )


def _libc(context: Context, kind: str, version: str) -> Part:
    context = replace(context, ledger=Ledger())  # only texts are taken, so --like need not pin it
    if kind == "musl":
        licence, texts = "MIT", musl.get(context, musl.from_source()).root / "licenses"
    else:
        root = get_sysroot(context, SysrootChoice(_GLIBC_WITH_TEXTS, None)).root
        licence, texts = "LGPL-2.1-or-later", root / "usr/share/licenses/glibc"
    return _component(kind, version, f"pkg:generic/{kind}@{version}", licence), sorted(
        texts.iterdir()
    )
