"""Check that the loader finds every needed library, and that no rpath looks in the wrong place."""

import posixpath
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

from buildkit.audit.class_path import is_from_backport
from buildkit.audit.findings import Finding, Severity, finding, library_table, listing
from buildkit.audit.rules.nd4j import with_jar_provider
from buildkit.audit.subject import Subject, declared_by
from buildkit.audit.target import COMPILER_RUNTIME, GLIBC_OWN_NAME, LIBPYTHON, target_library
from buildkit.binary.artifact import Artifact, Binary
from buildkit.binary.loader import ORIGIN, Link, search_entries
from buildkit.binary.wheel import SITE_PACKAGES, normalised
from buildkit.core.versions import version_key
from buildkit.cuda.releases import GPU_DRIVER, CudaLibrary, cuda_library, runtime_release

_INSTALL_LIBPYTHON = "install it on the target; on Debian and Ubuntu, its package is libpython3.X"


def needed_libraries(subject: Subject) -> Iterator[Finding]:
    """Report each needed library that the loader would not find, and say why."""
    for link in unmet_links(subject):
        file = link.requester.path
        if copy := bundled_copy(subject, link):
            yield _unreachable(subject, link, copy, subject.artifact)
        elif in_sibling := sibling_copy(subject, link):
            yield _unreachable(subject, link, *in_sibling)
        elif LIBPYTHON.fullmatch(link.name):
            message = f"needs {link.name}, which a statically linked Python does not have"
            fix = _INSTALL_LIBPYTHON if link.requester.elf.kind == "program" else ""
            yield finding("libpython", file, message, fix)
        elif GPU_DRIVER.fullmatch(link.name):
            yield finding("driver-library", file, f"needs {link.name}, a part of NVIDIA's driver")
        elif purpose := _plugin_purpose(link.requester):
            message = f"needs {link.name}, without which this plugin for {purpose} does not load"
            fix = f"install {link.name} on the target, if you use the plugin"
            yield finding("optional-dependency", file, message, fix, library=link.name)
        elif (whole := target_library(link.name)) and _may_have_more(subject):
            message = f"needs {link.name}, so the target must have {whole}"
            yield finding("target-library", file, message, library=link.name)
        elif subject.artifact.kind == "jar":
            yield with_jar_provider(_missing(subject, link), subject.class_path, link)
        else:
            yield _missing(subject, link)


def _may_have_more(subject: Subject) -> bool:
    """Whether it is a wheel for systems on which a user may install further libraries."""
    target = subject.target
    return bool(subject.artifact.wheel) and target.includes_later_libcs and not target.is_surveyed


def _plugin_purpose(binary: Binary) -> str | None:
    """Return what a binary is for, if it is a plugin that its package works without."""
    plugins = library_table("optional_plugins").items()
    return next((purpose for name, purpose in plugins if fnmatchcase(binary.name, name)), None)


def backport_libraries(subject: Subject) -> Iterator[Finding]:
    """Say how the libraries that a backport has added to a jar reach the JVM."""
    carried = [each for each in subject.native if is_from_backport(each) and "!/" not in each.path]
    if carried and subject.artifact.kind == "jar":
        names, folder = listing(each.name for each in carried), posixpath.dirname(carried[0].path)
        message = f"is backported, and loads only with its {names} on LD_LIBRARY_PATH"
        unzip = shlex.join(["unzip", "-jo", str(subject.artifact.path), f"{folder}/*"])
        fix = f'{unzip} -d buildkit-libs && export LD_LIBRARY_PATH="$PWD/buildkit-libs"'
        yield finding("library-path", subject.artifact.path.name, message, fix)


def optional_dependencies(subject: Subject) -> Iterator[Finding]:
    """Report needed libraries that only one of the wheel's extras installs."""
    if not (wheel := subject.artifact.wheel):
        return
    for link in subject.links:
        if link.provider or subject.target.has_library(link.name) or link.name in subject.provided:
            continue
        if (project := declared_by(link, wheel.extras)) and not declared_by(link, wheel.requires):
            name, file, cuda = link.name, link.requester.path, cuda_library(link.name)
            described = f"{name} ({cuda.describe(None)})" if cuda else name
            message = f"needs {described} from {project}, which only an extra installs"
            found = finding("optional-dependency", file, message, library=name, dependency=project)
            if cuda:
                fix = f"make {project} a required dependency, or pass --provided {name}"
                found = replace(found, fix=fix, severity="error")
            yield found


def seldom_installed(subject: Subject) -> Iterator[Finding]:
    """Report needed libraries that the tag allows, but that many systems lack."""
    target = subject.target
    known = target.named_libraries | subject.provided
    package_of, how_to_get = library_table("seldom_installed"), library_table("split_off")
    unsure = package_of.keys() & target.libraries - known
    split_off = set(filter(target.has_library, how_to_get)) - known
    users: dict[Binary, set[str]] = defaultdict(set)
    for link in subject.links:
        if link.name in unsure and not link.provider:
            users[link.requester].add(link.name)
        elif link.name in split_off and not link.provider:
            message = f"needs {link.name}, which {target.name} allows but recent systems may lack"
            fix = f"{how_to_get[link.name]}  # on RHEL, Fedora or Amazon Linux"
            yield finding("seldom-installed", link.requester.path, message, fix)
    for binary, names in users.items():
        message = f"needs {listing(names)}, which {target.name} allows but slim images may lack"
        packages = " ".join(sorted({package_of[name] for name in names}))
        fix = f"apt-get install {packages}  # in an image from Debian or Ubuntu"
        yield finding("seldom-installed", binary.path, message, fix)


def search_paths(subject: Subject) -> Iterator[Finding]:
    """Report rpath entries that are relative, or that name a folder of the build machine."""
    fix = subject.repair_or("relink with only $ORIGIN entries in -Wl,-rpath")
    for binary in subject.native:
        kind = "RUNPATH" if binary.elf.has_runpath else "RPATH"
        entries = [entry for entry in search_entries(binary) if not ORIGIN.match(entry)]
        if subject.target.libc == "musl":
            entries = [entry for entry in entries if entry]  # musl skips empty entries
        if relative := [entry for entry in entries if not entry.startswith("/")]:
            shown = listing(repr(entry) if entry else "an empty entry" for entry in relative)
            message = f"{kind} has {shown}, which is looked up from the working directory"
            yield finding("relative-rpath", binary.path, message, fix)
        absolute = (entry for entry in entries if entry.startswith("/"))
        if foreign := [e for e in absolute if posixpath.normpath(e) not in subject.target.folders]:
            message = f"{kind} keeps {listing(foreign)} from the build machine"
            yield finding("absolute-rpath", binary.path, message, fix)


def unmet_links(subject: Subject) -> Iterator[Link]:
    """Yield the needs that no bundled library, the target, the user or a dependency meets."""
    for link in subject.links:
        found = link.provider or subject.target.has_library(link.name)
        if not found and not subject.comes_from_elsewhere(link):
            yield link


def bundled_copy(subject: Subject, link: Link) -> Binary | None:
    """Return the artifact's own copy of a needed library: the nearest, if there are several."""

    def nearness(copy: Binary) -> tuple[bool, int]:
        shared = posixpath.commonprefix([copy.folder, link.requester.folder])
        return copy.name == link.name, len(shared)

    copies = subject.artifact.named(posixpath.basename(link.name))
    return max(filter(subject.target.fits, copies), key=nearness, default=None)


def origin_entry(binary_folder: str, library_folder: str) -> str:
    """Return the rpath entry that leads from one folder to the other."""
    # Anchored, so that relpath does not consult the working directory.
    way = posixpath.relpath(f"/{library_folder}", f"/{binary_folder}")
    return "$ORIGIN" if way == "." else f"$ORIGIN/{way}"


def _unreachable(subject: Subject, link: Link, copy: Binary, holder: Artifact) -> Finding:
    """Return the finding for a library that the artifact, or a sibling, has out of reach."""
    requester, name = link.requester, link.name
    entry = shlex.quote(f"-Wl,-rpath,{origin_entry(requester.folder, copy.folder)}")
    fix = f"relink with {entry}"
    # Java unpacks and loads a jar's libraries one by one, and Python may do so with ctypes.
    strings = subject.artifact.python.strings | holder.python.strings
    is_preloaded = holder.kind == "jar" or any(map(copy.is_named_by, strings))
    if holder is subject.artifact:
        message = f"needs {name}, which is bundled as {copy.path} but is not in its search path"
        fix = subject.repair_or(fix)
        # glibc takes a library that is already loaded if its soname is right; musl does not.
        is_preloaded &= subject.target.libc == "glibc" and copy.elf.soname == name
    else:
        message = f"needs {name}, which {holder.path.name} installs outside its search path"
        is_preloaded |= any(name in binary.elf.needed for binary in holder.binaries)
    severity: Severity = "error"
    if is_preloaded and requester.elf.kind == "library":
        message += "; it loads only if that is loaded first"
        severity = "warning"
    return finding("unreachable-library", requester.path, message, fix, severity, library=name)


def sibling_copy(subject: Subject, link: Link) -> tuple[Binary, Artifact] | None:
    """Return a required wheel's copy of a needed library, and that wheel."""
    siblings = subject.siblings.wheels.values()
    copies = ((copy, each) for each in siblings for copy in each.named(link.name))
    return next((pair for pair in copies if subject.target.fits(pair[0])), None)


def _missing(subject: Subject, link: Link) -> Finding:
    """Return the finding for a library that is nowhere among the inputs."""
    target = subject.target
    name = link.name
    cuda = cuda_library(name)
    described = f"{name} ({cuda.describe(_cuda_major(link.requester))})" if cuda else name
    lacks = "does not have on the loader's path" if target.is_surveyed else "does not promise"
    message = f"needs {described}, which is not bundled and which {target.name} {lacks}"
    if absolute := [entry for entry in search_entries(link.requester) if entry.startswith("/")]:
        message += f"; its rpath looks in {listing(absolute, 2)}"
    if name in library_table("split_off"):
        message += "; recent distributions have split it off or dropped it"
    is_runtime = bool(COMPILER_RUNTIME.fullmatch(name))
    bundle = subject.repair_or(f"ship {name} with it", with_toolchain=is_runtime)
    fix = f"{bundle}  # or, if the target has it: {shlex.join(['--provided', name])}"
    if GLIBC_OWN_NAME.fullmatch(name):  # it works only with the rest of its own glibc
        fix = f"{subject.rebuild}; {name} is a part of glibc, which cannot be bundled"
    severity: Severity = "error" if target.is_fully_known else "warning"
    if bringers := target.libraries_bringing(name):
        message += f"; it is there only where {min(bringers)} or the like is installed"
        severity = "warning"
    elif related := _related_requirements(subject, link):
        message += f"; {listing(related)} may install it into the folders that are searched"
        fix = f"audit it together with the wheel of {listing(related)}"
        severity = "warning"
    fix, project = _cuda_fix(cuda, link, subject) if cuda else (fix, "")
    file = link.requester.path
    return finding(
        "missing-library", file, message, fix, severity, library=name, dependency=project
    )


def _cuda_fix(library: CudaLibrary, link: Link, subject: Subject) -> tuple[str, str]:
    """Return the fix for a missing CUDA library, and for a wheel the project that has it."""
    project = library.project(_cuda_major(link.requester)) if subject.artifact.wheel else ""
    ways = ["link with -cudart static"] if runtime_release(link.name) else []
    ways.append(f"depend on {project}" if project else f"ship {link.name} with it")
    option = shlex.join(["--provided", link.name])
    return f"{', or '.join(ways)}; or, if the target has it, pass {option}", project


def _cuda_major(binary: Binary) -> int | None:
    """Return the major release of CUDA that a binary was built with, if it shows that."""
    shown = [*map(runtime_release, binary.elf.needed), binary.elf.cuda and binary.elf.cuda.toolkit]
    return next((version_key(release)[0] for release in shown if isinstance(release, str)), None)


def _related_requirements(subject: Subject, link: Link) -> list[str]:
    """Return required projects that may install the library, and are not inputs.

    They look like parts of one package with this wheel: their names start alike, and the
    requirement ties their releases together.
    """
    if not (wheel := subject.artifact.wheel) or COMPILER_RUNTIME.fullmatch(link.name):
        return []
    family = wheel.project.partition("-")[0]
    searched = (each.removeprefix(f"{SITE_PACKAGES}/").partition("/")[0] for each in link.searched)
    if not any(
        normalised(top).startswith(family) and not top.endswith(".libs") for top in searched
    ):
        return []
    tied = (re.match(r"([\w.-]+)[^;]*(==|~=|<)", line) for line in wheel.metadata.requirements)
    unseen = wheel.requires - subject.siblings.wheels.keys()
    unseen &= {normalised(match[1]) for match in tied if match}
    return [project for project in unseen if project.partition("-")[0] == family]
