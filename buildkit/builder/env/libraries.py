"""Fetch or build the libraries that --native-library or a recipe names, into one prefix."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from buildkit.builder.env.conan import Dependencies
from buildkit.builder.plan import Plan, Workspace
from buildkit.core.context import Context
from buildkit.core.errors import InputError, suggest
from buildkit.core.files import data_folder, remove_tree, text_if_readable
from buildkit.core.toml import read_toml
from buildkit.network import conda
from buildkit.target.profile import Profile
from buildkit.toolchain.libc import Sysroot
from buildkit.toolchain.render import pkg_config_folders
from buildkit.toolchain.toolchain import Toolchain, literal_flag

_CONAN_REFERENCE = re.compile(r"\w[\w.+-]*/\w[\w.+-]*(@\w[\w.+-]*(/\w[\w.+-]*)?)?", re.ASCII)
_PACKAGE = re.compile(r"(\w[\w.+-]*)(?:==?(\w[\w.*]*))?", re.ASCII)
# conda-forge's own would come before the toolchain's, and are too new for most targets.
_RUNTIMES = re.compile(r"_.*|lib(gcc|stdcxx|gomp|gfortran\d*)(-ng)?|llvm-openmp")
_FROM_CONAN = "give a Conan reference, such as {}/1.0, from Conan Center or your conan/ folder"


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

    def add_to(self, context: Context, toolchain: Toolchain) -> Toolchain:
        """Return the toolchain with flags that make it find these libraries."""
        if not (prefix := self.prefix):
            return toolchain
        include = literal_flag(context, f"-isystem{prefix}/include")
        folders = [each / "lib" for each in (prefix, self.fetched) if each]
        link = [f"-L{prefix}/lib", *(f"-Wl,-rpath-link,{each}" for each in folders)]
        return replace(
            toolchain.with_run_path(*folders),
            libraries=prefix,
            c_flags=(*toolchain.c_flags, include),
            cxx_flags=(*toolchain.cxx_flags, include),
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
            files += ((fetched, Path(name)) for it in _packages(fetched) for name in it.files)
        for top, file in files:
            if not os.path.lexists(link := prefix / file):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(top / file)
        _copy_pkg_config_files(sysroot.root, prefix / "lib/pkgconfig")
        return built


def known_libraries() -> dict[str, Any]:
    """Return the libraries that buildkit knows by a short name, from libraries.toml."""
    return read_toml(data_folder("recipes") / "libraries/libraries.toml")


def choose_libraries(names: Iterable[str], profile: Profile) -> LibraryChoice:
    """Choose conda-forge or Conan for each library, without downloading it."""
    packages, references, known = [], [], known_libraries()
    for text in map(str.strip, names):
        if _CONAN_REFERENCE.fullmatch(text):
            references.append(text)
            continue
        if not (match := _PACKAGE.fullmatch(text.lower())):
            raise InputError(
                f"'{text}' does not name a native library.",
                "Write NAME or NAME=VERSION, or a Conan reference as NAME/VERSION.",
            )
        name, version = match.groups()
        entry = next((it for key, it in known.items() if name in (key, it["conda"])), None)
        if profile.libc.kind == "glibc":
            packages.append((entry["conda"] if entry else name) + (f"={version}" * bool(version)))
        elif entry and f"/{version or ''}" in entry["conan"]:
            references.append(entry["conan"])
        else:
            own = ", ".join(each["conan"].partition("@")[0] for each in known.values())
            raise InputError(
                f"The build needs {text} from conda-forge, which has nothing for musl.",
                f"Choose a profile for glibc, or {_FROM_CONAN.format(name)}. For musl, buildkit "
                f"itself builds {own}.",
            )
    return LibraryChoice(tuple(dict.fromkeys(packages)), tuple(dict.fromkeys(references)))


def fetch_libraries(context: Context, plan: Plan, workspace: Workspace) -> Libraries:
    """Fetch those that come from conda-forge. `Libraries.complete` builds the others."""
    choice = choose_libraries(plan.native_libraries, plan.profile)
    fetched = _fetch(context, plan, choice.packages) if choice.packages else None
    # A recipe may point CMake at its packages itself.
    recipe_finds_them = any("{libraries}" in value for value in plan.defines.values())
    if recipe_finds_them and not plan.settings.native_libraries and not choice.references:
        return Libraries(choice, fetched, None)
    prefix = workspace.folder / "libraries" if plan.native_libraries else None
    return Libraries(choice, fetched, prefix)


def _fetch(context: Context, plan: Plan, specs: Sequence[str]) -> Path:
    names = [each.partition("=")[0] for each in specs]
    # A recipe's own libraries suit every profile, and lock files hold them so.
    glibc = plan.profile.libc.version if plan.settings.native_libraries else conda.OLDEST_GLIBC
    try:
        return conda.environment(
            context, "-".join(names), specs, glibc=glibc, arch=plan.profile.arch
        )
    except conda.SolveError as error:
        if not (name := next((each for each in error.unknown if each in names), None)):
            raise
        raise InputError(
            f"conda-forge has no package '{name}' for {plan.profile.arch}.",
            f"{suggest(name, known_libraries())} Or use conda-forge's name for it, or "
            f"{_FROM_CONAN.format(name)}.",
        ) from None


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


def _built_files(built: Dependencies) -> Iterator[tuple[Path, Path]]:
    for top in (each.folder for each in built.packages if each.linked and each.folder):
        files = (each for name in ("include", "lib") for each in (top / name).rglob("*"))
        yield from ((top, each.relative_to(top)) for each in files if not each.is_dir())
