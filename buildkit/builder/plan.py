"""The `Plan` with all that was decided about a build, and the `Workspace` that it runs in."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

from buildkit.builder.servers import Servers
from buildkit.builder.settings import ConfigSettings, Settings, as_json, conceal_values
from buildkit.builder.source.project import Project, find_library_project, find_project
from buildkit.builder.source.resolve import Source
from buildkit.builder.source.tree import prepare_tree
from buildkit.builder.variants import Variant
from buildkit.core.context import Context, fingerprint
from buildkit.core.errors import BuildFailedError
from buildkit.core.files import make_writable, remove_tree
from buildkit.core.ledger import Input
from buildkit.core.leftovers import cleaned_afterwards
from buildkit.core.redaction import mask
from buildkit.recipe.model import Patch, Recipe
from buildkit.recipe.tuning import TUNING_FILE, Tuning
from buildkit.sandbox.commands import Command
from buildkit.target.profile import Profile
from buildkit.toolchain.compilers import CompilerChoice
from buildkit.toolchain.cuda import CudaChoice
from buildkit.toolchain.sysroot import SysrootChoice


@dataclass(frozen=True)
class Plan:
    """What a build will do: its source, target, compilers, patches and settings."""

    settings: Settings
    source: Source
    profile: Profile
    built_in_profile: bool
    python: str
    compiler: CompilerChoice
    libc: SysrootChoice
    cuda: CudaChoice | None
    features: tuple[str, ...]
    patches: tuple[Patch, ...]
    tuning: Tuning | None
    jobs: int
    servers: Servers
    epoch: int
    """The time that the wheel records."""
    conanfile: Path | None = None
    """The project's own, where it is known before the source is unpacked."""
    test_command: Command | None = None
    tuning_file: str = TUNING_FILE
    """The file in the recipe's folder that any tuning comes from."""
    untuned: tuple[str, ...] = ()
    """The keys of tuning.toml that the user's variables or flags have turned off, or `all`."""
    given_pins: frozenset[Input] | None = field(default=None, repr=False)
    """Pins that take the place of a lock file's, such as those of a wheelhouse's record."""
    added_libraries: tuple[str, ...] = ()
    """The native libraries that buildkit supplies though nobody has named them."""

    # Hooks and the API's users know these settings as attributes of the plan.
    as_library = property(attrgetter("settings.as_library"))
    library_dirs = property(attrgetter("settings.library_dirs"))
    lock = property(attrgetter("settings.lock"))
    provided = property(attrgetter("settings.provided"))
    test = property(attrgetter("settings.test"))
    user_defines = property(attrgetter("settings.defines"))
    verify_reproducible = property(attrgetter("settings.verify_reproducible"))

    @property
    def defines(self) -> Mapping[str, str]:
        """The recipe's CMake variables, before placeholders are filled in."""
        option = self.recipe.cmake.openmp_option
        return ({option: "ON"} if option else {}) | self.recipe.cmake.defines

    @property
    def config_settings(self) -> ConfigSettings:
        """For the project's backend: the recipe's, and over them the user's."""
        return {**self.recipe.backend.config_settings, **(self.settings.config_settings or {})}

    @property
    def environment(self) -> Mapping[str, str]:
        """Variables for the build: the recipe's, and over them the user's."""
        recipe, own = self.recipe, self.settings.environment or {}
        return {**recipe.cmake.environment, **recipe.backend.environment, **own}

    @property
    def native_libraries(self) -> tuple[str, ...]:
        """The recipe's libraries, the user's, and the added ones."""
        named = (*self.recipe.needs.libraries, *self.settings.native_libraries)
        return tuple(dict.fromkeys([*named, *self.added_libraries]))

    @property
    def library_inputs(self) -> list[Input]:
        """The added libraries, as a lock pins them. Their packages are inputs of their own."""
        return [Input("library", "added", name, "", "") for name in self.added_libraries]

    @property
    def requirements(self) -> tuple[str, ...]:
        """What the test needs, beside the wheel's own dependencies."""
        return (*self.recipe.test_requirements, *self.settings.requirements)

    @property
    def requires_gpu_code(self) -> bool:
        """Whether GPU code was asked for. A profile may only say that the target has GPUs."""
        return self.settings.names_gpus or bool(self.profile.gpu.cuda or self.recipe.cuda)

    @property
    def python_is_default(self) -> bool:
        """Whether nobody has named the Python, so that it is the one that runs buildkit."""
        return not (self.settings.python or self.profile.python.version)

    @property
    def packs_library(self) -> bool:
        """Whether the wheel holds a CMake project's library, and no Python project."""
        return self.as_library or self.recipe.wheel == "library"

    @property
    def variant(self) -> list[str]:
        """What sets it apart from the plain wheel of the same recipe, profile and Python."""
        return Variant(self.as_library, self.cuda.compute if self.cuda else (), self.features).words

    def find_project(self, tree: Path, shown_as: object) -> Project:
        """Return the project to build in `tree`. Errors call the tree `shown_as`."""
        if self.packs_library:
            return find_library_project(tree, self.recipe.layouts, shown_as)
        return find_project(tree, self.recipe, self.python, shown_as)

    @property
    def recipe(self) -> Recipe:
        return self.source.selection.recipe

    @property
    def borrows_tools(self) -> bool:
        """Whether the programs that the build runs come from a build for this machine."""
        return bool(self.profile.is_cross and self.recipe.cross and self.recipe.cross.tools)

    @property
    def names_other_files(self) -> bool:
        """Whether a variable or a flag may lead the build to files that are not in its source."""
        flags = self.profile.flags
        texts = (*self.defines.values(), *self.user_defines.values())
        texts += tuple(map(str, (self.settings.config_settings or {}).values()))
        texts += tuple((self.settings.environment or {}).values())
        texts += (*flags.c, *flags.cxx, *flags.link)
        return any("/" in text or "{recipe}" in text for text in texts)

    def describe_tuning(self) -> str:
        """Say whether the recipe's tuning applies, and why any part of it does not."""
        if not self.untuned:
            return "yes" if self.tuning else "no"
        if not self.tuning:
            return "no, for -D CMAKE_PROJECT_INCLUDE or for a lock file that was made untuned"
        keys = ", ".join(f"'{key}'" for key in self.untuned)
        return f"yes, but without {keys}, which may not hold with your -D or the profile's flags"

    def to_json(self) -> dict[str, Any]:
        """Return the plan as --dry-run and the report show it, with possible secrets hidden."""
        settings, selection, conan = self.settings, self.source.selection, self.recipe.conan
        origin = self.source.local or self.source.repository or selection.url
        own_conan = [str(self.conanfile)] if self.conanfile else []
        return {
            "name": self.recipe.name,
            "version": selection.version,
            "source": str(origin or "the package index"),
            "sha256": selection.sha256,
            "profile": self.profile.name,
            "python": self.python,
            "compiler": str(self.compiler),
            "sysroot": str(self.libc),
            "cuda": str(self.cuda) if self.cuda else None,
            "compute": [str(each) for each in self.cuda.compute] if self.cuda else [],
            "features": list(self.features),
            "tools": list(self.recipe.needs.tools),
            "conan": [*conan.requires, *conan.tool_requires] or own_conan,
            "patches": [patch.file.name for patch in self.patches],
            "defines": {**self.defines, **conceal_values(settings.defines)},
            "config_settings": {**self.config_settings, **conceal_values(settings.config_settings)},
            "environment": {**self.environment, **conceal_values(settings.environment)},
            "native_libraries": list(self.native_libraries),
            "added_libraries": list(self.added_libraries),
            "tuned": self.tuning is not None,
            "untuned": list(self.untuned),
            "lock": str(self.lock) if self.lock else None,
            "verify_reproducible": self.verify_reproducible,
            "source_date_epoch": self.epoch,
            "jobs": self.jobs,
            "test": self.test,
            "test_command": as_json(str(self.test_command)) if self.test_command else None,
        }


@dataclass(frozen=True)
class Workspace:
    """A build's folder in the cache. It stays, so that the next build has less to do."""

    folder: Path
    log: Path
    afresh: bool = False
    """Take nothing that an earlier build has compiled."""

    @property
    def tree(self) -> Path:
        # One level down, since some backends look for libraries beside their source folder.
        return self.folder / "source/tree"

    @property
    def build(self) -> Path:
        return self.folder / "build"

    @property
    def cargo(self) -> Path:
        return self.folder / "cargo-target"

    @property
    def tools(self) -> Path:
        """Programs that were built for this machine, in a cross build."""
        return self.folder / "tools"

    def empty(self, name: str) -> Path:
        """Return a subfolder with nothing left in it from an earlier run."""
        path = self.folder / name
        remove_tree(path)
        path.mkdir()
        return path

    def copy_source(
        self, context: Context, plan: Plan, origin: Path, output: Path | None
    ) -> Project:
        """Bring `tree` to its pristine, patched state. Results in `output` are left out."""
        make_writable(self.folder)
        return prepare_tree(
            context,
            origin,
            self.tree,
            staging=self.empty("staging"),
            find_project=lambda tree: plan.find_project(tree, origin),
            keep=plan.recipe.keep,
            patches=plan.patches,
            output=output,
            part=plan.source.part,
        )


def workspace_name(plan: Plan) -> str:
    """Return the name of the plan's folder among the cache's builds."""
    source = plan.source
    origin = source.local or (
        source.repository.place if source.repository else source.selection.version
    )
    target = plan.profile.model_dump_json(exclude_defaults=True)
    return f"{plan.recipe.name}-{fingerprint(origin, target, plan.compiler, *plan.variant)}"


@contextmanager
def open_workspace(context: Context, plan: Plan, *, afresh: str = "") -> Iterator[Workspace]:
    """Yield the plan's workspace, locked against other processes. Every Python shares it.

    `afresh` names another one, which starts empty.
    """
    name = "-".join(filter(None, (workspace_name(plan), afresh)))
    with context.lock(f"builds-{name}"):
        if afresh:
            remove_tree(context.home / "builds" / name)
        folder = context.folder("builds", name)
        folder.touch()  # for pruning by age
        if not (folder / "build").exists():
            _check_space(folder, plan)
        secrets = plan.settings.secrets
        quotes_secret = (lambda text: mask(text, secrets) != text) if secrets else None
        with cleaned_afterwards(folder, quotes_secret):
            yield Workspace(folder, context.new_log(plan.recipe.name), bool(afresh))


def _check_space(folder: Path, plan: Plan) -> None:
    free, needed = shutil.disk_usage(folder).free >> 20, plan.recipe.needs.disk_mb
    if free < needed:
        raise BuildFailedError(
            f"The disk is too full: {plan.recipe.name} needs {needed} MB in {folder.parent}, "
            f"and {free} MB are free.",
            "Free some space ('buildkit cache prune'), or put BUILDKIT_HOME on another disk.",
        )
