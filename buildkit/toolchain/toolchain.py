"""Put a profile's compilers, sysroot and flags together as one `Toolchain`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from buildkit.core import cache
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError
from buildkit.core.files import write_if_changed
from buildkit.core.versions import version_key
from buildkit.network import conda
from buildkit.target.profile import Profile
from buildkit.toolchain import musl
from buildkit.toolchain.compilers import CompilerChoice, Compilers, get_compilers
from buildkit.toolchain.cross import Cross, get_cross
from buildkit.toolchain.cuda import Cuda, CudaChoice, get_cuda
from buildkit.toolchain.fortran import Fortran, get_fortran
from buildkit.toolchain.sysroot import Sysroot, SysrootChoice, get_sysroot

_PLAIN_FLAG = re.compile(r"[\w@%+=:,./-]+", re.ASCII)
_SYNTAX_IN_PATHS = re.compile(r"""[\x00-\x1f"'`$;:,\\{}\[\]#|&<>*?%]""")
# Hidden, so that the copy inside never meets the one that the process has already loaded.
_STATIC_RUNTIME = (
    "-static-libgcc",
    "-Wl,--exclude-libs,libstdc++.a:libgcc.a:libgcc_eh.a",
)


@dataclass(frozen=True)
class Toolchain:
    """Everything that compiles and links code for one profile."""

    profile: Profile
    compilers: Compilers
    sysroot: Sysroot
    ccache: Path
    ccache_folder: Path
    make: Path
    c_flags: tuple[str, ...]
    cxx_flags: tuple[str, ...]
    link_flags: tuple[str, ...]
    static_runtime: bool
    loader_flags: tuple[str, ...]
    """The profile's interpreter. Programs linked with it may not run on the build machine."""
    rpath_flags: tuple[str, ...]
    identity: str
    """Differs whenever the toolchain would produce different code, and is the same in any home."""
    path_flags: tuple[str, ...] = ()
    """The flags that keep the folders of one build out of its binaries."""
    cuda: Cuda | None = None
    cross: Cross | None = None
    fortran: Fortran | None = None
    libraries: Path | None = None
    """A prefix with the native libraries that the settings name. The flags already search it."""
    run_path: tuple[Path, ...] = ()
    """Where a program that the build has linked finds those libraries, and Fortran's."""
    tool_link_flags: tuple[str, ...] = ()
    """The flags for tools that run on the build machine, whose C++ runtime may be older."""
    real_compilers: Compilers | None = None
    """The real compilers, where `compilers` names the scripts of wrappers.py."""

    @property
    def own_runtimes(self) -> bool:
        """Whether the C++ and OpenMP libraries are those that buildkit put into the sysroot."""
        return self.profile.libc.kind == "musl" and self.compilers.prefix is not None

    @property
    def sysroot_flags(self) -> tuple[str, ...]:
        """The --sysroot flag. An installed musl compiler knows its own, and gets none."""
        if self.profile.libc.kind == "musl" and not self.own_runtimes:
            return ()
        return (f"--sysroot={self.sysroot.root}",)

    def with_run_path(self, *folders: Path) -> "Toolchain":
        """Return a copy whose programs also find libraries in these folders."""
        if cross := self.cross:
            cross = replace(cross, library_path=(*cross.library_path, *folders))
        return replace(self, run_path=(*self.run_path, *folders), cross=cross)

    def with_fortran(self, context: Context) -> "Toolchain":
        """Return a copy that has gfortran, which is fetched if need be."""
        fortran = get_fortran(context, self.profile, self.compilers)
        return replace(self, fortran=fortran).with_run_path(fortran.runtime_folder)

    def runtime_folders(self) -> list[Path]:
        """Return the folders with the OpenMP, Fortran and other run-time libraries."""
        own = [self.sysroot.libdir] if self.own_runtimes else self.compilers.runtime_folders()
        return [*own, *([self.fortran.runtime_folder] if self.fortran else [])]

    @property
    def cuda_host_flags(self) -> list[str]:
        """The flags for nvcc's host compiler.

        They lack -march, since nvcc's device pass would then read the CPU's intrinsics.
        """
        flags = (flag for flag in self.cxx_flags if not flag.startswith("-march="))
        return [*self.sysroot_flags, *flags, *self.path_flags]


def get_toolchain(
    context: Context,
    profile: Profile,
    compiler: CompilerChoice,
    libc: SysrootChoice,
    cuda: CudaChoice | None = None,
) -> Toolchain:
    """Return the toolchain of these choices, and fetch whatever is not in the cache yet."""
    check_paths(context, compiler, libc, cuda)
    wanted = version_key(profile.libc.version)
    if version_key(libc.version)[: len(wanted)] > wanted:
        context.warn(
            f"The sysroot has {libc.name}, newer than the target's {profile.libc.version}. "
            "The audit will refuse whatever uses the difference."
        )
    elif libc.remark:
        context.note(libc.remark)
    sysroot = get_sysroot(context, libc)
    compilers = get_compilers(context, compiler)
    own_runtimes = libc.kind == "musl" and not compiler.cc
    if own_runtimes:
        sysroot = musl.with_cxx_runtimes(context, sysroot, compilers)
    has_libstdcxx = compiler.has_cxx and not own_runtimes
    static_runtime = has_libstdcxx and _needs_static_runtime(profile, compilers)

    def literal(*flags: str) -> tuple[str, ...]:
        return tuple(literal_flag(context, flag) for flag in flags)

    def statically(used: Compilers) -> tuple[str, ...]:
        # clang reports -static-libstdc++ as unused where it links C, which fails under -Werror, as
        # in Meson's checks. The linker scripts do its job too, though not for libc++.
        has_libcxx = "-stdlib=libc++" in (*profile.flags.cxx, *profile.flags.link)
        cxx = () if used.family == "clang" and not has_libcxx else ("-static-libstdc++",)
        return (*cxx, *_STATIC_RUNTIME, *literal(f"-L{_static_runtime_scripts(context, used)}"))

    code = [*compilers.flags, "-fPIC", *([f"-march={profile.cpu}"] if profile.cpu else [])]
    stacks: list[str] = []
    if libc.kind == "musl":
        stacks = [f"-Wl,{musl.thread_stacks_object(context, compilers, sysroot)}"]
        if compiler.cc:  # an installed compiler lacks the kernel's headers
            code += literal(f"-idirafter{sysroot.root}/usr/include")
    toolkit = get_cuda(context, cuda) if cuda else None
    # CMake adds -lcudart_static to a library that C++ links, and not the folder that has it.
    cuda_search = [f"-L{each}" for each in toolkit.library_folders] if toolkit else []
    cache.hold(context.folder("ccache"))
    is_standard = profile.interpreter == profile.standard_interpreter
    loader = [] if is_standard else [f"-Wl,--dynamic-linker={profile.interpreter}"]
    cross = get_cross(context, profile, compiler, compilers, sysroot)
    native = cross.native if cross else compilers
    return Toolchain(
        profile=profile,
        compilers=compilers,
        sysroot=sysroot,
        ccache=get_ccache(context),
        ccache_folder=context.folder("ccache"),
        make=conda.program(context, "make"),
        c_flags=(*code, *literal(*profile.flags.c)),
        cxx_flags=(*code, *literal(*profile.flags.cxx)),
        link_flags=(
            *compilers.link_flags,
            *(statically(compilers) if static_runtime else ()),
            *literal(*stacks, *cuda_search, *profile.flags.link),
        ),
        static_runtime=static_runtime,
        loader_flags=literal(*loader),
        rpath_flags=literal(*(f"-Wl,-rpath,{folder}" for folder in profile.libc.rpath)),
        identity=fingerprint(
            (compilers.identity, sysroot.identity, static_runtime, profile.cpu),
            profile.flags.model_dump(),
        ),
        cuda=toolkit,
        cross=cross,
        tool_link_flags=(*native.link_flags, *(statically(native) if native.own_sysroot else ())),
    )


def check_paths(
    context: Context, compilers: CompilerChoice, sysroot: SysrootChoice, cuda: CudaChoice | None
) -> None:
    """Fail if a tool's path has a character that CMake, Make or the linker takes for syntax."""
    for what, path in (
        ("BUILDKIT_HOME", context.home),
        ("The sysroot", sysroot.folder),
        ("The compiler", compilers.cc),
        ("The compiler", compilers.cxx),
        ("The CUDA toolkit", cuda.nvcc if cuda else None),
    ):
        if path and (found := _SYNTAX_IN_PATHS.search(str(path))):
            raise InputError(
                f"{what} {path} has {found[0]!r} in its path, which build tools cannot handle.",
                "Move it to a path without that character. Spaces and accents are fine.",
            )
    if sysroot.kind == "musl":
        musl.check_home(context)


def get_ccache(context: Context) -> Path:
    """Return ccache, below 4.15: that may drop the Redis and HTTP that --compiler-cache uses."""
    return conda.environment(context, "ccache", ["ccache"], bounds=["ccache<4.15"]) / "bin/ccache"


def _needs_static_runtime(profile: Profile, compilers: Compilers) -> bool:
    """Return whether to link libstdc++ in: yes, unless the target's is new enough."""
    if not compilers.find_library("libstdc++.a"):
        return False
    shared = compilers.find_library("libstdc++.so")
    # libstdc++.so.6.0.N defines the versions up to GLIBCXX_3.4.N.
    ours = re.fullmatch(r"libstdc\+\+\.so\.6\.0\.(\d+)", shared.name) if shared else None
    theirs = profile.runtime.glibcxx
    return not (ours and theirs and version_key(theirs) >= (3, 4, int(ours[1])))


def literal_flag(context: Context, flag: str) -> str:
    """Return a flag in a form that stays one argument through CMake, Conan, Make and sh.

    They disagree on quoting, and Conan does none, so any flag that would need it goes into a
    response file, which only the compiler reads.
    """
    if _PLAIN_FLAG.fullmatch(flag):
        return flag
    return response_file(context.folder("toolchains", "flags") / fingerprint(flag), [flag])


def response_file(path: Path, flags: Iterable[str]) -> str:
    """Write flags into a file, and return the argument that stands for them."""
    write_if_changed(path, "".join(re.sub(r"""([\s"'\\])""", r"\\\1", f) + "\n" for f in flags))
    return f"@{path}"


def _static_runtime_scripts(context: Context, compilers: Compilers) -> Path:
    """Return a folder of linker scripts that force the static C++ runtime.

    It must be searched first. -static-libstdc++ alone misses the two cases below.
    """
    runtime, unwinder = map(compilers.find_library, ("libstdc++.a", "libgcc_eh.a"))
    # A -lstdc++ that the project names would find the shared library.
    scripts = {"libstdc++.a": f'INPUT("{runtime}")\n'}
    if unwinder:
        # The C driver adds no C++ library. It does add this one, last, unless told -nodefaultlibs.
        scripts["libgcc_eh.a"] = f'GROUP("{runtime}" "{unwinder}" AS_NEEDED(-lm))\n'
    folder = context.folder("toolchains", "flags", fingerprint(scripts))
    for name, script in scripts.items():
        write_if_changed(folder / name, script)
    return folder
