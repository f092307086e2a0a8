"""Check a bundle's settings and its staged tree, and choose the LibOS of an enclave."""

import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from packaging.specifiers import SpecifierSet

from buildkit.audit import Report, audit_paths
from buildkit.audit.rules.modules import allowed_numpy
from buildkit.bundle.gramine import Gramine
from buildkit.bundle.libos import LibOs
from buildkit.bundle.occlum import Occlum
from buildkit.bundle.settings import ENTRY_POINTS, BundleSettings
from buildkit.bundle.simulate import RunOptions
from buildkit.bundle.stage import LIBRARIES, ZONES, Staged
from buildkit.core.context import Context
from buildkit.core.errors import CheckFailedError, InputError, UnavailableError
from buildkit.core.files import inside, output_folder
from buildkit.core.options import options_of
from buildkit.core.redaction import HIDDEN
from buildkit.sandbox.system import PREFIX, site_packages
from buildkit.target.profile import LibOsName, Profile

_LIBOSES: Mapping[LibOsName, LibOs] = {"occlum": Occlum(), "gramine": Gramine()}
_ONLY_WITH = {"oci": ("base",), "lambda": ("handler", "event")}
_ONLY_FOR_ENCLAVES = (
    *("host_variables", "encrypted", "attest", "overlay"),
    *("threads", "headroom", "memory_mb", "debug"),
)
_UNDECODED = re.compile("[\ud800-\udfff\0]")
_POSIX_ZONE = re.compile(r"(?:[A-Za-z]{3,}|<[\w+-]+>)[+-]?\d[\w<>+:,./-]*", re.ASCII)


class NumpyMismatchError(CheckFailedError):
    """A package of the tree cannot work with the NumPy beside it."""


def is_enclave(profile: Profile) -> bool:
    return bool(profile.libos or profile.limits.pie_only)


def libos_for(profile: Profile) -> LibOs:
    """Return the LibOS that the profile describes, or fail if it describes none."""
    # A stored profile may lack the key `libos`. Only Occlum's have this limit.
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
    """Fail unless the LibOS's programs are installed, and can work in that folder."""
    if not is_installed(libos):
        raise UnavailableError(
            f"Building the enclave needs {' and '.join(libos.programs)} on PATH.",
            f"Install {libos.title}, or take the bundle to a machine that has it.",
        )

    if fault := libos.fault_in_place(folder):
        raise InputError(f"{fault}.", "Name a plainer folder with -o.")


def check_settings(settings: BundleSettings, profile: Profile, folder: Path) -> None:
    """Fail on a bad limit, variable or path."""
    _check_combination(settings, profile)
    if not 1 <= settings.headroom <= 100:
        raise InputError("A bundle needs a headroom from 1 to 100.", "Correct that.")
    if settings.timeout is not None and not 0 < settings.timeout < 1e9:
        raise InputError(f"Nothing can run for {settings.timeout:g} seconds.", "Correct --timeout.")
    check_variables(settings.environment or {}, settings.host_variables)
    for text in filter(_UNDECODED.search, settings.arguments):
        raise InputError(f"{text!a} is not text in UTF-8.", "Pass it in a file instead.")
    for path in (*settings.includes, *filter(None, [settings.script])):
        if not path.exists():
            raise InputError(f"{path} does not exist.", "Check the path.")
        if folder.is_relative_to(path.resolve()):
            raise InputError(f"{path} holds the output folder.", "Name another with -o.")


def _check_combination(settings: BundleSettings, profile: Profile) -> None:
    """Fail on options that contradict each other, or that do not apply to the target."""
    options = options_of(BundleSettings)

    def given(*names: str) -> list[str]:
        changed = (
            it for it in names if getattr(settings, it) not in (getattr(BundleSettings, it), [])
        )
        return [options[name].usage.split()[0] for name in changed]

    for names in (ENTRY_POINTS, ("test", "test_command")):
        if len(flags := given(*names)) > 1:
            raise InputError(f"{' and '.join(flags)} contradict each other.", "Keep one of them.")
    for archive, own in _ONLY_WITH.items():
        for flag in given(*own) if settings.archive != archive else ():
            raise InputError(f"{flag} is only for --as {archive}.", "Add that, or leave it out.")
    if not is_enclave(profile):
        for flag in given(*_ONLY_FOR_ENCLAVES):
            raise InputError(
                f"{flag} is only for enclaves, and profile '{profile.name}' describes none.",
                "Leave it out, or use --profile gramine or --profile occlum.",
            )
    elif not settings.test:
        raise InputError("An enclave's limits are measured in its test.", "Leave out --no-test.")
    elif settings.archive not in (None, "tar"):
        raise InputError(f"An enclave cannot be written --as {settings.archive}.", "Use --as tar.")
    if settings.module and not all(map(str.isidentifier, settings.module.split("."))):
        raise InputError(f"'{settings.module}' is no module's name.", "Write it like app.server.")


def check_variables(environment: Mapping[str, str], host_variables: Sequence[str]) -> None:
    for name in (*environment, *host_variables):
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            shown = re.sub("(?s)=.*", f"={HIDDEN}", name)
            raise InputError(
                f"'{shown}' is not the name of a variable.",
                "Write --env KEY=VALUE, or --host-env KEY.",
            )
        if _UNDECODED.search(environment.get(name, "")):
            raise InputError(
                f"The value of {name} is not text in UTF-8.", "Pass it in a file instead."
            )
    for name in host_variables:
        if name in environment:
            raise InputError(f"{name} is given with both --env and --host-env.", "Keep one.")
        if name.startswith(("LD_", "PYTHON", "GLIBC_", "GCONV_")) or name == "PATH":
            raise InputError(
                f"With --host-env {name}, the host could choose the code that the enclave runs.",
                "Set it with --env.",
            )


def warn_of_settings(context: Context, run: RunOptions, folder: Path) -> None:
    """Warn of secrets that would be stored, of unset host variables and of an unusable place."""
    if fault := run.libos.fault_in_place(folder):
        context.warn(f"{fault}. Move the bundle first.")
    if stored := [name for name in run.possible_secrets if name in run.environment]:
        context.warn(
            f"The values of {', '.join(stored)} are written into {run.libos.title}'s "
            "configuration, which is not encrypted.\nTo keep one out of the bundle, name it with "
            "--host-env, and the host passes it in at the start."
        )
    if unset := [name for name in run.host_variables if name not in run.host_values]:
        context.note(f"The test runs without {', '.join(unset)}, which this shell does not set.")


def check_names(libos: LibOs, paths: Iterable[Path]) -> None:
    """Fail if the LibOS's programs cannot take a file of one of these names."""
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


def audit(root: Path, profile: Profile) -> Report:
    """Audit a staged tree, and fail on any error."""
    on_search_path = [path.name for path in inside(root, LIBRARIES).glob("*.so*")]
    report = audit_paths([root], profile=profile, provided=on_search_path)
    report.raise_errors(f"These files will not work on {profile.name}:", "No bundle was written.")
    return report


def check_numpy(staged: Staged, python: str) -> None:
    """Fail if a package's binaries were built for another NumPy than the tree has."""
    packages = site_packages(inside(staged.root, PREFIX), python)
    by_package = defaultdict(list)
    for binary in staged.binaries:
        if (path := staged.root / binary.path).is_relative_to(packages):
            by_package[path.relative_to(packages).parts[0]].append(binary)
    for numpy in packages.glob("numpy-*.dist-info"):
        version = numpy.stem.partition("-")[2]
        for name, binaries in by_package.items():
            allowed = SpecifierSet(allowed_numpy(binaries) or "")
            if name != "numpy" and not allowed.contains(version, prereleases=True):
                raise NumpyMismatchError(
                    f"{name} was built for numpy{allowed}, and cannot work with NumPy {version}.",
                    f"Add --with 'numpy{allowed}', with no --like, or use another release of it.",
                )


def check_time_zone(root: Path, variables: Mapping[str, str]) -> None:
    """Fail on a TZ that libc would silently take for UTC."""
    zone = variables.get("TZ", "").removeprefix(":")
    file = inside(root, str(Path(variables.get("TZDIR", ZONES), zone)))
    if zone and not (_POSIX_ZONE.fullmatch(zone) or file.is_file()):
        raise InputError(
            "The value of TZ is not a time zone that the image has.",
            "Write it like Europe/Berlin, with that letter case.",
        )
