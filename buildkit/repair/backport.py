"""Carry out a backport in a wheel: rewrite its binaries, add what they then need, and record it."""

import posixpath
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from buildkit.audit.rules.libraries import origin_entry
from buildkit.audit.system_libraries import CXX_RUNTIME, CXX_RUNTIME_PACKAGE, LIBSTDCXX
from buildkit.backport.cxx_runtime import CxxRuntime
from buildkit.backport.elf import Rewrite, rewrite_elf
from buildkit.backport.plan import Backport, describe
from buildkit.binary.artifact import Binary
from buildkit.binary.loader import search_entries
from buildkit.binary.wheel import SITE_PACKAGES, Wheel, installed_location
from buildkit.binary.zips import open_zip
from buildkit.core.files import file_digest
from buildkit.records import sbom
from buildkit.repair.plan import Change

_VERSION_HEADER = re.compile(rb"^Version:.*\n?", re.IGNORECASE | re.MULTILINE)


def in_site_packages(binary: Binary) -> bool:
    return binary.location.startswith(f"{SITE_PACKAGES}/")


def libraries_folder(wheel: Wheel, requester: Binary) -> str:
    """Return the folder of the wheel for the libraries that are added for a binary."""
    folder = f"{wheel.name.project}.libs"
    if in_site_packages(requester):
        return folder
    # The way from bin/ to site-packages varies with the Python, so scripts get lib/.
    return f"{wheel.dist_info.removesuffix('.dist-info')}.data/data/lib/{folder}"


@dataclass
class WheelBackport:
    """A backport of one wheel, with the libraries that its plan calls for."""

    wheel: Wheel
    file: Callable[[str], Path]
    """Returns the file on disk to edit or to write, for a member of the wheel."""
    plan: Backport
    replacements: Path | None
    runtime: CxxRuntime | None

    def apply(self) -> list[Change]:
        """Edit the wheel's files, and return what has changed."""
        added: dict[str, Change] = {}
        changes = []
        for binary, rewrite in self.plan.rewrites.items():
            own = libraries_folder(self.wheel, binary)
            if self.replacements and binary in self.plan.uses_replacements:
                member = f"{own}/{self.replacements.name}"
                if member not in added:
                    shutil.copyfile(self.replacements, self.file(member))
                    text = "added, with the functions that the target lacks"
                    added[member] = Change("bundled", member, text)
                rewrite.needed = list(dict.fromkeys([*rewrite.needed, self.replacements.name]))
                _search(binary, rewrite, posixpath.dirname(installed_location(member)))
            if self.runtime and binary in self.plan.uses_cxx_runtime:
                member = shared = f"{CXX_RUNTIME_PACKAGE}/{LIBSTDCXX}"
                if not in_site_packages(binary) and (member := f"{own}/{LIBSTDCXX}") not in added:
                    with open_zip(self.runtime.wheel) as archive:
                        self.file(member).write_bytes(archive.read(shared))
                    text = "added, for the programs outside site-packages"
                    added[member] = Change("bundled", member, text)
                _search(binary, rewrite, posixpath.dirname(installed_location(member)))
                rewrite.inheritable = True  # or an old copy on LD_LIBRARY_PATH would come first
            rewrite_elf(self.file(binary.path), rewrite)
            changes.append(Change("backported", binary.path, describe(binary.elf, rewrite)))
        for member in added:
            self.file(member).chmod(0o755)
        if self.runtime and CXX_RUNTIME not in self.wheel.requires:
            changes.append(self._require(self.runtime.requirement))
        return [*added.values(), *changes]

    def _require(self, requirement: str) -> Change:
        file = self.file(member := f"{self.wheel.dist_info}/METADATA")
        line = f"\nRequires-Dist: {requirement}\n".encode()
        file.write_bytes(_VERSION_HEADER.sub(lambda it: it[0].strip() + line, file.read_bytes(), 1))
        return Change("requirement", member, f"requires {requirement}")


def _search(binary: Binary, rewrite: Rewrite, folder: str) -> None:
    """Put a folder first in the binary's rpath, which keeps its kind."""
    entries = rewrite.search_path or list(search_entries(binary))
    if (entry := origin_entry(binary.folder, folder)) not in entries:
        rewrite.search_path, rewrite.inheritable = [entry, *entries], not binary.elf.has_runpath


def backport_sbom(wheel: Wheel, changes: Sequence[Change]) -> str:
    """Return an SBOM that names the published wheel, and each file that differs from it."""
    name, version = wheel.project, wheel.name.release
    purl, digest = sbom.pypi_purl(name, version), file_digest(wheel.path)
    ancestor = sbom.library(wheel.path.name, version, purl=purl, hashes=sbom.hashes(digest))
    files: dict[str, sbom.Entry] = {}
    for change in changes:
        new = {"type": "file", "bom-ref": change.file, "name": change.file, "properties": []}
        # Where a library was copied from is a path of this machine.
        text = f"bundled, as a copy of {change.origin.name}" if change.origin else change.text
        properties = files.setdefault(change.file, new)["properties"]
        properties.append({"name": f"buildkit:{change.kind}", "value": text})
    subject = sbom.library(name, version, ref=purl, purl=purl, pedigree={"ancestors": [ancestor]})
    return sbom.sbom_text(subject, list(files.values()), {purl: list(files)})
