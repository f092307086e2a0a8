"""Write the files that point CMake, Conan, Meson, Cargo and the shell at one toolchain.

Their templates are in toolchains/ at the top of the repository.
"""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import filterfalse
from pathlib import Path

import jinja2

from buildkit.core.context import Context
from buildkit.core.files import data_folder, output_folder, write_if_changed, write_script
from buildkit.core.process import system_programs
from buildkit.core.versions import version_key
from buildkit.target.host import host_glibc
from buildkit.target.load import load_profile
from buildkit.target.profile import ProfileRef
from buildkit.toolchain.compilers import choose_compilers
from buildkit.toolchain.cuda import choose_cuda
from buildkit.toolchain.rust import get_rust, write_cargo_config
from buildkit.toolchain.sysroot import choose_sysroot
from buildkit.toolchain.toolchain import Toolchain, get_toolchain

# Compilers and linkers read these themselves, so they matter while building too.
_SEARCH_VARIABLES = (
    *("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "LD_RUN_PATH"),
    *("COMPILER_PATH", "GCC_EXEC_PREFIX", "CCC_OVERRIDE_OPTIONS"),
)
_FLAG_VARIABLES = ("CFLAGS", "CXXFLAGS", "CPPFLAGS", "ASMFLAGS", "LDFLAGS", "LIBS")
_CONDA_VARIABLES = ("CMAKE_ARGS", "CMAKE_PREFIX_PATH", "CONDA_BUILD_SYSROOT", "CPP", "LD", "AS")
_FOR_BUILD = {"CC_FOR_BUILD": "build-cc", "CXX_FOR_BUILD": "build-c++"}
_RUN_ON_TARGET = "run-on-target.sh"
_PKG_CONFIG_FOLDERS = (
    "usr/lib64/pkgconfig",
    "usr/lib/x86_64-linux-gnu/pkgconfig",
    "usr/lib/aarch64-linux-gnu/pkgconfig",
    "usr/lib/pkgconfig",
    "usr/share/pkgconfig",
)


@dataclass(frozen=True)
class Rendered:
    """The paths of the files that are written for a toolchain."""

    cmake_toolchain: Path
    conan_host: Path
    conan_build: Path
    env_script: Path
    meson_machine: Path

    @property
    def cc(self) -> Path:
        """A C compiler that needs no flags to make the target's code."""
        return self.env_script.with_name("compilers") / "cc"

    @property
    def cxx(self) -> Path:
        return self.cc.with_name("c++")

    @property
    def fc(self) -> Path:
        """The Fortran compiler. It exists only if the toolchain has Fortran."""
        return self.cc.with_name("gfortran")

    @property
    def cargo_config(self) -> Path:
        return self.env_script.with_name("cargo.toml")

    @property
    def run_on_target(self) -> Path:
        """A script that runs one of the target's programs here. Only a cross build has it."""
        return self.env_script.with_name(_RUN_ON_TARGET)

    @property
    def wrappers(self) -> Path:
        """The folder that `build_variables` needs on PATH. Few toolchains have one."""
        return self.env_script.with_name("wrappers")


def render_toolchain(
    profile: ProfileRef,
    output: Path | str,
    *,
    compute: str | None = None,
    cuda: str | Path | None = None,
    context: Context | None = None,
) -> Rendered:
    """Get the profile's toolchain, and write the files that use it without buildkit."""
    context, profile = context or Context(), load_profile(profile, compute=compute, cuda=cuda)
    compiler, libc, toolkit = choose_compilers(profile), choose_sysroot(profile), None
    if profile.gpu.compute or profile.gpu.cuda:
        toolkit, compiler = choose_cuda(context, profile, compiler)
    folder = output_folder(Path(output))
    toolchain = get_toolchain(context, profile, compiler, libc, toolkit)
    if profile.compiler.fortran:
        toolchain = toolchain.with_fortran(context)
    files = write_files(toolchain, folder)
    rust = get_rust(context, toolchain) if profile.compiler.rust else None
    names = {rust.root: "rust"} if rust else {}
    write_cargo_config(files.cargo_config, toolchain, files.cc, files.cxx, rust, names)
    return files


def write_files(toolchain: Toolchain, folder: Path) -> Rendered:
    """Write a toolchain's files and compiler scripts into a folder, except Cargo's."""
    names = ("toolchain.cmake", "conan-host", "conan-build", "env.sh", "meson.ini")
    rendered = Rendered(*(folder / name for name in names))
    values = {
        "toolchain": toolchain,
        "profile": toolchain.profile,
        "compilers": toolchain.compilers,
        "real_compilers": toolchain.real_compilers,
        "files": rendered,
        "has_wrappers": bool(_wrapped_commands(toolchain)),
        "variables": build_variables(toolchain, rendered),
        "search_variables": _SEARCH_VARIABLES,
        "callers_variables": _SEARCH_VARIABLES + _FLAG_VARIABLES + _CONDA_VARIABLES,
        "pkg_config": _pkg_config_variables(toolchain),
        "run_on_target": rendered.run_on_target,
        "meson_option": meson_option(toolchain),
        "cuda": toolchain.cuda,
        "cuda_host": cuda_host_compiler(toolchain, rendered),
    }
    if toolchain.cross:
        write_script(rendered.run_on_target, _render(_RUN_ON_TARGET, values))
    if toolchain.cuda:
        write_script(cuda_host_compiler(toolchain, rendered), _render("cuda-host.sh", values))
    for tool, command in _wrapped_commands(toolchain).items():
        rendered.wrappers.mkdir(exist_ok=True)
        script = _render("wrapper.sh", {"command": command})
        write_script(rendered.wrappers / _wrapper_name(toolchain, tool), script)
    for path in vars(rendered).values():
        write_template(path, values)
    _write_compilers(toolchain, rendered, values)
    return rendered


def write_template(path: Path, values: Mapping[str, object], template: str = "") -> Path:
    """Render a template into `path`: by default, the one that is named after `path`."""
    write_if_changed(path, _render(template or path.name, values))
    return path


def build_variables(toolchain: Toolchain, files: Rendered) -> dict[str, str]:
    """Return the variables that point Make, Autotools and CMake at the toolchain."""
    run_path = ":".join(map(str, toolchain.run_path))
    return {
        **toolchain.compilers.variables,
        **{tool: _wrapper_name(toolchain, tool) for tool in _wrapped_commands(toolchain)},
        **{name: " ".join(filter(_is_plain, flags)) for name, flags in _flags(toolchain).items()},
        **({"FC": str(files.fc)} if toolchain.fortran else {}),
        **({"LD_LIBRARY_PATH": run_path} if run_path and not toolchain.cross else {}),
        "CMAKE_TOOLCHAIN_FILE": str(files.cmake_toolchain),
        **_pkg_config_variables(toolchain),
        **_cuda_variables(toolchain, files),
    }


def compiler_variables(toolchain: Toolchain, files: Rendered) -> dict[str, str]:
    """Return `build_variables` with every flag inside the compilers, so none is lost."""
    variables = build_variables(toolchain, files) | {"CC": files.cc.name, "CXX": files.cxx.name}
    variables |= {"FC": files.fc.name} if toolchain.fortran else {}
    if toolchain.cross:
        # configure takes this for --host. With --build too, it would not try its test programs.
        variables |= _FOR_BUILD | {"host_alias": toolchain.cross.triple}
    return {name: value for name, value in variables.items() if name not in _FLAG_VARIABLES}


def meson_option(toolchain: Toolchain) -> str:
    """Return how to pass Meson the machine file: as native only if its programs run here."""
    is_newer = version_key(toolchain.sysroot.version) > version_key(host_glibc())
    is_foreign = toolchain.cross or toolchain.loader_flags or is_newer
    return "--cross-file" if is_foreign else "--native-file"


def cuda_host_compiler(toolchain: Toolchain, files: Rendered) -> Path:
    """Return the path of nvcc's host compiler. Projects tell its family from its name."""
    name = "clang++" if toolchain.compilers.family == "clang" else "g++"
    return files.cmake_toolchain.with_name(f"cuda-host-{name}")


def pkg_config_folders(sysroot: Path) -> list[Path]:
    """Return the folders in which a sysroot may have .pc files."""
    return [sysroot / name for name in _PKG_CONFIG_FOLDERS]


def _write_compilers(toolchain: Toolchain, files: Rendered, values: dict[str, object]) -> None:
    """Write the compilers under every name that a Makefile may call, and binutils too."""
    flags, compilers, folder = _flags(toolchain), toolchain.compilers, files.cc.parent

    def write(names: str, command: Sequence[object], link: Sequence[str]) -> None:
        script = _render("compiler.sh", values | {"command": command, "link": link})
        for name in names.split():
            write_script(folder / name, script)

    folder.mkdir(exist_ok=True)
    write(f"cc gcc {_versioned_names('gcc')}", [compilers.cc, *flags["CFLAGS"]], flags["LDFLAGS"])
    cxx = [compilers.cxx, *flags["CXXFLAGS"]]
    write(f"c++ g++ {_versioned_names('g++')}", cxx, flags["LDFLAGS"])
    write_script(folder / "cpp", _render("cpp.sh", values))
    if fortran := toolchain.fortran:
        own = ["-O2", *toolchain.sysroot_flags, *fortran.flags, *toolchain.path_flags]
        write(files.fc.name, [fortran.compiler, *own], flags["LDFLAGS"])
    else:
        files.fc.unlink(missing_ok=True)
    if native := toolchain.cross and toolchain.cross.native:
        own = native.build_machine_flags
        write(_FOR_BUILD["CC_FOR_BUILD"], [native.cc, *own], toolchain.tool_link_flags)
        write(_FOR_BUILD["CXX_FOR_BUILD"], [native.cxx, *own], toolchain.tool_link_flags)
    for name, program in compilers.binutils.items():
        write_script(folder / name, _render("wrapper.sh", {"command": [program]}))


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(data_folder("toolchains")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {
        "cmake": _cmake_argument,
        "conan": _conan_value,
        "meson": _meson_value,
        "shell": lambda value: shlex.quote(str(value)),
        "words": lambda values: [shlex.quote(str(each)) for each in values],
    }
    return templates


def _render(name: str, values: Mapping[str, object]) -> str:
    return _templates().get_template(f"{name}.jinja").render(values)


def _versioned_names(name: str) -> str:
    """Return the names of this machine's own releases of a compiler, such as gcc-12."""
    return " ".join(each.name for each in system_programs(f"{name}-[0-9]*"))


def _flags(toolchain: Toolchain) -> dict[str, tuple[str, ...]]:
    sysroot = toolchain.sysroot_flags
    # Setting these displaces a project's usual -O2. CMake ignores them, and goes by the build type.
    return {
        "CFLAGS": ("-O2", *sysroot, *toolchain.c_flags, *toolchain.path_flags),
        "CXXFLAGS": ("-O2", *sysroot, *toolchain.cxx_flags, *toolchain.path_flags),
        "LDFLAGS": sysroot + toolchain.link_flags + toolchain.rpath_flags + toolchain.loader_flags,
    }


def _wrapped_commands(toolchain: Toolchain) -> dict[str, list[str]]:
    """Return the command of each tool that needs a wrapper script.

    `$CC $CFLAGS` splits at spaces and keeps quotes, so words that need quoting go into scripts.
    """
    flags = _flags(toolchain)
    commands = {tool: [path] for tool, path in toolchain.compilers.variables.items()}
    for tool, name in (("CC", "CFLAGS"), ("CXX", "CXXFLAGS")):
        commands[tool] += dict.fromkeys(filterfalse(_is_plain, flags[name] + flags["LDFLAGS"]))
        if toolchain.compilers.family == "clang":  # it gets the linker's flags while compiling too
            commands[tool].append("-Qunused-arguments")
    return {tool: words for tool, words in commands.items() if not all(map(_is_plain, words))}


def _wrapper_name(toolchain: Toolchain, tool: str) -> str:
    """Return the name of a tool's wrapper script. Projects tell the family from the name."""
    clang = toolchain.compilers.family == "clang"
    drivers = {"CC": "clang", "CXX": "clang++"} if clang else {"CC": "gcc", "CXX": "g++"}
    return f"buildkit-{drivers.get(tool, tool.lower())}"


def _is_plain(word: str) -> bool:
    """Return whether the shell takes a word as it is, without quotes."""
    return shlex.quote(word) == word


def _cuda_variables(toolchain: Toolchain, files: Rendered) -> dict[str, str]:
    if not (cuda := toolchain.cuda):
        return {}
    host = str(cuda_host_compiler(toolchain, files))
    return {
        "CUDACXX": str(cuda.nvcc),
        "CUDAARCHS": cuda.cmake_architectures,
        "CUDAHOSTCXX": host,
        "NVCC_CCBIN": host,
    }


def _pkg_config_variables(toolchain: Toolchain) -> dict[str, str]:
    if prefix := toolchain.libraries:  # it has copies of the sysroot's files
        return {"PKG_CONFIG_LIBDIR": f"{prefix}:{prefix}/lib/pkgconfig:{prefix}/share/pkgconfig"}
    folders = pkg_config_folders(sysroot := toolchain.sysroot.root)
    variables = {"PKG_CONFIG_LIBDIR": ":".join(map(str, folders))}
    # pkg-config would put this before Conan's paths too, so it is set only when it has a use.
    if any(folder.is_dir() for folder in folders):
        variables["PKG_CONFIG_SYSROOT_DIR"] = str(sysroot)
    return variables


def _cmake_argument(value: object) -> str:
    escaped = str(value).replace("\\", "\\\\").replace('"', '\\"').replace("$", "\\$")
    return f'"{escaped}"'


def _meson_value(value: object) -> str:
    """Return a Meson literal. Meson doubles a machine file's backslashes, so it has no escapes."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_meson_value, value))}]"
    return f"'''{value}'''" if "'" in str(value) else f"'{value}'"


def _conan_value(value: object) -> str:
    """Return a Python literal for a Conan profile, which goes through Jinja and ends at '#'."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_conan_value, value))}]"
    return repr(str(value)).replace("{", r"\x7b").replace("#", r"\x23")
