"""Check the archive itself: its tags, METADATA and RECORD, and that it has its native code."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from buildkit.audit.class_path import ClassPath
from buildkit.audit.findings import Finding, Severity, finding, listing
from buildkit.audit.selection import is_sample, library_stems, module_path, without_unused
from buildkit.audit.subject import Subject, repair_command
from buildkit.audit.target import Target
from buildkit.binary.artifact import Artifact
from buildkit.binary.read import ARCHIVES
from buildkit.binary.scan import LIBRARY_NAME
from buildkit.binary.wheel import Wheel, normalised
from buildkit.target.platforms import parse_tag

_RECORD_AND_SIGNATURES = ("RECORD", "RECORD.jws", "RECORD.p7s")

_MODULE_SUFFIXES = (".so", ".pyd")
_PROGRAM_FOLDER = re.compile(r"(^|/)(bin|[^/]+\.data/scripts)/[^/.]+$")
# What only Windows or macOS has a use for, so that no copy for Linux is to be expected.
_FOR_ONE_SYSTEM = re.compile(
    r"kqueue|fsevent|cocoa|appkit|resolver_dns|^(lib)?(win|msvc|vcruntime|vcomp|ucrt|api-ms-|d3d)",
    re.IGNORECASE,
)


def check_packaging(
    artifact: Artifact, judged: Sequence[Subject], profile: Target | None, jars: ClassPath
) -> Iterator[Finding]:
    """Check a wheel's tags, METADATA and RECORD, and note what was not audited."""
    seen = {binary for subject in judged for binary in subject.binaries}
    if skipped := [binary.path for binary in artifact.binaries if binary not in seen]:
        message = f"has binaries for other platforms, or as test data: {listing(skipped, 3)}"
        yield finding("not-examined", artifact.path.name, message)
    was_examined = artifact.kind == "wheel" or (artifact.kind == "jar" and jars.is_assembled)
    if not (was_examined or artifact.binaries or artifact.damaged or artifact.lfs_pointers):
        message = "has no ELF program or library for a processor"
        yield finding(
            "not-examined", artifact.path.name, message, "check that it is the right file"
        )
    if wheel := artifact.wheel:
        provided = judged[0].provided if judged else ()
        repair = repair_command(artifact.path, profile.profile if profile else None, provided)
        yield from _tags(artifact, wheel, profile, repair)
        yield from _metadata(wheel)
        yield from check_record(wheel)
        if inner := [name for name in wheel.contents if name.lower().endswith(".jar")]:
            message = f"holds jars, whose libraries Python does not load: {listing(inner, 3)}"
            yield finding("not-examined", artifact.path.name, message, "unpack and audit them")


def _tags(
    artifact: Artifact, wheel: Wheel, profile: Target | None, repair: str
) -> Iterator[Finding]:
    """Report tags that contradict the WHEEL file, the binaries or the profile."""
    file = artifact.path.name
    platforms = wheel.name.platforms
    if set(wheel.tags) != set(wheel.name.tags):
        inside = listing(wheel.tags) or "no tag"
        message = f"is named {listing(wheel.name.tags)}, but its WHEEL file has {inside}"
        yield finding("wrong-tag", file, message, repair, "warning")

    foreign = [tag for tag in platforms if not parse_tag(tag)]
    binaries = without_unused(artifact.binaries)
    native = [b.path for b in binaries if b.elf.libc != "other" or "any" in foreign]
    # A wheel that has a library for each system chooses among them itself.
    has_every_system = "any" in foreign and library_stems(native) & library_stems(
        artifact.foreign_libraries
    )
    if malformed := [tag for tag in foreign if "linux" in tag]:
        message = f"is tagged {listing(malformed)}, which is not a valid platform tag"
        yield finding("wrong-tag", file, message, repair)
    elif foreign and native and not profile and not has_every_system:
        message = f"is tagged {listing(foreign)}, but holds ELF binaries: {native[0]}"
        yield finding("wrong-tag", file, message, repair)
    elif artifact.foreign_libraries and not artifact.binaries and not foreign:
        libraries = listing(artifact.foreign_libraries, 3)
        message = (
            f"is tagged for Linux, but its only libraries are for macOS or Windows: {libraries}"
        )
        yield finding("wrong-tag", file, message, "rebuild it on Linux")
    elif foreign and "any" not in foreign and not profile:
        yield finding("not-examined", file, f"is for {listing(foreign)}, and only Linux is judged")
    if profile and not any(profile.accepts_tag(tag) for tag in platforms):
        message = f"is tagged {listing(platforms)}, which pip refuses on {profile.name}"
        if artifact.binaries:  # the other rules say whether they would work all the same
            yield finding("wrong-tag", file, message, repair, "warning")
        else:
            yield finding("wrong-tag", file, message, f"get the wheel for {profile.tag}")
    if profile and profile.python and not profile.python.accepts(wheel):
        tags = f"{wheel.name.python}-{wheel.name.abi}"
        message = (
            f"is tagged {tags}, which pip refuses on {profile.name} with Python {profile.python}"
        )
        yield finding("wrong-tag", file, message, f"get or build it for Python {profile.python}")


def _metadata(wheel: Wheel) -> Iterator[Finding]:
    """Report a name or a version that differs from the file name's, as pip compares them."""
    file, project = f"{wheel.dist_info}/METADATA", wheel.project
    name, version = wheel.metadata.name, wheel.metadata.version
    if normalised(name) != project:
        stated = f"the name {name}" if name else "no name"
        fault = f"has {stated}, but the file is named for {wheel.name.project}"
    elif not _is_same_version(version, wheel.name.release):
        stated = f"the version {version}" if version else "no version"
        fault = f"has {stated}, but the file is named for {wheel.name.release}"
    elif not normalised(wheel.dist_info).startswith(project):
        fault = f"is in a folder that is not named for {wheel.name.project}"
    else:
        return
    yield finding("wrong-metadata", file, f"{fault}, so pip refuses the wheel")


def _is_same_version(stated: str, in_file_name: str) -> bool:
    if stated == in_file_name:
        return True
    from packaging.utils import canonicalize_version  # slow, and seldom needed

    return canonicalize_version(stated) == canonicalize_version(in_file_name.replace("_", "-"))


def check_record(wheel: Wheel) -> Iterator[Finding]:
    """Report where RECORD and the wheel's files disagree."""
    file = f"{wheel.dist_info}/RECORD"
    if wheel.record is None:
        yield finding("wrong-record", file, "is missing, empty, or not a table of three columns")
        return
    exempt = {f"{wheel.dist_info}/{name}" for name in _RECORD_AND_SIGNATURES}
    listed = {name for name in wheel.record if not name.endswith("/")} - exempt
    present = wheel.contents.keys() - exempt
    changed = [
        name
        for name in listed & present
        if wheel.record[name].digest != wheel.contents[name].digest
        or wheel.record[name].size not in ("", wheel.contents[name].size)
    ]
    for fault, names in (
        ("has a wrong or weak hash, or a wrong size, for", changed),
        ("does not list", present - listed),
        ("lists files that the wheel lacks:", listed - present),
    ):
        if names:
            yield finding("wrong-record", file, f"{fault} {listing(names)}")


def check_contents(
    artifact: Artifact, inputs: Sequence[Artifact], profile: Target | None
) -> Iterator[Finding]:
    """Report native code that is damaged, absent, or only for macOS or Windows."""
    for file, why in artifact.damaged.items():
        severity: Severity = "warning" if is_sample(file) else "error"
        yield finding("damaged-elf", file, f"cannot be loaded: {why}", None, severity)
    yield from _lfs_pointers(artifact)
    if artifact.wheel:
        yield from _platform_wheel(artifact)
    elif profile or artifact.binaries:
        yield from _foreign_modules(artifact)
    if profile and not artifact.wheel:
        yield from _foreign_libraries(artifact, inputs, profile)


def run_bits(subject: Subject) -> Iterator[Finding]:
    """Report programs that are packed without their executable bit."""
    for binary in subject.native:
        if binary.elf.kind != "program" or binary.is_executable or LIBRARY_NAME.search(binary.name):
            continue
        fix = subject.repair_or("chmod +x it, and pack it with a tool that keeps modes")
        message = "is a program without its run bit, so starting it gives 'Permission denied'"
        if subject.artifact.wheel and binary.folder == "bin":
            yield finding("not-executable", binary.path, f"{message} after pip", fix, "error")
        else:
            yield finding("not-executable", binary.path, f"{message} until it is set", fix)


def _lfs_pointers(artifact: Artifact) -> Iterator[Finding]:
    for file in artifact.lfs_pointers:
        is_code = (
            LIBRARY_NAME.search(file)
            or file.lower().endswith(ARCHIVES)
            or _PROGRAM_FOLDER.search(file)
        )
        is_vital = artifact.kind == "file" or (is_code and not is_sample(file))
        message = "is a Git LFS pointer, and not the file that it stands for"
        yield finding("lfs-pointer", file, message, None, "error" if is_vital else "warning")


def _platform_wheel(artifact: Artifact) -> Iterator[Finding]:
    """Check that a wheel with a Linux tag has native code for Linux."""
    if not (artifact.wheel and any(map(parse_tag, artifact.wheel.name.platforms))):
        return
    name = artifact.wheel.name
    if artifact.binaries:
        yield from _foreign_modules(artifact)
    elif not (
        artifact.damaged
        or artifact.lfs_pointers
        or artifact.foreign_libraries
        or artifact.has_object_code
        or any(each.lower().endswith(ARCHIVES) for each in artifact.wheel.contents)
    ):
        message = f"is tagged for {listing(name.platforms, 2)}, but holds no program or library"
        yield finding("no-binary", artifact.path.name, message)


def _foreign_modules(artifact: Artifact) -> Iterator[Finding]:
    """Report extension modules for macOS or Windows that have no copy for Linux.

    Python on Linux opens a macOS module named NAME.so, and ignores a Windows one.
    """
    available = {
        module_path(each)
        for each in (*(b.path for b in artifact.binaries), *artifact.python_sources)
    }
    stems = library_stems(binary.path for binary in artifact.binaries)
    for file in artifact.foreign_libraries:
        if not file.endswith(_MODULE_SUFFIXES) or is_sample(file) or module_path(file) in available:
            continue
        # A jar has a folder for each system, and a wheel for Linux may support Windows too.
        is_elsewhere = not _is_in_a_package(file, artifact) and library_stems([file]) <= stems
        is_extra = file.endswith(".pyd") and (
            artifact.wheel or _FOR_ONE_SYSTEM.search(posixpath.basename(file))
        )
        if not is_elsewhere and not is_extra:
            message = f"is built for {_system(file)}, and there is no copy for Linux"
            fix = "install or build it on Linux; from elsewhere, give pip a manylinux --platform"
            yield finding("wrong-system", file, message, fix)


def _foreign_libraries(
    artifact: Artifact, inputs: Sequence[Artifact], profile: Target
) -> Iterator[Finding]:
    """Report libraries for macOS or Windows of which no input has a copy for Linux.

    The libraries of one folder go together: one copy for Linux excuses the helpers beside it.
    """
    on_linux = library_stems(
        path for each in inputs for path in (*(b.path for b in each.binaries), *each.damaged)
    )
    folders: dict[str, list[str]] = defaultdict(list)
    for file in artifact.foreign_libraries:
        if not file.endswith(_MODULE_SUFFIXES) and not is_sample(file):
            folders[posixpath.dirname(file)].append(file)
    for files in folders.values():
        if on_linux.isdisjoint(library_stems(files)):
            for file in (f for f in files if not _FOR_ONE_SYSTEM.search(posixpath.basename(f))):
                message = f"is built for {_system(file)}, and no input has a copy for Linux"
                fix = f"use a build that has this library for Linux on {profile.arch}"
                yield finding("wrong-system", file, message, fix)


def _is_in_a_package(file: str, artifact: Artifact) -> bool:
    return posixpath.join(posixpath.dirname(file), "__init__.py") in artifact.python_sources


def _system(file: str) -> str:
    return "Windows" if file.endswith((".dll", ".pyd")) else "macOS"
