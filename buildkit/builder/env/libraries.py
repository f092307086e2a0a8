"""Fetch or build the native libraries of a plan, and put them where its build will find them."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from buildkit.builder.env.conan import Dependencies
from buildkit.builder.plan import Plan, Workspace
from buildkit.builder.runner import Runner
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import InputError, suggest
from buildkit.core.files import remove_tree, text_if_readable, write_script
from buildkit.network import conda
from buildkit.recipe.libraries import Library, known_libraries, library_named
from buildkit.target.profile import Profile
from buildkit.toolchain.libc import Sysroot
from buildkit.toolchain.render import pkg_config_folders
from buildkit.toolchain.toolchain import Toolchain, literal_flag

_CONAN_REFERENCE = re.compile(r"\w[\w.+-]*/\w[\w.+-]*(@\w[\w.+-]*(/\w[\w.+-]*)?)?", re.ASCII)
_PACKAGE = re.compile(r"(\w[\w.+-]*)(?:==?(\w[\w.*]*))?", re.ASCII)
# conda-forge's own would come before the toolchain's, and are too new for most targets.
_RUNTIMES = re.compile(r"_.*|lib(gcc|stdcxx|gomp|gfortran\d*)(-ng)?|llvm-openmp")
_FROM_CONAN = "give a Conan reference, such as {}/1.0, from Conan Center or your conan/ folder"
_HEAVY = ("icu",)  # 35 MB, which libxml2 has builds with and without
_PROGRAMS = "library-programs"
_CONFIG_PROGRAM = re.compile(r".*[-_]config")
_REQUIRES = r"(?m)^(Requires{}:)(.*)"
_REQUIREMENT = re.compile(r"([\w.+-]+)(?:\s*[<>=!]+\s*[^\s,]+)?")
_LONGEST_NAME = 60  # of a prefix's folder, whose whole path must fit into conda's binaries
# Runs the real one, and notes a query that fails. Where there is none, it knows of no package.
_PKG_CONFIG = """\
if real=$(PATH=${PATH#*"$here":}; command -v pkg-config) && [ "$real" != "$here/pkg-config" ]; then
    "$real" "$@" && exit
else
    case $1 in
    --version) echo 0.29.2 && exit ;;
    --atleast-pkgconfig-version*) exit ;;
    esac
fi
echo "$*" >>"$here/asked"
exit 1"""
# An rpath into the cache would leave its text in the binary, even once the repair has removed it.
_WITHOUT_RPATH = """\
said=$({} "$@") || exit
printf '%s\\n' "$said" | sed -E 's/ *-Wl,-rpath(,|=| -Wl,)[^ ]+//g'"""
_ABSENT_PROGRAM = """\
echo "${0##*/}" >>"$here/asked"
echo "${0##*/}: not found" >&2
exit 127"""


@dataclass(frozen=True)
class LibraryChoice:
    """Where each named library comes from."""

    packages: tuple[str, ...] = ()
    """To fetch from conda-forge."""
    references: tuple[str, ...] = ()
    """To build with Conan."""


@dataclass(frozen=True)
class Libraries:
    """The native libraries of one build."""

    choice: LibraryChoice
    fetched: Path | None
    """conda-forge's packages, with all that they need."""
    prefix: Path | None
    """Where compilers look for all of them. None if they are not to look."""
    obtainable: Sequence[Library] = ()
    """Those that would be added if the build ran one of their programs."""

    def add_to(self, context: Context, toolchain: Toolchain) -> Toolchain:
        """Return the toolchain with flags that make it find these libraries."""
        if not (prefix := self.prefix):
            return toolchain
        known = installed_libraries(self.fetched) if self.fetched else []
        places = dict.fromkeys(["", *(f"/{name}" for each in known for name in each.include)])
        includes = [literal_flag(context, f"-isystem{prefix}/include{each}") for each in places]
        folders = [each / "lib" for each in (prefix, self.fetched) if each]
        link = [f"-L{prefix}/lib", *(f"-Wl,-rpath-link,{each}" for each in folders)]
        return replace(
            toolchain.with_run_path(*folders),
            libraries=prefix,
            c_flags=(*toolchain.c_flags, *includes),
            cxx_flags=(*toolchain.cxx_flags, *includes),
            link_flags=(*toolchain.link_flags, *(literal_flag(context, flag) for flag in link)),
        )

    def complete(
        self, install: Callable[[Sequence[str], Path], Dependencies], sysroot: Sysroot
    ) -> Dependencies:
        """Build those that come from Conan with `install`, and link all files into `prefix`."""
        if not (prefix := self.prefix):
            return Dependencies()
        remove_tree(prefix)
        built = install(_conan_arguments(self.choice.references), prefix)
        for folder in ("include", "lib/pkgconfig"):
            (prefix / folder).mkdir(parents=True, exist_ok=True)
        files = list(_built_files(built))
        if fetched := self.fetched:
            packages = filter(self._is_offered, _packages(fetched))
            files += ((fetched / name, Path(name)) for it in packages for name in it.files)
            files += _in_subfolders(fetched)
        for source, file in files:
            if not os.path.lexists(link := prefix / file):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(source)
        _copy_pkg_config_files(sysroot.root, prefix / "lib/pkgconfig")
        _drop_absent_requirements(prefix)
        return built

    def _is_offered(self, package: conda.CondaPackage) -> bool:
        """Whether the build may find a package. A known library under the GPL must be asked for.

        Readline, for one, comes with many packages whose programs use it.
        """
        asked = {each.partition("=")[0] for each in self.choice.packages}
        is_known_gpl = conda.is_gpl(package.licence) and library_named(package.name)
        return package.name in asked or not is_known_gpl

    def with_programs(self, runner: Runner, workspace: Workspace, emulator: Path | None) -> Runner:
        """Return a runner that has the libraries' programs, such as pg_config, and pkg-config.

        Where the build asks in vain, they note that in `asked_file`. `emulator` runs the programs
        of another processor.
        """
        folder = workspace.empty(_PROGRAMS)
        scripts = {name: _ABSENT_PROGRAM for each in self.obtainable for name in each.programs}
        known = installed_libraries(self.fetched) if self.fetched else []
        listed = {name for each in known for name in each.programs}
        for program in self.prefix.glob("bin/*") if self.prefix else ():
            command = shlex.join(str(each) for each in (emulator, program) if each)
            if _CONFIG_PROGRAM.fullmatch(program.name):
                scripts[program.name] = _WITHOUT_RPATH.format(command)
            elif program.name in listed:
                scripts[program.name] = f'exec {command} "$@"'
        for name, text in (scripts | {"pkg-config": _PKG_CONFIG}).items():
            write_script(folder / name, f"#!/bin/sh\nhere={shlex.quote(str(folder))}\n{text}\n")
        variables = {key: value for each in known for key, value in each.environment.items()}
        # Meson adds no rpath for these folders, and a setup.py may read the variable.
        if self.prefix and not emulator:
            folders = (each / "lib" for each in (self.prefix, self.fetched) if each)
            variables["LIBRARY_PATH"] = os.pathsep.join(map(str, folders))
        return runner.with_path(folder).with_env(variables)


def asked_file(workspace: Workspace) -> Path:
    """Return the file that lists the programs and pkg-config packages that a build has lacked."""
    return workspace.folder / _PROGRAMS / "asked"


def choose_libraries(names: Iterable[str], profile: Profile) -> LibraryChoice:
    """Choose conda-forge or Conan for each library, without downloading it."""
    packages, references = [], []
    for text in map(str.strip, names):
        known = known_libraries()
        if _CONAN_REFERENCE.fullmatch(text):
            references.append(text)
            continue
        if not (match := _PACKAGE.fullmatch(text.lower())):
            raise InputError(
                f"'{text}' does not name a native library.",
                "Write NAME or NAME=VERSION, or a Conan reference as NAME/VERSION.",
            )
        name, version = match.groups()
        entry = known.get(library_named(name) or "")
        if profile.libc.kind == "glibc":
            packages.append((entry.conda if entry else name) + (f"={version}" * bool(version)))
            packages += entry.also if entry else ()
        elif entry and f"/{version or ''}" in entry.conan:
            references.append(entry.conan)
        else:
            own = ", ".join(it.conan.partition("@")[0] for it in known.values() if it.conan)
            raise InputError(
                f"The build needs {text} from conda-forge, which has nothing for musl.",
                f"Choose a profile for glibc, or {_FROM_CONAN.format(name)}. For musl, buildkit "
                f"itself builds {own}.",
            )
    return LibraryChoice(tuple(dict.fromkeys(packages)), tuple(dict.fromkeys(references)))


def fetch_libraries(context: Context, plan: Plan, workspace: Workspace) -> Libraries:
    """Fetch those that come from conda-forge. `Libraries.complete` builds the others."""
    choice = choose_libraries(plan.native_libraries, plan.profile)
    try:
        fetched = fetch_packages(context, plan)
    except conda.SolveError as error:
        names = [each.partition("=")[0] for each in choice.packages]
        if not (name := next((each for each in error.unknown if each in names), None)):
            raise
        known = known_libraries().get(library_named(name) or "")
        fix = f"{suggest(name, known_libraries())} Or use conda-forge's name for it, or "
        raise InputError(
            f"conda-forge has no package '{name}' for {plan.profile.arch}.",
            f"To build it from source, pass --native-library {known.conan}."
            if known and known.conan
            else f"{'You can ' if known else fix}{_FROM_CONAN.format(name)}.",
        ) from None
    # A recipe may point CMake at its packages itself.
    recipe_finds_them = any("{libraries}" in value for value in plan.defines.values())
    if recipe_finds_them and _only_from_recipe(plan) and not choice.references:
        return Libraries(choice, fetched, None)
    prefix = workspace.folder / "libraries" if plan.native_libraries else None
    if context.ledger.is_frozen or plan.source.recipe_folder or not plan.settings.find_libraries:
        return Libraries(choice, fetched, prefix)
    obtainable = [
        each
        for each in known_libraries().values()
        if not each.only_if_required and (each.conan or plan.profile.libc.kind == "glibc")
    ]
    return Libraries(choice, fetched, prefix, obtainable)


def fetch_packages(context: Context, plan: Plan) -> Path | None:
    """Return the prefix with those of the plan's libraries that come from conda-forge, if any."""
    if not (specs := choose_libraries(plan.native_libraries, plan.profile).packages):
        return None
    name, arch = "-".join(each.partition("=")[0] for each in specs), plan.profile.arch
    name = name if len(name) <= _LONGEST_NAME else f"libraries-{fingerprint(name)}"
    # A lock may be older than the table's entry, and pin the packages by the names given.
    given = tuple(each.lower() for each in plan.native_libraries if "/" not in each)
    as_given = "-".join(each.partition("=")[0] for each in given)
    if context.ledger.has_pins("conda", conda.name_for(as_given, arch)):
        name, specs = as_given, given
    # A recipe's own libraries suit every profile, and lock files hold them so.
    glibc = conda.OLDEST_GLIBC if _only_from_recipe(plan) else plan.profile.libc.version
    return conda.environment(context, name, specs, glibc=glibc, arch=arch, avoid=_HEAVY)


def _only_from_recipe(plan: Plan) -> bool:
    return not (plan.settings.native_libraries or plan.added_libraries)


def installed_libraries(prefix: Path) -> list[Library]:
    """Return the table's entries for the packages in a conda prefix."""
    names = {each.name for each in conda.packages_in(prefix)}
    return [each for each in known_libraries().values() if each.conda in names]


def shared_libraries(prefix: Path) -> dict[str, Path]:
    """Return the shared libraries in a conda prefix by name, with those in folders of their own."""
    return {each.name: each for each in (*prefix.glob("lib/*/lib*.so*"), *prefix.glob("lib/*.so*"))}


def _in_subfolders(prefix: Path) -> Iterator[tuple[Path, Path]]:
    """Yield the libraries in folders such as lib/mariadb, to be linked into lib itself."""
    stems = tuple(f"lib{name}.so" for each in installed_libraries(prefix) for name in each.links)
    for name, file in shared_libraries(prefix).items():
        if name.startswith(stems) and file.parent != prefix / "lib":
            yield file, Path("lib", name)


def without_shared_library(prefix: Path) -> Iterator[conda.CondaPackage]:
    """Yield the packages that can only be compiled in: headers or static libraries."""
    for package in _packages(prefix):
        has_headers = any(name.startswith("include/") for name in package.files)
        if has_headers and not any(re.fullmatch(r"lib/.*\.so[.\d]*", it) for it in package.files):
            yield package


def _packages(prefix: Path) -> list[conda.CondaPackage]:
    return [each for each in conda.packages_in(prefix) if not _RUNTIMES.fullmatch(each.name)]


def _conan_arguments(references: Sequence[str]) -> list[str]:
    """Return arguments that ask Conan for shared libraries.

    A plain -lNAME would not bring what a static one needs.
    """
    return [
        *(f"--requires={each}" for each in references),
        *(f"--options={each.partition('/')[0]}/*:shared=True" for each in references),
        *(("--generator=CMakeDeps", "--generator=PkgConfigDeps") if references else ()),
    ]


def _copy_pkg_config_files(sysroot: Path, folder: Path) -> None:
    """Copy the sysroot's .pc files, with the sysroot put before their paths.

    pkg-config could do that itself, but would then put it before the prefix's paths too.
    """
    for file in (each for place in pkg_config_folders(sysroot) for each in place.glob("*.pc")):
        if not os.path.lexists(copy := folder / file.name):
            parts = re.split(r"(?:(?<==)|(?<=-[IL]))(?=/)", text_if_readable(file))
            copy.write_text(str(sysroot).replace(" ", r"\ ").join(parts) + "\n", "utf-8")


def _drop_absent_requirements(prefix: Path) -> None:
    """Remove from the .pc files each private requirement that the prefix cannot meet.

    pkg-config insists on them, though only static linking needs them. conda-forge has many of
    their .pc files in packages on which the library does not depend.
    """
    files = {each.stem: each for each in (*prefix.glob("*.pc"), *prefix.glob("*/pkgconfig/*.pc"))}
    texts = {name: text_if_readable(file) for name, file in files.items()}
    public = {
        name: _REQUIREMENT.findall(" ".join(it for _, it in re.findall(_REQUIRES.format(""), text)))
        for name, text in texts.items()
    }
    usable = set(files)
    while broken := {name for name in usable if not usable.issuperset(public[name])}:
        usable -= broken

    def met_only(line: re.Match[str]) -> str:
        met = (each[0] for each in _REQUIREMENT.finditer(line[2]) if each[1] in usable)
        return f"{line[1]} {', '.join(met)}"

    for name, text in texts.items():
        if (changed := re.sub(_REQUIRES.format(r"\.private"), met_only, text)) != text:
            files[name].unlink()  # a link into the cache
            files[name].write_text(f"{changed}\n", "utf-8")


def _built_files(built: Dependencies) -> Iterator[tuple[Path, Path]]:
    for top in (each.folder for each in built.packages if each.linked and each.folder):
        files = (each for name in ("bin", "include", "lib") for each in (top / name).rglob("*"))
        yield from ((each, each.relative_to(top)) for each in files if not each.is_dir())
