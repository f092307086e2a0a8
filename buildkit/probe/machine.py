"""Describe a running machine as a profile, and merge the profiles of several machines.

The probe itself is the shell script probe.sh, so that it runs where buildkit is not installed.
"""

import json
import os
import tomllib
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from buildkit.core import process
from buildkit.core.context import Context
from buildkit.core.errors import InputError, UnavailableError
from buildkit.core.versions import version_key, without_patch
from buildkit.target.load import load_profile
from buildkit.target.profile import CPU_LEVELS, Profile, ProfileRef, Runtime

_WARNING = "probe: "

_LIBRARY_OF = {"glibcxx": "libstdc++.so.6", "cxxabi": "libstdc++.so.6", "gcc": "libgcc_s.so.1"}
_ON_EVERY_DISTRIBUTION = ("libgcc_s.so.1", "libstdc++.so.6", "libz.so.1")
# Every other key has no weakest value, so it must be the same in all the profiles.
_MERGED: dict[str, Any] = {
    **dict.fromkeys(("format", "name", "description", "extends", "native"), True),
    **dict.fromkeys(("cpu", "python", "runtime", "gpu"), True),
    "libc": {"version"},
}


def probe_script() -> str:
    """Return the POSIX shell script that prints the profile of the machine that it runs on."""
    return files("buildkit.probe").joinpath("probe.sh").read_text("utf-8")


def probe_machine(
    python: Path | str | None = None, *, timeout: float = 60.0, context: Context | None = None
) -> Profile:
    """Return the profile of this machine, with `python` or else the first Python 3 on PATH."""
    argv = ["/bin/sh", "-c", probe_script(), "probe", python or ""]
    finished = process.run(argv, env=os.environ, timeout=timeout)
    if finished.timed_out:
        raise UnavailableError(
            f"The probe did not end within {timeout:g} seconds.",
            "See whether nvidia-smi hangs, or raise --timeout.",
        )
    return parse_probe(finished, context or Context())


def parse_probe(finished: process.Completed, context: Context, node: str = "") -> Profile:
    """Return the profile in the script's output. Its warnings go to `context`."""
    lines = finished.output.splitlines()
    warnings = [line.removeprefix(_WARNING) for line in lines if line.startswith(_WARNING)]
    if finished.returncode == InputError.exit_code and warnings:
        raise InputError(f"{warnings[-1]}.", "Name a Python executable with --python.")
    if not finished.ok:
        raise UnavailableError(
            f"The probe failed: {warnings[-1] if warnings else finished.tail(5)}.",
            "Write the profile by hand; 'buildkit profiles NAME' shows its keys.",
        )
    for warning in warnings:
        context.warn(f"{node}: {warning}" if node else warning)
    # A broken LD_PRELOAD or locale makes every program that the script starts complain.
    settings = (
        line for line in lines if line[:1] == "[" or line.partition(" = ")[0].isidentifier()
    )
    return Profile.model_validate(tomllib.loads("\n".join(settings)))


def format_profile(profile: Profile) -> str:
    """Return the keys that a profile states, as a TOML file."""
    stated = profile.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    tables = {name: stated.pop(name) for name in list(stated) if isinstance(stated[name], dict)}
    blocks = [
        _lines(stated),
        *(f"[{name}]\n{_lines(keys)}" for name, keys in tables.items() if keys),
    ]
    return "\n".join(blocks)


def _lines(keys: dict[str, object]) -> str:
    """Return TOML as probe.sh prints it, with each list on one line, unlike tomli-w."""
    return "".join(f"{key} = {json.dumps(keys[key], ensure_ascii=False)}\n" for key in keys)


def merge_profiles(profiles: Iterable[ProfileRef], *, context: Context | None = None) -> Profile:
    """Return one profile that suits all these machines.

    It has the oldest of each version, the libraries that all have, and every kind of GPU.
    """
    machines = [load_profile(profile) for profile in profiles]
    if not machines:
        raise InputError("There are no profiles to merge.", "Name the files that probe printed.")
    merged = _common_keys(machines)
    merged["libc"]["version"] = _oldest(each.libc.version for each in machines)
    if merged["arch"] == "x86_64":
        merged["cpu"] = min((each.cpu or CPU_LEVELS[0] for each in machines), key=CPU_LEVELS.index)
    merged["python"] = {"version": _python(machines, context or Context())}
    merged["runtime"] = _runtime([each.runtime for each in machines])
    merged["gpu"] = {"driver": _oldest(each.gpu.driver for each in machines)}
    if compute := {capability for each in machines for capability in each.gpu.compute}:
        merged["gpu"]["compute"] = sorted(compute)
    if toolkits := sorted({each.gpu.cuda for each in machines if each.gpu.cuda}):
        merged["gpu"]["cuda"] = toolkits[0] if len(toolkits) == 1 else None
    count = "1 machine" if len(machines) == 1 else f"{len(machines)} machines"
    return Profile.model_validate({"format": 1, "description": f"Suits {count}", **merged})


def _common_keys(machines: Sequence[Profile]) -> dict[str, Any]:
    """Return the keys that cannot be merged, or fail if the machines differ in one."""
    first = machines[0]
    expected = _dotted(first.model_dump(mode="json", exclude=_MERGED))
    for other in machines[1:]:
        for key, value in _dotted(other.model_dump(mode="json", exclude=_MERGED)).items():
            if value != expected[key]:
                raise InputError(
                    f"No one profile suits both {first.name} and {other.name}: "
                    f"'{key}' is {expected[key]} in one and {value} in the other.",
                    "Merge each kind of machine on its own, and build a wheel for each.",
                )
    common = first.model_dump(exclude=_MERGED, exclude_defaults=True)
    return common | {"arch": first.arch, "libc": common.get("libc", {}) | {"kind": first.libc.kind}}


def _dotted(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= _dotted(value, f"{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _oldest(versions: Iterable[str | None]) -> str | None:
    return min(filter(None, versions), key=version_key, default=None)


def _python(machines: Sequence[Profile], context: Context) -> str | None:
    versions = sorted({v for each in machines if (v := each.python.version)}, key=version_key)
    if len(versions) > 1:  # without a patch release, a set suits them all
        versions = list(dict.fromkeys(map(without_patch, versions)))
    if len(versions) > 1:
        options = " ".join(f"--python {version}" for version in versions)
        context.warn(f"The Pythons differ, so the profile names none. Build with {options}.")
    return versions[0] if len(versions) == 1 else None


def _runtime(runtimes: Sequence[Runtime]) -> dict[str, Any]:
    """Return the [runtime] table that every machine can satisfy."""
    available = [
        {*each.libraries, *(_ON_EVERY_DISTRIBUTION if each.baseline == "manylinux" else ())}
        for each in runtimes
    ]
    common = set.intersection(*available)
    is_distribution = all(each.baseline == "manylinux" for each in runtimes)
    merged: dict[str, Any] = {"baseline": "manylinux" if is_distribution else "libc"}
    if listed := common.difference(_ON_EVERY_DISTRIBUTION if is_distribution else ()):
        merged["libraries"] = sorted(listed)
    for key, library in _LIBRARY_OF.items():
        versions = [getattr(each, key) for each in runtimes]
        # Left unset, it means the oldest that any distribution with this glibc has.
        if library in common and all(versions):
            merged[key] = _oldest(versions)
    return merged
