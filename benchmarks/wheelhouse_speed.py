"""Time a wheelhouse with nothing to build against `pip download` of the same set, and its rerun.

python benchmarks/wheelhouse_speed.py [--runs 3] [REQUIREMENT...]

The runs take turns, and each starts with an empty cache.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from buildkit.target.platforms import platform_tags

USUAL = ["scikit-learn", "numpy", "pandas", "tokenizers", "fastapi", "pyyaml"]


def seconds(folder: str, *command: str) -> float:
    env, started = os.environ | {"BUILDKIT_HOME": f"{folder}/home"}, time.perf_counter()
    argv = [sys.executable, "-m", *command]
    subprocess.run(argv, cwd=folder, env=env, check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requirements", nargs="*", default=USUAL)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    ours = ["buildkit", "wheelhouse", "--profile=manylinux_2_28", "--python=3.11", "--no-test"]
    pips = ["pip", "download", "--no-cache-dir", "--only-binary=:all:", "--python-version=3.11"]
    pips += ["--dest=pip", *(f"--platform={each}" for each in platform_tags("2.28", "x86_64"))]
    commands = {"buildkit": ours, "its rerun": ours, "pip download": pips}
    runs: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(arguments.runs):
        with tempfile.TemporaryDirectory() as folder:
            for name, command in commands.items():
                runs[name].append(seconds(folder, *command, *arguments.requirements))
            sets = [
                {it.name for it in Path(folder, each).glob("*.whl")}
                for each in ("wheelhouse", "pip")
            ]
            if sets[0] != sets[1]:
                sys.exit(f"The two sets differ in {sorted(sets[0] ^ sets[1])}.")
    medians = {name: statistics.median(each) for name, each in runs.items()}
    print(f"{len(sets[0])} wheels:", ", ".join(f"{k} {each:.1f} s" for k, each in medians.items()))
    print(f"ratio {medians['buildkit'] / medians['pip download']:.2f}")


if __name__ == "__main__":
    main()
