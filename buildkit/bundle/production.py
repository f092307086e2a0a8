"""What an enclave needs in production: encrypted mounts, attestation, and the user's overlay.

An overlay is a file in the LibOS's own terms, which is merged into the generated configuration.
"""

import posixpath
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from buildkit.bundle.stage import APP, ENCLAVE_SCRIPT, SPARE_SCRIPT
from buildkit.core.errors import InputError
from buildkit.core.files import inside, make_writable, parse_json, read_text
from buildkit.core.toml import read_toml
from buildkit.sandbox.system import PREFIX

ENCRYPTED = "../encrypted"
"""The host's side of the encrypted mounts. It lies beside the bundle, and so outlives it."""
ENCRYPT_TOOL = "gramine-sgx-pf-crypt"
_CODE = (ENCLAVE_SCRIPT, SPARE_SCRIPT, PREFIX, "/lib", "/lib64", "/opt/occlum")
_SYSTEM = ("/dev", "/etc", "/host", "/proc", "/sys", "/tmp", "/usr/share/zoneinfo")

T = TypeVar("T")
Table = dict[str, Any]


@dataclass(frozen=True)
class Overlay:
    """An overlay's contents. What an option could also set is apart, to be checked and tested."""

    settings: Table = field(default_factory=dict)
    """The rest, which is merged into the configuration as it is."""
    environment: Mapping[str, str] = field(default_factory=dict)
    host_variables: Sequence[str] = ()
    debug: bool | None = None
    memory_mb: int | None = None
    threads: int | None = None
    attest: bool = False
    mounts: Mapping[str, str] = field(default_factory=dict)
    """The places that it mounts, each with the host's path if that shows there unencrypted."""
    insecure: Sequence[str] = ()
    """The names of the settings that weaken the enclave."""


@dataclass(frozen=True)
class Production:
    """What the user has asked of an enclave, beyond what it runs."""

    encrypted: tuple[str, ...] = ()
    """The places of the encrypted mounts, inside the enclave."""
    attest: bool = False
    debug: bool = False
    overlay: Overlay = field(default_factory=Overlay)
    libc: tuple[Path, str] | None = None
    """The folder and version of an installed glibc that replaces the tested one."""
    withheld: Mapping[str, Path] = field(default_factory=dict)
    """The included folder that fills a mount, by the mount's place. Only tests get these."""

    @property
    def overlay_keys(self) -> list[str]:
        """The overlay's settings that the simulation does not imitate. Values may be secret."""
        return [".".join(key) for key, _ in flatten(self.overlay.settings)]

    def to_json(self) -> dict[str, Any]:
        return {
            "encrypted": self.encrypted,
            "attest": self.attest,
            "overlay": self.overlay_keys,
            "insecure": self.overlay.insecure,
        }

    def copy_withheld(self, root: Path) -> None:
        """Lay out the encrypted mounts under `root` in clear, as copies that a test may change."""
        for place in self.encrypted:
            inside(root, place).mkdir(parents=True)
        for place, source in self.withheld.items():
            shutil.copytree(source, inside(root, place), dirs_exist_ok=True)
        make_writable(root)

    def describe(self) -> Iterator[str]:
        """Yield the lines that it adds to a bundle's summary."""
        if insecure := self.overlay.insecure:
            yield f"INSECURE: the overlay sets {', '.join(insecure)}"
        for place in self.encrypted:
            yield f"encrypted: {place}, kept in {ENCRYPTED}{place}"
            if source := self.withheld.get(place):
                paths = shlex.join(["-i", str(source.absolute()), "-o", f"{ENCRYPTED}{place}"])
                yield f"  to fill it, in the bundle: {ENCRYPT_TOOL} encrypt -w KEY_FILE {paths}"
        untested = [f"Gramine's own glibc {self.libc[1]}"] if self.libc else []
        untested += ["encryption"] * bool(self.encrypted) + ["attestation"] * self.attest
        if untested := untested + self.overlay_keys:
            yield f"not simulated: {', '.join(untested)}"


def encrypted_places(paths: Sequence[str]) -> tuple[str, ...]:
    """Return the absolute places that --encrypted names. A relative path starts in /app."""
    places = sorted({_normalized(posixpath.join(APP, path)) for path in paths})
    for place in places:
        for other in (*_CODE, *_SYSTEM, *(each for each in places if each != place)):
            if _overlap(place, other):
                raise InputError(
                    f"{place} cannot be an encrypted mount, since it overlaps {other}.",
                    "Name a folder of its own, such as model (which is /app/model) or /data.",
                )
    return tuple(places)


def check_mounts(overlay: Overlay, encrypted: Sequence[str]) -> None:
    """Fail if a mount of the overlay would hide the tested code, or undo --encrypted."""
    for place, source in overlay.mounts.items():
        if place != _normalized(place):
            raise InputError(f"The overlay mounts '{place}'.", f"Write {_normalized(place)}.")
        protected = (each for each in encrypted if source or each != place)
        for other in (*_CODE, *protected):
            if _overlap(place, other):
                raise InputError(
                    f"The overlay's mount at {place} overlaps {other}.", "Mount it elsewhere."
                )


def split_included(
    included: Mapping[Path, Path], encrypted: Sequence[str]
) -> tuple[dict[Path, Path], dict[str, Path]]:
    """Return the included files that go into the image, and the folders to be encrypted."""
    shipped, withheld, secret = {}, {}, set()
    for path, source in included.items():
        place = PurePosixPath(APP, path)
        if str(place) in encrypted:
            if not source.is_dir():
                raise InputError(f"{source} is a file.", "Give --encrypted a folder that holds it.")
            withheld[str(place)] = source
        if not any(str(each) in encrypted for each in place.parents):
            shipped[path] = source
        elif source.is_file():
            secret.add(source.resolve())
    for path, source in shipped.items():
        if source.resolve() in secret:
            raise InputError(
                f"{source} is to be encrypted, and would also be {APP}/{path}, in clear.",
                "Remove that link or that --include.",
            )
    return shipped, withheld


def _normalized(place: str) -> str:
    return posixpath.normpath(f"/{place.lstrip('/')}")


def _overlap(one: str, other: str) -> bool:
    return posixpath.commonpath([one, other]) in (one, other)


def read_overlay(file: Path, sections: Sequence[str]) -> Table:
    """Return the table in a JSON or TOML file, which may have only those `sections`."""
    try:
        is_json = file.suffix.lower() == ".json"
        table = parse_json(read_text(file), file) if is_json else read_toml(file)
    except ValueError as error:
        raise InputError(f"{file} is not valid JSON: {error}.", "Correct that line.") from error
    if not isinstance(table, dict) or not table.keys() <= set(sections):
        found = ", ".join(sorted(table.keys() - set(sections))) if isinstance(table, dict) else ""
        raise InputError(
            f"{file} holds {found or 'no table'}, which the enclave's configuration cannot have.",
            f"Its sections are {', '.join(sections)}.",
        )
    if not _is_plain(table):
        raise InputError(
            f"{file} has a date, a fraction or a null.", "Write text, a whole number or a switch."
        )
    return table


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int)


def find(table: Table, key: str, kind: type[T], *, remove: bool = False) -> T | None:
    """Return the overlay's value at a dotted key, or None. Fail if it is of another kind."""
    first, _, rest = key.partition(".")
    if first not in table:
        return None
    if rest:
        return find(expect(table[first], dict, first), rest, kind, remove=remove)
    return expect(table.pop(first) if remove else table[first], kind, first)


def take(table: Table, key: str, kind: type[T]) -> T | None:
    """Remove the overlay's value at a dotted key, and return it."""
    return find(table, key, kind, remove=True)


def take_megabytes(table: Table, key: str) -> int | None:
    """Remove a size such as "512M" or "2GB" from the overlay, and return it in MB."""
    if (text := take(table, key, str)) is None:
        return None
    if not (found := re.fullmatch(r"([1-9]\d{0,8})([MG])B?", text, re.IGNORECASE | re.ASCII)):
        raise InputError(f"The overlay's {key} is '{text}'.", "Write it like 512M or 2G.")
    return int(found[1]) * (1024 if found[2] in "Gg" else 1)


def expect(value: Any, kind: type[T], name: str) -> T:
    """Return a value of the overlay, or fail if it is not of that kind."""
    if type(value) is not kind:
        wanted = {dict: "a table", list: "a list", str: "text", bool: "true or false"}
        raise InputError(
            f"The overlay needs {wanted.get(kind, 'a whole number')} for '{name}'.", "Correct that."
        )
    return value


def flatten(table: Table, prefix: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each value that is not a table, with the keys that lead to it."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from flatten(value, (*prefix, key))
        else:
            yield (*prefix, key), value


def merge(base: Table, changes: Table, mount_key: str) -> None:
    """Merge tables and extend lists. A mount whose `mount_key` is there already is updated."""
    for key, value in changes.items():
        if key in base:
            expect(value, type(base[key]), key)
        if isinstance(value, dict):
            merge(base.setdefault(key, {}), value, mount_key)
        elif isinstance(value, list) and key in base:
            tables = (each for each in base[key] if isinstance(each, dict))
            mounts = {each[mount_key]: each for each in tables if mount_key in each}
            for item in value:
                if isinstance(item, dict) and item.get(mount_key) in mounts:
                    mounts[item[mount_key]].update(item)
                else:
                    base[key].append(item)
        else:
            base[key] = value
