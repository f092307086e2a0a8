"""A start-up hook that makes CPU clocks tell the time of day, and folder renames fail.

A .pth file runs this as Python starts.
"""

from __future__ import annotations

import errno
import os
import sys
import time


def imitate(lacking: list[str]) -> None:
    if "cpu-clocks" in lacking:  # they tell the time of day
        for clock in ("process_time", "thread_time"):
            setattr(time, clock, time.time)
            setattr(time, f"{clock}_ns", time.time_ns)
        for clock in ("CLOCK_PROCESS_CPUTIME_ID", "CLOCK_THREAD_CPUTIME_ID"):
            setattr(time, clock, time.CLOCK_REALTIME)
    if "folder-rename" in lacking:
        sys.addaudithook(_refuse_folders)


def _refuse_folders(event: str, arguments: tuple[str, ...]) -> None:
    if event == "os.rename" and os.path.isdir(arguments[0]):  # noqa: PTH112  # a quick start
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS), arguments[0], None, arguments[1])
