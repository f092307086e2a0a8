"""Whole-process time of `buildkit audit` beside `auditwheel show`.

python benchmarks/audit_speed.py [--runs 3] [--scale WHEEL] WHEEL...
"""

import argparse
import csv
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from dataclasses import astuple, dataclass
from pathlib import Path

BUILDKIT = [sys.executable, "-m", "buildkit"]
AUDITWHEEL = [sys.executable, "-m", "auditwheel"]


@dataclass
class Cost:
    wall: float
    cpu: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.wall:.2f} s (CPU {self.cpu:.2f} s, {self.megabytes:.0f} MB)"


def measure(argv: list[str | Path]) -> Cost:
    start = time.perf_counter()
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    wall = time.perf_counter() - start
    if not output or os.waitstatus_to_exitcode(status) not in (0, 1):
        sys.exit(f"gave no verdict: {argv}")
    return Cost(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def medians(runs: int, *commands: list[str | Path]) -> list[Cost]:
    """The commands take turns, so that a change in the machine's load hits them all."""
    rounds = [[astuple(measure(command)) for command in commands] for _ in range(runs)]
    return [
        Cost(*map(statistics.median, zip(*costs, strict=True)))
        for costs in zip(*rounds, strict=True)
    ]


def multiplied(wheel: Path, times: int, folder: Path) -> Path:
    """A correct wheel with `times` copies of every file, each set in a folder of its own."""
    result = folder / f"x{times}" / wheel.name
    result.parent.mkdir()
    with (
        zipfile.ZipFile(wheel) as source,
        zipfile.ZipFile(result, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as copy,
    ):
        [record] = [name for name in source.namelist() if name.endswith(".dist-info/RECORD")]
        table = io.StringIO()
        for name, *checks in csv.reader(source.read(record).decode().splitlines()):
            content = source.read(name)
            for new in [name] if ".dist-info/" in name else [f"c{n}/{name}" for n in range(times)]:
                csv.writer(table).writerow([new, *checks])
                if name != record:
                    copy.writestr(new, content)
        copy.writestr(record, table.getvalue())
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", nargs="*", type=Path)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scale", type=Path, help="also audit 1 and 10 times this wheel's files")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        # Both tools get compiled bytecode, as they have after an ordinary installation.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = scratch
        for smallest in sorted(options.wheels, key=lambda wheel: wheel.stat().st_size)[:1]:
            measure([*BUILDKIT, "audit", smallest])
        measure([*AUDITWHEEL, "show", "--help"])
        measure([*BUILDKIT, "--help"])

        print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")
        print(f"buildkit --help: {medians(9, [*BUILDKIT, '--help'])[0]}")
        for wheel in options.wheels:
            ours, theirs = medians(
                options.runs, [*BUILDKIT, "audit", wheel], [*AUDITWHEEL, "show", wheel]
            )
            ratios = f"{theirs.wall / ours.wall:.1f} times (CPU {theirs.cpu / ours.cpu:.1f})"
            print(f"{wheel.name}\n  buildkit {ours}; auditwheel {theirs}; {ratios}", flush=True)
        for times in (1, 10) if options.scale else ():
            wheel = multiplied(options.scale, times, Path(scratch))
            print(
                f"{times} times the files: {medians(options.runs, [*BUILDKIT, 'audit', wheel])[0]}"
            )


if __name__ == "__main__":
    main()
