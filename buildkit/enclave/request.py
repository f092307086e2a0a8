"""What `bundle` was asked for, and all in it that can be refused before any work."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from buildkit.builder.settings import HIDDEN, conceal
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.files import output_folder
from buildkit.enclave.gramine import Gramine
from buildkit.enclave.libos import LibOs
from buildkit.enclave.occlum import Occlum
from buildkit.enclave.record import check_unmodified
from buildkit.target.profile import LibOsName, Profile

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
    host_variables: tuple[str, ...] = ()
    """The names of those that the host passes to the enclave when it starts."""
    debug: bool = False

    @property
    def libos(self) -> LibOs:
        return libos_for(self.profile)

    @property
    def host_values(self) -> dict[str, str]:
        """This machine's values of `host_variables`, for the test."""
        return {name: os.environ[name] for name in self.host_variables if name in os.environ}

    @property
    def possible_secrets(self) -> dict[str, str]:
        """The variables whose values are not plainly harmless. TZ is checked to be a time zone."""
        given = {**self.environment, **self.host_values}
        return {name: it for name, it in given.items() if conceal(it) != it and name != "TZ"}

    def mask(self, output: str) -> str:
        """Hide each possible secret in a program's output, also where it is quoted or in lines."""
        forms = {
            form
            for value in self.possible_secrets.values()
            for text in (value, *value.splitlines())
            for form in (text, repr(text)[1:-1], json.dumps(text)[1:-1])
            if conceal(form) != form
        }
        for form in sorted(forms, key=len, reverse=True):
            # A short value, such as "dev", is also a part of many other words.
            pattern = re.escape(form) if len(form) > 5 else rf"(?<!\w){re.escape(form)}(?!\w)"
            output = re.sub(pattern, HIDDEN, output)
        return output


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
    _check_variables(request)
    for text in filter(_UNDECODED.search, request.arguments):
        raise InputError(f"{text!a} is not text in UTF-8.", "Pass it in a file instead.")
    for path in (*request.includes, *filter(None, [request.script])):
        if not path.exists():
            raise InputError(f"{path} does not exist.", "Check the path.")
        if request.folder.is_relative_to(path.resolve()):
            raise InputError(f"{path} holds the output folder.", "Name another with -o.")
    check_unmodified(request.folder)


def _check_variables(request: Request) -> None:
    for name in (*request.environment, *request.host_variables):
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            shown = re.sub("(?s)=.*", f"={HIDDEN}", name)
            raise InputError(
                f"'{shown}' is not the name of a variable.",
                "Write --env KEY=VALUE, or --host-env KEY.",
            )
        if _UNDECODED.search(request.environment.get(name, "")):
            raise InputError(
                f"The value of {name} is not text in UTF-8.", "Pass it in a file instead."
            )
    for name in request.host_variables:
        if name in request.environment:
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
