"""Whole-process time of `buildkit doctor` on environments, and of `explain` on 100 MB logs.

python benchmarks/doctor_speed.py [--runs 5] PYTHON...
"""

import argparse
import tempfile
from pathlib import Path

from audit_speed import BUILDKIT, medians

ERROR = "ImportError: /lib64/libc.so.6: version `GLIBC_2.34' not found (required by /a.so)\n"
LOGS = {
    "one error at the end": "[1234/4297] Building CXX object util/CMakeFiles/util.dir/file.cpp.o\n",
    "an error on every line": ERROR,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("pythons", nargs="*", metavar="PYTHON")
    options = parser.parse_args()
    for python in options.pythons:
        (cost,) = medians(options.runs, [*BUILDKIT, "doctor", "--python", python])
        print(f"doctor, {python}: {cost}")
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "build.log")
        for name, line in LOGS.items():
            with log.open("w") as file:
                file.writelines([line * (1_000_000 // len(line) + 1)] * 100 + [ERROR])
            (cost,) = medians(options.runs, [*BUILDKIT, "explain", log])
            print(f"explain, {name}: {cost}")


if __name__ == "__main__":
    main()
