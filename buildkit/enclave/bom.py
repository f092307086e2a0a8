"""The list from which Occlum's copy_bom fills an image."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from buildkit.core.errors import InputError
from buildkit.core.files import file_digest
from buildkit.enclave.staging import Staged
from buildkit.sandbox.system import libdir_of
from buildkit.targets.profile import Profile

# The mount points and folders that the LibOS expects, as in its own template.
_BASE_FOLDERS = ("bin", "dev", "etc", "host", "lib", "lib64", "opt", "proc", "root", "sys", "tmp")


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
