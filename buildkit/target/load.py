"""Find a profile by its name or file, and load it with everything that it extends."""

import os
import re
from pathlib import Path

from buildkit.core import toml
from buildkit.core.errors import InputError, suggest
from buildkit.core.files import data_folder, expand_home
from buildkit.core.versions import version_key
from buildkit.cuda.gpus import parse_compute
from buildkit.target.host import host_arch, host_glibc
from buildkit.target.platforms import TAG_FAMILIES, libc_of_system
from buildkit.target.profile import PROFILE_FORMAT, Libc, Profile, ProfileRef


def load_profile(
    profile: ProfileRef,
    *,
    compute: str | None = None,
    cuda: str | Path | None = None,
    python: str | None = None,
) -> Profile:
    """Load a built-in profile by name, or a user's by file, with all that it extends merged in.

    `compute` and `cuda` take the place of those keys under [gpu]. `python` chooses the libc of a
    target where that follows the Python. Without it, the oldest holds, which suits them all.
    """
    loaded = profile if isinstance(profile, Profile) else _load_checked(str(profile))
    if python:
        loaded = _with_libc_for(python, loaded)
    changes: dict[str, object] = {}
    if cuda is not None:
        changes["cuda"] = _toolkit_version_or_path(cuda)
    if compute is not None:
        changes["compute"] = tuple(map(str, parse_compute(compute)))
        if not changes["compute"]:
            changes["cuda"] = None
    return loaded.model_copy(update={"gpu": loaded.gpu.model_copy(update=changes)})


def list_profiles() -> list[Profile]:
    """Return the built-in profiles."""
    return [load_profile(name) for name in sorted(built_in_profiles())]


def is_built_in(profile: Profile) -> bool:
    """Return whether the profile is one that ships with buildkit, apart from its GPUs."""
    if profile.native or profile.name not in built_in_profiles():
        return False
    pythons = (None, *(python for python, _ in profile.libc.from_python))
    forms = (load_profile(profile.name, python=each) for each in pythons)
    return any(each.model_copy(update={"gpu": profile.gpu}) == profile for each in forms)


def built_in_profiles() -> dict[str, Path]:
    """Return the file of each built-in profile, by name."""
    return {path.stem: path for path in data_folder("profiles").glob("*.toml")}


def _with_libc_for(python: str, profile: Profile) -> Profile:
    """Return the profile with the libc version that its target has with that Python."""
    wanted = tuple(map(int, re.findall("[0-9]{1,9}", python)))
    newer = (libc for first, libc in profile.libc.from_python if version_key(first) <= wanted)
    version = max((profile.libc.version, *newer), key=version_key)
    return profile.model_copy(update={"libc": profile.libc.model_copy(update={"version": version})})


def _load_checked(reference: str) -> Profile:
    """Load a profile, and fail if its keys contradict each other."""
    path = _find_file(reference, Path(), named_at="")
    loaded = _load_with_bases(path, ())

    def fault(key: str, cause: str, fix: str) -> InputError:
        return InputError(f"{toml.locate(path, [key])}: {cause}", fix)

    if not loaded.libc.version:
        fix = 'Add version = "2.17" under [libc], or extends = "manylinux_2_17" at the top.'
        raise fault("libc", "the profile does not say which libc version.", fix)
    if loaded.cpu and loaded.arch != "x86_64":
        raise fault("cpu", f"{loaded.cpu} is not a level of {loaded.arch}.", "Remove 'cpu'.")
    c_only = loaded.libc.kind == "musl" and loaded.compiler.cc  # musl-gcc has no partner
    if bool(loaded.compiler.cc) != bool(loaded.compiler.cxx) and not c_only:
        fix = "Name both compilers, or neither."
        raise fault("compiler", "only one of 'cc' and 'cxx' is set.", fix)
    return loaded


def _find_file(reference: str, folder: Path, named_at: str) -> Path:
    """Return the file that a profile's name, a path or a distribution's name stands for.

    A path starts at `folder`. `named_at` is the file and line to put before an error.
    """
    built_in = built_in_profiles()
    if reference.lower() in built_in:
        return built_in[reference.lower()]
    path = folder / expand_home(reference)
    if path.is_file():
        return path
    if os.sep in reference or reference.lower().endswith(".toml"):
        raise InputError(f"{named_at}There is no profile file {path}.", "Check the path.")
    system, arch = re.findall(r"(?s)(.*?)(?:[-_](aarch64)|[-_]x86_64)?\Z", reference.lower())[0]
    if not (libc := libc_of_system(system)):
        raise InputError(f"{named_at}Unknown profile '{reference}'.", suggest(reference, built_in))
    kind, (major, minor, *_) = libc
    # The newest profile that the system can run, among those that are named after a wheel's tag.
    for older in range(minor, -1, -1):
        if (name := f"{TAG_FAMILIES[kind]}_{major}_{older}-{arch}".rstrip("-")) in built_in:
            return built_in[name]
    raise InputError(
        f"{named_at}No built-in profile suits {reference}, which has {kind} {major}.{minor}.",
        "Run 'buildkit probe > target.toml' on that system, and use that file as the profile.",
    )


def _load_with_bases(path: Path, children: tuple[Path, ...]) -> Profile:
    """Load a file over those that it extends. `children` are the files that led to it."""
    if any(path.samefile(child) for child in children):
        chain = " -> ".join(link.name for link in (*children, path))
        raise InputError(
            f"{toml.locate(children[-1], ['extends'])}: 'extends' forms a cycle: {chain}.",
            "Remove one of those links.",
        )
    own = toml.load(Profile, path, newest_format=PROFILE_FORMAT)
    base = Profile()
    if own.extends:
        named_at = f"{toml.locate(path, ['extends'])}: "
        base = _load_with_bases(_find_file(own.extends, path.parent, named_at), (*children, path))
    if own.native:
        base = toml.overlay(base, Profile(arch=host_arch(), libc=Libc(version=host_glibc())))
    if "version" in own.libc.model_fields_set:  # it holds for every Python
        base = base.model_copy(update={"libc": base.libc.model_copy(update={"from_python": ()})})
    merged = toml.overlay(base, _with_anchored_paths(own, path.absolute().parent))
    return merged.model_copy(
        update={
            "name": own.name or path.stem,
            "description": own.description,
            # A profile that names another libc no longer describes this machine.
            "native": merged.native and not own.libc.model_fields_set & {"kind", "version"},
        }
    )


def _toolkit_version_or_path(typed: str | Path) -> str:
    if version := re.fullmatch(r"(?:cuda-?)?(\d+(\.\d+)*)", str(typed).strip(), re.I | re.ASCII):
        return version[1]
    return str(expand_home(typed).absolute())


def _with_anchored_paths(profile: Profile, folder: Path) -> Profile:
    """Return the profile with its paths made absolute, starting at its own folder.

    A value without a slash is no path, but a name on PATH or a version.
    """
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
