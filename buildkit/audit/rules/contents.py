"""Is the native code really there, for Linux, and packed so that it can run?"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from buildkit.audit.catalog import Severity
from buildkit.audit.report import Finding, finding, listing
from buildkit.audit.spares import is_sample, library_stems, module_path
from buildkit.audit.subject import Subject
from buildkit.audit.targets import Target
from buildkit.binary import Artifact
from buildkit.binary.reading import ARCHIVES
from buildkit.binary.scanning import LIBRARY_NAME
from buildkit.targets.platforms import parse_tag

_MODULE_SUFFIXES = (".so", ".pyd")
_PROGRAM_FOLDER = re.compile(r"(^|/)(bin|[^/]+\.data/scripts)/[^/.]+$")
# What only Windows or macOS has a use for, so that no copy for Linux is to be expected.
_FOR_ONE_SYSTEM = re.compile(
    r"kqueue|fsevent|cocoa|appkit|resolver_dns|^(lib)?(win|msvc|vcruntime|vcomp|ucrt|api-ms-|d3d)",
    re.IGNORECASE,
)


def check_contents(
    artifact: Artifact, inputs: Sequence[Artifact], profile: Target | None
) -> Iterator[Finding]:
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
    """Python on Linux opens a macOS module named NAME.so, and passes over a Windows one."""
    served = {
        module_path(each)
        for each in (*(b.path for b in artifact.binaries), *artifact.python_sources)
    }
    stems = library_stems(binary.path for binary in artifact.binaries)
    for file in artifact.foreign_libraries:
        if not file.endswith(_MODULE_SUFFIXES) or is_sample(file) or module_path(file) in served:
            continue
        # A jar has a folder for each system, and a wheel for Linux may serve Windows too.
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
    """The libraries of one folder go together: one copy for Linux excuses the helpers beside it."""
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
