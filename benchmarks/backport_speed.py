"""Time the backport of some wheels against unzip plus zip, and measure its peak memory.

python benchmarks/backport_speed.py [--runs 3] [--build] [REQUIREMENT...]

The backport is `buildkit repair`, with its audit, once the toolchain is in the cache. With --build,
`wheelhouse --no-test` of xgboost-cpu is also timed against pip's build of its sdist.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from buildkit.target.platforms import backport_tags

USUAL = ["xgboost-cpu==3.2.0", "numpy==2.4.6", "onnxruntime==1.32.0", "scipy==1.17.1", "pyarrow"]
XGBOOST = USUAL[0]
BUILDKIT, PIP = ([sys.executable, "-m", name] for name in ("buildkit", "pip"))
TARGET = ["--profile=manylinux_2_17", "--python=3.11"]


def measure(folder: Path, *command: str | Path) -> tuple[float, float, float]:
    """Run a command, and return its seconds by the clock and of the CPU, and its peak in MB."""
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def download(folder: Path, requirement: str) -> Path:
    options = ["--no-deps", "--only-binary=:all:", "--python-version=3.11", "--dest=published"]
    options += (f"--platform={each}" for each in backport_tags("2.17", "x86_64"))
    measure(folder, *PIP, "download", *options, requirement)
    return next(folder.glob("published/*.whl"))


def compare_with_zip(wheel: Path, runs: int) -> str:
    repack = 'unzip -q "$0" -d tree && cd tree && zip -qr ../repacked.zip .'
    ours, zips = [], []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as folder:
            zips.append(measure(Path(folder), "sh", "-c", repack, wheel))
            ours.append(measure(Path(folder), *BUILDKIT, "repair", wheel, TARGET[0]))
    (clock, cpu, peak), (zip_clock, zip_cpu, _) = (
        map(statistics.median, zip(*each, strict=True)) for each in (ours, zips)
    )
    return (
        f"{'-'.join(wheel.name.split('-')[:2]):24} {wheel.stat().st_size / 1e6:4.0f} MB  "
        f"{clock:5.1f} s, {clock / zip_clock:.2f} of unzip plus zip ({cpu / zip_cpu:.2f} by CPU "
        f"time), peak {peak:.0f} MB"
    )


def compare_with_build(folder: Path) -> str:
    ours = measure(folder, *BUILDKIT, "wheelhouse", XGBOOST, *TARGET, "--no-test")
    alone = measure(folder, *BUILDKIT, "repair", download(folder, XGBOOST), TARGET[0])
    from_source = ["--no-deps", "--no-cache-dir", "--no-binary=xgboost-cpu"]
    build = measure(folder, *PIP, "wheel", *from_source, XGBOOST)
    return (
        f"{XGBOOST}: pip's build takes {build[0]:.0f} s, which is {build[0] / alone[0]:.0f} times "
        f"its backport, and {build[0] / ours[0]:.0f} times its wheelhouse with NumPy and SciPy"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requirements", nargs="*", default=USUAL, help="or paths of wheels")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--build", action="store_true")
    arguments = parser.parse_args()
    for number, wanted in enumerate(arguments.requirements):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            wheel = Path(wanted).resolve() if wanted.endswith(".whl") else download(folder, wanted)
            if not number:  # which fills the cache
                measure(folder, *BUILDKIT, "repair", wheel, TARGET[0])
            print(compare_with_zip(wheel, arguments.runs), flush=True)
    if arguments.build:
        with tempfile.TemporaryDirectory() as name:
            print(compare_with_build(Path(name)))


if __name__ == "__main__":
    main()
