"""Lay out the files of a sandbox: the target's loader, libc and libraries, and a Python.

Each part is assembled once, in the cache.
"""

import os
import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from buildkit.audit.findings import library_table
from buildkit.audit.target import LIBPYTHON, target_library
from buildkit.binary.elf import read_elf_tables
from buildkit.binary.loader import with_dependencies
from buildkit.binary.scan import LIBRARY_NAME
from buildkit.core import process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import (
    follow_inside,
    inside,
    link_file,
    link_tree,
    read_text,
    write_if_changed,
)
from buildkit.core.process import find_patchelf
from buildkit.core.versions import version_key
from buildkit.network import conda
from buildkit.target.host import host_glibc
from buildkit.target.platforms import tag_policy
from buildkit.target.policy import target_policy
from buildkit.target.profile import Arch, Profile
from buildkit.toolchain import musl
from buildkit.toolchain.libc import find_libc, library_folders
from buildkit.toolchain.python import TargetPython
from buildkit.toolchain.sysroot import SysrootChoice, get_sysroot

_LAYOUT_FORMAT = 2
_GLIBC_LIBRARIES = (
    "libanl.so.1",
    "libc.so.6",
    "libdl.so.2",
    "libm.so.6",
    "libmvec.so.1",
    "libnss_dns.so.2",
    "libnss_files.so.2",
    "libpthread.so.0",
    "libresolv.so.2",
    "librt.so.1",
    "libutil.so.1",
)
_ETC = {"hosts": "127.0.0.1 localhost\n", "nsswitch.conf": "hosts: files\n"}
_STAND_IN_PACKAGES = ("libstdcxx", "libgcc", "libgomp", "libzlib", "libexpat")

PREFIX = "/python"
"""Where the sandbox shows the Python and the packages installed in it."""


@dataclass(frozen=True)
class System:
    """A small root folder with the target's libc.

    `interpreter`, `libdir` and `paths` are as the target names them.
    """

    root: Path
    version: str
    """The version of its libc."""
    interpreter: str
    libdir: str
    paths: tuple[str, ...]
    """Everything in it that the sandbox must show."""


def get_glibc_system(context: Context, profile: Profile, choice: SysrootChoice) -> System:
    """Return the system of a glibc target, with the libc of `choice`.

    A library that the target promises and the sysroot lacks comes from conda-forge, with its newer
    symbol versions hidden.
    """
    libdir = _libdir_of(profile)
    loader = Path(profile.standard_interpreter).name
    wanted = [*_GLIBC_LIBRARIES, loader]
    policy = target_policy(profile)
    promised, ceilings = sorted(policy.libraries_with_python), policy.symbol_ceilings
    on_rpath: dict[str, dict[str, Path]] = {}
    if profile.native and not choice.folder:
        glibc = host_glibc()
        own = with_dependencies([*wanted, *promised], [_host_libdir()])
        own[loader] = Path(profile.standard_interpreter)
    else:
        glibc = choice.version
        if top := choice.folder:  # as it lies, since running takes no kernel headers
            beside_libc = find_libc(top, "glibc", choice.arch).parent.relative_to(top)
            own = _libraries_in(top, libdir, *library_folders(profile.arch))
            own |= _libraries_in(top, str(beside_libc))
            on_rpath = {folder: _libraries_in(top, folder) for folder in profile.libc.rpath}
        else:
            own = with_dependencies(wanted, [get_sysroot(context, choice).libdir])
    if loader not in own:
        raise InputError(
            f"The sysroot {choice.folder} has no {loader} beside its libc.",
            "Copy the target's dynamic loader into it.",
        )
    # This machine's ldconfig cannot index another CPU's files, so they go where any loader looks.
    libdirs = {libdir, "/lib", "/lib64"} if profile.is_cross else {libdir}
    cache = () if profile.is_cross else ("ld.so.cache",)
    layout = {
        f"{folder}/{soname}": path
        for folder, libraries in (*on_rpath.items(), *((each, own) for each in libdirs))
        for soname, path in libraries.items()
    } | {profile.interpreter: own[loader]}
    missing = [soname for soname in promised if soname not in own]
    stand_in_folders = [stand_in_folder(context, profile.arch)] if missing else []

    def fill(root: Path) -> None:
        _lay_out(root, layout)
        stand_ins = with_dependencies(missing, stand_in_folders)
        for soname in stand_ins.keys() - own.keys():
            content = _hide_newer_versions(stand_ins[soname], ceilings)
            for folder in libdirs:
                (inside(root, folder) / soname).write_bytes(content)
        if cache:
            _write_loader_cache(root, libdir)

    stamps = sorted((name, str(path), *_stamp(path)) for name, path in layout.items())
    key = fingerprint(_LAYOUT_FORMAT, stamps, libdir, promised, ceilings, stand_in_folders)
    root = context.cached("sandbox", f"glibc-{glibc}-{key}", fill)
    # X11, GLib and the like are added by `with_needed_libraries`.
    usual = tag_policy("glibc", profile.arch, version_key(profile.libc.version)).libraries
    named = {*profile.runtime.libraries} - usual - library_table("stand_ins").keys()
    _warn_if_missing(context, sorted(named), inside(root, libdir))
    folders = {*libdirs, *(folder for folder in on_rpath if on_rpath[folder])}
    paths = {*folders, profile.interpreter, *(f"/etc/{name}" for name in (*_ETC, *cache))}
    return System(root, glibc, profile.interpreter, libdir, tuple(sorted(paths)))


def get_musl_system(context: Context, profile: Profile, choice: SysrootChoice) -> System:
    """Return the system of a musl target, with the libc of `choice`.

    The other libraries are always those of the profile's own sysroot.
    """
    libdir = _libdir_of(profile)
    libc, of_profile, from_source = (
        musl.get(context, each)
        for each in (choice, musl.choose(profile), musl.from_source(profile.arch))
    )
    wanted = sorted(target_policy(profile).libraries_with_python)
    libraries = with_dependencies(wanted, [of_profile.libdir, from_source.libdir])
    libraries |= dict.fromkeys(("libc.so", musl.soname(profile.arch)), libc.libdir / "libc.so")
    layout = {f"{libdir}/{soname}": path for soname, path in libraries.items()}
    layout[profile.interpreter] = libraries["libc.so"]
    search_file = str(Path(profile.interpreter).parent.parent / f"etc/ld-musl-{profile.arch}.path")

    def fill(root: Path) -> None:
        _lay_out(root, layout)
        inside(root, search_file).parent.mkdir(exist_ok=True)
        inside(root, search_file).write_text(f"{libdir}\n")

    root = context.cached("sandbox", f"musl-{choice.version}-{fingerprint(layout)}", fill)
    _warn_if_missing(context, profile.runtime.libraries, inside(root, libdir))
    paths = {libdir, profile.interpreter, search_file, *(f"/etc/{name}" for name in _ETC)}
    return System(root, choice.version, profile.interpreter, libdir, tuple(sorted(paths)))


def with_needed_libraries(
    context: Context, profile: Profile, system: System, prefix: Path
) -> System:
    """Return the system with the target's libraries that only some wheels need, such as X11.

    It gains those that a binary in the Python's `prefix` needs, from conda-forge. What they need
    in turn lies in a folder of their own, since the target does not promise that.
    """
    libdir, promised = inside(system.root, system.libdir), target_policy(profile).libraries
    package_of = {
        soname: package
        for soname, package in library_table("stand_ins").items()
        if (soname in promised or target_library(soname)) and not (libdir / soname).exists()
    }
    if profile.libc.kind != "glibc" or not package_of:
        return system
    needed = _needed_in(prefix)
    if not (wanted := sorted(needed & package_of.keys())):
        return system
    specs = sorted({package_of[soname] for soname in wanted})
    name = f"stand-ins-{fingerprint(specs)}"
    # A lock that was written before the wheel was built cannot have them.
    if context.ledger.is_frozen and context.ledger.omits(
        "conda", conda.name_for(name, profile.arch)
    ):
        return system
    try:
        source = conda.environment(context, name, specs, glibc=system.version, arch=profile.arch)
    except UnavailableError as error:
        context.warn(f"The sandbox lacks {', '.join(wanted)}. {error.cause}")
        return system
    stand_ins = with_dependencies(wanted, [source / "lib"])
    brought = {it for it, by in library_table("brought_by").items() if {*by} & {*wanted}}
    stand_ins |= with_dependencies(needed & brought, [source / "lib"])

    def fill(root: Path) -> None:
        for folder in filter(Path.is_dir, system.root.iterdir()):  # not the cache's own records
            link_tree(folder, root / folder.name)
        for place in {system.libdir, *(("/lib", "/lib64") if profile.is_cross else ())}:
            (hidden := inside(root, place) / "stand-ins").mkdir()
            for soname, file in stand_ins.items():
                link_file(file, hidden / soname)
                if soname in package_of.keys() | brought and not (libdir / soname).exists():
                    shutil.copy(file, copy := hidden.with_name(soname))
                    patch_program(copy, "--set-rpath", "$ORIGIN/stand-ins")
        if not profile.is_cross:
            (root / "etc/ld.so.cache").unlink()
            _write_loader_cache(root, system.libdir)

    key = fingerprint(_LAYOUT_FORMAT, system.root.name, source.name, sorted(stand_ins))
    return replace(system, root=context.cached("sandbox", f"glibc-{system.version}-{key}", fill))


def _needed_in(prefix: Path) -> set[str]:
    """Return the sonames that the packages in a prefix need. The answer is kept beside it."""
    if not (record := prefix.with_name("needed.txt")).exists():
        libraries = filter(is_library, prefix.glob("lib/python*/site-packages/**/*.so*"))
        binaries = (*libraries, *filter(Path.is_file, prefix.glob("bin/*")))
        needed = {soname for each in binaries for soname in read_elf_tables(each).needed}
        write_if_changed(record, " ".join(sorted(needed)))
    return set(read_text(record).split())


def stand_in_folder(context: Context, arch: Arch = "x86_64") -> Path:
    """Return conda-forge's builds of the commonest libraries, for a sysroot with only libc."""
    return conda.environment(context, "runtime-libraries", _STAND_IN_PACKAGES, arch=arch) / "lib"


def _libdir_of(profile: Profile) -> str:
    return profile.libc.libdir or str(PurePosixPath(profile.interpreter).parent)


def _hide_newer_versions(library: Path, ceilings: Mapping[str, str]) -> bytes:
    """Return a library's bytes, with its symbol versions above `ceilings` hidden.

    Writing a version's name in lower case gives others the usual "version not found", and hides it
    from whoever reads the file, while the library's references to itself still resolve.
    """
    content = library.read_bytes()
    for name in read_elf_tables(library).versions_defined:
        match = re.fullmatch(r"([A-Z]+)_(\d+(?:\.\d+)*)", name)
        ceiling = ceilings.get(match[1]) if match else None
        if match and ceiling and version_key(match[2]) > version_key(ceiling):
            content = content.replace(f"{name}\0".encode(), f"{name.lower()}\0".encode())
    return content


def _warn_if_missing(context: Context, sonames: Iterable[str], libraries: Path) -> None:
    for soname in sonames:
        if not (libraries / soname).exists():
            context.warn(f"The sandbox lacks {soname}. Name a sysroot that has it under [libc].")


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _host_libdir() -> Path:
    """Return the folder of the libc that this very process runs on."""
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        mapped = Path(line.split(maxsplit=5)[-1])
        if mapped.name.startswith(("libc.so.6", "libc-2.")):
            return mapped.parent
    raise UnavailableError("Cannot find this machine's libc.", "Name a target with --profile.")


def _libraries_in(root: Path, *folders: str) -> dict[str, Path]:
    """Return the libraries in a sysroot's folders by name. The earlier folder wins."""
    found: dict[str, Path] = {}
    for folder in folders:
        for entry in sorted(follow_inside(root, inside(root, folder)).glob("*.so*")):
            if is_library(target := follow_inside(root, entry)):
                found.setdefault(entry.name, target)
    return found


def _lay_out(root: Path, layout: Mapping[str, Path]) -> None:
    """Link each file of `layout` into `root`, and write what libc needs in /etc."""
    for name, source in layout.items():
        inside(root, name).parent.mkdir(parents=True, exist_ok=True)
        link_file(source, inside(root, name))
    (root / "etc").mkdir(exist_ok=True)
    for name, text in _ETC.items():
        (root / "etc" / name).write_text(text)


def _write_loader_cache(root: Path, libdir: str) -> None:
    # The cache makes `libdir` the loader's last resort, as a default folder is on the target.
    # LD_LIBRARY_PATH would come before a wheel's own RUNPATH.
    indexed = process.run(
        ["ldconfig", "-r", root, "-i", "-X", libdir],
        env=process.clean_environment(Path("/sbin"), Path("/usr/sbin")),
    )
    if not indexed.ok:
        raise UnavailableError(
            f"ldconfig cannot index the target's libraries:\n{indexed.tail(5)}",
            f"Check the sysroot, and the free space in {root.parent}.",
        )


def is_library(path: Path) -> bool:
    """Whether a file is named like a shared library. So a damaged one is still tried, and fails."""
    return bool(LIBRARY_NAME.search(path.name)) and path.is_file()


def site_packages(prefix: Path, python: str) -> Path:
    return prefix / "lib" / f"python{python}" / "site-packages"


def install_python(context: Context, python: TargetPython, loader: str, prefix: Path) -> None:
    """Put into `prefix` a Python that starts through `loader` and has no packages.

    The extension modules that it loads cannot use its own libraries, which the target may lack.
    """

    def fill(entry: Path) -> None:
        _link_standard_library(python, entry)
        _copy_executable(python, loader, entry / "bin" / python.executable.name)

    key = fingerprint(python.prefix.name, loader)
    link_tree(context.cached("sandbox", f"python-{python.version}-{key}", fill), prefix)
    for alias in ("python", "python3"):
        (prefix / "bin" / alias).symlink_to(python.executable.name)


def add_libpython(python: TargetPython, prefix: Path) -> None:
    """Add Python's shared library to `prefix`, if a program that is installed there embeds it."""
    programs = filter(Path.is_file, prefix.glob("bin/*"))
    needed = {soname for each in programs for soname in read_elf_tables(each).needed}
    wanted = filter(LIBPYTHON.fullmatch, needed)
    for soname, source in with_dependencies(wanted, [python.prefix / "lib"]).items():
        link_file(source, prefix / "lib" / soname)


def _link_standard_library(python: TargetPython, prefix: Path) -> None:
    """Link the standard library and what it needs, but not conda's extras, such as libgomp."""
    library = site_packages(prefix, python.version).parent
    link_tree(python.prefix / library.relative_to(prefix), library)
    shutil.rmtree(library / "site-packages", ignore_errors=True)
    (library / "site-packages").mkdir()
    if (zones := python.prefix / "share/zoneinfo").is_dir():  # Python 3.8 has none
        link_tree(zones, prefix / "share/zoneinfo")
    binaries = [python.executable, *library.glob("lib-dynload/*.so")]
    needed = {soname for binary in binaries for soname in read_elf_tables(binary).needed}
    for soname, source in with_dependencies(needed, [python.prefix / "lib"]).items():
        link_file(source, prefix / "lib" / soname)


def _copy_executable(python: TargetPython, loader: str, copy: Path) -> None:
    copy.parent.mkdir()
    shutil.copy(python.executable, copy)
    # This turns DT_RPATH, which every library in the process inherits, into DT_RUNPATH.
    patch_program(copy, "--set-rpath", "$ORIGIN/../lib")
    patch_program(copy, "--set-interpreter", loader)


def patch_program(program: Path, *change: str) -> None:
    """Run patchelf on `program`, with the options in `change`."""
    if not (result := process.run([find_patchelf(), *change, program])).ok:
        raise UnavailableError(
            f"patchelf cannot adapt {program.name} to the sandbox:\n{result.tail(5)}",
            f"Check the free space in {program.parent}.",
        )
