"""Time a bundle's folder against a venv that pip makes and tar packs, and how fast each starts.

python benchmarks/bundle_speed.py [--runs 3] [--cpu] [REQUIREMENT...]

The runs take turns, with the wheels at hand for both. The venv has the bundle's build of Python.
"""

import argparse
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from buildkit.core.context import Context
from buildkit.toolchain.python import get_python

USUAL = ["numpy", "tokenizers", "fastapi", "pyyaml"]
BUILDKIT = [sys.executable, "-m", "buildkit"]
TARGET = ["-r", "requirements.txt", "--profile=manylinux_2_28", "--python=3.11", "--no-test"]
BUNDLE = [*BUILDKIT, "bundle", *TARGET, "--script=app.py"]
STARTS = 100


def clock() -> float:
    """Return the time, or with --cpu the commands' CPU time, which a busy machine spoils less."""
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime if "--cpu" in sys.argv else time.perf_counter()


def seconds(folder: Path, *commands: list[str]) -> float:
    started = clock()
    for command in commands:
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return clock() - started


def one_round(folder: Path, number: int) -> dict[str, float]:
    python = str(get_python(Context(), "3.11").executable)
    for name in ("venv", "dist"):
        shutil.rmtree(folder / name, ignore_errors=True)
    wheels = [str(each) for each in folder.glob("wheelhouse/*.whl")]
    times = {
        "venv": seconds(
            folder,
            [python, "-m", "venv", "venv"],
            ["venv/bin/pip", "install", "--no-index", *wheels],
            ["tar", "czf", "venv.tar.gz", "venv"],
        ),
        # A pattern that is new to the cache makes it stage and compile the set afresh.
        "first folder": seconds(folder, [*BUNDLE, f"--exclude={folder.name}-{number}"]),
    }
    shutil.rmtree(folder / "dist")
    times["later folder"] = seconds(folder, BUNDLE)
    seconds(folder, [*BUNDLE, "--as=oci"])
    (folder / "app.py").write_text(f"edit = {number}\n")
    times["image after an edit"] = seconds(folder, [*BUNDLE, "--as=oci"])
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requirements", nargs="*", default=USUAL)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--cpu", action="store_true", help="count CPU time")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "requirements.txt").write_text("\n".join(arguments.requirements))
        (folder / "app.py").touch()
        seconds(folder, [*BUILDKIT, "wheelhouse", *TARGET], BUNDLE)
        rounds = [one_round(folder, number) for number in range(arguments.runs)]
        starts = {
            "venv": ["venv/bin/python", "app.py"],
            "python": ["dist/bundle/root/python/bin/python", "app.py"],
            "launcher": ["dist/bundle/run"],
        }
        turns = [{key: seconds(folder, it) for key, it in starts.items()} for _ in range(STARTS)]
    for title, runs in (("making", rounds), ("starting", turns)):
        medians = {key: statistics.median(each[key] for each in runs) for key in runs[0]}
        for key, median in medians.items():
            print(f"{title}, {key}: {median:.3f} s, ratio {median / medians['venv']:.2f}")


if __name__ == "__main__":
    main()
