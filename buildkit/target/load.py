"""Finding profiles, and resolving `extends`.

Which libc each well-known system has, and the names that people give those systems.
"""

import os
import re
from pathlib import Path

from buildkit.core import toml
from buildkit.core.errors import InputError, suggest
from buildkit.core.files import data_folder, expand_home
from buildkit.core.versions import Numbers, version_key
from buildkit.cuda.gpus import parse_compute
from buildkit.target.host import host_arch, host_glibc
from buildkit.target.platforms import TAG_FAMILIES, LibcKind
from buildkit.target.profile import PROFILE_FORMAT, Libc, Profile, ProfileRef

DISTRIBUTIONS: dict[LibcKind, dict[str, Numbers]] = {
    "glibc": {
        "CentOS 7": (2, 17),
        "Amazon Linux 2": (2, 26),
        "Ubuntu 18.04": (2, 27),
        "RHEL 8": (2, 28),
        "Debian 11": (2, 31),
        "Ubuntu 20.04": (2, 31),
        "Amazon Linux 2023": (2, 34),
        "RHEL 9": (2, 34),
        "Ubuntu 22.04": (2, 35),
        "Debian 12": (2, 36),
        "RHEL 10": (2, 39),
        "Ubuntu 24.04": (2, 39),
        "Debian 13": (2, 41),
    },
    "musl": {"Alpine 3.12": (1, 1, 24), "Alpine 3.16": (1, 2, 3), "Alpine 3.20": (1, 2, 5)},
}
"""An audit names these."""
_OTHERS: dict[LibcKind, dict[str, Numbers]] = {
    "glibc": {
        "CentOS 6": (2, 12),
        "Debian 8": (2, 19),
        "Debian 10": (2, 28),
        "manylinux 2010": (2, 12),
        "manylinux 2014": (2, 17),
        "SLES 15": (2, 26),
        "Ubuntu 14.04": (2, 19),
    },
    "musl": {"Alpine 3.0": (1, 1, 4), "Alpine 3.13": (1, 2, 2)},
}
_SYNONYMS = {
    r"(centos(stream)?|redhat|rocky|alma|oracle|ol|el|ubi)(linux)?(?=\d)": "rhel",
    r"(amazon|amzn|al)(?=\d)": "amazonlinux",
    r"ubuntu(\d\d)(?=\d\d$)": r"ubuntu\1.",
    r"alpine(linux)?(latest)?$": "alpine3",
}
_RELEASES_AHEAD = 4  # "rhel79" is no release, and must not pass for a very new one


def libc_of(system: str) -> tuple[LibcKind, Numbers] | None:
    """The libc of a system such as "RHEL 9" or "ubuntu22.04", or an older one that it can run."""
    family, release = _parse(system)
    known = sorted(
        (_parse(name)[1], kind, libc)
        for table in (DISTRIBUTIONS, _OTHERS)
        for kind, systems in table.items()
        for name, libc in systems.items()
        if _parse(name)[0] == family
    )
    if not known or not release or release[0] > known[-1][0][0] + _RELEASES_AHEAD:
        return None
    # A later release never has an older libc.
    earlier = [(kind, libc) for at, kind, libc in known if at[: len(release)] <= release]
    return earlier[-1] if earlier else None


def _parse(system: str) -> tuple[str, Numbers]:
    name = re.sub(r"(?<!\d)[ :_-]", "", system.strip().lower())
    for spelling, usual in _SYNONYMS.items():
        name = re.sub(f"^{spelling}", usual, name)
    family = name.rstrip("0123456789.")
    return family, version_key(name.removeprefix(family))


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
        return InputError(f"{toml.locate(path, [key])}: {cause}", cure)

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
            f"{toml.locate(children[-1], ['extends'])}: 'extends' forms a cycle: {chain}.",
            "Remove one of those links.",
        )
    own = toml.load(Profile, path, newest_format=PROFILE_FORMAT)
    base = Profile()
    if own.extends:
        named_at = f"{toml.locate(path, ['extends'])}: "
        base = _load_chain(_find(own.extends, path.parent, named_at), (*children, path))
    if own.native:
        base = toml.overlay(base, Profile(arch=host_arch(), libc=Libc(version=host_glibc())))
    merged = toml.overlay(base, _with_anchored_paths(own, path.absolute().parent))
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
