"""Who can supply a missing library: one of NVIDIA's wheels, or another jar?"""

import shlex
from collections.abc import Iterator
from dataclasses import replace

from buildkit.audit.cuda_libraries import cuda_library, runtime_release
from buildkit.audit.java.providers import opened_from_java, with_jar_provider
from buildkit.audit.report import Finding
from buildkit.audit.subject import Subject
from buildkit.binary import Binary
from buildkit.binary.loader import Link
from buildkit.targets.versions import version_key


def with_provider(missing: Finding, subject: Subject, link: Link) -> Finding:
    """A `missing-library` finding, with what is known of that library."""
    if library := cuda_library(name := link.name):
        major, wheel = _cuda_major(link.requester), subject.artifact.wheel
        message = missing.message.replace(name, f"{name} ({library.describe(major)})", 1)
        ways = ["link with -cudart static"] if runtime_release(name) else []
        ways.append(f"depend on {library.project(major)}" if wheel else f"ship {name} with it")
        option = shlex.join(["--provided", name])
        fix = f"{', or '.join(ways)}; or, if the target has it, pass {option}"
        missing = replace(missing, message=message, fix=fix)
    if subject.artifact.kind == "jar":
        return with_jar_provider(missing, subject.class_path, link)
    return missing


def java_libraries(subject: Subject) -> Iterator[Finding]:
    return opened_from_java(subject.class_path, subject.target, subject.native, subject.provided)


def _cuda_major(binary: Binary) -> int | None:
    shown = [*map(runtime_release, binary.elf.needed), binary.elf.cuda and binary.elf.cuda.toolkit]
    return next((version_key(release)[0] for release in shown if isinstance(release, str)), None)
