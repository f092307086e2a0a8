"""The time and memory of `buildkit repair`, against unzipping and zipping the same wheel.

python benchmarks/repair_speed.py PROFILE WHEEL...

Both run as commands. Repair one small wheel first, so that the profile's toolchain is in the cache.
It exits with 1 if a repair takes over twice the time, or 1 GB of memory.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def measure(*arguments: object) -> tuple[float, float, int]:
    """Run a module, and return its seconds by the clock and of CPU, and its peak memory in MB."""
    start = time.monotonic()
    command = [sys.executable, "-m", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return time.monotonic() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss // 1000


def main(profile: str, *wheels: str) -> bool:
    too_costly = False
    for wheel in map(Path, wheels):
        with tempfile.TemporaryDirectory() as folder:
            unzip = measure("zipfile", "-e", wheel, f"{folder}/tree")
            rezip = measure("zipfile", "-c", f"{folder}/again.zip", f"{folder}/tree")
            clock, cpu, memory = measure(
                "buildkit", "repair", wheel, "--profile", profile, "-o", folder
            )
        ratio, cpu_ratio = clock / (unzip[0] + rezip[0]), cpu / (unzip[1] + rezip[1])
        print(f"{wheel.name}: {clock:.1f} s, {ratio:.2f}x, {cpu_ratio:.2f}x in CPU, {memory} MB")
        too_costly |= ratio > 2 or memory >= 1000
    return too_costly


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
