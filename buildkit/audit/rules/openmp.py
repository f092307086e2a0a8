"""Would several OpenMP runtimes meet in one process? This looks across all the inputs."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from buildkit.audit.report import Finding, finding, listing
from buildkit.audit.subject import Subject

_RUNTIME = re.compile(r"lib(gomp|omp|iomp5)(-[0-9a-f]+)*\.so[\d.]*")
_FATAL_PAIR = {"omp", "iomp5"}


def openmp_runtimes(subjects: Sequence[Subject]) -> dict[Path, list[Finding]]:
    """The findings for each artifact that needs one of them."""
    users: dict[tuple[str, str], dict[tuple[Path, str], str]] = defaultdict(dict)
    for subject in subjects:
        platform = users[subject.target.arch, subject.target.libc]
        for link in subject.links:
            if _RUNTIME.fullmatch(link.name):
                platform.setdefault((subject.artifact.path, link.name), link.requester.path)
    findings = defaultdict(list)
    for platform in users.values():
        for (artifact, runtime), file in platform.items():
            others = [(path, name) for path, name in platform if name != runtime]
            if not others:
                continue
            named = listing(f"{name} ({path.name})" for path, name in others)
            message = f"uses the OpenMP runtime {runtime}, beside {named}"
            if any({_family(runtime), _family(name)} == _FATAL_PAIR for _, name in others):
                message += "; Intel's and LLVM's runtimes abort or hang in one process"
                findings[artifact].append(finding("openmp-runtimes", file, message, None, "error"))
            else:
                message += "; each starts its own threads"
                findings[artifact].append(finding("openmp-runtimes", file, message))
    return findings


def _family(runtime: str) -> str:
    return re.split(r"[-.]", runtime.removeprefix("lib"))[0]
