"""The limits that neither a seccomp filter nor a missing file can show."""

import shutil
from contextlib import suppress
from pathlib import Path

from buildkit.core.files import text_if_readable
from buildkit.targets.profile import Limits

PYTHON_HOOK = "_buildkit_limits"
_IN_PYTHON = ("cpu-clocks", "folder-rename")


def imitate_in_python(limits: Limits, packages: Path) -> None:
    """Have every Python that starts with these site-packages behave as it does on the target."""
    if lacking := [each for each in _IN_PYTHON if limits.lacks(each)]:
        worker = Path(__file__).with_name("imitation_worker.py")
        shutil.copyfile(worker, packages / f"{PYTHON_HOOK}.py")
        start = f"import {PYTHON_HOOK}; {PYTHON_HOOK}.imitate({lacking})\n"
        (packages / f"{PYTHON_HOOK}.pth").write_text(start)


def copy_kernel_files(limits: Limits, folder: Path) -> Path:
    """What the target has of /sys and of a process's status. The figures in them stand still."""
    for source in (path for pattern in limits.sys or () for path in Path("/sys").glob(pattern)):
        copy = folder / source.relative_to("/")
        with suppress(OSError):  # a folder, or for root alone
            content = source.read_bytes()
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
    if limits.status is not None:
        lines = text_if_readable(Path("/proc/self/status")).splitlines()
        (copy := folder / "proc/self/status").parent.mkdir(parents=True)
        copy.write_text("".join(f"{it}\n" for it in lines if it.split(":")[0] in limits.status))
    return folder
