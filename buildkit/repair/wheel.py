"""Repair a wheel: unpack it, fix its binaries, pack it with a compatible tag, and audit it.

The new wheel appears only once it has passed the audit. Equal contents are packed into equal bytes.
"""

import csv
import hashlib
import io
import posixpath
import re
import shlex
import shutil
import stat
import time
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from buildkit.audit import Finding, Report
from buildkit.audit.rules.packaging import check_record, run_bits
from buildkit.audit.run import audit_for, judge, load_target
from buildkit.audit.selection import by_platform, select, without_unused
from buildkit.audit.subject import Subject
from buildkit.audit.target import LIBPYTHON, Target
from buildkit.binary.artifact import Artifact, Binary
from buildkit.binary.facts import ElfFacts
from buildkit.binary.loader import Link
from buildkit.binary.read import read_artifact
from buildkit.binary.wheel import (
    SITE_PACKAGES,
    Wheel,
    WheelName,
    installed_location,
    normalised,
    record_digest,
)
from buildkit.binary.zips import CHUNK_BYTES, open_zip
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError, InputError
from buildkit.core.files import (
    DEFAULT_EPOCH,
    decode_text,
    file_digest,
    output_folder,
    replacing,
    source_date_epoch,
)
from buildkit.repair.plan import (
    NAME_ITS_FOLDER,
    Change,
    Edit,
    LibraryFinder,
    bundled_origins,
    repair_binaries,
)
from buildkit.target.load import load_profile
from buildkit.target.profile import ProfileRef

_UNIX = 3
_REPLACED_HEADER = re.compile(r"(tag|root-is-purelib)\s*:", re.IGNORECASE)
_ALPINE_ARCHES = {"armv7l": "armv7", "i686": "x86"}
_UNCOMMON_CPU_LEVELS = ("x86-64-v3", "x86-64-v4")
# By rule, what to do about a fault that remains, where the audit would advise a repair.
_BEYOND_REPAIR = {
    "missing-library": NAME_ITS_FOLDER,
    "unreachable-library": "install the binary and its library in the same part of the wheel",
    "executable-stack": "it may run code on its stack: rebuild it without nested functions, "
    "and with -Wl,-z,noexecstack",
}


@dataclass(frozen=True)
class Repaired:
    """The result of `repair_wheel`."""

    wheel: Path
    report: Report
    """The audit of the new wheel."""
    details: tuple[Change, ...] = ()

    @property
    def changes(self) -> tuple[str, ...]:
        """A line of text for each of the `details`."""
        return tuple(map(str, self.details))


def repair_wheel(
    wheel: Path,
    output: Path,
    *,
    profile: ProfileRef | None = None,
    library_dirs: Sequence[Path] = (),
    provided: Sequence[str] = (),
    compute: str | None = None,
    python: str | None = None,
    beside: Sequence[Path] = (),
    context: Context | None = None,
) -> Repaired:
    """Bundle libraries, clean rpaths, and write a compatible tag, into a new wheel in `output`.

    Libraries are sought in `library_dirs`, then in the binary's absolute rpaths. A compiler's
    runtime, such as libgomp, that neither has for the target comes from `profile`'s toolchain.
    `compute` names the target's GPUs, and `python` its Python, in place of the profile's.
    What the wheel requires of the wheels `beside` it is not bundled.
    """
    context = context or Context()
    with context.scratch() as scratch:
        repair = Repair(wheel, scratch / "tree", profile, provided, python, beside)
        repair.fix_binaries(library_dirs, context)
        candidate = repair.pack(scratch)
        [audited] = repair.audit(candidate, compute).artifacts
        with replacing(result := destination(wheel, output, candidate.name)) as unfinished:
            shutil.copyfile(candidate, unfinished)
    findings = tuple(_renamed(each, candidate, result) for each in audited.findings)
    report = Report((replace(audited, path=result, findings=findings),))
    return Repaired(result, report, tuple(repair.changes))


class Repair:
    """A wheel, unpacked into `tree`, to be fixed, packed and audited in that order."""

    def __init__(
        self,
        wheel: Path,
        tree: Path,
        profile: ProfileRef | None,
        provided: Sequence[str],
        python: str | None = None,
        beside: Sequence[Path] = (),
    ) -> None:
        self._tree, self._provided = tree, provided
        self._target = None if profile is None else load_target(profile, python)
        self._profile = None if profile is None else load_profile(profile)
        self._original = artifact = read_artifact(wheel)
        if not (facts := artifact.wheel):
            raise InputError(f"{wheel} is not a wheel.", "Only .whl files can be repaired.")
        if artifact.foreign_libraries and not artifact.binaries:
            raise InputError(
                f"{wheel} is built for macOS or Windows.", "buildkit repairs only wheels for Linux."
            )
        self._beside = _required_wheels(facts, beside)
        unpack(wheel, tree)
        self._facts, self.dist_info = facts, tree / facts.dist_info
        self.changes = [
            Change("record", fault.file, f"rewritten; the old one {fault.message}")
            for fault in check_record(facts)
        ]

    @property
    def bundled(self) -> dict[str, Path]:
        """Each library that was copied in, and where it came from."""
        return bundled_origins(self.changes)

    def fix_binaries(self, library_dirs: Sequence[Path], context: Context | None = None) -> None:
        """Bundle what the binaries lack, and correct their rpaths, interpreters and modes.

        With a `context`, the profile's toolchain is fetched if a runtime must come from it.
        """
        if not (target := self._target or _own_platform(self._original)):
            return
        binaries = without_unused(self._original.binaries, target)
        subject = Subject(self._original, target, binaries, frozenset(self._provided), self._beside)
        rpath = self._profile.libc.rpath if self._profile else ()
        placement = _WheelPlacement(self._tree, self._facts, target, rpath)
        finder = LibraryFinder(target, library_dirs, context, self._profile)
        self.changes += repair_binaries(subject, placement, finder)
        for copy in self.bundled:
            (self._tree / copy).chmod(0o755)
        for fault in run_bits(subject):
            (self._tree / fault.file).chmod(0o755)
            self.changes.append(Change("mode", fault.file, "is now executable"))

    def pack(self, folder: Path) -> Path:
        """Write the tree into `folder`, as a wheel with the widest tag that it is fit for."""
        facts, tags = self._facts, self._compatible_tags()
        if tags != facts.name.platforms:
            new, old = ".".join(tags), ".".join(facts.name.platforms)
            file = f"{facts.dist_info}/WHEEL"
            self.changes.append(Change("tag", file, f"tag is {new} in place of {old}"))
        name = replace(facts.name, platforms=tags)
        pack(self._tree, facts.dist_info, name, packed := folder / str(name))
        return packed

    def audit(self, packed: Path, compute: str | None = None) -> Report:
        """Return the audit of the packed wheel, or fail if a fault remains."""
        original = self._original.path
        report = audit_for([packed], self._target, self._provided, (), compute, self._beside)
        [audited] = report.artifacts
        # A plain linux tag excuses a missing library, but bundling it was the point.
        lacking = [each for each in audited.warnings if each.rule == "missing-library"]
        faults = (_renamed(each, packed, original) for each in audited.errors + lacking)
        if lines := [str(replace(each, fix=_fix_for(each, self.bundled))) for each in faults]:
            cause = "\n".join([f"{original.name} cannot be repaired:", *lines])
            raise CheckFailedError(cause, "No wheel was written.")
        return report

    def _compatible_tags(self) -> tuple[str, ...]:
        """Return the platform tags. The tree is audited as it lies, to pack it only once."""
        original, target = self._original, self._target
        if not (binaries := without_unused(original.binaries)):
            return self._facts.name.platforms
        plain = f"linux_{target.arch if target else binaries[0].elf.machine}"
        # Compilers seldom record the level that they used, so the profile is the only evidence.
        if self._profile and self._profile.cpu in _UNCOMMON_CPU_LEVELS:
            return (plain,)
        folder = read_artifact(self._tree)
        installed = tuple(replace(b, location=installed_location(b.path)) for b in folder.binaries)
        repaired = replace(original, binaries=installed, damaged=folder.damaged)
        tag = judge([repaired], target, self._provided, beside=self._beside).artifacts[0].tag
        return (tag if tag and (target is None or target.accepts_tag(tag)) else plain,)


@dataclass
class _WheelPlacement:
    """Puts copies into PROJECT.libs under names that follow from their contents, as auditwheel."""

    tree: Path
    wheel: Wheel
    target: Target
    fixed_rpath: Sequence[str]

    def may_bundle(self, link: Link) -> bool:
        return not LIBPYTHON.fullmatch(link.name)

    def place(self, link: Link, origin: Path, elf: ElfFacts) -> Binary:
        folder = f"{self.wheel.name.project}.libs"
        # The way from bin/ to site-packages varies with the Python, so scripts get lib/.
        if not _in_site_packages(link.requester):
            folder = f"{self.wheel.dist_info.removesuffix('.dist-info')}.data/data/lib/{folder}"
        # A process holds one library of each soname, and another wheel may bring another build.
        stem, suffix, version = posixpath.basename(link.name).partition(".so")
        member = f"{folder}/{stem}-{file_digest(origin)[:8]}{suffix}{version}"
        return Binary(member, installed_location(member), elf)

    def can_reach(self, link: Link, library: Binary) -> bool:
        return _in_site_packages(library) == _in_site_packages(link.requester)

    def adapt(self, binary: Binary, edit: Edit) -> None:
        elf, target = binary.elf, self.target
        if elf.kind == "program" and elf.interpreter not in (None, target.interpreter):
            edit.interpreter = target.interpreter
        if target.libc == "musl" and "libc.so" in elf.needed:
            # musl answers to either name, but other tools know only Alpine's.
            arch = _ALPINE_ARCHES.get(elf.machine, elf.machine)
            edit.renamed["libc.so"] = f"libc.musl-{arch}.so.1"

    def file(self, member: str) -> Path:
        (self.tree / member).parent.mkdir(parents=True, exist_ok=True)
        return self.tree / member


def _in_site_packages(binary: Binary) -> bool:
    return binary.location.startswith(f"{SITE_PACKAGES}/")


def _required_wheels(wheel: Wheel, offered: Sequence[Path]) -> list[Artifact]:
    """Read those of the `offered` wheels that this one requires, directly or not."""
    found: dict[Path, Artifact] = {}
    pending = [wheel]
    while pending:
        requires = pending.pop().requires
        for path in offered:
            if path not in found and normalised(WheelName.of(path).project) in requires:
                found[path] = read_artifact(path)
                pending += filter(None, [found[path].wheel])
    return list(found.values())


def _own_platform(artifact: Artifact) -> Target | None:
    """Return the platform that its binaries are built for, or None if it has none."""
    judged = dict.fromkeys(binary for _, part in select(artifact, None) for binary in part)
    platforms = [target for target, _ in by_platform(list(judged))]
    if len(platforms) > 1:
        raise CheckFailedError(
            f"{artifact.path} mixes binaries for {' and '.join(t.name for t in platforms)}.",
            "Build a wheel for each platform.",
        )
    return platforms[0] if platforms else None


def _renamed(finding: Finding, old: Path, new: Path) -> Finding:
    """Return the finding with a fix that names the user's wheel, not the scratch copy."""
    return replace(finding, fix=finding.fix.replace(shlex.quote(str(old)), shlex.quote(str(new))))


def _fix_for(fault: Finding, origins: Mapping[str, Path]) -> str:
    """Return what to do about a fault that the repair has left."""
    if fault.file in origins and fault.rule != "missing-library":
        return f"this is a copy of {origins[fault.file]}; name a folder with the target's, with -L"
    return _BEYOND_REPAIR.get(fault.rule, fault.fix)


def destination(original: Path, output: Path, name: str) -> Path:
    """Return the path of the repaired archive in `output`. Fail if that is the original."""
    result = output_folder(output) / name
    if result.exists() and result.samefile(original):
        kind = "wheel" if name.lower().endswith(".whl") else "jar"
        raise InputError(
            f"The repaired {kind} would replace {original}.", "Name another folder with -o."
        )
    return result


def unpack(wheel: Path, tree: Path) -> None:
    """Extract a wheel, or any zip archive, into `tree`."""
    with open_zip(wheel) as archive:
        for name, entry in archive.members.items():
            file = tree / name
            try:
                file.parent.mkdir(parents=True, exist_ok=True)
                with file.open("xb") as written:
                    written.writelines(archive.chunks(name))
            except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
                raise InputError(
                    f"{wheel} cannot be unpacked: {name!r} clashes with another name in it.",
                    "Pack it again.",
                ) from error
            file.chmod(_mode(entry.external_attr >> 16))


def pack(tree: Path, dist_info: str, name: WheelName, wheel: Path) -> None:
    """Write the tree as a wheel with the tags of `name`, and a new RECORD."""
    _retag(tree / dist_info / "WHEEL", name)
    record = f"{dist_info}/RECORD"
    members = {path.relative_to(tree).as_posix() for path in tree.rglob("*") if path.is_file()}
    members -= {record, f"{record}.jws", f"{record}.p7s"}  # a signature of the old one is void
    table = io.StringIO()
    rows = csv.writer(table, lineterminator="\n")
    with zipfile.ZipFile(wheel, "w") as archive:
        # The metadata comes last, as the format recommends.
        for member in sorted(members, key=lambda name: (name.startswith(f"{dist_info}/"), name)):
            rows.writerow(add_file(archive, member, tree / member))
        rows.writerow((record, "", ""))
        archive.writestr(_entry(record, 0), table.getvalue())


def pack_new(
    tree: Path, name: str, version: str, platform: str, requirements: Iterable[str], output: Path
) -> Path:
    """Give `tree` its metadata, and write it into `output` as a wheel for any Python 3."""
    stem = f"{name.replace('-', '_')}-{version}"
    (dist_info := tree / f"{stem}.dist-info").mkdir(parents=True)
    headers = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    headers += [f"Requires-Dist: {each}" for each in requirements]
    (dist_info / "METADATA").write_text("".join(f"{each}\n" for each in headers), "utf-8")
    (dist_info / "WHEEL").write_text("Wheel-Version: 1.0\nGenerator: buildkit\n")
    wheel = output / f"{stem}-py3-none-{platform}.whl"
    pack(tree, dist_info.name, WheelName.of(wheel), wheel)
    return wheel


def _retag(file: Path, name: WheelName) -> None:
    lines = decode_text(file.read_bytes()).splitlines()
    kept = [line for line in lines if line.strip() and not _REPLACED_HEADER.match(line)]
    kept.append(f"Root-Is-Purelib: {str(name.platforms == ('any',)).lower()}")
    kept += [f"Tag: {tag}" for tag in name.tags]
    file.write_bytes("".join(f"{line}\n" for line in kept).encode())


def add_file(archive: zipfile.ZipFile, member: str, file: Path) -> tuple[str, str, int]:
    """Add a file with a fixed time and mode, and return its row for RECORD."""
    status = file.stat()
    entry = _entry(member, status.st_mode)
    entry.file_size = status.st_size  # tells zipfile whether it needs ZIP64
    hasher = hashlib.sha256()
    with file.open("rb") as source, archive.open(entry, "w") as packed:
        while chunk := source.read(CHUNK_BYTES):
            hasher.update(chunk)
            packed.write(chunk)
    return member, record_digest("sha256", hasher.digest()), status.st_size


def _entry(member: str, mode: int) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(member, time.gmtime(max(source_date_epoch(), DEFAULT_EPOCH))[:6])
    entry.compress_type = zipfile.ZIP_DEFLATED
    entry.create_system = _UNIX
    entry.external_attr = (stat.S_IFREG | _mode(mode)) << 16
    return entry


def _mode(mode: int) -> int:
    return 0o755 if mode & 0o111 else 0o644
