"""The model of tuning.toml, in which a recipe says how to compile less."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from buildkit.core import toml
from buildkit.core.toml import Line, Table
from buildkit.recipe.catalog import Selection
from buildkit.recipe.model import Name, RecipeFile, ReleaseName
from buildkit.target.profile import Profile

TUNING_FILE = "tuning.toml"
CUDA_TUNING_FILE = "tuning-cuda.toml"
CLANG_TUNING_FILE = "tuning-clang.toml"
"""For releases that are better built with clang. It then takes the place of tuning.toml."""
TUNING_FORMAT = 1
_OVERRULED_BY = {"CMAKE_UNITY_BUILD": "unity", "CMAKE_DISABLE_PRECOMPILE_HEADERS": "precompiled"}

Pattern = Annotated[str, Field(pattern=r"^[\w*./+-]+$")]
"""A target's name, or the end of a source's path. `*` stands for any text."""


class Unity(Table):
    """Sources compiled several at a time, so that their headers are read once."""

    targets: tuple[Pattern, ...]
    batch: Annotated[int, Field(ge=2)] | None = None
    """Fixed, since a size that followed the job count would change the wheel's bytes."""
    alone: tuple[Pattern, ...] = ()
    """Sources that clash with others, or that take long enough by themselves."""
    batches: tuple[tuple[Pattern, ...], ...] = ()
    """Or each batch by name, in the order in which they are to start."""

    @model_validator(mode="after")
    def _has_batches(self) -> Self:
        if bool(self.batch) == bool(self.batches):
            raise ValueError("give either 'batch' or 'batches'")
        return self


class Precompiled(Table):
    """One precompiled header for several targets."""

    targets: tuple[Pattern, ...]
    headers: tuple[Line, ...]
    like: Name
    """The target whose flags it is compiled with."""
    after: tuple[Name, ...] = ()
    """Targets that generate headers which it includes."""
    without: tuple[Pattern, ...] = ()
    """Sources that do not use it."""


class Tuning(Table):
    """The file tuning.toml or tuning-clang.toml."""

    format: Literal[1] = 1
    versions: tuple[ReleaseName, ...]
    """The releases that it was tested on, and the only ones that get it."""
    patches: tuple[RecipeFile, ...] = ()
    """Changes that only make the build faster."""
    only: dict[Name, tuple[Pattern, ...]] = {}
    """For a library of which the wheel uses a part, the sources of that part."""
    omit: dict[Name, tuple[Pattern, ...]] = {}
    """Or the other sources, where that list is shorter."""
    unoptimised: tuple[Pattern, ...] = ()
    """Targets that are not shipped."""
    tools: tuple[Name, ...] = ()
    """Programs that only the build runs. Other profiles take them as built."""
    early_generators: bool = False
    """Code generators wait only for what their rules name, not for their targets' libraries."""
    first: tuple[Pattern, ...] = ()
    """Shared libraries or programs whose own sources take longest, and so are to start early."""
    unity: tuple[Unity, ...] = ()
    precompiled: tuple[Precompiled, ...] = ()
    libgomp: bool = False
    """With clang, OpenMP code runs on GCC's libgomp and not on LLVM's libomp."""

    @property
    def named_targets(self) -> list[str]:
        for_headers = (name for each in self.precompiled for name in (each.like, *each.after))
        return [*self.only, *self.omit, *self.tools, *for_headers]

    @property
    def without_headers(self) -> tuple[str, ...]:
        """The sources that must not use a precompiled header, and so stay out of any batch."""
        return tuple(pattern for each in self.precompiled for pattern in each.without)


class CudaTuning(Table):
    """The file tuning-cuda.toml: what else holds in a build for GPUs."""

    format: Literal[1] = 1
    versions: tuple[ReleaseName, ...]
    same_link: tuple[Pattern, ...] = ()
    """Targets whose lists in `only` and `omit` are still true."""
    precompiled: tuple[Precompiled, ...] = ()


def for_another_build(tuning: Tuning, variables: Collection[str]) -> tuple[Tuning, list[str]]:
    """Return the tuning that holds whatever -D and the flags do, and the keys that drop out."""
    changes: dict[str, object] = {"only": {}, "omit": {}, "tools": ()}
    changes |= {key: () for name, key in _OVERRULED_BY.items() if name in variables}
    dropped = [key for key in changes if getattr(tuning, key)]
    return tuning.model_copy(update=changes), dropped


def tuning_for(
    folder: Path | None,
    selection: Selection,
    profile: Profile,
    *,
    for_gpu: bool,
    as_library: bool,
    name: str = TUNING_FILE,
) -> Tuning | None:
    """Return the tuning for this build, if its source is the very archive that was tested.

    An edited tree may need any file.
    """
    if not (folder and (folder / name).is_file()):
        return None
    tuning = toml.load(Tuning, folder / name, newest_format=TUNING_FORMAT)
    if not (selection.sha256 and selection.version in tuning.versions):
        return None
    more = CudaTuning(versions=())
    if for_gpu and (file := folder / CUDA_TUNING_FILE).is_file():
        stated = toml.load(CudaTuning, file, newest_format=TUNING_FORMAT)
        more = stated if selection.version in stated.versions else more
    # The lists of unused sources come from one link: that of the wheel, for an x86_64 CPU.
    patterns = more.same_link if for_gpu else ("*",)
    patterns = () if as_library or profile.arch != "x86_64" else patterns

    def still_true(lists: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
        return {key: lists[key] for key in lists if any(fnmatchcase(key, p) for p in patterns)}

    changes = {
        "only": still_true(tuning.only),
        "omit": still_true(tuning.omit),
        "tools": () if profile.is_cross else tuning.tools,
        "precompiled": (*more.precompiled, *tuning.precompiled),
    }
    return tuning.model_copy(update=changes)
