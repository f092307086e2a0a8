"""The model of recipe.toml, which says how one library is built."""

import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self

from packaging.specifiers import SpecifierSet
from packaging.version import Version as ReleaseVersion
from pydantic import AfterValidator, BeforeValidator, PositiveInt, model_validator

from buildkit.core.toml import AnyCase, Line, LocalPath, Table, overlay
from buildkit.target.profile import Arch, CompilerFamily, CpuLevel, Version

RECIPE_FORMAT = 1


def _matching(pattern: str, expected: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value, re.ASCII):
            raise ValueError(f"expected {expected}")
        return value

    return AfterValidator(check)


def _inside(value: str) -> str:
    if PurePosixPath(value).is_absolute() or ".." in PurePosixPath(value).parts:
        raise ValueError("expected a relative path without '..'")
    return value


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    return path


def _cmake_value(value: Any) -> Any:
    if isinstance(value, bool):
        return "ON" if value else "OFF"
    return str(value) if isinstance(value, int) else value


Name = Annotated[str, _matching(r"\w[\w.+-]*", "letters, digits, '.', '_' and '-'")]
Sha256 = Annotated[str, AnyCase, _matching("[0-9a-f]{64}", "64 hexadecimal digits")]
Commit = Annotated[str, AnyCase, _matching("[0-9a-f]{40}", "40 hexadecimal digits")]
InnerPath = Annotated[Line, AfterValidator(_inside)]
RecipeFile = Annotated[LocalPath, AfterValidator(_existing)]
Specifier = Annotated[str, AfterValidator(lambda value: str(SpecifierSet(value)))]
ReleaseName = Annotated[str, AfterValidator(lambda value: str(ReleaseVersion(value)))]


class Needs(Table):
    """What the build needs of the machine and the toolchain."""

    compilers: dict[Annotated[CompilerFamily, AnyCase], Version] = {}
    """The families that work, the preferred one first, each with its oldest version."""
    cpu: Annotated[CpuLevel, AnyCase] | None = None
    tools: tuple[Name, ...] = ()
    """conda-forge packages whose programs go on PATH."""
    libraries: tuple[Name, ...] = ()
    """conda-forge packages to link against."""
    python: tuple[Line, ...] | None = None
    """Build requirements, in place of those in the project's pyproject.toml."""
    memory_mb: PositiveInt = 1024
    """The peak of one compile job."""
    disk_mb: PositiveInt = 100
    plain_paths: bool = False
    """The build fails in a folder whose path has spaces or characters beyond ASCII."""
    runs_tools: bool = False
    """The build runs programs that it has just compiled."""


class Layout(Table):
    """Where the Python project and the CMake project lie in a source tree."""

    project: InnerPath = "."
    cmake: InnerPath = "."


class Conan(Table):
    """The dependencies that Conan supplies."""

    requires: tuple[Line, ...] = ()
    tool_requires: tuple[Line, ...] = ()


class CMake(Table):
    """How CMake is configured, and what it builds."""

    targets: tuple[Name, ...] = ()
    defines: dict[Name, Annotated[Line, BeforeValidator(_cmake_value)]] = {}
    openmp_option: Name | None = None
    """The option that turns OpenMP on. Unless it is turned off, the wheel must use OpenMP."""
    ccache_ignores: tuple[Line, ...] = ()
    """Compiler options that differ between build folders and do not change what the code does."""
    environment: dict[Name, Line] = {}
    clones: dict[Name, InnerPath] = {}
    """Repositories that it clones while configuring, and the file that has each GIT_REPOSITORY."""
    commits: dict[Line, Commit] = {}
    """For NAME@BRANCH of those, the commit to take in place of the branch's newest."""
    programs: dict[InnerPath, Line] = {}
    """Programs expected in the build folder: a script of the recipe's, or a name on PATH."""


class Packaging(Table):
    """How to make a wheel of CMake's output, where scikit-build-core is not the backend."""

    files: dict[InnerPath, Line] = {}
    """Built files, and where the backend expects each, from the Python project's folder."""
    command: tuple[Line, ...] = ()
    """Run in place of the project's backend."""


class Backend(Table):
    """What the project's PEP 517 backend gets, whichever it is."""

    config_settings: dict[Line, Line | tuple[Line, ...]] = {}
    environment: dict[Name, Line] = {}


class Patch(Table):
    """A patch for the source."""

    file: RecipeFile
    when_lacking: Line | None = None
    """Apply only if the target lacks this system call, or this path in /proc, /dev or /sys."""


class Steps(Table):
    """The tables that a release or a variant may override."""

    needs: Needs = Needs()
    conan: Conan = Conan()
    cmake: CMake = CMake()
    package: Packaging = Packaging()
    backend: Backend = Backend()
    patches: tuple[Patch, ...] = ()


class Release(Steps):
    """A known release: where it comes from, and what it overrides."""

    sha256: Sha256 | None = None
    url: Line | None = None
    """Of an archive that is not on the package index."""
    python: Specifier = ""

    @model_validator(mode="after")
    def _can_be_found(self) -> Self:
        if not (self.sha256 or self.url):
            raise ValueError("a release needs its 'sha256', or the 'url' of an archive")
        return self


class Library(Steps):
    """What changes when only the native library is built."""

    name: Name | None = None
    files: tuple[InnerPath, ...] = ()
    """Patterns in the build folder. With none, what the project installs."""
    headers: tuple[InnerPath, ...] = ()
    """Patterns of files or folders in the CMake project."""
    smoke_test: RecipeFile | None = None
    next_programs: tuple[Name, ...] = ()
    """What the hook's next step runs, so that their absence is told before the build."""


class Feature(Steps):
    """An optional part of the build, which --feature turns on."""

    cuda: bool | None = None
    """Whether it is only for builds with CUDA, or only for those without."""
    cuda_libraries: tuple[Name, ...] = ()
    cpu: Annotated[CpuLevel, AnyCase] | None = None
    """The level that it needs. A profile with that level turns it on."""


class Cuda(Steps):
    """What changes in a build for GPUs."""

    oldest: Version = "0"
    """The oldest toolkit that works."""
    libraries: tuple[Name, ...] = ()
    """conda-forge packages of the toolkit, beyond the compiler and the runtime."""


class Cross(Steps):
    """What changes in a build for another CPU or libc."""

    tools: dict[Name, InnerPath] = {}
    """CMake targets that the build runs, and where each lies in a native build folder."""
    for_tools: Steps | None = None
    """What changes in the native build of the tools alone. It must not alter what they generate."""

    @model_validator(mode="after")
    def _for_tools_has_only_conan_and_cmake(self) -> Self:
        if self.for_tools and self.for_tools.model_fields_set - {"conan", "cmake"}:
            raise ValueError("'for_tools' may have only 'conan' and 'cmake'")
        return self


class Enclave(Table):
    """What a bundle that holds the library needs."""

    environment: dict[Name, Line] = {}


class Recipe(Steps):
    """How one library is built and tested."""

    format: Literal[1] = 1
    name: Name
    description: Line = ""
    aliases: tuple[Name, ...] = ()
    """Other distributions of the same library, which share its smoke test."""
    smoke_test: RecipeFile | None = None
    test_command: Line | None = None
    """Runs in place of the smoke test."""
    test_requirements: tuple[Line, ...] = ()
    architectures: tuple[Annotated[Arch, AnyCase], ...] = ()
    """With none, any."""
    layouts: tuple[Layout, ...] = (Layout(),)
    keep: tuple[Line, ...] = ()
    """Patterns of compiled files that stay in the source, even if the build could make them."""
    vendored: dict[Name, InnerPath] = {}
    """Other people's libraries that are compiled in, and their folders in the CMake project."""
    versions: dict[ReleaseName, Release] = {}
    wheel: Annotated[Literal["project", "library"], AnyCase] = "project"
    """What its wheel is made of: a Python project, or the library with a ctypes loader."""
    hooks: RecipeFile | None = None
    library: Library | None = None
    features: dict[Name, Feature] = {}
    cuda: Cuda | None = None
    cross: Cross | None = None
    musl: Steps | None = None
    enclave: Enclave = Enclave()

    def with_variant(self, variant: Steps | None) -> "Recipe":
        """Return the recipe with the variant's keys over its own, and the patches of both."""
        if variant is None:
            return self
        stated = variant.model_fields_set & Steps.model_fields.keys()
        steps = Steps.model_construct(**{key: getattr(variant, key) for key in stated})
        patches = (*self.patches, *variant.patches)
        return overlay(self, steps).model_copy(update={"patches": patches})
