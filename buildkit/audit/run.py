"""Run an audit: read the inputs, apply every rule, and work out each input's compatible tag."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from buildkit.audit.class_path import ClassPath
from buildkit.audit.findings import SEVERITIES, Finding, all_rules, audit_rules
from buildkit.audit.pythons import Python
from buildkit.audit.report import ArtifactReport, Report
from buildkit.audit.rules import CHECKS, TAG_CHECKS
from buildkit.audit.rules.clashes import file_clashes, openmp_runtimes, soname_clashes
from buildkit.audit.rules.libraries import unmet_links
from buildkit.audit.rules.machine import MUSL_WITH_RELR
from buildkit.audit.rules.modules import allowed_numpy, check_numpy
from buildkit.audit.rules.nd4j import check_class_path, is_covered_by
from buildkit.audit.rules.packaging import check_contents, check_packaging
from buildkit.audit.rules.versions import fixes_counted_on
from buildkit.audit.selection import by_platform, select
from buildkit.audit.subject import Subject
from buildkit.audit.target import Gpus, Target, profile_target, standard_target
from buildkit.binary.artifact import Artifact, Binary
from buildkit.binary.read import archives_in, read_artifact
from buildkit.core.errors import InputError, suggest
from buildkit.core.versions import Numbers, newest_version, version_key
from buildkit.target.platforms import DISTRIBUTIONS, parse_tag, policies

if TYPE_CHECKING:
    from buildkit.target.profile import ProfileRef

_PYTHON_PROGRAM = re.compile(r"(.+)/bin/python3\.\d+t?")
_USUAL_MUSL = (1, 2)
_DISTRIBUTION_ARCHES = ("x86_64", "aarch64")


def audit_paths(
    paths: Sequence[Path | str],
    *,
    profile: "ProfileRef | None" = None,
    provided: Sequence[str] = (),
    ignore: Sequence[str] = (),
    compute: str | None = None,
    python: str | None = None,
) -> Report:
    """Audit wheels, jars, folders and ELF files against `profile`, or else their own tags.

    `provided` names libraries that the target is known to have; `ignore` names rules.
    `compute` names the target's GPUs, and `python` its Python, in place of the profile's.
    """
    ignored = {_rule_name(name) for name in ignore}
    if python and profile is None:
        raise InputError("A Python was named without a profile.", "Add --profile.")
    target = None if profile is None else load_target(profile, python)
    return audit_for(paths, target, provided, ignored, compute)


def audit_for(
    paths: Sequence[Path | str],
    target: Target | None,
    provided: Collection[str],
    ignored: Collection[str] = (),
    compute: str | None = None,
    beside: Sequence[Artifact] = (),
) -> Report:
    """Read the paths and audit them against a target that is already loaded."""
    gpus = target.gpus if target else Gpus()
    if compute is not None:
        gpus = gpus.replaced_by(compute)
    kernel_paths = needs_kernel_paths(target)
    artifacts = [a for path in dict.fromkeys(map(Path, paths)) for a in _read(path, kernel_paths)]
    return judge(artifacts, target, provided, ignored, gpus, beside)


def needs_kernel_paths(target: Target | None) -> bool:
    """Return whether the target lacks paths of /proc or /sys. Searching for those is slow."""
    limits = target.limits if target else None
    return limits is not None and (
        limits.proc is not None or limits.sys is not None or not limits.sysfs
    )


def judge(
    artifacts: Sequence[Artifact],
    target: Target | None,
    provided: Collection[str] = (),
    ignored: Collection[str] = (),
    gpus: Gpus | None = None,
    beside: Sequence[Artifact] = (),
) -> Report:
    """Apply the rules to artifacts that are already read.

    `gpus` replace those of every target. The wheels `beside` the artifacts may supply libraries,
    and are not audited themselves.
    """
    jars, inputs = ClassPath(artifacts), [*artifacts, *beside]

    def subjects_of(artifact: Artifact) -> Iterator[Subject]:
        known = frozenset(provided) | artifact.on_library_path
        for platform, binaries in select(artifact, target, artifacts):
            platform = replace(platform, gpus=gpus or platform.gpus)
            yield Subject(artifact, platform, binaries, known, inputs, class_path=jars)

    subjects = [list(subjects_of(artifact)) for artifact in artifacts]
    everything = [subject for group in subjects for subject in group]
    java = check_class_path(jars, target)
    across = java, openmp_runtimes(everything), soname_clashes(everything), file_clashes(artifacts)
    reports = []
    for artifact, group in zip(artifacts, subjects, strict=True):
        contents = check_contents(artifact, artifacts, target)
        findings = [
            *(each for subject in group for check in CHECKS for each in check(subject)),
            *(each for each in contents if not is_covered_by(each, java)),
            *check_packaging(artifact, group, target, jars),
            *check_numpy(artifact, artifacts),
            *(each for by_path in across for each in by_path.get(artifact.path, ())),
        ]
        reports.append(_report(artifact, group, (f for f in findings if f.rule not in ignored)))
    return Report(tuple(reports))


def load_target(profile: "ProfileRef", python: str | None = None) -> Target:
    """Return the target that a profile describes, with another Python if one is named."""
    from buildkit.target.load import load_profile

    loaded = load_profile(profile)
    target = profile_target(
        loaded, str(profile) if isinstance(profile, str | Path) else loaded.name
    )
    if python is None:
        return target
    if not (named := Python.named(python)):
        raise InputError(f"'{python}' is not a Python 3 version.", "Write it like 3.12 or 3.14t.")
    return replace(target, python=named)


def _rule_name(name: str) -> str:
    """Return a rule's name in its standard spelling, or fail if there is no such rule."""
    spelling = name.lower().replace("_", "-")
    if spelling not in audit_rules():
        raise InputError(f"There is no rule '{name}'.", suggest(spelling, audit_rules()))
    return spelling


def _read(path: Path, kernel_paths: bool) -> list[Artifact]:
    """Read one input. The wheels and jars in a folder become artifacts of their own."""
    artifact = _read_as_run(path, kernel_paths)
    archives = archives_in(path) if artifact.kind == "folder" else []
    found = [read_artifact(archive, kernel_paths=kernel_paths) for archive in archives]
    has_code = artifact.binaries or artifact.damaged or artifact.lfs_pointers
    if artifact.kind != "folder" or has_code or (artifact.foreign_libraries and not found):
        return [artifact, *found]
    if not found:
        raise InputError(f"{path} holds no wheel, jar or ELF file.", "Check the path.")
    return found


def _read_as_run(path: Path, kernel_paths: bool) -> Artifact:
    """Read a file or folder. A bundle, or the root/ in one, gets the library path of a run."""
    folder = path.resolve()
    top = folder.parent if folder.name == "root" else folder
    if not (os.path.isdir(folder) and os.path.isfile(top / "bundle.json")):  # noqa: PTH112, PTH113
        return read_artifact(path, kernel_paths=kernel_paths)
    # Gramine's lib64 has the target's own libc, and Python's lib/ is on LD_LIBRARY_PATH.
    artifact = read_artifact(path, kernel_paths=kernel_paths, skip=top / "root/lib64")
    pythons = filter(None, (_PYTHON_PROGRAM.fullmatch(it.location) for it in artifact.binaries))
    offered = (file.name for each in pythons for file in (folder / each[1]).glob("lib/*.so*"))
    return replace(artifact, on_library_path=frozenset(offered))


def _report(
    artifact: Artifact, subjects: Sequence[Subject], findings: Iterable[Finding]
) -> ArtifactReport:
    ordered = sorted(dict.fromkeys(findings), key=lambda f: (SEVERITIES.index(f.severity), f.file))
    tag = _lowest_compatible_tag(artifact, subjects)
    runs = all(f.severity != "error" or all_rules()[f.rule].loads for f in ordered)
    return ArtifactReport(
        path=artifact.path,
        targets=tuple(dict.fromkeys(subject.target.name for subject in subjects)),
        tag=tag,
        runs_on=_distributions(tag, artifact.binaries) if runs else (),
        binaries=artifact.binaries,
        findings=tuple(ordered),
        loads=tuple({each.root: each for s in subjects for each in s.loads}.values()),
        unmet=frozenset((k.requester, k.name) for s in subjects for k in unmet_links(s)),
        numpy=allowed_numpy(artifact.binaries),
    )


def _lowest_compatible_tag(artifact: Artifact, judged: Sequence[Subject]) -> str | None:
    """Return the most widely usable platform tag that the binaries satisfy.

    That is "any" for a pure wheel, and None for a mix of platforms.
    """
    binaries = list(dict.fromkeys(b for subject in judged for b in subject.binaries))
    if not binaries:
        wheel = artifact.wheel
        has_code = artifact.binaries or artifact.damaged or artifact.foreign_libraries
        is_pure = wheel and not (has_code or artifact.lfs_pointers)
        return "any" if is_pure else None
    parts = by_platform(binaries)
    if len(parts) != 1 or len(parts[0][1]) != len(binaries):
        return None
    newest, _ = parts[0]
    if not any(binary.elf.libc for binary in binaries):  # static files suit the libc at hand
        newest = standard_target(judged[0].target.libc, newest.arch)
    base = replace(judged[0], target=newest, binaries=binaries)
    for version in _versions_to_try(newest, binaries, judged):
        target = standard_target(newest.libc, newest.arch, version)
        subject = replace(base, target=target, known_loads=base.loads)
        if not any(each.severity == "error" for check in TAG_CHECKS for each in check(subject)):
            return target.tag
    return newest.tag


def _distributions(tag: str | None, binaries: Sequence[Binary]) -> tuple[str, ...]:
    """Return the well-known distributions that a tag covers."""
    libc, arch, version = parse_tag(tag or "") or (None, "", ())
    if libc is None or arch not in _DISTRIBUTION_ARCHES:
        return ()
    if libc == "musl" and any(binary.elf.packed_relocations for binary in binaries):
        version = MUSL_WITH_RELR
    return tuple(name for name, has in DISTRIBUTIONS[libc].items() if has >= version)


def _versions_to_try(
    newest: Target, binaries: Sequence[Binary], judged: Sequence[Subject]
) -> list[Numbers]:
    """Return the libc versions that the tag could name, oldest first."""
    known = [policy.libc_version for policy in policies(newest.libc, newest.arch)]
    if newest.libc == "musl":
        # musl has no symbol versions, so go below 1.2 only where the tag or profile already does.
        claimed = (s.target.version[:2] for s in judged if s.target.libc == "musl")
        floor = min([_USUAL_MUSL, *filter(None, claimed)])
        return [version for version in known if version >= floor]
    needs = (need.version for binary in binaries for need in binary.elf.version_needs)
    needed = version_key(newest_version("GLIBC", needs) or "")[:2]
    versions = [*known, needed] if known and needed > known[-1] else known
    fixes = (fixes_counted_on(judged[0].artifact, binary).values() for binary in binaries)
    floor = max((release for releases in fixes for release in releases), default=())
    return sorted({max(version, floor) for version in versions})
