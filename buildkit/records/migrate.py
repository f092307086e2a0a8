"""Open what earlier releases of buildkit have stored. No other module knows how those differ.

The `upgrade_` functions run when a JSON record is read, and return it in today's shape. A lock file
is not rewritten in that way, since it must keep describing the build that was made. The functions
for locks tell the planner which earlier behaviour the pins imply.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from buildkit.core.files import data_folder
from buildkit.core.ledger import Input, Ledger
from buildkit.network import conda
from buildkit.records.lockfile import PROFILE_KEYS, profile_values_digest
from buildkit.target.load import built_in_profiles, load_profile
from buildkit.target.profile import Profile

CONAN_WITHOUT_NAMESPACE = {
    "openssl/3.0.20": "df3a1326955dd86b47d74ada93152f20",
    "ragel/6.10": "bc692500ccdadf90fa7fe539f0297c06",
}
"""buildkit's own Conan recipes, with their revisions, as they were exported without @buildkit.

In a recipe.toml, and in a lock file that pins these revisions, the plain references mean ours.
"""


def upgrade_report(report: dict[str, Any]) -> dict[str, Any]:
    """List a library's jar among its `digests`. Older reports have it only under `jar`."""
    if jar := report.get("jar"):
        report.setdefault("digests", {})[f"../{Path(jar['path']).name}"] = jar["sha256"]
    return report


def upgrade_wheelhouse(record: dict[str, Any]) -> dict[str, Any]:
    """Give each package its `bundled` libraries. Older records name them only in `changes`."""
    for package in record["packages"]:
        if "bundled" not in package:
            changes = (each.partition(": bundled from ") for each in package.get("changes", ()))
            package["bundled"] = [file for file, is_bundled, _ in changes if is_bundled]
    return record


def is_locked_untuned(pins: Collection[Input], tuning_patches: Iterable[Path]) -> bool:
    """Return whether a lock predates the tuning of builds that have their own -D or flags."""
    pinned = {pin.name for pin in pins if pin.kind == "patch"}
    return bool(pins) and not pinned.issuperset(file.name for file in tuning_patches)


def is_locked_without_fortran(ledger: Ledger, profile: Profile) -> bool:
    """Return whether a lock describes a build without gfortran, which the project could use."""
    return ledger.omits("conda", conda.name_for("gfortran", profile.arch))


def conan_pins_without_namespace(pins: Iterable[Input]) -> list[str]:
    """Return the plain references by which a lock pins one of buildkit's own Conan recipes."""
    pinned = {(f"{pin.name}/{pin.version}", pin.digest) for pin in pins}
    return [reference for reference, _ in sorted(pinned & CONAN_WITHOUT_NAMESPACE.items())]


def built_in_profile_changes(profile: Profile, locked_digest: str) -> list[str]:
    """Return the keys that have changed in a built-in profile, if they alone explain the digest.

    A profile is hashed with all that it extends, so only this tells a user's edit from ours.
    """
    for name, released in released_profiles():
        today, values = load_profile(name).model_dump(mode="json"), profile.model_dump(mode="json")
        keys = list(_revert(values, today, released.model_dump(mode="json"), PROFILE_KEYS))
        if profile_values_digest(values) == locked_digest:
            return keys
    return []


def released_profiles() -> Iterator[tuple[str, Profile]]:
    """Yield each form in which a built-in profile has been released, with the profile's name."""
    released = json.loads((data_folder("profiles") / "released.json").read_bytes())
    for name in released.keys() & built_in_profiles().keys():
        yield from ((name, Profile.model_validate(each)) for each in released[name])


def _revert(
    values: dict[str, Any],
    today: Mapping[str, Any],
    released: Mapping[str, Any],
    hashed: Mapping[str, Any],
) -> Iterator[str]:
    """Put the `released` value back wherever `values` has inherited today's, and yield the key."""
    for key in hashed:
        if isinstance(today[key], dict):
            inner = _revert(values[key], today[key], released[key], hashed[key])
            yield from (f"{key}.{each}" for each in inner)
        elif values[key] == today[key] != released[key]:
            values[key] = released[key]
            yield key
