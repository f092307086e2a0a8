"""Finding profiles, and resolving `extends`."""

import os
import re
from pathlib import Path

from buildkit.core import documents
from buildkit.core.data import data_folder
from buildkit.core.errors import InputError, suggest
from buildkit.core.files import expand_home
from buildkit.targets.compute import parse_compute
from buildkit.targets.distributions import libc_of
from buildkit.targets.host import host_arch, host_glibc
from buildkit.targets.platforms import TAG_FAMILIES
from buildkit.targets.profile import PROFILE_FORMAT, Libc, Profile, ProfileRef


def load_profile(
    profile: ProfileRef, *, compute: str | None = None, cuda: str | Path | None = None
) -> Profile:
    """A built-in profile by name, or a user's by file, with everything it extends merged in.

    `compute` and `cuda` take the place of those keys under [gpu].
    """
    loaded = profile if isinstance(profile, Profile) else _load_checked(str(profile))
    changes: dict[str, object] = {}
    if cuda is not None:
        changes["cuda"] = _toolkit(cuda)
    if compute is not None:
        changes["compute"] = tuple(map(str, parse_compute(compute)))
        if not changes["compute"]:
            changes["cuda"] = None
    return loaded.model_copy(update={"gpu": loaded.gpu.model_copy(update=changes)})


def _toolkit(typed: str | Path) -> str:
    if version := re.fullmatch(r"(?:cuda-?)?(\d+(\.\d+)*)", str(typed).strip(), re.I | re.ASCII):
        return version[1]
    return str(expand_home(typed).absolute())


def _load_checked(reference: str) -> Profile:
    path = _find(reference, Path(), named_at="")
    loaded = _load_chain(path, ())

    def fault(key: str, cause: str, cure: str) -> InputError:
        return InputError(f"{documents.locate(path, [key])}: {cause}", cure)

    if not loaded.libc.version:
        cure = 'Add version = "2.17" under [libc], or extends = "manylinux_2_17" at the top.'
        raise fault("libc", "the profile does not say which libc version.", cure)
    if loaded.cpu and loaded.arch != "x86_64":
        raise fault("cpu", f"{loaded.cpu} is not a level of {loaded.arch}.", "Remove 'cpu'.")
    c_only = loaded.libc.kind == "musl" and loaded.compiler.cc  # musl-gcc has no partner
    if bool(loaded.compiler.cc) != bool(loaded.compiler.cxx) and not c_only:
        cure = "Name both compilers, or neither."
        raise fault("compiler", "only one of 'cc' and 'cxx' is set.", cure)
    return loaded


def list_profiles() -> list[Profile]:
    """The built-in profiles."""
    return [load_profile(name) for name in sorted(built_in_profiles())]


def is_built_in(profile: Profile) -> bool:
    """Whether all that it says, but for the GPUs named with it, ships with buildkit."""
    if profile.native or profile.name not in built_in_profiles():
        return False
    return load_profile(profile.name).model_copy(update={"gpu": profile.gpu}) == profile


def built_in_profiles() -> dict[str, Path]:
    return {path.stem: path for path in data_folder("profiles").glob("*.toml")}


def _find(reference: str, folder: Path, named_at: str) -> Path:
    built_in = built_in_profiles()
    if reference.lower() in built_in:
        return built_in[reference.lower()]
    path = folder / expand_home(reference)
    if path.is_file():
        return path
    if os.sep in reference or reference.lower().endswith(".toml"):
        raise InputError(f"{named_at}There is no profile file {path}.", "Check the path.")
    system, arch = re.findall(r"(?s)(.*?)(?:[-_](aarch64)|[-_]x86_64)?\Z", reference.lower())[0]
    if not (libc := libc_of(system)):
        raise InputError(f"{named_at}Unknown profile '{reference}'.", suggest(reference, built_in))
    kind, (major, minor, *_) = libc
    # The newest profile that the system can run, among those that are named after a wheel's tag.
    for older in range(minor, -1, -1):
        if (name := f"{TAG_FAMILIES[kind]}_{major}_{older}-{arch}".rstrip("-")) in built_in:
            return built_in[name]
    raise InputError(
        f"{named_at}No built-in profile serves {reference}, which has {kind} {major}.{minor}.",
        "Run 'buildkit probe > target.toml' on that system, and use that file as the profile.",
    )


def _load_chain(path: Path, children: tuple[Path, ...]) -> Profile:
    if any(path.samefile(child) for child in children):
        chain = " -> ".join(link.name for link in (*children, path))
        raise InputError(
            f"{documents.locate(children[-1], ['extends'])}: 'extends' forms a cycle: {chain}.",
            "Remove one of those links.",
        )
    own = documents.load(Profile, path, newest_format=PROFILE_FORMAT)
    base = Profile()
    if own.extends:
        named_at = f"{documents.locate(path, ['extends'])}: "
        base = _load_chain(_find(own.extends, path.parent, named_at), (*children, path))
    if own.native:
        base = documents.overlay(base, Profile(arch=host_arch(), libc=Libc(version=host_glibc())))
    merged = documents.overlay(base, _with_anchored_paths(own, path.absolute().parent))
    return merged.model_copy(
        update={
            "name": own.name or path.stem,
            "description": own.description,
            # A profile that names another libc no longer describes this machine.
            "native": merged.native and not own.libc.model_fields_set & {"kind", "version"},
        }
    )


def _with_anchored_paths(profile: Profile, folder: Path) -> Profile:
    """A path starts at the profile's folder. Without a slash, it is a name on PATH or a version."""
    compilers = (("compiler", key) for key in ("cc", "cxx", "rust", "fortran"))
    for name, key in (*compilers, ("gpu", "cuda")):
        table = getattr(profile, name)
        if os.sep in (path := getattr(table, key) or ""):
            anchored = table.model_copy(update={key: str(folder / expand_home(path))})
            profile = profile.model_copy(update={name: anchored})
    if names := profile.libc.toolchain:
        paths = (str(folder / expand_home(each)) if os.sep in each else each for each in names)
        libc = profile.libc.model_copy(update={"toolchain": tuple(paths)})
        profile = profile.model_copy(update={"libc": libc})
    return profile
