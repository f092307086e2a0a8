"""The most widely usable platform tag that is true, and the distributions that it covers."""

from collections.abc import Sequence
from dataclasses import replace

from buildkit.audit.rules import TAG_CHECKS
from buildkit.audit.selection import by_platform
from buildkit.audit.subject import Subject
from buildkit.audit.targets import Target, standard_target
from buildkit.binary import Artifact, Binary
from buildkit.targets.distributions import DISTRIBUTIONS
from buildkit.targets.platforms import parse_tag
from buildkit.targets.policy import policies
from buildkit.targets.versions import Numbers, newest_version, version_key

_USUAL_MUSL = (1, 2)
_DISTRIBUTION_ARCHES = ("x86_64", "aarch64")
_RELR_MUSL = (1, 2, 4)


def lowest_true_tag(artifact: Artifact, judged: Sequence[Subject]) -> str | None:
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


def distributions(tag: str | None, binaries: Sequence[Binary]) -> tuple[str, ...]:
    libc, arch, version = parse_tag(tag or "") or (None, "", ())
    if libc is None or arch not in _DISTRIBUTION_ARCHES:
        return ()
    if libc == "musl" and any(binary.elf.packed_relocations for binary in binaries):
        version = _RELR_MUSL
    return tuple(name for name, has in DISTRIBUTIONS[libc].items() if has >= version)


def _versions_to_try(
    newest: Target, binaries: Sequence[Binary], judged: Sequence[Subject]
) -> list[Numbers]:
    known = [policy.libc_version for policy in policies(newest.libc, newest.arch)]
    if newest.libc == "musl":
        # musl has no symbol versions, so go below 1.2 only where the tag or profile already does.
        claimed = (s.target.version[:2] for s in judged if s.target.libc == "musl")
        floor = min([_USUAL_MUSL, *filter(None, claimed)])
        return [version for version in known if version >= floor]
    needs = (need.version for binary in binaries for need in binary.elf.version_needs)
    needed = version_key(newest_version("GLIBC", needs) or "")[:2]
    return [*known, needed] if known and needed > known[-1] else known
