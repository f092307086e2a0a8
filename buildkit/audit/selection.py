"""Which targets an artifact is judged against, and which part of it is meant for each."""

from collections.abc import Sequence
from dataclasses import replace

from buildkit.audit.java.platforms import binaries_for, is_for_linux
from buildkit.audit.spares import libraries_lacking, modules_lacking, without_spares
from buildkit.audit.targets import Target, standard_target
from buildkit.binary import Artifact, Binary
from buildkit.targets.platforms import TAG_FAMILIES, LibcKind, parse_tag
from buildkit.targets.versions import Numbers

Part = tuple[Target, Sequence[Binary]]


def select(
    artifact: Artifact, profile: Target | None, others: Sequence[Artifact] = ()
) -> list[Part]:
    binaries = without_spares(artifact.binaries)
    if profile and artifact.kind == "jar":
        chosen = without_spares(binaries_for(artifact, profile, others))
        return [(profile, list(dict.fromkeys(chosen + _lacking(artifact, profile, others))))]
    if profile:
        return [(profile, without_spares(binaries, profile))]
    if artifact.wheel and (claimed := _claimed(artifact.wheel.name.platforms, binaries)):
        return [(target, without_spares(binaries, target)) for target in claimed]
    parts = by_platform(binaries)
    if artifact.kind == "jar" and parts:
        # Python's modules are used together, so some one platform must have them all.
        target, part = min(parts, key=lambda each: len(modules_lacking(artifact, each[0])))
        lacking = modules_lacking(artifact, target)
        return [(t, [*part, *lacking] if t is target else each) for t, each in parts]
    return parts


def _lacking(archive: Artifact, target: Target, others: Sequence[Artifact]) -> list[Binary]:
    """Return what a zip or a jar has only for other processors, or for another libc."""
    misfits = [
        each
        for each in without_spares(archive.binaries)
        if is_for_linux(each) and not (target.fits(each) or each.elf.is_extension_module)
    ]
    # Where a jar has some Python too, that does not load the libraries.
    is_python = archive.path.suffix.lower() == ".zip" and bool(archive.python_sources)
    libraries = libraries_lacking(misfits, target, [archive, *others], by_path=is_python)
    # Of a library's many copies, one for the right processor shows best what is wrong.
    near = {each.name for each in libraries if each.elf.machine == target.arch}
    nearest = [b for b in libraries if b.elf.machine == target.arch or b.name not in near]
    return modules_lacking(archive, target) + nearest


def by_platform(binaries: Sequence[Binary]) -> list[Part]:
    """Each Linux platform that the binaries were built for, as of today."""
    parts: list[Part] = []
    for machine in sorted({binary.elf.machine for binary in binaries}):
        built = [b for b in binaries if b.elf.machine == machine and b.elf.libc != "other"]
        for libc in _libcs(built):
            target = standard_target(libc, machine)
            if part := [binary for binary in built if target.fits(binary)]:
                parts.append((target, part))
    return parts


def _claimed(tags: Sequence[str], binaries: Sequence[Binary]) -> list[Target]:
    """Whatever holds for the oldest version of a libc holds for the later ones."""
    oldest: dict[tuple[LibcKind, str], Numbers] = {}
    plain = []
    for libc, arch, version in filter(None, map(parse_tag, tags)):
        if libc:
            oldest[libc, arch] = min(version, oldest.get((libc, arch), version))
        else:
            target = standard_target(_libcs(binaries)[0], arch)
            plain.append(replace(target, name=target.tag, is_fully_known=False))
    claimed = [standard_target(libc, arch, version) for (libc, arch), version in oldest.items()]
    return claimed + [t for t in plain if all(t.arch != other.arch for other in claimed)]


def _libcs(binaries: Sequence[Binary]) -> list[LibcKind]:
    used = {binary.elf.libc for binary in binaries}
    return [libc for libc in TAG_FAMILIES if libc in used] or ["glibc"]
