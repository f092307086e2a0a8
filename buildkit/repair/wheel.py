"""Repair a wheel: unpack it, fix its binaries, pack it with a compatible tag, and audit it.

The new wheel appears only once it has passed the audit. The same input gives the same bytes.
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
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, cast

from buildkit.audit import Finding, Report
from buildkit.audit.findings import finding, listing
from buildkit.audit.rules.packaging import check_record, run_bits
from buildkit.audit.rules.versions import fixes_counted_on
from buildkit.audit.run import audit_for, judge, load_target
from buildkit.audit.selection import by_platform, select, without_unused
from buildkit.audit.subject import Subject
from buildkit.audit.target import GLIBC_OWN_NAME, LIBPYTHON, Target, target_library
from buildkit.backport.cxx_runtime import get_cxx_runtime
from buildkit.backport.plan import plan_for
from buildkit.backport.symbols import replacement_library
from buildkit.binary.artifact import Artifact, Binary
from buildkit.binary.facts import ElfFacts
from buildkit.binary.loader import Link
from buildkit.binary.read import read_artifact
from buildkit.binary.wheel import (
    Wheel,
    WheelName,
    installed_location,
    normalised,
    parse_metadata,
    record_digest,
)
from buildkit.binary.zips import CHUNK_BYTES, Zip, open_zip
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
from buildkit.repair.backport import (
    WheelBackport,
    backport_sbom,
    in_site_packages,
    libraries_folder,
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
_QUICK = 4  # the level of zlib that takes half the usual time, for 3% more bytes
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
    runtime: Path | None = None
    """The wheel with a newer libstdc++, beside the new wheel, if a backport made it require one."""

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
    beside: Sequence[Path | Artifact] = (),
    backport: bool = True,
    recompress: bool = False,
    context: Context | None = None,
) -> Repaired:
    """Bundle libraries, clean rpaths, and write a compatible tag, into a new wheel in `output`.

    Libraries are sought in `library_dirs`, then in the binary's absolute rpaths. A compiler's
    runtime, such as libgomp, that neither has for the target comes from `profile`'s toolchain.
    `compute` names the target's GPUs, and `python` its Python, in place of the profile's.
    What the wheel requires of the wheels `beside` it is not bundled.

    A wheel for a newer glibc than the profile's is backported, unless `backport` is false. Files
    that do not change keep their compressed form, unless `recompress` is true.
    """
    context = context or Context()
    with context.scratch() as scratch:
        tree = scratch / "tree"
        repair = Repair(wheel, tree, profile, provided, python, beside, unpack_all=recompress)
        repair.fix_binaries(library_dirs, context)
        runtime = repair.backport(context) if backport else None
        candidate = repair.pack(scratch)
        [audited] = repair.audit(candidate, compute).artifacts
        repair.refuse_inherited_bugs()
        result = destination(wheel, output, candidate.name)
        if runtime:
            runtime = _publish(runtime, result.with_name(runtime.name))
        _publish(candidate, result)
    findings = tuple(_renamed(each, candidate, result) for each in audited.findings)
    report = Report((replace(audited, path=result, findings=findings),))
    return Repaired(result, report, tuple(repair.changes), runtime)


def _publish(wheel: Path, path: Path) -> Path:
    with replacing(path) as unfinished:
        shutil.copyfile(wheel, unfinished)
    return path


class Repair:
    """A wheel, unpacked into `tree`, to be fixed, backported, packed and audited in that order.

    Without `unpack_all`, the tree gets only the files that change.
    """

    def __init__(
        self,
        wheel: Path,
        tree: Path,
        profile: ProfileRef | None,
        provided: Sequence[str],
        python: str | None = None,
        beside: Sequence[Path | Artifact] = (),
        *,
        unpack_all: bool = True,
    ) -> None:
        self._tree, self._provided, self._is_unpacked = tree, provided, unpack_all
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
        tree.mkdir(parents=True, exist_ok=True)
        if unpack_all:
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

    @property
    def _is_backported(self) -> bool:
        return any(each.kind == "backported" for each in self.changes)

    def fix_binaries(
        self,
        library_dirs: Sequence[Path],
        context: Context | None = None,
        replaced: Collection[str] = (),
    ) -> None:
        """Bundle what the binaries lack, and correct their rpaths, interpreters and modes.

        With a `context`, the profile's toolchain is fetched if a runtime must come from it.
        The libraries in `replaced` are bundled although the target has them.
        """
        if not (target := self._target or _own_platform(self._original)):
            return
        target = replace(target, libraries=target.libraries.difference(replaced))
        binaries = without_unused(self._original.binaries, target)
        subject = Subject(self._original, target, binaries, frozenset(self._provided), self._beside)
        rpath = self._profile.libc.rpath if self._profile else ()
        placement = _WheelPlacement(self._file, self._facts, target, rpath)
        finder = LibraryFinder(target, library_dirs, context, self._profile)
        self.changes += repair_binaries(
            subject, placement, finder, save_memory=not self._is_unpacked
        )
        for copy in self.bundled:
            (self._tree / copy).chmod(0o755)
        for fault in run_bits(subject):
            self._file(fault.file).chmod(0o755)
            self.changes.append(Change("mode", fault.file, "is now executable"))

    def backport(self, context: Context) -> Path | None:
        """Adapt the binaries to the profile's glibc, or fail with all that prevents it.

        Return the wheel of the C++ runtime, if this one then requires it.
        """
        if not ((target := self._target) and (profile := self._profile)):
            return None
        plan = plan_for(self._as_it_lies(), target, self._provided)
        self._refuse(plan.refusals)
        if not plan.rewrites:
            return None
        paths = (each.path for each in plan.rewrites if not (self._tree / each.path).exists())
        unpack(self._original.path, self._tree, only=paths)
        library = replacement_library(context, profile) if plan.uses_replacements else None
        runtime = get_cxx_runtime(context, target.arch) if plan.uses_cxx_runtime else None
        self.changes += WheelBackport(self._facts, self._file, plan, library, runtime).apply()
        record = self._file(f"{self._facts.dist_info}/sboms/buildkit-{target.tag}.cdx.json")
        record.write_text(backport_sbom(self._facts, self.changes), "utf-8")
        if not runtime:
            return None
        metadata = parse_metadata((self.dist_info / "METADATA").read_bytes())
        self._facts = replace(self._facts, metadata=metadata)
        self._beside.append(read_artifact(runtime.wheel))
        return runtime.wheel

    def pack(self, folder: Path) -> Path:
        """Write the tree into `folder`, as a wheel with the widest tag that it is fit for."""
        facts, tags = self._facts, self._compatible_tags()
        if tags != facts.name.platforms:
            new, old = ".".join(tags), ".".join(facts.name.platforms)
            file = f"{facts.dist_info}/WHEEL"
            self.changes.append(Change("tag", file, f"tag is {new} in place of {old}"))
        name = replace(facts.name, platforms=tags)
        self._file(f"{facts.dist_info}/WHEEL")
        rest = None if self._is_unpacked else facts
        pack(self._tree, facts.dist_info, name, packed := folder / str(name), rest)
        return packed

    def audit(self, packed: Path, compute: str | None = None) -> Report:
        """Return the audit of the packed wheel, or fail if a fault remains."""
        original = self._original.path
        report = audit_for([packed], self._target, self._provided, (), compute, self._beside)
        [audited] = report.artifacts
        # A plain linux tag excuses a missing library, but bundling it was the point.
        lacking = [each for each in audited.warnings if each.rule == "missing-library"]
        self._refuse(_renamed(each, packed, original) for each in audited.errors + lacking)
        return report

    def refuse_inherited_bugs(self) -> None:
        """Fail if the wheel counts on fixes to functions that the target's glibc lacks."""
        if self._is_backported or not (target := self._target):
            return
        faults = []
        for binary in without_unused(self._original.binaries, target):
            fixes = fixes_counted_on(self._original, binary)
            if names := [name for name, release in fixes.items() if target.is_older_than(release)]:
                message = f"calls {listing(names)}, which the glibc of {target.name} gets wrong"
                faults.append(finding("glibc-too-new", binary.path, message))
        self._refuse(faults)

    def _refuse(self, faults: Iterable[Finding]) -> None:
        if lines := [str(replace(each, fix=_fix_for(each, self.bundled))) for each in faults]:
            cause = "\n".join([f"{self._original.path.name} cannot be repaired:", *lines])
            raise CheckFailedError(cause, "No wheel was written.")

    def _file(self, member: str) -> Path:
        """Return a member's file in the tree. It is unpacked first, if the wheel has it."""
        (file := self._tree / member).parent.mkdir(parents=True, exist_ok=True)
        if member in self._facts.contents and not file.exists():
            unpack(self._original.path, self._tree, only=[member])
        return file

    def _as_it_lies(self) -> Artifact:
        """Return the facts of the wheel with the changes so far, without packing it."""
        original, folder = self._original, read_artifact(self._tree)
        binaries = [each for each in original.binaries if not (self._tree / each.path).exists()]
        binaries += (replace(b, location=installed_location(b.path)) for b in folder.binaries)
        binaries.sort(key=lambda each: each.path)
        damaged = original.damaged | folder.damaged
        return replace(original, binaries=tuple(binaries), damaged=damaged, wheel=self._facts)

    def _compatible_tags(self) -> tuple[str, ...]:
        """Return the platform tags. The tree is audited as it lies, to pack it only once."""
        original, target = self._original, self._target
        if not (binaries := without_unused(original.binaries)):
            return self._facts.name.platforms
        plain = f"linux_{target.arch if target else binaries[0].elf.machine}"
        # Compilers seldom record the level that they used, so the profile is the only evidence.
        if self._profile and self._profile.cpu in _UNCOMMON_CPU_LEVELS:
            return (plain,)
        [report] = judge(
            [self._as_it_lies()], target, self._provided, beside=self._beside
        ).artifacts
        if not report.tag or (target and not target.accepts_tag(report.tag)):
            return (plain,)
        # A backport avoids the bugs of the target's glibc, but not those of an older one.
        is_backported = self._is_backported and report.tag != plain
        return (target.tag if target and is_backported else report.tag,)


@dataclass
class _WheelPlacement:
    """Puts copies into PROJECT.libs under names that follow from their contents, as auditwheel."""

    unpacked: Callable[[str], Path]
    wheel: Wheel
    target: Target
    fixed_rpath: Sequence[str]

    def may_bundle(self, link: Link) -> bool:
        return not (LIBPYTHON.fullmatch(link.name) or target_library(link.name))

    def place(self, link: Link, origin: Path, elf: ElfFacts) -> Binary:
        folder = libraries_folder(self.wheel, link.requester)
        # A process holds one library of each soname, and another wheel may bring another build.
        stem, suffix, version = posixpath.basename(link.name).partition(".so")
        member = f"{folder}/{stem}-{file_digest(origin)[:8]}{suffix}{version}"
        return Binary(member, installed_location(member), elf)

    def can_reach(self, link: Link, library: Binary) -> bool:
        return in_site_packages(library) == in_site_packages(link.requester)

    def adapt(self, binary: Binary, edit: Edit) -> None:
        elf, target = binary.elf, self.target
        if elf.kind == "program" and elf.interpreter not in (None, target.interpreter):
            edit.interpreter = target.interpreter
        if target.libc == "musl" and "libc.so" in elf.needed:
            # musl answers to either name, but other tools know only Alpine's.
            arch = _ALPINE_ARCHES.get(elf.machine, elf.machine)
            edit.renamed["libc.so"] = f"libc.musl-{arch}.so.1"

    def file(self, member: str) -> Path:
        return self.unpacked(member)


def _required_wheels(wheel: Wheel, offered: Sequence[Path | Artifact]) -> list[Artifact]:
    """Read those of the `offered` wheels that this one requires, directly or not."""
    found: dict[Path, Artifact] = {}
    pending = [wheel]
    while pending:
        parent = pending.pop()
        # A requirement may name extras, as torch does of cuda-toolkit. The audit tells which.
        requires = parent.requires if parent is wheel else parent.requires | parent.extras
        for each in offered:
            path = each.path if isinstance(each, Artifact) else each
            if path not in found and normalised(WheelName.of(path).project) in requires:
                found[path] = each if isinstance(each, Artifact) else read_artifact(path)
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
    if fault.rule == "missing-library" and GLIBC_OWN_NAME.fullmatch(fault.library):
        return fault.fix
    if fault.file in origins and fault.rule != "missing-library":
        return f"this is a copy of {origins[fault.file]}; name a folder with the target's, with -L"
    return _BEYOND_REPAIR.get(fault.rule, fault.fallback or fault.fix)


def destination(original: Path, output: Path, name: str) -> Path:
    """Return the path of the repaired archive in `output`. Fail if that is the original."""
    result = output_folder(output) / name
    if result.exists() and result.samefile(original):
        kind = "wheel" if name.lower().endswith(".whl") else "jar"
        raise InputError(
            f"The repaired {kind} would replace {original}.", "Name another folder with -o."
        )
    return result


def unpack(wheel: Path, tree: Path, only: Iterable[str] | None = None) -> None:
    """Extract a wheel, or any zip archive, into `tree`: all of it, or `only` some members."""
    with open_zip(wheel) as archive:
        for name in archive.members if only is None else only:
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
            file.chmod(_mode(archive.members[name].external_attr >> 16))


def pack(
    tree: Path, dist_info: str, name: WheelName, wheel: Path, rest: Wheel | None = None
) -> None:
    """Write the tree as a wheel with the tags of `name`, and a new RECORD.

    The files of the wheel `rest` that the tree lacks are copied over, still compressed.
    """
    _retag(tree / dist_info / "WHEEL", name)
    record, checksums = f"{dist_info}/RECORD", rest.contents if rest else {}
    files = {path.relative_to(tree).as_posix() for path in tree.rglob("*") if path.is_file()}
    # A signature of the old RECORD is void.
    members = {*files, *checksums} - {record, f"{record}.jws", f"{record}.p7s"}
    table = io.StringIO()
    rows = csv.writer(table, lineterminator="\n")
    with (
        zipfile.ZipFile(wheel, "w") as archive,
        open_zip(rest.path) if rest else nullcontext() as source,
    ):
        # The metadata comes last, as the format recommends.
        for member in sorted(members, key=lambda name: (name.startswith(f"{dist_info}/"), name)):
            if source and member not in files:
                old = source.members[member]
                copy_entry(source, old, archive, _entry(member, old.external_attr >> 16))
                rows.writerow((member, checksums[member].digest, checksums[member].size))
            else:
                rows.writerow(add_file(archive, member, tree / member, _QUICK if rest else None))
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


def add_file(
    archive: zipfile.ZipFile, member: str, file: Path, level: int | None = None
) -> tuple[str, str, int]:
    """Add a file with a fixed time and mode, and return its row for RECORD."""
    status = file.stat()
    entry = _entry(member, status.st_mode)
    entry.file_size = status.st_size  # tells zipfile whether it needs ZIP64
    entry._compresslevel = level  # type: ignore[attr-defined]  # public from Python 3.13 on
    hasher = hashlib.sha256()
    with file.open("rb") as source, archive.open(entry, "w") as packed:
        while chunk := source.read(CHUNK_BYTES):
            hasher.update(chunk)
            packed.write(chunk)
    return member, record_digest("sha256", hasher.digest()), status.st_size


def copy_entry(
    source: Zip, old: zipfile.ZipInfo, archive: zipfile.ZipFile, new: zipfile.ZipInfo
) -> None:
    """Add an entry of another archive as `new`, without compressing it again.

    zipfile has no method for that, so this does the bookkeeping of its `mkdir`.
    """
    file = cast("IO[bytes]", archive.fp)
    new.compress_type, new.compress_size = old.compress_type, old.compress_size
    new.CRC, new.file_size, new.header_offset = old.CRC, old.file_size, file.tell()
    file.write(new.FileHeader())
    file.writelines(source.as_stored(old))
    archive.filelist.append(new)
    archive.start_dir = file.tell()


def _entry(member: str, mode: int) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(member, time.gmtime(max(source_date_epoch(), DEFAULT_EPOCH))[:6])
    entry.compress_type = zipfile.ZIP_DEFLATED
    entry.create_system = _UNIX
    entry.external_attr = (stat.S_IFREG | _mode(mode)) << 16
    return entry


def _mode(mode: int) -> int:
    return 0o755 if mode & 0o111 else 0o644
