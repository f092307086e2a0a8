"""Occlum's files: Occlum.json with the limits and environment, and the list for copy_bom."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from buildkit.core.errors import InputError
from buildkit.core.files import file_digest
from buildkit.enclave.simulation import Peak
from buildkit.enclave.staging import LIBRARIES, Staged
from buildkit.sandbox.interpreter import PREFIX
from buildkit.sandbox.system import libdir_of
from buildkit.targets.profile import Profile

_THREAD_CAPS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# The limits are part of the enclave's identity, so a slightly different peak must not move them.
_MEMORY_STEP_MB, _THREAD_STEP = 256, 16
_STACK_MB, _HEAP_MB = 8, 32
# The LibOS's own, which no simulation shows. Occlum's Python demos use 256 to 400.
_KERNEL_HEAP_MB = 384
# The mount points and folders that the LibOS expects, as in its own template.
_BASE_FOLDERS = ("bin", "dev", "etc", "host", "lib", "lib64", "opt", "proc", "root", "sys", "tmp")


@dataclass(frozen=True)
class Resources:
    memory_mb: int
    threads: int


def resources_for(peak: Peak, headroom: float, memory_mb: int | None) -> Resources:
    def above(figure: int, step: int) -> int:
        return math.ceil(figure * headroom / step) * step

    return Resources(
        memory_mb or above(peak.mapped_mb + _STACK_MB + _HEAP_MB, _MEMORY_STEP_MB),
        above(peak.threads, _THREAD_STEP) + _THREAD_STEP,  # the LibOS has threads of its own
    )


def environment(libdir: str, threads: int) -> dict[str, str]:
    return {
        "OCCLUM": "yes",
        "PATH": f"{PREFIX}/bin",
        "HOME": "/tmp",
        "USER": "user",  # there is no /etc/passwd to look it up in
        "PYTHONTZPATH": f"{PREFIX}/share/zoneinfo",
        "LD_LIBRARY_PATH": f"{libdir}:{LIBRARIES}",
        "PYTHONHOME": PREFIX,
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
        # Each arena reserves 64 MB, which an enclave must really have.
        "MALLOC_ARENA_MAX": "1",
        # Libraries size their pools by the host's cores, whatever the enclave allows.
        **dict.fromkeys(_THREAD_CAPS, str(threads)),
    }


def occlum_json(resources: Resources, variables: dict[str, str]) -> dict[str, Any]:
    no_id = dict.fromkeys(("high", "low"), "0x0")
    layers = [
        {"target": "/", "type": "sefs", "source": "./build/mount/__ROOT", "options": {"MAC": ""}},
        {"target": "/", "type": "sefs", "source": "./run/mount/__ROOT"},
    ]
    return {
        "resource_limits": {
            "user_space_size": f"{resources.memory_mb}MB",
            "kernel_space_heap_size": f"{_KERNEL_HEAP_MB}MB",
            "kernel_space_stack_size": "1MB",
            "max_num_of_threads": resources.threads,
        },
        # Their sum is what getrlimit reports as the address space.
        "process": {
            "default_stack_size": f"{_STACK_MB}MB",
            "default_heap_size": f"{_HEAP_MB}MB",
            "default_mmap_size": f"{max(resources.memory_mb - _STACK_MB - _HEAP_MB, 1)}MB",
        },
        "entry_points": [f"{PREFIX}/bin"],
        "env": {"default": [f"{key}={value}" for key, value in variables.items()], "untrusted": []},
        "metadata": {
            "product_id": 0,
            "version_number": 0,
            "debuggable": True,
            "enable_kss": False,
            "family_id": no_id,
            "ext_prod_id": no_id,
        },
        "feature": {"amx": 0, "pkru": 0, "enable_edmm": False, "enable_posix_shm": False},
        "mount": [
            {"target": "/", "type": "unionfs", "options": {"layers": layers}},
            {"target": "/host", "type": "hostfs", "source": "."},
        ],
    }


def write_bom(staged: Staged, profile: Profile, path: Path) -> None:
    """Every file is named with its hash, so copy_bom has nothing to find on its host."""
    libdir = libdir_of(profile)
    sdk = profile.libc.sysroot or profile.libc.sdk
    source, loader = sdk / "lib" if sdk else Path(libdir), PurePosixPath(profile.interpreter)
    targets = [
        {"target": "/", "mkdirs": list(_BASE_FOLDERS)},
        {"target": str(loader.parent), "copy": [_copy(str(source), [source / loader.name])]},
        {"target": libdir, "copy": [_copy(str(source), [source / n for n in staged.from_libc])]},
        *_staged_targets(staged.root),
    ]
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    text = yaml.dump(
        {"targets": targets}, Dumper=dumper, sort_keys=False, default_flow_style=None, width=1000
    )
    path.write_text(text, "utf-8")


def _staged_targets(root: Path) -> Iterator[dict[str, Any]]:
    for folder in sorted(path for path in root.rglob("*") if path.is_dir()):
        name = folder.relative_to(root).as_posix()
        target: dict[str, Any] = {"target": f"/{name}"}
        entries = sorted(folder.iterdir())
        for entry in entries:
            if "$" in entry.name:
                raise InputError(
                    f"copy_bom would read the '$' in /{name}/{entry.name} as a variable.",
                    "Rename the file, or leave it out.",
                )
        if links := [entry for entry in entries if entry.is_symlink()]:
            target["createlinks"] = [
                {"src": str(link.readlink()), "linkname": link.name} for link in links
            ]
        if files := [entry for entry in entries if entry.is_file() and entry not in links]:
            # A relative source starts at the folder above the image, which is the instance.
            target["copy"] = [_copy(f"../{root.name}/{name}", files)]
        yield target


def _copy(source: str, files: list[Path]) -> dict[str, Any]:
    """Only Occlum's own files can be absent here, and so have no hash."""
    listed = [
        {"name": file.name}
        | ({"hash": file_digest(file).upper()} if file.is_file() else {})
        | {"autodep": False}
        for file in files
    ]
    return {"from": source, "files": listed}
