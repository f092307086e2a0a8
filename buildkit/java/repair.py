"""Repairing a jar. A library is of use in it only if the jar's own code unpacks that library."""

import shlex
import shutil
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from buildkit.audit import Finding, Report
from buildkit.audit.jars import nd4j
from buildkit.audit.jars.class_path import ClassPath, binaries_for
from buildkit.audit.rules.layout import wants_executable_stack
from buildkit.audit.rules.libraries import bundled_copy, unmet_links
from buildkit.audit.run import judge, load_target
from buildkit.audit.selection import by_platform
from buildkit.audit.subject import Subject
from buildkit.audit.target import GPU_DRIVER, Target
from buildkit.binary import Artifact, Binary, read_artifact
from buildkit.binary.jar import has_constant
from buildkit.binary.loader import ORIGIN, Link, search_entries
from buildkit.binary.zips import open_zip
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError, InputError
from buildkit.core.files import output_folder, replacing
from buildkit.java.jar_files import copy_jar, expand_class_path, read_class_path
from buildkit.repair import patchelf
from buildkit.repair.plan import LibraryFinder, toolchain_runtime_folders
from buildkit.target.load import load_profile
from buildkit.target.profile import ProfileRef


@dataclass(frozen=True)
class RepairedJar:
    jar: Path
    report: Report
    """The audit of the new jar."""
    changes: tuple[str, ...] = ()


def repair_jar(
    jar: Path,
    output: Path,
    *,
    profile: ProfileRef | None = None,
    class_path: Sequence[Path | str] = (),
    library_dirs: Sequence[Path] = (),
    provided: Sequence[str] = (),
    compute: str | None = None,
    context: Context | None = None,
) -> RepairedJar:
    """Bundle libraries and clean rpaths, into a jar of the same name in `output`.

    `class_path` has the jars that it runs with. They may supply libraries, or hold its loader.
    """
    context, original = context or Context(), read_artifact(jar)
    result = output_folder(output) / jar.name
    if result.exists() and result.samefile(jar):
        raise InputError(f"The repaired jar would replace {jar}.", "Name another folder with -o.")
    others = read_class_path(
        each for each in expand_class_path(class_path) if not each.samefile(jar)
    )
    target = _own_platform(original) if profile is None else load_target(profile)
    target = replace(target, gpus=target.gpus.replaced_by(compute)) if compute else target
    jars = [original, *others]
    binaries = [each for each in binaries_for(original, target, others) if "!/" not in each.path]
    subject = Subject(original, target, binaries, frozenset(provided), class_path=ClassPath(jars))
    loaded = None if profile is None else load_profile(profile)
    runtimes = partial(toolchain_runtime_folders, context, loaded)
    with context.scratch() as scratch:
        mending = _Mending(subject, scratch / "tree", LibraryFinder(target, library_dirs, runtimes))
        mending.bundle()
        mending.edit()
        for signature in copy_jar(jar, candidate := scratch / jar.name, mending.files):
            mending.changes.append(f"{signature}: removed, since it signed the old contents")
        mended = replace(read_artifact(candidate), path=result)
        [audited, *_] = judge([mended, *others], target, provided).artifacts
        if faults := [str(mending.with_cure(each)) for each in audited.errors]:
            cause = "\n".join([f"{jar.name} cannot be repaired:", *faults])
            raise CheckFailedError(cause, "No jar was written.")
        with replacing(result) as unfinished:
            shutil.copyfile(candidate, unfinished)
            unfinished.chmod(unfinished.stat().st_mode | jar.stat().st_mode & 0o111)
    return RepairedJar(result, Report((audited,)), tuple(mending.changes))


def _own_platform(jar: Artifact) -> Target:
    platforms = [target for target, _ in by_platform(jar.binaries)]
    if not platforms:
        raise InputError(f"{jar.path} has no native library for Linux.", "Name the jar that has.")
    if platforms[1:]:
        names = ", ".join(each.name for each in platforms)
        raise InputError(f"{jar.path} has libraries for {names}.", "Name one with --profile.")
    return platforms[0]


class _Mending:
    def __init__(self, subject: Subject, tree: Path, finder: LibraryFinder) -> None:
        self._subject, self._tree, self._finder = subject, tree, finder
        self._with_neighbours: set[Binary] = set()
        self._copies: dict[str, Binary] = {}
        self._cures: dict[str, dict[str, str]] = defaultdict(dict)
        """For each file, what to do about each library that could not be bundled."""
        self.files: dict[str, Path] = {}
        """The jar's new and changed entries."""
        self.changes: list[str] = []

    def bundle(self) -> None:
        subject = self._subject
        pending = deque(unmet_links(subject))
        while pending:
            link = pending.popleft()
            name, requester = link.name, link.requester
            place = f"{requester.folder}/{name}".removeprefix("./")
            if GPU_DRIVER.fullmatch(name) or "/" in name:
                continue
            if place in self._copies or (subject.artifact.at(place) and self._is_unpacked(link)):
                self._with_neighbours.add(requester)
            elif bundled_copy(subject, link):
                continue  # the jar's code must load it first, as the audit warns
            elif not self._is_unpacked(link):
                self._cures[requester.path][name] = _not_unpacked(name, subject.class_path)
            elif found := self._finder.find(name, requester):
                origin, elf = found
                self._copies[place] = copy = Binary(place, place, elf)
                self._finder.origins[copy] = origin
                shutil.copyfile(origin, self._new_file(place))
                self._with_neighbours.add(requester)
                self.changes.append(f"{place}: bundled from {origin}")
                needs = (Link(copy, each, None, ()) for each in elf.needed)
                pending.extend(each for each in needs if self._is_lacking(each))
            else:
                cure = "name the folder that has it with -L, or pass --provided if the target does"
                self._cures[requester.path][name] = cure

    def edit(self) -> None:
        for binary in (*self._subject.native, *self._copies.values()):
            is_copy, elf = binary.path in self._copies, binary.elf
            own = [] if is_copy else list(filter(ORIGIN.match, search_entries(binary)))
            beside = binary in self._with_neighbours and not {"$ORIGIN", "$ORIGIN/"} & set(own)
            wanted, edit = [*own, *(["$ORIGIN"] if beside else [])], patchelf.Edit()
            if not elf.is_static and wanted != [*elf.rpath, *elf.runpath]:
                edit.search_path, edit.inheritable = wanted, not elf.has_runpath
            has_open_stack = elf.kind == "library" and wants_executable_stack(elf)
            if edit == patchelf.Edit() and not has_open_stack:
                continue
            file = self.files[binary.path] if is_copy else self._unpack(binary.path)
            edit.clear_stack = has_open_stack and not patchelf.may_execute_its_stack(file, elf)
            patchelf.apply(edit, file, binary.path)
            self.changes += [f"{binary.path}: {change}" for change in edit.describe()]

    def with_cure(self, fault: Finding) -> Finding:
        if "!/" in fault.file:
            inner = fault.file.partition("!/")[0]
            return replace(fault, fix=f"repair {inner} by itself, and pack this jar again")
        if fault.rule == "missing-library":
            cures = self._cures[fault.file].items()
            cure = next((cure for name, cure in cures if f"needs {name}" in fault.message), None)
            # Where another jar has the library, the audit names that jar.
            return replace(fault, fix=cure) if cure and "depend on" not in fault.fix else fault
        if fault.file in self._copies:
            return replace(fault, fix="name a folder with a copy for the target, with -L")
        return fault

    def _is_lacking(self, link: Link) -> bool:
        subject = self._subject
        return not (subject.target.has_library(link.name) or subject.comes_from_elsewhere(link))

    def _is_unpacked(self, link: Link) -> bool:
        """Loaders unpack the files that their code names, and no others."""
        name, requester = link.name, link.requester
        if requester.path.startswith("org/nd4j/") and name in nd4j.PRELOADED_BY_ND4J:
            return True
        place = f"{requester.folder}/{name}"
        spellings = [name, place, f"/{place}"]
        if self._subject.class_path.find_class(nd4j.LOADER_CLASS):
            spellings.append(nd4j.preset_spelling(name))
        return any(map(partial(_names_any, spellings), self._loaders(requester)))

    def _loaders(self, library: Binary) -> list[Path]:
        """The jar itself, and those with the classes beside which its libraries lie."""
        package = "/".join(library.folder.split("/")[:2])
        return [
            jar.path
            for jar in self._subject.class_path.jars
            if jar is self._subject.artifact
            or (jar.path.is_file() and any(n.startswith(f"{package}/") for n in jar.java.resources))
        ]

    def _new_file(self, name: str) -> Path:
        self.files[name] = file = self._tree / name
        file.parent.mkdir(parents=True, exist_ok=True)
        return file

    def _unpack(self, name: str) -> Path:
        with (
            open_zip(self._subject.artifact.path) as archive,
            self._new_file(name).open("wb") as file,
        ):
            file.writelines(archive.chunks(name))
        return self.files[name]


def _names_any(spellings: Sequence[str], jar: Path) -> bool:
    with open_zip(jar) as archive:
        return has_constant(archive, spellings)


def _not_unpacked(name: str, jars: ClassPath) -> str:
    has_classes = any(n.endswith(".class") for jar in jars.jars for n in jar.java.resources)
    if not has_classes:
        return "give the jar that has the classes with --class-path, to show what they unpack"
    option = shlex.join(["--provided", name])
    return (
        f"no class names {name}, so the jar's loader would not unpack a bundled copy. Install it "
        f"on the target or put it on LD_LIBRARY_PATH there, and pass {option}"
    )
