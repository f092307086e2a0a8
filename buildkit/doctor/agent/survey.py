"""All the facts about this Python and its machine."""

from __future__ import annotations

import json
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

from buildkit.doctor.agent.disk import Disk, real
from buildkit.doctor.agent.installers import Installers
from buildkit.doctor.agent.linking import Linker
from buildkit.doctor.agent.package import Package


def answer(request: dict[str, Any]) -> str:
    """With `details`, it holds what the audit needs too: ELF tables and Python sources."""
    disk = Disk()
    glibc = _glibc()
    installers, linker = Installers(disk), Linker(disk, is_glibc=bool(glibc))
    packages = []
    binaries: set[Path] = set()
    examined = [Package(wanted, disk, installers, linker) for wanted in request["packages"]]
    imports = [package.start_import(request["import_seconds"]) for package in examined]
    for index, package in enumerate(examined):
        facts = package.describe(request["load_seconds"], imports[index])
        packages.append(facts)
        if request["details"]:
            facts["sources"] = package.sources()
            binaries.update(map(Path, facts["links"]))
            binaries.update(Path(copy["path"]) for copy in facts.get("copies", ()))
            binaries.update(shadow["own"] for shadow in facts["shadows"])
            binaries.update(k[2] for links in facts["links"].values() for k in links if k[2])
    watched = reversed(installers.distributions(request["watched"]))
    survey = {
        "python": sys.executable,
        "python_version": platform.python_version(),
        "arch": platform.machine(),
        "glibc": glibc,
        "cpu_flags": _cpu_flags(disk),
        "driver": _driver(disk, linker),
        "versions": {each.name: each.version for each in watched},
        "packages": packages,
        "extracts": {str(binary): linker.tables(binary).extract() for binary in binaries},
        "unreadable": disk.unreadable,
    }
    return json.dumps(survey, default=str)


def _glibc() -> str | None:
    try:
        version = re.search(r"\d+\.\d+", os.confstr("CS_GNU_LIBC_VERSION") or "")
    except (ValueError, OSError):
        return None
    return version[0] if version else None


def _cpu_flags(disk: Disk) -> list[str]:
    flags = re.search(r"^flags\s*:(.*)", disk.text(Path("/proc/cpuinfo")), re.MULTILINE)
    return flags[1].split() if flags else []


def _driver(disk: Disk, linker: Linker) -> str | None:
    """The libcuda that loads is what counts: a compatibility package's may outdo the kernel's."""
    library = linker.find("libcuda.so.1", linker.library_path)
    kernel = disk.text(Path("/proc/driver/nvidia/version"))
    version = re.search(
        r"\b\d{3}\.\d+(\.\d+)?", f"{real(library).name if library else ''} {kernel}"
    )
    return version[0] if version else None
