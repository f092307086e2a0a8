"""Time a build of ujson against `pip wheel --no-binary`, and its module against the official one.

python benchmarks/extension_speed.py

Each pair runs in turns, and the figures are CPU seconds, so that other work disturbs them little.
Every build compiles: buildkit's folder for it is removed, and its ccache is empty.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from unittest import mock

from cpu_time import cpu_seconds

from buildkit import Context

# Both modules are loaded into one process, and each round times one and then the other.
WORK = """
import importlib.util, json, statistics, sys, time
def load(path):
    spec = importlib.util.spec_from_file_location("ujson", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
def seconds(function, value):
    started = time.process_time()
    function(value)
    return time.process_time() - started
ours, theirs = map(load, sys.argv[1:])
rows = [{"id": n, "name": f"row é {n}" * 3, "values": [n / 7, n, None, True]} for n in range(5000)]
for name, value in (("dumps", rows), ("loads", json.dumps(rows))):
    one, other = getattr(ours, name), getattr(theirs, name)
    ratios = [seconds(one, value) / seconds(other, value) for _ in range(100)]
    ratios += [1 / (seconds(other, value) / seconds(one, value)) for _ in range(100)]
    print(f"{name}: {statistics.median(ratios):.3f} times the official wheel's time")
"""


def timed(*command: object) -> tuple[float, float]:
    """CPU and wall seconds."""
    before, started = cpu_seconds(), time.perf_counter()
    subprocess.run([sys.executable, "-m", *map(str, command)], check=True, capture_output=True)
    return cpu_seconds() - before, time.perf_counter() - started


def cold_home(home: Path) -> None:
    """It shares the usual home's toolchains and downloads, and has compiled nothing."""
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir()
    for name in ("downloads", "environments", "toolchains"):
        (home / name).symlink_to(Context().folder(name))


def module_in(folder: Path) -> Path:
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return next(folder.glob("ujson*.so"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", default="ujson==6.1.0")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    release = arguments.release
    with tempfile.TemporaryDirectory() as name:
        home, ours, pips, official = (Path(name, it) for it in ("home", "ours", "pip", "official"))
        build = ("buildkit", "wheel", release, "--profile=manylinux_2_17", "--no-test", "-o", ours)
        by_pip = ("pip", "wheel", "--no-binary=ujson", "--no-cache-dir", "-w", pips, release)
        timed(*build)  # fetches the toolchain
        runs: dict[str, list[tuple[float, float]]] = {"buildkit": [], "pip": []}
        for _ in range(arguments.runs):
            cold_home(home)
            with mock.patch.dict(os.environ, BUILDKIT_HOME=str(home)):
                runs["buildkit"].append(timed(*build))
            report = json.loads(next(ours.glob("*.report.json")).read_text())
            assert not (report["reused"] or report["timing"]["cache"]["hits"])
            runs["pip"].append(timed(*by_pip))
        for column, kind in enumerate(("CPU", "wall")):
            one, other = (statistics.median(run[column] for run in it) for it in runs.values())
            print(f"{kind}: buildkit {one:.1f} s, pip {other:.1f} s, ratio {one / other:.2f}")
        timed("pip", "download", "--only-binary=:all:", "-d", official, release)
        modules = map(module_in, (ours, official))
        subprocess.run([sys.executable, "-c", WORK, *modules], check=True)


if __name__ == "__main__":
    main()
