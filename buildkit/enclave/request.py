"""What `bundle` was asked for, and all in it that can be refused before any work."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import output_folder
from buildkit.enclave.gramine import Gramine
from buildkit.enclave.libos import LibOs
from buildkit.enclave.occlum import Occlum
from buildkit.enclave.record import check_unmodified
from buildkit.enclave.staging import included_name
from buildkit.targets.profile import LibOsName, Profile

_LIBOSES: Mapping[LibOsName, LibOs] = {"occlum": Occlum(), "gramine": Gramine()}
_UNDECODED = re.compile("[\ud800-\udfff\0]")


@dataclass(frozen=True)
class Request:
    profile: Profile
    folder: Path
    script: Path | None
    includes: tuple[Path, ...]
    arguments: tuple[str, ...]
    environment: Mapping[str, str]
    check: tuple[str, ...]
    """The words of the test command."""
    project: Path
    """Where that starts."""
    timeout: float | None
    headroom: float
    memory_mb: int | None

    @property
    def libos(self) -> LibOs:
        return libos_for(self.profile)


def libos_for(profile: Profile) -> LibOs:
    # Before the key `libos`, a profile was known for Occlum's by this limit.
    name = profile.libos or ("occlum" if profile.limits.pie_only else None)
    if name and profile.arch == "x86_64" and profile.interpreter == profile.standard_interpreter:
        return _LIBOSES[name]
    raise InputError(
        f"Profile '{profile.name}' does not describe Occlum or Gramine with the usual loader.",
        "Use gramine, occlum, occlum-2.35 or occlum-musl, or a profile that extends one.",
    )


def is_installed(libos: LibOs) -> bool:
    return all(map(shutil.which, libos.programs))


def bundle_folder(output: Path | str) -> Path:
    return output_folder(Path(output)) / "bundle"


def check_runnable(libos: LibOs, folder: Path) -> None:
    if not is_installed(libos):
        raise UnavailableError(
            f"Building the enclave needs {' and '.join(libos.programs)} on PATH.",
            f"Install {libos.title}, or take the bundle to a machine that has it.",
        )

    if fault := libos.fault_in_place(folder):
        raise InputError(f"{fault}.", "Name a plainer folder with -o.")


def check_request(request: Request) -> None:
    request.libos.check(request.profile, request.memory_mb)
    if not 1 <= request.headroom <= 100:
        raise InputError("A bundle needs a headroom from 1 to 100.", "Correct that.")
    if request.timeout is not None and not 0 < request.timeout < 1e9:
        raise InputError(f"Nothing can run for {request.timeout:g} seconds.", "Correct --timeout.")
    for name in request.environment:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise InputError(f"'{name}' is not the name of a variable.", "Write --env KEY=VALUE.")
    for text in (*request.arguments, *request.environment.values()):
        if _UNDECODED.search(text):
            raise InputError(f"{text!a} is not text in UTF-8.", "Pass it in a file instead.")
    for path in (*request.includes, *filter(None, [request.script])):
        if not path.exists():
            raise InputError(f"{path} does not exist.", "Check the path.")
        if request.folder.is_relative_to(path.resolve()):
            raise InputError(f"{path} holds the output folder.", "Name another with -o.")
    check_names(request.libos, (each for path in request.includes for each in _included(path)))
    check_unmodified(request.folder)


def check_names(libos: LibOs, paths: Iterable[Path]) -> None:
    faults = [
        f"  {str(path)!a}: {fault}"
        for path in paths
        if (fault := "it is not UTF-8" if _UNDECODED.search(path.name) else "")
        or (fault := libos.fault_in_name(path.name))
    ]
    if faults:
        raise InputError(
            "\n".join([f"{libos.title} cannot take files of these names:", *faults]),
            "Rename them, or leave them out.",
        )


def _included(path: Path) -> Iterator[Path]:
    """Each file and folder that goes into the image, under its name there."""
    yield path.parent / included_name(path)
    for folder, folders, files in os.walk(path, followlinks=True):
        for each in (Path(folder, name) for name in sorted(folders + files)):
            if not (each.is_file() or each.is_dir()):
                raise InputError(
                    f"{each} is neither a file nor a folder, or is a link that leads to none.",
                    "Remove it, or include only the files beside it.",
                )
            yield each
