"""Is the archive itself in order: whole binaries, fitting tags and a true RECORD?"""

from collections.abc import Iterator, Sequence

from buildkit.audit.java.class_path import ClassPath
from buildkit.audit.report import Finding, finding, listing
from buildkit.audit.spares import library_stems, without_spares
from buildkit.audit.subject import Subject, repair_command
from buildkit.audit.targets import Target
from buildkit.binary import Artifact
from buildkit.binary.wheel import WheelFacts, normalised
from buildkit.targets.platforms import parse_tag

_RECORD_AND_SIGNATURES = ("RECORD", "RECORD.jws", "RECORD.p7s")


def check_packaging(
    artifact: Artifact, judged: Sequence[Subject], profile: Target | None, jars: ClassPath
) -> Iterator[Finding]:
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
    artifact: Artifact, wheel: WheelFacts, profile: Target | None, repair: str
) -> Iterator[Finding]:
    file = artifact.path.name
    platforms = wheel.name.platforms
    if set(wheel.tags) != set(wheel.name.tags):
        inside = listing(wheel.tags) or "no tag"
        message = f"is named {listing(wheel.name.tags)}, but its WHEEL file has {inside}"
        yield finding("wrong-tag", file, message, repair, "warning")

    foreign = [tag for tag in platforms if not parse_tag(tag)]
    binaries = without_spares(artifact.binaries)
    native = [b.path for b in binaries if b.elf.libc != "other" or "any" in foreign]
    # A wheel that has a library for each system chooses among them itself.
    serves_all = "any" in foreign and library_stems(native) & library_stems(
        artifact.foreign_libraries
    )
    if malformed := [tag for tag in foreign if "linux" in tag]:
        message = f"is tagged {listing(malformed)}, which is not a valid platform tag"
        yield finding("wrong-tag", file, message, repair)
    elif foreign and native and not profile and not serves_all:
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


def _metadata(wheel: WheelFacts) -> Iterator[Finding]:
    """Report a name or a version that differs from the file name's, as pip compares them."""
    file, project = f"{wheel.dist_info}/METADATA", normalised(wheel.name.project)
    name, version = wheel.stated_name, wheel.stated_version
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


def check_record(wheel: WheelFacts) -> Iterator[Finding]:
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
