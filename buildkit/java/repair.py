"""Repair a jar, and read and write the jars of a class path.

A bundled library is of use only if the jar's own code unpacks that library.
"""

import os
import posixpath
import re
import shlex
import shutil
import warnings
import zipfile
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from buildkit.audit import Finding, Report
from buildkit.audit import class_path as nd4j
from buildkit.audit.class_path import BACKPORT_FOLDER, ClassPath, binaries_for, is_from_backport
from buildkit.audit.run import judge, load_target
from buildkit.audit.selection import by_platform
from buildkit.audit.subject import Subject
from buildkit.audit.system_libraries import LIBSTDCXX
from buildkit.audit.target import Target
from buildkit.backport.cxx_runtime import get_cxx_runtime
from buildkit.backport.elf import Rewrite, rewrite_elf
from buildkit.backport.plan import describe, plan_backport
from buildkit.backport.symbols import replacement_library
from buildkit.binary.artifact import Artifact, Binary
from buildkit.binary.elf import read_elf
from buildkit.binary.facts import ElfFacts
from buildkit.binary.jar import JavaFacts, has_constant
from buildkit.binary.loader import Link
from buildkit.binary.read import read_artifact
from buildkit.binary.zips import open_zip
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError, InputError
from buildkit.core.files import decode_text, expand_home, output_folder, replacing
from buildkit.repair.plan import (
    NAME_ITS_FOLDER,
    Change,
    Edit,
    LibraryFinder,
    bundled_origins,
    repair_binaries,
)
from buildkit.repair.wheel import add_file, copy_entry, destination, unpack
from buildkit.target.load import load_profile
from buildkit.target.profile import Profile, ProfileRef

MANIFEST = "META-INF/MANIFEST.MF"
SUFFIXES = (".jar", ".war")
_SIGNATURE = re.compile(r"META-INF/[^/]+\.(?:SF|RSA|DSA|EC)", re.IGNORECASE)
_NESTED = re.compile(r"(?:BOOT|WEB)-INF/(?:classes/|lib/)")


@dataclass(frozen=True)
class RepairedJar:
    """The result of `repair_jar`."""

    jar: Path
    report: Report
    """The audit of the new jar."""
    details: tuple[Change, ...] = ()
    library_path: Path | None = None
    """The folder that LD_LIBRARY_PATH must name when Java starts, if the jar is backported."""

    @property
    def changes(self) -> tuple[str, ...]:
        """A line of text for each of the `details`."""
        return tuple(map(str, self.details))


def repair_jar(
    jar: Path,
    output: Path,
    *,
    profile: ProfileRef | None = None,
    class_path: Sequence[Path | str] = (),
    library_dirs: Sequence[Path] = (),
    provided: Sequence[str] = (),
    compute: str | None = None,
    backport: bool = True,
    context: Context | None = None,
) -> RepairedJar:
    """Bundle libraries, clean rpaths and backport, into a jar of the same name in `output`.

    `class_path` has the jars that it runs with. They may supply libraries, or hold its loader.
    """
    context, original = context or Context(), read_artifact(jar)
    result = destination(jar, output, jar.name)
    others = read_class_path(
        each for each in expand_class_path(class_path) if not each.samefile(jar)
    )
    target = _own_platform(original) if profile is None else load_target(profile)
    target = replace(target, gpus=target.gpus.replaced_by(compute)) if compute else target
    jars = [original, *others]
    binaries = [each for each in binaries_for(original, target, others) if "!/" not in each.path]
    subject = Subject(original, target, binaries, frozenset(provided), class_path=ClassPath(jars))
    loaded = None if profile is None else load_profile(profile)
    finder = LibraryFinder(target, library_dirs, context, loaded)
    with context.scratch() as scratch:
        placement = _JarPlacement(subject, scratch / "tree")
        changes = repair_binaries(subject, placement, finder)
        if backport and loaded:
            changes += _backport(context, loaded, subject, placement)
        for signature in copy_jar(jar, candidate := scratch / jar.name, placement.files):
            text = "removed, since it signed the old contents"
            changes.append(Change("signature", signature, text))
        repaired = replace(read_artifact(candidate), path=jar)  # a fault's fix names the original
        [audited, *_] = judge([repaired, *others], target, provided).artifacts
        fixes, copies = placement.fixes, bundled_origins(changes)
        if faults := [str(replace(it, fix=_fix_for(it, fixes, copies))) for it in audited.errors]:
            cause = "\n".join([f"{jar.name} cannot be repaired:", *faults])
            raise CheckFailedError(cause, "No jar was written.")
        with replacing(result) as unfinished:
            shutil.copyfile(candidate, unfinished)
            unfinished.chmod(unfinished.stat().st_mode | jar.stat().st_mode & 0o111)
    repaired, audited = replace(repaired, path=result), replace(audited, path=result)
    folder = result.absolute().with_name(f"buildkit-libs-{target.arch}")
    if not unpack_backport_libraries([repaired], target, folder):
        return RepairedJar(result, Report((audited,)), tuple(changes))
    setting = f"start Java with LD_LIBRARY_PATH={shlex.quote(str(folder))}"
    findings = (
        replace(f, fix=setting) if f.rule == "library-path" else f for f in audited.findings
    )
    report = Report((replace(audited, findings=tuple(findings)),))
    return RepairedJar(result, report, tuple(changes), folder)


def _backport(
    context: Context, profile: Profile, subject: Subject, placement: "_JarPlacement"
) -> list[Change]:
    """Rewrite the libraries that are too new for the target, and add those that they then need.

    No jar's code unpacks the added ones, and a JVM may load the system's libstdc++ before any jar's
    code runs. So they reach the JVM through LD_LIBRARY_PATH.
    """
    edited = {name: Binary(name, name, read_elf(file)) for name, file in placement.files.items()}
    binaries = tuple(({each.path: each for each in subject.binaries} | edited).values())
    artifact = replace(subject.artifact, binaries=binaries)
    plan = plan_backport(replace(subject, artifact=artifact, binaries=binaries))
    if plan.refusals:
        cause = "\n".join([f"{artifact.path.name} cannot be repaired:", *map(str, plan.refusals)])
        raise CheckFailedError(cause, "No jar was written.")
    changes, added = [], {}
    for binary, rewrite in plan.rewrites.items():
        if binary in plan.uses_replacements:
            library = replacement_library(context, profile)
            rewrite.needed.append(library.name)
            added[library.name] = library.read_bytes()
        if rewrite != Rewrite(list(binary.elf.needed)):
            rewrite_elf(placement.file(binary.path), rewrite)
            changes.append(Change("backported", binary.path, describe(binary.elf, rewrite)))
    if plan.uses_cxx_runtime:
        with open_zip(get_cxx_runtime(context, profile.arch).wheel) as wheel:
            members = (m for m in wheel.members if m.endswith(LIBSTDCXX) or "/licenses/" in m)
            added |= {posixpath.basename(member): wheel.read(member) for member in members}
    for name, content in added.items():
        placement.file(member := f"{BACKPORT_FOLDER}/{profile.arch}/{name}").write_bytes(content)
        changes.append(Change("backported", member, "added"))
    return changes


def unpack_backport_libraries(jars: Iterable[Artifact], target: Target, folder: Path) -> bool:
    """Write what backports have added to the jars into `folder`. Return whether there was any."""
    carried = {
        each.name: (jar.path, each.path)
        for jar in jars
        for each in jar.binaries
        if is_from_backport(each) and target.fits(each) and "!/" not in each.path
    }
    for name, (jar, member) in carried.items():
        with replacing(output_folder(folder) / name) as file:
            if jar.is_dir():
                shutil.copyfile(jar / member, file)
            else:
                with open_zip(jar) as archive:
                    file.write_bytes(archive.read(member))
    return bool(carried)


def _own_platform(jar: Artifact) -> Target:
    """Return the one platform that the jar has libraries for, or fail."""
    platforms = [target for target, _ in by_platform(jar.binaries)]
    if not platforms:
        raise InputError(f"{jar.path} has no native library for Linux.", "Name the jar that has.")
    if platforms[1:]:
        names = ", ".join(each.name for each in platforms)
        raise InputError(f"{jar.path} has libraries for {names}.", "Name one with --profile.")
    return platforms[0]


def _fix_for(fault: Finding, fixes: Mapping[tuple[str, str], str], copies: Container[str]) -> str:
    """Return what to do about a fault that the repair has left."""
    if "!/" in fault.file:
        return f"repair {fault.file.partition('!/')[0]} by itself, and pack this jar again"
    if fault.rule == "missing-library":
        # Where another jar has the library, the audit's own fix names that jar.
        return fault.fix if fault.dependency else fixes.get((fault.file, fault.library), fault.fix)
    if fault.file in copies:
        return "name a folder with a copy for the target, with -L"
    return fault.fix


class _JarPlacement:
    """Puts a copy beside the library that needs it, under the name that the jar's code unpacks."""

    fixed_rpath: Sequence[str] = ()

    def __init__(self, subject: Subject, tree: Path) -> None:
        self._subject, self._tree = subject, tree
        self.files: dict[str, Path] = {}
        """The jar's new and changed entries."""
        self.fixes: dict[tuple[str, str], str] = {}
        """By requester and needed name, what to do if that library is still missing."""

    def may_bundle(self, link: Link) -> bool:
        if "/" in link.name or self._subject.artifact.at(_beside_requester(link)):
            return False
        is_unpacked = self._is_unpacked(link)
        fix = NAME_ITS_FOLDER if is_unpacked else _not_unpacked(link.name, self._subject.class_path)
        self.fixes[link.requester.path, link.name] = fix
        return is_unpacked

    def place(self, link: Link, origin: Path, elf: ElfFacts) -> Binary:
        return Binary(member := _beside_requester(link), member, elf)

    def can_reach(self, link: Link, library: Binary) -> bool:
        """A library that lies elsewhere must be loaded first by the jar's code. The audit warns."""
        is_beside = "/" not in link.name and library.location == _beside_requester(link)
        return is_beside and self._is_unpacked(link)

    def adapt(self, binary: Binary, edit: Edit) -> None:
        if edit.search_path is not None:  # keep its kind of rpath, even if no entry survives
            edit.inheritable = not binary.elf.has_runpath

    def file(self, member: str) -> Path:
        if member not in self.files:
            self.files[member] = file = self._tree / member
            file.parent.mkdir(parents=True, exist_ok=True)
            with open_zip(self._subject.artifact.path) as archive, file.open("wb") as written:
                written.writelines(archive.chunks(member) if member in archive.members else ())
        return self.files[member]

    def _is_unpacked(self, link: Link) -> bool:
        """Whether a class names the library. Loaders unpack only the files that they name."""
        name, requester = link.name, link.requester
        if requester.path.startswith("org/nd4j/") and name in nd4j.PRELOADED_BY_ND4J:
            return True
        member = f"{requester.folder}/{name}"
        spellings = [name, member, f"/{member}"]
        if self._subject.class_path.find_class(nd4j.LOADER_CLASS):
            spellings.append(nd4j.preset_spelling(name))
        return any(has_constant(jar, spellings) for jar in self._loaders(requester))

    def _loaders(self, library: Binary) -> list[Path]:
        """Return the jars that may load a library: its own, and those with its Java package."""
        package = "/".join(library.folder.split("/")[:2])
        return [
            jar.path
            for jar in self._subject.class_path.jars
            if jar is self._subject.artifact
            or (jar.path.is_file() and any(n.startswith(f"{package}/") for n in jar.java.resources))
        ]


def _beside_requester(link: Link) -> str:
    return posixpath.normpath(f"{link.requester.folder}/{link.name}")


def _not_unpacked(name: str, jars: ClassPath) -> str:
    """Return the fix for a library that no class names."""
    has_classes = any(n.endswith(".class") for jar in jars.jars for n in jar.java.resources)
    if not has_classes:
        return "give the jar that has the classes with --class-path, to show what they unpack"
    option = shlex.join(["--provided", name])
    return (
        f"no class names {name}, so the jar's loader would not unpack a bundled copy. Install it "
        f"on the target or put it on LD_LIBRARY_PATH there, and pass {option}"
    )


def is_jar(path: Path | str) -> bool:
    return Path(path).suffix.lower() in SUFFIXES


def expand_class_path(texts: Iterable[Path | str]) -> list[Path]:
    """Return the entries of class paths, which may be joined by ':'.

    DIR/* stands for a folder's jars, as in Java. Here a plain DIR adds its jars too.
    """
    entries: list[Path] = []
    for text in texts:
        parts = [str(text)] if Path(text).exists() else filter(None, str(text).split(os.pathsep))
        for path in map(expand_home, parts):
            folder = path.parent if path.name == "*" else path
            if not folder.exists():
                raise InputError(f"{folder} does not exist.", "Correct the class path.")
            jars = sorted(each for each in folder.glob("*") if each.suffix.lower() == ".jar")
            has_classes = path.name != "*" and (not jars or any(path.rglob("*.class")))
            entries += [path, *jars] if has_classes else jars
    return entries


def with_manifests_class_paths(entries: Iterable[Path]) -> list[Path]:
    """Return the entries, and those that each jar's manifest adds, if they exist."""
    found = {each.resolve(): each for each in entries}
    for jar in (pending := list(found.values())):
        if jar.is_file():
            with open_zip(jar) as archive:
                raw = archive.read(MANIFEST) if MANIFEST in archive.members else b""
            lines = re.findall(r"(?im)^Class-Path: (.*)", decode_text(raw).replace("\n ", ""))
            for path in (jar.parent / unquote(each) for line in lines for each in line.split()):
                if path.exists() and path.resolve() not in found:
                    pending.append(found.setdefault(path.resolve(), path))
    return pending


def unnested(entries: Iterable[Path], scratch: Path) -> list[Path]:
    """Return the entries, with each Spring Boot jar or web archive unpacked into its parts."""
    found: list[Path] = []
    for number, entry in enumerate({each.resolve(): each for each in entries}.values()):
        if not (entry.is_file() and _has_nested(entry)):
            found.append(entry)
            continue
        unpack(entry, tree := scratch / str(number))
        found += [*tree.glob("*-INF/classes"), *sorted(tree.glob("*-INF/lib/*.jar"))]
    return found


def _has_nested(jar: Path) -> bool:
    with open_zip(jar) as archive:
        return any(map(_NESTED.match, archive.members))


def read_class_path(entries: Iterable[Path]) -> list[Artifact]:
    """Read each entry. A folder of classes counts as a jar."""
    return [
        _as_jar(each) if each.kind == "folder" else each for each in map(read_artifact, entries)
    ]


def _as_jar(folder: Artifact) -> Artifact:
    names = (each.relative_to(folder.path).as_posix() for each in folder.path.rglob("*"))
    return replace(folder, kind="jar", java=JavaFacts({name: name for name in names}))


def write_jar(jar: Path, files: Mapping[str, Path]) -> None:
    """Write a new jar of `files`, by their names in it. Equal files give equal bytes."""
    with zipfile.ZipFile(jar, "w") as archive:
        # A reader that streams finds the manifest only at the start.
        for name in sorted(files, key=lambda name: (name != MANIFEST, name)):
            add_file(archive, name, files[name])


def copy_jar(original: Path, jar: Path, changed: Mapping[str, Path]) -> Sequence[str]:
    """Copy a jar with `changed` entries, and return the signatures that this made it drop.

    The other entries keep their order and form.
    """
    with zipfile.ZipFile(original) as old, original.open("rb") as file:  # a launch script, if any
        jar.write_bytes(file.read(min((each.header_offset for each in old.infolist()), default=0)))
    with (
        zipfile.ZipFile(original) as old,
        open_zip(original) as source,
        zipfile.ZipFile(jar, "a") as new,
        warnings.catch_warnings(action="ignore"),  # of a repeated name, whose copies are all kept
    ):
        signatures = list(filter(_SIGNATURE.fullmatch, old.namelist())) if changed else []
        for entry in old.infolist():
            if entry.filename not in (*changed, *signatures):
                copy_entry(source, entry, new, _like(entry))
        for name in sorted(changed):
            add_file(new, name, changed[name])
    return signatures


def _like(entry: zipfile.ZipInfo) -> zipfile.ZipInfo:
    """Return a new entry with the same name, time, compression and mode."""
    copy = zipfile.ZipInfo(entry.filename, entry.date_time)
    copy.compress_type, copy.external_attr = entry.compress_type, entry.external_attr
    copy.file_size = entry.file_size  # tells zipfile whether it needs ZIP64
    return copy
