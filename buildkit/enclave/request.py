"""What `bundle` was asked for, and all in it that can be refused before any work."""

import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from buildkit.builder.settings import HIDDEN
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import output_folder
from buildkit.enclave.gramine import Gramine
from buildkit.enclave.libos import LibOs
from buildkit.enclave.occlum import Occlum
from buildkit.enclave.record import check_unmodified
from buildkit.enclave.simulate import RunOptions
from buildkit.target.profile import LibOsName, Profile

_LIBOSES: Mapping[LibOsName, LibOs] = {"occlum": Occlum(), "gramine": Gramine()}
_UNDECODED = re.compile("[\ud800-\udfff\0]")


@dataclass(frozen=True)
class Request:
    profile: Profile
    folder: Path
    script: Path | None
    includes: tuple[Path, ...]
    run: RunOptions
    headroom: float
    memory_mb: int | None
    debug: bool = False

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
    if request.run.timeout is not None and not 0 < request.run.timeout < 1e9:
        raise InputError(
            f"Nothing can run for {request.run.timeout:g} seconds.", "Correct --timeout."
        )
    _check_variables(request)
    for text in filter(_UNDECODED.search, request.run.arguments):
        raise InputError(f"{text!a} is not text in UTF-8.", "Pass it in a file instead.")
    for path in (*request.includes, *filter(None, [request.script])):
        if not path.exists():
            raise InputError(f"{path} does not exist.", "Check the path.")
        if request.folder.is_relative_to(path.resolve()):
            raise InputError(f"{path} holds the output folder.", "Name another with -o.")
    check_unmodified(request.folder)


def _check_variables(request: Request) -> None:
    for name in (*request.run.environment, *request.run.host_variables):
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            shown = re.sub("(?s)=.*", f"={HIDDEN}", name)
            raise InputError(
                f"'{shown}' is not the name of a variable.",
                "Write --env KEY=VALUE, or --host-env KEY.",
            )
        if _UNDECODED.search(request.run.environment.get(name, "")):
            raise InputError(
                f"The value of {name} is not text in UTF-8.", "Pass it in a file instead."
            )
    for name in request.run.host_variables:
        if name in request.run.environment:
            raise InputError(f"{name} is given with both --env and --host-env.", "Keep one.")
        if name.startswith(("LD_", "PYTHON", "GLIBC_", "GCONV_")) or name == "PATH":
            raise InputError(
                f"With --host-env {name}, the host could choose the code that the enclave runs.",
                "Set it with --env.",
            )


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
