"""Make a musl sysroot: from source, or from the user's root folder or installed toolchain.

conda-forge has nothing for musl. So `get_runtime` builds musl itself, LLVM's runtimes, OpenSSL and
CPython, each once, from the recipes in recipes/runtimes.
"""

import re
import shlex
import shutil
import tomllib
from collections.abc import Callable, Mapping
from functools import partial
from hashlib import sha256
from pathlib import Path

from buildkit.core import cache, process
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import (
    BuildFailedError,
    InputError,
    UnavailableError,
    full_disk,
    is_full_disk,
)
from buildkit.core.files import DEFAULT_EPOCH, data_folder, follow_inside, link_tree, read_text
from buildkit.core.ledger import Input
from buildkit.core.process import CONAN, link_cmake_and_ninja
from buildkit.core.versions import version_key
from buildkit.network import conda, settings
from buildkit.network.faults import diagnose
from buildkit.network.settings import apt_mirrors
from buildkit.target.host import default_jobs
from buildkit.target.profile import Arch, Profile
from buildkit.toolchain.compilers import Compilers, find_installed_musl, get_gcc
from buildkit.toolchain.glibc import add_kernel_headers, kernel_headers
from buildkit.toolchain.libc import Sysroot, SysrootChoice, find_libc, identity_of

_MEMORY_MB = 512
# Each package's recipe, the archive that gives it its version, and its other archives.
_RECIPES = {
    "musl": ("musl.py", "musl", "zlib"),
    "llvm-runtimes": ("llvm_runtimes.py", "llvm"),
    "openssl": ("openssl.py", "openssl"),
    "python-libraries": ("python_libraries.py", "sqlite", "libffi", "bzip2", "xz"),
    "cpython": ("cpython.py", "cpython"),
    "cpython-free-threaded": ("cpython_free_threaded.py", "cpython"),
}

# On aarch64, libgcc's atomics need a function that only glibc exports.
_GCC_FLAGS = {"x86_64": (), "aarch64": ("-mno-outline-atomics",)}
_NULLPTR = b"#define NULL nullptr"


def choose(profile: Profile) -> SysrootChoice:
    """Choose the profile's musl: its sysroot's, its compiler's, or one built from source."""
    if version_key(profile.libc.version)[0] != 1:
        raise InputError(
            f"Profile '{profile.name}' asks for musl {profile.libc.version}, which does not exist.",
            'Set version = "1.2" under [libc], or extend musllinux_1_2.',
        )
    if root := profile.libc.sysroot:
        libc = follow_inside(root, find_libc(root, "musl", profile.arch))
        if not (root / "usr/include/bits/alltypes.h").is_file():
            raise InputError(
                f"The sysroot {root} has no musl headers in usr/include.",
                "Add the target's musl-dev package to it.",
            )
        return SysrootChoice(_version_of(libc), root, kind="musl", arch=profile.arch)
    if installed := find_installed_musl(profile):
        version = _version_of(installed.libdir / "libc.so")
        return SysrootChoice(
            version, installed.libdir, kind="musl", arch=profile.arch, headers=installed.headers
        )
    return from_source(profile.arch)


def from_source(arch: Arch = "x86_64") -> SysrootChoice:
    """Return the choice of the newest musl that buildkit builds itself."""
    return SysrootChoice(runtime_versions("musl")[-1], None, kind="musl", arch=arch)


def soname(arch: Arch) -> str:
    """Return the name by which binaries ask for musl on Alpine."""
    return f"libc.musl-{arch}.so.1"


def loader_name(arch: Arch) -> str:
    """Return the file name of musl's dynamic loader."""
    return f"ld-musl-{arch}.so.1"


def get(context: Context, choice: SysrootChoice) -> Sysroot:
    """Return the chosen musl as a sysroot in the cache, and build or copy it on first use."""
    arch = choice.arch
    kernel = kernel_headers(context, arch)
    if choice.folder is None:
        gcc = get_gcc(context, arch)
        root = get_runtime(
            context,
            "musl",
            choice.version,
            gcc.variables | {"CC": shlex.join([str(gcc.cc), *_GCC_FLAGS[arch]])},
            arch=arch,
            built_with=(gcc.identity, cache.inputs_of(kernel.parents[3])),
            finish=lambda entry: add_kernel_headers(kernel, entry / "usr/include"),
        )
        return Sysroot(root, root / "usr/lib", choice.version, fingerprint(root.name))
    if choice.headers:
        top, headers, folders = Path("/"), choice.headers, [choice.folder]
    else:
        top, headers = choice.folder, choice.folder / "usr/include"
        folders = [each for name in ("lib", "usr/lib") if (each := top / name).is_dir()]
    identity = fingerprint([identity_of(headers, each) for each in folders])

    def fill(root: Path) -> None:
        # A copy, to which the kernel's headers and a C++ library can be added.
        libdir = root / "usr/lib"
        _copy_from(top, headers, root / "usr/include")
        add_kernel_headers(kernel, root / "usr/include")
        for folder in folders:
            _copy_from(top, folder, libdir, only=("cmake", "pkgconfig"))
        (root / "lib").mkdir()
        for name in (libdir / "libc.so", libdir / soname(arch), root / "lib" / loader_name(arch)):
            shutil.copyfile(libc_of(choice), name)
            name.chmod(0o755)

    root = context.cached("toolchains", f"sysroot-{identity}", fill)
    return Sysroot(root, root / "usr/lib", choice.version, identity)


def libc_of(choice: SysrootChoice) -> Path:
    """Return the libc.so in the user's own toolchain or root folder."""
    assert choice.folder
    if choice.headers:
        return choice.folder / "libc.so"
    return follow_inside(choice.folder, find_libc(choice.folder, "musl", choice.arch))


def with_cxx_runtimes(context: Context, sysroot: Sysroot, clang: Compilers) -> Sysroot:
    """Return a copy of the sysroot with LLVM's C++ library, unwinder and OpenMP runtime."""
    root = sysroot.root
    flags = [*clang.flags, f"--sysroot={root}", f"-ffile-prefix-map={root}=sysroot"]
    variables = {
        **clang.variables,
        "CFLAGS": shlex.join(flags),
        "LDFLAGS": "-fuse-ld=lld -rtlib=compiler-rt -unwindlib=none",
    }

    def add_libc(entry: Path) -> None:
        with context.scratch() as own:  # its files win over any of the same name
            link_tree(entry, own)
            for part in ("usr", "lib"):
                link_tree(root / part, entry / part)
            link_tree(own, entry)

    merged = get_runtime(
        context,
        "llvm-runtimes",
        runtime_versions("llvm-runtimes")[-1],
        variables,
        arch=clang.arch,
        built_with=(clang.identity, sysroot.identity),
        finish=add_libc,
    )
    final = context.cached(
        "toolchains", f"sysroot-{merged.name}", partial(_with_usual_null, merged)
    )
    return Sysroot(final, final / "usr/lib", sysroot.version, fingerprint(final.name))


def thread_stacks_object(context: Context, compilers: Compilers, sysroot: Sysroot) -> Path:
    """Compile thread-stacks.c, which gives threads on musl larger stacks."""
    flags = [*compilers.flags, "-fPIC"]
    if compilers.prefix:
        flags.append(f"--sysroot={sysroot.root}")
    source = data_folder("toolchains") / "thread-stacks.c"
    name = "stacks.o"

    def fill(entry: Path) -> None:
        command: process.Argv = [compilers.cc, *flags, "-O2", "-c", source.name, "-o", entry / name]
        if not (result := process.run(command, cwd=source.parent)).ok:
            raise UnavailableError(
                f"{compilers.cc} cannot compile for musl:\n{result.tail(5)}",
                "Check the toolchain and the sysroot.",
            )

    key = fingerprint(compilers.identity, read_text(source))
    return context.cached("toolchains", f"thread-stacks-{key}", fill) / name


def gcc_variables(gcc: Compilers, sysroot: Sysroot) -> dict[str, str]:
    """Return variables that make conda-forge's gcc compile C for musl.

    It starts twice as fast as clang.
    """
    flags = [f"--sysroot={sysroot.root}", "-mmusl", "-static-libgcc", *_GCC_FLAGS[gcc.arch]]
    cc = shlex.join([str(gcc.cc), *flags])
    return gcc.variables | {"CC": cc, "READELF": str(gcc.cc).removesuffix("gcc") + "readelf"}


def loads_packed_relocations(version: str) -> bool:
    """Return whether this musl loads binaries that have DT_RELR relocations."""
    return version_key(version) >= (1, 2, 4)


def runtime_sources() -> dict[str, dict[str, dict[str, str]]]:
    """Return the archives in sources.toml, by name and version."""
    return tomllib.loads(read_text(data_folder("recipes") / "runtimes/sources.toml"))


def runtime_versions(name: str) -> list[str]:
    """Return the versions of a runtime that buildkit has sources for, oldest first."""
    return list(runtime_sources()[_RECIPES[name][1]])


def check_home(context: Context) -> None:
    """Fail if the cache's path has a character that the runtimes' makefiles cannot handle."""
    if re.search(r"[^\w./@+=~-]", str(context.home), re.ASCII):
        raise InputError(
            f"The makefiles of musl and Python cannot handle the path '{context.home}'.",
            "Set BUILDKIT_HOME to a path without spaces or accents.",
        )


def get_runtime(
    context: Context,
    name: str,
    version: str,
    variables: Mapping[str, str],
    *,
    arch: Arch,
    built_with: object,
    finish: Callable[[Path], None] = lambda entry: None,
) -> Path:
    """Return the folder with a runtime's files, and build it on first use.

    `variables` name its compilers, and `built_with` identifies them. `finish` edits a new folder.
    """
    check_home(context)
    file, archive, *others = _RECIPES[name]
    recipe = data_folder("recipes") / "runtimes" / file
    sources = [runtime_sources()[archive][version], *(runtime_sources()[each] for each in others)]
    imported = re.findall(r"(?m)^from (\w+) import", text := read_text(recipe))
    beside = filter(Path.is_file, (recipe.with_stem(module) for module in imported))
    pinned = f"{text}{''.join(map(read_text, beside))}{sources}"
    origin = Input("conan", f"runtime: {name}", name, version, sha256(pinned.encode()).hexdigest())
    context.ledger.record_built_in([origin])
    make = conda.program(context, "make")

    def fill(entry: Path) -> list[Input]:
        context.require_network(f"{name} {version} for musl")
        context.step(f"Building {name} {version} for musl on {arch}, once", phase="building")
        with context.scratch() as scratch:
            env = process.clean_environment(link_cmake_and_ninja(scratch), make.parent, **variables)
            package = _conan_create(context, recipe, version, arch, scratch, env)
            ignore = shutil.ignore_patterns("conaninfo.txt", "conanmanifest.txt")
            shutil.copytree(package, entry, symlinks=True, ignore=ignore, dirs_exist_ok=True)
        finish(entry)
        return [origin]

    key = fingerprint(origin, built_with)
    return context.cached("toolchains", f"{conda.name_for(f'{name}-{version}', arch)}-{key}", fill)


def _copy_from(top: Path, folder: Path, copy: Path, only: tuple[str, ...] | None = None) -> None:
    """Copy a folder's files, and its subfolders or `only` those. Links resolve inside `top`."""
    copy.mkdir(parents=True, exist_ok=True)
    for entry in folder.iterdir():
        if (real := follow_inside(top, entry)).is_file():
            shutil.copyfile(real, copy / entry.name)
        elif folder.resolve().is_relative_to(real.resolve()):
            continue  # following a link to a folder above would never end
        elif real.is_dir() and entry.name in (only or [entry.name]):
            _copy_from(top, real, copy / entry.name)


def _with_usual_null(root: Path, copy: Path) -> None:
    """Copy a sysroot, and define C++'s NULL as glibc does.

    musl's is nullptr, but code that was written for glibc also uses NULL as a number.
    """
    for part in filter(Path.is_dir, root.iterdir()):
        link_tree(part, copy / part.name)
    for header in copy.glob("usr/include/*.h"):
        if _NULLPTR in (text := header.read_bytes()):
            header.unlink()  # it is a link to the original
            header.write_bytes(text.replace(_NULLPTR, b"#define NULL __null"))


def _version_of(libc: Path) -> str:
    """Return musl's version, which no header has, from the text that its loader prints."""
    if version := re.search(rb"(1\.\d\.\d\d?)(-[\w.-]+)?\0", libc.read_bytes()):
        return version[1].decode()
    raise InputError(f"{libc} does not say which musl it is.", "Use a release of musl.")


def _conan_create(
    context: Context, recipe: Path, version: str, arch: Arch, scratch: Path, env: Mapping[str, str]
) -> Path:
    """Build a recipe in a Conan home of its own, and return the package's folder."""
    cache.hold(downloads := context.folder("downloads", "runtimes"))
    (profile := scratch / "profile").write_text(
        f"[settings]\nos=Linux\narch={arch.replace('aarch64', 'armv8')}\n[conf]\n"
        f"tools.build:jobs={default_jobs(_MEMORY_MB)}\nuser.buildkit:apt_mirrors={apt_mirrors()!r}\n"
    )
    log = context.new_log(recipe.stem)
    private = {
        "CONAN_HOME": str(scratch / "conan"),
        "HOME": str(scratch),
        "TMPDIR": str(scratch),
        "NO_COLOR": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        "SOURCE_DATE_EPOCH": str(DEFAULT_EPOCH),
    }
    result = process.run(
        [
            *(*CONAN, "create", recipe, f"--version={version}", f"--profile:all={profile}"),
            *("--no-remote", f"--core-conf=core.sources:download_cache={downloads}"),
            *settings.conan_options(),
        ],
        env={**env, **private, **settings.environment(context), **process.import_environment()},
        cwd=scratch,
        log=log,
        on_line=context.output,
    )
    if result.ok:
        return next((scratch / "conan").glob("p/b/*/p"))
    if is_full_disk(result.output):
        raise full_disk(f" ({context.home})")
    if "All downloads from" in result.output:
        what, see_log = f"the source of {recipe.stem} {version}", f"The full log is {log}"
        raise diagnose(what, result.output, see_log) or UnavailableError(
            f"Cannot download {what}:\n{result.tail(3)}", see_log
        )
    raise BuildFailedError(
        f"Building {recipe.stem} {version} for musl failed:\n{result.tail()}",
        f"The full log is {log}",
    )
