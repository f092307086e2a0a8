"""Repairing a wheel into a new file, which appears only once it has passed the audit."""

import shlex
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from buildkit.audit import Finding, Report, audit_paths
from buildkit.audit.auditing import judge, load_target
from buildkit.audit.rules.packaging import check_record
from buildkit.audit.selection import by_platform
from buildkit.audit.subject import Subject
from buildkit.audit.targets import Target
from buildkit.binary import Artifact, read_artifact
from buildkit.binary.wheel import WheelFacts, installed_location
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError, InputError
from buildkit.core.files import output_folder, replacing
from buildkit.repair import editing
from buildkit.repair.bundling import Bundler
from buildkit.repair.packing import pack, unpack
from buildkit.repair.planning import plan_edits
from buildkit.targets.loading import load_profile
from buildkit.targets.profile import ProfileRef

_UNCOMMON_CPU_LEVELS = ("x86-64-v3", "x86-64-v4")
_BEYOND_REPAIR = {
    "missing-library": "name the folder that has it with -L, or pass --provided if the target does",
    "unreachable-library": "install the binary and its library in the same part of the wheel",
    "executable-stack": "it may run code on its stack: rebuild it without nested functions, "
    "and with -Wl,-z,noexecstack",
}


@dataclass(frozen=True)
class Repaired:
    wheel: Path
    report: Report
    """The audit of the new wheel."""
    changes: tuple[str, ...] = ()


def repair_wheel(
    wheel: Path,
    output: Path,
    *,
    profile: ProfileRef | None = None,
    library_dirs: Sequence[Path] = (),
    provided: Sequence[str] = (),
    compute: str | None = None,
    amend: Callable[[Path, Mapping[str, Path]], None] | None = None,
    context: Context | None = None,
) -> Repaired:
    """Bundle libraries, clean rpaths, and write the true tag, into a new wheel in `output`.

    Libraries are sought in `library_dirs`, then in the binary's absolute rpaths, and nowhere else.
    `amend` may add files to the unpacked .dist-info folder. It is also told where each bundled
    library came from. `compute` names the target's GPUs, in place of the profile's.
    """
    context = context or Context()
    target = None if profile is None else load_target(profile)
    loaded = None if profile is None else load_profile(profile)
    fixed_folders = loaded.libc.rpath if loaded else ()
    artifact = read_artifact(wheel)
    if not (facts := artifact.wheel):
        raise InputError(f"{wheel} is not a wheel.", "Only .whl files can be repaired.")
    if facts.foreign_libraries and not artifact.binaries:
        raise InputError(
            f"{wheel} is built for macOS or Windows.", "buildkit repairs only wheels for Linux."
        )
    with context.scratch() as scratch:
        tree = scratch / "tree"
        unpack(wheel, tree)
        changes = [
            f"{each.file}: rewritten; the old one {each.message}" for each in check_record(facts)
        ]
        origins: dict[str, Path] = {}
        if built_for := target or _own_platform(artifact):
            subject = Subject(artifact, built_for, artifact.binaries, frozenset(provided))
            bundler = Bundler(tree, facts, built_for, library_dirs)
            changes += _mend(subject, tree, bundler, fixed_folders)
            origins = {copy.path: origin for copy, origin in bundler.origins.items()}
        if amend:
            amend(tree / facts.dist_info, origins)

        # Compilers seldom record the level that they used, so the profile is the only evidence.
        if loaded and loaded.cpu in _UNCOMMON_CPU_LEVELS and artifact.binaries:
            tags: tuple[str, ...] = (f"linux_{loaded.arch}",)
        else:
            tags = _true_tags(artifact, facts, tree, target, provided)
        if tags != facts.name.platforms:
            new, old = ".".join(tags), ".".join(facts.name.platforms)
            changes.append(f"{facts.dist_info}/WHEEL: tag is {new} in place of {old}")
        name = replace(facts.name, platforms=tags)
        candidate = scratch / str(name)
        pack(tree, facts.dist_info, name, candidate)
        [audited] = audit_paths(
            [candidate], profile=profile, provided=provided, compute=compute
        ).artifacts
        # A plain linux tag excuses a missing library, but bundling it was the point.
        lacking = [each for each in audited.warnings if each.rule == "missing-library"]
        faults = (_renamed(each, candidate, wheel) for each in audited.errors + lacking)
        _refuse(wheel, faults, origins)
        result = _publish(candidate, wheel, output)

    findings = tuple(_renamed(each, candidate, result) for each in audited.findings)
    report = Report((replace(audited, path=result, findings=findings),))
    return Repaired(result, report, tuple(changes))


def _own_platform(artifact: Artifact) -> Target | None:
    platforms = [target for target, _ in by_platform(artifact.binaries)]
    if len(platforms) > 1:
        raise CheckFailedError(
            f"{artifact.path} mixes binaries for {' and '.join(t.name for t in platforms)}.",
            "Build a wheel for each platform.",
        )
    return platforms[0] if platforms else None


def _mend(
    subject: Subject, tree: Path, bundler: Bundler, fixed_folders: Sequence[str]
) -> list[str]:
    edits = plan_edits(subject, tree, bundler, fixed_folders)
    changes = [f"{copy.path}: bundled from {origin}" for copy, origin in bundler.origins.items()]
    for binary, edit in edits.items():
        editing.apply(edit, tree / binary.path, binary.path)
        changes += [f"{binary.path}: {change}" for change in edit.describe()]
    return changes


def _true_tags(
    original: Artifact,
    facts: WheelFacts,
    tree: Path,
    target: Target | None,
    provided: Sequence[str],
) -> tuple[str, ...]:
    """Judge the mended tree as it will be installed, to spare packing it twice."""
    if not original.binaries:
        return facts.name.platforms
    folder = read_artifact(tree)
    installed = tuple(replace(b, location=installed_location(b.path)) for b in folder.binaries)
    mended = replace(original, binaries=installed, damaged=folder.damaged)
    tag = judge([mended], target, provided).artifacts[0].tag
    if tag and (target is None or target.accepts_tag(tag)):
        return (tag,)
    return (f"linux_{target.arch if target else original.binaries[0].elf.machine}",)


def _renamed(finding: Finding, old: Path, new: Path) -> Finding:
    """The fix must name a wheel that the user has, not the scratch copy that was audited."""
    return replace(finding, fix=finding.fix.replace(shlex.quote(str(old)), shlex.quote(str(new))))


def _cure(fault: Finding, origins: Mapping[str, Path]) -> str:
    if fault.file in origins and fault.rule != "missing-library":
        return f"this is a copy of {origins[fault.file]}; name a folder with the target's, with -L"
    return _BEYOND_REPAIR.get(fault.rule, fault.fix)


def _refuse(wheel: Path, faults: Iterable[Finding], origins: Mapping[str, Path]) -> None:
    lines = [str(replace(each, fix=_cure(each, origins))) for each in faults]
    if lines:
        raise CheckFailedError(
            "\n".join([f"{wheel.name} cannot be repaired:", *lines]), "No wheel was written."
        )


def _publish(candidate: Path, original: Path, output: Path) -> Path:
    result = output_folder(output) / candidate.name
    if result.exists() and result.samefile(original):
        raise InputError(
            f"The repaired wheel would replace {original}.", "Name another folder with -o."
        )
    with replacing(result) as partial:
        shutil.copyfile(candidate, partial)
    return result
