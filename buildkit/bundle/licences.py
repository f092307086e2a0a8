"""Write a bundle's SBOM and its licence texts: of the packages, Python, its libraries and libc."""

import csv
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from buildkit.bundle import stage
from buildkit.bundle.application import Application
from buildkit.core.context import Context
from buildkit.core.files import inside
from buildkit.core.ledger import Input, Ledger
from buildkit.network import conda
from buildkit.records import sbom
from buildkit.sandbox.system import stand_in_folder
from buildkit.target.profile import Profile
from buildkit.toolchain import musl
from buildkit.toolchain.musl_python import parts_of
from buildkit.toolchain.python import get_python, get_target_python, musl_release
from buildkit.toolchain.sysroot import SysrootChoice, choose_libc_to_run_on, get_sysroot

_LICENCE_NAME = re.compile(r"(?i)licen[cs]e|copying|copyright|notice")
_GLIBC_TEXTS = (  # as Red Hat has them from 8 on, as it had before, and as Debian has
    "licenses/glibc/*",
    *("doc/glibc-2*/COPYING*", "doc/glibc-2*/LICENSES"),
    *("doc/libc6/copyright", "common-licenses/LGPL-2.1"),
)
_DATA_PACKAGES = ("python", "tzdata", "ca-certificates")

Part = tuple[sbom.Entry, Iterable[Path]]
"""A component, and the files with its licence."""


def write_sbom_and_licences(
    context: Context, application: Application, inputs: Iterable[Input], libc_version: str
) -> None:
    """Write both beside the tree. They do not depend on the application's own files."""
    parts = [
        *_packages(application.packages, inputs),
        *_python_and_libraries(context, application),
        _libc(context, application.sandbox.profile, libc_version),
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
    (texts / "README.md").write_text(sbom.licence_table(entries), "utf-8")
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
        with (folder / "RECORD").open(newline="", encoding="utf-8") as record:
            files = [row[0] for row in csv.reader(record) if os.path.isfile(f"{site}/{row[0]}")]  # noqa: PTH113
        hashes = sbom.hashes(digests.get(name, ""))
        entry = sbom.distribution(
            name, version, files, lambda it: (site / it).read_bytes(), hashes=hashes
        )
        yield entry, [site / each for each in files if _is_licence(each, site)]


def _is_licence(name: str, site: Path) -> bool:
    is_named = _LICENCE_NAME.match(name.rpartition("/")[2]) or ".dist-info/licenses/" in name
    is_text = is_named and not name.endswith((".py", ".pyi", ".so"))
    return bool(is_text) and (site / name).resolve().is_relative_to(site.resolve())


def _python_and_libraries(context: Context, application: Application) -> Iterator[Part]:
    """Yield the conda packages of which the tree has files, and the parts of a Python for musl."""
    profile, python = application.sandbox.profile, application.sandbox.python
    is_musl = profile.libc.kind == "musl"
    prefix = get_python(context, python, "x86_64" if is_musl else profile.arch).prefix
    packages = conda.packages_in(prefix)
    if is_musl:  # built from source, with only conda's time zones and certificates
        built = get_target_python(context, python, profile).prefix
        for part in parts_of(built, musl_release(python)):
            purl = f"pkg:generic/{part.name}@{part.version}"
            yield _component(part.name, part.version, purl, part.licence), part.licence_files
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


def _libc(context: Context, profile: Profile, version: str) -> Part:
    context = replace(context, ledger=Ledger())  # only texts are taken, so --like need not pin it
    if (kind := profile.libc.kind) == "musl":
        licence, texts = (
            "MIT",
            sorted(musl.get(context, musl.from_source(profile.arch)).root.glob("licenses/*")),
        )
    else:
        licence, texts = "LGPL-2.1-or-later", _glibc_texts(context, profile)
    return _component(kind, version, f"pkg:generic/{kind}@{version}", licence), texts


def _glibc_texts(context: Context, profile: Profile) -> list[Path]:
    """Return the licence texts of the glibc that was tested on, or failing that a stock one's."""

    def texts_in(root: Path) -> list[Path]:
        return sorted(it for pattern in _GLIBC_TEXTS for it in root.glob(f"usr/share/{pattern}"))

    choice = choose_libc_to_run_on(profile)
    root = choice.folder or (Path("/") if profile.native else get_sysroot(context, choice).root)
    return texts_in(root) or texts_in(get_sysroot(context, SysrootChoice("2.17", None)).root)
