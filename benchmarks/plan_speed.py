"""Compare `wheelhouse --dry-run` with `uv pip compile --no-cache`: their releases and their times.

python benchmarks/plan_speed.py [--runs 5] [--audited] [SET...]
python benchmarks/plan_speed.py --bytes --profile rhel8 torch

Both take only wheels. buildkit starts with an empty cache, and its repeated runs are timed. With
--audited the set is made first, so that the plan has every wheel to audit. --bytes instead counts
all that the first plan downloads over HTTPS.
"""

import argparse
import json
import os
import resource
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from packaging.utils import canonicalize_name
from packaging.version import Version
from uv import find_uv_bin

from buildkit import Context, make_wheelhouse

SETS = {
    "data": ("3.11.9", "scikit-learn pandas fastapi pyarrow matplotlib"),
    "boto3": ("3.11.9", "boto3 aiobotocore"),
    "s3fs": ("3.11.9", "s3fs boto3 awscli datasets"),
    "airflow": ("3.11.9", "apache-airflow[celery,amazon,postgres]"),
    "torch": ("3.12.9", "torch transformers sentence-transformers"),
    "numba": ("3.12.9", "numpy scipy numba librosa tensorflow"),
    "old-python": ("3.8.20", "jupyterlab pandas scikit-learn dask[complete] sphinx"),
    "extras": ("3.12.9", "fastapi[all] celery[redis] pydantic[email] sentry-sdk[flask]"),
    "pre-release": ("3.12.9", "opentelemetry-instrumentation-flask azure-monitor-opentelemetry"),
    "yanked": ("3.11.9", "requests==2.32.0 attrs<21.2"),
    "old-pin": ("3.11.9", "jupyterlab pandas>=2.2 tensorflow==2.12.0 fastapi>=0.115"),
}


def count_bytes(name: str, profile: str, folder: Path) -> None:
    (python, requirements), received, real_read = SETS[name], [], ssl.SSLSocket.read

    def read(*arguments):
        result = real_read(*arguments)
        received.append(result if isinstance(result, int) else len(result))
        return result

    with patch.object(ssl.SSLSocket, "read", read):
        where = {"output": folder / "wheels", "context": Context(home=folder / "home")}
        plan = make_wheelhouse(requirements.split(), profile, python=python, dry_run=True, **where)
    print(f"{name}: {sum(received) / 1e6:.1f} MB for a plan of {len(plan.packages)} packages")


def timed(command: list[str], folder: Path) -> tuple[str, float, float]:
    """Return the command's output, or nothing if it fails, its time by the clock, and its CPU's."""

    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    env, started, used = os.environ | {"BUILDKIT_HOME": f"{folder}/home"}, time.monotonic(), cpu()
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    return "" if done.returncode else done.stdout, time.monotonic() - started, cpu() - used


def compare(name: str, folder: Path, runs: int, *, audited: bool) -> None:
    python, requirements = SETS[name]
    (folder / "in.txt").write_text("\n".join(["--only-binary :all:", *requirements.split()]))
    ours = [sys.executable, "-m", "buildkit", "wheelhouse", "-r", "in.txt", "--no-backport"]
    ours += ["--profile=manylinux_2_28", f"--python={python}", "--format=json"]
    uvs = [find_uv_bin(), "pip", "compile", "in.txt", "--no-cache", "--no-header", "--no-annotate"]
    uvs += ["--python-platform=x86_64-manylinux_2_28", f"--python-version={python}"]
    uvs += [f"--python={sys.executable}"]  # or its search for one would be timed
    timed([*ours, *(["--no-test", "--output=made"] if audited else ["--dry-run"])], folder)
    turns = [[timed(each, folder) for each in ([*ours, "--dry-run"], uvs)] for _ in range(runs)]

    (plan, *_), (listed, *_) = turns[0]
    packages = json.loads(plan)["packages"] if plan else []
    chosen = {each["name"]: Version(each["version"]) for each in packages}
    pins = (line.split("==") for line in listed.split())
    theirs = {canonicalize_name(project): Version(version) for project, version in pins}
    print(f"{name}: buildkit has {len(chosen)} packages, and uv {len(theirs)}")
    for each in sorted(dict(chosen.items() ^ theirs.items())) if chosen and theirs else ():
        print(f"    {each} {chosen.get(each, 'absent')}, but uv has {theirs.get(each, 'none')}")
    for column, kind in enumerate(("clock", "CPU"), 1):
        one, other = (statistics.median(it[tool][column] for it in turns) for tool in (0, 1))
        print(f"    {kind}: buildkit {one:.2f} s, uv {other:.2f} s, ratio {one / other:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--audited", action="store_true")
    parser.add_argument("--bytes", action="store_true")
    parser.add_argument("--profile", default="manylinux_2_28", help="for --bytes")
    asked = parser.parse_args()
    for name in asked.sets:
        with tempfile.TemporaryDirectory() as folder:
            if asked.bytes:
                count_bytes(name, asked.profile, Path(folder))
            else:
                compare(name, Path(folder), asked.runs, audited=asked.audited)


if __name__ == "__main__":
    main()
