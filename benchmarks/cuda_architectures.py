"""Compile a sample of xgboost's .cu files for one GPU, and for upstream's default list.

python benchmarks/cuda_architectures.py BUILDKIT_HOME/builds/xgboost-NAME/build

The folder is that of a build with --compute. Its own nvcc commands run, with no compiler cache.
"""

import argparse
import json
import re
import resource
import shlex
import subprocess
import tempfile
from pathlib import Path

import ninja

SAMPLE = ("common/stats.cu", "objective/hinge.cu")  # one with many kernels, and one with few
# What xgboost 3.2.0 chooses with CUDA 12.9.
DEFAULT = [f"sm_{each}" for each in (50, 60, 70, 80, 90, 100, 120)] + ["compute_120"]


def nvcc_command(build: Path, source: str) -> list[str]:
    listed = subprocess.check_output([Path(ninja.BIN_DIR, "ninja"), "-t", "compdb"], cwd=build)
    (entry,) = (each for each in json.loads(listed) if each["file"].endswith(f"src/{source}"))
    words = shlex.split(entry["command"])
    return words[next(at for at, word in enumerate(words) if word.endswith("/nvcc")) :]


def measure(build: Path, command: list[str]) -> tuple[float, int]:
    """CPU seconds, and the bytes of the object file."""
    with tempfile.TemporaryDirectory() as folder:
        for option in ("-o", "-MF"):
            command[command.index(option) + 1] = f"{folder}/{option}"
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([*command, "-Wno-deprecated-gpu-targets"], cwd=build, check=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return sum(after[:2]) - sum(before[:2]), Path(folder, "-o").stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("sources", nargs="*", default=SAMPLE)
    arguments = parser.parse_args()
    print("| File | One: CPU s | Default: CPU s | One: kB | Default: kB |")
    for source in arguments.sources:
        ours = nvcc_command(arguments.build, source)
        theirs = [word for word in ours if not word.startswith("--generate-code")]
        theirs += [f"-gencode=arch={re.sub('sm', 'compute', each)},code={each}" for each in DEFAULT]
        one, default = measure(arguments.build, ours), measure(arguments.build, theirs)
        figures = (one[0], default[0], one[1] / 1000, default[1] / 1000)
        print(f"| `{source}` | {' | '.join(f'{each:,.0f}' for each in figures)} |", flush=True)


if __name__ == "__main__":
    main()
