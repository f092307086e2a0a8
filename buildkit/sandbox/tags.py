"""Which wheels the target's pip accepts, and on which Python."""

from collections.abc import Sequence

from buildkit.core.errors import CheckFailedError, InputError
from buildkit.packages.request import supported_tags
from buildkit.sandbox.wheels import Wheel
from buildkit.targets.platforms import platform_tags
from buildkit.targets.profile import Profile
from buildkit.targets.versions import version_key
from buildkit.toolchain.pythons import choose_python

_PYTHON_MINORS = range(8, 21)


def platform_refusal(wheel: Wheel, profile: Profile) -> str | None:
    """Why the target's pip would not install this wheel, if it would not."""
    platforms = {tag.platform for tag in wheel.tags}
    if platforms & {"any", *platform_tags(profile.libc.version, profile.arch, profile.libc.kind)}:
        return None
    return (
        f"pip on the target would refuse {wheel.path.name}: it is for "
        f"{' or '.join(sorted(platforms))}, and profile '{profile.name}' has {profile.libc.kind} "
        f"{profile.libc.version} on {profile.arch}."
    )


def check_platforms(wheels: Sequence[Wheel], profile: Profile) -> None:
    for wheel in wheels:
        if refusal := platform_refusal(wheel, profile):
            raise CheckFailedError(refusal, "Build one for this profile with 'buildkit wheel'.")


def python_for(wheels: Sequence[Wheel], profile: Profile, requested: str | None) -> str:
    """The version asked for, or else the one nearest the profile's that every wheel allows."""
    preferred = choose_python(profile, requested)
    if all(_allows(wheel, preferred) for wheel in wheels):
        return preferred
    minors = sorted(_PYTHON_MINORS, key=lambda n: (abs(n - version_key(preferred)[1]), -n))
    allowed = [f"3.{n}" for n in minors if all(_allows(wheel, f"3.{n}") for wheel in wheels)]
    if not allowed:
        raise InputError(
            f"No standard CPython from 3.{_PYTHON_MINORS[0]} on can install "
            f"{' and '.join(map(_described, wheels))}.",
            "Use wheels that are built for one and the same version of CPython.",
        )
    if requested:
        refusing = next(wheel for wheel in wheels if not _allows(wheel, preferred))
        raise InputError(
            f"Python {preferred} cannot install {_described(refusing)}.",
            f"Use --python {allowed[0]}, or leave the option out.",
        )
    return allowed[0]


def _described(wheel: Wheel) -> str:
    limit = f" (Requires-Python {wheel.requires_python})" if wheel.requires_python else ""
    return wheel.path.name + limit


def _allows(wheel: Wheel, python: str) -> bool:
    supported = set(supported_tags(python, [tag.platform for tag in wheel.tags]))
    # The sandbox has a late patch release of each version, which ">=3.11.4" accepts.
    return bool(supported & wheel.tags) and f"{python}.99" in wheel.requires_python
